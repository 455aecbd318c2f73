"""Split a series or table into its times, its usable columns and the rest."""

import datetime
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxcp.base.columns import is_counter, why_flat
from jaxcp.detection.change_test import FEWEST_POINTS
from jaxcp.facade import frames


class Table(NamedTuple):
    """Rows are in time order."""

    columns: dict[Any, np.ndarray]
    excluded: dict[Any, str]
    times: Any  # a column or index, or None

    def label(self, row: int) -> Any:
        """A row's date or index value."""
        if self.times is None:
            return row
        return frames.as_list(getattr(self.times, "iloc", self.times)[row : row + 1])[0]


def read(data: Any, time: Any, exclude: Iterable[Any] = (), *, name: str) -> Table:
    """Dates come from `time`, a pandas index, or the table's only column of dates."""
    is_table = (
        isinstance(data, Mapping) or hasattr(data, "columns") or np.ndim(data) != 1 or _is_structured(data)
    )
    columns = frames.columns_of(data, name) if is_table else {getattr(data, "name", None) or "value": data}
    exclude = [exclude] if isinstance(exclude, str) else list(exclude)
    frames.check_names(exclude, columns)
    if time is None:
        dated = [key for key, column in columns.items() if _holds_dates(column) and key not in exclude]
        time = dated[0] if len(dated) == 1 and is_table else None
    if time is None:
        times = data.index if hasattr(data, "iloc") else None
    elif np.ndim(time):
        times = time
    else:
        frames.check_names([time], columns)
        times = columns.pop(time)
    if len({len(column) for column in (*columns.values(), *([] if times is None else [times]))}) > 1:
        raise ValueError(f"{name} must have columns, and times, of one length")
    if times is not None and (time is not None or _holds_dates(times)):
        _check_order(times)

    table = Table({}, {}, times)
    for key, column in columns.items():
        values = None if key in exclude else frames.as_numbers(column)
        if values is not None and values.ndim != 1:
            raise ValueError(f"{name} must be one series or a table, but {key!r} has shape {values.shape}")
        if values is None:
            table.excluded[key] = (
                "excluded on request" if key in exclude else "dates" if _holds_dates(column) else "text"
            )
        elif reason := _why_unusable(values, drops_counters=len(columns) > 1):
            table.excluded[key] = reason
        else:
            table.columns[key] = values
    return table


def _is_structured(data: Any) -> bool:
    return bool(getattr(getattr(data, "dtype", None), "names", None))


def _holds_dates(column: Any) -> bool:
    first = frames.as_list(getattr(column, "iloc", column)[:1]) if hasattr(column, "__getitem__") else []
    return bool(first) and (isinstance(first[0], datetime.date) or hasattr(first[0], "to_timestamp"))


def _check_order(times: Any) -> None:
    values = np.asarray(times)
    if values.dtype.kind in "iufM" or _holds_dates(times):
        falls = np.flatnonzero(values[1:] < values[:-1])
        if len(falls):
            raise ValueError(
                f"rows must be in time order, but row {falls[0] + 1} is earlier than the one before; sort them"
            )


def _why_unusable(values: np.ndarray, *, drops_counters: bool) -> str | None:
    if np.isinf(values).any():
        return f"an infinity at row {np.isinf(values).argmax()}"
    if 0 < (count := np.count_nonzero(values == values)) < FEWEST_POINTS:
        return f"only {count} values, and at least {FEWEST_POINTS} are needed"
    return why_flat(values) or ("a counter" if drops_counters and is_counter(values) else None)
