"""The stretches of periods that a shock might occupy."""

from typing import NamedTuple

import numpy as np

_PASSING_DISCOUNT = 0.85  # passing shocks have many more shapes than lasting ones, and would drown them


class Windows(NamedTuple):
    """Every lasting shock, and passing ones on a grid that coarsens with their length."""

    inside: np.ndarray  # [periods, windows]
    discount: np.ndarray  # [windows]: multiplies a standardised step

    @property
    def contrast(self) -> np.ndarray:
        """`[periods, windows]`: inside minus outside, of unit length."""
        centred = self.inside - self.inside.mean(0)
        return centred / np.linalg.norm(centred, axis=0)

    @property
    def shorter_side(self) -> np.ndarray:
        """The number of periods inside the window or outside it, whichever is less."""
        length = self.inside.sum(0)
        return np.minimum(length, len(self.inside) - length)

    @property
    def isolates_a_period(self) -> np.ndarray:
        """Whether one period is alone inside the window, or outside it, so that an outlier fits it."""
        return self.shorter_side == 1


def windows(num_periods: int, shortest_passing: int = 1) -> Windows:
    """The windows of a wave. None starts with the wave, since its complement stands for it."""
    pairs = [(start, num_periods) for start in range(1, num_periods)]
    length = shortest_passing
    while length < num_periods - 1:
        pairs += [(start, start + length) for start in range(1, num_periods - length, max(1, length // 4))]
        length += max(1, length // 3)
    start, end = np.array(pairs).T
    time = np.arange(num_periods)[:, None]
    return Windows((time >= start) & (time < end), np.where(end == num_periods, 1, _PASSING_DISCOUNT))
