import html
import re
import shutil
from pathlib import Path

import pytest

from rlmenv.eval import COMPARISON, evaluate, formatting, read_summary
from rlmenv.eval.report import render_report
from rlmenv.text import dollars
from tests.eval.support import number_of, sized_tasks, write_tasks
from tests.support.browser import HOSTILE_TEXT, expect, open_page


async def hostile_model(messages):
    if number_of(messages) == 1:
        raise RuntimeError(HOSTILE_TEXT)
    return f"FINAL({HOSTILE_TEXT!r})"


def hostile_report(tmp_path, out, methods):
    tasks = write_tasks(tmp_path, 2, ids=["<b id=injected>#?%20", "fails"])
    evaluate(tasks, hostile_model, out=out, methods=methods, retries=0, system_prompt=HOSTILE_TEXT, price=(1, 1))
    return out / "report.html"


def rows(page, section):
    """The text of each cell in a list of episodes."""
    body = page.split(f'<section id="{section}">')[1].split("</section>")[0]
    cells = (re.findall(r"<td.*?>(.*?)</td>", row, re.S) for row in body.split("<tr id=")[1:])
    return [[" ".join(html.unescape(re.sub("<.*?>", " ", cell)).split()) for cell in row] for row in cells]


def headings(page):
    return re.findall(r'<a class="\w+" href="#\w+">(.*?)</a>', page)


def test_text_stays_text_and_the_only_links_are_to_traces(tmp_path, out):
    page = hostile_report(tmp_path, out, "plain").read_text()
    page = re.sub(r'xmlns(:xlink)?="[^"]*"', "", page)  # These name SVG's vocabularies, and load nothing.
    assert not re.search(r"<script|<img|<b id|url\((?!#)|https?:", page) and "&lt;script&gt;" in page
    links = re.findall(r'href="([^"#][^"]*)"', page)
    assert len(links) == 2 and all((out / link).is_file() for link in links)


def test_each_outcome_has_its_list_and_an_error_has_no_time_or_tokens(tmp_path, out):
    def model(messages):
        return ["110", "7", "", None][number] if (number := number_of(messages)) < 3 else 1 / 0

    evaluate(write_tasks(tmp_path, 4), model, out=out, methods="plain", retries=1)
    page = (out / "report.html").read_text()
    assert headings(page) == ["Wrong answers (1)", "No answer (1)", "Errors (1)", "Right answers (1)"]
    [wrong], [unanswered], [error] = (rows(page, section) for section in ("wrong", "unanswered", "error"))
    assert wrong[:5] == ["t1", "plain", "7", "111", "0"] and float(wrong[7]) > 0
    assert unanswered[0] == "t2" and unanswered[3:5] == ["112", "-0.1"]
    assert "division by zero" in error.pop(2) and error == ["t3", "plain", "2", "8 B", "Trace"]


def test_a_rubric_of_ones_own_calls_no_answer_wrong(tmp_path, out):
    def rubric(action, observation, task):
        return [0, 0.5, 7][int(task.id[1])]

    evaluate(write_tasks(tmp_path, 3), lambda messages: "1", out=out, methods="plain", rubric=rubric, traces=False)
    expected = ["Reward of 0 or less (1)", "Reward between 0 and 1 (1)", "Reward of 1 or more (1)"]
    assert headings((out / "report.html").read_text()) == expected


def test_in_a_long_evaluation_wrong_answers_get_the_rows_and_the_links(tmp_path, out, monkeypatch):
    monkeypatch.setattr("rlmenv.eval.episode_lists.MOST_ROWS", 5)
    monkeypatch.setattr("rlmenv.eval.report._MOST_VIEWS", 4)

    async def model(messages):
        if (number := number_of(messages)) == 20:
            raise RuntimeError("down")
        return "0" if number in (13, 17, 21, 23) else str(number + 110)

    evaluate(write_tasks(tmp_path, 24), model, out=out, methods="plain", retries=0)
    page = (out / "report.html").read_text()
    unlinked = "traces/plain/000023-t23-0.jsonl"
    expected = [("t13", "Trace"), ("t17", "Trace"), ("t21", "Trace"), ("t23", unlinked)]
    assert [(row[0], row[-1]) for row in rows(page, "wrong")] == expected and (out / unlinked).is_file()
    assert [(row[0], row[-1]) for row in rows(page, "error")] == [("t20", "Trace")]
    assert [row[0] for row in rows(page, "right")] == ["t0", "t1", "t2", "t3", "t4"] and "has 5 of 19" in page
    assert len(list(out.rglob("traces/*/*.html"))) == 4 and "rlmenv view PATH" in page


def test_a_long_answer_can_be_read_to_where_it_goes_wrong(tmp_path, out):
    answer = "word " * 200 + "end"
    evaluate(write_tasks(tmp_path, 1), lambda messages: answer, out=out, methods="plain", traces=False)
    assert rows((out / "report.html").read_text(), "wrong")[0][2].endswith(answer)


