"""Every way to read a column of text as dates."""

import re

import numpy as np
import polars as pl

CLOCK_ONLY = "%H:%M"
MONTH_NAME = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"

# Text is first reduced to words and numbers with single dashes between them.
_FORMATS = (
    *("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y", "%y-%m-%d"),
    *("%d-%b-%Y", "%b-%d-%Y", "%Y-%b-%d", "%d-%b-%y", "%b-%d-%y", "%y-%b-%d"),
    *("%Y-%m", "%m-%Y", "%b-%Y", "%Y-%b", "%b-%y", "%y-%b", "%m-%y", "%y-%m"),
    *("%b-%d", "%d-%b", "%m-%d", "%d-%m", "%b"),
)
# The parser alone would take a two-digit %Y for the first century.
_FIELDS = {"%Y": r"\d{4}", "%y": r"\d\d", "%m": r"\d\d?", "%d": r"\d\d?", "%b": "[a-z]{3}"}
_CLOCK = (
    r"(?:^|[\st,_]+)(?<hour>\d\d?):(?<minute>\d\d)(?::(?<second>\d\d(?:[.,]\d+)?))?\s*(?<half>[ap]m)?"
    r"\s*[a-z]{0,4}(?:(?<zone_hour>[+-]\d\d):?(?<zone_minute>\d\d)?)?$"
)
_COMPACT = r"^(\d{4})(\d\d)(\d\d)t(\d\d)(\d\d)(\d\d)"
_YEAR_AFTER_CLOCK = r"^(.*) (\d\d:\d\d:\d\d)(?: [a-z]+)? (\d{4})"  # as Git and the date command write it
_WEEKDAY = r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,\s]+"
_LEAP_YEAR = 2000  # stands in for a year that is not given
_LATEST_SHORT_YEAR = 2049  # as in spreadsheets


def readings(values: list[str | None], date_format: str | None = None) -> dict[str, np.ndarray]:
    """Microseconds since 1970 in UTC, under each format that fits most values; NaN where it does not."""
    text = pl.Series(values, dtype=pl.String).str.strip_chars()
    found = _guesses(text.str.to_lowercase()) if date_format is None else _as_told(text, date_format)
    return {form: times.to_numpy() for form, times in found.items() if 2 * times.count() > text.count()}


def _as_told(text: pl.Series, date_format: str) -> dict[str, pl.Series]:
    try:
        return {date_format: _parse(text, date_format)}
    except pl.exceptions.PolarsError:
        raise ValueError(
            f"--date-format must be a strftime format such as %d/%m/%Y, got {date_format!r}"
        ) from None


def _guesses(text: pl.Series) -> dict[str, pl.Series]:
    text = text.str.replace(_COMPACT, "${1}-${2}-${3} ${4}:${5}:${6}")
    text = text.str.replace(_YEAR_AFTER_CLOCK, "${1} ${3} ${2}")
    time_of_day = _time_of_day(text)
    day = text.str.replace(_CLOCK, "").str.replace(_WEEKDAY, "").str.replace(MONTH_NAME, "-${1}-")
    day = day.str.replace(r"(\d)(st|nd|rd|th)\b", "${1}")
    day = day.str.replace_all(r"[\s.,/'_-]+", "-").str.strip_chars("-")
    has_full_stops = text.str.contains(r"^\d\d?\.\d\d?\.").any()  # which are never written month first
    found = {CLOCK_ONLY: _where(day == "", time_of_day)}
    for form in _FORMATS:
        fits = day.str.contains("^" + re.sub("%.", lambda field: _FIELDS[field[0]], form) + "$")
        if fits.any() and not (has_full_stops and form.startswith("%m-%d")):
            found[form] = _parse(_where(fits, day), form) + time_of_day.fill_null(0)
    return found


def _where(holds: pl.Series, values: pl.Series) -> pl.Series:
    return pl.select(pl.when(holds).then(values)).to_series()


def _time_of_day(text: pl.Series) -> pl.Series:
    """In microseconds, and UTC; null where there is none."""

    def number(name: str) -> pl.Expr:
        return pl.col(name).str.replace(",", ".").cast(pl.Float64, strict=False)

    hours = (number("hour") % 12 + 12 * (pl.col("half") == "pm")).fill_null(number("hour"))
    zone = 60 * number("zone_hour") + number("zone_hour").sign() * number("zone_minute").fill_null(0)
    seconds = 60 * (60 * hours + number("minute") - zone.fill_null(0)) + number("second").fill_null(0)
    return text.str.extract_groups(_CLOCK).struct.unnest().select((1e6 * seconds).round()).to_series()


def _parse(text: pl.Series, form: str) -> pl.Series:
    if not re.search("%[deFDjsxc]", form):
        text, form = text + " 1", form + " %d"
    if not re.search("%[YyFDsxc]", form):
        text, form = text + f" {_LEAP_YEAR}", form + " %Y"
    dates = text.str.to_datetime(form, strict=False, time_unit="us")
    if "%y" in form and dates.count():
        dates = dates.dt.replace(year=_with_centuries(dates.dt.year() % 100))
    return dates.dt.epoch("us").cast(pl.Float64)


def _with_centuries(years: pl.Series) -> pl.Series:
    """Two-digit years as one unbroken stretch, which ends before their widest gap."""
    present = years.drop_nulls().unique().sort().to_numpy()
    last = int(present[np.diff(present, append=present[0] + 100).argmax()])
    last_in_full = _LATEST_SHORT_YEAR - (_LATEST_SHORT_YEAR - last) % 100
    return last_in_full - (last - years) % 100
