"""The playground of any environment, in Chromium, against the real server."""

import enum
import json
import runpy
from pathlib import Path
from typing import Any, Literal

import pytest
from pydantic import BaseModel, Field, create_model

from rlmenv import Action, Environment, Observation, State, create_app
from rlmenv.env.base import EnvironmentMetadata
from tests.server.pages import asks_before_leaving, choose, playground, restarted, sign_in
from tests.support.browser import HOSTILE_TEXT, expect, open_page
from tests.support.serving import serving

pytestmark = pytest.mark.browser

EXAMPLES = Path(__file__).parents[2] / "examples"


class Colour(enum.Enum):
    RED = "red"
    HOSTILE = HOSTILE_TEXT


class Point(BaseModel):
    x: int
    then: "Point | None" = None


class Everything(Action):
    __doc__ = HOSTILE_TEXT

    text: str = Field(title=HOSTILE_TEXT, description=HOSTILE_TEXT)
    count: int = Field(ge=1)
    name: str = Field(HOSTILE_TEXT, max_length=200)
    share: float = Field(0.5, gt=0, lt=1)
    limit: int | None = 7
    note: str | None = None
    loud: bool = True
    maybe: bool | None = None
    colour: Colour = Colour.RED
    shade: Colour | None = None
    level: Literal[0, 1] = 1
    path: list[Point] = Field(default_factory=list)
    either: int | str = 0


class Echoed(Observation):
    received: str = ""
    text: str = ""


class Echo(Environment):
    """Each observation holds what the environment was given, as JSON."""

    state = State(words=HOSTILE_TEXT)

    def reset(self, seed=None, **arguments):
        return Echoed(received=json.dumps({"seed": seed, **arguments}))

    def step(self, action):
        if action.text == "raise":
            raise ValueError(HOSTILE_TEXT)
        metadata = {"scores": {HOSTILE_TEXT: 0.25, "not a score": [1]}}
        return Echoed(received=action.model_dump_json(), text=action.text, metadata=metadata)

    def get_metadata(self):
        return EnvironmentMetadata(name=HOSTILE_TEXT, description=HOSTILE_TEXT)


def echo_app(**options):
    return create_app(Echo, Everything, Echoed, playground=True, **options)


def app_with(**fields):
    """An echo whose action has `text` and these fields."""
    return create_app(Echo, create_model("Act", __base__=Action, **fields, text=(str, "")), Echoed, playground=True)


def example_app(file, *names):
    found = runpy.run_path(str(EXAMPLES / file))
    return create_app(*(found[name] for name in names), playground=True)


def field(page, name):
    return page.locator(f"#fields .field:has(> label:text-matches('^{name} '))")


def control(page, name):
    return field(page, name).locator("input, textarea, select")


def shown(page, name, place="#cells .observation >> nth=-1"):
    return page.locator(place).locator(f"dt:text-is('{name}') + dd")


def step(page):
    steps = page.locator("#cells .cell").count()
    page.click("#run")
    page.locator("#cells .cell").nth(steps).locator(".observation").wait_for()


def received(page):
    return json.loads(shown(page, "received").text_content())


def test_nim_is_played_to_a_win():
    with playground(example_app("nim_game.py", "NimEnvironment", "Take", "Pile")) as page:
        expect(field(page, "stones")).to_contain_text("whole number, at least 1, at most 3")
        page.fill("#seed", "0")
        page.click("#start")
        expect(shown(page, "stones")).to_have_text("13")
        expect(control(page, "stones")).to_be_focused()
        control(page, "stones").fill("4")
        page.keyboard.press("Enter")
        expect(field(page, "stones").locator(".error")).to_have_text("Input should be less than or equal to 3")
        while stones := int(shown(page, "stones").text_content()):
            control(page, "stones").fill(str(stones % 4))
            step(page)
        expect(shown(page, "winner")).to_have_text("agent")
        expect(page.locator(".cell-head >> nth=-1")).to_have_text("Step 4donereward 1")
        expect(shown(page, "step_count", "#state")).to_have_text("4")
        expect(page.locator("#status")).to_have_text("Episode finished")


