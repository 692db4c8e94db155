import re

import pytest

from rlmenv.eval import COMPARISON, evaluate
from tests.eval.support import number_of, write_tasks
from tests.support.browser import HOSTILE_TEXT, expect, open_page


async def hostile_model(messages):
    if number_of(messages) == 1:
        raise RuntimeError(HOSTILE_TEXT)
    return f"FINAL({HOSTILE_TEXT!r})"


def hostile_report(tmp_path, out, methods):
    tasks = write_tasks(tmp_path, 2, ids=["<b id=injected>#?%20", "fails"])
    evaluate(tasks, hostile_model, out=out, methods=methods, retries=0, system_prompt=HOSTILE_TEXT, price=(1, 1))
    return out / "report.html"


def test_text_stays_text_and_the_only_links_are_to_traces(tmp_path, out):
    page = hostile_report(tmp_path, out, "plain").read_text()
    page = re.sub(r'xmlns(:xlink)?="[^"]*"', "", page)  # These name SVG's vocabularies, and load nothing.
    assert not re.search(r"<script|<img|<b id|url\((?!#)|https?:", page) and "&lt;script&gt;" in page
    links = re.findall(r'href="([^"#][^"]*)"', page)
    assert len(links) == 2 and all((out / link).is_file() for link in links)


def test_a_long_list_keeps_its_errors_and_its_best(tmp_path, out):
    async def model(messages):
        if number_of(messages) == 65:
            raise RuntimeError("down")
        return "172"

    evaluate(write_tasks(tmp_path, 300), model, out=out, methods="plain", traces=False)
    page = (out / "report.html").read_text()
    listed = [int(number) for number in re.findall(r"<td>t(\d+)</td>", page)]
    assert listed == [*range(59), 62, 65, *range(241, 300)] and "120 of 300" in page


def test_control_characters_are_spelt_out(tmp_path, out):
    evaluate(write_tasks(tmp_path, 1, ids=["a\x1b\u202e"]), lambda messages: "110", out=out, methods="plain")
    assert "<td>a\\x1b\\u202e</td>" in (out / "report.html").read_text()


def test_a_report_with_only_errors_says_that_it_has_nothing_to_plot(tmp_path, out):
    evaluate(write_tasks(tmp_path, 1), lambda messages: 1 / 0, out=out, methods="plain", retries=0)
    assert (out / "report.html").read_text().count("No episode has this figure.") == 2


@pytest.mark.browser
def test_the_report_loads_nothing_and_its_links_open(tmp_path, out):
    report = hostile_report(tmp_path, out, COMPARISON)
    with open_page() as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report.as_uri())
        expect(page.locator("#reward use > title")).to_have_count(4)
        expect(page.locator("#cost use > title")).to_have_count(4)
        expect(page.locator("#warnings")).to_contain_text("4 errors")
        expect(page.locator("#episodes")).to_contain_text("<b id=injected>#?%20")
        assert requests == [report.as_uri()] and page.evaluate("window.injected") is None
        for index in (0, 2):  # An RLM's trace, and the plain method's.
            page.goto(report.as_uri())
            page.locator("#episodes a").nth(index).click()
            expect(page.locator("body")).to_contain_text("Add up, number 0.")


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
