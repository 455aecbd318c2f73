"""The interface of a cost."""

import abc
from typing import ClassVar, Self

import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxcp.base.pytrees import Pytree, withdraw_inherited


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

    @staticmethod
    def null_inflation(count: np.ndarray) -> np.ndarray | float:
        """Bartlett's factor: with no change, how much more than chi-squared a segment this short gains."""
        return 1.0

    @property
    def of_one_channel(self) -> "Cost":
        """The cost that each channel gets."""
        return self


def check_unit_is_declared(cost: Cost) -> None:
    """Refuse to form a statistic from a cost whose unit is unknown."""
    if cost.of_one_channel.in_squared_units is None:
        raise ValueError(
            f"cost must declare its unit before its gain can be judged. In class {type(cost.of_one_channel).__name__}, "
            "set `in_squared_units = True` for a sum of squares, or `False` for a deviance or a cost with no unit. "
            "split_gains, permutation_test and segment need no declaration"
        )
