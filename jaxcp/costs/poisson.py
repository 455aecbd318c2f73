"""The cost of counts: the deviance of Nelder and Wedderburn (1972)."""

from typing import ClassVar, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxcp.base.special import compensated_add
from jaxcp.base.types import Number
from jaxcp.costs.base import Cost

_LEAST_RATIO = 1e-7 - 1  # keeps a logarithm finite


class CountStats(NamedTuple):
    """Each total carries what rounding took from it."""

    mean: Number = 0.0
    mean_lost: Number = 0.0
    deviance: Number = 0.0
    deviance_lost: Number = 0.0


class Poisson(Cost):
    """The Poisson deviance, `2 * sum(x * log(x / mean))`, for counts."""

    in_squared_units: ClassVar = False

    def prepared(self, y: Array) -> tuple[Self, Array]:
        return self, jnp.where(y >= 0, y, jnp.nan)

    def empty(self) -> CountStats:
        return CountStats()

    def add(self, stats: CountStats, x: Array, count: Array) -> CountStats:
        step = ((x - stats.mean) - stats.mean_lost) / (count + 1)
        mean, mean_lost = compensated_add(stats.mean, stats.mean_lost, step)
        of_new_point = _divergence(x, mean, step * count)
        of_earlier_points = count * _divergence(stats.mean, mean, -step)
        increase = 2 * (of_new_point + of_earlier_points)
        return CountStats(mean, mean_lost, *compensated_add(stats.deviance, stats.deviance_lost, increase))

    def score(self, stats: CountStats, count: Array) -> Array:
        return jnp.asarray(stats.deviance)


def _divergence(value: Number, mean: Array, difference: Array) -> Array:
    """`value * log(value / mean) - difference`, which would cancel for large counts if taken as written."""
    ratio = jnp.where(value > 0, difference / jnp.where(mean > 0, mean, 1), 0)
    return value * jnp.log1p(jnp.maximum(ratio, _LEAST_RATIO)) - difference
