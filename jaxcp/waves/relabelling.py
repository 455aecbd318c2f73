"""Whether any cell breaks away from the rest, by relabelling the geos."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import gammaln
from jax.typing import DTypeLike

from jaxcp.waves.regression import product
from jaxcp.waves.residuals import Residuals, masked_mean
from jaxcp.waves.windows import windows

_TIE = 1 - 1e-4  # rounding must not put a tied relabelling below the observed one


@jax.jit
def smallest_p_value(sizes: Array) -> Array:
    """In the worst cell, the share of relabellings that keep its geos together in a cell of the same size."""
    sizes, total = sizes.astype(float), sizes.sum().astype(float)
    log_choices = gammaln(total + 1) - gammaln(sizes + 1) - gammaln(total - sizes + 1)
    alike = (sizes[:, None] == sizes[None]).sum(1).astype(float)
    return jnp.where(sizes > 0, alike * jnp.exp(-log_choices), 0).max()


def memberships(cell: Array, is_active: Array, num_cells: int, dtype: DTypeLike) -> Array:
    """`[..., cells, geos]`, scaled so that a cell's sum over centred geos has unit variance."""
    members = ((cell[..., None, :] == jnp.arange(num_cells)[:, None]) & is_active).astype(dtype)
    size = members.sum(-1, keepdims=True)
    variance = size * (1 - size / is_active.sum())
    return members * jnp.where(variance > 0, lax.rsqrt(jnp.where(variance > 0, variance, 1)), 0)


def relabellings(orders: Array, cell: Array, is_active: Array) -> Array:
    """Deal the active geos' cells out again among the active geos, once for each order."""
    labels = cell[jnp.argsort(~is_active, stable=True)]
    is_dealt = is_active[orders]
    dealt = labels[jnp.cumsum(is_dealt, -1) - 1]
    return jax.vmap(lambda order, cells: jnp.zeros_like(cells).at[order].set(cells))(orders, dealt)


def by_relabelling(
    wave: Residuals, is_active: Array, members: Array, relabelled: Array
) -> tuple[Array, Array]:
    """Each cell's statistic, and how many relabellings, `[geos, cells, draws]`, reach the largest."""
    shapes = windows(wave.values.shape[1])
    values = wave.centred(is_active)
    variance = masked_mean(product(values, shapes.contrast) ** 2, is_active[:, None], 0)
    contrast = (shapes.contrast * shapes.discount).astype(values.dtype) * lax.rsqrt(variance + 1e-6)
    statistics = jnp.abs(product(product(members, values), contrast)).max(-1)
    # With the draws last, the long axis is the one that both products and the maximum run along.
    sums = product(values.T, relabelled.reshape(len(values), -1))
    null = jnp.abs(product(contrast.T, sums)).reshape(-1, relabelled.shape[-1]).max(0)
    return statistics, jnp.sum(null >= statistics.max() * _TIE)
