"""Read a column as times. It gives an order only if it can be read in one way."""

import datetime
import enum
import re
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from jaxcp.base.tables import Cell
from jaxcp.facade.tables import frames
from jaxcp.facade.tables.frames import Column

HOUR = 3600e6  # in microseconds, as the keys of dates are
DAY = 24 * HOUR
_SERIAL_DATES, _SERIAL_OF_1970 = (18_264, 54_788), 25_569  # a spreadsheet's numbers for 1950 to 2049
_DATE_NAME = re.compile(r"date|datum|day|week|month|period|^time(stamp)?$", re.I)
# A name, and the largest number that such a column reaches before it starts again
_CYCLE = re.compile(
    r"(week|wk|kw|\bw\b).* (4[89]|5\d)$|month.* 1[12]$|hour.* 2[34]$|da?y.* 3[01]$| (5[23]|36[56])$"
)
_YEAR_FIRST = re.compile(r"(?i)\D*(\d{4}\D+|\d\d\W*[qw])\d")
_YEAR_LAST = re.compile(r"(?i)\D*\d\d?\D+\d{4}|k?[qw]\D*\d\d?\D+\d\d")
_FEWEST_STEPS_A_CYCLE = 3
_LONG_WEEKEND = 4 * DAY
LONGEST_STEP = 1.15  # of evenly spaced times, over their shortest; it allows for months


class Kind(enum.Enum):
    """What the keys of `Times` are."""

    DATES = enum.auto()
    NUMBERS = enum.auto()
    RANKS = enum.auto()  # they give the order, but no distances


class Times(NamedTuple):
    """A number for each row, which rises with time."""

    keys: np.ndarray
    kind: Kind
    form: str | None = None  # of dates that were text
    in_cycle: np.ndarray | None = None  # the times as they were written, if they start again

    def as_column(self) -> np.ndarray:
        """Dates as datetime64, and whole numbers as integers."""
        if self.kind is Kind.DATES:
            return self.keys.astype("datetime64[us]")
        is_whole = (self.keys % 1 == 0).all() and (abs(self.keys) < 2**63).all()
        return self.keys.astype(np.int64) if is_whole else self.keys


class File(NamedTuple):
    """What is known of a table that came from a file."""

    lines: np.ndarray  # of its rows
    date_format: str | None = None


class Neighbours:
    """Compares each row with the one before it in its own series."""

    def __init__(self, series: np.ndarray) -> None:
        self.order = np.argsort(series, kind="stable")
        self.follows = np.diff(series[self.order], prepend=-1) == 0

    def steps(self, keys: np.ndarray) -> np.ndarray:
        """In `order`, with 0 at the first row of a series."""
        return np.where(self.follows, np.diff(keys[self.order], prepend=0), 0)

    def direction(self, keys: np.ndarray) -> int:
        """1 if the keys never fall, -1 if they only fall, and else 0."""
        steps = self.steps(keys)
        return 1 if (steps >= 0).all() else -1 if (steps <= 0).all() else 0


def read_times(column: Column, name: Hashable, rows: Neighbours, file: File | None = None) -> Times | None:
    """None for labels with no order of their own. Dates that could be read in two ways are refused."""
    times = _as_written(column, name, rows, file)
    if times is None:
        return None
    if not np.isfinite(times.keys).all():
        row = int(np.isfinite(times.keys).argmin())
        (cell,) = frames.as_list(frames.by_position(column)[row : row + 1])
        found = "none" if cell is None else f"{cell!r}; correct it{', or give --date-format' if file else ''}"
        raise ValueError(
            f"column {name!r} holds times, but row {file.lines[row] if file else row} has {found}"
        )
    return times


def text_readings(values: list[Cell], date_format: str | None = None) -> dict[str, np.ndarray]:
    """The formats that fit the most values, each with its keys."""
    from jaxcp.facade.tables.dates import readings  # which loads Polars

    found = readings([value if value is None else str(value) for value in values], date_format)
    misfits = {form: np.isnan(keys).sum() for form, keys in found.items()}
    return {form: keys for form, keys in found.items() if misfits[form] == min(misfits.values())}


def usual_step(keys: np.ndarray) -> float:
    """The median step between distinct times."""
    steps = np.diff(np.unique(keys))
    return float(np.median(steps)) if len(steps) else 1.0


def is_date(value: object) -> bool:
    """Whether `value` is a date, a datetime or a pandas Period."""
    return isinstance(value, datetime.date | np.datetime64) or hasattr(value, "to_timestamp")


