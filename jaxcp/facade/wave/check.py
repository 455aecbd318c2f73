"""Check a wave for a shock."""

import warnings
from collections.abc import Hashable
from functools import partial
from typing import Literal

import numpy as np

from jaxcp.base import checks
from jaxcp.base.tables import Cell, Row
from jaxcp.facade.tables import frames
from jaxcp.facade.tables.frames import TableLike
from jaxcp.facade.wave.panel import Layout, read_panel
from jaxcp.facade.wave.published import published_rule, published_traces
from jaxcp.facade.wave.randomization import UnjudgedError, randomization
from jaxcp.facade.wave.report import WaveReport
from jaxcp.waves.guard import FEWEST_PERIODS


class InconclusiveWarning(UserWarning):
    """A wave could not be judged."""


def wave_stationarity_check(
    wave_data: TableLike,
    *,
    method: Literal["randomization", "bocd"] = "randomization",
    alpha: float = 0.05,
    hazard: float = 0.04,
    threshold: float = 0.5,
    min_geos_per_cell: int = 1,
    seed: int = 0,
    geo: Hashable = None,
    period: Hashable = None,
    outcome: Hashable = None,
    cell: Hashable = None,
    assignment: TableLike = None,
    control: Cell = None,
    start: Cell = None,
    end: Cell = None,
    spend: Cell = None,
) -> WaveReport:
    """Check whether a shock hit some cells of a geo experiment, or a few large geos, in mid-wave.

    One that hits all geos cancels. Periods before the test tell of each geo's noise, so leave them in.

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
        period: Its column of dates or numbers, which may be text.
        outcome: Its column of outcomes. Absent rows and NaN are skipped, unless a large geo stops reporting.
        cell: The column of cells, in the table or in `assignment`.
        assignment: A table with the columns `geo` and `cell`, or a dict from geos to cells.
        control: The control cell; by default one named control or holdout, else the first in order.
        start: The first test period.
        end: The last test period.
        spend: Columns of spend. Where `start` or `end` is not given, the test starts or ends with the periods
            in which spend differs between geos. By default columns named spend or cost are used, and failing
            that all periods.
    """
    checks.check_choice(("randomization", "bocd"), method=method)
    checks.PROBABILITY.check_scalar(alpha=alpha, hazard=hazard)
    checks.SHARE.check_scalar(threshold=threshold)
    checks.check_static_count(minimum=0, min_geos_per_cell=min_geos_per_cell, seed=seed)
    panel = read_panel(wave_data, Layout(geo, period, outcome, cell, assignment, control, start, end, spend))
    history = panel.y[:, : panel.is_test.argmax()]
    panel = panel._replace(
        y=panel.y[:, panel.is_test], periods=frames.take_rows(panel.periods, panel.is_test)
    )
    control_cell = panel.cells[panel.control]
    fields: Row = {"method": method, "threshold": threshold, "control_cell": control_cell}
    fields |= {"test_periods": panel.periods, "n_test_periods": len(panel.periods)}
    fields |= {
        "_opening": panel.opening,
        "_times": panel.times._replace(keys=panel.times.keys[panel.is_test]),
    }
    notes = [panel.window_note]
    try:
        if len(panel.periods) < FEWEST_PERIODS:
            raise UnjudgedError(f"there are fewer than {FEWEST_PERIODS} test periods")
        if np.isinf(panel.y).any():
            raise UnjudgedError(
                f"geo {panel.geos[np.isinf(panel.y).any(1).argmax()]} has an infinite outcome"
            )
        fields["control"] = (
            "holdout" if control_cell == -1 or "hold" in str(control_cell).lower() else "center-cell"
        )
        if method == "randomization":
            fields["_traces"] = partial(published_traces, panel, hazard, threshold, min_geos_per_cell)
            found, remarks, left_out = randomization(panel, history, alpha, min_geos_per_cell, seed)
            fields |= found
            notes += remarks
        else:
            published, left_out = published_rule(panel, hazard, threshold, min_geos_per_cell)
            fields |= published
        sizes = dict(zip(panel.cells, np.bincount(panel.cell, minlength=len(panel.cells))))
        unseen = [name for name in left_out if sizes[name] >= min_geos_per_cell or not sizes[name]]
        if not fields["n_series"] or (unseen and not fields["breaks"]):
            raise UnjudgedError(
                f"the data of cells {frames.listed(left_out)} is absent, constant or too thin"
                if left_out
                else "there is only one cell"
            )
        if left_out:
            notes.append(f"Cells {frames.listed(left_out)} were left out for lack of data.")
    except UnjudgedError as reason:
        warnings.warn(f"The wave could not be judged: {reason}.", InconclusiveWarning, stacklevel=2)
        fields |= {"p_value": None}
        return WaveReport(
            **fields,
            verdict="inconclusive",
            note=" ".join(filter(None, [f"The wave could not be judged: {reason}.", *notes])),
        )
    flagged = bool(fields["breaks"])
    onsets = {at for periods in fields["cell_breaks"].values() for at in periods}
    fields["break_periods"] = sorted(onsets, key=panel.periods.index)
    return WaveReport(
        **fields,
        verdict="break" if flagged else "stable",
        flagged=flagged,
        note=" ".join(filter(None, notes)),
    )
