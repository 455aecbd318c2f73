"""Put the rows of each series in time order, and refuse series that are mixed together."""

import re
from collections.abc import Hashable

import numpy as np

from jaxcp.detection.preparing import FEWEST_POINTS
from jaxcp.facade.tables import frames
from jaxcp.facade.tables.roles import Columns, is_epoch
from jaxcp.facade.tables.times import (
    DAY,
    HOUR,
    LONGEST_STEP,
    Kind,
    Neighbours,
    Times,
    are_regular,
    starts_again,
    usual_step,
)

# Shares of rows that repeat a time. A few are normal; more need to be in order, with no column to explain them.
_FEW_REPEATS, _MOST_REPEATS = 0.05, 0.3
_LABELS_TRIED = 20
_NEARLY_A_YEAR = {Kind.DATES: 330 * DAY, Kind.RANKS: 50, Kind.NUMBERS: np.inf}  # ranks may count weeks
_BATCH_NAME = re.compile(r"(?i)(?<![a-z])(batch|lot|run)(?![a-z])")


def time_order(
    times: Times, names: list[Hashable], series: np.ndarray, rows: Neighbours
) -> tuple[np.ndarray, str]:
    """The rows by series and then by time, and a note if that needs one."""
    steps = rows.steps(times.keys)
    if (steps >= 0).all():
        has_cycles = times.in_cycle is not None
        return rows.order, "The times start again, so the rows keep their order." if has_cycles else ""
    if (steps <= 0).all():
        order, was = len(series) - 1 - np.argsort(series[::-1], kind="stable"), "newest first"
    elif _do_clocks_go_back(times, steps):
        return rows.order, "The clock goes back an hour, so the rows keep their order."
    elif doubt := _doubt(times, names, series, rows):
        raise ValueError(
            f"{_subject(names)} has no plain order: {doubt}. Write the times in full, as in 2024-01-31 17:00; "
            "sort the rows; or exclude the column to take the rows as they stand"
        )
    else:
        order, was = np.lexsort((times.keys, series)), "not in order"
    return order, f"The rows were {was}, and have been sorted by time."


def _subject(names: list[Hashable]) -> str:
    return f"column {names[0]!r}" if names else "the time"


def _doubt(times: Times, names: list[Hashable], series: np.ndarray, rows: Neighbours) -> str:
    """Why rows that seem out of order may be in order, under times that are not what they seem."""
    keys, steps = times.keys, rows.steps(times.keys)
    strays = _a_year_astray(times, rows)
    # A row that was only put in the wrong place fills its own gap in the calendar.
    if len(strays) and (_share_repeated(keys, series) or not are_regular(times)):
        return f"the rows are in order but for {frames.listed(list(strays + 1))} from the top, whose year may be wrong"
    if times.kind is Kind.DATES:
        if rows.direction(_with_day_and_month_swapped(keys)):
            return "the day and the month seem to be swapped in some rows"
        half_days = (steps < -6 * HOUR) & (steps > -12 * HOUR) & (keys % DAY // HOUR == 1)[rows.order]
        return "its hours seem to lack am and pm" if half_days[steps < 0].all() else ""
    is_a_date = times.kind is Kind.NUMBERS and re.search(r"(?i)(?<![a-z])date", str(names))
    spacing = np.diff(np.unique(keys))
    is_counter_or_clock = spacing.max() <= LONGEST_STEP * spacing.min() or is_epoch(keys)
    is_doubtful = not is_counter_or_clock and (is_a_date or starts_again(keys, rows).any())
    return "its numbers start again, and may be dates, times of day or short years" if is_doubtful else ""


def _a_year_astray(times: Times, rows: Neighbours) -> np.ndarray:
    """The rows that lie a year or more from their neighbours, if they alone are out of order."""
    steps = rows.steps(times.keys)
    forwards = np.sign(np.sign(steps).sum())
    step_in = np.where(rows.follows, forwards * steps, np.inf)  # the ends of a series have one neighbour
    step_out = np.append(step_in[1:], np.inf)
    is_far = np.minimum(abs(step_in), abs(step_out)) >= _NEARLY_A_YEAR[times.kind]
    breaks_order = (np.minimum(step_in, step_out) < 0) & (step_in + step_out > 0)
    strays = rows.order[is_far & breaks_order]
    return strays if len(strays) == np.sum(step_in < 0) else strays[:0]


def _with_day_and_month_swapped(keys: np.ndarray) -> np.ndarray:
    """Wherever they can be, as a spreadsheet does with dates of another country."""
    days = (keys // DAY).astype("datetime64[D]")
    months, years = days.astype("datetime64[M]"), days.astype("datetime64[Y]")
    day, month = (days - months).astype(int), (months - years).astype(int)
    swapped = (years + day.astype("timedelta64[M]")).astype("datetime64[D]") + month
    return keys + np.where(day < 12, (swapped - days).astype(float), 0) * DAY


def _do_clocks_go_back(times: Times, steps: np.ndarray) -> bool:
    falls = -steps[steps < 0]
    is_rare = len(falls) <= _FEW_REPEATS * len(steps)
    is_an_hour = (falls < HOUR) & (falls > max(HOUR - 2 * usual_step(times.keys), HOUR / 3))
    return bool(times.kind is Kind.DATES and is_rare and is_an_hour.all())


def check_one_row_a_time(times: Times, names: list[Hashable], series: np.ndarray, others: Columns) -> None:
    """Refuse a table with several rows for each time, and name the column that tells them apart."""
    written = times.keys if times.in_cycle is None else times.in_cycle
    if _share_repeated(written, series) <= _FEW_REPEATS:
        return
    label = next(
        (name for name in list(others)[:_LABELS_TRIED] if _parts(others[name], written, series)), None
    )
    rows = Neighbours(series)
    is_in_order = rows.direction(times.keys) or _do_clocks_go_back(times, rows.steps(times.keys))
    if label is None and is_in_order and _share_repeated(times.keys, series) <= _MOST_REPEATS:
        return
    by = "NAME" if label is None else repr(label)
    advice = f"Name the column that tells them apart: screen(table, by={by}), or jaxcp screen --by {by}"
    if label is None:
        advice += ". If the rows are one series, exclude the column of times"
    may_be_batches = times.kind is Kind.NUMBERS and (label is None or _BATCH_NAME.search(str(label)))
    if may_be_batches and FEWEST_POINTS <= np.sum(rows.steps(written) < 0) < len(written) / 4:
        advice += ". If the time starts again with each batch of one process, give it as --time with --reduce"
    raise ValueError(
        f"{_subject(names)} has several rows for one time, so the table may hold several series. {advice}"
    )


def _share_repeated(keys: np.ndarray, series: np.ndarray) -> float:
    """In the series where it is largest."""
    rows = Neighbours(series)
    order = rows.order if rows.direction(keys) else np.lexsort((keys, series))
    is_repeat = (np.diff(keys[order]) == 0) & (np.diff(series[order]) == 0)
    sizes = np.bincount(series)
    repeats = np.bincount(series[order][1:], is_repeat, len(sizes))
    return float((repeats / sizes.clip(FEWEST_POINTS * 2)).max(initial=0))


def _parts(column: frames.Column, keys: np.ndarray, series: np.ndarray) -> bool:
    """Whether a column of labels parts the rows into series with about one row a time."""
    if not isinstance(frames.as_list(frames.by_position(column)[:1])[0], Hashable):
        return False
    codes, labels = frames.factorize(column)
    if len(labels) * FEWEST_POINTS > len(keys):
        return False
    return _share_repeated(keys, frames.factorize(series * len(labels) + codes)[0]) <= _FEW_REPEATS
