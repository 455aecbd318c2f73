"""Costs of counts: the deviances of Nelder and Wedderburn (1972)."""

from typing import ClassVar, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxcp.base.special import log1p
from jaxcp.costs.base import Mergeable, Part, Points
from jaxcp.costs.levels import Level, shares

_LEAST_RATIO = 1e-7 - 1  # keeps a logarithm finite


class CountStats(NamedTuple):
    """A segment's rate, and its deviance about that."""

    mean: Level
    deviance: Array


def _log_ratio(rate: Array, expected: Array, surplus: Array) -> Array:
    """`rate * log(rate / expected)`, from their difference, since the ratio of large counts has few digits."""
    return rate * log1p(jnp.maximum(surplus / jnp.where(expected > 0, expected, 1), _LEAST_RATIO))


class Poisson(Mergeable):
    """The Poisson deviance, `2 * sum(x * log(x / expected))`, for counts. A weight is a count's exposure."""

    in_squared_units: ClassVar = False
    is_pointwise: ClassVar = True
    split_never_raises: ClassVar = True

    def prepared(self, y: Array) -> tuple[Self, Array]:
        return self, jnp.where(y >= 0, y, jnp.nan)

    def of_points(self, points: Points) -> CountStats:
        return CountStats(Level.of(points.x / points.weight), jnp.zeros_like(points.x))

    def merge(self, earlier: Part, later: Part) -> CountStats:
        return CountStats(
            mean=earlier.stats.mean.merged(later.stats.mean, *shares(earlier, later)),
            deviance=earlier.stats.deviance + (later.stats.deviance + self._deviance_between(earlier, later)),
        )

    def score(self, stats: CountStats, count: Array) -> Array:
        return stats.deviance

    def gain(self, earlier: Part, later: Part) -> Array:
        return self._deviance_between(earlier, later)

    def misfit(self, part: Part, mean: Level) -> Array:
        """What a part costs more about another rate than about its own."""
        return 2 * part.weight * self._divergence(part.stats.mean, mean, part.stats.mean.above(mean))

    def _deviance_between(self, earlier: Part, later: Part) -> Array:
        before, after = earlier.stats.mean, later.stats.mean
        later_share, earlier_share = shares(earlier, later)
        rise, pooled = after.above(before), before.merged(after, later_share, earlier_share)
        of_earlier = earlier.weight * self._divergence(before, pooled, -rise * later_share)
        return 2 * (of_earlier + later.weight * self._divergence(after, pooled, rise * earlier_share))

    def _divergence(self, rate: Level, expected: Level, surplus: Array) -> Array:
        """Kullback and Leibler's, for one unit of weight."""
        return _log_ratio(rate.value, expected.value, surplus) - surplus


class Bernoulli(Poisson):
    """The binomial deviance, for zeros and ones. With weights, a point is the successes in that many trials."""

    def prepared_with(self, points: Points) -> tuple[Self, Array]:
        cost, successes = self.prepared(points.x)
        is_possible = (successes <= points.weight) & (successes == jnp.round(successes))
        return cost, jnp.where(is_possible, successes, jnp.nan)

    def _divergence(self, rate: Level, expected: Level, surplus: Array) -> Array:
        failures, expected_failures = ((1 - share.anchor) - share.offset for share in (rate, expected))
        return _log_ratio(rate.value, expected.value, surplus) + _log_ratio(
            failures, expected_failures, -surplus
        )
