"""Columns of dates and times, however they are spelled."""

import re

import numpy as np
import polars as pl

from jaxcp.cli.reading.layout import MONTH_NAME
from jaxcp.cli.reading.numbers import NumberReader, tidy
from jaxcp.cli.reading.options import ReadOptions
from jaxcp.cli.reading.sources import EXACT_INTEGERS, Block
from jaxcp.facade import frames

# Text is first reduced to words and numbers with single dashes between them. Each format has a pattern,
# because the parser alone would read a two-digit year as the first century.
_DAY, _YEAR, _SHORT, _NAME = r"\d\d?", r"\d{4}", r"\d\d", "[a-z]{3}"
_DATES = {
    "%Y-%m-%d": f"{_YEAR}-{_DAY}-{_DAY}",
    "%d-%m-%Y": f"{_DAY}-{_DAY}-{_YEAR}",
    "%m-%d-%Y": f"{_DAY}-{_DAY}-{_YEAR}",
    "%d-%m-%y": f"{_DAY}-{_DAY}-{_SHORT}",
    "%m-%d-%y": f"{_DAY}-{_DAY}-{_SHORT}",
    "%d-%b-%Y": f"{_DAY}-{_NAME}-{_YEAR}",
    "%b-%d-%Y": f"{_NAME}-{_DAY}-{_YEAR}",
    "%Y-%b-%d": f"{_YEAR}-{_NAME}-{_DAY}",
    "%d-%b-%y": f"{_DAY}-{_NAME}-{_SHORT}",
    "%Y-%m": f"{_YEAR}-{_DAY}",
    "%m-%Y": f"{_DAY}-{_YEAR}",
    "%b-%Y": f"{_NAME}-{_YEAR}",
    "%Y-%b": f"{_YEAR}-{_NAME}",
    "%b-%y": f"{_NAME}-{_SHORT}",
}
_CLOCK = r"(?:[\st,]+(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*([ap]m)?\s*(?:z|utc|gmt)?(?:([+-])(\d\d):?(\d\d)?)?)$"
_CELLS_SAMPLED = 50
_WEEKDAY = r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,\s]+"


def as_times(column: pl.Series, lines: np.ndarray, options: ReadOptions) -> pl.Series:
    """Dates where most cells are dates, else numbers where most are those, else the text."""
    if column.dtype == pl.String or options.date_format:
        text = tidy(column, options)
        dates = _parse(text, options.date_format, lines) if text.count() else None
        if dates is not None:
            _check_whole(dates, text, lines, "dates")
            return dates.cast(pl.Date) if (dates.dt.truncate("1d") == dates).all() else dates
        (column,) = NumberReader(options).convert(Block(text.to_frame(), lines), [text.name])
    _check_whole(column, column, lines, "times")
    is_whole = column.dtype.is_float() and (column % 1 == 0).all() and (column.abs() < EXACT_INTEGERS).all()
    return column.cast(pl.Int64) if is_whole else column


def looks_like_dates(column: pl.Series, options: ReadOptions) -> bool:
    """Whether most of a column's first cells are dates."""
    if column.dtype != pl.String:
        return column.dtype in (pl.Date, pl.Datetime)
    text = tidy(column.head(_CELLS_SAMPLED), options)
    return bool(text.count()) and any(2 * dates.count() > text.count() for dates in _readings(text).values())


