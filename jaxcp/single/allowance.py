"""How far a threshold must rise when a change may move more parameters than one.

With no change, the gain of each split is about chi-squared, with a degree of freedom for each parameter. The
chance that the largest gain crosses a level follows from that of an Ornstein–Uhlenbeck process, with
Siegmund's (1985) correction for discrete time. The allowance keeps that chance where `2 log n` puts it for one mean.
"""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcp.costs import Cost

_LENGTHS = np.geomspace(8, 2**24, 43)
_MIN_SIZES = np.array([2, 3, 4, 5, 6, 8, 12, 20, 40, 100])
_NUM_PLACES = 48  # of splits, on a grid that is densest at the ends
_BISECTIONS = 24
_MEAN_OVERSHOOT = 0.583  # of a Gaussian random walk
_JOINING_TERM = 2.4  # makes the two forms of ν meet at 2

_FOR_SEVERAL_CHANNELS = 0.62  # chosen by simulation

Inflation = Callable[[np.ndarray], np.ndarray | float]


def sparse_allowance(num_channels: int) -> float:
    """The same for `Channels(sparse=True)`. Its toll pays for the choice of one channel, and this for several."""
    return _FOR_SEVERAL_CHANNELS * math.log(num_channels)


def allowance(cost: Cost, freedom: int, num_channels: int, n: Array, min_size: Array | int) -> Array:
    """What to add to a threshold for the mean, on series of `n` points, if `freedom` parameters may change."""
    by_min_size = _table(freedom, num_channels, type(cost.of_one_channel).null_inflation)
    row = jnp.searchsorted(_MIN_SIZES[1:], min_size, side="right", method="compare_all")
    # Hat functions interpolate between the lengths with no search.
    place = jnp.log(n / _LENGTHS[0]) / math.log(_LENGTHS[1] / _LENGTHS[0])
    distance = abs(jnp.clip(place, 0, len(_LENGTHS) - 1)[..., None] - jnp.arange(len(_LENGTHS)))
    return jnp.sum(jnp.maximum(1 - distance, 0) * jnp.asarray(by_min_size, n.dtype)[row], -1)


@functools.cache
def _table(freedom: int, num_channels: int, null_inflation: Callable[..., np.ndarray | float]) -> np.ndarray:
    """The allowance for each of `_MIN_SIZES` and `_LENGTHS`."""
    inflation = functools.partial(null_inflation, num_channels=num_channels)
    n = _LENGTHS[None, :, None]
    min_size = np.minimum(_MIN_SIZES[:, None, None], n / 2)
    for_the_mean = 2 * np.log(n)
    wanted = _log_crossing_chance(for_the_mean, n, min_size, 1, lambda count: 1.0)
    low, high = np.maximum(for_the_mean, freedom), 4 * (for_the_mean + freedom) + 40
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        is_too_low = _log_crossing_chance(middle, n, min_size, freedom, inflation) > wanted
        low, high = np.where(is_too_low, middle, low), np.where(is_too_low, high, middle)
    return (low - for_the_mean)[..., 0]


def _log_crossing_chance(
    level: np.ndarray, n: np.ndarray, min_size: np.ndarray, freedom: int, inflation: Inflation
) -> np.ndarray:
    """That some split gains more than `level`. Splits run along the last axis, over half the series."""
    log_span = np.log(n / 2 / min_size)
    before = min_size * np.exp(log_span * (np.arange(_NUM_PLACES) + 0.5) / _NUM_PLACES)
    num_splits = 2 * before * log_span / _NUM_PLACES

    def chi_squared_at(before: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The level on the chi-squared scale, and the density there."""
        bartlett = inflation(before) + inflation(n - before) - inflation(n)
        x = np.maximum(level / bartlett, freedom + 1e-3)
        half = freedom / 2
        return x, np.exp((half - 1) * np.log(x / 2) - x / 2 - math.lgamma(half)) / 2

    x, density = chi_squared_at(before)
    decorrelation = 1 / before + 1 / (n - before)
    overshoot = _overshoot_factor((x - freedom) * np.sqrt(decorrelation / x))
    crossings = (num_splits * density * (x - freedom) * decorrelation * overshoot).sum(-1, keepdims=True)
    x, density = chi_squared_at(min_size)
    starts_above = 2 * density * x / (x - freedom + 2)
    return np.log(crossings + starts_above + 1e-300)


def _overshoot_factor(x: np.ndarray) -> np.ndarray:
    """Siegmund's ν: the share of a continuous process's crossings that a discrete one shows."""
    return np.where(x < 2, np.exp(-_MEAN_OVERSHOOT * x), 2 / (x * x + _JOINING_TERM))
