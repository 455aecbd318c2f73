"""The kernel cost of Arlot, Celisse and Harchaoui (2019), which sees any change of distribution."""

import dataclasses
from typing import ClassVar, NoReturn, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxcp import scales
from jaxcp.backend.vectors import sum_over_channels
from jaxcp.base import checks
from jaxcp.base.special import exp_of_negative
from jaxcp.base.types import FROM_DATA, Number
from jaxcp.costs.base import Cost, Mergeable, Part, Points

_SAMPLED_POINTS = 256  # for the default gamma
_NULL_GAIN = 0.3  # about the largest eigenvalue of the centred kernel, at the default gamma
_NULL_GAIN_DECAY = 0.35  # with the number of channels; both were chosen by simulation


class Kernel(Cost):
    """The mean cost in the feature space of the kernel `exp(-gamma * |x - x'|²)`.

    Inside `Channels` it is one kernel of all the channels together.

    Attributes:
        gamma: By default one over the median squared distance between points that differ, among up to 256
            evenly spaced ones.
    """

    gamma: Number = FROM_DATA

    in_squared_units: ClassVar = False
    ignores_level: ClassVar = True
    split_never_raises: ClassVar = True
    takes_weights: ClassVar = True

    def empty(self) -> NoReturn:
        raise ValueError("cost Kernel needs every pair of points, so it has no `empty` or `add`")

    def add(self, stats: Array, x: Array, count: Array) -> NoReturn:
        self.empty()

    def score(self, stats: Array, count: Array) -> Array:
        return 2 * stats / count

    def of_part(self, part: Part) -> Array:
        """A part's statistic is the weighted sum of `distance` over its pairs."""
        return self.score(part.stats, part.weight)

    def steps_a_segment(self, num_channels: int, num_covariates: int) -> int:
        return 3 + num_channels // 4

    def root_of_unit(self, scale: Array, typical_weight: Number, num_channels: int) -> Array:
        return jnp.sqrt(_NULL_GAIN * num_channels**-_NULL_GAIN_DECAY * typical_weight) + jnp.zeros_like(scale)

    def prepared(self, y: Array) -> tuple[Self, Array]:
        gamma = _median_heuristic(jnp.atleast_2d(y)) if self.gamma is None else self.gamma
        is_usable = checks.POSITIVE.holds(gamma)
        with_gamma = dataclasses.replace(self, gamma=jnp.where(is_usable, gamma, 1).astype(y.dtype))
        return with_gamma, jnp.where(is_usable, y, jnp.nan)

    def distance(self, x: Array, other: Array) -> Array:
        """Half the squared distance in the feature space, between points with channels first."""
        return 1 - exp_of_negative(-self.gamma * sum_over_channels((x - other) ** 2))

    def distances_back(self, points: Points, first: Array) -> Array:
        """Each point's weighted distances to the earlier points from `first[n, lanes]` on."""
        x, n = jnp.atleast_2d(points.x), len(first)
        weight = jnp.broadcast_to(points.weight, n)
        num_earlier = jnp.arange(n, dtype="int32")[:, None] - first
        padded = [jnp.concatenate([values, values], -1) for values in (x, weight)]

        def add_lag(lag: Array, totals: Array) -> Array:
            earlier, its_weight = (lax.dynamic_slice_in_dim(values, n - lag, n, -1) for values in padded)
            terms = its_weight * self.distance(x, earlier)
            return totals + jnp.where(lag <= num_earlier, terms[:, None], 0)

        zeros = jnp.zeros_like(x, shape=first.shape)
        return weight[:, None] * lax.fori_loop(1, num_earlier.max() + 1, add_lag, zeros)


class PairTotals(Mergeable):
    """Adds up `Kernel.distances_back` along a segment."""

    def of_points(self, points: Points) -> Array:
        return points.x

    def merge(self, earlier: Part, later: Part) -> Array:
        return earlier.stats + later.stats

    score, of_part = Kernel.score, Kernel.of_part


def _median_heuristic(y: Array) -> Array:
    size = jnp.sum((y == y).all(0), dtype="int32")
    index = jnp.arange(min(y.shape[-1], _SAMPLED_POINTS), dtype="int32")
    spacing = jnp.maximum(size / _SAMPLED_POINTS, 1)
    sample = lax.stop_gradient(y[:, (index * spacing).astype("int32")])
    squares = ((sample[:, :, None] - sample[:, None]) ** 2).sum(0)
    squares = jnp.where((index[:, None] < index) & (squares > 0), squares, jnp.nan)
    return 1 / scales.median(squares.ravel())
