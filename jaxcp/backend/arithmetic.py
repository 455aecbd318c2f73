"""Arithmetic that the compiler must not rewrite."""

from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

Values = TypeVar("Values")


def share_of(count: Array, total: int, dtype: DTypeLike) -> Array:
    """`count / total`, correctly rounded, so that 5 of 100 is at most 0.05."""
    # Without the barrier XLA multiplies by a rounded reciprocal.
    return count.astype(dtype) / lax.optimization_barrier(jnp.full(count.shape, total, dtype))


def stored(values: Values) -> Values:
    """The same values, worked out once. XLA might otherwise repeat the work for each use, with other rounding."""
    return lax.optimization_barrier(values)
