"""Columns of text as numbers, in either convention for the decimal mark."""

import re

import polars as pl

from jaxcp.cli.reading.options import ReadOptions
from jaxcp.cli.reading.sources import Block

_GROUPING = {".": ",", ",": "."}
_MAY_BE_THOUSANDS = r"^([+-]?([1-9]\d{0,2}(\.\d{3})?|0))?$"
_DOTTED_DATE = r"^\d\d?\.\d\d?\.\d\d"
_WHOLE_OR_MONEY = r"^[^.]*[1-9][^.]*$|[$€£¥]"
_CELLS_SAMPLED = 200


def _parse(text: pl.Series, decimal: str) -> pl.Series:
    """Null where a cell is not a number. Grouping, currency signs and accountants' minus signs are allowed."""
    bare = text.str.replace("−", "-").str.replace(r"^'", "").str.replace(r"^\((.*)\)$|^(.*\d)-$", "-${1}${2}")
    bare = bare.str.replace(r"^([+-]?)[$€£¥]\s*|\s*[%$€£¥]$", "${1}")
    group, mark = rf"[\{_GROUPING[decimal]}\s'’]", rf"\{decimal}"
    lakhs = r"(,\d\d)*" if decimal == "." else ""
    pattern = (
        rf"(?i)^[+-]?(([1-9]\d{{0,2}}{lakhs}({group}\d{{3}})+|\d*)({mark}\d*)?(e[+-]?\d+)?|inf|infinity)$"
    )
    numbers = bare.str.replace_all(group, "").str.replace(mark, ".").cast(pl.Float64, strict=False)
    return numbers.set(~bare.str.contains(pattern).fill_null(False), None)  # type: ignore[arg-type]


class NumberReader:
    """Converts the blocks of one file, and remembers what earlier blocks have settled."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._decimal = options.decimal
        self._is_numeric: dict[str, bool] = {}

    def convert(self, block: Block, names: list[str]) -> list[pl.Series]:
        """The named columns: as floats where most cells are numbers, else as they are."""
        columns = {name: block.cells.get_column(name) for name in names}
        text = {name: self.tidy(column) for name, column in columns.items() if column.dtype == pl.String}
        readings = {name: self._readings(words) for name, words in text.items()}
        # A column that reads in only one convention shows which the file uses.
        whole = [
            [mark for mark in marks if marks[mark].count() == text[name].count()]
            for name, marks in readings.items()
        ]
        if self._decimal is None and len(shown := {marks[0] for marks in whole if len(marks) == 1}) == 1:
            self._decimal = shown.pop()
        for name, words in text.items():
            column = columns[name] = self._choose(block, words, readings[name])
            is_numeric = column.dtype == pl.Float64
            if column.count() and self._is_numeric.setdefault(name, is_numeric) != is_numeric:
                raise ValueError(
                    f"column {name!r} holds text before row {block.lines[0]} and numbers after it"
                )
        return list(columns.values())

    def tidy(self, column: pl.Series) -> pl.Series:
        """Null where text says that the value is missing."""
        if column.dtype != pl.String or not (
            self._options.missing or column.cast(float, strict=False).has_nulls()
        ):
            return column
        text = column.str.strip_chars() + ""  # a copy, which lets go of the rest of the block's text
        return text.set(text.str.to_lowercase().is_in(self._options.missing_words).fill_null(False), None)  # type: ignore[arg-type]

    def _readings(self, words: pl.Series) -> dict[str, pl.Series]:
        """The column under each decimal mark that it may have."""
        if self._is_numeric.get(words.name) is False and not _parse(words.head(_CELLS_SAMPLED), ".").count():
            return {".": words.clear(len(words))}
        plain = words.cast(pl.Float64, strict=False)
        if plain.count() == words.count() and self._decimal != ",":
            if not words.str.contains(".", literal=True).any():
                return {".": plain, ",": plain}
            if self._decimal or not words.str.contains(_MAY_BE_THOUSANDS).all():
                return {".": plain}
        return {mark: _parse(words, mark) for mark in ".,"}

    def _choose(self, block: Block, words: pl.Series, by_mark: dict[str, pl.Series]) -> pl.Series:
        best = max(by_mark, key=lambda mark: (by_mark[mark].count(), mark == (self._decimal or ".")))
        if not self._is_numeric.get(words.name, 2 * by_mark[best].count() >= words.count()):
            return words
        mark = self._options.decimal or best
        numbers, other = by_mark[mark], by_mark.get(_GROUPING[mark], by_mark[mark])
        if numbers.count() < words.count():
            row = (numbers.is_null() & words.is_not_null()).arg_true()[0]
            raise ValueError(
                f"column {words.name!r} holds numbers, but row {block.lines[row]} has {words[row]!r}. Correct it, "
                f"leave the column out, or pass --missing {words[row]!r}"
            )
        is_percent = words.str.ends_with("%")
        if is_percent.any() and (is_bare := ~is_percent & (numbers != 0)).any():
            row = is_bare.arg_true()[0]
            raise ValueError(
                f"column {words.name!r} holds percentages, but row {block.lines[row]} has {words[row]!r}; "
                "write them all in one way"
            )
        if self._decimal is None and other.count() == numbers.count() and not other.equals(numbers):
            row = (other != numbers).arg_true()[0]
            if "," in words[row] or _may_group_by_full_stops(block, words):
                raise ValueError(
                    f"column {words.name!r}, row {block.lines[row]}: {words[row]!r} could be {numbers[row]:g} or "
                    f"{other[row]:g}. Give the decimal mark with --decimal . or --decimal ,"
                )
        return numbers


def _may_group_by_full_stops(block: Block, words: pl.Series) -> bool:
    """Numbers rounded to three places all have a point, are not money, and go with no sign of a decimal comma."""
    first_row = block.cells.row(0)
    has_dotted_dates = any(re.match(_DOTTED_DATE, cell) for cell in first_row if isinstance(cell, str))
    return block.separator == ";" or has_dotted_dates or words.str.contains(_WHOLE_OR_MONEY).any()