def key_of(value: Cell, times: Times, labels: dict[Cell, float]) -> float | None:
    """The key of one more time, such as a bound, beside those of a column's distinct `labels`."""
    spelled = {str(label): key for label, key in labels.items()}
    if str(value) in spelled:
        return spelled[str(value)]
    if times.kind is Kind.DATES and isinstance(value, str) and (found := text_readings([value])):
        keys = [found[times.form]] if times.form in found else np.unique(list(found.values()), axis=0)
        return keys[0][0] if len(keys) == 1 else None
    alone = read_times([value], "date" if times.kind is Kind.DATES else "", Neighbours(np.zeros(1)))
    return alone.keys[0] if alone and alone.kind is times.kind and times.in_cycle is None else None


def _as_written(column: Column, name: Hashable, rows: Neighbours, file: File | None) -> Times | None:
    date_format = file and file.date_format
    if (numbers := frames.as_numbers(column)) is not None:
        return _from_numbers(numbers.astype(np.float64), name, rows)
    if getattr(getattr(column, "dtype", None), "kind", "") == "M" or "Date" in str(
        getattr(column, "dtype", "")
    ):
        return Times(_microseconds(column), Kind.DATES)
    codes, values = frames.factorize(column)
    present = [value for value in values if value is not None]
    if all(map(is_date, present)):
        return Times(_microseconds([_in_utc(value) for value in values])[codes], Kind.DATES)
    if all(isinstance(value, datetime.timedelta) for value in present):
        return Times(
            np.array([value and value.total_seconds() for value in values], float)[codes], Kind.NUMBERS
        )
    if not date_format and all(re.fullmatch(r"\s*-?\d+(\.\d*)?\s*", str(value)) for value in present):
        return _from_numbers(np.array(values, float)[codes], name, rows)
    if found := text_readings(values, date_format):
        return _only_reading(found, codes, values, name, rows, file)
    if (ranks := _numbers_in_text(values)) is not None:
        return _unwrapped(
            Times(ranks[codes], Kind.RANKS), rows, f"{name} {re.sub(r'[0-9]', '', str(present[0]))}"
        )
    if date_format or (file and re.search(r"\d\W.*\W\d{4}\b|\b\d{4}\W.*\W\d", str(present[0]))):
        raise ValueError(
            f"column {name!r} holds dates such as {present[0]!r} that can't be read; give their --date-format, "
            "or --exclude the column to take the rows in the file's order"
        )
    return None


def _in_utc(value: Cell) -> Cell:
    value = value.to_timestamp() if hasattr(value, "to_timestamp") else value
    return value.astimezone(datetime.UTC).replace(tzinfo=None) if getattr(value, "tzinfo", None) else value


