"""Simulated means with their 95% intervals: the rows of a sweep or a comparison."""

import itertools
import math
import numbers
import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from jaxcp.base import checks
from jaxcp.base.tables import Row, plain
from jaxcp.facade.plots.canvas import BLUE, GREEN, GREY, ORANGE, PINK, label, render

_Path = str | os.PathLike[str] | None

_Z_95 = 1.96
# Colours and markers come in counts with no common factor. The markers tell lines apart in grey print too.
_COLOURS = BLUE, ORANGE, GREEN, PINK, "#E69F00", "#56B4E9", "#000000", GREY
_MARKERS = "osD^vPX"
_PANEL_INCHES, _LEGEND_ROW_INCHES, _LEAST_WIDTH = (3.1, 2.6), 0.25, 4.5
_MOST_PANELS, _MOST_COLUMNS = 48, 4
_MOST_MARKED = 25  # points of a line
_MOST_LOG_TICKS = 6
_LOG_FROM_RATIO = 10
_DODGE = 0.6  # the width over which a category's points spread
_LEVEL_TICKS_WIDTH = 28  # the most characters that fit under a panel without turning
_LABEL_WIDTH, _TICK_WIDTH = 34, 18
_CELL_COLUMNS = "shift", "n", "alternative", "noise"


class _Layout(NamedTuple):
    """The column of the rows that each part of the figure stands for."""

    x: str
    by: str | None
    panels: list[str]


def plot_sweep(
    rows: list[Row], path: _Path, metrics: str | Sequence[str] | None, x: str | None, by: str | None
) -> Figure:
    """See `SweepResult.plot`."""
    columns = list(itertools.takewhile(lambda name: name != "metric", rows[0]))
    known = list(dict.fromkeys(row["metric"] for row in rows))
    metrics = _checked(metrics, known) or [name for name in known if name != "valid"] or known
    rows = [row for row in rows if row["metric"] in metrics]
    if "index" not in columns and any(row.get("index") is not None for row in rows):
        columns, x = [*columns, "index"], x or "index"
    layout = _layout(rows, columns, x, by) if columns else _Layout("metric", None, [])
    return render(partial(_draw, rows, metrics, layout), path)


def plot_comparison(
    rows: list[Row], path: _Path, metrics: str | Sequence[str] | None, x: str | None
) -> Figure:
    """See `Comparison.plot`."""
    known = [name for name in rows[0] if f"{name}_se" in rows[0]]
    measured = (name for name in ("power", "power_anywhere") if all(row[name] == row[name] for row in rows))
    has_changes = any(row["power_anywhere"] == row["power_anywhere"] for row in rows)
    metrics = _checked(metrics, known) or [next(measured, "power_anywhere") if has_changes else "fpr"]
    columns = [name for name in _CELL_COLUMNS if name in rows[0]]
    if "alternative" in columns and "shift" in columns:  # a shift is then one alternative among the others
        columns.remove("shift")
        rows = [
            row | {"alternative": f"shift {row['shift']:g}"} if row["shift"] is not None else row
            for row in rows
        ]
    estimates = [
        row | {"metric": name, "mean": row[name], "std_error": row[f"{name}_se"]}
        for row in rows
        for name in metrics
    ]
    return render(
        partial(_draw, estimates, metrics, _layout(rows, [*columns, "detector"], x, "detector")), path
    )


def _checked(metrics: str | Sequence[str] | None, known: list[str]) -> list[str]:
    names = [metrics] if isinstance(metrics, str) else list(metrics or ())
    for name in names:
        checks.check_choice(known, metrics=name)
    return names


