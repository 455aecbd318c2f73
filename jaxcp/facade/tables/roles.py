"""Which columns hold time, and which hold no values to analyse."""

import enum
import re
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from jaxcp.base.columns import is_counter, why_flat
from jaxcp.base.tables import Cell
from jaxcp.detection.preparing import FEWEST_POINTS
from jaxcp.facade.tables import frames
from jaxcp.facade.tables.frames import Column
from jaxcp.facade.tables.times import (
    DAY,
    HOUR,
    File,
    Kind,
    Neighbours,
    Times,
    is_date,
    read_times,
    text_readings,
)

Columns = dict[Hashable, Column]

TIME_NAME = re.compile(
    r"(?i)^(time|date(time)?|year|quarter|month|week|wk|day|period|t)(\b|_)|(?<![a-z])(timestamp|epoch|ts)$"
)
_STAMP_NAME = re.compile(r"(?i)stamp|epoch|date|ts$")  # a column named only "time" may hold a benchmark's
_COUNTDOWN_NAME = re.compile(r"(?i)(?<![a-z])(ago|to|until|before|left|remaining)(?![a-z])")
_VERSION_NAME = re.compile(r"(?i)(?<![a-z])(version|release|build|firmware|tag)$")  # 1.2.10 is no date
_CALENDAR_NAME = re.compile(
    r"(?i)(?:fiscal|iso|calendar)?[ _]?(year|quarter|month|weekday|week|day|hour)[ _]?(?:no|num|number|of.*)?"
)
_ID_NAME = re.compile(
    r"(?i:(?<![a-z])(id|uid|key|code|zip|sku|geo)$|^(geo.)?(group|cell|arm)$|^__index_level|^unnamed: \d)|[a-z]I[Dd]$"
)
_SERIAL_NAME = re.compile(
    r"(?i)(^index|^column 1|#|(?<![a-z])(idx|no\.?|nr|num|number|seq|row|run|batch|lot|build|revision|ticket))$"
)
_LABEL_NAME = re.compile(
    r"(?i)(?<![a-z])(fault|flag|label|class|status|phase|mode|regime|id|ref|group|anomaly|changepoint)(?![a-z])"
)
_EPOCH_SECONDS = 6e8, 2.5e9  # from 1989 to 2049
_CELLS_SAMPLED = 50
_ONE_WAY_SHARE = 0.9  # of the steps of a column that is named for time
_ROWS_A_LABEL = 10  # a column of labels has at least this many rows for each distinct value


class ExclusionKind(enum.Enum):
    """Why a column is left out."""

    REQUESTED = enum.auto()
    NOT_NUMBERS = enum.auto()
    INFINITE = enum.auto()
    TOO_FEW_VALUES = enum.auto()
    CONSTANT = enum.auto()
    INDEX = enum.auto()


class Exclusion(NamedTuple):
    """Code decides by the kind. The text is only for the reader."""

    kind: ExclusionKind
    text: str


NOT_VALUES = ExclusionKind.NOT_NUMBERS, ExclusionKind.INDEX
TOO_FEW_READINGS = Exclusion(ExclusionKind.TOO_FEW_VALUES, f"under {FEWEST_POINTS} separate readings")


def _find_dates(columns: Columns, rows: Neighbours) -> Hashable:
    """The column of full dates, or None. Of several: one that varies, is named for time, and is in order."""

    def faults(name: Hashable) -> tuple[bool, bool, bool]:
        try:
            times = read_times(columns[name], name, rows)
        except ValueError:
            times = None
        is_in_order = times and rows.direction(times.keys)
        return bool(times and not np.ptp(times.keys)), not TIME_NAME.search(str(name)), not is_in_order

    dated = [name for name in columns if holds_dates(columns[name], name)]
    return min(dated, key=faults) if len(dated) > 1 else next(iter(dated), None)


def find_time(columns: Columns, rows: Neighbours) -> list[Hashable]:
    """Dates; a year and its parts; or a column that is named for time, or comes first, and runs as time does."""
    if (dates := _find_dates(columns, rows)) is not None:
        return [dates]
    parts = _calendar_parts(columns)
    part = next((part for part in ("month", "week", "quarter") if part in parts), None)
    if "year" in parts and part:
        return [parts[each] for each in ("year", part, *["day"] * (part == "month")) if each in parts]
    for position, name in enumerate(columns):
        has_values_beside = (
            frames.as_numbers(columns[other]) is not None for other in columns if other != name
        )
        if _runs_as_time(name, columns[name], rows, is_first=not position) and any(has_values_beside):
            return [name]
    return []


def _runs_as_time(name: Hashable, column: Column, rows: Neighbours, *, is_first: bool) -> bool:
    is_named = bool(TIME_NAME.search(str(name)))
    if not (is_first or is_named) or _COUNTDOWN_NAME.search(str(name)):
        return False
    if (numbers := frames.as_numbers(column)) is None:
        return (is_named and is_first) or bool(_formats(column) and not _VERSION_NAME.search(str(name)))
    if not is_named:
        return bool(rows.direction(numbers)) and (is_counter(numbers) or is_epoch(numbers))
    moves = np.sign(rows.steps(numbers))
    is_one_way = max(np.sum(moves > 0), np.sum(moves < 0)) > _ONE_WAY_SHARE * np.count_nonzero(moves)
    is_stamp = _STAMP_NAME.search(str(name)) and is_epoch(numbers)
    return bool(is_one_way or is_stamp or is_counter(np.sort(numbers)))