def test_code_is_indented_and_its_rubric_is_shown_as_a_tree():
    with playground(example_app("coding_env.py", "CodingEnvironment", "Submission", "Results")) as page:
        control(page, "code").click()
        page.keyboard.type("from collections import Counter\ndef runs(text):\n")
        page.keyboard.press("Tab")
        page.keyboard.type("return list(Counter(text).items())")
        page.keyboard.press("Shift+Enter")
        expect(shown(page, "passed")).to_have_text("3")
        expect(page.locator(".scores > .score")).to_have_text("this step0.775")
        expect(page.locator(".scores ul ul .score")).to_contain_text(["0.75"])


def test_each_kind_of_field_sends_what_it_shows():
    with playground(echo_app()) as page:
        control(page, "count").fill("1")
        step(page)
        assert received(page) == Everything(text="", count=1).model_dump(mode="json")
        expect(shown(page, "received")).to_be_in_viewport()  # The form below it is taller than the window.

        typed = {"text": "two\nlines", "count": str(2**63 + 1), "name": "", "share": ".25", "limit": "", "note": "n"}
        for name, text in (typed | {"path": '[{"x": 1, "then": {"x": 2}}]', "either": '"a"'}).items():
            control(page, name).fill(text)
        control(page, "loud").uncheck()
        for name, label in {"maybe": "false", "colour": HOSTILE_TEXT, "shade": "red", "level": "0"}.items():
            control(page, name).select_option(label=label)
        step(page)
        assert received(page) == {
            **{"text": "two\nlines", "count": 2**63 + 1, "name": "", "share": 0.25, "limit": None, "note": "n"},
            **{"loud": False, "maybe": False, "colour": HOSTILE_TEXT, "shade": "red", "level": 0, "either": "a"},
            **{"path": [{"x": 1, "then": {"x": 2, "then": None}}], "metadata": {}},
        }

        page.check("#as-json")
        assert json.loads(page.input_value("#action-json"))["count"] == 2**63 + 1
        page.fill("#action-json", '{"text": "whole", "count": 2}')
        step(page)
        assert received(page)["text"] == "whole"


def test_an_untouched_optional_field_gets_the_servers_default():
    app = app_with(
        tags=(list[str] | None, Field(default_factory=lambda: ["default"])),
        blank=(str | None, ""),
        unset=(int, Field(-1, ge=0)),
    )
    with playground(app) as page:
        step(page)
        assert received(page) == {"tags": ["default"], "blank": "", "unset": -1, "text": "", "metadata": {}}
        expect(shown(page, "unset", ".action")).to_have_text("-1")
        control(page, "tags").fill("null")
        step(page)
        assert received(page)["tags"] is None


def test_the_json_box_follows_the_form_and_asks_before_it_loses_an_edit():
    def tick_again(text):
        page.uncheck("#as-json")
        control(page, "text").fill(text)
        page.check("#as-json")

    def sent():
        step(page)
        assert received(page)["text"] == json.loads(page.input_value("#action-json"))["text"]
        return received(page)["text"]

    with playground(app_with()) as page:
        page.check("#as-json")
        tick_again("form")
        assert sent() == "form"
        page.fill("#action-json", '{"text": "mine"}')
        tick_again("form")
        assert sent() == "mine"
        tick_again("second")
        choose(page, "Cancel")
        assert sent() == "mine"
        tick_again("third")
        choose(page, "Replace")
        assert sent() == "third"


def test_the_form_follows_a_restarted_server_and_keeps_what_still_fits():
    with open_page() as page:
        with serving(app_with(number=(int, ...))) as url:
            page.goto(url)
            control(page, "number").fill("1")
            control(page, "text").fill("kept")
            step(page)
        with restarted(page, app_with(number=(int, ...))):
            page.click("#start")
            expect(page.locator("#status")).to_have_text("Step 0")
            expect(control(page, "number")).to_have_value("1")
        with restarted(page, app_with(guess=(int, ...))):
            page.click("#start")
            expect(page.locator("#status")).to_have_text("Step 0")
            control(page, "guess").fill("2")
            step(page)
            assert received(page) == {"guess": 2, "text": "kept", "metadata": {}}


def test_the_next_number_replaces_the_one_that_was_sent():
    with playground(app_with(number=(int, ...))) as page:
        control(page, "number").focus()
        for steps, number in enumerate([50, 18], 1):
            page.keyboard.type(f"{number}\n")
            expect(page.locator("#status")).to_have_text(f"Step {steps}")
            assert received(page)["number"] == number


