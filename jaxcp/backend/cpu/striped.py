"""Step through one long series as `y[steps, lanes]`, with a stretch of its time in each vector lane."""

import math
from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxcp.backend import tuning, walks
from jaxcp.backend.cpu.fusion import is_fusing
from jaxcp.backend.cpu.sequential import Sequential
from jaxcp.backend.reductions import Reduction, Score, Terms
from jaxcp.base.arrays import filled


def as_stripes(series: Array) -> Array:
    """Filled up with missing values. An odd stride keeps the lanes from evicting each other from the cache."""
    lanes = tuning.LANES * math.ceil(len(series) / (tuning.LANES * tuning.LONGEST_SEQUENTIAL))
    steps = tuning.UNROLL * (math.ceil(len(series) / (lanes * tuning.UNROLL)) | 1)
    if is_fusing():
        padded = jnp.pad(series, (0, steps * lanes - len(series)), constant_values=jnp.nan)
        return padded.reshape(lanes, steps).T
    # Later releases of XLA would test every index of that, so the whole stretches are copied apart.
    num_whole, rest = divmod(len(series), steps)
    whole = series[: num_whole * steps].reshape(num_whole, steps).T
    stripes = lax.dynamic_update_slice(filled(series, jnp.nan, (steps, lanes)), whole, (0, 0))
    if not rest:
        return stripes
    return lax.dynamic_update_slice(stripes, series[num_whole * steps :, None], (0, num_whole))


_sums_after_each_lane = partial(walks.sums_after_stretches, Sequential.reduce)


class Striped:
    """The operations of `Sequential`, which describes them."""

    @staticmethod
    def length(y: Array) -> int:
        return y.size

    @staticmethod
    def reduce(terms: Terms, reductions: Sequence[Reduction], y: Array) -> tuple[Array, ...]:
        by_lane = Sequential.reduce(terms, reductions, y)
        return tuple(reduction.whole(part).astype(part.dtype) for reduction, part in zip(reductions, by_lane))

    @staticmethod
    def scores(terms: Terms, score: Score, y: Array) -> Array:
        return walks.scores(terms, score, y, _sums_after_each_lane(terms, y)).T.ravel()

    @staticmethod
    def best(terms: Terms, score: Score, y: Array, slack: float) -> tuple[Array, Array]:
        by_lane = walks.best(terms, score, y, slack, _sums_after_each_lane(terms, y), unroll=tuning.UNROLL)
        return walks.best_of_stretches(*by_lane, len(y), slack)
