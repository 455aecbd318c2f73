"""Is there a change, and where? No tuning."""

import itertools
from collections.abc import Hashable

import numpy as np

from jaxcp.base.tables import Cell, Row, format_cell
from jaxcp.detection import columns
from jaxcp.detection.columns import HostChanges, Noise, Period
from jaxcp.detection.deciding import CHANNEL_FIELDS, Verdict
from jaxcp.facade.detection.findings import question, relative, verdict_of
from jaxcp.facade.detection.report import TOO_EARLY, DetectReport
from jaxcp.facade.tables.frames import Column, Names, TableLike, listed
from jaxcp.facade.tables.roles import NOT_VALUES, TOO_FEW_READINGS, ExclusionKind
from jaxcp.facade.tables.table import Table, read_table

_FLAT = 3  # an incident whose peak is within this many noise sds of its mean has that mean as its depth


def detect(
    data: TableLike | Column,
    *,
    alpha: float = 0.05,
    seed: int = 0,
    time: Hashable | Column = None,
    period: Period = "auto",
    weights: Hashable | Column = None,
    exclude: Names = (),
    noise: Noise = "auto",
) -> DetectReport:
    """Find the changes in the level or slope of a series, or of a table's columns jointly.

    At `alpha=0.05`, at most 7% of series with no change get a false alarm, also under heavy tails, counts and
    AR(1) noise up to φ = 0.6. It is at most 10% for the rest of the table in docs/accuracy.md: AR(1) at φ = 0.8,
    AR(2), very skewed values, sparse counts, seasons, unequal noise, held values and gaps.

    Args:
        data: A list, array, Series or table, with a row for each time. NaN is skipped.
        alpha: The false-alarm rate to aim for.
        seed: The method draws nothing, so the result does not depend on it.
        time: The column of the rows' times or labels, or those themselves. By default it is found, as
            docs/tables.md describes. The rows are sorted by it, and row numbers in the report follow that order.
        period: The seasons' periods in rows: one or several, None for no season, or "auto" to find them.
        weights: Each row's precision, such as the number of trials behind a rate: a column's name, or values.
        exclude: Columns to leave out.
        noise: "independent" is for noise that is known to be so, and finds more.
    """
    table = read_table(data, time=time, exclude=exclude, weights=weights)
    columns.check_options(alpha, seed, noise, table.num_rows)
    if not table.columns:
        return _without_columns(table, alpha)
    clock = table.clock()
    found = columns.find_jointly(table.values(), question(clock, table.weights, period, noise, alpha))
    is_judged = found.sd == found.sd
    for name in list(itertools.compress(table.columns, ~is_judged)):
        table.leave_out(name, TOO_FEW_READINGS)
    if not table.columns:
        return _without_columns(table, alpha)
    found = found._replace(**{name: getattr(found, name)[is_judged] for name in CHANNEL_FIELDS})
    return _report(table, clock.time, found, alpha)


def _report(table: Table, time: np.ndarray, found: HostChanges, alpha: float) -> DetectReport:
    verdict, reason = verdict_of(found.verdict), _doubt(table, found)
    changepoints = np.flatnonzero(found.is_change).tolist()
    if found.has_slope.any():
        model = "lines" if changepoints else "trend"
    else:
        model = "levels" if changepoints else "drift" if found.has_drift.any() else "constant"
    periods = sorted({round(period, 2) for period in found.periods.ravel().tolist() if period > 0})
    kinds_of_season = {
        "multiplied" if is_multiplied else "added"
        for is_multiplied in found.is_multiplied[(found.periods > 0).any(1)]
    }
    return DetectReport(
        verdict="inconclusive" if reason else verdict,
        reason=reason,
        p_value=float(found.p_value),
        changepoints=changepoints,
        labels=[table.label(row) for row in changepoints],
        intervals=[(int(found.earliest[row]), int(found.latest[row])) for row in changepoints],
        **_changes_and_segments(table, time, found, changepoints),
        incidents=_incidents(table, found),
        spread_changes=np.flatnonzero(found.is_spread_change.any(0)).tolist(),
        periods=[int(period) if period % 1 == 0 else period for period in periods],
        season=" and ".join(sorted(kinds_of_season)) or None,
        drifting=list(itertools.compress(table.columns, found.has_drift)),
        model=model,
        noise={"model": "AR(1) with spikes", **_by_column(table, phi=found.phi, sd=found.sd)},
        **_by_column(table, missable_size=found.missable_size),
        outliers=np.flatnonzero(found.is_outlier.any(0)).tolist(),
        is_too_early=bool(found.is_too_early.any()),
        columns=list(table.columns),
        **table.report_fields(),
        alpha=alpha,
        _found=found,
    )


