import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import matplotlib

from rlmenv.plots import Chart, Point, draw_svg
from rlmenv.train.folder import draw_curve

AWKWARD = r"$1 <b>&amp; \frac{ $2"


def texts(svg, tag):
    return [element.text for element in ElementTree.fromstring(svg).findall(f".//{{*}}{tag}")]


def markers(svg):
    return [(float(use.get("x")), float(use.get("y"))) for use in ElementTree.fromstring(svg).findall(".//{*}use")]


def chart(title="Title", **series):
    return Chart(title=title, series=series or {"line": [Point(1, 2)]}, x_label="x")


def test_text_stays_text():
    series = {AWKWARD: [Point(1, 2, note=AWKWARD)], "other": []}
    svg = draw_svg(Chart(title=AWKWARD, series=series, x_label=AWKWARD, x_ticks={1: AWKWARD}))
    assert texts(svg, "text").count(AWKWARD) == 4 and texts(svg, "title") == [AWKWARD, AWKWARD]


def test_each_note_is_on_its_own_point_and_a_value_that_is_not_finite_has_none():
    points = [Point(1, 0, note="low"), Point(2, math.nan, note="lost"), Point(3, 5, note="high")]
    svg = ElementTree.fromstring(draw_svg(chart(line=points)))
    heights = {use.findtext("{*}title"): -float(use.get("y")) for use in svg.findall(".//{*}use")}
    assert list(heights) == ["low", "high"] and heights["low"] < heights["high"]


def test_labels_that_would_overlap_are_left_out():
    ticks = {0: "first", 0.1: "crowded", 10: "last"}
    svg = draw_svg(Chart(title="", series={"": [Point(x, 1) for x in ticks]}, x_label="", x_ticks=ticks))
    assert {"first", "crowded", "last"} & set(texts(svg, "text")) == {"first", "last"}


def test_the_training_curve_has_a_point_for_each_step_and_no_empty_chart():
    svg = draw_curve({"Loss": [(1, 2.0), (2, 0.0)], "Skipped": []})
    (first_x, first_y), (second_x, second_y) = markers(svg)
    assert first_x < second_x and first_y < second_y
    assert "Loss" in texts(svg, "text") and "Skipped" not in svg
    assert markers(draw_curve({"Skipped": []})) == []


def test_drawing_neither_follows_nor_changes_the_users_style():
    expected = draw_svg(chart())
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}), ThreadPoolExecutor(3) as threads:
        before = repr(matplotlib.rcParams)
        assert list(threads.map(draw_svg, [chart()] * 3)) == [expected] * 3
        assert repr(matplotlib.rcParams) == before


def test_matplotlib_loads_only_to_draw_and_pyplot_never():
    code = """
import sys, rlmenv.eval, rlmenv.train
from rlmenv.train.folder import draw_curve
assert "matplotlib" not in sys.modules
draw_curve({"Loss": [(1, 1.0)]})
assert "matplotlib" in sys.modules and "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
