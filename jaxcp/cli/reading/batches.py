"""Reduce a long file to one row a batch, a block at a time."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from jaxcp.cli.reading.numbers import NumberReader
from jaxcp.cli.reading.options import ReadOptions
from jaxcp.cli.reading.sources import Block
from jaxcp.facade.tables.times import File, Neighbours, read_times

_FEWEST_ROWS_A_BATCH = 2  # on average


def reduce_batches(
    blocks: Iterable[Block],
    names: list[str],
    options: ReadOptions,
    how: str,
    batch: str | None,
    time: str | None,
    by: list[str],
) -> tuple[pl.DataFrame, int]:
    """A row for each batch of each series, after the batches' own column; and the number of rows read.

    A batch is a value of the column `batch`, or else a stretch of rows over which `time` does not fall. It gets
    each numeric column's `last`, `mean` or `max` observed value.
    """
    reader, parts, counts = NumberReader(options), [], []
    keys = [batch or ("batch" if "batch" not in names else "batch number"), *by]
    names = [name for name in names if name not in (*keys, time)]
    num_rows, num_begun, last_time = 0, 0, np.inf
    for block in blocks:
        num_rows += len(block.lines)
        cells = pl.DataFrame(
            reader.convert(block, names) + block.cells.select(*by, *[batch] * bool(batch)).get_columns()
        )
        if time is not None and batch is None:
            times = _times(reader.convert(block, [time])[0], File(block.lines, options.date_format))
            labels = num_begun + np.cumsum(np.diff(times, prepend=last_time) < 0)
            cells, num_begun, last_time = (
                cells.with_columns(pl.Series(keys[0], labels)),
                labels[-1],
                times[-1],
            )
        cells = cells.with_columns((pl.selectors.float() - pl.selectors.by_name(keys)).fill_nan(None))
        parts.append(_reduced(cells, keys, "sum" if how == "mean" else how))
        if how == "mean":
            counts.append(cells.group_by(keys, maintain_order=True).agg(pl.all().count()))
    if _FEWEST_ROWS_A_BATCH * (num_begun - 1) > num_rows:
        raise ValueError(
            f"column {time!r} falls in most rows; to be reduced, a file must have its oldest row first"
        )
    table = _reduced(pl.concat(parts, how="vertical_relaxed"), keys, "sum" if how == "mean" else how)
    if how == "mean":
        sizes = _reduced(pl.concat(counts), keys, "sum")
        table = table.with_columns(
            table[name] / sizes[name] for name in names if table[name].dtype.is_numeric()
        )
    return table, num_rows


def _reduced(cells: pl.DataFrame, keys: list[str], how: str) -> pl.DataFrame:
    is_number = (pl.selectors.numeric() | pl.selectors.boolean()) - pl.selectors.by_name(keys)
    numbers = getattr(is_number.cast(pl.Float64).drop_nulls(), how)()
    others = (~is_number - pl.selectors.by_name(keys)).first()
    return cells.group_by(keys, maintain_order=True).agg(numbers, others)


def _times(column: pl.Series, file: File) -> np.ndarray:
    times = read_times(column, column.name, Neighbours(np.zeros(len(column))), file)
    if times is None:
        raise ValueError(f"column {column.name!r} must hold numbers or dates to show where batches begin")
    return times.keys if times.in_cycle is None else times.in_cycle
