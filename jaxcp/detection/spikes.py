"""Tame lone spikes in `change_test`'s series and in its resamples. Series are packed, with time first."""

import jax.numpy as jnp
from jax import Array

from jaxcp.backend.vectors import plain_sum
from jaxcp.detection.taming import REACH
from jaxcp.scales import nearest_medians

_CAPPING_ROUNDS = 12
# The first estimate is a power mean of the squares, which spikes barely move, scaled up towards their mean.
_START_ROOT, _START_FACTOR = 16, 4
_MOSTLY_TIED = 4  # fewer than one point in this many moves


def spike_reach(z: Array, size: Array) -> Array:
    """How far one series' points may lie from their neighbours' median, by the noise in its differences."""
    squares = jnp.where(jnp.arange(1, len(z)) < size, jnp.diff(z) ** 2, 0)
    count = jnp.maximum(size - 1, 1)
    plain, num_moves = plain_sum(squares) / count, plain_sum(jnp.sign(squares))
    mean_root = plain_sum(squares ** (1 / _START_ROOT)) / jnp.maximum(num_moves, 1)
    variance = _START_FACTOR * mean_root**_START_ROOT
    for _ in range(_CAPPING_ROUNDS):  # each takes more out of steps and spikes
        variance = plain_sum(jnp.minimum(squares, REACH**2 * variance)) / count
    # Where nearly all neighbours tie, the few that don't are the noise.
    return REACH * jnp.sqrt(jnp.where(_MOSTLY_TIED * num_moves < size, plain, variance) / 2)


def clip_spikes(z: Array, size: Array, reach: Array) -> Array:
    """Pull each point to within `reach` of the median of the five around it, or of the nearest five."""
    median = nearest_medians(z, size)
    return jnp.clip(z, median - reach, median + reach)
