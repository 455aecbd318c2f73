"""Columns of NumPy, pandas and Polars objects, without importing the last two."""

import difflib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxcp.base.tables import Cell

# The libraries are optional and share no base class, so these are told apart by their attributes.
Column = Any
"""A list, a NumPy array, a pandas or Polars Series, or a pandas index."""
TableLike = Any
"""A pandas or Polars data frame, a dict of columns, a structured array or a 2-D array."""
Names = Hashable | Iterable[Hashable]
"""One column's name, or several."""

_MOST_NAMES_LISTED = 60


def is_structured(data: object) -> bool:
    """Whether `data` is a NumPy array with named fields."""
    dtype = getattr(data, "dtype", None)
    return bool(getattr(dtype, "names", None))


def columns_of(table: TableLike, name: str = "table") -> dict[Hashable, Column]:
    """A data frame, a dict of columns, a structured array or a 2-D array, as a dict of columns."""
    if isinstance(table, Mapping):
        return dict(table)
    if hasattr(type(table), "explain"):  # a lazy frame of Polars
        table = table.collect()
    if hasattr(type(table), "column_names"):  # Arrow
        return {column: np.asarray(table[column]) for column in table.column_names}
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


def as_names(names: Names) -> list[Hashable]:
    """One column's name or several, as a list."""
    if isinstance(names, Iterable) and not isinstance(names, str):
        return list(dict.fromkeys(names))
    return [] if names is None else [names]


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


def counted(count: int, noun: str, plural: str = "s") -> str:
    """Such as "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{plural * (count != 1)}"


def by_position(column: Column) -> Column:
    """What indexes a column by row number, whatever its pandas index."""
    return getattr(column, "iloc", column)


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
    if any(isinstance(value, str | bytes) for value in as_list(by_position(column)[:1])):
        return None  # without copying a long column of text
    array = np.asanyarray(column)
    if array.dtype.kind == "O":
        if any(isinstance(value, str | bytes) for value in array.flat):
            return None
        try:
            numbers = [np.nan if value is None else float(value) for value in as_list(array.ravel())]
        except (TypeError, ValueError):
            return None
        return np.array(numbers).reshape(array.shape)
    if array.dtype.kind not in "biuf":
        return None
    return np.ma.filled(array if array.dtype == np.float32 else array.astype(np.float64), np.nan)


def factorize(column: Column) -> tuple[np.ndarray, list[Cell]]:
    """Each row's place among the distinct values, and those in order of appearance. None is a missing one."""
    if not len(column):
        return np.zeros(0, int), []
    if hasattr(column, "factorize"):  # pandas
        codes, distinct = column.factorize(use_na_sentinel=False)
    elif hasattr(column, "replace_strict") and not column.dtype.is_object():  # Polars
        distinct = column.unique(maintain_order=True)
        codes = column.replace_strict(distinct, np.arange(len(distinct))).to_numpy()
    elif isinstance(column, np.ndarray) and column.dtype.kind != "O":
        _, first_rows, ranks = np.unique(column, return_index=True, return_inverse=True)
        codes, distinct = np.argsort(np.argsort(first_rows))[ranks], column[np.sort(first_rows)]
    else:
        places: dict[Cell, int] = {}
        codes = np.array([places.setdefault(value, len(places)) for value in as_list(column)], int)
        distinct = places
    return codes, as_list(distinct)


def combinations(columns: Sequence[Column]) -> tuple[np.ndarray, list[tuple[Cell, ...]]]:
    """`factorize` for several columns together."""
    codes, distinct = zip(*map(factorize, columns))
    sizes = [len(values) for values in distinct]
    joint_codes, joint = factorize(np.ravel_multi_index(codes, sizes))
    places = np.transpose(np.unravel_index(joint, sizes)).tolist()
    return joint_codes, [tuple(values[at] for values, at in zip(distinct, place)) for place in places]


def take_rows(table: TableLike | Column, keep: np.ndarray) -> TableLike | Column:
    """The rows of a table or column where `keep` holds, in a new object of the same type."""
    if isinstance(table, list | tuple):
        return type(table)(value for value, kept in zip(table, keep) if kept)
    if hasattr(table, "iloc"):
        return table.iloc[keep].copy()
    return table.filter(keep) if hasattr(table, "filter") else table[keep]
