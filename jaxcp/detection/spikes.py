"""Tame lone spikes, and leave steps alone. Series are packed, with time first.

Both functions also take NumPy arrays, which they keep in float64.
"""

from collections.abc import Callable

import numpy as np
from jax import Array

from jaxcp.base.types import AnyArray
from jaxcp.scales import nearest_medians

REACH = 2.5  # in noise sds
_CAPPING_ROUNDS = 12
# The first estimate is a power mean of the squares, which spikes barely move, scaled up towards their mean.
_START_ROOT, _START_FACTOR = 16, 4
_MOSTLY_TIED = 4  # fewer than one point in this many moves


def spike_reach(z: AnyArray, size: Array | int, total: Callable[[AnyArray], AnyArray] = np.sum) -> AnyArray:
    """How far one series' points may lie from their neighbours' median, by the noise in its differences."""
    xp = z.__array_namespace__()
    squares = xp.where(xp.arange(1, len(z)) < size, xp.diff(z) ** 2, 0)
    count = xp.maximum(size - 1, 1)
    plain, num_moves = total(squares) / count, total(xp.sign(squares))
    mean_root = total(squares ** (1 / _START_ROOT)) / xp.maximum(num_moves, 1)
    variance = _START_FACTOR * mean_root**_START_ROOT
    for _ in range(_CAPPING_ROUNDS):  # each takes more out of steps and spikes
        variance = total(xp.minimum(squares, REACH**2 * variance)) / count
    # Where nearly all neighbours tie, the few that don't are the noise.
    return REACH * xp.sqrt(xp.where(_MOSTLY_TIED * num_moves < size, plain, variance) / 2)


def clip_spikes(z: AnyArray, size: Array | int, reach: AnyArray | float) -> AnyArray:
    """Pull each point to within `reach` of the median of the five around it, or of the nearest five."""
    median = nearest_medians(z, size)
    return z.__array_namespace__().clip(z, median - reach, median + reach)
