"""Which of many columns, or of a long table's series, changed?"""

import dataclasses
import itertools
from collections.abc import Hashable

import numpy as np

from jaxcp.base import checks
from jaxcp.base.tables import Row, format_cell
from jaxcp.detection import columns
from jaxcp.detection.adjustment import CONTROLS, Control
from jaxcp.detection.columns import HostChanges, Noise, Period
from jaxcp.facade.detection.findings import relative, verdict_of
from jaxcp.facade.detection.many import MOVED, ManyReport, largest_first
from jaxcp.facade.detection.tested import Tested, judge_each
from jaxcp.facade.tables.frames import Column, Names, TableLike, listed
from jaxcp.facade.tables.table import Table, read_table

_OTHER_CHANGES_SHOWN = 3
_TINY_SD = 1e-300


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class ScreenReport(ManyReport):
    """What `screen` found. Each of its `rows` also lists all its `changes`, with the fields of the largest."""

    num_moved: int
    """How many groups show a change, trend or drift, not counting label-like columns."""
    num_groups: int
    control: str

    def _headline(self) -> str:
        if not self.rows:
            return "Nothing could be tested."
        count, distinct = self._count_moved(), len(self._leaders())
        alike = f", or {distinct:,} if those that move together count once" if distinct < count else ""
        return f"{count:,} of {len(self.rows):,} {self._noun()} moved{alike}."

    def _details(self) -> list[str]:
        held = "chance of any false alarm" if self.control == "family-wise" else "share of false alarms"
        return super()._details() + [f"The {held} is held at {100 * self.alpha:.3g}%."] * bool(self.rows)

    def _own_cells(self, row: Row, series: Tested) -> Row:
        others = [change for change in row["changes"] if change["location"] != row["location"]]
        labels = [format_cell(change["label"]) for change in others]
        return {"also at": listed(labels, _OTHER_CHANGES_SHOWN, quoted=False) or None}


def screen(
    table: TableLike,
    *,
    by: Names = None,
    alpha: float = 0.05,
    exclude: Names = (),
    seed: int = 0,
    time: Hashable | Column = None,
    control: Control = "family-wise",
    period: Period = "auto",
    weights: Hashable | Column = None,
    noise: Noise = "auto",
    progress: bool | None = None,
) -> ScreenReport:
    """Test each series alone for a change, trend or drift, as `detect` does, with error control over all of them.

    Args:
        table: A data frame, a dict of columns or a 2-D array.
        by: The column or columns that name each series of a long table. The series may have any lengths.
        alpha: The chance of any false alarm to aim for; or with `control="false-discovery"`, their expected
            share. The limits of `detect`'s promise apply.
        exclude: Columns to leave out.
        seed: As for `detect`.
        time: As for `detect`.
        control: Which error rate `alpha` holds.
        period: As for `detect`.
        weights: As for `detect`; all columns share them.
        noise: As for `detect`.
        progress: Whether to show a bar during a long run. By default, only on a terminal.
    """
    checks.check_choice(CONTROLS, control=control)
    data = read_table(table, time=time, by=by, exclude=exclude, weights=weights)
    columns.check_options(alpha, seed, noise, int(np.diff(data.edges).max()))
    options: Row = {
        "period": period,
        "noise": noise,
        "alpha": alpha,
        "control": control,
        "progress": progress,
    }
    tested, rows = judge_each(data, columns.changes_of_each, _row, **options)
    for row in rows:
        if row["adjusted_p_value"] > alpha or row["verdict"] not in MOVED:
            row |= _nothing_found()
    return ScreenReport(
        **largest_first(tested, rows),
        **data.report_fields(),
        num_moved=len({row["group"] for row in rows if row["verdict"] in MOVED and not row["label_like"]}),
        num_groups=len({row["group"] for row in rows}),
        alpha=alpha,
        control=control,
    )


def _nothing_found() -> Row:
    largest = dict.fromkeys(("location", "label", "size", "relative_size", "size_in_sds"))
    return {"verdict": "no change"} | largest | {"changepoints": [], "changes": []}


def _row(table: Table, series: Tested, found: HostChanges) -> Row:
    changepoints = np.flatnonzero(found.is_change).tolist()
    spans = itertools.pairwise([*changepoints, len(series.values)])
    changes = [_change(table, series, found, *span) for span in spans]
    largest = max(changes, key=lambda change: abs(change["size"]), default={})
    findings = {"verdict": verdict_of(found.verdict), "changepoints": changepoints, "changes": changes}
    return _nothing_found() | largest | findings


def _change(table: Table, series: Tested, found: HostChanges, location: int, stop: int) -> Row:
    """A bend has no jump, so its size is how far the level then moves."""
    jump, fitted = float(found.size[location]), found.fitted[location:stop]
    size = jump or float(fitted[fitted == fitted][-1] - fitted[0])
    return {
        "location": location,
        "label": table.label(series.rows.start + location),
        "size": size,
        "relative_size": float(relative(np.asarray(size), fitted[0] - jump, found.sd)),
        "size_in_sds": size / max(float(found.sd), _TINY_SD),
    }
