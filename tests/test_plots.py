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


def test_crowded_labels_are_slanted_and_none_is_left_out():
    def labels(count):
        ticks = {x: f"{x}00 to {x}50 KB\n5 tasks" for x in range(count)}
        svg = draw_svg(Chart(title="", series={"": [Point(x, 1) for x in ticks]}, x_label="", x_ticks=ticks))
        assert {f"{x}00 to {x}50 KB" for x in ticks} <= set(texts(svg, "text"))
        return "rotate(-35" in svg, "5 tasks" in svg

    assert (labels(3), labels(12)) == ((False, True), (True, False))


def test_tied_points_stand_side_by_side_at_their_true_height():
    tied = {name: [Point(1, 0.5, note=name), Point(2, 1)] for name in "abc"}
    points = ElementTree.fromstring(draw_svg(chart(**tied))).findall(".//{*}use[{*}title]")
    a, b, c = (float(point.get("x")) for point in points)
    assert b - a > 5.5 and c - b > 5.5 and len({point.get("y") for point in points}) == 1


def test_a_line_does_not_cross_a_gap():
    svg = ElementTree.fromstring(draw_svg(chart(line=[Point(1, 1), Point(2, math.nan), Point(3, 1), Point(4, 1)])))
    [line] = [path.get("d") for path in svg.findall(".//{*}g/{*}path") if "stroke: #6870e8" in path.get("style")]
    assert [word for word in line.split() if word.isalpha()] == ["M", "M", "L"]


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
