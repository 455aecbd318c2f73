"""Run `wave_test` on a panel, and put what it finds in the table's own labels."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxcp.backend.devices import device_for
from jaxcp.base.columns import standardise
from jaxcp.base.tables import Cell, Row
from jaxcp.facade.tables import frames
from jaxcp.facade.wave.panel import Panel
from jaxcp.facade.wave.report import shock_row
from jaxcp.waves.guard import Null, wave_test
from jaxcp.waves.result import WaveTest

FEWEST_EARLIER_PERIODS = 3  # a level and a loading leave fewer no noise to tell of
_MOST_SHOCKS_A_CELL = 4
_FOLLOW_UP_SHARE = 0.1  # of alpha; a false second shock would cost most of the wave's remaining periods
_AMBIGUITY = (
    "A treatment effect that ramps up or ends looks the same as a shock; this check can't tell the two apart, "
    "nor a lasting shock from an opposite one that began with the wave."
)
_OVER_TIME = (
    "There are too few geos to relabel, so periods were resampled, which takes the noise to be AR(1)."
)
_CONTRAST = "Between two cells, the data can't tell which of them moved."


class UnjudgedError(Exception):
    """Carries the reason why a wave can't be judged."""


class Findings(NamedTuple):
    """What the default method adds to a report."""

    fields: Row
    notes: list[str]
    left_out: list[Cell]  # the cells that could not be judged


def typical_unit(y: np.ndarray) -> float:
    """The scale of a typical geo's moves. Dividing by it keeps squares within float32's range."""
    return float(np.median(standardise(y)[2]))


def randomization(panel: Panel, history: np.ndarray, alpha: float, fewest: int, seed: int) -> Findings:
    """Judge `panel`, which holds only the test periods."""
    if alpha < 1e-3:
        raise ValueError(f"alpha must be at least 0.001, got {alpha}; for less, call wave_test")
    # With the control first, a break between two cells is named after the treated one.
    order = sorted(range(len(panel.cells)), key=lambda index: index != panel.control)
    cell = np.argsort(order)[panel.cell]
    panel = panel._replace(cells=[panel.cells[index] for index in order], cell=cell, control=0)
    unit, is_left_out = typical_unit(panel.y), (np.bincount(cell)[cell] < fewest)[:, None]
    y, history = (np.where(is_left_out, np.nan, outcome / unit) for outcome in (panel.y, history))

    @device_for(y.size)
    def test(y: np.ndarray, level: float, null: Null = "auto") -> WaveTest:
        found = wave_test(
            jax.random.key(seed),
            y,
            cell,
            history=history if history.shape[1] >= FEWEST_EARLIER_PERIODS else None,
            absent="shock",
            num_cells=len(panel.cells),
            alpha=level,
            num_permutations=max(999, math.ceil(50 / alpha) - 1),
            null=null,
        )
        return jax.device_get(found)

    found = test(y, alpha)
    if not found.valid:
        varies = np.fmax.reduce(y, 1) > np.fmin.reduce(y, 1)
        raise UnjudgedError(
            "it has too few geos and periods, or too little noise, to reach alpha"
            if len(set(cell[varies])) >= 2
            else "fewer than two cells have outcomes that vary"
        )
    breaks, is_contaminated, latest = [], np.zeros(len(panel.periods), bool), found
    geo_series: dict[Cell, np.ndarray] = {}
    for _ in range(_MOST_SHOCKS_A_CELL):
        if not (latest.is_shocked & found.is_shocked).any():
            break
        geos = np.flatnonzero(latest.geo_is_shocked & found.is_shocked[cell])
        breaks += _cell_rows(panel, found, latest, unit) + _geo_rows(panel, latest, geos, unit)
        geo_series |= {panel.geos[geo]: np.asarray(found.geo_deviation[geo]) * unit for geo in geos}
        is_contaminated |= latest.is_contaminated
        # A shocked cell may hold a second shock, or a ramp, in the periods that remain.
        null: Null = "relabel" if found.by_relabelling else "time"
        latest = test(np.where(is_contaminated, np.nan, y), max(alpha * _FOLLOW_UP_SHARE, 2e-3), null)

    is_seen = np.isfinite(found.deviation)
    fields = {
        "p_value": round(float(found.p_value), 6),
        "breaks": breaks,
        "contaminated_periods": frames.take_rows(panel.periods, is_contaminated),
        "cell_breaks": _onsets_by("cell", breaks, panel),
        "geo_breaks": _onsets_by("geo", breaks, panel),
        "n_series": int(is_seen.any(1).sum()) - 1,
        "_series": {
            name: series * unit
            for name, series, seen in zip(panel.cells, found.deviation, is_seen)
            if seen.any()
        },
        "_geo_series": geo_series,
    }
    notes = [
        "" if found.by_relabelling else _OVER_TIME,
        _AMBIGUITY if any(not shock["absent"] for shock in breaks) else "",
        _CONTRAST if found.is_contrast else "",
    ]
    left_out = [name for name, seen in zip(panel.cells, is_seen) if 2 * seen.sum() <= len(seen)]
    explains_gaps = found.geo_is_absent.any() and is_seen.any(1).all()
    return Findings(fields, notes, [] if explains_gaps else left_out)


def _timing(panel: Panel, onset: Array, end: Array) -> Row:
    return {
        "onset": panel.periods[onset],
        "until": panel.periods[end - 1] if end < len(panel.periods) else None,
    }


def _cell_rows(panel: Panel, first: WaveTest, latest: WaveTest, unit: float) -> list[Row]:
    """The cells that moved as a whole in the `latest` test, among those that the `first` found shocked."""
    versus = {}
    if first.is_contrast:
        unshocked = np.flatnonzero(np.isfinite(first.deviation).any(1) & ~first.is_cell_wide)[0]
        p_values = np.where(first.is_cell_wide, first.cell_p_value, 0)
        last_named = np.flatnonzero(p_values == p_values.max())
        versus = {index: panel.cells[unshocked] for index in last_named if index > unshocked}
    return [
        shock_row(
            cell=panel.cells[index],
            versus=versus.get(index),
            size=float(latest.size[index]) * unit,
            p_value=float(latest.cell_p_value[index]),
            **_timing(panel, latest.onset[index], latest.end[index]),
        )
        for index in np.flatnonzero(latest.is_cell_wide & first.is_shocked)
    ]


def _geo_rows(panel: Panel, found: WaveTest, geos: np.ndarray, unit: float) -> list[Row]:
    """Largest first."""
    return [
        shock_row(
            cell=panel.cells[panel.cell[geo]],
            geo=panel.geos[geo],
            absent=bool(found.geo_is_absent[geo]),
            size=float(found.geo_size[geo]) * unit,
            p_value=float(found.geo_p_value[geo]),
            **_timing(panel, found.geo_onset[geo], found.geo_end[geo]),
        )
        for geo in sorted(geos, key=lambda geo: -abs(float(found.geo_size[geo])))
    ]


def _onsets_by(role: str, breaks: list[Row], panel: Panel) -> dict[Cell, list[Cell]]:
    names = dict.fromkeys(shock[role] for shock in breaks if shock[role] is not None)
    return {
        name: sorted({shock["onset"] for shock in breaks if shock[role] == name}, key=panel.periods.index)
        for name in names
    }
