"""The data that a matplotlib figure shows, as the `chart` of E2B's SDKs. It is read back from what was drawn."""

import collections
import datetime
import math
import re
import sys
from typing import Any

from matplotlib import category, dates, ticker, units
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer, ErrorbarContainer
from matplotlib.patches import PathPatch, Wedge

Chart = dict[str, Any]
Value = float | str | None

# More would make a reply of many megabytes for a client that may want only the picture.
MOST_POINTS = 100_000
# As in "Time (s)" and "Time [s]".
UNIT = re.compile(r"(?:\s\(([^()]+)\)|\[([^][]+)\])\s*$")


def describe(figure: Any) -> Chart | None:
    plots = [axes for axes in figure.axes if axes.has_data() and not hasattr(axes, "_colorbar")]
    title = figure._suptitle and figure._suptitle.get_text()
    if len(plots) > 1:
        return {"type": "superchart", "title": title, "elements": [describe_plot(axes) for axes in plots]}
    return describe_plot(plots[0], title) if plots else None


def describe_plot(axes: Any, outer_title: str | None = None) -> Chart:
    titles = [axes.get_title(place) for place in ("center", "left", "right")]
    title = next(filter(None, titles), outer_title)
    try:
        found = axes.name == "rectilinear" and (pie(axes) or bars(axes) or boxes(axes) or points(axes))
    except Exception:
        # Any library may have drawn it, and a cell that has made its picture must not fail over the chart.
        found = None
    return {"title": title, **(found or {"type": "unknown", "elements": []})}


def number(value: Any) -> float | None:
    """JSON has no NaN and no infinity."""
    return float(value) if value is not None and math.isfinite(value) else None


def name_of(artist: Any, otherwise: str) -> str:
    """matplotlib gives what has no label one that begins with an underscore."""
    label = artist.get_label()
    return label if label and not label.startswith("_") else otherwise


class Scale:
    """Turns the numbers at which things are drawn along an axis back into the dates or categories that they were."""

    def __init__(self, axis: Any):
        self.axis = axis
        self.name: str = axis.get_scale()
        self.categories: dict[float, str] = {}
        # pandas draws a regular time series at the ordinals of its periods.
        self.period = None
        converter = axis.get_converter() if hasattr(axis, "get_converter") else axis.converter
        if isinstance(axis.get_units(), category.UnitData):
            self.name = "categorical"
            self.categories = {place: name for name, place in axis.get_units()._mapping.items()}
        elif isinstance(converter, dates.DateConverter) or converter is units.registry[datetime.datetime]:
            self.name = "datetime"
            self.period = axis.freq if type(converter).__name__ == "PeriodConverter" else None
        self.ticks: list[float] = list(axis.get_majorticklocs())
        self.tick_labels = [str(label) for label in axis.get_major_formatter().format_ticks(self.ticks)]

    def value(self, place: float) -> Value:
        if number(place) is None or self.name != "datetime":
            return self.categories.get(place, number(place))
        if self.period is None:
            return str(dates.num2date(place).isoformat())  # type: ignore[no-untyped-call]
        start = sys.modules["pandas"].Period(ordinal=round(place), freq=self.period).start_time
        return str(start.tz_localize("UTC").isoformat())

    def label(self, place: float) -> str:
        """What a bar or a box at this place is called. Those of a group stand around the tick that names them."""
        has_chosen_ticks = isinstance(self.axis.get_major_locator(), ticker.FixedLocator | category.StrCategoryLocator)
        has_numbers = isinstance(self.axis.get_major_formatter(), ticker.ScalarFormatter)
        if self.ticks and has_chosen_ticks and not has_numbers:
            return self.tick_labels[min(range(len(self.ticks)), key=lambda index: abs(self.ticks[index] - place))]
        value = self.value(place)
        return f"{value:.12g}" if isinstance(value, float) else value or ""


def captions(x_axis: Any, y_axis: Any) -> Chart:
    chart: Chart = {}
    for name, axis in (("x", x_axis), ("y", y_axis)):
        text = axis.get_label_text()
        unit = UNIT.search(text)
        chart |= {f"{name}_label": text or None, f"{name}_unit": unit and (unit[1] or unit[2])}
    return chart


def upright(axes: Any, is_horizontal: bool) -> tuple[Any, Any]:
    """The axis of the labels and that of the values. A chart has no direction, so its x is always the first."""
    return (axes.yaxis, axes.xaxis) if is_horizontal else (axes.xaxis, axes.yaxis)


def pie(axes: Any) -> Chart | None:
    elements = [
        {"label": name_of(wedge, ""), "angle": round(float(wedge.theta2 - wedge.theta1), 4), "radius": float(wedge.r)}
        for wedge in axes.patches
        if isinstance(wedge, Wedge)
    ]
    return {"type": "pie", "elements": elements} if elements else None