def _readings(text: pl.Series) -> dict[str, pl.Series]:
    """The column under each format that fits some of its cells."""
    lower = text.str.to_lowercase()
    if 2 * lower.str.contains(r"^[+-]?\d*[.,]?\d*(e[+-]?\d+)?$").sum() > text.count():
        return {}  # 2024.5 is a number
    hour, minute, second, half, sign, zone_hour, zone_minute = lower.str.extract_groups(
        _CLOCK
    ).struct.unnest()

    def number(part: pl.Series) -> pl.Series:
        return part.str.replace(",", ".").cast(pl.Float64).fill_null(0)

    hours = (number(hour) % 12 + 12 * (half == "pm").cast(pl.Int8)).fill_null(number(hour))
    zone = (number(zone_hour) * 60 + number(zone_minute)) * (
        1 - 2 * (sign == "-").fill_null(False).cast(pl.Int8)
    )
    clock = (
        (((hours * 60 + number(minute) - zone) * 60 + number(second)) * 1e6)
        .round()
        .cast(pl.Int64)
        .cast(pl.Duration("us"))
    )
    day = lower.str.replace(_CLOCK, "").str.replace(_WEEKDAY, "").str.replace(MONTH_NAME, "-${1}-")
    day = (
        day.str.replace(r"(\d)(st|nd|rd|th)\b", "${1}")
        .str.replace_all(r"[\s.,/'-]+", "-")
        .str.strip_chars("-")
    )
    readings = {}
    for form, pattern in _DATES.items():
        fits = day.str.contains(f"^{pattern}$").fill_null(False)
        if fits.any():
            whole = (day if "%d" in form else day + "-1").set(~fits, None)  # type: ignore[arg-type]
            readings[form] = (
                whole.str.to_date(form if "%d" in form else form + "-%d", strict=False).cast(
                    pl.Datetime("us")
                )
                + clock
            )
    if text.str.contains(r"^\d\d?\.\d\d?\.\d").any():  # with full stops, the day comes first everywhere
        readings = {form: dates for form, dates in readings.items() if not form.startswith("%m-%d")}
    return readings


def _parse(text: pl.Series, date_format: str | None, lines: np.ndarray) -> pl.Series | None:
    if date_format is not None:
        try:
            return text.str.to_datetime(date_format, strict=False, time_unit="us").dt.replace_time_zone(None)
        except pl.exceptions.PolarsError:
            raise ValueError(
                f"--date-format must be a strftime format such as %d/%m/%Y, got {date_format!r}"
            ) from None
    ranked = sorted(_readings(text).values(), key=lambda dates: -dates.count())
    if not ranked or 2 * ranked[0].count() <= text.count():
        return None
    if len(ranked) > 1 and ranked[1].count() == ranked[0].count() and not ranked[1].equals(ranked[0]):
        row = (ranked[0] != ranked[1]).fill_null(True).arg_true()[0]
        mark = re.sub(r"\d", "", text[row])[0]
        year = "%Y" if re.search(r"\d{4}", text[row]) else "%y"
        raise ValueError(
            f"column {text.name!r}, row {lines[row]}: {text[row]!r} could have the day or the month first. "
            f"Say which with --date-format %d{mark}%m{mark}{year} or %m{mark}%d{mark}{year}"
        )
    return ranked[0]


def _check_whole(parsed: pl.Series, text: pl.Series, lines: np.ndarray, kind: str) -> None:
    is_absent = ~parsed.is_finite().fill_null(False) if parsed.dtype.is_float() else parsed.is_null()
    if is_absent.any():
        row = is_absent.arg_true()[0]
        found = "none" if text[row] is None else f"{text[row]!r}; correct it, or give --date-format"
        raise ValueError(f"column {text.name!r} holds {kind}, but row {lines[row]} has {found}")


def time_order(times: pl.Series, lines: np.ndarray) -> np.ndarray:
    """The rows from earliest to latest. Text with no order of its own keeps that of the file."""
    ranks = times.rank("dense").to_numpy().astype(int)
    if times.dtype == pl.String:
        keys = times.str.replace(r"(?i)^(q[1-4])\W*(\d{4})$", "${2}${1}").to_list()
        try:
            rank_of = {key: rank for rank, key in enumerate(frames.in_time_order(keys))}
        except ValueError:
            return np.arange(len(times))
        ranks = np.array([rank_of[key] for key in keys])
    steps, distinct = np.diff(ranks), len(np.unique(ranks))
    if distinct < len(ranks) and (2 * distinct <= len(ranks) or ((steps < 0).any() and (steps > 0).any())):
        row = int(np.setdiff1d(np.arange(len(ranks)), np.unique(ranks, return_index=True)[1])[0])
        raise ValueError(
            f"column {times.name!r} has {distinct:,} distinct times in {len(ranks):,} rows "
            f"(row {lines[row]} repeats one), so the table may hold several series. "
            "Make one row of each batch with --reduce, or use jaxcp wave for a geo experiment"
        )
    return np.arange(len(ranks))[::-1] if (steps <= 0).all() else np.argsort(ranks, kind="stable")
