"""Rows of dicts as text, strict JSON or a data frame."""

import abc
import contextlib
import dataclasses
import datetime
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas
    import polars

Cell = Any
"""A value in a report's row or a user's column: a number, text, a date, None, or a container of those."""

Row = dict[str, Cell]

_WHOLE_FROM, _WHOLE_BELOW = 1e4, 1e12  # numbers of this size read better in full than with an exponent


def plain(value: object) -> Cell:
    """`value` in the types of strict JSON. Non-finite numbers become None, and dates ISO text."""
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]").item()
    elif isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, datetime.datetime) and value.time() == datetime.time() and not value.tzinfo:
        return value.date().isoformat()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, Mapping):
        return {str(plain(name)): plain(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return [plain(entry) for entry in value]
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return [plain(entry) for entry in array] if array.ndim else plain(array[()])
    return getattr(value, "__name__", None) or str(value)


def format_cell(value: object) -> str:
    """One value for a reader. Control characters are spelled out, so that none can steer a terminal."""
    if isinstance(value, float | np.floating) and not math.isnan(value):
        is_shown_whole = _WHOLE_FROM <= abs(float(value)) < _WHOLE_BELOW
        return f"{value:,.0f}" if is_shown_whole else f"{value:.4g}"
    value = plain(value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    text = "-" if value is None else str(value)
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def format_table(rows: Sequence[Row], columns: Sequence[str] | None = None) -> str:
    """Aligned columns under their names: numbers to the right, text to the left."""
    if not rows:
        return "(no rows)"
    laid_out = []
    for name in columns or rows[0]:
        cells = [format_cell(name), *(format_cell(row.get(name)) for row in rows)]
        align = str.ljust if any(isinstance(row.get(name), str) for row in rows) else str.rjust
        width = max(map(len, cells))
        laid_out.append([align(cell, width) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*laid_out))


class Tabular(abc.ABC):
    """A dataclass that prints readably, and converts to JSON or a data frame."""

    @abc.abstractmethod
    def _table(self) -> tuple[list[Row], list[str] | None]:
        """The main rows, and their columns if there may be no rows."""

    def _summary(self) -> str:
        return format_table(*self._table())

    def __repr__(self) -> str:
        return self._summary()

    def to_dict(self) -> Row:
        """The fields as strict JSON: NaN becomes None, and dates ISO text."""
        names = [field.name for field in dataclasses.fields(self)]  # type: ignore[arg-type]
        return {name: plain(getattr(self, name)) for name in names if not name.startswith("_")}

    def to_frame(self) -> "pandas.DataFrame | polars.DataFrame":
        """The main table as a pandas DataFrame, or a Polars one where only Polars is installed."""
        rows, columns = self._table()
        with contextlib.suppress(ImportError):
            import pandas

            return pandas.DataFrame(rows, columns=columns)
        try:
            import polars
        except ImportError:
            raise ImportError("to_frame() needs pandas or Polars: pip install pandas") from None
        return polars.DataFrame(rows, schema=columns, infer_schema_length=None)
