"""Have the latest rows left the reference period?"""

import dataclasses
from collections.abc import Hashable
from functools import partial

from jaxcp.base import checks
from jaxcp.base.tables import Row, format_cell
from jaxcp.detection import columns
from jaxcp.detection.columns import HostResult, Period, Watch
from jaxcp.detection.recent_change import SIGNS, Direction
from jaxcp.facade.detection.findings import format_p_value, verdict_of
from jaxcp.facade.detection.many import ManyReport, largest_first
from jaxcp.facade.detection.tested import Tested, judge_each
from jaxcp.facade.tables.frames import Column, Names, TableLike, listed
from jaxcp.facade.tables.roles import ExclusionKind
from jaxcp.facade.tables.table import Table, read_table

_NOUNS = {"both": "change", "up": "rise", "down": "fall"}
_TOO_SHORT = "too few rows before the recent ones, or since an earlier change"


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class MonitorReport(ManyReport):
    """What `monitor` found. Each of its `rows` also has the reference's `level`, and the `reference` and
    `recent` rows as `(start, stop)`. Where nothing changed, the size is that of the likeliest shift."""

    verdict: str
    """`"change"` if any series changed; else `"no change"`, or `"inconclusive"`."""
    p_value: float | None
    """For no change in any series."""
    reason: str
    """Why it is inconclusive, or which series could not be judged."""
    recent: int
    reference: int | None
    direction: str
    min_change: float

    def _headline(self) -> str:
        if self.verdict == "inconclusive":
            return "Inconclusive."
        sought = _NOUNS[self.direction] + f" of {100 * self.min_change:g}% or more" * (self.min_change > 0)
        window = "the last row" if self.recent == 1 else f"the last {self.recent:,} rows"
        count, total = self._count_moved(), len(self.rows)
        if total > 1:
            window += f" of {f'{count:,} of ' if count else 'any of '}{total:,} {self._noun()}"
        evidence = f" (p {format_p_value(self.p_value)})" if self.rows and self.p_value else ""
        return f"{'A' if count else 'No'} {sought} in {window}{evidence}."

    def _details(self) -> list[str]:
        return [self.reason] * bool(self.reason) + super()._details()

    def _own_cells(self, row: Row, series: Tested) -> Row:
        start, stop = row["reference"]
        since = format_cell(self._data.label(series.rows.start + start))
        return {"level": row["level"], "reference": f"{stop - start:,} rows from {since}"}


def monitor(
    data: TableLike | Column,
    *,
    recent: int = 15,
    reference: int | None = None,
    direction: Direction = "both",
    min_change: float = 0.0,
    alpha: float = 0.05,
    time: Hashable | Column = None,
    by: Names = None,
    seed: int = 0,
    exclude: Names = (),
    period: Period = "auto",
    weights: Hashable | Column = None,
    progress: bool | None = None,
) -> MonitorReport:
    """Ask whether the last `recent` rows of a series, or of any of many, have left the reference before them.

    The shift may start at any of those rows, even the last. Seasons, autocorrelation and a trend are allowed for.

    Args:
        data: A series; a table with a series in each column; or with `by`, a long table.
        recent: How many of each series' latest values are judged.
        reference: How many values before those are the reference. By default, those since the last earlier change.
        direction: Which shifts count: "both", "up" or "down".
        min_change: The least shift that counts, as a share of the reference's level: 0.05 is 5%.
        alpha: The chance of any false alarm in this call, over all the series.
        time: As for `detect`.
        by: As for `screen`.
        seed: As for `detect`.
        exclude: Columns to leave out.
        period: As for `detect`.
        weights: As for `detect`; all columns share them.
        progress: As for `screen`.
    """
    checks.check_static_count(recent=recent, reference=1 if reference is None else reference)
    checks.check_choice(SIGNS, direction=direction)
    checks.NON_NEGATIVE.check_scalar(min_change=min_change)
    table = read_table(data, time=time, by=by, exclude=exclude, weights=weights)
    table.check_has_numbers()
    columns.check_options(alpha, seed, "auto", 0)
    watch = Watch(recent, reference, direction, min_change)
    analyse = partial(columns.recent_change_of_each, watch=watch)
    tested, rows = judge_each(table, analyse, _row, period=period, alpha=alpha, progress=progress)
    for row in rows:
        if row["verdict"] == "change" and row["adjusted_p_value"] > alpha:
            row["verdict"] = "no change"
        row["changepoints"] = [row["location"]] if row["verdict"] == "change" else []
    verdict, reason = _conclusion(table, tested, rows)
    p_value = min((row["adjusted_p_value"] for row in rows), default=1.0 if verdict == "no change" else None)
    return MonitorReport(
        **largest_first(tested, rows),
        **table.report_fields(),
        **watch._asdict(),
        verdict=verdict,
        p_value=p_value,
        reason=reason,
        alpha=alpha,
    )


def _row(table: Table, series: Tested, found: HostResult) -> Row:
    location = int(found.location) if found.location >= 0 else None
    sizes = {name: float(getattr(found, name)) for name in ("size", "relative_size", "size_in_sds", "level")}
    return sizes | {
        "verdict": verdict_of(found.verdict),
        "location": location,
        "label": None if location is None else table.label(series.rows.start + location),
        "reference": (int(found.reference_start), int(found.recent_start)),
        "recent": (int(found.recent_start), len(series.values)),
    }


def _conclusion(table: Table, tested: list[Tested], rows: list[Row]) -> tuple[str, str]:
    """The verdict on all the series, and its reason. A series that is too new does not hold up the others."""
    verdicts = {row["verdict"] for row in rows}
    kinds = {why.kind for why in table.exclusions.values()}
    unjudged = [
        table.name_of(series.name) for series, row in zip(tested, rows) if row["verdict"] == "inconclusive"
    ]
    reason = f"Not judged, with {_TOO_SHORT}: {listed(unjudged, quoted=False)}." if unjudged else ""
    if "change" in verdicts:
        return "change", reason
    if ExclusionKind.INFINITE in kinds:
        return "inconclusive", "A series with an infinity could not be judged."
    if "no change" in verdicts or (ExclusionKind.CONSTANT in kinds and not rows):
        return "no change", reason
    return "inconclusive", reason or "No series could be judged."