def _groups(rows: Iterable[Row], columns: Sequence[str]) -> list[list[Row]]:
    """The rows that agree in these columns, in the order of their first rows."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(_identity(row, columns), []).append(row)
    return list(groups.values())


def _identity(row: Row, columns: Sequence[str]) -> str:
    return repr([plain(row[name]) for name in columns])


def _is_numeric(rows: list[Row], column: str) -> bool:
    return all(isinstance(row[column], numbers.Real) and not isinstance(row[column], bool) for row in rows)


def _layout(rows: list[Row], columns: list[str], x: str | None, by: str | None) -> _Layout:
    for option, name in (("x", x), ("by", by)):
        if name is not None:
            checks.check_choice(columns, **{option: name})
    sizes = {name: len(_groups(rows, [name])) for name in columns}
    free = [name for name in columns if name != by and sizes[name] > 1]
    x = x or max(free, key=lambda name: (_is_numeric(rows, name), sizes[name]), default=by or columns[0])
    # A column that follows from x, as a signal's length does, would leave one point in each panel.
    free = [name for name in free if len(_groups(rows, [x, name])) > sizes[x]]
    by = by or (free.pop() if free else None)
    return _Layout(x, None if by == x else by, free)


def _draw(rows: list[Row], metrics: list[str], layout: _Layout, figure: Figure) -> None:
    facets = _groups(rows, layout.panels)
    panels = [[row for row in facet if row["metric"] == metric] for metric in metrics for facet in facets]
    panels = [panel for panel in panels if panel]
    if len(panels) > _MOST_PANELS:
        raise ValueError(f"a plot takes at most {_MOST_PANELS} panels, got {len(panels)}; pass fewer metrics")
    across = len(facets) if len(facets) > 1 else len(panels)
    num_columns = math.ceil(across / math.ceil(across / _MOST_COLUMNS))
    num_rows = math.ceil(len(panels) / num_columns)

    by = [] if layout.by is None else [layout.by]
    lines = {_identity(line[0], by): line[0] for line in _groups(rows, by)}
    first_of_metric: dict[str, Axes] = {}
    handles: dict[str, Artist] = {}
    for index, panel in enumerate(panels):
        metric = panel[0]["metric"]
        axes = figure.add_subplot(num_rows, num_columns, index + 1, sharey=first_of_metric.get(metric))
        first_of_metric.setdefault(metric, axes)
        handles |= _draw_panel(axes, panel, layout.x, by, list(lines))
        axes.set_title(", ".join(_named(name, panel[0][name]) for name in layout.panels), fontsize=10)
        if axes is first_of_metric[metric] or index % num_columns == 0:
            axes.set_ylabel(label(metric, _LABEL_WIDTH))

    width, height = max(num_columns * _PANEL_INCHES[0], _LEAST_WIDTH), num_rows * _PANEL_INCHES[1]
    if layout.by is not None:
        names = [_named(layout.by, row[layout.by]) for row in lines.values()]
        in_a_row = max(1, int(width / (0.7 + 0.085 * max(map(len, names)))))  # inches for a key and a letter
        figure.legend([handles[line] for line in lines], names, loc="outside upper center", ncols=in_a_row)
        height += _LEGEND_ROW_INCHES * math.ceil(len(names) / in_a_row)
    figure.set_size_inches(width, height + _LEGEND_ROW_INCHES)


def _named(column: str, value: object) -> str:
    """Text explains itself, but a number needs its column's name."""
    return label(value if isinstance(value, str) else f"{column} = {label(value)}", _LABEL_WIDTH)


def _draw_panel(axes: Axes, rows: list[Row], x: str, by: list[str], lines: list[str]) -> dict[str, Artist]:
    """Curves with bands over numbers, and points with bars over categories. It gives the legend's keys."""
    categories = {_identity(group[0], [x]): group[0][x] for group in _groups(rows, [x])}
    is_curve = _is_numeric(rows, x) and len(categories) > 1
    places = {category: place for place, category in enumerate(categories)}
    handles: dict[str, Artist] = {}
    for line in _groups(rows, by):
        index = lines.index(_identity(line[0], by))
        colour, marker = _COLOURS[index % len(_COLOURS)], _MARKERS[index % len(_MARKERS)]
        line = sorted(line, key=lambda row: row[x]) if is_curve else line
        mean, std_error = (np.array([row[name] for row in line], float) for name in ("mean", "std_error"))
        is_infinite, reach = np.isinf(mean), _Z_95 * std_error
        if is_curve:
            at = [row[x] for row in line]
            axes.fill_between(at, mean - reach, mean + reach, color=colour, alpha=0.2, linewidth=0)
            marker = marker if len(line) <= _MOST_MARKED else ""
        else:
            offset = _DODGE * ((index + 0.5) / len(lines) - 0.5)
            at = [places[_identity(row, [x])] + offset for row in line]
            axes.vlines(at, mean - reach, mean + reach, color=colour, linewidth=1.2)
        for place, value in zip(np.array(at)[is_infinite], mean[is_infinite]):
            _mark_infinite(axes, place, value, colour)
        style = "-" if is_curve else ""
        (handles[lines[index]],) = axes.plot(
            at, mean, color=colour, marker=marker, markersize=4, linestyle=style
        )
    if is_curve:
        _number_axis(axes, np.sort(np.array(list(categories.values()))))
    else:
        _category_axis(axes, list(categories.values()))
    if all(row[x] is not None for row in rows):
        axes.set_xlabel(label(x, _LABEL_WIDTH))
    axes.grid(axis="y", color=GREY, alpha=0.2)
    return handles


def _mark_infinite(axes: Axes, place: float, value: float, colour: str) -> None:
    """At the panel's edge, since a point that is merely left out would hide the worst result."""
    text, height = ("∞", 0.96) if value > 0 else ("-∞", 0.04)
    axes.text(
        place, height, text, color=colour, ha="center", va="center", transform=axes.get_xaxis_transform()
    )
    axes.update_datalim([(place, 0)], updatey=False)


def _number_axis(axes: Axes, values: np.ndarray) -> None:
    """Logarithmic, if the values are more evenly spaced that way."""
    spans_far = values[0] > 0 and values[-1] >= _LOG_FROM_RATIO * values[0]
    if spans_far and np.median(values) - values[0] < (values[-1] - values[0]) / 3:
        axes.set_xscale("log")
        ticks = values[:: math.ceil(len(values) / _MOST_LOG_TICKS)]
        axes.set_xticks(ticks, [label(tick) for tick in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
    elif values.dtype.kind == "i":
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))


def _category_axis(axes: Axes, values: list[object]) -> None:
    names = ["" if values == [None] else label(value, _TICK_WIDTH) for value in values]
    is_level = len(names) * max(map(len, names)) <= _LEVEL_TICKS_WIDTH + len(names)
    axes.set_xticks(
        range(len(names)), names, rotation=0 if is_level else 30, ha="center" if is_level else "right"
    )
    axes.set_xlim(-0.5, len(names) - 0.5)
