"""A wave's contrasts, and a plan's power."""

from typing import Any

import numpy as np

from jaxcp.facade import frames
from jaxcp.facade.plots.canvas import BLUE, GREEN, GREY, ORANGE, label, time_axis


def draw_wave(figure: Any, report: Any, series: dict[Any, np.ndarray]) -> None:
    """Every cell in grey and the shocked ones in colour, with their onsets and the periods to censor."""
    axes, periods = figure.subplots(), report.test_periods
    keys = [frames.time_key(period) for period in periods]
    is_date = bool(keys) and hasattr(keys[0], "year")
    times = time_axis(axes, np.array(keys, "datetime64[us]") if is_date else np.array(periods))
    quiet = [values for name, values in series.items() if name not in report.cell_breaks]
    for index, values in enumerate(quiet):
        axes.plot(times, values, color=GREY, linewidth=0.8, alpha=0.7, label=None if index else "no break")
    for index, name in enumerate(report.cell_breaks):
        colour = (ORANGE, BLUE, GREEN, "#CC79A7")[index % 4]
        axes.plot(times, series[name], ".-", color=colour, linewidth=2, label=f"cell {label(name, 20)}")
        for shock in (shock for shock in report.breaks if shock["cell"] == name):
            axes.axvline(times[periods.index(shock["onset"])], color=colour, linestyle="--", linewidth=1)
    for index, period in enumerate(report.contaminated_periods):
        at = periods.index(period)
        left, right = (
            times[at] + (times[min(max(at + side, 0), len(times) - 1)] - times[at]) / 2 for side in (-1, 1)
        )
        axes.axvspan(left, right, color=ORANGE, alpha=0.08, linewidth=0, label=None if index else "to censor")
    against = "the control" if report.method == "bocd" else "its level and the common movement"
    axes.set(
        title=str(report).splitlines()[0], xlabel="period", ylabel=f"cell's mean outcome, less\n{against}"
    )
    if series:
        figure.legend(loc="outside right upper")


def draw_plan(figure: Any, plan: Any) -> None:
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
