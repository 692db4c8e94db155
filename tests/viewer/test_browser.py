"""The written page in Chromium, opened from disk."""

import contextlib

import pytest

from rlmenv import LocalRLMRunner, read_trace
from rlmenv.replay import replay_prompts
from rlmenv.text import dollars
from rlmenv.viewer import write_view
from tests.support.browser import HOSTILE_TEXT, expect, open_page
from tests.support.scripts import is_subcall, repl
from tests.viewer.runs import HOSTILE_NAME, QUESTION, WIDTH, record_batches, record_citing, record_reading, record_tour

pytestmark = pytest.mark.browser

BRIGHTNESS = "getComputedStyle(document.body).backgroundColor.match(/\\d+/g).reduce((sum, part) => sum + part / 3, 0)"
ROW_IDS = "[...document.querySelectorAll('[role=treeitem]')].map(row => row.dataset.id)"

NEEDLE = f"The crate is in Bergen. {HOSTILE_TEXT}"
SECOND_HALF, CHILD = "q1.t1.c1.s2", "q1.t1.c1.s3"


@pytest.fixture(scope="module")
def reading(tmp_path_factory):
    """A trace with long prompts and a wrong answer, the whole of those prompts, and the run's result."""
    path = tmp_path_factory.mktemp("reading") / "<b id=injected>.jsonl"
    result = record_reading(path, NEEDLE, expected_answer="Bergen")
    return path, replay_prompts(path), result


@contextlib.contextmanager
def viewing(trace, fragment="", prompts=None, **options):
    address = write_view(trace, prompts=prompts).as_uri()
    with open_page(**options) as page:
        loaded = []
        page.on("request", lambda request: loaded.append(request.url))
        page.goto(address + fragment)
        yield page
        assert {url.partition("#")[0] for url in loaded} == {address}


def press(page, *keys):
    """Gives the id of the step that is then selected."""
    for key in keys:
        page.keyboard.press(key)
    return page.get_attribute("[aria-selected=true]", "data-id")


def off_centre(page, inner, outer):
    """How many pixels the middle of one element lies above or below the middle of another."""
    one, other = (page.locator(each).first.bounding_box() for each in (inner, outer))
    return abs(one["y"] + one["height"] / 2 - other["y"] - other["height"] / 2)


def test_it_shows_the_tree_the_costs_the_reward_and_what_ran_in_parallel(tour):
    path, result = tour
    with viewing(path) as page:
        expect(page.locator("h1")).to_contain_text(QUESTION)
        tokens, cost = f"{result.usage.total_tokens:,}", dollars(result.usage.cost_usd)
        assert page.locator("#totals dd").all_text_contents()[:5] == ["final", "1", "10", tokens, cost]
        assert page.locator('[data-id="q1"] .figure').all_text_contents()[:2] == [tokens, cost]
        expect(page.locator(".score")).to_have_text(["REPLRubric1", "outcome1", "processskipped"])
        expect(page.locator('[data-id="q1.t3.c1.s1.t1.c1.s1"]')).to_have_attribute("aria-level", "7")
        expect(page.locator("#peak")).to_have_text(f"up to {WIDTH} model calls at a time")

        page.click('[data-id="q1.t1"]')
        code, output, error = page.locator(".nested pre").all_text_contents()
        assert (code, output) == ("print(context)\nmissing_name", "Bergen\n") and "NameError" in error

        page.click('[data-id="q1.t2.c1.s1"]')
        press(page, "z")
        bars = [page.locator(f'[data-id="q1.t2.c1.s{n}"] .bar').bounding_box() for n in range(1, WIDTH + 1)]
        assert max(bar["x"] for bar in bars) < min(bar["x"] + bar["width"] for bar in bars)
        page.click('[data-id="q1"]')
        page.click("#lanes", position={"x": 3, "y": 3})
        assert press(page) == "q1.t2.c1.s1"


