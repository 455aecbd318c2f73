"""From a count of resamples to a verdict."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike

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


def significance(
    location: Array, statistic: Array, p_value: Array, alpha: ArrayLike, valid: Array
) -> Significance:
    """Decide at level `alpha`, and blank what is not valid."""
    valid = valid & checks.PROBABILITY.holds(alpha)
    return Significance(
        location=jnp.where(valid, location, -1),
        statistic=jnp.where(valid, statistic, jnp.nan),
        p_value=jnp.where(valid, p_value, jnp.nan),
        detected=valid & (p_value <= jnp.asarray(alpha, p_value.dtype)),
        valid=valid,
    )