def test_numbers_keep_their_spelling_and_a_board_keeps_its_rows():
    board = [[row] * 8 for row in range(8)]
    with playground(app_with(value=(Any, None), board=(list[list[int]], board), large=(int, 2**63 - 1))) as page:
        control(page, "large").press("ArrowDown")
        expect(control(page, "large")).to_have_value(str(2**63 - 1))
        control(page, "value").fill("[2.0, 2]")
        step(page)
        assert repr(received(page)["value"]) == "[2.0, 2]"
        rows = ",\n".join(f"  {row}" for row in board)
        assert shown(page, "board", ".action").text_content() == f"[\n{rows}\n]"


def test_only_a_name_that_means_code_gets_a_code_editor():
    names = ["code", "source_code", "python_code", "sql_query"]
    with playground(app_with(**dict.fromkeys([*names, "zip_code", "status_code", "source_file"], (str, "")))) as page:
        expect(page.locator("#fields .field:has(.tall) > label")).to_have_text([f"{name} optional" for name in names])


def test_errors_are_shown_by_their_field_and_text_stays_text():
    with playground(echo_app()) as page:
        control(page, "path").fill("[{x: 1}]")
        page.click("#run")
        expect(field(page, "path").locator(".error")).to_contain_text("This is not JSON")
        control(page, "path").fill('[{"x": "far"}]')
        page.click("#run")
        expect(field(page, "count").locator(".error")).to_have_text("Field required")
        expect(field(page, "path").locator(".error")).to_contain_text("0.x: Input should be a valid integer")
        expect(control(page, "count")).to_be_focused()
        expect(page.locator(".cell")).to_have_count(0)

        for name, text in {"path": "", "count": "1", "text": "raise"}.items():
            control(page, name).fill(text)
        page.click("#run")
        expect(page.locator("#problem")).to_have_text(HOSTILE_TEXT)
        control(page, "text").fill(HOSTILE_TEXT)
        step(page)
        expect(field(page, "text").locator(".note p")).to_have_text([HOSTILE_TEXT, HOSTILE_TEXT, "text"])
        for place in ("h1", "#description", "#action-description", ".action", ".cell .observation", "#state"):
            expect(page.locator(place)).to_contain_text(HOSTILE_TEXT)
        expect(page.locator(".cell .observation dt")).to_have_text(["received", "text", "metadata"])
        expect(shown(page, "metadata").locator("summary")).to_have_text("scores")
        expect(page.locator(".score")).to_have_text(["this stepnone", f"{HOSTILE_TEXT}0.25"])


def test_sign_in_reset_arguments_and_a_lost_session():
    with open_page() as page:
        with serving(echo_app(token="t")) as url:
            page.goto(url)
            sign_in(page, "t")
            assert not asks_before_leaving(page)
            page.fill("#arguments", "[1]")
            page.click("#start")
            expect(page.locator("#problem")).to_contain_text("must be a JSON object")
            page.fill("#arguments", '{"level": 2}')
            page.fill("#seed", "0")
            page.click("#start")
            assert received(page) == {"seed": 0, "level": 2}
            control(page, "count").fill("1")
            step(page)
            assert asks_before_leaving(page)

            page.fill("#seed", "5")
            expect(page.locator("#changes")).to_contain_text("does not have your new seed")
            page.press("#seed", "Enter")
            choose(page, "Start again")
            expect(shown(page, "received")).to_contain_text('"seed": 5')
        expect(page.locator("#problem")).to_contain_text("The session has ended")
        expect(page.locator("#run")).to_be_disabled()


@pytest.mark.slow
def test_an_environment_written_for_openenv_is_played():
    from openenv.core.env_server import interfaces, types

    class Say(types.Action):
        message: str = Field(description="What to echo")

    class Heard(types.Observation):
        echoed: str = ""

    class Theirs(interfaces.Environment):
        state = types.State(episode_id="theirs")

        def reset(self):
            return Heard(echoed="ready")

        def step(self, action):
            return Heard(echoed=action.message, reward=len(action.message) / 10)

    with playground(create_app(Theirs, Say, Heard, playground=True)) as page:
        control(page, "message").fill("hello")
        step(page)
        expect(shown(page, "echoed")).to_have_text("hello")
        expect(page.locator(".cell .chip")).to_have_text("reward 0.5")
        expect(shown(page, "episode_id", "#state")).to_have_text("theirs")
