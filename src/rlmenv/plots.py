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

# These mid tones show on a light page and on a dark one. The dashes are for print and for colour-blind readers.
_LINES: Sequence[dict[str, Any]] = (
    {"color": "#6870e8", "linestyle": "solid"},
    {"color": "#bf7d0c", "dashes": (3.5, 2)},
    {"color": "#1593a6", "dashes": (6, 1.5, 1, 1.5)},
    {"color": "#cf4fa0", "dashes": (1, 1.5)},
    {"color": "#259460", "dashes": (8, 2)},
    {"color": "#7f879a", "dashes": (2, 2)},
)
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",  # Text stays text, so that it can be searched and a page can restyle it.
    "text.parse_math": False,  # A price such as $0.25 is not a formula.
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
_CHART_INCHES = (5.6, 3.1)
_SERIES_OFFSET = 0.016  # As a share of the x axis. Series stand side by side, so equal values do not hide each other.
_TICK_SPACING = 0.14  # The least share of the x axis between two labels.

_drawing = threading.Lock()  # matplotlib's style is the whole process's, and reports are drawn on threads.


@dataclass(frozen=True, slots=True)
class Point:
    """A point on a line. An `interval` is drawn as a bar, and a `note` shows when the pointer is over the point."""

    x: float
    y: float
    interval: tuple[float, float] | None = None
    note: str = ""


@dataclass(frozen=True, kw_only=True)
class Chart:
    """A line chart with a line for each of its named `series`.

    Attributes:
        x_ticks: The labels of the x axis, by position. By default they are whole numbers.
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
    """Draw on `axes`, and return the notes of each line's points by the line's id."""
    xs = [point.x for points in chart.series.values() for point in points]
    first, last = min(xs, default=0), max(xs, default=0)
    span = last - first or 1
    notes = {}
    for number, (name, given) in enumerate(chart.series.items()):
        points = [point for point in given if math.isfinite(point.y)]
        offset = (number - (len(chart.series) - 1) / 2) * _SERIES_OFFSET * span
        look, line_id = _LINES[number % len(_LINES)], f"{chart_id}-line-{number}"
        x, y = [point.x + offset for point in points], [point.y for point in points]
        axes.plot(x, y, marker="o", markersize=4.5, label=name, gid=line_id, **look)
        for point in points:
            if point.interval is not None:
                axes.vlines(point.x + offset, *point.interval, color=look["color"], alpha=0.55, linewidth=1.2)
        notes[line_id] = [point.note for point in points]

    axes.set_xlabel(chart.x_label)
    axes.update_datalim([((first + last) / 2 + side * span / 2, y) for side in (-1, 1) for y in chart.y_includes])
    axes.autoscale_view()
    axes.yaxis.set_major_formatter(lambda value, _: chart.y_format(value))
    if chart.x_ticks is None:
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    else:
        ticks = _spaced_out(sorted(chart.x_ticks), _TICK_SPACING * span)
        axes.set_xticks(ticks, [chart.x_ticks[tick] for tick in ticks])
    if len(chart.series) > 1:
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, handlelength=3.5)
    return notes


def _spaced_out(positions: Sequence[float], least_gap: float) -> list[float]:
    kept: list[float] = []
    for position in positions:
        if not kept or position - kept[-1] >= least_gap:
            kept.append(position)
    return kept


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
