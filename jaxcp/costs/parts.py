"""Grow segments point by point, under a cost that merges or one that only adds."""

from typing import cast

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxcp.costs.base import Cost, Mergeable, Part, Points


def added(cost: Cost, stats: PyTree | None, x: Array, count: Array) -> PyTree:
    """`cost.add`, from empty statistics if there are none, with every leaf shaped as the segments are."""
    zeros = jnp.zeros_like(count)

    def as_segments(stats: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: (leaf + zeros).astype(zeros.dtype), stats)

    return as_segments(cost.add(as_segments(cost.empty()) if stats is None else stats, x, count))


def singles(cost: Cost, points: Points) -> Part:
    """Each point as a segment by itself."""
    ones = jnp.ones_like(points.x, shape=points.time.shape)
    if cost.merges or cost.of_one_channel is not cost:
        stats = cast(Mergeable, cost).of_points(points)
    else:
        stats = added(cost, None, points.x, 0 * ones)
    return Part(ones, ones * points.weight, stats)


def extended(cost: Cost, part: Part, single: Part, x: Array, *, is_earlier: bool = False) -> Part:
    """`part` with one more point, whose value is `x`."""
    if cost.of_one_channel.merges:
        earlier, later = (single, part) if is_earlier else (part, single)
        return cast(Mergeable, cost).joined(earlier, later)
    is_wrapper = cost.of_one_channel is not cost
    stats = cost.add(part.stats, x, part.count) if is_wrapper else added(cost, part.stats, x, part.count)
    return Part(part.count + 1, part.weight + 1, stats)


def either(is_first: Array, first: Part, second: Part) -> Part:
    """`jnp.where` on parts."""
    return jax.tree.map(lambda a, b: jnp.where(is_first, a, b), first, second)
