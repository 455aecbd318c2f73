"""A whole file as typed columns."""

import contextlib
from collections.abc import Iterator

import polars as pl

from jaxcp.cli.reading.numbers import NumberReader
from jaxcp.cli.reading.options import ReadOptions
from jaxcp.cli.reading.sources import read_blocks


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


def read_table(path: str, options: ReadOptions) -> pl.DataFrame:
    """Every column, as numbers where it holds numbers."""
    reader = NumberReader(options)
    with naming_file(path):
        blocks = [
            pl.DataFrame(reader.convert(block, block.cells.columns)) for block in read_blocks(path, options)
        ]
    return pl.concat(blocks, how="vertical_relaxed")
