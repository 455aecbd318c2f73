"""Find the separator and the header of delimited text."""

import collections
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxcp.cli.reading.options import ReadOptions
from jaxcp.facade.tables.dates import MONTH_NAME

SAMPLE_LINES = 200
_SEPARATORS = "\t;|,"  # the comma last, since it may be a decimal mark
_NO_SEPARATOR = "\x1f"  # for a single column: a control character that text does not hold
_FEWEST_ROWS = 3
_ROWS_SHOWING_KINDS = 20  # the sample's last rows tell which columns hold values
# Loose on purpose: it only has to tell a number or a date from a name.
_VALUE = re.compile(rf"(?=.*\d)([\d\s.,:/+\-−'’()%$€£¥]|(?<=\d)[etzqw]|[ap]m\b|{MONTH_NAME})+|[+-]?inf", re.I)
COMMENT = r"#(?:$|[^A-Z]|[A-Z][^A-Z/])"
_ONE_DECIMAL_COMMA = re.compile(r"\s*[+-]?[\d.]+(,\d+(e[+-]?\d+)?)?\s*", re.I)


class Layout(NamedTuple):
    """Where the table is."""

    names: list[str]
    first_line: int  # of the data


def split_rows(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    """Each row's cells. A quoted cell may span lines."""
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def is_comment(cells: list[str]) -> bool:
    """Whether a row is a remark. In one column, a spreadsheet's error starts with the same sign."""
    return len(cells) == 1 and bool(re.match(COMMENT, cells[0]))


def holds_values(rows: list[list[str]]) -> bool:
    """Whether enough rows have a number or a date for these to be a table, and not notes."""
    return sum(any(map(_VALUE.fullmatch, cells)) for cells in rows[:SAMPLE_LINES]) >= _FEWEST_ROWS


def find_layout(sample: list[list[str]], separator: str, options: ReadOptions) -> Layout:
    """Read the layout off a file's first rows."""
    stripped = enumerate(([cell.strip() for cell in cells] for cells in sample), 1)
    rows = {line: cells for line, cells in stripped if any(cells) and not is_comment(cells)}
    if not rows:
        raise ValueError("it is empty")
    header = _find_header(rows, options) if options.header_row is None else options.header_row
    if header and header not in rows:
        raise ValueError(
            f"--header-row must be a line with names among the first {SAMPLE_LINES}, got {header}"
        )
    below = [line for line in rows if line > header]
    has_values = [any(map(_VALUE.fullmatch, rows[line])) for line in below[:2]]
    has_units = has_values == [False, True] and len(rows[below[0]]) > 1
    first_line = below[1] if has_units else header + 1
    body = [rows[line] for line in below if line >= first_line]
    if not body:
        raise ValueError("it has a header but no rows")
    width = _most_common(map(len, body))
    names = _joined(rows[header], options.join_names, separator) if header else [""] * width
    while len(names) > width and not names[-1]:
        names.pop()
    if len(names) > width:
        raise ValueError(
            f"the header on line {header} has {len(names):,} names but the rows have {width:,} values. If a name "
            f"contains {separator!r}, quote it or give its pieces' positions with --join-names FIRST:LAST"
        )
    if any(any(cells[len(names) :]) for cells in body if len(cells) == width):
        raise ValueError(
            f"the header on line {header} has {len(names):,} names but the rows have {width:,} values; "
            "check --separator, or give the header's line with --header-row (0 for none)"
        )
    names += [""] * (width - len(names))
    while len(names) > 1 and not names[-1] and not any(any(cells[len(names) - 1 :]) for cells in body):
        names.pop()  # a separator at the end of every line
    return Layout(_distinct(names), first_line)


def find_separator(sample: list[str]) -> str:
    """The separator of a file's first lines."""
    if declared := re.fullmatch(r'"?sep=(.)"?\s*', sample[0] if sample else ""):
        return declared[1]
    unquoted = [line for line in re.sub(r'"[^"]*"', "x", "".join(sample)).split("\n") if line.strip()]
    usual = {
        mark: _most_common(line.count(mark) for line in unquoted[len(unquoted) // 3 :])
        for mark in _SEPARATORS
    }
    found = [mark for mark in _SEPARATORS if usual[mark]]
    if len(found) > 1 and found[-1] == ",":
        # A mark that sits inside a text column is absent from the header.
        header = next(i for i, line in enumerate(unquoted) if line.count(",") == usual[","])
        below = unquoted[min(header + 1, len(unquoted) - 1)]
        is_data = any(_VALUE.fullmatch(cell.strip()) for cell in below.split(","))
        return "," if found[0] not in unquoted[header] and is_data else found[0]
    is_one_column = "," not in "".join(unquoted[:1]) and all(map(_ONE_DECIMAL_COMMA.fullmatch, unquoted[1:]))
    return found[0] if found and not (found == [","] and is_one_column) else _NO_SEPARATOR


def _find_header(rows: dict[int, list[str]], options: ReadOptions) -> int:
    """The line with the most words above the columns of numbers or dates; 0 if data comes first."""
    missing = set(options.missing_words)
    lower = list(rows.values())[len(rows) // 2 :][-_ROWS_SHOWING_KINDS:]
    columns = itertools.zip_longest(*lower, fillvalue="")
    kinds = [
        [bool(_VALUE.fullmatch(cell)) for cell in column if cell.lower() not in missing] for column in columns
    ]
    holds_values = [2 * sum(kind) > len(kind) for kind in kinds]
    if not any(holds_values):
        naming = (line for line, cells in rows.items() if set(cells) & set(options.expected_names))
        return next(naming, next(iter(rows)))
    best, best_score = 0, (False, 0)
    for line, cells in rows.items():
        above = [
            cell for cell, is_value in zip(cells, holds_values) if is_value and cell.lower() not in missing
        ]
        words = sum(not _VALUE.fullmatch(cell) for cell in above)
        is_expected = any(name in cells for name in options.expected_names)
        if above and not words and (best or not is_expected):
            is_numbering = cells[cells[0] == "" :] == [str(i) for i in range(len(cells) - (cells[0] == ""))]
            return line if not best and is_numbering and len(cells) > 1 else best
        # A row of data with a stray word must not pass for the header.
        if (
            (is_expected, words) >= best_score
            and (words or is_expected)
            and (not best or 2 * words > len(above) or (is_expected, words) > best_score)
        ):
            best, best_score = line, (is_expected, words)
    return best


def _joined(names: list[str], span: str | None, separator: str) -> list[str]:
    if span is None:
        return list(names)
    match = re.fullmatch(r"(\d+):(\d+)", span)
    if not match or not 1 <= int(match[1]) < int(match[2]) <= len(names):
        raise ValueError(
            f"--join-names must be FIRST:LAST, two positions from 1 to {len(names)}; got {span!r}"
        )
    first, last = int(match[1]) - 1, int(match[2])
    return [*names[:first], separator.join(names[first:last]), *names[last:]]


def _distinct(names: list[str]) -> list[str]:
    taken: dict[str, None] = {}
    for position, name in enumerate(names, 1):
        name = name or f"column {position}"
        while name in taken:
            name = f"{name} (column {position})"
        taken[name] = None
    return list(taken)


def _most_common(counts: Iterable[int]) -> int:
    return next(iter(collections.Counter(counts).most_common(1)), (0, 0))[0]
