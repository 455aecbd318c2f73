"""Costs of Gaussian segments, by the running mean and variance of Welford (1962)."""

import dataclasses
from typing import ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcp import scales
from jaxcp.backend.snapshots import revised
from jaxcp.base import checks
from jaxcp.base.special import compensated_add
from jaxcp.base.types import FROM_DATA, Number
from jaxcp.costs.base import Cost

_VARIANCE_FLOOR = 1e-3  # of the noise's variance
_QUIET_VARIANCE_FLOOR = (
    0.03  # of the variance of the quietest few points, which understates the noise's there
)


class MeanStats(NamedTuple):
    """Each total carries what rounding took from it, so neither a far level nor a long segment costs digits."""

    mean: Number = 0.0
    mean_lost: Number = 0.0
    squares: Number = 0.0  # about the mean
    squares_lost: Number = 0.0


class Mean(Cost):
    """The sum of squared deviations from the segment's mean."""

    in_squared_units: ClassVar = True
    ignores_level: ClassVar = True

    def empty(self) -> MeanStats:
        return MeanStats()

    def add(self, stats: MeanStats, x: Array, count: Array) -> MeanStats:
        mean, mean_lost, squares, squares_lost = stats
        mean = jnp.where(count == 0, x, mean)
        error = (x - mean) - mean_lost
        step = error / (count + 1)
        mean, mean_lost = compensated_add(mean, mean_lost, step)
        squares, squares_lost = compensated_add(squares, squares_lost, error * step * count)
        return MeanStats(mean, mean_lost, squares, squares_lost)

    def score(self, stats: MeanStats, count: Array) -> Array:
        return jnp.asarray(stats.squares)


class Rank(Mean):
    """`Mean` on the series' ranks, scaled to unit variance. No outlier can move it far."""

    in_squared_units: ClassVar = False
    ignores_level: ClassVar = True

    def prepared(self, y: Array) -> tuple[Self, Array]:
        ordered, is_observed = jnp.sort(y), y == y
        twice_rank = jnp.searchsorted(ordered, y, "left") + jnp.searchsorted(ordered, y, "right")
        uniform = twice_rank / jnp.maximum(is_observed.sum(), 1) - 1  # on (-1, 1), so of variance 1/3
        return self, jnp.where(is_observed, uniform * 3**0.5, y).astype(y.dtype)


class MeanVariance(Mean):
    """`count * log(variance)`: Gaussian, with a mean and a variance for each segment.

    Attributes:
        floor: The least variance, so that ties can't buy a segment. By default 0.001 of the noise's, and
            less where some stretch of the series is far quieter than the rest.
    """

    floor: Number = FROM_DATA

    in_squared_units: ClassVar = False
    ignores_level: ClassVar = True
    num_parameters: ClassVar = 2

    @staticmethod
    def null_inflation(count: np.ndarray) -> np.ndarray | float:
        return count / (count - 1)

    def prepared(self, y: Array) -> tuple[Self, Array]:
        floor = _default_floor(y) if self.floor is None else self.floor
        is_usable = checks.POSITIVE.holds(floor)
        with_floor = dataclasses.replace(self, floor=jnp.where(is_usable, floor, 1))
        return with_floor, jnp.where(is_usable, y, jnp.nan)

    def score(self, stats: MeanStats, count: Array) -> Array:
        variance = stats.squares / jnp.maximum(count, 1)
        # Under the floor this is the likelihood at the floor, which still favours the tighter segment.
        shortfall = jnp.minimum(variance / self.floor - 1, 0)
        return count * (jnp.log(jnp.maximum(variance, self.floor)) + shortfall)


def _default_floor(y: Array) -> Array:
    overall = _VARIANCE_FLOOR * scales.noise_variance(y)[0]
    quietest = _QUIET_VARIANCE_FLOOR * scales.quietest_variance(y)
    return revised(jnp.minimum(overall, quietest), "the least variance")


class Variance(MeanVariance):
    """The same, with the whole series' mean for every segment."""

    ignores_level: ClassVar = True
    num_parameters: ClassVar = 1

    @staticmethod
    def null_inflation(count: np.ndarray) -> np.ndarray | float:
        return 1 + 1 / (3 * count)

    def prepared(self, y: Array) -> tuple[Self, Array]:
        cost, y = super().prepared(y)
        moments = scales.moments(y)
        return cost, (y - moments.anchor) - moments.residual * moments.span

    def add(self, stats: MeanStats, x: Array, count: Array) -> MeanStats:
        squares, squares_lost = compensated_add(stats.squares, stats.squares_lost, x * x)
        return stats._replace(squares=squares, squares_lost=squares_lost)
