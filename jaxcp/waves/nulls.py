"""Two tests of whether any cell breaks away from the rest: by relabelling geos, and over time."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp.waves.residuals import Residuals, masked_mean
from jaxcp.waves.windows import windows

_LARGEST_PHI = 0.8
_TIE = 1 - 1e-4  # rounding must not put a tied relabelling below the observed one


def _product(a: Array, b: Any) -> Array:
    return jnp.matmul(a, b, precision="highest")


def memberships(cell: Array, is_active: Array, num_cells: int, dtype: jnp.dtype) -> Array:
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
    """Each cell's statistic, and how many relabellings reach the largest."""
    contrast, discount = windows(wave.values.shape[1])
    values = _centred(wave, is_active)
    variance = masked_mean(_product(values, contrast.astype(values.dtype)) ** 2, is_active[:, None], 0)
    contrast = (contrast * discount).astype(values.dtype) * lax.rsqrt(variance + 1e-6)
    statistics = jnp.abs(_product(_product(members, values), contrast)).max(-1)
    sums = _product(relabelled.reshape(-1, len(values)), values)
    null = jnp.abs(_product(sums, contrast)).reshape(len(relabelled), -1).max(-1)
    return statistics, jnp.sum(null >= statistics.max() * _TIE)


def over_time(wave: Residuals, is_active: Array, members: Array, orders: Array) -> tuple[Array, Array]:
    """The same, by shuffling the periods of all geos alike, after taking out their common autocorrelation."""
    contrast, discount = windows(wave.values.shape[1], shortest_passing=2)
    values = _centred(wave, is_active)
    series, contrast = _product(members, values), (contrast * discount).astype(values.dtype)
    statistics = jnp.abs(_product(series, contrast)).max(-1)

    phi, sd = _autocorrelation(values, wave.observed & is_active[:, None])
    time = jnp.arange(values.shape[1])
    lag = time[None] - time[:, None]
    entry = jnp.where(time == 0, 1, jnp.sqrt(1 - phi**2))
    colour = jnp.where(lag >= 0, phi ** jnp.abs(lag), 0) * entry[:, None]
    whiten = ((lag == 0) - phi * (lag == 1)) / entry
    shocks, ones = _product(series, whiten), whiten.sum(0)
    shocks -= ones * (shocks * ones).sum(-1, keepdims=True) / (ones * ones).sum()
    # Whitening turns a large step into a spike, whose echo would then pass for a step in the null.
    bound = jnp.abs(series).max(-1, keepdims=True) * (1 - phi) / entry[-1] + 2 * sd
    shocks = jnp.clip(shocks, -bound, bound)
    null = jnp.abs(_product(shocks[:, orders], _product(colour, contrast))).max((0, 2))
    return statistics, jnp.sum(null >= statistics.max() * _TIE)


def _centred(wave: Residuals, is_active: Array) -> Array:
    mask = wave.observed & is_active[:, None]
    return jnp.where(mask, wave.values - masked_mean(wave.values, mask, 0), 0)


def _autocorrelation(values: Array, mask: Array) -> tuple[Array, Array]:
    """φ and the noise sd, from moves over one period and two, leaving out each geo's largest jump."""
    jump = jnp.argmax(jnp.abs(jnp.diff(values)), 1)[:, None]
    stretch = jnp.where(mask, jnp.arange(values.shape[1]) > jump, jnp.nan)  # NaN equals nothing
    one, two = (
        masked_mean((values[:, lag:] - values[:, :-lag]) ** 2, stretch[:, lag:] == stretch[:, :-lag], 1).sum()
        for lag in (1, 2)
    )
    phi = jnp.clip(two / jnp.maximum(one, 1e-12) - 1, 0, _LARGEST_PHI)
    return phi, jnp.sqrt(one / mask.any(1).sum() / (2 * (1 - phi)))
