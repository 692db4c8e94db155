"""The written page in Chromium, opened from disk."""

import contextlib

import pytest

from rlmenv import read_trace
from rlmenv.viewer import write_view
from tests.support.browser import HOSTILE_TEXT, expect, open_page
from tests.viewer.runs import HOSTILE_NAME, QUESTION, WIDTH, record_batches, record_citing, record_tour

pytestmark = pytest.mark.browser

BRIGHTNESS = "getComputedStyle(document.body).backgroundColor.match(/\\d+/g).reduce((sum, part) => sum + part / 3, 0)"
ROW_IDS = "[...document.querySelectorAll('[role=treeitem]')].map(row => row.dataset.id)"


@contextlib.contextmanager
def viewing(trace, fragment="", **options):
    address = write_view(trace).as_uri()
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


def test_it_shows_the_tree_the_costs_the_reward_and_what_ran_in_parallel(tour):
    path, result = tour
    with viewing(path) as page:
        expect(page.locator("h1")).to_contain_text(QUESTION)
        tokens, cost = f"{result.usage.total_tokens:,}", f"${result.usage.cost_usd:.4f}"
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
        page.keyboard.type("(")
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
        expect(page.locator("#detail .answer pre")).to_have_text(HOSTILE_TEXT)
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
