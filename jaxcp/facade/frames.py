"""Columns and times of NumPy, pandas and Polars objects, without importing the last two."""

import datetime
import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

_NUMBER = re.compile(r"(\d+)")


def columns_of(table: Any, name: str = "table") -> dict[Any, Any]:
    """A data frame, a dict of columns, a structured array or a 2-D array, as a dict of columns."""
    if isinstance(table, Mapping):
        return dict(table)
    if hasattr(table, "columns"):
        names = list(table.columns)
        if len(set(names)) < len(names):
            raise ValueError(
                f"{name} has more than one column named {next(n for n in names if names.count(n) > 1)!r}"
            )
        return {column: table[column] for column in names}
    if getattr(getattr(table, "dtype", None), "names", None):
        return {column: table[column] for column in table.dtype.names}
    array = np.asanyarray(table)
    if array.ndim != 2:
        raise ValueError(
            f"{name} must be a data frame, a dict of columns or a 2-D array; got shape {array.shape}"
        )
    return dict(enumerate(array.T))


def check_names(wanted: Iterable[Any], names: Iterable[Any]) -> None:
    """Refuse an unknown column, and list the real ones."""
    names = list(names)
    for name in wanted:
        if name not in names:
            spelled = {str(other).lower(): other for other in names}
            close = difflib.get_close_matches(str(name).lower(), spelled, 1)
            hint = f" (did you mean {spelled[close[0]]!r}?)" if close else ""
            raise ValueError(f"there is no column {name!r}{hint}; the columns are {listed(names, 60)}")


def listed(values: Sequence[Any], most: int = 5, *, quoted: bool = True) -> str:
    """The first few values, for a message."""
    shown = ", ".join(
        repr(value) if quoted and isinstance(value, str) else str(value) for value in values[:most]
    )
    return shown + (f" and {len(values) - most:,} more" if len(values) > most else "")


def as_list(column: Any) -> list[Any]:
    """A column's values as Python objects, with None for a missing one."""
    if isinstance(column, np.ndarray) and column.dtype.kind == "M":
        column = column.astype(
            "datetime64[D]" if (column.astype("datetime64[D]") == column).all() else "datetime64[us]"
        )
    values = (
        column.to_list()
        if hasattr(column, "to_list")
        else column.tolist()
        if hasattr(column, "tolist")
        else column
    )
    return [
        None if value is None or type(value).__name__ == "NAType" or value != value else value
        for value in values
    ]


def as_numbers(column: Any) -> np.ndarray | None:
    """A column as floats, with NaN for missing values; None if it holds text, dates or the like."""
    array = np.asanyarray(column)
    if array.dtype.kind == "O":
        values = as_list(array.ravel())
        if any(isinstance(value, str | bytes) for value in values):
            return None
        try:
            return np.array([np.nan if value is None else float(value) for value in values]).reshape(
                array.shape
            )
        except (TypeError, ValueError):
            return None
    if array.dtype.kind not in "biuf":
        return None
    return np.ma.filled(array if array.dtype == np.float32 else array.astype(np.float64), np.nan)


def time_key(value: Any) -> Any:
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
            parts = _NUMBER.split(value.strip())
            # With several numbers, only a leading year tells which matters most.
            if len(parts) == 3 or (len(parts) > 3 and len(parts[1]) == 4):
                return tuple(int(part) if index % 2 else part for index, part in enumerate(parts))
            raise ValueError(
                f"the time {value!r} has no plain order; use dates, numbers or ISO text such as 2024-01-31"
            ) from None
    value = value.to_timestamp() if hasattr(value, "to_timestamp") else value
    if isinstance(value, datetime.datetime):
        return value.astimezone(datetime.UTC).replace(tzinfo=None) if value.tzinfo else value
    return datetime.datetime.combine(value, datetime.time()) if isinstance(value, datetime.date) else value


def in_time_order(times: Iterable[Any]) -> list[Any]:
    """The distinct times, earliest first."""
    keys = {time: time_key(time) for time in dict.fromkeys(times)}
    kinds = {
        key[::2] if isinstance(key, tuple) else isinstance(key, datetime.datetime): time
        for time, key in keys.items()
    }
    if len(kinds) > 1:
        raise ValueError(
            f"times such as {listed(list(kinds.values()), 2)} have no plain order; use dates, numbers or ISO text"
        )
    return sorted(keys, key=keys.__getitem__)


def take_rows(table: Any, keep: np.ndarray) -> Any:
    """The rows of a table or column where `keep` holds, in a new object of the same type."""
    if isinstance(table, list | tuple):
        return type(table)(value for value, kept in zip(table, keep) if kept)
    if hasattr(table, "iloc"):
        return table.iloc[keep].copy()
    return table.filter(keep) if hasattr(table, "filter") else table[keep]
