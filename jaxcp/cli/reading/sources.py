"""Open CSV, Parquet, Excel or standard input as a stream of blocks of rows."""

import contextlib
import csv
import io
import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, TextIO, TypeVar

import numpy as np
import polars as pl
from tqdm import tqdm

from jaxcp.cli.reading import layout
from jaxcp.cli.reading.options import ReadOptions

Item = TypeVar("Item")

_EXACT_INTEGERS = 2**53  # float64 holds every whole number below this
_BLOCK_CHARACTERS = 2**24
_BLOCK_CELLS = 2**23
_PARQUET_MAGIC = b"PAR1"
_EXCEL_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx and .xls
_PROGRESS_DELAY = 2  # seconds
_SUMMARY = re.compile(r"(grand total|totals?|sum|mean|average)\s*:?", re.I)
# pandas numbers its periods from these times, in these steps
_PERIOD_UNITS = {
    "Y": ("1970", 1),
    "Q": ("1970-01", 3),
    "M": ("1970-01", 1),
    "W": ("1969-12-22", 7),
    "D": ("1970-01-01", 1),
    "h": ("1970-01-01T00", 1),
}


class Block(NamedTuple):
    """Consecutive rows. Cells from text files are still text."""

    cells: pl.DataFrame
    lines: np.ndarray  # where each row stands in the file
    separator: str = ","


class _Rows(NamedTuple):
    """Rows of text, laid end to end."""

    cells: pl.Series
    widths: np.ndarray


def read_blocks(path: str, options: ReadOptions) -> Iterator[Block]:
    """The rows of a file, or of standard input for `-`. The first bytes tell the format."""
    with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
        magic = file.peek(8)[:4]  # type: ignore[union-attr]
        if magic == _PARQUET_MAGIC:
            yield from _parquet_blocks(
                Path(path) if file.seekable() and path != "-" else io.BytesIO(file.read())
            )
        elif magic in _EXCEL_MAGICS:
            rows = _sheet_rows(file, options)
            found = layout.find_layout(rows[: layout.SAMPLE_LINES], ",", options)
            yield from _blocks([_flattened(rows)], found, ",")
        else:
            yield from _text_blocks(file, options)


def _text_blocks(file: BinaryIO, options: ReadOptions) -> Iterator[Block]:
    try:
        text = io.TextIOWrapper(file, encoding=options.encoding)
        lines = list(itertools.islice(text, layout.SAMPLE_LINES))
        if any("\0" in line for line in lines):
            raise UnicodeError
        separator = options.separator or layout.find_separator(lines)
        sample = list(
            itertools.islice(layout.split_rows(itertools.chain(lines, text), separator), len(lines))
        )
        found = layout.find_layout(sample, separator, options)
        chunks = _with_progress(_chunks(text, separator))
        yield from _blocks(
            itertools.chain([_joined(_flattened(sample), next(chunks, None))], chunks), found, separator
        )
    except LookupError:
        raise ValueError(
            f"--encoding must name a text encoding, such as cp1252; got {options.encoding!r}"
        ) from None
    except UnicodeError:
        raise ValueError(
            f"it is not {options.encoding.removesuffix('-sig')} text, Parquet or Excel. If it is text, give its "
            "encoding, such as --encoding cp1252 or --encoding utf-16"
        ) from None
    except csv.Error as error:
        raise ValueError(f"it has a quote that is not closed properly ({error}); is it cut short?") from None


def _with_progress(blocks: Iterable[Item]) -> Iterator[Item]:
    return iter(tqdm(blocks, desc="reading", unit="block", delay=_PROGRESS_DELAY, leave=False, disable=None))


def _chunks(text: TextIO, separator: str) -> Iterator[_Rows]:
    while lines := text.readlines(_BLOCK_CHARACTERS):
        whole = pl.Series(lines)
        if whole.str.contains('"', literal=True).any():
            rows = layout.split_rows(itertools.chain(lines, text), separator)
            yield _flattened(list(itertools.islice(rows, len(lines))))
        else:
            cells = whole.str.split(separator)
            yield _Rows(cells.explode(), cells.list.len().to_numpy().astype(int))


def _flattened(rows: list[list[str]]) -> _Rows:
    cells = pl.Series(list(itertools.chain.from_iterable(rows)), dtype=pl.String)
    return _Rows(cells, np.fromiter(map(len, rows), int))


def _joined(first: _Rows, second: _Rows | None) -> _Rows:
    return (
        _Rows(pl.concat([first.cells, second.cells]), np.r_[first.widths, second.widths]) if second else first
    )


