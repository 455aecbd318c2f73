"""From a count of resamples to a verdict."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcp.base import checks


class Significance(NamedTuple):
    """A resampling test's verdict on each series."""

    location: Array
    """The best split; -1 if not valid, or with your own statistic."""
    statistic: Array
    p_value: Array
    """The share of resamples, the series itself among them, whose statistic is at least the observed one."""
    detected: Array
    """`p_value <= alpha`."""
    valid: Array
    """Whether the series could be judged."""


def share_of(count: Array, total: int, dtype: Any) -> Array:
    """`count / total`, correctly rounded, so that 5 of 100 is at most 0.05."""
    # Without the barrier XLA multiplies by a rounded reciprocal.
    return count.astype(dtype) / lax.optimization_barrier(jnp.full(count.shape, total, dtype))


def significance(location: Array, statistic: Array, p_value: Array, alpha: Any, valid: Array) -> Significance:
    """Decide at level `alpha`, and blank what is not valid."""
    valid = valid & checks.PROBABILITY.holds(alpha)
    return Significance(
        location=jnp.where(valid, location, -1),
        statistic=jnp.where(valid, statistic, jnp.nan),
        p_value=jnp.where(valid, p_value, jnp.nan),
        detected=valid & (p_value <= jnp.asarray(alpha, p_value.dtype)),
        valid=valid,
    )
