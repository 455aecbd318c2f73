"""Costs of Gaussian segments on one channel. A weight is a point's precision."""

import dataclasses
from typing import ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcp import scales
from jaxcp.backend.snapshots import revised
from jaxcp.base import checks
from jaxcp.base.special import log
from jaxcp.base.types import FROM_DATA, Number
from jaxcp.costs.base import Mergeable, Part, Points
from jaxcp.costs.levels import Level, contrast_weight, less_weighted_mean, shares

_VARIANCE_FLOOR = 1e-3  # of the noise's variance
_QUIET_VARIANCE_FLOOR = 0.03  # of the variance of the quietest few points, which understates the noise's


class MeanStats(NamedTuple):
    """A segment's mean, and its sum of squares about that."""

    mean: Level
    squares: Array


def squares_between(earlier: Part, later: Part) -> Array:
    """The sum of squares that the gap between two parts' means adds to theirs."""
    return contrast_weight(earlier, later) * later.stats.mean.above(earlier.stats.mean) ** 2


class Mean(Mergeable):
    """The sum of squared deviations from the segment's mean."""

    in_squared_units: ClassVar = True
    is_pointwise: ClassVar = True
    ignores_level: ClassVar = True
    split_never_raises: ClassVar = True

    def of_points(self, points: Points) -> MeanStats:
        return MeanStats(Level.of(points.x), jnp.zeros_like(points.x))

    def merge(self, earlier: Part, later: Part) -> MeanStats:
        return MeanStats(
            mean=earlier.stats.mean.merged(later.stats.mean, *shares(earlier, later)),
            squares=earlier.stats.squares + (later.stats.squares + squares_between(earlier, later)),
        )

    def score(self, stats: MeanStats, count: Array) -> Array:
        return stats.squares

    def gain(self, earlier: Part, later: Part) -> Array:
        return squares_between(earlier, later)

    def misfit(self, part: Part, mean: Level) -> Array:
        """What a part costs more about another mean than about its own."""
        return part.weight * part.stats.mean.above(mean) ** 2


class Rank(Mean):
    """`Mean` on the series' ranks, scaled to unit variance. No outlier can move it far."""

    in_squared_units: ClassVar = False
    ignores_level: ClassVar = True

    def prepared(self, y: Array) -> tuple[Self, Array]:
        ordered, is_observed = jnp.sort(y), y == y
        twice_rank = jnp.searchsorted(ordered, y, "left") + jnp.searchsorted(ordered, y, "right")
        uniform = twice_rank / jnp.maximum(is_observed.sum(), 1) - 1  # on (-1, 1), so of variance 1/3
        return self, jnp.where(is_observed, uniform * 3**0.5, y).astype(y.dtype)

    def root_of_unit(self, scale: Array, typical_weight: Number, num_channels: int) -> Array:
        return jnp.sqrt(typical_weight) + jnp.zeros_like(scale)


class MeanVariance(Mean):
    """`count * log(variance)`: Gaussian, with a mean and a variance for each segment.

    Attributes:
        floor: The least variance, so that ties can't buy a segment. By default 0.001 of the noise's, and
            less where some stretch of the series is far quieter than the rest.
    """

    floor: Number = FROM_DATA

    in_squared_units: ClassVar = False
    ignores_level: ClassVar = True
    split_never_raises: ClassVar = True
    num_parameters: ClassVar = 2

    @staticmethod
    def null_inflation(count: np.ndarray, num_channels: int) -> np.ndarray | float:
        return count / (count - 1)

    def prepared(self, y: Array) -> tuple[Self, Array]:
        floor = _default_floor(y) if self.floor is None else self.floor
        is_usable = checks.POSITIVE.holds(floor)
        with_floor = dataclasses.replace(self, floor=jnp.where(is_usable, floor, 1))
        return with_floor, jnp.where(is_usable, y, jnp.nan)

    def prepared_with(self, points: Points) -> tuple[Self, Array]:
        cost, y = self.prepared(points.x)
        if self.floor is not None:
            return cost, y
        return dataclasses.replace(cost, floor=cost.floor * scales.typical_weight(points.x, points.weight)), y

    def _floored(self, stats: MeanStats, count: Array) -> tuple[Array, Array]:
        """The variance, raised to the floor; and what the likelihood there still gives a tighter segment."""
        variance = stats.squares / jnp.maximum(count, 1)
        return jnp.maximum(variance, self.floor), count * jnp.minimum(variance * (1 / self.floor) - 1, 0)

    def score(self, stats: MeanStats, count: Array) -> Array:
        variance, shortfall = self._floored(stats, count)
        return count * log(variance) + shortfall

    def gain(self, earlier: Part, later: Part) -> Array:
        # In ratios, neither the unit nor a long earlier part costs digits.
        whole = self.joined(earlier, later)
        (before, short_before), (after, short_after), (variance, shortfall) = (
            self._floored(part.stats, part.count) for part in (earlier, later, whole)
        )
        at_one_variance = whole.count * log(variance * (1 / before)) + later.count * (
            log(before) - log(after)
        )
        return at_one_variance + (shortfall - short_before - short_after)


def _default_floor(y: Array) -> Array:
    overall = _VARIANCE_FLOOR * scales.noise_of(y).variance
    quietest = _QUIET_VARIANCE_FLOOR * scales.quietest_variance(y)
    return revised(jnp.minimum(overall, quietest), "the least variance")


class Variance(MeanVariance):
    """The same, with the whole series' mean for every segment."""

    ignores_level: ClassVar = True
    split_never_raises: ClassVar = True
    is_pointwise: ClassVar = True
    num_parameters: ClassVar = 1

    @staticmethod
    def null_inflation(count: np.ndarray, num_channels: int) -> np.ndarray | float:
        return 1 + 1 / (3 * count)

    def prepared_with(self, points: Points) -> tuple[Self, Array]:
        cost, y = super().prepared_with(points)
        return cost, less_weighted_mean(y, points.weight)

    def of_points(self, points: Points) -> MeanStats:
        return MeanStats(Level.of(jnp.zeros_like(points.x)), points.weight * points.x**2)

    def merge(self, earlier: Part, later: Part) -> MeanStats:
        squares = earlier.stats.squares + later.stats.squares
        return MeanStats(Level.of(jnp.zeros_like(squares)), squares)

    gain = MeanVariance.gain
