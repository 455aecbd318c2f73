"""Whether any cell breaks away from the rest, where there are too few geos to relabel.

The cells' series are taken as AR(1), and their whitened residuals are resampled. A few short series say
little about φ, and too small a value fakes a step. So each resample draws its own φ from the posterior,
which makes the p-value a posterior predictive one (Meng, 1994).
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxcp.waves.regression import TINY, Regression, product, regression
from jaxcp.waves.residuals import Residuals, masked_mean
from jaxcp.waves.windows import windows

# These were chosen on 2 to 30 cells: simulated with φ from 0 to 0.8, and drawn from a real panel.
_PHIS = np.linspace(-0.05, 0.97, 18)
_PRIOR_TILT = 3.0  # fitting a step lowers the estimate of φ, the more so the fewer the series
_POOLED_CELLS = 3  # up to this many cells share one noise variance
_CELLS_LIKE_THE_POOL = 6.5  # each doubling beyond these raises φ by a step of its grid
_BRIEF_SHARE = 1 / 8  # of the wave; real noise has bursts this short that no AR(1) explains
_BRIEF_DISCOUNT = 0.75


def over_time(
    wave: Residuals,
    history: Residuals | None,
    is_active: Bool[Array, " geos"],
    members: Float[Array, "cells geos"],
    uniforms: Float[Array, "draws cells periods"],
) -> tuple[Array, Array]:
    """Each cell's statistic, and how many resamples reach the largest."""
    shapes = windows(wave.values.shape[1], shortest_passing=2)
    is_brief = shapes.shorter_side <= max(_BRIEF_SHARE * len(shapes.inside), 1)
    discount = np.where(is_brief, _BRIEF_DISCOUNT, shapes.discount)
    seen, fit, shocks = _whitened_cells(wave, is_active, members)
    weight = discount[None, None].astype(shocks.dtype) ** 2 / fit.precision(shapes.inside)

    def best_gain(fit: Regression, weight: Array, shocks: Array) -> Array:
        return (fit.scores(shocks, shapes.inside) ** 2 * weight).max(-1)

    gain = best_gain(fit, weight, shocks)
    observed = _studentised(gain, shocks, seen)

    num_cells = _num_cells(seen, shocks.dtype)
    log_posterior = _log_likelihood(fit, shocks, seen, gain.max(-1))
    log_posterior += _PRIOR_TILT * _PHIS.astype(shocks.dtype) / (num_cells - 1) ** 2
    if history is not None:
        earlier_seen, earlier_fit, earlier_shocks = _whitened_cells(history, is_active, members)
        log_posterior += _log_likelihood(earlier_fit, earlier_shocks, earlier_seen, 0.0)
    posterior = jax.nn.softmax(log_posterior)
    quantiles = (jnp.arange(len(uniforms), dtype=shocks.dtype) + 0.5) / len(uniforms)
    drawn = (quantiles[:, None] > jnp.cumsum(posterior)[None, :-1]).sum(1)
    # The worst of many cells tends to be more persistent than the pool.
    extra_steps = jnp.floor(jnp.log2(jnp.maximum(num_cells / _CELLS_LIKE_THE_POOL, 1)))
    drawn = jnp.minimum(drawn + extra_steps.astype(drawn.dtype), len(_PHIS) - 1)

    drawn_fit = jax.tree.map(lambda leaf: leaf[drawn], fit)
    resampled = drawn_fit.project_out(_resample(shocks, seen, members, drawn, uniforms))
    null = _studentised(best_gain(drawn_fit, weight[drawn], resampled), resampled, seen)
    return product(posterior, observed), jnp.sum(null.max(-1) >= observed.max(-1)[drawn])


def _whitened_cells(wave: Residuals, is_active: Array, members: Array) -> tuple[Array, Regression, Array]:
    """Where each cell has data; and for each φ, the regression on a level, and its residuals."""
    # Values are scaled by their moves, so persistent noise has an sd above 1, and must not be clipped flat.
    mask = wave.observed & is_active[:, None]
    sd = masked_mean(jnp.abs(wave.values).ravel(), mask.ravel(), 0)[0] * math.sqrt(math.pi / 2)
    series = product(members, wave.centred(is_active, jnp.maximum(sd, 1)))
    seen = product(members, wave.observed) > 0
    fit = regression(seen[None], jnp.asarray(_PHIS, series.dtype)[:, None, None])
    return seen, fit, fit.residuals(series[None])


def _num_cells(seen: Array, dtype: jnp.dtype) -> Array:
    return jnp.maximum(seen.any(1).sum(), 2).astype(dtype)


def _unexplained(squares: Array, gain: Array | float, num_cells: Array) -> Array:
    """All cells' squares after a step in one. They are centred, so it explains some of the others' too."""
    return jnp.maximum(squares - gain * num_cells / (num_cells - 1), 1e-4 * squares) + TINY


def _studentised(gain: Array, shocks: Array, seen: Array) -> Array:
    """Each cell's squared t statistic for its best step."""
    squares, count = (shocks**2).sum(-1), seen.sum(1).astype(gain.dtype)[None]
    num_cells = _num_cells(seen, gain.dtype)
    own = jnp.maximum(squares - gain, 0) / jnp.maximum(count - 2, 1)
    pooled = _unexplained(squares.sum(-1, keepdims=True), gain, num_cells)
    pooled /= jnp.maximum(count - 1, 0).sum()
    # The more cells there are, the likelier that one is much noisier than the pool.
    own_weight = jnp.maximum(1 - _POOLED_CELLS / num_cells, 0) * count / (count + 1)
    return gain / (own_weight * own + (1 - own_weight) * pooled)


def _log_likelihood(fit: Regression, shocks: Array, seen: Array, gain: Array | float) -> Array:
    """The restricted likelihood of each φ, given a step that explains `gain`."""
    num_cells = _num_cells(seen, shocks.dtype)
    log_jacobian = jnp.log(jnp.where(seen[None], fit.present, 1)).sum((1, 2))
    level_precision = ((fit.present - fit.past) ** 2).sum(-1)
    log_determinant = log_jacobian - jnp.log(level_precision + TINY).sum(-1) / 2
    freedom = jnp.maximum(seen.sum(1) - 1, 0).sum().astype(shocks.dtype)
    squares = _unexplained((shocks**2).sum((1, 2)), gain, num_cells)
    independent_share = (num_cells - 1) / num_cells
    return independent_share * (log_determinant - freedom / 2 * jnp.log(squares))


def _resample(shocks: Array, seen: Array, members: Array, drawn: Array, uniforms: Array) -> Array:
    """Draw from all cells' residuals under each drawn φ, and centre the cells as the real ones are."""
    slots = jnp.flatnonzero(seen, size=seen.size)
    count = seen.sum().astype(uniforms.dtype)
    picks = slots[jnp.ceil(uniforms * count).astype("int32") - 1]
    noise = shocks.reshape(len(shocks), -1)[drawn[:, None, None], picks]
    sizes = (members > 0).sum(1).astype(noise.dtype)
    share = (sizes / jnp.maximum(sizes.sum(), 1))[None, :, None]
    common = (jnp.sqrt(share) * noise).sum(1, keepdims=True)
    return jnp.where(seen[None], (noise - jnp.sqrt(share) * common) / jnp.sqrt(1 - share), 0)
