"""Totals over all paths through a block of time, in a few steps rather than one for each point.

Weights are finite logarithms, so they add along a path. Paths are joined by their sum, or by their best.
"""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class Summary(NamedTuple):
    """Of some weights."""

    total: Array
    largest: Array
    place: Array  # of the first that is so large


Summarise = Callable[[Array, int], Summary]  # (weights, an axis)


def _in_one_pass(weights: Array, axis: int) -> Summary:
    """The running sum is kept relative to the running maximum (Milakov and Gimelshein, 2018)."""

    def combine(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
        (largest_a, place_a, sum_a), (largest_b, place_b, sum_b) = a, b
        is_a = (largest_a > largest_b) | ((largest_a == largest_b) & (place_a < place_b))
        ratio = lax.exp(-lax.abs(largest_a - largest_b))  # a `jit` in here, as in `jnp.where`, crashes XLA
        total = lax.select(is_a, sum_a + ratio * sum_b, sum_b + ratio * sum_a)
        return lax.select(is_a, largest_a, largest_b), lax.select(is_a, place_a, place_b), total

    dtype, axis = weights.dtype, axis % weights.ndim
    # For a second derivative, JAX 0.10 needs each operand to be a float that depends on the weights.
    places, ones = (
        lax.select(jnp.ones_like(weights, bool), constant, weights)
        for constant in (lax.broadcasted_iota(dtype, weights.shape, axis), jnp.ones_like(weights))
    )
    nothing = np.finfo(dtype).min, np.array(weights.shape[axis], dtype), np.zeros((), dtype)
    # Without the barrier, XLA makes a further pass for each use that needs only a part.
    reduced = lax.reduce((weights, places, ones), nothing, combine, (axis,))
    largest, place, share = lax.optimization_barrier(reduced)
    return Summary(largest + jnp.log(share), largest, place.astype("int32"))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def by_sum(weights: Array, axis: int) -> Summary:
    """The total is the logarithm of the sum, and it alone has a gradient."""
    return _in_one_pass(weights, axis)


@by_sum.defjvp
def _by_sum_jvp(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Summary, Summary]:
    found = by_sum(*primals, axis)
    shares = jnp.exp(primals[0] - jnp.expand_dims(found.total, axis))
    no_place = np.zeros(found.place.shape, jax.dtypes.float0)
    return found, Summary((shares * tangents[0]).sum(axis), jnp.zeros_like(found.total), no_place)  # type: ignore[arg-type]


def by_best(weights: Array, axis: int) -> Summary:
    """The total is the largest. It has no gradient."""
    found = _in_one_pass(lax.stop_gradient(weights), axis)
    return found._replace(total=found.largest)


def sum_of_few(weights: Sequence[Array]) -> Array:
    """`by_sum`'s total of some arrays, spelled out so that it joins the kernel that computes them."""
    lowest = jnp.finfo(weights[0].dtype).min  # in case all are minus infinity
    largest = jnp.maximum(functools.reduce(jnp.maximum, weights), lowest)
    return largest + jnp.log(sum(jnp.exp(weight - largest) for weight in weights))


def _product(summarise: Summarise, left: Array, right: Array) -> Array:
    return summarise(left[..., None] + right[..., None, :, :], -2).total


def closure(summarise: Summarise, steps: Array, no_path: float) -> Array:
    """The total of the paths from each place to each, where `steps[..., i, j]` leads from i to a later j.

    The size must be a power of two. A path from the first half to the second crosses over exactly once, so
    the halves are solved side by side, as in the inversion of a triangular matrix.
    """
    half = steps.shape[-1] // 2
    if not half:
        return jnp.zeros_like(steps)
    halves = jnp.stack([steps[..., :half, :half], steps[..., half:, half:]])
    first, second = closure(summarise, halves, no_path)
    across = _product(summarise, _product(summarise, first, steps[..., :half, half:]), second)
    return jnp.block([[first, jnp.maximum(across, no_path)], [jnp.full_like(across, no_path), second]])