def _blocks(chunks: Iterable[_Rows], found: layout.Layout, separator: str) -> Iterator[Block]:
    """Without the rows that are empty, remarks, or above the data."""
    width, num_read, labels = len(found.names), 0, []
    for cells, widths in chunks:
        cells, ends = cells.str.strip_chars().rechunk(), np.cumsum(widths)
        starts, lines = ends - widths, num_read + 1 + np.arange(len(widths))
        num_read += len(widths)
        filled = np.r_[0, np.cumsum((cells != "").to_numpy())]  # the number before each cell
        is_kept = (filled[ends] > filled[starts]) & (lines >= found.first_line)
        is_lone = is_kept & (widths == 1)
        is_kept[is_lone] = ~cells.gather(starts[is_lone]).str.contains(f"^{layout.COMMENT}").to_numpy()
        is_wrong = is_kept & ((widths < width) | (filled[ends] > filled[np.minimum(starts + width, ends)]))
        if is_wrong.any():
            _refuse_row(lines[is_wrong][0], widths[is_wrong][0], width)
        if is_kept.any():
            columns = {name: cells.gather(starts[is_kept] + at) for at, name in enumerate(found.names)}
            block = Block(pl.DataFrame(columns), lines[is_kept], separator)
            labels += [block.cells.row(0)[0], block.cells.row(-1)[0]]
            yield block
    if _SUMMARY.fullmatch(labels[-1]) and not _SUMMARY.fullmatch(labels[0]):
        raise ValueError(f"line {block.lines[-1]} looks like a summary of the rows above it; remove it")


def _refuse_row(line: int, count: int, width: int) -> None:
    cause = (
        "the file may be cut short, or the line is a note"
        if count < width
        else "a value may hold an unquoted separator"
    )
    raise ValueError(f"line {line} has {count:,} values but the table has {width:,} columns; {cause}")


def _parquet_blocks(source: Path | io.BytesIO) -> Iterator[Block]:
    try:
        table = pl.scan_parquet(source, glob=False)
        height, width = table.select(pl.len()).collect().item(), len(table.collect_schema())
        if not height:
            raise ValueError("it has no rows")
        step = max(1, _BLOCK_CELLS // width)
        for start in _with_progress(range(0, height, step)):
            cells = pl.DataFrame([_plain(column) for column in table.slice(start, step).collect()])
            yield Block(cells, np.arange(start, start + cells.height) + 1)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise ValueError(f"it is damaged or cut short as Parquet: {str(error).splitlines()[0]}") from None


def _plain(column: pl.Series) -> pl.Series:
    """A Parquet column as numbers, dates or text. Any other kind is named in its cells, and so set aside."""
    kind = column.dtype
    if isinstance(kind, pl.Extension) and kind.ext_name() == "pandas.period":
        unit = _PERIOD_UNITS.get(json.loads(kind.ext_metadata() or "{}")["freq"].split("-")[0])
        if unit is not None:
            origin, ordinals = np.datetime64(unit[0]), column.ext.storage().to_numpy()
            return pl.Series(column.name, (origin + ordinals * unit[1]).astype("datetime64[us]"))
    if kind in (pl.Categorical, pl.Enum, pl.Time):
        return column.cast(pl.String)
    if kind in (pl.Decimal, pl.Duration):
        return column.dt.total_microseconds() / 1e6 if kind == pl.Duration else column.cast(pl.Float64)
    if kind.is_numeric() or kind in (pl.String, pl.Boolean, pl.Date, pl.Datetime, pl.Null):
        return column
    return pl.repeat(str(kind.base_type()), len(column), eager=True).alias(column.name)


def _sheet_rows(file: BinaryIO, options: ReadOptions) -> list[list[str]]:
    """A sheet as text, so that titles, headers, errors and numbers typed as text are handled as in CSV."""
    from python_calamine import CalamineError, CalamineWorkbook

    def rows_of(name: str, count: int | None = None) -> list[list[str]]:
        rows = sheets[name].to_python(False, count, preserve_errors=True)
        return [[_as_text(cell, options.decimal or ".") for cell in row] for row in rows]

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(file.read()))
        sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names}
    except CalamineError as error:
        raise ValueError(f"it is damaged, cut short or not an Excel workbook: {error}") from None
    filled = [name for name in sheets if sheets[name].height]
    if options.sheet in filled:
        return rows_of(options.sheet)
    tables = [name for name in filled if layout.holds_values(rows_of(name, layout.SAMPLE_LINES))] or filled
    if options.sheet is not None or len(tables) > 1:
        raise ValueError(f"choose a sheet with --sheet; those with data are {', '.join(map(repr, filled))}")
    return rows_of(tables[0]) if tables else []


def _as_text(cell: object, decimal: str) -> str:
    if not isinstance(cell, float):
        return str(getattr(cell, "value", cell))  # an error's value is its text
    if cell.is_integer() and abs(cell) < _EXACT_INTEGERS:
        return str(int(cell))
    return re.sub(r"(\.\d{3})$", r"\g<1>0", repr(cell)).replace(".", decimal)  # 1.125 could be thousands
