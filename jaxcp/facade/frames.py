"""Columns and times of NumPy, pandas and Polars objects, without importing the last two."""

import datetime
import difflib
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxcp.base.tables import Cell

# The libraries are optional and share no base class, so these are told apart by their attributes.
Column = Any
"""A list, a NumPy array, a pandas or Polars Series, or a pandas index."""
TableLike = Any
"""A pandas or Polars data frame, a dict of columns, a structured array or a 2-D array."""

_NUMBER = re.compile(r"(\d+)")
_YEAR_DIGITS = 4
_MOST_NAMES_LISTED = 60


def is_structured(data: object) -> bool:
    """Whether `data` is a NumPy array with named fields."""
    dtype = getattr(data, "dtype", None)
    return bool(getattr(dtype, "names", None))


def is_date(value: object) -> bool:
    """Whether `value` is a date, a datetime or a pandas Period."""
    return isinstance(value, datetime.date) or hasattr(value, "to_timestamp")


def columns_of(table: TableLike, name: str = "table") -> dict[Hashable, Column]:
    """A data frame, a dict of columns, a structured array or a 2-D array, as a dict of columns."""
    if isinstance(table, Mapping):
        return dict(table)
    if hasattr(table, "columns"):
        names = list(table.columns)
        if len(set(names)) < len(names):
            repeated = next(column for column in names if names.count(column) > 1)
            raise ValueError(f"{name} has more than one column named {repeated!r}")
        return {column: table[column] for column in names}
    if is_structured(table):
        return {column: table[column] for column in table.dtype.names}
    array = np.asanyarray(table)
    if array.ndim != 2:
        raise ValueError(
            f"{name} must be a data frame, a dict of columns or a 2-D array; got shape {array.shape}"
        )
    return dict(enumerate(array.T))


def check_names(wanted: Iterable[Hashable], names: Iterable[Hashable]) -> None:
    """Refuse an unknown column, and list the real ones."""
    names = list(names)
    for name in wanted:
        if name not in names:
            spelled = {str(other).lower(): other for other in names}
            close = difflib.get_close_matches(str(name).lower(), spelled, 1)
            hint = f" (did you mean {spelled[close[0]]!r}?)" if close else ""
            known = listed(names, _MOST_NAMES_LISTED)
            raise ValueError(f"there is no column {name!r}{hint}; the columns are {known}")


def listed(values: Sequence[object], most: int = 5, *, quoted: bool = True) -> str:
    """The first few values, for a message."""
    shown = ", ".join(
        repr(value) if quoted and isinstance(value, str) else str(value) for value in values[:most]
    )
    return shown + (f" and {len(values) - most:,} more" if len(values) > most else "")


def as_list(column: Column) -> list[Cell]:
    """A column's values as Python objects, with None for a missing one."""
    if isinstance(column, np.ndarray) and column.dtype.kind == "M":
        days = column.astype("datetime64[D]")
        column = days if (days == column).all() else column.astype("datetime64[us]")
    if hasattr(column, "to_list"):
        values = column.to_list()
    elif hasattr(column, "tolist"):
        values = column.tolist()
    else:
        values = column
    return [None if _is_missing(value) else value for value in values]


def _is_missing(value: object) -> bool:
    is_pandas_na = type(value).__name__ == "NAType"  # which has no truth value, so it is tested before NaN
    return value is None or is_pandas_na or value != value


def as_numbers(column: Column) -> np.ndarray | None:
    """A column as floats, with NaN for missing values; None if it holds text, dates or the like."""
    array = np.asanyarray(column)
    if array.dtype.kind == "O":
        values = as_list(array.ravel())
        if any(isinstance(value, str | bytes) for value in values):
            return None
        try:
            numbers = [np.nan if value is None else float(value) for value in values]
        except (TypeError, ValueError):
            return None
        return np.array(numbers).reshape(array.shape)
    if array.dtype.kind not in "biuf":
        return None
    return np.ma.filled(array if array.dtype == np.float32 else array.astype(np.float64), np.nan)


def as_dates(column: Column) -> np.ndarray | None:
    """A column of dates as datetime64, in UTC if they have a zone; None for any other column."""
    values = np.asarray(column)
    if values.dtype.kind == "O" and len(values) and is_date(values[0]):
        return np.array(
            [time_key(value) if is_date(value) else None for value in as_list(values)], "datetime64[us]"
        )
    return values if values.dtype.kind == "M" else None


def time_key(value: Cell) -> Cell:
    """What puts a time in order: a number, a UTC datetime, or the parts of text such as "week 10"."""
    if isinstance(value, np.generic):
        value = as_list(np.array([value]))[0]
    if isinstance(value, str):
        try:
            return float(value)
        except ValueError:
            pass
        try:
            value = datetime.datetime.fromisoformat(value.strip())
        except ValueError:
            parts = _NUMBER.split(value.strip())  # text and numbers by turns
            numbers = parts[1::2]
            # With several numbers, only a leading year tells which matters most.
            if len(numbers) == 1 or (numbers and len(numbers[0]) == _YEAR_DIGITS):
                return tuple(int(part) if index % 2 else part for index, part in enumerate(parts))
            raise ValueError(
                f"the time {value!r} has no plain order; use dates, numbers or ISO text such as 2024-01-31"
            ) from None
    value = value.to_timestamp() if hasattr(value, "to_timestamp") else value
    if isinstance(value, datetime.datetime):
        return value.astimezone(datetime.UTC).replace(tzinfo=None) if value.tzinfo else value
    return datetime.datetime.combine(value, datetime.time()) if isinstance(value, datetime.date) else value


def in_time_order(times: Iterable[Hashable]) -> list[Cell]:
    """The distinct times, earliest first."""
    keys = {time: time_key(time) for time in dict.fromkeys(times)}
    kinds = {_kind_of_time(key): time for time, key in keys.items()}
    if len(kinds) > 1:
        raise ValueError(
            f"times such as {listed(list(kinds.values()), 2)} have no plain order; use dates, numbers or ISO text"
        )
    return sorted(keys, key=keys.__getitem__)


def _kind_of_time(key: object) -> Hashable:
    """Only keys of one kind can be compared: numbers, dates, or numbers set in the same text."""
    if isinstance(key, tuple):
        text_parts = key[::2]
        return text_parts
    return "date" if isinstance(key, datetime.datetime) else "number"


def take_rows(table: TableLike | Column, keep: np.ndarray) -> TableLike | Column:
    """The rows of a table or column where `keep` holds, in a new object of the same type."""
    if isinstance(table, list | tuple):
        return type(table)(value for value, kept in zip(table, keep) if kept)
    if hasattr(table, "iloc"):
        return table.iloc[keep].copy()
    return table.filter(keep) if hasattr(table, "filter") else table[keep]
