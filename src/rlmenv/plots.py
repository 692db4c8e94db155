"""Line charts as SVG, for the evaluation report and the training curve."""

import io
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from xml.dom import minidom

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.path import Path

# These mid tones show on a light page and on a dark one. The markers are for print and for colour-blind readers.
_LINES: Sequence[dict[str, Any]] = (
    {"color": "#6870e8", "marker": "o"},
    {"color": "#bf7d0c", "marker": "s"},
    {"color": "#1593a6", "marker": "^"},
    {"color": "#cf4fa0", "marker": "D"},
    {"color": "#259460", "marker": "v"},
    {"color": "#7f879a", "marker": "P"},
)
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",  # Text stays text, so that it can be searched and a page can restyle it.
    "text.parse_math": False,  # A price such as $0.25 is not a formula.
    "lines.linewidth": 2,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans"],
    "axes.titlelocation": "left",
    "axes.titlesize": "medium",
    "axes.titleweight": "bold",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#7f879a",
    "grid.alpha": 0.3,
    "xtick.bottom": False,
    "ytick.left": False,
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
}
_CHART_INCHES = (5.6, 3.3)
# Tied series stay visible at their true height: their points stand side by side, and their lines take turns on top.
_SERIES_OFFSET = 0.022  # As a share of the x axis.
_STRIPES = 48  # The x axis has this many stripes, and in each the next line is on top.
_ROOM_FOR_LABELS = 66  # The characters that fit along the x axis.

_drawing = threading.Lock()  # matplotlib's style is the whole process's, and reports are drawn on threads.


@dataclass(frozen=True, slots=True)
class Point:
    """A point on a line, or a gap in it if `y` is NaN.

    An `interval` is drawn as a bar, and a `note` shows when the pointer is over the point.
    """

    x: float
    y: float
    interval: tuple[float, float] | None = None
    note: str = ""


@dataclass(frozen=True, kw_only=True)
class Chart:
    """A line chart with a line for each of its named `series`.

    Attributes:
        x_ticks: The labels of the x axis, by position. By default they are whole numbers. If there is no room
            for them, they are slanted and keep only their first lines.
        y_format: Turns a value into its label on the y axis.
        y_includes: Values that the y axis reaches, whatever the points are.
    """

    title: str
    series: Mapping[str, Sequence[Point]]
    x_label: str
    x_ticks: Mapping[float, str] | None = None
    y_format: Callable[[float], str] = "{:g}".format
    y_includes: Sequence[float] = (0.0,)


def draw_svg(*charts: Chart, embedded: bool = False) -> str:
    """Draw charts side by side, and return one `<svg>` element.

    An `embedded` picture goes into a web page, so it leaves its background and its visible titles to that page.
    """
    from matplotlib import style  # Importing matplotlib takes longer than importing the rest of rlmenv.
    from matplotlib.figure import Figure

    title, svg = "; ".join(chart.title for chart in charts), io.StringIO()
    width, height = _CHART_INCHES
    # The salt makes the ids in a picture repeatable, and different from those of another picture in the same page.
    with _drawing, style.context(["default", _STYLE, {"svg.hashsalt": title}]):
        figure = Figure(figsize=(width * max(1, len(charts)), height), layout="constrained")
        notes: dict[str, list[str]] = {}
        for number, chart in enumerate(charts, 1):
            axes = figure.add_subplot(1, len(charts), number, title="" if embedded else chart.title)
            notes |= _draw_chart(axes, chart, f"chart-{number}")
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(svg, format="svg", transparent=embedded, metadata=no_metadata)
    return _with_titles(svg.getvalue(), title, notes)


def _draw_chart(axes: "Axes", chart: Chart, chart_id: str) -> dict[str, list[str]]:
    """Draw on `axes`, and return the notes of each series' points by the id of their group in the SVG."""
    xs = [point.x for points in chart.series.values() for point in points]
    first, last = min(xs, default=0), max(xs, default=0)
    span = last - first or 1
    notes = {}
    for number, (name, points) in enumerate(chart.series.items()):
        offset = (number - (len(chart.series) - 1) / 2) * _SERIES_OFFSET * span
        look, points_id = _LINES[number % len(_LINES)], f"{chart_id}-points-{number}"
        x, y = [point.x + offset for point in points], [point.y for point in points]
        axes.plot(x, y, color=look["color"], zorder=2)
        if len(chart.series) > 1:
            [on_top] = axes.plot(x, y, color=look["color"], zorder=2.5)
            on_top.set_clip_path(_stripes(number, len(chart.series)), axes.transAxes)
        axes.plot(x, y, linestyle="none", markersize=5.5, label=name, gid=points_id, zorder=3, **look)
        for point in points:
            if point.interval is not None:
                axes.vlines(point.x + offset, *point.interval, color=look["color"], alpha=0.55, linewidth=1.2)
        notes[points_id] = [point.note for point in points if math.isfinite(point.y)]

    axes.set_xlabel(chart.x_label)
    axes.update_datalim([((first + last) / 2 + side * span / 2, y) for side in (-1, 1) for y in chart.y_includes])
    axes.autoscale_view()
    axes.yaxis.set_major_formatter(lambda value, _: chart.y_format(value))
    if chart.x_ticks is None:
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    else:
        _label_x_axis(axes, chart.x_ticks)
    if len(chart.series) > 1:
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=6, frameon=False, handletextpad=0.1, columnspacing=1)
    return notes


def _stripes(first: int, step: int) -> "Path":
    """Every `step`th upright stripe of a chart, in the coordinates of its axes."""
    from matplotlib.path import Path
    from matplotlib.transforms import Affine2D

    places = (Affine2D().translate(stripe, 0).scale(1 / _STRIPES, 1) for stripe in range(first, _STRIPES, step))
    return Path.make_compound_path(*map(Path.unit_rectangle().transformed, places))


def _label_x_axis(axes: "Axes", ticks: Mapping[float, str]) -> None:
    widest = max((len(line) for label in ticks.values() for line in label.splitlines()), default=0)
    if (widest + 1) * len(ticks) <= _ROOM_FOR_LABELS:
        axes.set_xticks(list(ticks), list(ticks.values()))
    else:
        first_lines = [label.partition("\n")[0] for label in ticks.values()]
        axes.set_xticks(list(ticks), first_lines, rotation=35, ha="right", rotation_mode="anchor")


def _with_titles(svg: str, title: str, notes: Mapping[str, Sequence[str]]) -> str:
    """Give the picture and its points `<title>` elements, which tooltips and screen readers use."""
    document = minidom.parseString(svg)

    def add_title(element: minidom.Element, text: str) -> None:
        child = document.createElement("title")
        child.appendChild(document.createTextNode(text))
        element.insertBefore(child, element.firstChild)

    [root] = document.getElementsByTagName("svg")
    root.setAttribute("role", "img")
    add_title(root, title)
    for group in root.getElementsByTagName("g"):
        for marker, note in zip(
            group.getElementsByTagName("use"), notes.get(group.getAttribute("id"), ()), strict=False
        ):
            if note:
                add_title(marker, note)
        if group.hasAttribute("id"):
            group.removeAttribute("id")  # matplotlib gives every picture the same ones, and a page may have several.
    return root.toxml()
