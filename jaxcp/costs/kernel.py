"""The kernel cost of Arlot, Celisse and Harchaoui (2019), which sees any change of distribution."""

import dataclasses
from functools import partial
from typing import ClassVar, NamedTuple, NoReturn, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp import scales
from jaxcp.backend.loops import sum_of_terms
from jaxcp.backend.vectors import channel_groups, sum_over_channels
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
        return self.distance_at(sum_over_channels((x - other) ** 2))

    def distance_at(self, squares: Array) -> Array:
        """The same, from their squared distance."""
        return 1 - exp_of_negative(-self.gamma * squares)

    def distances_back(self, points: Points, first: Array) -> Array:
        """Each point's weighted distances to the earlier points from `first[n, lanes]` on."""
        x, n = jnp.atleast_2d(points.x), len(first)
        weight = jnp.broadcast_to(points.weight, n)
        num_earlier = jnp.arange(n, dtype="int32")[:, None] - first
        channels, weights = jax.tree.map(partial(jnp.tile, reps=2), (channel_groups(x), weight))
        lagged, zeros = _Lagged(self, channels, weights, num_earlier), jnp.zeros_like(x, shape=first.shape)
        return weight[:, None] * sum_of_terms(_distances_at_lag, zeros, num_earlier.max(), n, lagged)


class _Lagged(NamedTuple):
    """A series twice over, so that each lag of it is one slice."""

    cost: Kernel
    channels: list[Array]
    weights: Array
    num_earlier: Array  # [n, lanes]: the points of each point's segment before it


def _distances_at_lag(index: Array, series: _Lagged) -> Array:
    n, lag = len(series.num_earlier), index + 1

    def earlier(values: Array) -> Array:
        return lax.dynamic_slice_in_dim(values, n - lag, n, -1, allow_negative_indices=False)

    squares = sum(sum_over_channels((group[:, :n] - earlier(group)) ** 2) for group in series.channels)
    terms = earlier(series.weights) * series.cost.distance_at(jnp.asarray(squares))
    return jnp.where(lag <= series.num_earlier, terms[:, None], 0)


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
    sample = y[:, (index * spacing).astype("int32")]
    is_observed, sample = (sample == sample).all(0), jnp.where(sample == sample, sample, 0)
    squares = ((sample[:, :, None] - sample[:, None]) ** 2).sum(0)
    is_pair = (index[:, None] < index) & is_observed[:, None] & is_observed & (squares > 0)
    typical = scales.median(jnp.where(is_pair, squares, jnp.nan).ravel())
    return jnp.where(typical > 0, 1 / jnp.where(typical > 0, typical, 1), jnp.nan)
