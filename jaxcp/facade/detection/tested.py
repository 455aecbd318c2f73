"""Test a table's series one by one, with one error rate over all: its columns, or those of each value of `by`."""

import itertools
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from jaxcp.base.tables import Row
from jaxcp.detection.adjustment import Control, adjust_p_values
from jaxcp.detection.columns import HostResult, Noise, Period, Question
from jaxcp.facade.detection.copies import near_copies
from jaxcp.facade.detection.findings import question
from jaxcp.facade.tables import roles
from jaxcp.facade.tables.clock import Clock
from jaxcp.facade.tables.table import Table

_SECONDS_BEFORE_A_BAR = 2


class Tested(NamedTuple):
    """One column over the rows of one series."""

    name: Hashable  # the column, the series, or both where there are several of each
    identity: Row  # the fields that name it in a report
    rows: slice
    values: np.ndarray
    clock: Clock


def judge_each(
    table: Table,
    analyse: Callable[[list[np.ndarray], list[Question]], Iterable[tuple[int, HostResult]]],
    row_of: Callable[[Table, Tested, HostResult], Row],
    *,
    period: Period,
    alpha: float,
    progress: bool | None,
    noise: Noise = "auto",
    control: Control = "family-wise",
) -> tuple[list[Tested], list[Row]]:
    """The series that can be judged, and a row for each. The others join the table's exclusions."""
    candidates = _usable_series(table)
    questions = [question(each.clock, table.weights[each.rows], period, noise, alpha) for each in candidates]
    answers = tqdm(
        analyse([each.values for each in candidates], questions),
        total=len(candidates),
        unit="series",
        disable=None if progress is None else not progress,
        delay=_SECONDS_BEFORE_A_BAR,
        leave=False,
    )
    by_index = {}
    for index, found in answers:
        series = candidates[index]
        if found.valid:
            by_index[index] = (
                series.identity | row_of(table, series, found) | {"p_value": float(found.p_value)}
            )
        else:
            table.leave_out(series.name, roles.TOO_FEW_READINGS)
    tested = [candidates[index] for index in sorted(by_index)]
    rows = [by_index[index] for index in sorted(by_index)]
    if rows:
        _add_adjusted(table, tested, rows, control)
    return tested, rows


def _usable_series(table: Table) -> list[Tested]:
    tested, clock, keys = [], None, table.times.keys[:0]
    for series, (start, stop) in zip(table.series, itertools.pairwise(table.edges.tolist())):
        rows = slice(start, stop)
        if clock is None or not np.array_equal(keys, table.times.keys[rows]):
            clock, keys = table.clock(rows), table.times.keys[rows]
        for column, values in table.columns.items():
            name = _name(table, series, column)
            identity = {"series": series, "column": column} if table.by else {"column": column}
            if table.by and (exclusion := roles.why_unusable(values[rows])):
                table.exclusions[name] = exclusion
            else:
                tested.append(Tested(name, identity, rows, values[rows], clock))
    return tested


def _name(table: Table, series: Hashable, column: Hashable) -> Hashable:
    if not table.by:
        return column
    if len(table.columns) == 1:
        return series
    return (*series, column) if isinstance(series, tuple) else (series, column)


def _add_adjusted(table: Table, tested: list[Tested], rows: list[Row], control: Control) -> None:
    """Give each row its `adjusted_p_value`, `group` and `label_like`."""
    groups = (
        np.arange(len(rows)) if table.by else near_copies(np.array([each.values for each in tested], float))
    )
    group_sizes = np.bincount(groups)[groups]
    counts_as = (1 + np.log(group_sizes)) / group_sizes  # near-copies are not quite one test
    p_values = np.array([row["p_value"] for row in rows])
    adjusted = np.asarray(adjust_p_values(p_values, control=control, counts_as=counts_as))
    may_be_label = len(table.columns) > 1
    for row, each, group, p_value in zip(rows, tested, groups.tolist(), adjusted.tolist()):
        label_like = may_be_label and roles.is_label_like(row["column"], each.values)
        row |= {"adjusted_p_value": p_value, "group": group, "label_like": label_like}
