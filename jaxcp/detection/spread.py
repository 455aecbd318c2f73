"""The size of a series' noise, and where it changes."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcp.base.arrays import take
from jaxcp.detection.medians import window_medians
from jaxcp.detection.stretches import best_of_each, earlier, later, running

_HALF_WIDTH = 3  # a spike spoils three neighbouring roughnesses, and their median must survive it
_MIDWAY = 0.5  # where a point lies between neighbours that share its time
_CAP = 4  # times that median
_SD_OF_MEAN_SIZE = 1.3  # √(π / 2) for Gaussian noise, and a little for the cap
_MIN_SIZE = 7  # points in a stretch
_FEW_POINTS = 10  # the sd of so many is doubled, as it may well have been picked for being low
_DEPENDENCE = 2.0  # neighbours share points, which multiplies the variance of their mean
_LEAST_DISPERSION = 0.5  # the squared coefficient of variation of a Gaussian's size is 0.57
_PENALTY_OFFSET = 2.0  # over 2 log n
_MOST_ROUNDS = 8
_BLUR = 3  # points by which a change of spread may be misplaced


class Spread(NamedTuple):
    """The noise's sd at each point, for a weight of 1."""

    sd: Array
    is_change: Array


def roughness(z: Array, time: Array, weights: Array, size: Array, resolution: Array) -> Array:
    """How far each point is from the line through its neighbours (Gasser, Sroka and Jennen-Steinmetz, 1986).

    It is scaled to the noise of one point, and capped so that steps and spikes barely count.
    """
    before, after = time - earlier(time), later(time) - time
    share = jnp.where(before + after > 0, after / (before + after), _MIDWAY).clip(0, 1)
    miss = share * (z - earlier(z)) + (1 - share) * (z - later(z))
    variance = 1 / weights + share**2 * earlier(1 / weights) + (1 - share) ** 2 * later(1 / weights)
    inner = jnp.minimum(jnp.arange(len(z), dtype="int32"), size - 2).clip(1)
    sizes = take(abs(miss) * lax.rsqrt(variance), inner)
    cap = jnp.maximum(_CAP * window_medians(sizes, size, _HALF_WIDTH, _HALF_WIDTH), resolution)
    return jnp.minimum(sizes, cap)


def find_spread(sizes: Array, size: Array, least_sd: Array) -> Spread:
    """Binary segmentation of `roughness`, by a gamma likelihood with each stretch's own dispersion."""
    index = jnp.arange(len(sizes), dtype="int32")
    sizes = sizes + least_sd / _SD_OF_MEAN_SIZE
    terms = jnp.stack([jnp.ones_like(sizes), sizes, sizes**2], 1)
    penalty = 2 * jnp.log(size.astype(sizes.dtype)) + _PENALTY_OFFSET

    def split(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        round_number, starts, _, _ = state
        onwards = running(jnp.add, terms, starts, reverse=True)
        before = jnp.where(starts[:, None], 0, earlier(running(jnp.add, terms, starts)))
        count, total, _ = (before + onwards).T

        def cost(sums: Array) -> Array:
            return 2 * sums[:, 0] * jnp.log(sums[:, 1] / sums[:, 0])

        def relative_squares(sums: Array) -> Array:
            return sums[:, 2] * (sums[:, 0] / sums[:, 1]) ** 2

        dispersion = (relative_squares(before) + relative_squares(onwards)) / count - 1
        dispersion = jnp.maximum(dispersion, _LEAST_DISPERSION)
        gain = (cost(before + onwards) - cost(before) - cost(onwards)) / (_DEPENDENCE * dispersion)
        has_room = (jnp.minimum(before[:, 0], onwards[:, 0]) >= _MIN_SIZE) & (index < size)
        is_new = best_of_each(jnp.where(has_room & (round_number < _MOST_ROUNDS), gain - penalty, 0), starts)
        caution = 1 + _FEW_POINTS * (1 / count - 1 / size)
        return round_number + 1, starts | is_new, is_new.any(), caution * total / count

    start = jnp.zeros_like(size), index == size, size > 0, sizes
    _, starts, _, mean_size = lax.while_loop(lambda state: state[2], split, start)
    # Near a change the larger spread is taken, since too small a one would invent steps.
    mean_size = jnp.where(index < size, mean_size, 0)
    largest_near = jnp.maximum(mean_size, jnp.maximum(earlier(mean_size, _BLUR), later(mean_size, _BLUR)))
    return Spread(jnp.where(index < size, _SD_OF_MEAN_SIZE * largest_near, 1), starts & (index < size))
