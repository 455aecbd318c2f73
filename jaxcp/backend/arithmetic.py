"""Arithmetic that the compiler must not rewrite."""

from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxcp.backend.platforms import by_platform

Values = TypeVar("Values")

_HALF_THE_DIGITS = 12  # of a float32's 24 bits


def share_of(count: Array, total: int, dtype: DTypeLike) -> Array:
    """`count / total`, correctly rounded, so that 5 of 100 is at most 0.05."""
    # Without the barrier XLA multiplies by a rounded reciprocal.
    return quotient(count.astype(dtype), lax.optimization_barrier(jnp.full(count.shape, total, dtype)))


def quotient(count: Array, total: Array) -> Array:
    """`count / total` as a CPU rounds it. In float32, a GPU's own division may be two spacings off."""
    if count.dtype != jnp.float32:
        return count / total
    return by_platform(
        count, total, cpu=jnp.divide, gpu=lambda count, total: _corrected(count / total, count, total)
    )


def _corrected(rough: Array, count: Array, total: Array) -> Array:
    """Add the share of what `rough * total` leaves of the count, which Dekker's product gives exactly."""
    (rough_high, rough_low), (total_high, total_low) = _halves(stored(rough)), _halves(stored(total))
    left = count - rough_high * total_high
    left -= rough_high * total_low + rough_low * total_high
    left -= rough_low * total_low
    return (rough_high + rough_low) + left / total


def _halves(x: Array) -> tuple[Array, Array]:
    """Two floats that add up to `x`, each so short that the product of any two such is exact."""
    unit = 2**_HALF_THE_DIGITS
    high = lax.bitcast_convert_type((lax.bitcast_convert_type(x, "int32") + unit // 2) & -unit, x.dtype)
    return high, x - high


def stored(values: Values) -> Values:
    """The same values. A GPU then works them out once, and not again for each use with other rounding."""
    return by_platform(values, cpu=lambda values: values, gpu=lax.optimization_barrier)
