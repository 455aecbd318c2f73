"""Several channels that change together."""

import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxcp import scales
from jaxcp.backend.vectors import sum_over_channels
from jaxcp.base.pytrees import static
from jaxcp.base.types import Number
from jaxcp.costs.base import Cost, Mergeable, Part, Points
from jaxcp.costs.counts import Bernoulli, Poisson
from jaxcp.costs.gaussian import Mean, Rank
from jaxcp.costs.kernel import Kernel
from jaxcp.costs.levels import Level, weighted_mean
from jaxcp.costs.names import as_cost
from jaxcp.costs.parts import added

_EACH_PART = Part(count=None, weight=None, stats=0)  # type: ignore[arg-type]
_EACH_SERIES = Points(x=0, weight=None, time=None, covariates=None)  # type: ignore[arg-type]
_SPARSE_COSTS = Mean, Rank, Poisson, Bernoulli


def sparse_toll(num_channels: int) -> float:
    """The chi-squared gain that a channel must show to count: about the largest among this many quiet ones."""
    return 2 * math.log(num_channels)


class _Baseline(NamedTuple):
    """Each channel's mean over the whole series, and what it pays to leave that."""

    mean: Level
    toll: Array
    weight: Array  # of the whole series


class Channels(Mergeable):
    """A cost summed over channels that change together. Series are `[..., channels, n]`.

    A time at which any channel is missing is skipped, and the channels share their weights. A sum of squares
    takes the channels in the units that they come in, so divide each by its `noise_sd` first. `bic` and `robin`
    scale them themselves.

    Attributes:
        cost: Each channel's cost, or its name.
        sparse: Look for a change in a few of many channels, under the mean, rank, Poisson or Bernoulli cost.
            In each segment, a channel keeps its mean over the whole series, or pays to have its own: `2 log
            channels` times its noise's variance, times the share of the series that lies outside the segment.
            A single split then gains only what each channel gains above that toll.
    """

    cost: PyTree = "mean"  # once prepared, its fields have an entry for each channel
    sparse: bool = static(False)
    baseline: _Baseline | None = dataclasses.field(default=None, repr=False)

    has_channels: ClassVar = True

    def __post_init__(self) -> None:
        if isinstance(self.cost, str):
            object.__setattr__(self, "cost", as_cost(self.cost))
        if getattr(self.cost, "has_channels", False):
            raise ValueError(f"cost must describe one channel; use {type(self.cost).__name__} by itself")
        if self.sparse and isinstance(self.cost, Cost) and type(self.cost) not in _SPARSE_COSTS:
            raise ValueError("sparse must go with the mean, rank, Poisson or Bernoulli cost")

    @property
    def of_one_channel(self) -> Cost:
        return self.cost

    @property
    def most_raised_by_split(self) -> Number | None:
        if self.baseline is not None:
            return self.baseline.toll.sum()
        return self.cost.most_raised_by_split

    def count_parameters(self, num_channels: int, num_covariates: int) -> int:
        own = self.cost.count_parameters(1, num_covariates)
        return own if self.sparse or isinstance(self.cost, Kernel) else own * num_channels

    def steps_a_segment(self, num_channels: int, num_covariates: int) -> int:
        if isinstance(self.cost, Kernel):
            return self.cost.steps_a_segment(num_channels, num_covariates)
        return num_channels * self.cost.steps_a_segment(1, num_covariates)

    def _each(self, method: Callable[..., PyTree], in_axes: tuple[PyTree, ...], *args: PyTree) -> PyTree:
        """`method(a channel's cost, *args)`. `in_axes` says which axis of each argument runs over channels."""
        return jax.vmap(method, (0, *in_axes))(self.cost, *args)

    def prepared_with(self, points: Points) -> tuple[Self, Array]:
        if isinstance(self.cost, Kernel):
            return self.cost.prepared_with(points)  # type: ignore[return-value]
        each, y = jax.vmap(self.cost.prepared_with, (_EACH_SERIES,))(points)
        baseline = self._baseline(points._replace(x=y)) if self.sparse else None
        return dataclasses.replace(self, cost=each, baseline=baseline), y

    def _baseline(self, points: Points) -> _Baseline:
        def of_channel(points: Points) -> tuple[Level, Array]:
            mean = weighted_mean(self.cost.of_points(points).mean.value, points.weight)
            usual = scales.typical_weight(points.x, points.weight)
            noise = jnp.nan_to_num(scales.noise_of(points.x).variance) * usual
            return mean, self.cost.root_of_unit(jnp.sqrt(jax.lax.stop_gradient(noise)), usual, 1) ** 2

        mean, unit = jax.vmap(of_channel, (_EACH_SERIES,))(points)
        weight = jnp.sum(jnp.where((points.x == points.x).all(0), points.weight, 0))
        return _Baseline(mean, sparse_toll(len(points.x)) * unit, jnp.where(weight > 0, weight, 1))

    def empty(self) -> PyTree:
        return self.cost.empty()

    def add(self, stats: PyTree, x: Array, count: Array) -> PyTree:
        return self._each(added, (0, 0, None), stats, x, count)

    def of_points(self, points: Points) -> PyTree:
        def of_channel(cost: Mergeable, points: Points) -> PyTree:
            if cost.merges:
                return cost.of_points(points)
            return added(cost, None, points.x, jnp.zeros_like(points.x))

        return self._each(of_channel, (_EACH_SERIES,), points)

    def merge(self, earlier: Part, later: Part) -> PyTree:
        return self._each(type(self.cost).merge, (_EACH_PART, _EACH_PART), earlier, later)

    def score(self, stats: PyTree, count: Array) -> Array:
        return self.of_part(Part(count, count, stats))

    def of_part(self, part: Part) -> Array:
        costs = self._each(type(self.cost).of_part, (_EACH_PART,), part)
        if self.baseline is None:
            return sum_over_channels(costs)
        share_outside = jnp.maximum(1 - part.weight / self.baseline.weight, 0)

        def cheaper(cost: Mean | Poisson, part: Part, mean: Level, toll: Array) -> Array:
            return jnp.minimum(cost.misfit(part, mean), toll * share_outside)

        extra = self._each(cheaper, (_EACH_PART, 0, 0), part, self.baseline.mean, self.baseline.toll)
        return sum_over_channels(costs + extra)

    def gain(self, earlier: Part, later: Part) -> Array:
        if self.sparse:
            return super().gain(earlier, later)
        return sum_over_channels(self._each(type(self.cost).gain, (_EACH_PART, _EACH_PART), earlier, later))