def test_it_works_by_keyboard_alone_in_light_and_dark(tour):
    with viewing(tour[0], "#q1.t2", color_scheme="dark") as page:
        assert page.evaluate(BRIGHTNESS) < 40
        assert press(page, "t") == "q1.t2" and page.evaluate(BRIGHTNESS) > 220
        assert press(page, "ArrowLeft", "ArrowDown") == "q1.t3"
        assert press(page, "k", "ArrowRight", "ArrowRight") == "q1.t2.c1"
        assert [press(page, key) for key in ("End", "Home", "e", "e", "E")] == [
            *("q1.t4.c1", "q1"),
            *("q1.t1.c1", "q1.t2.c1.s3", "q1.t1.c1"),
        ]

        assert press(page, "/", *"NEEDLE") == "q1.t2.c1"  # The cell's stderr reports its failed call.
        assert page.evaluate(ROW_IDS) == ["q1", "q1.t2", "q1.t2.c1", "q1.t2.c1.s3", "q1.t3"]
        assert press(page, "Enter") == "q1.t2.c1.s3"
        expect(page.locator("#detail mark")).to_have_text(["needle"])
        page.fill("#search", "needle(")
        expect(page.locator("#rows")).to_have_text("Nothing matches.")
        assert press(page, "Escape", "Tab") == "q1.t2.c1.s3" and len(page.evaluate(ROW_IDS)) == 18
        expect(page.locator("#detail")).to_be_focused()

        page.click("#errors")
        assert page.evaluate(ROW_IDS) == ["q1", "q1.t1", "q1.t1.c1", "q1.t2", "q1.t2.c1", "q1.t2.c1.s3"]


def test_text_stays_text(tmp_path):
    path = tmp_path / "<b id=injected>.jsonl"
    record_tour(path, HOSTILE_TEXT)
    with viewing(path) as page:
        expect(page.locator("h1")).to_have_text(f"{QUESTION} {HOSTILE_TEXT}")
        expect(page.locator("#detail .right pre")).to_have_text(HOSTILE_TEXT)
        assert page.title().startswith(path.name)
        page.fill("#search", "<img src=x")
        expect(page.locator("#detail mark").first).to_have_text("<img src=x")
        assert press(page, "Escape", *"j" * 17) == "q1.t4.c1"


def test_a_cut_off_trace_shows_what_was_still_running(tour, tmp_path):
    whole = tour[0].read_bytes()
    path = tmp_path / "cut.jsonl"
    path.write_bytes(whole[: whole.index(b'{"event":"call_finished","id":"q1.t2.c1.s') + 30])
    with viewing(path) as page:
        expect(page.locator("#notices")).to_contain_text("cut off")
        expect(page.locator("#totals dd").first).to_have_text("unfinished")
        expect(page.locator("#rows .chip.unfinished")).to_have_count(2 + WIDTH)
    path.write_bytes(whole.partition(b"\n")[0] + b"\n")
    with viewing(path) as page:
        page.fill("#search", "x")
        page.fill("#search", "")
        for button in ("#fold", "#zoom", "#theme"):
            page.click(button)
        expect(page.locator("#rows")).to_have_text("This trace has no events yet.")


def test_ten_thousand_events_draw_only_the_rows_in_view(tmp_path):
    record_batches(path := tmp_path / "large.jsonl", cells=5, calls=1000)
    assert len(read_trace(path).events) > 10_000
    with viewing(path) as page:
        page.click("text=Expand")
        page.focus("#tree")
        assert press(page, "End", "k", "k") == "q1.t5.c1.s1000"
        assert len(page.evaluate(ROW_IDS)) < 60
        page.fill("#search", "piece 3-777;")
        expect(page.locator("#found")).to_have_text("1 step")
        assert press(page) == "q1.t4.c1.s778"
        page.fill("#search", "lorem")
        assert off_centre(page, "[aria-selected=true]", "#tree") < 2


def test_an_answer_shows_its_evidence_with_its_childs_and_its_files_as_text(tmp_path):
    record_citing(path := tmp_path / "run.jsonl", HOSTILE_TEXT)
    with viewing(path) as page:
        places = [f"Evidence 1: {HOSTILE_NAME}, page 2, line 2", "Evidence 2: deck.txt, line 1"]
        expect(page.locator("#detail .evidence summary")).to_have_text(places)
        expect(page.locator("#detail .evidence pre")).to_have_text([HOSTILE_TEXT, "The mate slept."])
        expect(page.locator("#detail details", has_text="Files delivered")).to_contain_text(HOSTILE_NAME)
        for step in ("q1.t1.c1.s1", "q1.t1.c1.s1.t1.c1"):
            page.click(f'[data-id="{step}"]')
            expect(page.locator("#detail .evidence pre")).to_have_text(["The mate slept."])
        page.fill("#search", "page 2, line 2")
        assert press(page) in ("q1", "q1.t1.c1") and page.evaluate(ROW_IDS) == ["q1", "q1.t1", "q1.t1.c1"]


