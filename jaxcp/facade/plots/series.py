"""Series with their changes."""

import datetime
import math
from typing import Any

import numpy as np

from jaxcp.facade import frames
from jaxcp.facade.plots.canvas import BLUE, GREY, ORANGE, label, time_axis

_MOST_PANELS = 8
_MOST_MARKED = 100


def _positions(axes: Any, table: Any, n: int) -> np.ndarray:
    if table.times is None:
        axes.set_xlabel("row")
        return np.arange(n)
    times = np.asarray(table.times)
    if times.dtype.kind == "O" and (isinstance(times[0], datetime.date) or hasattr(times[0], "to_timestamp")):
        times = np.array([frames.time_key(time) for time in times], "datetime64[us]")
    return time_axis(axes, times)


def _panels(figure: Any, count: int, columns: int = 1) -> list[Any]:
    rows = math.ceil(count / columns)
    figure.set_figheight(max(4, 0.6 + 1.6 * rows))
    grid = figure.subplots(rows, columns, sharex=True, squeeze=False).ravel()
    for unused in grid[count:]:
        unused.remove()
    return list(grid[:count])


def _draw_values(axes: Any, times: np.ndarray, values: np.ndarray) -> None:
    seen = values == values
    axes.plot(
        times[seen],
        values[seen],
        ".-" if len(values) <= 200 else "-",
        color=GREY,
        linewidth=0.7,
        markersize=4,
    )


def draw_detection(figure: Any, report: Any, table: Any, fitted: np.ndarray | None) -> None:
    """Each column with its fit; each change with the interval for its location."""
    names = report.columns[:_MOST_PANELS]
    panels = _panels(figure, max(len(names), 1))
    panels[0].set_title(label(" ".join(str(report).splitlines()[: 1 + bool(report.reason)]), 95))
    for index, (axes, name) in enumerate(zip(panels, names)):
        values = table.columns[name]
        times = _positions(axes, table, len(values))
        _draw_values(axes, times, values)
        if fitted is not None:
            seen = np.flatnonzero(fitted[:, index] == fitted[:, index])
            cuts = np.searchsorted(seen, report.changepoints)
            axes.plot(
                np.insert(times[seen], cuts, times[seen[cuts]]),
                np.insert(fitted[seen, index], cuts, np.nan),
                color=BLUE,
                linewidth=2,
                label="fit",
            )
        for number, (at, (first, last)) in enumerate(
            zip(report.changepoints[:_MOST_MARKED], report.intervals)
        ):
            axes.axvline(times[at], color=ORANGE, linewidth=1, label=None if number else "change")
            axes.axvspan(
                times[first],
                times[last],
                color=ORANGE,
                alpha=0.15,
                linewidth=0,
                label=None if number else "95% interval",
            )
        if report.outliers:
            axes.plot(times[report.outliers], values[report.outliers], "x", color="black", label="spike")
        axes.set_ylabel(label(name, 40 if len(names) == 1 else 16))
        axes.label_outer()
    if fitted is not None:
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)


def draw_screen(figure: Any, report: Any, table: Any) -> None:
    """One column of each group that moved; if none did, the closest."""
    rows = (report.leading() or sorted(report.rows, key=lambda row: row["p_value"]))[:_MOST_PANELS]
    figure.suptitle(str(report).splitlines()[0], fontsize=10, x=0.01, ha="left")
    for axes, row in zip(_panels(figure, len(rows), 1 + (len(rows) > 2)) if rows else [], rows):
        values = table.columns[row["column"]]
        times = _positions(axes, table, len(values))
        _draw_values(axes, times, values)
        if row["location"] is not None:
            axes.axvline(times[row["location"]], color=ORANGE)
        axes.set_title(
            f"{label(row['column'], 36)}: {row['verdict']}, p = {row['adjusted_p_value']:.2g}", fontsize=9
        )
        axes.set_xlabel("")


def draw_run_lengths(figure: Any, x: np.ndarray, result: Any) -> None:
    """The series with its alarms' onsets, above the posterior over run lengths."""
    from matplotlib.colors import LogNorm

    figure.set_figheight(5.5)
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(1, 2))
    for channel in np.atleast_2d(x):
        _draw_values(top, np.arange(len(channel)), channel)
    for onset in np.flatnonzero(result.is_change):
        top.axvline(onset, color=ORANGE, linewidth=1)
    top.set(title="The series, with the onset of each alarm", ylabel="value")
    posterior = np.maximum(np.asarray(result.run_length_posterior), 1e-4)
    longest = np.flatnonzero((posterior > 1e-3).any(1)).max(initial=0) + 2
    image = bottom.imshow(
        posterior[:longest], origin="lower", aspect="auto", cmap="Blues", norm=LogNorm(1e-4, 1)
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
