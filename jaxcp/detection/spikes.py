"""Tame lone spikes, and leave steps alone. Series are packed, with time first.

Both functions also take NumPy arrays, which they keep in float64.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxcp.scales import nearest_medians

REACH = 2.5  # in noise sds
_CAPPING_ROUNDS = 12


def spike_reach(z: Any, size: Any, total: Callable[[Any], Any] = np.sum) -> Any:
    """How far one series' points may lie from their neighbours' median, by the noise in its differences."""
    xp = z.__array_namespace__()
    squares = xp.where(xp.arange(1, len(z)) < size, xp.diff(z) ** 2, 0)
    count = xp.maximum(size - 1, 1)
    plain, num_moves = total(squares) / count, total(xp.sign(squares))
    # A start that spikes barely move.
    variance = 4 * (total(squares ** (1 / 16)) / xp.maximum(num_moves, 1)) ** 16
    for _ in range(_CAPPING_ROUNDS):  # each takes more out of steps and spikes
        variance = total(xp.minimum(squares, REACH**2 * variance)) / count
    # Where nearly all neighbours tie, the few that don't are the noise.
    return REACH * xp.sqrt(xp.where(4 * num_moves < size, plain, variance) / 2)


def clip_spikes(z: Any, size: Any, reach: Any) -> Any:
    """Pull each point to within `reach` of the median of the five around it, or of the nearest five."""
    median = nearest_medians(z, size)
    return z.__array_namespace__().clip(z, median - reach, median + reach)