def test_the_page_says_what_is_left_out_and_how_to_get_it(reading, monkeypatch):
    monkeypatch.chdir(reading[0].parent)
    command = "rlmenv view '<b id=injected>.jsonl' --whole-prompts"
    with viewing(reading[0], f"#{SECOND_HALF}") as page:
        expect(page.locator("#notices")).to_contain_text("Text is left out of 3 long prompts.")
        expect(page.locator("#detail .gap")).to_contain_text(command)
        page.fill("#search", "Entry 4000")
        expect(page.locator("#rows")).to_contain_text("Nothing on this page matches, but it does not have all the text")
        expect(page.locator("#rows")).to_contain_text(command)


def test_whole_prompts_are_found_and_read_as_text(reading):
    with viewing(reading[0], prompts=reading[1]) as page:
        expect(page.locator("#notices")).to_be_hidden()
        page.fill("#search", f"{NEEDLE} Entry 4322")  # The prompt has a line break there.
        expect(page.locator("#found")).to_have_text("2 steps")
        assert press(page) == SECOND_HALF and page.locator(".gap").count() == 0
        page.click("text=Show all")
        assert page.locator("#detail pre").first.text_content() == read_trace(reading[0]).stored_context()[60_000:]


def test_n_follows_a_search_and_a_match_comes_to_the_middle(reading):
    with viewing(reading[0], prompts=reading[1]) as page:
        assert press(page, "/", *"Entry 4000") == SECOND_HALF
        assert off_centre(page, "#detail mark", "#detail") < 2
        steps = [press(page, key) for key in ("Enter", "n", "N", "Shift+Enter")]
        assert steps == [CHILD, SECOND_HALF, CHILD, SECOND_HALF]
        expect(page.locator("#search")).to_have_value("Entry 4000")
        page.fill("#search", "Entry 5990")  # In the last lines.
        assert off_centre(page, "#detail mark", "#detail") < 2

        page.set_viewport_size({"width": 400, "height": 700})
        page.fill("#search", "Entry 4000")
        expect(page.locator("#search")).to_be_in_viewport()
        press(page, "Enter")
        expect(page.locator("#detail mark")).to_be_in_viewport()


def record_sending(path, text):
    """A run that sends `text` in two sub-calls. Gives their whole prompts."""
    code = repl("llm_query_batched([context, context])\nFINAL(1)")
    LocalRLMRunner(lambda messages: "A zebra." if is_subcall(messages) else code).run(text, "q", trace=path)
    return replay_prompts(path)


def place(page):
    """Which match is the current one, and the word that follows it."""
    after = page.locator("mark.current").evaluate("mark => mark.nextSibling.textContent.slice(0, 20)")
    return page.text_content(".match b"), after.split()[0]


def test_n_visits_every_match_of_a_step_also_in_the_hidden_part_of_a_text(tmp_path):
    text = "".join("filler\n" * lines + f"zebra {number} " for number, lines in enumerate([100, 60, 6000, 6000], 1))
    first, second = "q1.t1.c1.s1", "q1.t1.c1.s2"
    with viewing(path := tmp_path / "run.jsonl", prompts=record_sending(path, text)) as page:
        page.fill("#search", "zebra")
        for number, key in enumerate(["Enter", "Enter", "n", "n"], 1):
            assert place(page) == (f"Match {number} of 5", str(number))
            assert off_centre(page, "mark.current", "#detail") < 2
            assert press(page, key) == first
        assert place(page) == ("Match 5 of 5", ".")  # In the reply.
        assert press(page, "n") == second and place(page) == ("Match 1 of 5", "1")
        assert press(page, "N") == first and place(page) == ("Match 5 of 5", ".")
        page.click("summary >> text=Prompt")  # A text that the reader has closed opens again.
        assert press(page, "N") == first and place(page) == ("Match 4 of 5", "4")
        assert off_centre(page, "mark.current", "#detail") < 2

        page.click("text=Show all")
        assert place(page) == ("Match 4 of 5", "4") and off_centre(page, "mark.current", "#detail") < 2
        assert press(page, "N") == first and place(page) == ("Match 3 of 5", "3")
        assert page.locator("#detail pre").first.text_content() == text


