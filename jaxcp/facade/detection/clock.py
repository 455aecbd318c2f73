"""A table's times as numbers, and the seasons that its calendar suggests."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxcp.detection.find_changes import USUAL_PERIODS
from jaxcp.facade import frames
from jaxcp.facade.frames import Column

_HOUR = 3600.0
_DAY = 24 * _HOUR
_WEEK, _YEAR = 7 * _DAY, 365.25 * _DAY
_SHORTEST_MONTH = 28 * _DAY
_MOST_TIED_SHARE = 0.1  # with more, the times label groups of rows
_WORKING_WEEK, _WORKING_YEAR = 5, 365.25 * 5 / 7
_FEWEST_WORKING_DAYS = 15


class Clock(NamedTuple):
    """When each row was taken."""

    time: np.ndarray
    likely_periods: Sequence[float]  # in usual steps


def clock_of(times: Column | None, num_rows: int) -> Clock:
    """Rows count as evenly spaced where their labels are not times that rise."""
    by_row = Clock(np.arange(num_rows, dtype=np.float64), USUAL_PERIODS)
    if times is None:
        return by_row
    dates = frames.as_dates(times)
    numbers = frames.as_numbers(times) if dates is None else (dates - dates[0]) / np.timedelta64(1, "s")
    if numbers is None or numbers.ndim != 1:
        return by_row
    steps = np.diff(numbers)
    if not (steps >= 0).all() or np.mean(steps == 0) > _MOST_TIED_SHARE or not np.isfinite(numbers).all():
        return by_row
    if dates is None:
        return Clock(numbers.astype(np.float64), USUAL_PERIODS)

    step = float(np.median(steps[steps > 0]))
    if steps.min() >= _SHORTEST_MONTH - _HOUR:
        months = np.round(numbers / (_YEAR / 12))
        return Clock(months, _in_steps([12], float(np.median(np.diff(months)))))
    days = np.datetime64(dates[0], "D") + np.round(numbers / _DAY).astype(int).astype("timedelta64[D]")
    if step == _DAY and num_rows >= _FEWEST_WORKING_DAYS and np.is_busday(days).all():
        return Clock(np.busday_count(days[0], days).astype(np.float64), (_WORKING_WEEK, _WORKING_YEAR))
    return Clock(numbers, _in_steps([_HOUR, _DAY, _WEEK, _YEAR], step))


def _in_steps(spans: Sequence[float], step: float) -> list[float]:
    return [span / step for span in spans if span >= 2 * step]
