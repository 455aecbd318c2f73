"""A file as series in time order, for `detect` and `screen`."""

import itertools
import re
from typing import NamedTuple

import numpy as np
import polars as pl

from jaxcp.base.columns import is_counter
from jaxcp.cli.reading.batches import reduce_batches
from jaxcp.cli.reading.numbers import NumberReader
from jaxcp.cli.reading.options import ReadOptions
from jaxcp.cli.reading.sources import Block
from jaxcp.cli.reading.table import convert, naming_file, open_table
from jaxcp.cli.reading.times import as_times, looks_like_dates, time_order

_COLUMNS_SEARCHED_FOR_DATES = 20
_TIME_NAME = re.compile(r"(time(stamp)?|date(time)?|year|quarter|month|week|day|period|t)(\b|_)", re.I)


class Selection(NamedTuple):
    """Which columns to read, and how to reduce the rows."""

    columns: list[str]  # all, if empty
    exclude: list[str]
    time: str | None
    reduce: str | None
    batch: str | None


def read_series(path: str, options: ReadOptions, selection: Selection) -> tuple[pl.DataFrame, str | None]:
    """The chosen columns, earliest row first, and the name of the one that labels the rows."""
    columns, exclude, time, reduce, batch = selection
    if reduce and not (batch or time):
        raise ValueError("--reduce needs --batch NAME, or --time NAME to start a batch wherever time falls")
    with naming_file(path):
        names, blocks = open_table(path, options)
        used = list(dict.fromkeys(columns)) or [name for name in names if name not in exclude]
        if reduce or batch:
            table = reduce_batches(blocks, used, options, reduce or "last", batch, time)
            time, lines = table.columns[0], np.arange(table.height) + 1
        else:
            first = next(blocks)
            time = time or _guess_time(
                first, [name for name in names if name not in (*columns, *exclude)], options
            )
            table, lines = convert(
                itertools.chain([first], blocks), used, options, as_text=[time] if time else []
            )
            table = table.with_columns(as_times(table.get_column(time), lines, options)) if time else table
        for name in columns:
            if name != time and table.schema[name] == pl.String:
                raise ValueError(
                    f"column {name!r} must hold numbers, "
                    f"but it holds text such as {table.get_column(name).drop_nulls()[0]!r}"
                )
        return (table[time_order(table.get_column(time), lines)] if time else table), time


def _guess_time(block: Block, names: list[str], options: ReadOptions) -> str | None:
    """The first column of dates; else a first column that counts the rows, or one named for time that moves one way."""
    if block.cells.width == 1:
        return None
    for name in names[:_COLUMNS_SEARCHED_FOR_DATES]:
        if looks_like_dates(block.cells.get_column(name), options):
            return name
    for name in names:
        is_named, is_first = bool(_TIME_NAME.match(name)), name == block.cells.columns[0]
        if not (is_named or is_first):
            continue
        try:
            (column,) = NumberReader(options).convert(block, [name])
        except ValueError:
            continue  # it is reported if the column is used
        if column.dtype == pl.String:
            if is_named and is_first:
                return name
            continue
        values = column.cast(pl.Float64, strict=False).drop_nulls().to_numpy()
        steps = np.diff(values)
        if is_counter(np.sort(values) if is_named else values) or (
            is_named and ((steps > 0).all() or (steps < 0).all())
        ):
            return name
    return None