def test_a_first_release_folder_shows_every_episode(out):
    shutil.copytree(Path(__file__).with_name("version_1"), out)
    page = render_report(out, summary := read_summary(out))
    assert headings(page) == ["Wrong answers (2)", "Errors (1)", "Unscored (1)", "Right answers (3)"]
    assert [row[2:4] for row in rows(page, "wrong")] == [["3", "112"], ["3", "113"]]
    assert [(group.size_range, group.tasks) for group in summary.size_groups] == [((8, 8), 4)]
    assert summary.by_method["rlm"].duration_s.median > 0.1  # The error's stored 0.0 is no part of it.
    assert "on 1 of 3 episodes" in page and "the mean is 0.500 for plain, 0.267 for rlm." in page


def test_small_amounts_do_not_read_as_zero():
    assert [formatting.seconds(time) for time in (0.0038, 0.04, 0.999, 1234.56)] == ["0.0038", "0.04", "1", "1,234.6"]
    assert [dollars(cost) for cost in (3.3e-5, 0, 0.25, None)] == ["$0.000033", "$0", "$0.25", "unknown"]
    assert [dollars(cost) for cost in (1.2345e-9, 0.3, 0.9996, 1234.5)] == [
        "$0.00000000123",
        "$0.30",
        "$1.00",
        "$1,234.50",
    ]


def test_control_characters_are_spelt_out(tmp_path, out):
    evaluate(write_tasks(tmp_path, 1, ids=["a\x1b\u202e"]), lambda messages: "110", out=out, methods="plain")
    assert ">a\\x1b\\u202e</td>" in (out / "report.html").read_text()


def test_a_report_with_only_errors_says_that_it_has_nothing_to_plot(tmp_path, out):
    evaluate(write_tasks(tmp_path, 1), lambda messages: 1 / 0, out=out, methods="plain", retries=0)
    page = (out / "report.html").read_text()
    assert page.count("No episode has this figure.") == 2 and "1 model call, tokens and cost unknown" in page


@pytest.mark.browser
def test_the_report_loads_nothing_and_its_links_lead_to_a_trace_and_back(tmp_path, out):
    report = hostile_report(tmp_path, out, COMPARISON)
    with open_page() as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report.as_uri())
        expect(page.locator("#reward use > title")).to_have_count(4)
        expect(page.locator("#cost use > title")).to_have_count(4)
        expect(page.locator("#warnings")).to_contain_text("4 errors")
        expect(page.locator("#wrong td").first).to_have_text("<b id=injected>#?%20")
        for section in ("#wrong", "#error"):
            expect(page.locator(f"{section} td").nth(2)).to_contain_text(HOSTILE_TEXT)
        assert requests == [report.as_uri()] and page.evaluate("window.injected") is None
        for row, task in (("episode-0-depth1-0", 0), ("episode-1-plain-0", 1)):
            page.locator(f"#{row} a").click()
            expect(page.locator("body")).to_contain_text(f"Add up, number {task}.")
            page.locator("a[href*='report.html']").click()
            expect(page.locator("tr:target")).to_have_id(row)
            expect(page.locator("tr:target")).to_be_in_viewport()


@pytest.mark.browser
def test_each_of_four_tied_lines_is_on_top_somewhere(out):
    tasks = sized_tasks([1_000, 1_100, 9_000, 9_900])
    evaluate(tasks, lambda messages: "FINAL(1)", out=out, methods=COMPARISON, traces=False)
    colours_along_the_line = """points => {
        const [from, to] = [points.at(-2), points[1]].map(point => point.getBoundingClientRect());
        const colours = new Set();
        for (let x = from.right + 5; x < to.left - 5; x++)
            colours.add(document.elementFromPoint(x, from.y + from.height / 2).style.stroke);
        return colours.size;
    }"""
    with open_page() as page:
        page.goto((out / "report.html").as_uri())
        expect(page.locator("#reward svg")).to_contain_text("9 to 9.9 KB")
        expect(page.locator("#sizes td").first).to_have_text("1 to 1.1 KB")
        assert page.locator("#reward use:has(title)").evaluate_all(colours_along_the_line) == 4


@pytest.mark.browser
@pytest.mark.parametrize(("scheme", "is_light"), [("light", True), ("dark", False)])
def test_the_report_follows_the_colour_scheme_and_fits_a_phone(tmp_path, out, scheme, is_light):
    with open_page(color_scheme=scheme) as page:
        page.set_viewport_size({"width": 390, "height": 800})
        page.goto(hostile_report(tmp_path, out, "plain").as_uri())
        style = page.evaluate(
            "(({backgroundColor, color}) => [backgroundColor, color])(getComputedStyle(document.body))"
        )
        paper, ink = (int(re.search(r"\d+", colour)[0]) for colour in style)
        assert (paper > ink) is is_light and abs(paper - ink) > 150
        label = page.evaluate("getComputedStyle(document.querySelector('#reward text')).fill")
        assert abs(paper - int(re.search(r"\d+", label)[0])) > 120
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
