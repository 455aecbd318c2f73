"""A wave's contrasts, and a plan's power."""

import itertools
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxcp.base.tables import Cell, Row
from jaxcp.facade.plots.canvas import BLUE, GREEN, GREY, ORANGE, label, labelled_axis
from jaxcp.facade.tables.times import Kind, Times

if TYPE_CHECKING:
    from jaxcp.facade.wave.planning import WavePlan
    from jaxcp.facade.wave.report import WaveReport

_COLOURS = ORANGE, BLUE, GREEN, "#CC79A7", "#E69F00", "#56B4E9", "#000000"
_DASHES = "-", "--", ":"
_MOST_NAMED_CELLS, _MOST_NAMED_GEOS = 14, 10  # in the legend; all are drawn


def draw_wave(
    figure: Figure,
    title: str,
    report: "WaveReport",
    periods: Times,
    series: dict[Cell, np.ndarray],
    geos: dict[Cell, np.ndarray],
) -> None:
    """Every cell, the shocked ones in bold; and below them the shocked geos, if there are any."""
    panels = figure.subplots(2 if geos else 1, sharex=True, squeeze=False)[:, 0]
    if periods.kind is Kind.RANKS:
        times = labelled_axis(panels[-1], len(periods.keys), report.test_periods.__getitem__)
    else:
        times = periods.as_column()
    colours = itertools.cycle(_COLOURS)

    def draw_shocked(axes: Axes, values: np.ndarray, shocks: list[Row], name: str | None) -> None:
        colour = next(colours)
        axes.plot(times, values, ".-", color=colour, linewidth=2, label=name)
        for shock in shocks:
            onset = times[report.test_periods.index(shock["onset"])]
            axes.axvline(onset, color=colour, linestyle="--", linewidth=1)

    cell_wide = {
        name: [shock for shock in report.breaks if shock["cell"] == name and shock["geo"] is None]
        for name in series
    }
    names = {name: f"cell {label(name, 20)}{' (control)' * (name == report.control_cell)}" for name in series}
    for name in filter(cell_wide.get, series):
        draw_shocked(panels[0], series[name], cell_wide[name], f"{names[name]}: break")
    quiet = [name for name in series if not cell_wide[name]]
    for index, name in enumerate(quiet[:_MOST_NAMED_CELLS]):
        dashes = _DASHES[index // (len(_COLOURS) - 1)]
        panels[0].plot(
            times, series[name], dashes, color=next(colours), lw=0.9, alpha=0.7, label=names[name], zorder=1
        )
    for index, name in enumerate(quiet[_MOST_NAMED_CELLS:]):
        others = None if index else f"{len(quiet) - _MOST_NAMED_CELLS} more cells"
        panels[0].plot(times, series[name], color=GREY, lw=0.6, alpha=0.5, label=others, zorder=0)
    for index, name in enumerate(report.geo_breaks):
        shocks = [shock for shock in report.breaks if shock["geo"] == name]
        text = f"geo {label(name, 20)}, cell {label(shocks[0]['cell'], 12)}"
        draw_shocked(panels[1], geos[name], shocks, text if index < _MOST_NAMED_GEOS else None)
    for axes in panels:
        _shade_contaminated(axes, report, times, is_labelled=axes is panels[-1])

    against = "the control" if report.method == "bocd" else "its level and the common movement"
    panels[0].set(title=title, ylabel=f"cell's mean outcome, less\n{against}")
    panels[-1].set(xlabel="period")
    if geos:
        figure.set_figheight(1.6 * figure.get_figheight())
        panels[0].set(ylabel=f"cell's mean without those geos, less\n{against}")
        panels[1].set(ylabel=f"shocked geo's outcome, less\n{against}")
    if series:
        figure.legend(loc="outside right upper", fontsize=8)


def _shade_contaminated(axes: Axes, report: "WaveReport", times: np.ndarray, *, is_labelled: bool) -> None:
    for index, period in enumerate(report.contaminated_periods):
        at = report.test_periods.index(period)
        left, right = (
            times[at] + (times[min(max(at + side, 0), len(times) - 1)] - times[at]) / 2 for side in (-1, 1)
        )
        name = "to censor" if is_labelled and not index else None
        axes.axvspan(left, right, color=ORANGE, alpha=0.08, linewidth=0, label=name)


def draw_plan(figure: Figure, plan: "WavePlan") -> None:
    """The chance of an alarm, by the size of the shock."""
    axes, unit = figure.subplots(), 100 if plan.relative else 1
    axes.plot(
        [unit * row["shock"] for row in plan.curve],
        [100 * row["power"] for row in plan.curve],
        ".-",
        color=BLUE,
    )
    axes.axhline(100 * plan.power, color=GREY, linestyle=":")
    if plan.detectable_shock is not None:
        axes.axvline(unit * plan.detectable_shock, color=ORANGE, linestyle="--")
    title = f"Chance of catching a shock to one cell, over {plan.num_periods} periods"
    axes.set(
        title=title,
        xlabel="shock (% of the outcome)" if plan.relative else "shock",
        ylabel="caught (%)",
        ylim=(0, 102),
    )
