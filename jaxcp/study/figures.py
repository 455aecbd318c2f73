"""The study's five figures."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxcp.base.tables import Cell, Row
from jaxcp.study import published
from jaxcp.study.experiments import Tables, select


class _Style(NamedTuple):
    label: str
    colour: str  # safe for colour-blind readers
    line: str


_STYLES = {
    "bic": _Style("BIC", "#0072B2", "-"),
    "robin": _Style("ROBIN", "#D55E00", "-"),
    "windowed_bic": _Style("windowed BIC", "#0072B2", "--"),
    "windowed_robin": _Style("windowed ROBIN", "#D55E00", "--"),
    "permutation": _Style("permutation", "#009E73", "-"),
    "bootstrap": _Style("bootstrap", "#CC79A7", "-"),
}
_AXIS_LABELS = {"n": "series length n", "window": "window W", "phi": "autocorrelation φ"}
_METRIC_LABELS = {"fpr": "false positives (%)", "power": "power (%)", "power_anywhere": "power anywhere (%)"}


def draw_figures(tables: Tables, assays: dict[str, np.ndarray]) -> dict[str, Figure]:
    """Each figure under the name of the table that it shows."""
    power = _curves(tables["windowing"], "n", ("power", "power_anywhere"), "noise")
    # The top row has a panel for each noise.
    for axes, noise in zip(power.axes, _distinct(tables["windowing"], "noise")):
        _mark_published(axes, noise)
    # The two lengths borrow two detectors' styles.
    by_length = [
        row | {"detector": "bic" if row["n"] == 1000 else "windowed_bic"} for row in tables["window_size"]
    ]
    figures = {
        "false_positives": _curves(tables["false_positives"], "n", ("fpr",), "noise"),
        "windowing": power,
        "window_size": _curves(
            by_length, "window", ("power_anywhere",), "noise", {"windowed_bic": "n = 100", "bic": "n = 1,000"}
        ),
        "autocorrelation": _curves(tables["autocorrelation"], "phi", ("fpr",), "n"),
    }
    if assays:
        figures["assays"] = _assay_panels(tables["assays"], assays)
    for figure in figures.values():
        handles, labels = figure.axes[0].get_legend_handles_labels()
        figure.legend(handles, labels, loc="upper center", ncols=len(labels), frameon=False)
    return figures


def _distinct(rows: Sequence[Row], field: str) -> list[Cell]:
    return list(dict.fromkeys(row[field] for row in rows))


def _mark_published(axes: Axes, noise: str) -> None:
    printed = {n: power for (its_noise, n), power in published.POWER.items() if its_noise == noise}
    for position, name in enumerate(("bic", "robin")):
        style = _STYLES[name]
        percents = [100 * power[position] for power in printed.values()]
        label = f"published {style.label}"
        axes.plot(list(printed), percents, "o", color=style.colour, fillstyle="none", ms=9, label=label)


def _panels(rows: int, columns: int, **sharing: bool) -> tuple[Figure, np.ndarray]:
    # Fixed margins: a constrained layout would take longer than drawing.
    height = 0.9 + 2.7 * rows
    figure = Figure(figsize=(10.5, height))
    margins = {"left": 0.07, "right": 0.98, "bottom": 0.55 / height, "top": 1 - 0.65 / height, "wspace": 0.2}
    grid = figure.subplots(rows, columns, squeeze=False, gridspec_kw=margins, **sharing)  # type: ignore[call-overload]
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, grid


def _curves(
    rows: Sequence[Row], x: str, metrics: Sequence[str], panel: str, labels: dict[str, str] | None = None
) -> Figure:
    panels = _distinct(rows, panel)
    figure, grid = _panels(len(metrics), len(panels), sharex=True, sharey=True)
    for line, metric in zip(grid, metrics):
        line[0].set_ylabel(_METRIC_LABELS[metric])
        for axes, value in zip(line, panels):
            _draw_rates(axes, select(rows, **{panel: value}), x, metric, labels or {})
    for top, bottom, value in zip(grid[0], grid[-1], panels):
        top.set_title(value if panel == "noise" else f"n = {value:,}")
        bottom.set_xlabel(_AXIS_LABELS[x])
    return figure


def _draw_rates(axes: Axes, rows: Sequence[Row], x: str, metric: str, labels: dict[str, str]) -> None:
    for detector, (label, colour, line) in _STYLES.items():
        if points := select(rows, detector=detector):
            xs, rate, error = np.array([(p[x], 100 * p[metric], 200 * p[f"{metric}_se"]) for p in points]).T
            axes.plot(xs, rate, line, color=colour, marker=".", label=labels.get(detector, label))
            axes.fill_between(xs, rate - error, rate + error, color=colour, alpha=0.15, linewidth=0)
    if metric == "fpr":
        axes.axhline(5, color="grey", linestyle=":", label="5%")
    if x == "n":
        axes.set_xscale("log")
        axes.set_xticks((25, 50, 100, 200, 400, 1000), ("25", "50", "100", "200", "400", "1,000"))
        axes.minorticks_off()


def _assay_panels(rows: Sequence[Row], assays: dict[str, np.ndarray]) -> Figure:
    figure, grid = _panels(2, 3, sharex=True)
    for axes, row in zip(grid.flat, rows):
        values, split = assays[row["assay"]], row["location"]
        axes.plot(np.arange(1, len(values) + 1), values, ".", color="dimgrey", label="batch")
        means = np.nanmean(values[:split]), np.nanmean(values[split:])
        axes.hlines(means, (1, split + 0.5), (split + 0.5, len(values)), color="#0072B2", label="means")
        axes.axvline(split + 0.5, color="#0072B2", linewidth=1, label="best split")
        axes.axvline(row["windowed_location"] + 0.5, color="#D55E00", linestyle="--", label="windowed split")
        axes.set_title(row["assay"])
    for axes in grid[-1]:
        axes.set_xlabel("batch")
    return figure
