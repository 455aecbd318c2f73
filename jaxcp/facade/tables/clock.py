"""A series' times in steps, and the seasons that its calendar suggests."""

from typing import NamedTuple

import numpy as np

from jaxcp.detection.find_changes import USUAL_PERIODS
from jaxcp.facade.tables.times import DAY, HOUR, Kind, usual_step

_WEEK, _YEAR = 7 * DAY, 365.25 * DAY
_SHORTEST_MONTH = 28 * DAY
_MOST_TIED_SHARE = 0.1  # with more, the times label groups of rows
_WORKING_WEEK, _WORKING_YEAR = 5, 365.25 * 5 / 7
_FEWEST_WORKING_DAYS = 15
_MOST_SLIP = 0.25  # in steps, over a whole series


class Clock(NamedTuple):
    """When each row was taken, and the likely periods; both in the median step of time."""

    time: np.ndarray
    likely_periods: tuple[float, ...]


def clock_of(keys: np.ndarray, kind: Kind) -> Clock:
    """Rows count as evenly spaced where their times give only an order."""
    elapsed = np.maximum.accumulate(keys - keys[:1])  # it stands still while clocks go back
    steps = np.diff(elapsed)
    if kind is Kind.RANKS or not len(steps) or np.mean(steps == 0) > _MOST_TIED_SHARE:
        return Clock(np.arange(len(keys), dtype=np.float64), USUAL_PERIODS)
    spans: tuple[float, ...] = HOUR, DAY, _WEEK, _YEAR
    if kind is Kind.DATES and steps.min() >= _SHORTEST_MONTH - HOUR:
        elapsed, spans = np.round(elapsed / (_YEAR / 12)), (12,)
    step = usual_step(elapsed)
    if kind is Kind.NUMBERS:
        return Clock(elapsed / step, USUAL_PERIODS)
    if step == DAY and len(keys) >= _FEWEST_WORKING_DAYS:
        days = (keys[0] // DAY + np.round(elapsed / DAY)).astype("datetime64[D]")
        if np.is_busday(days).all():
            return Clock(np.busday_count(days[0], days).astype(np.float64), (_WORKING_WEEK, _WORKING_YEAR))
    meant = _without_jitter(step, elapsed[-1]) if DAY in spans else step
    return Clock(elapsed / step, tuple(span / meant for span in spans if span >= 2 * meant))


def _without_jitter(step: float, span: float) -> float:
    """A whole number of days, or an exact share of one, if it is nearly that. Such series can share a call."""
    exact = DAY * round(step / DAY) if step >= DAY else DAY / round(DAY / step)
    return exact if abs(exact - step) * span / step < _MOST_SLIP * step else step
