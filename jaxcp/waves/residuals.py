"""Put all geos on one scale and take out what they share, without looking at their cells."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcp.scales import exceeds_round_off

_CLIP = 4.0  # in residual sds; one wild geo must not hide a shock elsewhere


class Residuals(NamedTuple):
    """One wave, as `[geos, periods]` with zeros where nothing was observed."""

    values: Array
    scaled: Array  # each geo's deviations over its size, before the common movement is taken out
    size: Array  # [geos]
    weight: Array  # [geos]: from `scaled` units to those of `values`
    observed: Array
    has_noise: Array  # whether the geos differ by more than round-off


def masked_mean(values: Array, mask: Array, axis: int) -> Array:
    """The mean where `mask` holds, keeping the axis; 0 where it holds nowhere."""
    return jnp.where(mask, values, 0).sum(axis, keepdims=True) / jnp.maximum(mask.sum(axis, keepdims=True), 1)


def without_common_movement(scaled: Array, observed: Array, reference: Array) -> Array:
    """Take out each geo's level, and each period's mean over the geos, weighted by `reference`."""
    weights = observed * reference[:, None]
    for _ in range(3):  # one round is exact when no row is absent
        scaled = scaled - (scaled * weights).sum(0) / jnp.maximum(weights.sum(0), 1e-30)
        scaled = scaled - masked_mean(scaled, observed, 1)
    return jnp.where(observed, scaled, 0)


def residuals(y: Array) -> Residuals:
    """Standardise one wave."""
    observed = jnp.isfinite(y)
    y = jnp.where(observed, y, 0)
    level = masked_mean(y, observed, 1)
    centred = jnp.where(observed, y - level, 0)
    span = jnp.abs(centred).max(1, keepdims=True)
    observed &= exceeds_round_off(span, level) & (observed.sum(1, keepdims=True) >= 3)
    unit = jnp.maximum(span.max(), jnp.finfo(y.dtype).tiny)
    size = shrunk_scales(centred / unit, observed) * unit
    scaled = jnp.where(observed, centred / size[:, None], 0)
    # Small geos are noisier for their size, so what is left gets a scale of its own.
    left = without_common_movement(scaled, observed, jnp.ones_like(size))
    weight = 1 / shrunk_scales(left, observed)
    values = without_common_movement(scaled, observed, weight**2) * weight[:, None]
    return Residuals(
        jnp.clip(values, -_CLIP, _CLIP), scaled, size, weight, observed, jnp.abs(left).max() > 1e-4
    )


def shrunk_scales(values: Array, observed: Array, is_calm: Array | bool = True) -> Array:
    """Each geo's scale, pulled towards the common one by as much as their scatter is mere sampling error.

    `is_calm` says which moves between neighbouring periods count.
    """
    count = observed.sum(1)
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
