"""Series with their changes."""

import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxcp.base.tables import Row
from jaxcp.facade.plots.canvas import BLUE, GREEN, GREY, ORANGE, PINK, label, labelled_axis
from jaxcp.facade.tables.times import Kind

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from jaxcp.bayes.filtering import Bocd
    from jaxcp.detection.columns import HostChanges
    from jaxcp.facade.detection.report import DetectReport
    from jaxcp.facade.detection.tested import Tested
    from jaxcp.facade.tables.table import Table

_MOST_PANELS = 8
_MOST_DOTTED = 200  # the dots of a longer series would run together
_LEAST_HEIGHT, _MARGIN_HEIGHT, _PANEL_HEIGHT = 4, 0.6, 1.6  # inches
_TITLE_WIDTH = 95  # characters
_PALEST = 1e-4  # the probability at the foot of the colour scale
_WORTH_SHOWING = 1e-3  # run lengths that never get this probable are cut off


def _positions(axes: "Axes", table: "Table", rows: slice) -> np.ndarray:
    if table.labels is None:
        axes.set_xlabel("row")
        return np.arange(rows.stop - rows.start)
    if table.times.kind is Kind.RANKS:
        return labelled_axis(axes, rows.stop - rows.start, lambda row: table.label(rows.start + row))
    return table.times._replace(keys=table.times.keys[rows]).as_column()


def _panels(figure: "Figure", count: int, columns: int = 1, *, shares_time: bool = True) -> list["Axes"]:
    rows = math.ceil(count / columns)
    figure.set_figheight(max(_LEAST_HEIGHT, _MARGIN_HEIGHT + _PANEL_HEIGHT * rows))
    grid = figure.subplots(rows, columns, sharex=shares_time, squeeze=False).ravel()
    for unused in grid[count:]:
        unused.remove()
    return list(grid[:count])


def _draw_values(axes: "Axes", times: np.ndarray, values: np.ndarray) -> None:
    seen = values == values
    style = ".-" if len(values) <= _MOST_DOTTED else "-"
    axes.plot(times[seen], values[seen], style, color=GREY, linewidth=0.7, markersize=4)


def _draw_fit(
    axes: "Axes", times: np.ndarray, fitted: np.ndarray, changepoints: list[int], name: str
) -> None:
    seen = np.flatnonzero(fitted == fitted)
    # A NaN at each change breaks the line there.
    cuts = np.searchsorted(seen, changepoints).clip(max=len(seen) - 1)
    broken_times = np.insert(times[seen], cuts, times[seen[cuts]])
    broken_fit = np.insert(fitted[seen], cuts, np.nan)
    axes.plot(broken_times, broken_fit, color=BLUE, linewidth=2, label=name)


def _mark_changes(axes: "Axes", times: np.ndarray, report: "DetectReport", name: Hashable) -> None:
    numbers = [number for number, change in enumerate(report.changes) if name in change["moved"]]
    if not numbers:
        return
    full_height = axes.get_xaxis_transform()
    places = times[[report.changepoints[number] for number in numbers]]
    axes.vlines(places, 0, 1, transform=full_height, color=ORANGE, linewidth=1, label="change")
    spans = [
        (times[first], times[last] - times[first]) for first, last in np.array(report.intervals)[numbers]
    ]
    axes.broken_barh(
        spans, (0, 1), transform=full_height, color=ORANGE, alpha=0.15, lw=0, label="95% interval"
    )


def _draw_column(
    axes: "Axes",
    times: np.ndarray,
    values: np.ndarray,
    report: "DetectReport",
    found: "HostChanges",
    index: int,
) -> None:
    fitted, season, incident = found.fitted[index], found.season[index], found.incident[index]
    _draw_values(
        axes, times, np.where(fitted == fitted, values, np.nan)
    )  # a fill value would flatten the rest
    if found.periods[index].any():
        axes.plot(times, fitted + season, color=GREEN, linewidth=0.6, alpha=0.7, label="with its season")
    _draw_fit(
        axes, times, fitted, report.changepoints, "drifting level" if found.has_drift[index] else "level"
    )
    _mark_changes(axes, times, report, report.columns[index])
    if (incident == incident).any():
        axes.fill_between(
            times,
            0,
            1,
            incident == incident,
            transform=axes.get_xaxis_transform(),
            color=PINK,
            alpha=0.35,
            label="incident",
        )
    if (is_spike := found.is_outlier[index] & (fitted == fitted)).any():
        axes.plot(times[is_spike], values[is_spike], "x", color="black", markersize=4, label="spike")


