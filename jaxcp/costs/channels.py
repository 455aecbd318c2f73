"""Several channels that change together."""

import dataclasses
import operator
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxcp.costs.base import Cost
from jaxcp.costs.names import as_cost


class Channels(Cost):
    """A cost summed over channels that change together. Series are `[..., channels, n]`.

    A time at which any channel is missing is skipped. A sum of squares takes the channels in the units
    that they come in, so divide each by its `noise_sd` first. `bic` and `robin` scale them themselves.
    """

    cost: PyTree = "mean"  # a cost or its name; once prepared, a list with each channel's own

    has_channels: ClassVar = True

    def __post_init__(self) -> None:
        if isinstance(self.cost, str):
            object.__setattr__(self, "cost", as_cost(self.cost))

    @property
    def of_one_channel(self) -> Cost:
        return self.cost

    def prepared(self, y: Array) -> tuple[Self, Array]:
        stacked, y = jax.vmap(self.cost.prepared)(y)
        each = [jax.tree.map(operator.itemgetter(channel), stacked) for channel in range(len(y))]
        return dataclasses.replace(self, cost=each), y

    def empty(self) -> list[PyTree]:
        return [cost.empty() for cost in self.cost]

    def add(self, stats: list[PyTree], x: Array, count: Array) -> list[PyTree]:
        return [cost.add(own, value, count) for cost, own, value in zip(self.cost, stats, x)]

    def score(self, stats: list[PyTree], count: Array) -> Array:
        return jnp.asarray(sum(cost.score(own, count) for cost, own in zip(self.cost, stats)))
