"""Columns of text as numbers, in either convention for the decimal mark."""

import polars as pl

from jaxcp.cli.reading.options import ReadOptions
from jaxcp.cli.reading.sources import Block

_GROUPING = {".": ",", ",": "."}


def tidy(column: pl.Series, options: ReadOptions) -> pl.Series:
    """Text without the spaces around it, and null where it says that the value is missing."""
    text = column.cast(pl.String).str.strip_chars()
    return text.set(text.str.to_lowercase().is_in(options.missing_words).fill_null(False), None)  # type: ignore[arg-type]


def _parse(text: pl.Series, decimal: str) -> pl.Series:
    """Null where a cell is not a number. Grouping, currency signs and accounting brackets are allowed."""
    bare = text.str.replace("−", "-").str.replace(r"^'", "").str.replace(r"^\((.*)\)$", "-${1}")
    bare = bare.str.replace(r"^([+-]?)[$€£¥]\s*|\s*[%$€£¥]$", "${1}")
    group, mark = rf"[\{_GROUPING[decimal]}\s'’]", rf"\{decimal}"
    pattern = rf"(?i)^[+-]?(([1-9]\d{{0,2}}({group}\d{{3}})+|\d*)({mark}\d*)?(e[+-]?\d+)?|inf|infinity)$"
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
        text = {name: column for name, column in columns.items() if column.dtype == pl.String}
        plain = {}
        if text and not self._options.missing:
            cast = pl.DataFrame(list(text.values())).cast(pl.Float64, strict=False).get_columns()
            plain = {c.name: c for c in cast if c.null_count() == text[c.name].null_count()}
        readings = {name: self._readings(text[name]) for name in text if name not in plain}
        self._settle_decimal(readings)
        if self._decimal == "," or (self._decimal is None and block.separator == ";"):
            readings |= {name: self._readings(text[name]) for name in plain}
            self._settle_decimal(readings)
        columns |= plain
        for name, (words, by_mark) in readings.items():
            columns[name] = self._choose(block, words, by_mark)
        for name in text:
            self._check_steady(block, columns[name], text[name])
        return list(columns.values())

    def _readings(self, column: pl.Series) -> tuple[pl.Series, dict[str, pl.Series]]:
        words = tidy(column, self._options)
        return words, {mark: _parse(words, mark) for mark in self._options.decimal or ".,"}

    def _settle_decimal(self, readings: dict[str, tuple[pl.Series, dict[str, pl.Series]]]) -> None:
        """A column that reads in only one convention shows which the file uses."""
        shown: set[str] = set()
        for words, by_mark in readings.values():
            whole = [mark for mark, numbers in by_mark.items() if numbers.count() == words.count()]
            shown.update(whole if len(whole) == 1 else ())
        if self._decimal is None and len(shown) == 1:
            self._decimal = shown.pop()

    def _choose(self, block: Block, words: pl.Series, by_mark: dict[str, pl.Series]) -> pl.Series:
        mark = max(by_mark, key=lambda mark: (by_mark[mark].count(), mark == (self._decimal or ".")))
        numbers = by_mark[mark]
        most = max(numbers.count(), _parse(words, _GROUPING[mark]).count() if len(by_mark) == 1 else 0)
        if not self._is_numeric.get(words.name, 2 * most >= words.count()):
            return words
        if numbers.count() < words.count():
            row = (numbers.is_null() & words.is_not_null()).arg_true()[0]
            raise ValueError(
                f"column {words.name!r} holds numbers, but row {block.lines[row]} has {words[row]!r}. Correct it, "
                f"leave the column out, or pass --missing {words[row]!r}"
            )
        other = by_mark.get(_GROUPING[mark], numbers)
        if self._decimal is None and other.count() == numbers.count() and not other.equals(numbers):
            row = (other != numbers).arg_true()[0]
            if block.separator == ";" or "," in words[row]:
                raise ValueError(
                    f"column {words.name!r}, row {block.lines[row]}: {words[row]!r} could be {numbers[row]:g} or "
                    f"{other[row]:g}. Give the decimal mark with --decimal . or --decimal ,"
                )
        return numbers

    def _check_steady(self, block: Block, column: pl.Series, text: pl.Series) -> None:
        is_numeric = column.dtype == pl.Float64
        if column.count() and self._is_numeric.setdefault(column.name, is_numeric) != is_numeric:
            raise ValueError(
                f"column {text.name!r} holds text before row {block.lines[0]} and numbers after it"
            )
