"""Each geo's t statistic for a shock in each window, against the geo's own noise."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxcp.waves.geo_noise import (
    GeoNoise,
    Panel,
    PerGeo,
    Variance,
    autocorrelation,
    despiked,
    geo_noise,
    moderated,
    tail_freedom,
    with_history,
)
from jaxcp.waves.regression import TINY, Regression, regression
from jaxcp.waves.residuals import Residuals, masked_mean
from jaxcp.waves.windows import Windows

_SUSPECT = 3.0  # times the typical geo's squared t statistic
_NOISE_FLOOR = 1e-7  # of a variance in a geo's own units; below it lies rounding
_FITTED = 3  # a level, a loading on the common movement, and a step


class GeoSteps(NamedTuple):
    """The evidence on every geo."""

    t: Float[Array, "geos windows"]
    sd: PerGeo  # of the noise, relative to the largest geo's scale; 0 without data
    freedom: PerGeo  # of `sd`
    tails: Float[Array, ""]  # Student's ν for the noise in one period
    noise: GeoNoise


def geo_steps(wave: Residuals, history: Residuals | None, level: PerGeo, shapes: Windows) -> GeoSteps:
    """Fit each geo's level, common movement and step. The history tells only of the noise."""
    is_calm, suspected = _first_look(wave, shapes)
    noise, _ = geo_noise(wave, is_calm)
    smooth, spikes = despiked(noise)
    earlier = None if history is None else geo_noise(history, history.observed.any(1))[0]

    quiet = regression(noise.seen, covariates=[noise.common, suspected]).residuals(noise.left)
    seen = noise.seen
    if history is not None and earlier is not None:
        rescale = jnp.where(wave.observed.any(1), history.size / wave.size, 0)[:, None]
        earlier = earlier._replace(left=earlier.left * rescale, seen=earlier.seen & (rescale > 0))
        quiet, seen = _joined(earlier.left, quiet), _joined(earlier.seen, seen)
    size = jnp.where(noise.seen.any(1), wave.size, 0)
    size /= size.max() + jnp.finfo(size.dtype).tiny
    phi = autocorrelation(quiet, seen, size)[:, None]

    fit = regression(noise.seen, phi, [noise.common])
    shocks = fit.residuals(smooth)
    z = _z_scores(fit, shocks, shapes)
    variance = _variance(shocks, noise.seen, (z**2).max(1), _FITTED)
    if earlier is not None:
        earlier_shocks = regression(earlier.seen, phi, [earlier.common]).residuals(despiked(earlier)[0])
        variance = with_history(variance, _variance(earlier_shocks, earlier.seen, 0.0, _FITTED - 1), is_calm)
    log_level = jnp.log(jnp.abs(level) + wave.size)
    variance = moderated(variance._replace(value=variance.value * size**2), log_level, is_calm)
    sd = jnp.where(size > 0, jnp.sqrt(variance.value), 0)

    z += jnp.where(shapes.isolates_a_period[None], _z_scores(fit, fit.residuals(spikes), shapes), 0)
    t = z * (size / (sd + TINY))[:, None]
    # What moves the calm geos too is no shock to this one; compare genomic control (Devlin and Roeder, 1999).
    inflation = jnp.maximum(masked_mean(t**2, is_calm[:, None], 0), 1)
    return GeoSteps(t / jnp.sqrt(inflation), sd, variance.freedom, tail_freedom(quiet, seen, is_calm), noise)


def _first_look(wave: Residuals, shapes: Windows) -> tuple[Bool[Array, " geos"], Panel]:
    """Which geos may serve as the reference; and for the others, 1 during their likeliest shock."""
    has_data = wave.observed.any(1)
    noise, fit = geo_noise(wave, has_data)
    gain = _z_scores(fit, noise.left, shapes) ** 2
    best_gain = gain.max(1)
    log_evidence = jnp.log(best_gain / _variance(noise.left, noise.seen, best_gain, _FITTED).value + 1)
    is_suspect = has_data & (log_evidence > masked_mean(log_evidence, has_data, 0) + np.log(_SUSPECT))
    suspected = jnp.asarray(shapes.inside.T)[gain.argmax(1)] & is_suspect[:, None]
    return has_data & ~is_suspect, suspected.astype(gain.dtype)


def _z_scores(fit: Regression, shocks: Panel, shapes: Windows) -> Array:
    return fit.scores(shocks, shapes.inside) / jnp.sqrt(fit.precision(shapes.inside))


def _joined(earlier: Array, later: Array) -> Array:
    """With a gap that no lag of one or two periods spans."""
    return jnp.concatenate([earlier, jnp.zeros_like(later[:, :2]), later], 1)


def _variance(shocks: Panel, seen: Array, gain: Array | float, num_fitted: int) -> Variance:
    freedom = jnp.maximum(seen.sum(1) - num_fitted, 0).astype(shocks.dtype)
    squares = (shocks**2).sum(1) - gain
    return Variance(jnp.maximum(squares / jnp.maximum(freedom, 1), _NOISE_FLOOR), freedom)
