"""Weighted means that merge, as in Chan, Golub and LeVeque (1983), and keep their digits at any level."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcp.costs.base import Part


class Level(NamedTuple):
    """A mean, as one of its points and the distance from there, which stays small."""

    anchor: Array
    offset: Array

    @classmethod
    def of(cls, x: Array) -> "Level":
        return cls(x, jnp.zeros_like(x))

    @property
    def value(self) -> Array:
        return self.anchor + self.offset

    def above(self, other: "Level") -> Array:
        """The difference of two means."""
        return (self.anchor - other.anchor) + (self.offset - other.offset)

    def merged(self, later: "Level", later_share: Array, earlier_share: Array) -> "Level":
        """The mean of both, with the heavier part's anchor."""
        rise, keeps_anchor = later.above(self), earlier_share >= later_share
        return Level(
            anchor=jnp.where(keeps_anchor, self.anchor, later.anchor),
            offset=jnp.where(
                keeps_anchor, self.offset + rise * later_share, later.offset - rise * earlier_share
            ),
        )


def shares(earlier: Part, later: Part) -> tuple[Array, Array]:
    """The later part's share of the weight, and the earlier one's."""
    inverse = 1 / (earlier.weight + later.weight)
    return later.weight * inverse, earlier.weight * inverse


def contrast_weight(earlier: Part, later: Part) -> Array:
    """The precision of the difference between two parts' means."""
    return earlier.weight * (later.weight / (earlier.weight + later.weight))


def weighted_mean(x: Array, weights: Array) -> Level:
    """Of the finite values along the last axis."""
    is_observed = jnp.isfinite(x)
    x, weights = jnp.where(is_observed, x, 0), jnp.where(is_observed, weights, 0)
    total = weights.sum(-1, keepdims=True)
    share = weights / jnp.where(total > 0, total, 1)
    anchor = jnp.sum(share * x, -1)
    return Level(anchor, jnp.sum(share * (x - anchor[..., None]), -1))


def less_weighted_mean(x: Array, weights: Array) -> Array:
    """Each value's distance from that."""
    mean = weighted_mean(x, weights)
    return (x - mean.anchor[..., None]) - mean.offset[..., None]
