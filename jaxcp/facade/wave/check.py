"""Check a wave for a shock."""

import math
import warnings
from functools import partial
from typing import Any, Literal

import jax
import numpy as np

from jaxcp.base import checks
from jaxcp.base.columns import standardise
from jaxcp.facade import frames
from jaxcp.facade.wave.panel import Layout, Panel, read_panel
from jaxcp.facade.wave.published import published_rule, published_traces
from jaxcp.facade.wave.report import WaveReport
from jaxcp.waves.guard import FEWEST_PERIODS, wave_test

_MOST_SHOCKS_A_CELL = 4
_FOLLOW_UP_SHARE = 0.1  # of alpha; a false second shock would cost most of the wave's remaining periods
_AMBIGUITY = (
    "A treatment effect that ramps up or ends looks the same as a shock; this check can't tell the two apart, "
    "nor a lasting shock from an opposite one that began with the wave."
)
_OVER_TIME = (
    "There are too few geos to relabel, so periods were shuffled, "
    "which allows only roughly for autocorrelation."
)


class InconclusiveWarning(UserWarning):
    """A wave could not be judged."""


class _Unjudged(Exception):
    """Carries the reason."""


def wave_stationarity_check(
    wave_data: Any,
    *,
    method: Literal["randomization", "bocd"] = "randomization",
    alpha: float = 0.05,
    hazard: float = 0.04,
    threshold: float = 0.5,
    min_geos_per_cell: int = 1,
    seed: int = 0,
    geo: Any = None,
    period: Any = None,
    outcome: Any = None,
    cell: Any = None,
    assignment: Any = None,
    control: Any = None,
    start: Any = None,
    end: Any = None,
    spend: Any = None,
) -> WaveReport:
    """Check whether a shock hit some cells of a geo experiment in mid-wave. One that hits all cancels.

    Args:
        wave_data: A dict of `spend`, `geo_idx`, `period_idx`, `y` and `cell_idx`; or a long table with one
            row for each geo and period, in any order.
        method: `"randomization"` holds false alarms at `alpha`. `"bocd"` is mmm-framework's rule, which
            flags about a quarter of clean waves.
        alpha: The chance of any alarm in a clean wave.
        hazard: BOCD's hazard.
        threshold: BOCD's threshold.
        min_geos_per_cell: Leave out a cell with fewer geos.
        seed: For the relabellings.
        geo: The long table's column of geos.
        period: Its column of dates, numbers or ISO text.
        outcome: Its column of outcomes. Absent rows and NaN are skipped.
        cell: The column of cells, in the table or in `assignment`.
        assignment: A table with the columns `geo` and `cell`, or a dict from geos to cells.
        control: The control cell; by default one named control or holdout, else the first in order.
        start: The first test period.
        end: The last test period.
        spend: Columns of spend. Without `start` or `end`, the test periods are those in which spend differs
            between geos. By default columns named spend or cost are used, and failing that all periods.
    """
    checks.check_choice(("randomization", "bocd"), method=method)
    checks.PROBABILITY.check_scalar(alpha=alpha, hazard=hazard)
    checks.SHARE.check_scalar(threshold=threshold)
    checks.check_static_count(minimum=0, min_geos_per_cell=min_geos_per_cell, seed=seed)
    panel = read_panel(wave_data, Layout(geo, period, outcome, cell, assignment, control, start, end, spend))
    panel = panel._replace(
        y=panel.y[:, panel.is_test], periods=frames.take_rows(panel.periods, panel.is_test)
    )
    control_cell = panel.cells[panel.control]
    fields: dict[str, Any] = {"method": method, "threshold": threshold, "control_cell": control_cell}
    fields |= {"test_periods": panel.periods, "n_test_periods": len(panel.periods)}
    notes = [panel.window_note]
    try:
        if len(panel.periods) < FEWEST_PERIODS:
            raise _Unjudged(f"there are fewer than {FEWEST_PERIODS} test periods")
        if np.isinf(panel.y).any():
            raise _Unjudged(f"geo {panel.geos[np.isinf(panel.y).any(1).argmax()]} has an infinite outcome")
        fields["control"] = (
            "holdout" if control_cell == -1 or "hold" in str(control_cell).lower() else "center-cell"
        )
        if method == "randomization":
            fields["_traces"] = partial(published_traces, panel, hazard, threshold, min_geos_per_cell)
            left_out = _randomization(panel, alpha, min_geos_per_cell, seed, fields, notes)
        else:
            published, left_out = published_rule(panel, hazard, threshold, min_geos_per_cell)
            fields |= published
        sizes = dict(zip(panel.cells, np.bincount(panel.cell, minlength=len(panel.cells))))
        unseen = [name for name in left_out if sizes[name] >= min_geos_per_cell or not sizes[name]]
        if not fields["n_series"] or (unseen and not fields["breaks"]):
            raise _Unjudged(
                f"the data of cells {frames.listed(left_out)} is absent, constant or too thin"
                if left_out
                else "there is only one cell"
            )
        notes.append(f"Cells {frames.listed(left_out)} were left out for lack of data." * bool(left_out))
    except _Unjudged as reason:
        warnings.warn(f"The wave could not be judged: {reason}.", InconclusiveWarning, stacklevel=2)
        fields |= {"p_value": None}
        return WaveReport(
            **fields,
            verdict="inconclusive",
            note=" ".join([f"The wave could not be judged: {reason}.", *notes]).strip(),
        )
    flagged = bool(fields["breaks"])
    fields["break_periods"] = frames.in_time_order(
        at for periods in fields["cell_breaks"].values() for at in periods
    )
    return WaveReport(
        **fields,
        verdict="break" if flagged else "stable",
        flagged=flagged,
        note=" ".join(filter(None, notes)),
    )