def read_time_columns(
    columns: Columns, names: list[Hashable], rows: Neighbours, file: File | None
) -> tuple[Times | None, list[Hashable], Column]:
    """The times, the columns that make them up, and a label for each row. A time of day joins its date."""
    if len(names) > 1:
        codes, parts = frames.combinations([columns[name] for name in names])
        joint = " " if "month" in _calendar_parts(dict.fromkeys(names)) else " #"
        text = [joint.join(str(part).removesuffix(".0") for part in each) for each in parts]
        column = np.array(text, object)[codes]
    elif "%H:%M" in _formats(columns[names[0]]) and (date := _find_dates(columns, rows)) is not None:
        names, column = [date], columns[date]
    else:
        column = columns[names[0]]
    times = read_times(column, names[0], rows, file)
    if times and times.kind is Kind.DATES and not (times.keys % DAY).any() and _repeats(times.keys, rows):
        for name in (name for name in columns if name not in names):
            if (time_of_day := _time_of_day(columns, name)) is not None:
                times, names = times._replace(keys=times.keys + time_of_day), [*names, name]
                break
    is_respelled = times and times.kind is not Kind.RANKS and (file or len(names) > 1)
    return times, names, times.as_column() if times and is_respelled else column


def holds_dates(column: Column, name: Hashable = None) -> bool:
    """Whether a column starts with dates, or with text that can only be dates."""
    if any(map(is_date, _sample(column))):
        return True
    pattern = "%Y" if _VERSION_NAME.search(str(name)) else "%Y|%y.*%b|%b.*%y|%.-%.-%."
    return any(re.search(pattern, form) for form in _formats(column))


def _sample(column: Column) -> list[Cell]:
    if getattr(getattr(column, "dtype", None), "kind", "O") in "biuf":
        return []
    return frames.as_list(frames.by_position(column)[:_CELLS_SAMPLED])


def _formats(column: Column) -> list[str]:
    sample = _sample(column)
    is_text = any(isinstance(value, str) or hasattr(value, "minute") for value in sample)
    return list(text_readings(sample)) if is_text else []


def _calendar_parts(columns: Columns) -> dict[str, Hashable]:
    return {match[1].lower(): name for name in columns if (match := _CALENDAR_NAME.fullmatch(str(name)))}


def _repeats(keys: np.ndarray, rows: Neighbours) -> bool:
    return bool((rows.follows & (rows.steps(keys) == 0)).any()) or (
        not rows.direction(keys) and len(np.unique(keys)) < len(keys)
    )


def _time_of_day(columns: Columns, name: Hashable) -> np.ndarray | None:
    if "%H:%M" in _formats(columns[name]):
        codes, values = frames.factorize(columns[name])
        keys = text_readings(values).get("%H:%M", np.full(len(values), np.nan))[codes]
    elif "hour" in _calendar_parts({name: None}) and (hours := frames.as_numbers(columns[name])) is not None:
        keys = hours * HOUR
    else:
        return None
    return keys if np.isfinite(keys).all() else None


def is_epoch(values: np.ndarray) -> bool:
    """Whether these could be seconds since 1970, or thousandths of those and so on, at fairly steady steps."""
    unit = 1000.0 ** np.round(np.log10(max(abs(values[0]), 1) / 1e9) / 3).clip(0, 3)
    low, high = values.min() / unit, values.max() / unit
    return bool(_EPOCH_SECONDS[0] < low < high < min(_EPOCH_SECONDS[1], 1.5 * low))


def why_index(name: Hashable, values: np.ndarray) -> Exclusion | None:
    """Why a column only numbers or names the rows of its series, if it does."""
    if is_counter(values):
        return Exclusion(ExclusionKind.INDEX, "a counter")
    steps, is_whole = np.diff(values), not (values % 1).any()
    if (steps > 0).all() and is_epoch(values):
        return Exclusion(ExclusionKind.INDEX, "timestamps")
    is_serial = _SERIAL_NAME.search(str(name)) and ((steps >= 0).all() or is_counter(np.sort(values)))
    if (is_whole and (_ID_NAME.search(str(name)) or is_serial)) or str(name).lower() == "version":
        return Exclusion(ExclusionKind.INDEX, "an identifier")
    if is_whole and _calendar_parts({name: None}):
        return Exclusion(ExclusionKind.INDEX, "part of a date")
    return None


def why_unusable(values: np.ndarray) -> Exclusion | None:
    """Why a series can't be judged, if it can't."""
    if np.isinf(values).any():
        return Exclusion(ExclusionKind.INFINITE, f"an infinity at row {np.isinf(values).argmax()}")
    count = int(np.count_nonzero(values == values))
    if 0 < count < FEWEST_POINTS:
        text = f"only {frames.counted(count, 'value')}, and at least {FEWEST_POINTS} are needed"
        return Exclusion(ExclusionKind.TOO_FEW_VALUES, text)
    if flatness := why_flat(values):
        return Exclusion(ExclusionKind.CONSTANT if count else ExclusionKind.TOO_FEW_VALUES, flatness)
    return None


def is_label_like(name: Hashable, values: np.ndarray) -> bool:
    """A few whole numbers that switch once each, or rarely and under a label's name."""
    values = values[values == values]
    if (values % 1).any():
        return False
    switches, levels = np.count_nonzero(np.diff(values)), len(np.unique(values))
    is_discrete = levels <= max(2, len(values) // _ROWS_A_LABEL)
    return bool(is_discrete and (switches < levels or _LABEL_NAME.search(str(name))))