def _by_column(table: Table, **fields: np.ndarray) -> Row:
    """One number for a single column; else a dict by column."""

    def entry(values: np.ndarray) -> Cell:
        return values.item() if len(values) == 1 else dict(zip(table.columns, values.tolist()))

    return {name: entry(values) for name, values in fields.items()}


def _changes_and_segments(table: Table, time: np.ndarray, found: HostChanges, changepoints: list[int]) -> Row:
    edges = [0, *changepoints, table.num_rows]
    names = list(table.columns)
    means, slopes, ends = np.array(
        [
            [_outline(fitted[start:stop], time[start:stop]) for fitted in found.fitted]
            for start, stop in itertools.pairwise(edges)
        ]
    ).transpose(2, 0, 1)
    slopes = np.where(found.has_slope, slopes, 0)
    segments = [
        {"start": start, "stop": stop} | _by_column(table, mean=mean, slope=slope)
        for start, stop, mean, slope in zip(edges, edges[1:], means, slopes)
    ]
    changes = []
    for number, row in enumerate(changepoints):
        size = found.size[:, row]
        largest_first = np.argsort(-abs(size) / found.sd, kind="stable")
        places = {"label": row, "earliest": found.earliest[row], "latest": found.latest[row]}
        sizes = _by_column(
            table,
            size=size,
            size_low=found.size_low[:, row],
            size_high=found.size_high[:, row],
            relative_size=relative(size, ends[number], found.sd),
            slope_change=slopes[number + 1] - slopes[number],
        )
        moved = [names[column] for column in largest_first if found.moved[column, row]]
        labels = {name: table.label(int(place)) for name, place in places.items()}
        changes.append({"location": row} | labels | sizes | {"moved": moved})
    return {"changes": changes, "segments": segments}


def _outline(fitted: np.ndarray, time: np.ndarray) -> tuple[float, float, float]:
    """A segment's mean, its slope from end to end, and its last level."""
    level, time = fitted[fitted == fitted].astype(np.float64), time[fitted == fitted]
    if not len(level):
        return np.nan, np.nan, np.nan
    return level.mean(), (level[-1] - level[0]) / ((time[-1] - time[0]) or 1), level[-1]


def _incidents(table: Table, found: HostChanges) -> list[Row]:
    """Runs of rows in which any column is away from its level. Missing rows do not end one."""
    rows = np.flatnonzero((found.fitted == found.fitted).any(0))
    is_away = (found.incident == found.incident).any(0)[rows]
    incidents = []
    for first, after in np.flatnonzero(np.diff(is_away, prepend=False, append=False)).reshape(-1, 2):
        start, stop = int(rows[first]), int(rows[after] if after < len(rows) else table.num_rows)
        away = found.incident[:, start:stop]
        count = (away == away).sum(1).clip(1)
        mean = np.nansum(away, 1) / count
        peak = np.take_along_axis(away, np.nan_to_num(abs(away)).argmax(1, keepdims=True), 1)[:, 0]
        size = np.where(abs(peak - mean) > np.maximum(_FLAT * found.sd, abs(mean) / 2), peak, mean)
        level_left = np.nansum(table.values(slice(start, stop)) - away, 1) / count
        incidents.append(
            {"start": start, "stop": stop, "label": table.label(start), "last": table.label(stop - 1)}
            | _by_column(table, size=size, relative_size=relative(size, level_left, found.sd))
        )
    return incidents


def _doubt(table: Table, found: HostChanges) -> str:
    """Why finding nothing does not show that nothing changed."""
    if found.verdict not in (Verdict.NO_CHANGE, Verdict.INCONCLUSIVE):
        return ""
    if broken := [name for name, why in table.exclusions.items() if why.kind is ExclusionKind.INFINITE]:
        return f"The other columns show no change, but {listed(broken)} could not be judged."
    if found.is_too_early.any():
        return TOO_EARLY
    if found.verdict == Verdict.INCONCLUSIVE:
        return f"{table.num_rows} rows are too few, or too smooth: a step of most of their range could be missed."
    return ""


def _without_columns(table: Table, alpha: float) -> DetectReport:
    table.check_has_numbers()
    numeric = {name: why for name, why in table.exclusions.items() if why.kind not in NOT_VALUES}
    reason = "; ".join(f"{format_cell(name)}: {why.text}" for name, why in numeric.items()) + "."
    common: Row = {"reason": reason, "columns": [], "alpha": alpha} | table.report_fields()
    kinds = {why.kind for why in numeric.values()} - {ExclusionKind.REQUESTED}
    if kinds == {ExclusionKind.CONSTANT}:
        return DetectReport(verdict="no change", p_value=1.0, model="constant", **common)
    return DetectReport(verdict="inconclusive", **common)
