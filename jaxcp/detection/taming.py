"""Pull a packed series' spikes in, and leave its steps and its shocks alone."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcp import scales
from jaxcp.base.arrays import take
from jaxcp.detection.medians import mean_where, window_medians, window_middles
from jaxcp.detection.stretches import earlier

REACH = 2.5  # in noise sds
_OUTLIER_REACHES = 2
_NARROWEST, _WIDEST = 2, 8  # points on each side, in the running median
_MOST_SHARE_OF_WINDOW = 5  # one side of it is at most the series' length over this
_CHANCE_OF_A_CLUSTER = 0.03  # that outliers are the majority in some window
_ECHO_OFFSETS = -3, 2, 10  # the medians before a shock, just after it, and once it has died away
_ECHO = 3  # how far a shock may stand above the median just after it
_MOST_MOVE = 3.5  # times the mean move
_TAILS_OF_STEPS = 4  # over the length; what a real step adds to the weight of the tails
_SKEWNESS_OF_TAILS = 10
_MOST_TAIL_WEIGHT = 1 / 2
_GAUSSIAN_RATIO = math.pi / 2  # of the mean square to the squared mean size
_NO_NOISE = 1e-3  # in reaches; the least that a moment of the noise is taken to be
_SKEWNESS_BY_CHANCE = 4  # over the root of the length


class Tamed(NamedTuple):
    """A series without spikes."""

    calm: Array
    is_outlier: Array
    heaviness: Array  # the skewness of the noise that is left, or its heavy tails on that scale, beyond doubt
    min_size: Array  # of a segment; fewer points could be a chance cluster of outliers


def tame(z: Array, reach: Array, size: Array) -> Tamed:
    """Pull each point to within `reach` of a running median.

    Where outliers are so common that they would cluster by chance, the median is of more points.
    """
    index = jnp.arange(len(z), dtype="int32")
    is_inside = index < size
    reach_of_moves = jnp.hypot(reach, earlier(reach)) / math.sqrt(2)
    # A median is only as precise as most of its points, so it must not drag a more precise one.
    reach = jnp.maximum(reach, scales.nearest_medians(reach, size))

    def deviation(medians: Array, half_width: Array | int) -> tuple[Array, Array]:
        away = jnp.where(is_inside, z - medians, 0)
        # Neither the end of a steep stretch nor a shock that dies away is a spike.
        mirrored = 2 * window_middles(len(z), size, half_width) - index
        rise_to_end = abs(medians - take(medians, mirrored.clip(0, size - 1)))
        before, soon, after = (take(medians, (index + offset).clip(0, size - 1)) for offset in _ECHO_OFFSETS)
        echo = jnp.minimum(jnp.sign(away) * (soon - before), jnp.sign(away) * (soon - after))
        return away, reach + rise_to_end + _ECHO * (echo - reach / _ECHO).clip(0)

    away, allowed = deviation(scales.nearest_medians(z, size), _NARROWEST)
    is_far = abs(away) > _OUTLIER_REACHES * allowed
    rate = jnp.maximum((is_far & (away > 0)).sum(), (is_far & (away < 0)).sum()) / size
    half_width = jnp.minimum(_half_width_for(rate, size), size // _MOST_SHARE_OF_WINDOW).clip(_NARROWEST)

    medians = window_medians(z, size, half_width, _WIDEST)
    away, allowed = deviation(medians, half_width)
    calm = jnp.where(is_inside, z.clip(medians - allowed, medians + allowed), 0)
    skewness = _skewness((calm - medians) / reach, is_inside) - _SKEWNESS_BY_CHANCE / jnp.sqrt(size)
    moves = (calm - earlier(calm)) / reach_of_moves
    tails = _tail_weight(moves, is_inside.at[0].set(False)) - _TAILS_OF_STEPS / size
    heaviness = jnp.maximum(skewness, _SKEWNESS_OF_TAILS * tails).clip(0)
    return Tamed(calm, abs(away) > _OUTLIER_REACHES * allowed, heaviness, min_size=half_width + 1)


def _half_width_for(outlier_rate: Array, size: Array) -> Array:
    majorities = np.arange(_NARROWEST, _WIDEST) + 1
    ways = np.array([math.comb(2 * majority - 1, majority) for majority in majorities], "float32")
    is_too_narrow = size * ways * outlier_rate**majorities > _CHANCE_OF_A_CLUSTER
    return _NARROWEST + is_too_narrow.sum(dtype="int32")


def _skewness(noise: Array, is_inside: Array) -> Array:
    noise = noise - mean_where(noise, is_inside)
    return abs(mean_where(noise**3, is_inside)) / mean_where(noise**2, is_inside).clip(_NO_NOISE) ** (3 / 2)


def _tail_weight(moves: Array, has_moved: Array) -> Array:
    """By how much the mean square exceeds that of Gaussian moves of the same mean size."""
    sizes = jnp.minimum(abs(moves), _MOST_MOVE * mean_where(abs(moves), has_moved))
    ratio = mean_where(sizes**2, has_moved) / mean_where(sizes, has_moved).clip(_NO_NOISE) ** 2
    return (ratio / _GAUSSIAN_RATIO - 1).clip(max=_MOST_TAIL_WEIGHT)
