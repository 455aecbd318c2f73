"""A whole file as typed columns."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from jaxcp.cli.reading.numbers import NumberReader
from jaxcp.cli.reading.options import ReadOptions
from jaxcp.cli.reading.sources import Block, read_blocks
from jaxcp.facade.frames import check_names


@contextlib.contextmanager
def naming_file(path: str) -> Iterator[None]:
    """Put the file's name in front of any complaint about it."""
    name = "standard input" if path == "-" else path
    try:
        yield
    except OSError as error:
        raise ValueError(f"{name}: {error.strerror or error}") from None
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def convert(
    blocks: Iterable[Block], names: list[str], options: ReadOptions, as_text: Iterable[str] = ()
) -> tuple[pl.DataFrame, np.ndarray]:
    """The named columns, as numbers where they hold numbers, and each row's line in the file."""
    reader, parts, lines = NumberReader(options), [], []
    for block in blocks:
        numbers = reader.convert(block, [name for name in names if name not in as_text])
        parts.append(pl.DataFrame([*numbers, *(block.cells.get_column(name) for name in as_text)]))
        lines.append(block.lines)
    return pl.concat(parts, how="vertical_relaxed"), np.concatenate(lines)


def open_table(path: str, options: ReadOptions) -> tuple[list[str], Iterator[Block]]:
    """The columns' names, among which must be those that the command expects, and all blocks."""
    blocks = read_blocks(path, options)
    first = next(blocks)
    check_names(options.expected_names, first.cells.columns)
    return first.cells.columns, itertools.chain([first], blocks)


def as_labels(column: pl.Series) -> pl.Series:
    """Names of geos, cells or batches: integers where all are, else text."""
    text = column.cast(pl.String).str.strip_chars().str.normalize("NFC")
    text = text.set(text == "", None)  # type: ignore[arg-type]
    whole = text.str.replace(r"^(-?\d+)[.,]0+$", "${1}").cast(pl.Int64, strict=False)
    return whole if whole.count() == text.count() and whole.n_unique() == text.n_unique() else text
