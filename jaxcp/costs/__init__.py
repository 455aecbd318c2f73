"""Costs of a segment: how badly one set of parameters fits its points."""

import abc
import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcp import scales
from jaxcp.backend.snapshots import revised
from jaxcp.base import checks
from jaxcp.base.pytrees import Pytree, withdraw_inherited
from jaxcp.base.special import compensated_add

_VARIANCE_FLOOR = 1e-3  # of the noise's variance
_QUIET_VARIANCE_FLOOR = (
    0.03  # of the variance of the quietest few points, which understates the noise's there
)


class Cost(Pytree):
    """A cost, as running statistics of one segment. Subclass it for your own; fields become pytree leaves.

    The methods must work elementwise, since many segments are updated at once, and the cost must not
    depend on the direction of time.
    """

    in_squared_units: ClassVar[bool | None] = None
    """True for a sum of squares, which statistics divide by the scale squared; false for a deviance, which
    needs no scale. `best_split`, `bic` and `robin` refuse a cost that does not say."""
    num_parameters: ClassVar[int] = 1
    """How many of a segment's parameters may change. The thresholds of `bic` and `robin` allow for them."""
    ignores_level: ClassVar[bool] = False
    """True if a constant added to the series changes no cost, so that float64 input can be centred. A
    subclass that redefines a method must say so again."""
    has_channels: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        withdraw_inherited(cls, "ignores_level", ("prepared", "empty", "add", "score"), default=False)
        super().__init_subclass__()

    @abc.abstractmethod
    def empty(self) -> Any:
        """The statistics of no points, as a pytree of floats."""

    @abc.abstractmethod
    def add(self, stats: Any, x: Array, count: Array) -> Any:
        """The statistics after one more point; `count` points came before it."""

    @abc.abstractmethod
    def score(self, stats: Any, count: Array) -> Array:
        """The cost of a segment of `count` points."""

    def prepared(self, y: Array) -> tuple[Self, Array]:
        """The cost and the values to use for one whole series, whose missing values are at the end.

        Make a value NaN to mark the series as impossible under this cost.
        """
        return self, y

    @staticmethod
    def null_inflation(count: np.ndarray) -> np.ndarray | float:
        """Bartlett's factor: with no change, how much more than chi-squared a segment this short gains."""
        return 1.0

    @property
    def of_one_channel(self) -> "Cost":
        """The cost that each channel gets."""
        return self


class Mean(Cost):
    """The sum of squared deviations from the segment's mean."""

    in_squared_units: ClassVar = True
    ignores_level: ClassVar = True

    def empty(self) -> Any:
        return 0.0, 0.0, 0.0, 0.0

    def add(self, stats: Any, x: Array, count: Array) -> Any:
        # Welford's update, with both totals compensated: neither a far level nor a long segment costs digits.
        mean, mean_lost, squares, squares_lost = stats
        mean = jnp.where(count == 0, x, mean)
        error = (x - mean) - mean_lost
        step = error / (count + 1)
        return *compensated_add(mean, mean_lost, step), *compensated_add(
            squares, squares_lost, error * step * count
        )

    def score(self, stats: Any, count: Array) -> Array:
        return stats[2]


class Rank(Mean):
    """`Mean` on the series' ranks, scaled to unit variance. No outlier can move it far."""

    in_squared_units: ClassVar = False
    ignores_level: ClassVar = True

    def prepared(self, y: Array) -> tuple[Self, Array]:
        ordered, count = jnp.sort(y), jnp.sum(y == y)
        twice_rank = jnp.searchsorted(ordered, y, "left") + jnp.searchsorted(ordered, y, "right")
        return self, jnp.where(y == y, (twice_rank / jnp.maximum(count, 1) - 1) * 3**0.5, y).astype(y.dtype)


class MeanVariance(Mean):
    """`count * log(variance)`: Gaussian, with a mean and a variance for each segment.

    Attributes:
        floor: The least variance, so that ties can't buy a segment. By default 0.001 of the noise's, and
            less where some stretch of the series is far quieter than the rest.
    """

    floor: Any = None

    in_squared_units: ClassVar = False
    ignores_level: ClassVar = True
    num_parameters: ClassVar = 2

    @staticmethod
    def null_inflation(count: np.ndarray) -> np.ndarray | float:
        return count / (count - 1)

    def prepared(self, y: Array) -> tuple[Self, Array]:
        floor = _default_floor(y) if self.floor is None else self.floor
        is_usable = checks.POSITIVE.holds(floor)
        return dataclasses.replace(self, floor=jnp.where(is_usable, floor, 1)), jnp.where(
            is_usable, y, jnp.nan
        )

    def score(self, stats: Any, count: Array) -> Array:
        variance = stats[2] / jnp.maximum(count, 1)
        return count * (
            jnp.log(jnp.maximum(variance, self.floor)) + jnp.minimum(variance / self.floor - 1, 0)
        )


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

    def add(self, stats: Any, x: Array, count: Array) -> Any:
        return *stats[:2], *compensated_add(stats[2], stats[3], x * x)


