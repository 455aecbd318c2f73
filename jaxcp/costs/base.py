"""The interfaces of a cost."""

import abc
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxcp.base.pytrees import Pytree, withdraw_inherited
from jaxcp.base.types import Number

_STEPS_TO_ADD = 6


class Points(NamedTuple):
    """The observed points of one series, with time last."""

    x: Array
    weight: Array
    """A single 1, if the call has no `weights`."""
    time: Array
    """Each point's index in the series as given, where missing points count."""
    covariates: Array
    """`[p, n]`."""


class Part(NamedTuple):
    """A stretch of one or more points. The last axes of every leaf run over many such stretches."""

    count: Array  # type: ignore[assignment]
    weight: Array
    stats: PyTree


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
    split_never_raises: ClassVar[bool] = False
    """True if the two parts of a segment never cost more than the whole, so that `segment` may prune. A
    subclass that redefines a method must say so again."""
    has_channels: ClassVar[bool] = False
    """Whether a point is a vector, and a series `[..., channels, n]`."""
    takes_covariates: ClassVar[bool] = False
    takes_weights: ClassVar[bool] = False
    merges: ClassVar[bool] = False
    is_pointwise: ClassVar[bool] = False  # `of_points` is elementwise, so its results need not be stored

    def __init_subclass__(cls) -> None:
        statistics = "empty", "add", "score", "of_points", "merge"
        withdraw_inherited(cls, "ignores_level", ("prepared", *statistics), default=False)
        withdraw_inherited(cls, "split_never_raises", statistics, default=False)
        withdraw_inherited(cls, "is_pointwise", ("of_points",), default=False)
        for promise in ("merges", "takes_weights"):
            withdraw_inherited(cls, promise, ("empty", "add"), default=False)
        super().__init_subclass__()

    @abc.abstractmethod
    def empty(self) -> PyTree:
        """The statistics of no points, as a pytree of floats."""

    @abc.abstractmethod
    def add(self, stats: PyTree, x: Array, count: Array) -> PyTree:
        """The statistics after one more point; `count` points came before it."""

    @abc.abstractmethod
    def score(self, stats: PyTree, count: Array) -> Array:
        """The cost of a segment of `count` points."""

    def prepared(self, y: Array) -> tuple[Self, Array]:
        """The cost and the values to use for one whole series, whose missing values are at the end.

        Make a value NaN to mark the series as impossible under this cost.
        """
        return self, y

    def of_part(self, part: Part) -> Array:
        """`score`, for a cost that must also see the segment's weight."""
        return self.score(part.stats, part.count)

    def prepared_with(self, points: Points) -> tuple[Self, Array]:
        """`prepared`, for a cost that must also see the weights or the covariates."""
        return self.prepared(points.x)

    def fewest_points(self, num_channels: int) -> int:
        """The shortest segment whose cost means anything. It raises a smaller `min_size`."""
        return 1

    def count_parameters(self, num_channels: int, num_covariates: int) -> int:
        """`num_parameters`, for data of this size."""
        return self.num_parameters

    def steps_a_segment(self, num_channels: int, num_covariates: int) -> int:
        """About how many nanoseconds it takes to score one, by which too much work is refused."""
        return num_channels * (1 if self.merges else _STEPS_TO_ADD)

    @staticmethod
    def null_inflation(count: np.ndarray, num_channels: int) -> np.ndarray | float:
        """Bartlett's factor: with no change, how much more than chi-squared a segment this short gains."""
        return 1.0

    @property
    def has_unit(self) -> bool:
        """Whether the cost grows with the data's scale."""
        return bool(self.in_squared_units)

    def root_of_unit(self, scale: Array, typical_weight: Number, num_channels: int) -> Array:
        """A gain over the square of this is about chi-squared, where a point of weight 1 has noise of sd `scale`."""
        return scale if self.in_squared_units else jnp.ones_like(scale)

    @property
    def most_raised_by_split(self) -> Number | None:
        """By how much two parts can cost more than their whole; None if that is not known."""
        return 0.0 if self.split_never_raises else None

    @property
    def of_one_channel(self) -> "Cost":
        """The cost that each channel gets."""
        return self


class Mergeable(Cost):
    """A cost whose statistics for a segment follow from those of its two parts.

    Such a cost takes weights, and is searched far faster. Write `of_points`, `merge` and `score`.
    """

    merges: ClassVar = True
    takes_weights: ClassVar = True

    def __init_subclass__(cls) -> None:
        if "gain" not in vars(cls) and {"merge", "score"} & vars(cls).keys():
            cls.gain = Mergeable.gain  # type: ignore[method-assign]
        super().__init_subclass__()

    @abc.abstractmethod
    def of_points(self, points: Points) -> PyTree:
        """The statistics of each point as a segment by itself, with time last in every leaf."""

    @abc.abstractmethod
    def merge(self, earlier: Part, later: Part) -> PyTree:
        """The statistics of two neighbouring parts as one. Their shapes broadcast."""

    def gain(self, earlier: Part, later: Part) -> Array:
        """What the whole costs more than its parts. Redefine it where a formula has fewer steps or more digits."""
        return self.of_part(self.joined(earlier, later)) - self.of_part(earlier) - self.of_part(later)

    def joined(self, earlier: Part, later: Part) -> Part:
        """Two neighbouring parts as one."""
        return Part(earlier.count + later.count, earlier.weight + later.weight, self.merge(earlier, later))

    def empty(self) -> PyTree:
        return self._of_plain_point(jnp.zeros(()), jnp.zeros(()))

    def add(self, stats: PyTree, x: Array, count: Array) -> PyTree:
        alone, one = self._of_plain_point(x, count), jnp.ones_like(count)
        before = jnp.maximum(count, 1)
        merged = self.merge(Part(before, before, stats), Part(one, one, alone))
        return jax.tree.map(lambda first, later: jnp.where(count == 0, first, later), alone, merged)

    def _of_plain_point(self, x: Array, time: Array) -> PyTree:
        x, time = jnp.broadcast_arrays(x, time)
        return self.of_points(Points(x, jnp.ones_like(x), time, jnp.zeros((0, *x.shape))))


class NeedsWholeSeries:
    """For a cost whose statistics `add` can't keep, as it sees no more than one value."""

    def _of_plain_point(self, x: Array, time: Array) -> PyTree:
        raise ValueError(f"cost {type(self).__name__} needs the whole series, so it has no `empty` or `add`")


def check_unit_is_declared(cost: Cost) -> None:
    """Refuse to form a statistic from a cost whose unit is unknown."""
    if cost.of_one_channel.in_squared_units is None:
        raise ValueError(
            f"cost must declare its unit before its gain can be judged. In class {type(cost.of_one_channel).__name__}, "
            "set `in_squared_units = True` for a sum of squares, or `False` for a deviance or a cost with no unit. "
            "split_gains, permutation_test and segment need no declaration"
        )
