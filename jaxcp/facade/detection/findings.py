"""From a table to a question for the array functions, and from their answers to a report's words."""

import numpy as np

from jaxcp.detection.columns import Noise, Period, Question
from jaxcp.detection.deciding import SMALLEST_P_VALUE, Verdict
from jaxcp.facade.tables.clock import Clock


def question(clock: Clock, weights: np.ndarray, period: Period, noise: Noise, alpha: float) -> Question:
    """What to ask of rows with this clock."""
    return Question(clock.time, weights, period, clock.likely_periods, noise, alpha)


def verdict_of(code: int) -> str:
    """A `Verdict` in words."""
    return Verdict(int(code)).name.lower().replace("_", " ")


def relative(size: np.ndarray, level: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """A size as a share of a level; NaN where the level is not clearly above zero."""
    return size / np.where(level > sd, level, np.nan)


def format_p_value(p_value: float) -> str:
    """With "=", or with "≤" at its floor."""
    return f"{'≤' if p_value <= 1.01 * SMALLEST_P_VALUE else '='} {p_value:.2g}"
