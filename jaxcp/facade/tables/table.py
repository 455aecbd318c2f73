"""Split a series or table into its times, its series, its usable columns and the rest."""

import dataclasses
import textwrap
from collections.abc import Hashable, Iterable, Mapping, Sized
from typing import TypeGuard

import numpy as np

from jaxcp.base import checks
from jaxcp.base.tables import Cell, Row, format_cell
from jaxcp.facade.tables import frames, ordering, roles
from jaxcp.facade.tables.clock import Clock, clock_of
from jaxcp.facade.tables.frames import Column, Names, TableLike, listed
from jaxcp.facade.tables.roles import Columns, Exclusion, ExclusionKind
from jaxcp.facade.tables.times import File, Kind, Neighbours, Times, read_times

_MOST_NAMED = 12
_LINE_WIDTH = 100
_YEARS = 1700, 2100


@dataclasses.dataclass
class Table:
    """The rows stand series by series, each in time order. Without `by` there is one series."""

    columns: dict[Hashable, np.ndarray]
    exclusions: dict[Hashable, Exclusion]
    weights: np.ndarray
    times: Times
    time_names: list[Hashable]  # the columns that hold the time
    labels: Column | None  # for the rows in their first order
    order: np.ndarray  # where each row was at first
    by: list[Hashable]
    series: list[Cell]
    edges: np.ndarray  # of the series, among the rows
    notes: list[str]

    @property
    def num_rows(self) -> int:
        return len(self.order)

    def values(self, rows: slice = slice(None)) -> np.ndarray:
        """`[columns, rows]`."""
        return np.array([column[rows] for column in self.columns.values()], np.float64)

    def clock(self, rows: slice = slice(None)) -> Clock:
        """The clock of one series' rows."""
        return clock_of(self.times.keys[rows], self.times.kind)

    def label(self, row: int) -> Cell:
        """A row's date or index value; or its number in its series."""
        if self.labels is None:
            return row - int(self.edges[np.searchsorted(self.edges, row, "right") - 1])
        first = int(self.order[row])
        return frames.as_list(frames.by_position(self.labels)[first : first + 1])[0]

    def leave_out(self, name: Hashable, why: Exclusion) -> None:
        """Set aside a column; or with `by`, a series."""
        self.exclusions[name] = why
        if not self.by:
            del self.columns[name]

    def check_has_numbers(self) -> None:
        """Refuse a table in which no column could hold values."""
        if not self.columns and all(why.kind in roles.NOT_VALUES for why in self.exclusions.values()):
            has = f"only text, dates or identifiers in {listed(list(self.exclusions))}"
            raise ValueError(f"data must hold numbers, but has {has if self.exclusions else 'no columns'}")

    def report_fields(self) -> Row:
        """The fields of a `TableReport`."""
        excluded = {name: exclusion.text for name, exclusion in self.exclusions.items()}
        return {"time": self.time_names, "excluded": excluded, "notes": self.notes, "_data": self}

    def opening(self) -> list[str]:
        """What was taken for time and for values, and what was left out."""
        rows = frames.counted(self.num_rows, "row")
        time = f"{rows} in the order given"
        if self.labels is not None and self.num_rows:
            first, last = (
                format_cell(self.label(int(pick(self.times.keys)))) for pick in (np.argmin, np.argmax)
            )
            source = " and ".join(map(self.name_of, self.time_names)) or "the rows' labels"
            time = f"{source}, {rows} from {first} to {last}"
        values = self._named(self.columns, _MOST_NAMED) or "none"
        if len(self.columns) > _MOST_NAMED:
            values = f"{len(self.columns):,} columns: {self._named(self.columns)}"
        if self.by:
            values += f", in {len(self.series):,} series by {' and '.join(map(format_cell, self.by))}"
        lines = [" ".join([f"Time: {time}.", *self.notes]), f"Values: {values}."]
        by_reason: dict[str, list[Hashable]] = {}
        for name, exclusion in self.exclusions.items():
            by_reason.setdefault(exclusion.text, []).append(name)
        if reasons := [f"{self._named(names)} ({reason})" for reason, names in by_reason.items()]:
            more = ["and more, which `excluded` lists"] * (len(reasons) > _MOST_NAMED)
            lines.append(f"Left out: {'; '.join(reasons[:_MOST_NAMED] + more)}.")
        return [
            textwrap.fill(line, _LINE_WIDTH, subsequent_indent="  ", break_on_hyphens=False) for line in lines
        ]

    def name_of(self, name: Hashable) -> str:
        """A column's or a series' name for a reader. A bare number says what it counts."""
        if isinstance(name, int):
            return f"{format_cell(self.by[0]) if self.by else 'column'} {name}"
        return " / ".join(map(format_cell, name)) if isinstance(name, tuple) else format_cell(name)

    def _named(self, names: Iterable[Hashable], most: int = 5) -> str:
        return listed(list(map(self.name_of, names)), most, quoted=False)