class Linear(Cost):
    """The sum of squared deviations from the segment's least-squares line. Time counts observed points."""

    in_squared_units: ClassVar = True
    ignores_level: ClassVar = True
    num_parameters: ClassVar = 2

    def empty(self) -> Any:
        return 0.0, 0.0, 0.0, 0.0, 0.0

    def add(self, stats: Any, x: Array, count: Array) -> Any:
        # The line is kept as its offset from the last point and its slope, which both stay small.
        last, offset, slope, squares, lost = stats
        error = jnp.where(count == 0, 0, (x - last) - offset - slope)
        weight = 1 / ((count + 1) * (count + 2))
        left = error * count * (count - 1) * weight
        return x + 0 * last, -left, slope + 6 * weight * error, *compensated_add(squares, lost, error * left)

    def score(self, stats: Any, count: Array) -> Array:
        return stats[3]


class Poisson(Cost):
    """The Poisson deviance, `2 * sum(x * log(x / mean))`, for counts."""

    in_squared_units: ClassVar = False

    def prepared(self, y: Array) -> tuple[Self, Array]:
        return self, jnp.where(y >= 0, y, jnp.nan)

    def empty(self) -> Any:
        return 0.0, 0.0, 0.0, 0.0

    def add(self, stats: Any, x: Array, count: Array) -> Any:
        mean, mean_lost, deviance, lost = stats
        step = ((x - mean) - mean_lost) / (count + 1)
        grown, grown_lost = compensated_add(mean, mean_lost, step)
        increase = _divergence(x, grown, step * count) + count * _divergence(mean, grown, -step)
        return grown, grown_lost, *compensated_add(deviance, lost, 2 * increase)

    def score(self, stats: Any, count: Array) -> Array:
        return stats[2]


def _divergence(value: Array, mean: Array, difference: Array) -> Array:
    """`value * log(value / mean) - difference`, which would cancel for large counts if taken as written."""
    ratio = jnp.where(value > 0, difference / jnp.where(mean > 0, mean, 1), 0)
    return value * jnp.log1p(jnp.maximum(ratio, 1e-7 - 1)) - difference


class Channels(Cost):
    """A cost summed over channels that change together. Series are `[..., channels, n]`.

    A time at which any channel is missing is skipped. A sum of squares takes the channels in the units
    that they come in, so divide each by its `noise_sd` first. `bic` and `robin` scale them themselves.
    """

    cost: Any = "mean"

    has_channels: ClassVar = True

    def __post_init__(self) -> None:
        if isinstance(self.cost, str):
            object.__setattr__(self, "cost", as_cost(self.cost))

    @property
    def of_one_channel(self) -> Cost:
        return self.cost

    def prepared(self, y: Array) -> tuple[Self, Array]:
        cost, y = jax.vmap(self.cost.prepared)(y)
        return dataclasses.replace(
            self, cost=[jax.tree.map(lambda a, i=i: a[i], cost) for i in range(len(y))]
        ), y

    def empty(self) -> Any:
        return [cost.empty() for cost in self.cost]

    def add(self, stats: Any, x: Array, count: Array) -> Any:
        return [cost.add(own, value, count) for cost, own, value in zip(self.cost, stats, x)]

    def score(self, stats: Any, count: Array) -> Array:
        return jnp.asarray(sum(cost.score(own, count) for cost, own in zip(self.cost, stats)))


_BY_NAME: dict[str, Any] = {
    "mean": Mean,
    "variance": Variance,
    "meanvar": MeanVariance,
    "linear": Linear,
    "poisson": Poisson,
    "rank": Rank,
}


def check_unit_is_declared(cost: Cost) -> None:
    """Refuse to form a statistic from a cost whose unit is unknown."""
    if cost.of_one_channel.in_squared_units is None:
        raise ValueError(
            f"cost must declare its unit before its gain can be judged. In class {type(cost.of_one_channel).__name__}, "
            "set `in_squared_units = True` for a sum of squares, or `False` for a deviance or a cost with no unit. "
            "split_gains, permutation_test and segment need no declaration"
        )


def as_cost(cost: str | Cost) -> Cost:
    """A cost from its name, or as it is."""
    if isinstance(cost, Cost):
        return cost
    checks.check_choice(_BY_NAME, cost=cost)
    return _BY_NAME[cost]()
