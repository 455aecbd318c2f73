"""Put the rows of each series in time order, and refuse series that are mixed together."""

from collections.abc import Hashable

import numpy as np

from jaxcp.detection.preparing import FEWEST_POINTS
from jaxcp.facade.tables import frames
from jaxcp.facade.tables.roles import Columns
from jaxcp.facade.tables.times import HOUR, Kind, Neighbours, Times, usual_step

# Shares of rows that repeat a time. A few are normal; more need to be in order, with no column to explain them.
_FEW_REPEATS, _MOST_REPEATS = 0.05, 0.3
_LABELS_TRIED = 20


def time_order(times: Times, series: np.ndarray, rows: Neighbours) -> tuple[np.ndarray, str]:
    """The rows by series and then by time, and a note if that needs one."""
    steps = rows.steps(times.keys)
    if (steps >= 0).all():
        return (
            rows.order,
            "" if times.in_cycle is None else "The times start again, so the rows keep their order.",
        )
    if (steps <= 0).all():
        order, was = len(series) - 1 - np.argsort(series[::-1], kind="stable"), "newest first"
    elif _do_clocks_go_back(times, steps):
        return rows.order, "The clock goes back an hour, so the rows keep their order."
    else:
        order, was = np.lexsort((times.keys, series)), "not in order"
    return order, f"The rows were {was}, and have been sorted by time."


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
    if times.kind is Kind.NUMBERS and FEWEST_POINTS <= np.sum(rows.steps(written) < 0) < len(written) / 4:
        advice += ". If the time starts again with each batch of one process, give it as --time with --reduce"
    subject = f"column {names[0]!r}" if names else "the time"
    raise ValueError(
        f"{subject} has several rows for one time, so the table may hold several series. {advice}"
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