def centred_for_float32(y: np.ndarray) -> tuple[np.ndarray, float]:
    """Each geo less its median, in one common unit, and that unit."""
    z, _, scale = standardise(y)
    unit = float(np.median(scale))
    return z * (scale / unit), unit


def _randomization(
    panel: Panel, alpha: float, fewest: int, seed: int, fields: dict[str, Any], notes: list[str]
) -> list[Any]:
    """Fill in the report's fields and notes, and return the cells that could not be judged."""
    # With the control first, a break between two cells is named after the treated one.
    order = sorted(range(len(panel.cells)), key=lambda index: index != panel.control)
    cells, cell = [panel.cells[index] for index in order], np.argsort(order)[panel.cell]
    y, unit = centred_for_float32(panel.y)
    y[np.bincount(cell)[cell] < fewest] = np.nan

    if alpha < 1e-3:
        raise ValueError(f"alpha must be at least 0.001, got {alpha}; for less, call wave_test")
    options: dict[str, Any] = {
        "num_cells": len(cells),
        "num_permutations": max(999, math.ceil(50 / alpha) - 1),
    }

    def test(y: np.ndarray, level: float, null: Any = "auto") -> Any:
        return jax.device_get(wave_test(jax.random.key(seed), y, cell, alpha=level, null=null, **options))

    found = test(y, alpha)
    if not found.valid:
        has_geos = len(set(cell[np.nan_to_num(y).any(1)])) >= 2
        raise _Unjudged(
            "it has too few geos and periods, or too little noise, to reach alpha"
            if has_geos
            else "fewer than two cells have outcomes that vary"
        )
    null = "relabel" if found.by_relabelling else "time"
    is_seen = np.isfinite(found.deviation)
    left = [
        name for name, seen, shocked in zip(cells, is_seen, found.is_shocked) if seen.any() and not shocked
    ]
    breaks, is_contaminated, latest = [], np.zeros(len(panel.periods), bool), found
    for _ in range(_MOST_SHOCKS_A_CELL):
        for index in np.flatnonzero(latest.is_shocked & found.is_shocked):
            is_pair = (
                found.is_contrast
                and cells.index(left[0]) < index
                and found.cell_p_value[index] == np.nanmax(found.cell_p_value)
            )
            breaks.append(
                {
                    "cell": cells[index],
                    "versus": left[0] if is_pair else None,
                    "onset": panel.periods[latest.onset[index]],
                    "until": panel.periods[latest.end[index] - 1]
                    if latest.end[index] < len(panel.periods)
                    else None,
                    "size": float(latest.size[index]) * unit,
                    "p_value": float(latest.cell_p_value[index]),
                }
            )
        is_contaminated |= latest.is_contaminated
        if not found.detected:
            break
        # A shocked cell may hold a second shock, or a ramp, in the periods that remain.
        latest = test(np.where(is_contaminated, np.nan, y), max(alpha * _FOLLOW_UP_SHARE, 2e-3), null)
        if not (latest.is_shocked & found.is_shocked).any():
            break
    named = dict.fromkeys(shock["cell"] for shock in breaks)
    fields |= {
        "p_value": round(float(found.p_value), 6),
        "breaks": breaks,
        "contaminated_periods": frames.take_rows(panel.periods, is_contaminated),
        "cell_breaks": {
            name: frames.in_time_order(s["onset"] for s in breaks if s["cell"] == name) for name in named
        },
        "n_series": int(is_seen.any(1).sum()) - 1,
        "_series": {
            name: series * unit for name, series in zip(cells, found.deviation) if np.isfinite(series).any()
        },
    }
    notes += [_OVER_TIME * (not found.by_relabelling), _AMBIGUITY * bool(breaks)]
    if found.is_contrast:
        notes.append("Between two cells, the data can't tell which of them moved.")
    return [name for name, seen in zip(cells, is_seen) if 2 * seen.sum() <= len(seen)]