def test_a_common_word_is_counted_in_full_and_drawn_in_part_and_s_skips_it(tmp_path):
    text = "".join(f"zebra {number} " for number in range(1, 100_001))
    with viewing(path := tmp_path / "run.jsonl", "#q1.t1.c1.s1", prompts=record_sending(path, text)) as page:
        page.fill("#search", "zebra")
        assert place(page) == ("Match 1 of 100,001", "1")
        assert press(page, "Enter") == "q1.t1.c1.s1"
        assert [press(page, key) for key in "sSs"] == ["q1.t1.c1.s2", "q1.t1.c1.s1", "q1.t1.c1.s2"]
        assert press(page, "N", "N") == "q1.t1.c1.s1" and place(page) == ("Match 100,000 of 100,001", "100000")
        page.evaluate("for (let n = 0; n < 2000; n++) document.dispatchEvent(new KeyboardEvent('keydown', {key: 'N'}))")
        assert place(page) == ("Match 98,000 of 100,001", "98000") and off_centre(page, "mark.current", "#detail") < 2
        assert page.locator("#detail mark").count() <= 501 and len(page.text_content("#detail")) < 21_000


def test_a_search_that_finds_nothing_leaves_no_highlight(tour):
    with viewing(tour[0]) as page:
        press(page, "/", *"needle")
        expect(page.locator("#detail mark").first).to_be_visible()
        page.keyboard.press("x")
        expect(page.locator("#found")).to_have_text("0 steps")
        assert page.locator("#detail mark").count() == 0 and page.text_content(".match") == ""


def test_show_all_keeps_the_focus_and_the_place(reading):
    with viewing(reading[0], f"#{SECOND_HALF}", prompts=reading[1]) as page:
        page.focus("text=Show all")
        top = page.evaluate("detail.scrollTop")
        press(page, "Enter")
        expect(page.locator("#detail pre").first).to_be_focused()
        assert page.evaluate("detail.scrollTop") == top > 0
        assert press(page, "ArrowDown") == SECOND_HALF  # It scrolls the text.
        assert press(page, "k") == "q1.t1.c1.s1"
        expect(page.locator("#detail")).to_be_focused()

        page.fill("#search", "Entry 4000")
        page.click("text=Show all")
        assert off_centre(page, "#detail mark", "#detail") < 2 and press(page, "n") == CHILD


def test_a_small_cost_shows_its_digits(reading):
    cost = dollars(reading[2].usage.cost_usd)
    assert cost.startswith("$0.00000")
    with viewing(reading[0]) as page:
        assert page.locator("#totals dd").all_text_contents()[4] == cost
        expect(page.locator('[data-id="q1"] .cost')).to_have_text(cost)
        expect(page.locator("#detail .facts")).to_contain_text(cost)
        assert page.locator("#rows .cost").evaluate_all("all => all.every(one => one.scrollWidth <= one.clientWidth)")


# Green is the only colour on the page whose green is well above both its red and its blue.
GREEN_TEXTS = """() => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d");
  const isGreen = (colour) => {
    pen.reset(), (pen.fillStyle = colour), pen.fillRect(0, 0, 1, 1);
    const [red, green, blue] = pen.getImageData(0, 0, 1, 1).data;
    return green > Math.max(red, blue) + 20;
  };
  const all = [...document.querySelectorAll("#totals *, #detail *")];
  return all.filter((one) => isGreen(getComputedStyle(one).borderTopColor)).map((one) => one.textContent);
}"""


@pytest.mark.parametrize(("expected", "green"), [("Oslo", ["1", "Oslo"]), ("Bergen", []), (None, [])])
def test_only_a_right_answer_is_green(tmp_path, expected, green):
    record_reading(path := tmp_path / "run.jsonl", "", expected)
    with viewing(path) as page:
        assert page.evaluate(GREEN_TEXTS) == green
        expect(page.locator("#detail .wrong summary")).to_have_text(["Answer (reward 0)"] * (expected == "Bergen"))
        page.click('[data-id="q1.t1.c1"]')
        expect(page.locator("#detail .answer pre")).to_have_text("Oslo")
        assert "Oslo" not in page.evaluate(GREEN_TEXTS)
