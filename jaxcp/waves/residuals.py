"""Put all geos on one scale and take out what they share, without looking at their cells."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcp.scales import exceeds_round_off
from jaxcp.waves.regression import product

FEWEST_OBSERVED = 3  # periods, for a geo to count
_CLIP = 4.0  # in residual sds; one wild geo must not hide a shock elsewhere
_ROUNDS = 3  # of taking out levels and common movement; one is exact when no row is absent


class Residuals(NamedTuple):
    """One wave, as `[geos, periods]` with zeros where nothing was observed."""

    values: Array
    scaled: Array  # each geo's deviations over its size, before the common movement is taken out
    size: Array  # [geos]
    weight: Array  # [geos]: from `scaled` units to those of `values`
    observed: Array
    has_noise: Array  # whether the geos differ by more than round-off

    def centred(self, is_active: Array, sd: Array | float = 1.0) -> Array:
        """The active geos' values, clipped for noise of `sd`, less each period's mean; zeros for the others."""
        mask, values = self.observed & is_active[:, None], jnp.clip(self.values, -_CLIP * sd, _CLIP * sd)
        return jnp.where(mask, values - masked_mean(values, mask, 0), 0)


def over_geos(values: Array) -> Array:
    """The sum over the first axis, which is kept. As a product it is far quicker to compile."""
    return product(jnp.ones((1, len(values)), values.dtype), values)


def masked_mean(values: Array, mask: Array, axis: int) -> Array:
    """The mean where `mask` holds, keeping the axis; 0 where it holds nowhere."""
    total = over_geos if axis == 0 else partial(jnp.sum, axis=axis, keepdims=True)
    return total(jnp.where(mask, values, 0)) / jnp.maximum(total(mask.astype(values.dtype)), 1)


def without_common_movement(scaled: Array, observed: Array, reference: Array) -> Array:
    """Take out each geo's level, and each period's mean over the geos, weighted by `reference`."""
    weights = observed * reference[:, None]

    def one_round(_: Array, left: Array) -> Array:
        left -= over_geos(left * weights) / jnp.maximum(over_geos(weights), 1e-30)
        return left - masked_mean(left, observed, 1)

    return jnp.where(observed, lax.fori_loop(0, _ROUNDS, one_round, scaled), 0)


def residuals(y: Array) -> Residuals:
    """Standardise one wave."""
    observed = jnp.isfinite(y)
    y = jnp.where(observed, y, 0)
    level = masked_mean(y, observed, 1)
    centred = jnp.where(observed, y - level, 0)
    span = jnp.abs(centred).max(1, keepdims=True)
    observed &= exceeds_round_off(span, level) & (observed.sum(1, keepdims=True) >= FEWEST_OBSERVED)
    unit = jnp.maximum(span.max(), jnp.finfo(y.dtype).tiny)
    size = shrunk_scales(centred / unit, observed) * unit
    scaled = jnp.where(observed, centred / size[:, None], 0)
    # Small geos are noisier for their size, so what is left gets a scale of its own.
    left = without_common_movement(scaled, observed, jnp.ones_like(size))
    weight = 1 / shrunk_scales(left, observed)
    values = without_common_movement(scaled, observed, weight**2) * weight[:, None]
    return Residuals(values, scaled, size, weight, observed, jnp.abs(left).max() > 1e-4)


def shrunk_scales(values: Array, observed: Array, is_calm: Array | bool = True) -> Array:
    """Each geo's scale, pulled towards the common one by as much as their scatter is mere sampling error.

    `is_calm` says which moves between neighbouring periods count.
    """
    count = observed.sum(1).astype(values.dtype)
    variance = jnp.where(observed, values**2, 0).sum(1) / jnp.maximum(count - 1, 1)
    # Differences are barely moved by a step, but a geo with few neighbouring periods has only its variance.
    pairs = observed[:, 1:] & observed[:, :-1] & is_calm
    stepwise = masked_mean(jnp.diff(values) ** 2, pairs, 1)[:, 0] / 2
    variance = jnp.where((pairs.sum(1) >= 2) & (stepwise > 1e-9 * variance), stepwise, variance)
    is_active = (count > 0) & (variance > 0)
    logs = jnp.log(jnp.where(is_active, variance, 1))
    error = 3 / jnp.maximum(count - 2, 1)
    centre = masked_mean(logs, is_active, 0)
    spread = jnp.maximum(masked_mean((logs - centre) ** 2 - error, is_active, 0), 0)
    # However alike the others are, a geo far from them keeps most of its own scale.
    pull = jnp.clip((logs - centre) * error / (spread + error), -2 * jnp.sqrt(error), 2 * jnp.sqrt(error))
    return jnp.where(is_active, jnp.exp((logs - pull) / 2), 1)
