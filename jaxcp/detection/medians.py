"""Robust summaries of a packed series: `size` observed points first, then zeros."""

import jax.numpy as jnp
from jax import Array

from jaxcp.base.arrays import take


def window_middles(n: int, size: Array, half_width: Array | int) -> Array:
    """The middle of each point's window: the point itself, but near the ends."""
    return jnp.minimum(jnp.maximum(jnp.arange(n, dtype="int32"), half_width), size - 1 - half_width).clip(0)


def window_medians(z: Array, size: Array, half_width: Array | int, widest: int) -> Array:
    """The median of the points within `half_width` of each, which is at most `widest`."""
    padded = jnp.pad(z, widest)
    neighbours = [
        jnp.where(abs(offset - widest) <= half_width, padded[offset : offset + len(z)], jnp.inf)
        for offset in range(2 * widest + 1)
    ]
    stacked = jnp.stack(neighbours)
    num_at_most = sum((neighbour <= stacked).astype(z.dtype) for neighbour in neighbours)
    medians = jnp.where(num_at_most > half_width, stacked, jnp.inf).min(0)
    return take(medians, window_middles(len(z), size, half_width))


def mean_where(values: Array, is_counted: Array) -> Array:
    """The mean of some values, or zero if there are none."""
    return jnp.where(is_counted, values, 0).sum(0) / jnp.maximum(is_counted.sum(0, values.dtype), 1)


def typical_size(values: Array, is_counted: Array) -> Array:
    """The geometric mean of the sizes that are not zero, which outliers barely move; 1 if there are none."""
    return jnp.exp(mean_where(jnp.log(abs(values)), is_counted & (values != 0)))