def _microseconds(dates: Column) -> np.ndarray:
    return (np.asarray(dates, "datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "us")


def _from_numbers(numbers: np.ndarray, name: Hashable, rows: Neighbours) -> Times:
    """Numbers may be a spreadsheet's dates, or dates such as 20240131 and 202401."""
    low, high = numbers.min(initial=np.inf), numbers.max(initial=-np.inf)
    if _DATE_NAME.search(str(name)) and _SERIAL_DATES[0] <= low <= high <= _SERIAL_DATES[1]:
        return Times(np.round((numbers - _SERIAL_OF_1970) * DAY, -3), Kind.DATES)
    if 1900_01_01 <= low <= high <= 2099_12_31:
        codes, values = frames.factorize(numbers.astype(int))
        keys = text_readings(values, "%Y%m%d").get("%Y%m%d", np.array([np.nan]))
        if not np.isnan(keys).any():
            return Times(keys[codes], Kind.DATES)
    if 1900_01 <= low <= high <= 2099_53 and np.isin(numbers % 100, np.arange(1, 54)).all():
        return Times(numbers, Kind.RANKS)
    return _unwrapped(Times(numbers, Kind.NUMBERS), rows, str(name))


def _numbers_in_text(values: list[Cell]) -> np.ndarray | None:
    """The order of labels such as "week 10", "2024-W05" and "Q1 24", if all are alike."""
    if len({re.sub(r"\d+", "0", str(value)) for value in values}) != 1:
        return None
    numbers = np.array([re.findall(r"\d+", str(value)) for value in values], float)
    if numbers.shape[1] == 1:
        return numbers[:, 0]
    if _YEAR_LAST.fullmatch(str(values[0])):
        numbers = numbers[:, ::-1]
    elif not _YEAR_FIRST.match(str(values[0])):
        return None
    years = numbers[:, 0]
    if years.max() < 100 and np.ptp(years) > 50:
        years[years < 50] += 100  # they cross into a new century
    return numbers @ 1000.0 ** np.arange(numbers.shape[1])[::-1]


def starts_again(keys: np.ndarray, rows: Neighbours) -> np.ndarray:
    """If the keys run one way but for a few long jumps back: that way's sign at each jump. Else all 0."""
    steps = rows.steps(keys)
    direction = 1 if np.sign(steps).sum() >= 0 else -1
    is_back = direction * steps < 0
    are_few = _FEWEST_STEPS_A_CYCLE * is_back.sum() <= np.count_nonzero(steps)
    return direction * is_back * (are_few and (abs(steps[is_back]) >= np.ptp(keys) / 2).all())


def _unwrapped(times: Times, rows: Neighbours, name: str | None = None) -> Times:
    """Carry on counting where times start again, as weeks do. With a `name`, only if that shows a cycle."""
    keys = times.keys
    if name is not None and not _CYCLE.search(f"{name.lower()} {keys.max(initial=0):g}"):
        return times
    restarts = starts_again(keys, rows)
    if not restarts.any():
        return times
    cycles = np.cumsum(restarts)
    cycles -= np.repeat(cycles[~rows.follows], np.diff(np.flatnonzero(~rows.follows), append=len(keys)))
    unwrapped = keys.copy()
    unwrapped[rows.order] += (np.ptp(keys) + 1) * cycles
    return Times(unwrapped, Kind.RANKS, times.form, in_cycle=keys)


def _only_reading(
    found: dict[str, np.ndarray],
    codes: np.ndarray,
    values: list[Cell],
    name: Hashable,
    rows: Neighbours,
    file: File | None,
) -> Times:
    """The one format that fits, or else the one under which the rows are in order already."""
    options = [
        Times(keys[codes], Kind.DATES, form)
        if re.search("%[YyFDsxc]", form)
        else _unwrapped(Times(keys[codes], Kind.RANKS, form), rows)
        for form, keys in found.items()
    ]
    first = options[0]
    is_plain = first.kind is Kind.DATES and all(np.array_equal(first.keys, other.keys) for other in options)
    if is_plain or np.isnan(first.keys).any():
        return first
    in_order = [times for times in options if rows.direction(times.keys)]
    # Dates that were sorted as text can look in order under a wrong format or year, but are then uneven.
    is_sorted_as_text = sorted(values) in (values, values[::-1]) and not (file and file.date_format)
    is_doubtful = is_sorted_as_text and any(_are_uneven(times.keys) for times in in_order)
    # Mixed rows can be in order by chance under a wrong format, but only the right one makes a calendar of them.
    if len(in_order) < len(options):
        is_doubtful |= any(map(are_regular, options)) and not any(map(are_regular, in_order))
    if len({rows.direction(times.keys) for times in in_order}) == 1 and not is_doubtful:
        if len(in_order) == 1:
            return in_order[0]
        if not file or any(times.kind is Kind.RANKS for times in in_order):
            return in_order[0]._replace(kind=Kind.RANKS)  # the order is plain, and the labels stay text
    mark = re.sub(r"\w", "", str(values[-1]))[:1]
    forms = " or ".join(form.replace("-", mark) for form in found)
    doubt = f"could be {forms}" if len(found) > 1 else "have no year or day, and are not in order"
    remedy = f"Say which with --date-format {forms}" if file else "Convert them to dates"
    raise ValueError(
        f"column {name!r} has no plain order: times such as {values[-1]!r} {doubt}. "
        + (remedy if len(found) > 1 else "Sort the rows, or write the dates in full")
    )


def _are_uneven(keys: np.ndarray) -> bool:
    """Whether some step between dates is clearly longer than another, and than a weekend."""
    steps = np.diff(np.unique(keys))
    return bool((steps > max(_LONG_WEEKEND, LONGEST_STEP * steps.min(initial=np.inf))).any())


def are_regular(times: Times) -> bool:
    """Whether the dates, in any order, are a fixed number of days or of months apart."""
    dates = np.unique(times.keys if times.in_cycle is None else times.in_cycle).astype("datetime64[us]")
    months = dates.astype("datetime64[M]")
    steps = np.diff(dates if np.ptp(dates - months) else months)
    return len(np.unique(steps)) == 1
