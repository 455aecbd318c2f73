"""The best way found so far to reach each stop of a block."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcp.backend.vectors import argmin_of_columns
from jaxcp.base.arrays import take
from jaxcp.base.special import Wide
from jaxcp.base.types import Number

NEVER = 2**30  # a time after every stop


class Rules(NamedTuple):
    """What a segment pays, and how long it may be."""

    penalty: Array
    min_size: int
    max_size: Array | None = None

    def allows(self, length: Array) -> Array:
        is_long_enough = length >= self.min_size
        return is_long_enough if self.max_size is None else is_long_enough & (length <= self.max_size)


class Offers(NamedTuple):
    """Totals are two floats, so that a huge cost which all later stops share takes none of their digits."""

    total: Wide
    start: Array  # of the last segment

    @classmethod
    def none(cls, like: Array) -> "Offers":
        zeros = jnp.zeros_like(like)
        return cls(Wide(zeros + jnp.inf, zeros), zeros.astype("int32"))

    def improved_by(self, other: "Offers") -> tuple["Offers", Array]:
        """The better of each two, and where that is `other`."""
        is_better = _is_below(other.total, self.total)
        return jax.tree.map(lambda new, old: jnp.where(is_better, new, old), other, self), is_better


def _is_below(new: Wide, old: Wide) -> Array:
    return new.minus(old.high) < old.low


def lesser(old: Wide, new: Wide) -> Wide:
    """Of each two totals."""
    return jax.tree.map(partial(jnp.where, _is_below(new, old)), new, old)


def best_offers(entries: Wide, costs: Array, first_start: Array, near: Number = 0.0) -> Offers:
    """From starts that cost `entries` to reach, and `costs[start, stop]` more. `near` is about the best totals."""
    reference = jnp.where(near < jnp.inf, near, 0)
    totals = (entries.high[:, None] - reference) + entries.low[:, None] + costs
    row = argmin_of_columns(totals)
    entry = Wide(take(entries.high, row), take(entries.low, row))
    return Offers(entry.plus(take(costs, (row, jnp.arange(len(row))))), first_start + row)
