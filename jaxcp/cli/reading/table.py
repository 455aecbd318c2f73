"""Whole files as typed columns."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from jaxcp.cli.reading.batches import reduce_batches
from jaxcp.cli.reading.numbers import NumberReader
from jaxcp.cli.reading.options import ReadOptions
from jaxcp.cli.reading.sources import Block, read_blocks
from jaxcp.facade.tables.frames import check_names, counted, listed
from jaxcp.facade.tables.roles import TIME_NAME
from jaxcp.facade.tables.table import Table, read_table
from jaxcp.facade.tables.times import File

FILE_COLUMN = "file"
_COLUMNS_SEARCHED_FOR_TIME = 20  # of those that are not asked for
_ROUNDING_OF_A_TOTAL = 1e-3
_FEWEST_TERMS = 8  # a sum of a few rare counts could equal the last one by chance


class Selection(NamedTuple):
    """Each field is the command-line option of that name."""

    column: Sequence[str] = ()
    exclude: Sequence[str] = ()
    by: Sequence[str] = ()
    time: str | None = None
    weights: str | None = None
    reduce: str | None = None
    batch: str | None = None


@contextlib.contextmanager
def naming(paths: Sequence[str]) -> Iterator[None]:
    """Put the files' names in front of any complaint about them, unless it names one."""
    names = ["standard input" if path == "-" else path for path in paths]
    try:
        yield
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        is_named = cause.startswith(tuple(f"{name}: " for name in names))
        raise ValueError(cause if is_named else f"{listed(names, 3, quoted=False)}: {cause}") from None


def open_files(
    paths: Sequence[str], options: ReadOptions, wanted: Iterable[str | None] = ()
) -> tuple[list[str], Iterator[Block]]:
    """The columns' names, among which must be those `wanted`, and the blocks of one file after another."""
    expected = tuple(name for name in wanted if name is not None)
    blocks = _blocks_of(paths, options.expecting(expected))
    first = next(blocks)
    check_names(expected, first.cells.columns)
    return first.cells.columns, itertools.chain([first], blocks)


def _blocks_of(paths: Sequence[str], options: ReadOptions) -> Iterator[Block]:
    names: list[str] = []
    for path in paths:
        with naming([path]):
            for block in read_blocks(path, options):
                cells = block.cells.rename(_as_no_pattern)
                if FILE_COLUMN in options.expected_names and FILE_COLUMN not in cells.columns:
                    cells = cells.with_columns(pl.lit(path).alias(FILE_COLUMN))
                names = names or cells.columns
                if differing := sorted(set(names) ^ set(cells.columns)):
                    raise ValueError(f"its columns differ from those of {paths[0]}, in {listed(differing)}")
                yield block._replace(cells=cells.select(pl.selectors.by_name(names)))


def _as_no_pattern(name: str) -> str:
    """Polars would take such a name for a pattern of names."""
    return f"{name} " if name == "*" or (name.startswith("^") and name.endswith("$")) else name


def convert(
    blocks: Iterable[Block], names: Sequence[str], options: ReadOptions, as_text: Sequence[str] = ()
) -> tuple[pl.DataFrame, File]:
    """The named columns, as numbers where they hold numbers unless they are wanted `as_text`."""
    reader, parts, lines = NumberReader(options), [], []
    for block in blocks:
        columns = reader.convert(block, [name for name in names if name not in as_text])
        columns += [block.cells.get_column(name) for name in dict.fromkeys(as_text)]
        parts.append(pl.DataFrame(columns))
        lines.append(block.lines)
    table = pl.concat(parts, how="vertical_relaxed").select(pl.selectors.by_name(names))
    return table, File(np.concatenate(lines), options.date_format)


def as_labels(column: pl.Series) -> pl.Series:
    """Names of geos, cells, series or batches: integers where all are, else text."""
    distinct = column.unique()
    text = distinct.cast(pl.String).str.strip_chars().str.normalize("NFC").replace("", None)
    whole = text.str.replace(r"^(-?\d+)[.,]0+$", "${1}").cast(pl.Int64, strict=False)
    are_whole = whole.count() == text.count() and whole.n_unique() == text.n_unique()
    return column.replace_strict(distinct, whole if are_whole else text)


def read_series(paths: Sequence[str], options: ReadOptions, chosen: Selection) -> Table:
    """The rows of all the files as one table, for `detect`, `screen` and `monitor`."""
    if chosen.reduce and not (chosen.batch or chosen.time):
        raise ValueError("--reduce needs --batch NAME, or --time NAME to start a batch wherever time falls")
    time, by, notes = chosen.time, list(chosen.by), []
    with naming(paths):
        roles = [*chosen.column, *by, time, chosen.weights, chosen.batch]
        names, blocks = open_files(paths, options, [*roles, *chosen.exclude])
        used = [name for name in names if name in roles or not (chosen.column or name in chosen.exclude)]
        if chosen.reduce or chosen.batch:
            how = chosen.reduce or "last"
            table, num_rows = reduce_batches(blocks, used, options, how, chosen.batch, time, by)
            time, file = table.columns[0], File(np.arange(table.height) + 1, options.date_format)
            table = table.with_columns(as_labels(table[time]))
            batches = counted(table.height, "batch", "es")
            notes = [f"{num_rows:,} rows formed {batches}, and each gave its {how} value."]
            names = [name for name in names if name != chosen.time or name in table.columns]
        else:
            may_be_time = [
                name
                for position, name in enumerate(names)
                if name not in (*used, *chosen.exclude)
                and (position < _COLUMNS_SEARCHED_FOR_TIME or TIME_NAME.search(name))
            ]
            as_text = [*by, *may_be_time, *([time] if time and options.date_format else [])]
            table, file = convert(
                blocks, [name for name in names if name in (*used, *as_text)], options, as_text
            )
        for name in chosen.column:
            if name != time and table.schema[name] == pl.String:
                raise ValueError(
                    f"column {name!r} must hold numbers, but it holds text such as {table[name].drop_nulls()[0]!r}"
                )
        # Blanks stand in for the columns that were never parsed, so that the report lists them.
        blank = np.broadcast_to(np.nan, table.height)
        columns = (
            dict.fromkeys(names, blank) | table.to_dict() | {name: as_labels(table[name]) for name in by}
        )
        unread = [name for name in names if name not in table.columns]
        read = read_table(
            columns, time=time, by=by, exclude=unread, weights=chosen.weights, only=chosen.column, file=file
        )
        if read.labels is None and any(map(_ends_in_its_total, read.columns.values())):
            raise ValueError(f"line {file.lines[-1]} holds the total of the rows above it; remove it")
        read.notes[:0] = notes
        return read


def _ends_in_its_total(values: np.ndarray) -> bool:
    """Without times, nothing else marks such a row."""
    terms = np.nan_to_num(values[:-1])
    is_total = np.isclose(values[-1], terms.sum(), rtol=_ROUNDING_OF_A_TOTAL, atol=0)
    return bool(is_total and abs(values[-1]) >= _FEWEST_TERMS * abs(terms).max())
