"""Reduce a long file to one row a batch, a block at a time."""

from collections.abc import Hashable, Iterable

import numpy as np
import polars as pl

from jaxcp.cli.reading.numbers import NumberReader
from jaxcp.cli.reading.options import ReadOptions
from jaxcp.cli.reading.sources import Block
from jaxcp.cli.reading.times import as_times


class _Clock:
    """Follows the time column from block to block."""

    def __init__(self) -> None:
        self.last: np.ndarray | None = None
        self.falls = self.rows = 0

    def restarts(self, times: pl.Series) -> np.ndarray:
        if times.dtype == pl.String:
            raise ValueError(f"column {times.name!r} must hold numbers or dates to show where batches begin")
        values = times.to_numpy()
        falls = values < np.concatenate([values[:1] if self.last is None else self.last, values[:-1]])
        self.last, self.falls, self.rows = values[-1:], self.falls + int(falls.sum()), self.rows + len(values)
        return falls


def reduce_batches(
    blocks: Iterable[Block],
    names: list[str],
    options: ReadOptions,
    how: str,
    batch: str | None,
    time: str | None,
) -> pl.DataFrame:
    """Each numeric column's `last`, `mean` or `max` observed value in each batch, after the batches' own column.

    A batch is a value of the column `batch`, or else a stretch of rows over which `time` does not fall.
    """
    reader, clock = NumberReader(options), _Clock()
    names = [name for name in names if name not in (batch, time)]
    totals: dict[Hashable, np.ndarray] = {}  # a batch -> its values so far, and their counts
    first_lines: dict[Hashable, int] = {}
    is_text = np.zeros(len(names), bool)
    for block in blocks:
        columns = reader.convert(block, names)
        numeric = np.array(
            [column.dtype.is_numeric() or column.dtype == pl.Boolean for column in columns], bool
        )
        is_text |= ~numeric
        values = np.full((len(block.lines), len(names)), np.nan)
        if numeric.any():
            values[:, numeric] = (
                pl.DataFrame([c for c, kept in zip(columns, numeric) if kept]).cast(pl.Float64).to_numpy()
            )
        begun = clock.falls
        falls = (
            None
            if time is None
            else clock.restarts(as_times(block.cells.get_column(time), block.lines, options))
        )
        if batch is None and falls is not None:
            labels = 1 + begun + np.cumsum(falls)
        else:
            labels = (
                block.cells.get_column(batch or "").cast(pl.String).str.strip_chars().fill_null("").to_numpy()
            )
        order = np.argsort(labels, kind="stable")
        for rows in sorted(
            np.split(order, np.flatnonzero(labels[order][1:] != labels[order][:-1]) + 1), key=min
        ):
            first_lines.setdefault(labels[rows[0]], block.lines[rows[0]])
            _absorb(totals.setdefault(labels[rows[0]], np.zeros((2, len(names)))), values[rows], how)
    if 2 * clock.falls > clock.rows:
        raise ValueError(
            f"column {time!r} falls in most rows; to be reduced, a file must have its oldest row first"
        )

    reduced, counts = np.stack(list(totals.values()), 1)
    reduced = np.where(counts > 0, reduced / (np.maximum(counts, 1) if how == "mean" else 1), np.nan)
    label_name = batch or ("batch" if "batch" not in names else "batch number")
    label_column = as_times(
        pl.Series(label_name, [str(label) for label in totals]), np.array(list(first_lines.values())), options
    )
    kept = (
        pl.Series(name, [""] * len(totals) if text else column)
        for name, column, text in zip(names, reduced.T, is_text)
    )
    return pl.DataFrame([label_column, *kept])


def _absorb(total: np.ndarray, values: np.ndarray, how: str) -> None:
    reduced, counts = total  # views, which are updated in place
    seen = values == values
    if how == "mean":
        reduced += np.where(seen, values, 0).sum(0)
    elif how == "max":
        reduced[:] = np.fmax(np.where(counts > 0, reduced, np.nan), np.fmax.reduce(values, 0))
    else:
        last = values[len(values) - 1 - seen[::-1].argmax(0), np.arange(values.shape[1])]
        reduced[:] = np.where(seen.any(0), last, reduced)
    counts += seen.sum(0)
