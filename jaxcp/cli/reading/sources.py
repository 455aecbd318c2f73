"""Open CSV, Parquet, Excel or standard input as a stream of blocks of rows."""

import codecs
import contextlib
import csv
import io
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import polars as pl
from tqdm import tqdm

from jaxcp.cli.reading import layout
from jaxcp.cli.reading.options import ReadOptions

EXACT_INTEGERS = 2**53  # float64 holds every whole number below this
_BLOCK_CHARACTERS = 2**25
_BLOCK_CELLS = 2**23
_ROW_OVERHEAD = 64  # in characters; a short row costs more than its text
_PARQUET_MAGIC = b"PAR1"
_EXCEL_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx and .xls
_PROGRESS_DELAY = 2  # seconds
_SUMMARY_ROW = re.compile(r'\s*"?(grand total|totals?|sum|mean|average)\s*:?"?\s*($|[,;|\t\x1f])', re.I)


class Block(NamedTuple):
    """Consecutive rows. Cells from text files are still text."""

    cells: pl.DataFrame
    lines: np.ndarray  # where each row stands in the file
    separator: str = ","


def read_blocks(path: str, options: ReadOptions) -> Iterator[Block]:
    """The rows of a file, or of standard input for `-`. The first bytes tell the format."""
    with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
        magic = file.peek(8)[:4]  # type: ignore[union-attr]
        if magic == _PARQUET_MAGIC:
            yield from _parquet_blocks(
                Path(path) if file.seekable() and path != "-" else io.BytesIO(file.read())
            )
        elif magic in _EXCEL_MAGICS:
            yield from _text_blocks(_sheet_lines(file, options.sheet), options, ",")
        else:
            size = Path(path).stat().st_size if path != "-" else None
            yield from _text_blocks(_lines(file, options.encoding, size), options, options.separator)


def _lines(file: BinaryIO, encoding: str, size: int | None) -> Iterator[str]:
    try:
        codecs.lookup(encoding)
    except LookupError:
        raise ValueError(f"--encoding must name a text encoding, such as cp1252; got {encoding!r}") from None
    with tqdm(
        total=size,
        desc="reading",
        unit="B",
        unit_scale=True,
        delay=_PROGRESS_DELAY,
        mininterval=1,
        leave=False,
    ) as bar:
        try:
            for line in io.TextIOWrapper(file, encoding=encoding):
                if "\0" in line:
                    raise UnicodeError
                bar.update(len(line))
                yield line
        except UnicodeError:
            raise ValueError(
                f"it is not {encoding.removesuffix('-sig')} text, Parquet or Excel. If it is text, give its "
                "encoding, such as --encoding cp1252 or --encoding utf-16"
            ) from None


def _text_blocks(lines: Iterator[str], options: ReadOptions, separator: str | None) -> Iterator[Block]:
    sample = list(itertools.islice(lines, layout.SAMPLE_LINES))
    found = layout.find_layout(sample, ReadOptions(**{**vars(options), "separator": separator}))
    rows = (
        row
        for row in layout.records(itertools.chain(sample, lines), found.separator)
        if row.line >= found.first_line
    )
    held: list[layout.Record] = []
    size = 0
    for row in rows:
        if size >= _BLOCK_CHARACTERS:
            yield _parse(held, found)
            held, size = [], 0
        held.append(row if row.width == len(found.names) else _fitted(row, found))
        size += len(row.text) + _ROW_OVERHEAD
    if _SUMMARY_ROW.match(held[-1].text) and not any(_SUMMARY_ROW.match(row.text) for row in held[:1]):
        raise ValueError(f"line {held[-1].line} looks like a summary of the rows above it; remove it")
    yield _parse(held, found)


def _fitted(row: layout.Record, found: layout.Layout) -> layout.Record:
    """The row without its trailing separators, if they are all that is wrong."""
    extra = row.width - len(found.names)
    if extra > 0 and not any(layout.fields_of(row, found.separator)[-extra:]):
        return row._replace(text=row.text.rsplit(found.separator, extra)[0])
    cause = (
        "the file may be cut short, or the line is a note"
        if extra < 0
        else "a value may hold an unquoted separator"
    )
    raise ValueError(
        f"line {row.line} has {row.width:,} values but the table has {len(found.names):,} columns; {cause}"
    )


def _parse(rows: Iterable[layout.Record], found: layout.Layout) -> Block:
    lines, texts, _ = zip(*rows)
    cells = pl.read_csv(
        "\n".join(texts).encode(), separator=found.separator, has_header=False, infer_schema=False
    )
    cells.columns = found.names
    return Block(cells, np.array(lines), found.separator)


def _parquet_blocks(source: Path | io.BytesIO) -> Iterator[Block]:
    try:
        table = pl.scan_parquet(source, glob=False)
        height, width = table.select(pl.len()).collect().item(), len(table.collect_schema())
        if not height:
            raise ValueError("it has no rows")
        step = max(1, _BLOCK_CELLS // width)
        for start in tqdm(
            range(0, height, step), desc="reading", unit="block", delay=_PROGRESS_DELAY, leave=False
        ):
            cells = table.slice(start, step).collect()
            yield Block(cells, np.arange(start, start + cells.height) + 1)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise ValueError(f"it is damaged or cut short as Parquet: {str(error).splitlines()[0]}") from None


def _sheet_lines(file: BinaryIO, sheet: str | None) -> Iterator[str]:
    """A sheet as CSV, so that titles, headers and numbers typed as text are handled in one place."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(file.read()))
        filled = [name for name in book.sheet_names if book.get_sheet_by_name(name).height]
        if sheet not in filled and (sheet is not None or len(filled) > 1):
            raise ValueError(
                f"choose a sheet with --sheet; those with data are {', '.join(map(repr, filled))}"
            )
        rows = book.get_sheet_by_name(sheet or filled[0]).to_python(skip_empty_area=False) if filled else []
    except CalamineError as error:
        raise ValueError(f"it is damaged, cut short or not an Excel workbook: {error}") from None
    text = io.StringIO(newline=None)
    whole = (
        [int(c) if isinstance(c, float) and c.is_integer() and abs(c) < EXACT_INTEGERS else c for c in row]
        for row in rows
    )
    csv.writer(text, lineterminator="\n").writerows(whole)
    text.seek(0)
    return text