@np.errstate(invalid="ignore", over="ignore")  # a column with an infinity is named later
def read_table(
    data: TableLike | Column,
    *,
    time: Hashable | Column = None,
    by: Names = None,
    exclude: Names = (),
    weights: Hashable | Column = None,
    only: Names = None,
    file: File | None = None,
) -> Table:
    """Read `data`, unless it is a `Table` already. With `only`, other columns can serve only as the time."""
    if isinstance(data, Table):
        return data
    columns = _columns_of(data)
    index = data.index if hasattr(data, "iloc") else None
    has_others, levels = len(columns) > 1, _levels_of(index, columns)
    columns |= levels
    by, exclude, only = map(frames.as_names, (by, exclude, only))
    named = [name for name in (time, weights) if name is not None and not _is_column(name)]
    frames.check_names([*named, *by, *exclude, *only], columns)
    lengths = {len(each) for each in (*columns.values(), time, weights) if _is_column(each)}
    if len(lengths) > 1 or not all(map(_is_column, columns.values())):
        raise ValueError("data must have columns, times and weights of one length")
    if len({*named, *by}) < len(named) + len(by):
        raise ValueError("time, weights and by must name different columns")
    num_rows = max(lengths, default=0)
    if weights is not None and not _is_column(weights):
        weights = columns.pop(weights)
    series, series_names = _series([columns.pop(name) for name in by], by, num_rows)

    rows = Neighbours(series)
    unwanted = {*exclude, *only}.difference(named)
    free = {name: column for name, column in columns.items() if name not in unwanted}
    times, time_names, labels = _time(free, time, index, rows, file) if num_rows else (None, [], None)
    columns = {name: column for name, column in columns.items() if name not in time_names}
    if times is None:
        times, order, note = Times(np.arange(num_rows, dtype=float), Kind.RANKS), rows.order, ""
        note = "Its labels have no order of their own, so the rows keep theirs." if time_names else ""
    else:
        ordering.check_one_row_a_time(times, time_names, series, columns)
        order, note = ordering.time_order(times, time_names, series, rows)
    table = Table(
        columns={},
        exclusions={},
        weights=np.ones(num_rows) if weights is None else _as_weights(weights)[order],
        times=Times(times.keys[order], times.kind),
        time_names=time_names,
        labels=labels,
        order=order,
        by=by,
        series=series_names,
        edges=np.r_[0, np.bincount(series, minlength=1).cumsum()],
        notes=[note] if note else [],
    )
    for name, column in columns.items():
        if name in levels:
            continue
        if name in exclude or (only and name not in only):
            table.exclusions[name] = Exclusion(ExclusionKind.REQUESTED, "excluded on request")
        else:
            _add_column(table, name, column, may_be_index=has_others and not only)
    return table


def _is_column(value: object) -> TypeGuard[Sized]:
    return isinstance(value, Sized) and not isinstance(value, str | bytes) and getattr(value, "ndim", 1) > 0


def _columns_of(data: TableLike | Column) -> Columns:
    if (
        isinstance(data, Mapping)
        or hasattr(type(data), "columns")
        or frames.is_structured(data)
        or np.ndim(data) != 1
    ):
        return frames.columns_of(data, "data")
    return {getattr(data, "name", None) or "value": data}


def _levels_of(index: Column | None, columns: Columns) -> Columns:
    """The parts of a pandas index, which may hold the time or name the series, but hold no values."""
    if index is None or index.names == [None]:
        return {}
    names = [f"level {at}" if name is None else name for at, name in enumerate(index.names)]
    return {name: index.get_level_values(at) for at, name in enumerate(names) if name not in columns}


def _series(columns: list[Column], by: list[Hashable], num_rows: int) -> tuple[np.ndarray, list[Cell]]:
    if not by:
        return np.zeros(num_rows, int), [None]
    codes, names = frames.combinations(columns) if len(by) > 1 else frames.factorize(columns[0])
    if any(name is None or (len(by) > 1 and None in name) for name in names):
        raise ValueError(f"some rows belong to no series, since they have no {listed(by)}; fill or drop them")
    return codes, names


def _time(
    columns: Columns, time: Hashable | Column, index: Column, rows: Neighbours, file: File | None
) -> tuple[Times | None, list[Hashable], Column]:
    """As given; else an index of dates, a column of dates, another column of times, or any index."""
    if _is_column(time):
        return read_times(time, "time", rows), [], time
    if time is None and index is not None and roles.holds_dates(index):
        return read_times(index, index.name or "index", rows), frames.as_names(index.name), index
    if names := roles.find_time(columns, rows) if time is None else [time]:
        return roles.read_time_columns(columns, names, rows, file)
    numbers = None if index is None or index.nlevels > 1 else frames.as_numbers(index)
    if numbers is None:
        return None, [], index
    # An index that does not rise may be left from a sort, unless it counts years.
    steps, are_years = np.diff(numbers), _YEARS[0] <= numbers.min() <= numbers.max() <= _YEARS[1]
    is_time = (steps > 0).all() or (are_years and (steps < 0).all())
    return Times(numbers.astype(float), Kind.NUMBERS) if is_time else None, [], index


def _add_column(table: Table, name: Hashable, column: Column, *, may_be_index: bool) -> None:
    values = frames.as_numbers(column)
    if values is None:
        content = "dates" if roles.holds_dates(column) else "text"
        table.exclusions[name] = Exclusion(ExclusionKind.NOT_NUMBERS, content)
        return
    if values.ndim != 1:
        table.exclusions[name] = Exclusion(ExclusionKind.NOT_NUMBERS, "lists")
        return
    values = values[table.order]
    longest = np.diff(table.edges).argmax()
    sample = values[table.edges[longest] : table.edges[longest + 1]]
    unusable = roles.why_unusable(sample)
    exclusion = roles.why_index(name, sample) if may_be_index and not unusable else None
    if exclusion := exclusion or (None if table.by else unusable):
        table.exclusions[name] = exclusion
    else:
        table.columns[name] = values


def _as_weights(column: Column) -> np.ndarray:
    weights = frames.as_numbers(column)
    if weights is None:
        raise ValueError("weights must be numbers")
    checks.as_weights(weights, weights.shape)
    return weights.astype(np.float64)