def bars(axes: Any) -> Chart | None:
    groups = [container for container in axes.containers if isinstance(container, BarContainer)]
    if not groups:
        return None
    is_horizontal = groups[0].orientation == "horizontal"
    label_axis, value_axis = upright(axes, is_horizontal)
    scale = Scale(label_axis)
    elements = []
    for index, group in enumerate(groups):
        for bar in group:
            place = bar.get_y() + bar.get_height() / 2 if is_horizontal else bar.get_x() + bar.get_width() / 2
            value = number(bar.get_width() if is_horizontal else bar.get_height())
            elements.append({"label": scale.label(place), "group": name_of(group, f"Group {index}"), "value": value})
    return {"type": "bar", **captions(label_axis, value_axis), "elements": elements}


def is_stroked(line: Any) -> bool:
    """Whether its points are joined, rather than only marked."""
    return bool(line.get_linestyle() != "None")


def boxes(axes: Any) -> Chart | None:
    """A box plot leaves only lines and patches, so it is known by its shape: outlines that each have two whiskers."""
    shapes = [line.get_xydata() for line in axes.lines]
    paths: list[Any] = [patch.get_path() for patch in axes.patches if isinstance(patch, PathPatch)]
    # The last vertex of a closed path only says that it is closed.
    shapes += [path.vertices[:-1] for path in paths]
    # An outline returns to its start after four corners, or after ten if it has notches.
    outlines = [shape for shape in shapes if len(shape) in (5, 11) and (shape[0] == shape[-1]).all()]
    if not outlines:
        return None
    for is_horizontal in (False, True):
        across = int(is_horizontal)
        lines_at = collections.defaultdict(list)
        for line in axes.lines:
            if len(line.get_xydata()):
                lines_at[middle(line.get_xydata()[:, across])].append(line)
        places = [middle(outline[:, across]) for outline in outlines]
        found = [box(lines_at[place], across) for place in places]
        if all(found):
            label_axis, value_axis = upright(axes, is_horizontal)
            scale = Scale(label_axis)
            elements = [{"label": scale.label(place), **values} for place, values in zip(places, found, strict=True)]
            return {"type": "box_and_whisker", **captions(label_axis, value_axis), "elements": elements}
    return None


def middle(places: Any) -> float:
    return round(float(places.min() + places.max()) / 2, 9)


def box(lines: list[Any], across: int) -> Chart:
    """The values of the box that has these lines, in the order in which matplotlib draws them. Empty if it is none."""
    whiskers, crossbars, marks = [], [], []
    for line in lines:
        places = line.get_xydata()[:, across].tolist()
        values = line.get_xydata()[:, 1 - across].tolist()
        if not is_stroked(line):
            marks = values
        elif len(places) == 2 and places[0] == places[1]:
            whiskers.append(values)
        elif len(places) == 2 and values[0] == values[1]:
            crossbars.append(values[0])
    if len(whiskers) != 2 or not crossbars:
        return {}
    (first_quartile, least), (third_quartile, greatest) = whiskers
    has_caps = len(crossbars) > 2
    return {
        "min": number(least),
        "first_quartile": number(first_quartile),
        "median": number(crossbars[2 if has_caps else 0]),
        "third_quartile": number(third_quartile),
        "max": number(greatest),
        "outliers": [number(value) for value in marks if not least <= value <= greatest],
    }


def points(axes: Any) -> Chart | None:
    error_bars = [container for container in axes.containers if isinstance(container, ErrorbarContainer)]
    caps = [cap for container in error_bars for cap in container.lines[1]]
    # A rule, as `axhline` draws, has a transform of its own.
    lines = [line for line in axes.lines if line.get_transform() == axes.transData and line not in caps]
    series = [("line" if is_stroked(line) else "scatter", line, line.get_xydata()) for line in lines]
    series += [("scatter", dots, dots.get_offsets()) for dots in axes.collections if isinstance(dots, PathCollection)]
    series = [(kind, artist, places) for kind, artist, places in series if len(places)]
    counts: collections.Counter[str] = collections.Counter()
    for kind, _, places in series:
        counts[kind] += len(places)
    if not 0 < counts.total() <= MOST_POINTS:
        return None
    x_scale = Scale(axes.xaxis)
    y_scale = Scale(axes.yaxis)
    elements = [
        {
            "label": name_of(artist, f"{'Line' if kind == 'line' else 'Group'} {index}"),
            "points": [[x_scale.value(x), y_scale.value(y)] for x, y in places.tolist()],
        }
        for index, (kind, artist, places) in enumerate(series)
    ]
    # A chart has one type, so dots with a line through them are of the kind that has more points.
    chart = {"type": counts.most_common(1)[0][0], **captions(axes.xaxis, axes.yaxis), "elements": elements}
    for name, scale in (("x", x_scale), ("y", y_scale)):
        chart[f"{name}_scale"] = scale.name
        chart[f"{name}_ticks"] = [scale.value(tick) for tick in scale.ticks]
        chart[f"{name}_tick_labels"] = scale.tick_labels
    return chart