def draw_detection(
    figure: "Figure", title: str, report: "DetectReport", table: "Table", found: "HostChanges | None"
) -> None:
    """Each column with its level, season and incidents; each change with the interval for its location."""
    moved = [name for change in report.changes for name in change["moved"]]
    names = list(dict.fromkeys([*moved, *report.columns]))[:_MOST_PANELS]
    names.sort(key=report.columns.index)
    panels = _panels(figure, max(len(names), 1))
    panels[0].set_title(label(title, _TITLE_WIDTH))
    if found is None:
        return
    for axes, name in zip(panels, names):
        values, index = table.columns[name], report.columns.index(name)
        _draw_column(axes, _positions(axes, table, slice(0, len(values))), values, report, found, index)
        axes.set_ylabel(label(name, 40 if len(names) == 1 else 16))
        axes.label_outer()
    _add_legend(figure)


def _add_legend(figure: "Figure") -> None:
    handles = {
        text: handle for axes in figure.axes for handle, text in zip(*axes.get_legend_handles_labels())
    }
    below: Any = "outside lower center"  # Matplotlib's types lack it
    if handles:
        figure.legend(list(handles.values()), list(handles), loc=below, ncols=len(handles))


def draw_many(figure: "Figure", title: str, table: "Table", shown: list[tuple[Row, "Tested"]]) -> None:
    """The first few series, each with all its changes; and for `monitor`, its reference and recent rows."""
    figure.suptitle(label(title, _TITLE_WIDTH), fontsize=11, x=0.01, ha="left")
    shown = shown[:_MOST_PANELS]
    panels = _panels(figure, len(shown), 2 if len(shown) > 2 else 1, shares_time=False) if shown else []
    for axes, (row, series) in zip(panels, shown):
        times = _positions(axes, table, series.rows)
        _draw_values(axes, times, series.values)
        for location in row["changepoints"]:
            axes.axvline(times[location], color=ORANGE, linewidth=1, label="change")
        for name, colour in (("reference", BLUE), ("recent", ORANGE)):
            if row.get(name) and row[name][1] > row[name][0]:
                first, stop = row[name]
                axes.axvspan(times[first], times[stop - 1], color=colour, alpha=0.1, linewidth=0, label=name)
        share = row["relative_size"]
        by_how_much = f" of {share:+.1%}" if row["changepoints"] and share == share else ""
        axes.set_title(f"{label(table.name_of(series.name), 36)}: {row['verdict']}{by_how_much}", fontsize=9)
        axes.tick_params(labelsize=8)
        axes.xaxis.get_offset_text().set_fontsize(8)
    _add_legend(figure)


def draw_run_lengths(figure: "Figure", x: np.ndarray, result: "Bocd") -> None:
    """The series with its alarms' onsets, above the posterior over run lengths."""
    from matplotlib.colors import LogNorm

    figure.set_figheight(5.5)
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(1, 2))
    for channel in np.atleast_2d(x):
        _draw_values(top, np.arange(len(channel)), channel)
    for onset in np.flatnonzero(result.is_change):
        top.axvline(onset, color=ORANGE, linewidth=1)
    top.set(title="The series, with the onset of each alarm", ylabel="value")
    posterior = np.maximum(np.asarray(result.run_length_posterior), _PALEST)
    longest = np.flatnonzero((posterior > _WORTH_SHOWING).any(1)).max(initial=0) + 2
    image = bottom.imshow(
        posterior[:longest], origin="lower", aspect="auto", cmap="Blues", norm=LogNorm(_PALEST, 1)
    )
    bottom.plot(
        np.minimum(result.run_length_map, len(posterior) - 1),
        color=ORANGE,
        linewidth=0.8,
        label="most probable",
    )
    bottom.set(xlabel="row", ylabel="run length")
    bottom.legend(loc="upper left")
    figure.colorbar(image, ax=bottom, label="probability", format="%g")
