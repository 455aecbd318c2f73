"""Carry changes and gains between a table's rows and one channel's observed points."""

import jax.numpy as jnp
from jax import Array

from jaxcp.base.arrays import take
from jaxcp.base.gaps import Gaps


def onto_points(gaps: Gaps, kinds: Array) -> Array:
    """A change in a row that the channel lacks shows at its next point."""
    is_inner = (gaps.rank > 0) & (gaps.rank < gaps.size)
    return jnp.zeros_like(kinds).at[jnp.where(is_inner, gaps.rank, len(kinds))].max(kinds, mode="drop")


def onto_rows(gaps: Gaps, values: Array) -> Array:
    """Each row gets the value of the channel's next point, or zero if none is left."""
    has_next = (gaps.rank < gaps.size).reshape(-1, *[1] * (values.ndim - 1))
    return jnp.where(has_next, take(values, gaps.rank), jnp.zeros_like(values))
