"""Split a series or table into its times, its usable columns and the rest."""

import enum
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple, cast

import numpy as np

from jaxcp.base import checks
from jaxcp.base.columns import is_counter, why_flat
from jaxcp.base.tables import Cell
from jaxcp.detection.columns import Noise, Period, Question
from jaxcp.detection.preparing import FEWEST_POINTS
from jaxcp.facade import frames
from jaxcp.facade.detection.clock import Clock, clock_of
from jaxcp.facade.frames import Column, TableLike


class ExclusionKind(enum.Enum):
    """Why a column is left out."""

    REQUESTED = enum.auto()
    NOT_NUMBERS = enum.auto()
    INFINITE = enum.auto()
    TOO_FEW_VALUES = enum.auto()
    CONSTANT = enum.auto()
    COUNTER = enum.auto()


class Exclusion(NamedTuple):
    """Code decides by the kind. The text is only for the reader."""

    kind: ExclusionKind
    text: str


TOO_FEW_READINGS = Exclusion(ExclusionKind.TOO_FEW_VALUES, f"under {FEWEST_POINTS} separate readings")


class Table(NamedTuple):
    """Rows are in time order."""

    columns: dict[Hashable, np.ndarray]
    exclusions: dict[Hashable, Exclusion]
    times: Column | None
    weights: np.ndarray | None

    @property
    def values(self) -> np.ndarray:
        """`[columns, rows]`."""
        return self.values_between(0, self.num_rows)

    def values_between(self, start: int, stop: int) -> np.ndarray:
        """The same for some rows."""
        return np.array([column[start:stop] for column in self.columns.values()], np.float64)

    @property
    def clock(self) -> Clock:
        """The times as numbers."""
        return clock_of(self.times, self.num_rows)

    def question(self, period: Period, noise: Noise, alpha: float) -> Question:
        """What to ask `find_changes` of these rows."""
        time, likely_periods = self.clock
        weights = np.ones_like(time) if self.weights is None else self.weights
        return Question(time, weights, period, likely_periods, noise, alpha)

    @property
    def excluded(self) -> dict[Hashable, str]:
        """The reason for each column that is left out, as reports give it."""
        return {name: exclusion.text for name, exclusion in self.exclusions.items()}

    @property
    def num_rows(self) -> int:
        """0 if no column is usable."""
        return max(map(len, self.columns.values()), default=0)

    def label(self, row: int) -> Cell:
        """A row's date or index value."""
        if self.times is None:
            return row
        (label,) = _values_between(self.times, row, row + 1)
        return label


def read(
    data: TableLike | Column,
    time: Hashable | Column,
    exclude: Iterable[Hashable],
    weights: Hashable | Column,
    *,
    name: str,
) -> Table:
    """Dates come from `time`, a pandas index, or the table's only column of dates."""
    is_table = (
        isinstance(data, Mapping)
        or hasattr(data, "columns")
        or np.ndim(data) != 1
        or frames.is_structured(data)
    )
    columns = frames.columns_of(data, name) if is_table else {getattr(data, "name", None) or "value": data}
    exclude = [exclude] if isinstance(exclude, str) else list(exclude)
    frames.check_names(exclude, columns)
    if time is None:
        dated = [key for key, column in columns.items() if _holds_dates(column) and key not in exclude]
        time = dated[0] if len(dated) == 1 and is_table else None
    if time is None:
        times = data.index if hasattr(data, "iloc") else None
    elif _is_column(time):
        times = time
    else:
        frames.check_names([time], columns)
        times = columns.pop(time)
    if weights is not None and not _is_column(weights):
        frames.check_names([weights], columns)
        weights = columns.pop(weights)
    lengths = {len(column) for column in columns.values()}
    lengths |= {len(cast(Column, column)) for column in (times, weights) if column is not None}
    if len(lengths) > 1:
        raise ValueError(f"{name} must have columns, times and weights of one length")
    if times is not None and (time is not None or _holds_dates(times)):
        _check_order(times)

    table = Table({}, {}, times, None if weights is None else _as_weights(weights))
    for key, column in columns.items():
        values = None if key in exclude else frames.as_numbers(column)
        if values is not None and values.ndim != 1:
            raise ValueError(f"{name} must be one series or a table, but {key!r} has shape {values.shape}")
        if key in exclude:
            table.exclusions[key] = Exclusion(ExclusionKind.REQUESTED, "excluded on request")
        elif values is None:
            content = "dates" if _holds_dates(column) else "text"
            table.exclusions[key] = Exclusion(ExclusionKind.NOT_NUMBERS, content)
        elif exclusion := _why_unusable(values, drops_counters=len(columns) > 1):
            table.exclusions[key] = exclusion
        else:
            table.columns[key] = values
    return table


def relative(size: np.ndarray, level: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """A size as a share of a level; NaN where the level is not clearly above zero."""
    return size / np.where(level > sd, level, np.nan)


def _as_weights(column: Column) -> np.ndarray:
    weights = frames.as_numbers(column)
    if weights is None:
        raise ValueError("weights must be numbers")
    checks.as_weights(weights, weights.shape)
    return weights.astype(np.float64)


def _is_column(time: Column) -> bool:
    """Whether `time` holds the labels themselves, and is not the name of their column."""
    return np.ndim(time) > 0


def _values_between(column: Column, start: int, stop: int) -> list[Cell]:
    by_position = column.iloc if hasattr(column, "iloc") else column
    return frames.as_list(by_position[start:stop])


def _holds_dates(column: Column) -> bool:
    first = _values_between(column, 0, 1) if hasattr(column, "__getitem__") else []
    return bool(first) and frames.is_date(first[0])


def _check_order(times: Column) -> None:
    values = np.asarray(times)
    if values.dtype.kind in "iufM" or _holds_dates(times):
        falls = np.flatnonzero(values[1:] < values[:-1])
        if len(falls):
            raise ValueError(
                f"rows must be in time order, but row {falls[0] + 1} is earlier than the one before; sort them"
            )


def _why_unusable(values: np.ndarray, *, drops_counters: bool) -> Exclusion | None:
    if np.isinf(values).any():
        return Exclusion(ExclusionKind.INFINITE, f"an infinity at row {np.isinf(values).argmax()}")
    count = np.count_nonzero(values == values)
    if 0 < count < FEWEST_POINTS:
        text = f"only {count} values, and at least {FEWEST_POINTS} are needed"
        return Exclusion(ExclusionKind.TOO_FEW_VALUES, text)
    if flatness := why_flat(values):
        return Exclusion(ExclusionKind.CONSTANT if count else ExclusionKind.TOO_FEW_VALUES, flatness)
    if drops_counters and is_counter(values):
        return Exclusion(ExclusionKind.COUNTER, "a counter")
    return None
