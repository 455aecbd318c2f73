"""Each geo's own noise: what is left after its level and its share of the common movement."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jaxcp.waves.regression import TINY, Regression, lagged, regression
from jaxcp.waves.residuals import Residuals, masked_mean

PerGeo = Float[Array, " geos"]
Panel = Float[Array, "geos periods"]

_SPIKE_LIMIT = 1.5  # times the geo's second largest spike
_LARGEST_PHI = 0.95
_LEAST_MOVE = 1e-7  # squared, in a geo's own units; below it lies rounding
_DOUBT = 3.0  # an estimate of φ from few pairs is skewed low, so its margin grows faster than its error
_POOLED_PAIRS = 20.0  # the pooled φ counts for this many of a geo's own pairs of periods
_MOST_PRIOR_FREEDOM = 20.0


class GeoNoise(NamedTuple):
    """One stretch of periods, in the units of `Residuals.scaled`."""

    common: Float[Array, " periods"]
    seen: Bool[Array, "geos periods"]
    left: Panel


def geo_noise(wave: Residuals, is_calm: Bool[Array, " geos"]) -> tuple[GeoNoise, Regression]:
    """Regress each geo on the calm geos' mean, since seasons are deeper in some geos than in others."""
    weights = jnp.where(wave.observed & is_calm[:, None], wave.weight[:, None] ** 2, 0)
    common = (wave.scaled * weights).sum(0) / (weights.sum(0) + TINY)
    seen = wave.observed & (weights > 0).any(0, keepdims=True)
    fit = regression(seen, covariates=[common])
    return GeoNoise(common, seen, fit.residuals(wave.scaled)), fit


def despiked(noise: GeoNoise) -> tuple[Panel, Panel]:
    """The residuals with each geo's largest spike cut down, and how much was cut."""
    before, middle, after = noise.left[:, :-2], noise.left[:, 1:-1], noise.left[:, 2:]
    medians = jnp.clip(middle, jnp.minimum(before, after), jnp.maximum(before, after))
    medians = jnp.concatenate([medians[:, :1], medians, medians[:, -1:]], 1)
    spikes = jnp.where(noise.seen, noise.left - medians, 0)
    height = jnp.abs(spikes)
    second = jnp.where(height < height.max(1, keepdims=True), height, 0).max(1, keepdims=True)
    excess = spikes - jnp.clip(spikes, -_SPIKE_LIMIT * second, _SPIKE_LIMIT * second)
    return noise.left - excess, excess


def autocorrelation(noise: Panel, seen: Array, size: PerGeo) -> PerGeo:
    """A cautious φ for each geo, from its moves over one period and two, which no level biases."""
    pairs = [seen & lagged(seen, lag) for lag in (1, 2)]
    one, two = (masked_mean((noise - lagged(noise, lag)) ** 2, pairs[lag - 1], 1)[:, 0] for lag in (1, 2))
    count = pairs[1].sum(1).astype(noise.dtype)

    def pooled(importance: PerGeo) -> Array:
        weight = importance / (one + two + _LEAST_MOVE)
        standard_error = jnp.sqrt((importance**2 / (count + 1)).sum()) / (importance.sum() + TINY)
        margin = standard_error * (1 + _DOUBT * standard_error)
        return (weight * two).sum() / ((weight * one).sum() + TINY) - 1 + margin

    # Large geos often drift more than the many small ones, so their φ, or a geo's own, may raise the pool's.
    phi = jnp.maximum(pooled(count), pooled(count * size**2))
    excess = jnp.maximum(two / (one + _LEAST_MOVE) - 1 - phi, 0)
    return jnp.clip(phi + excess * count / (count + _POOLED_PAIRS), 0, _LARGEST_PHI)


class Variance(NamedTuple):
    """An estimate of each geo's noise variance."""

    value: PerGeo
    freedom: PerGeo

    def pooled(self, other: "Variance") -> "Variance":
        """Both estimates, weighted by their degrees of freedom."""
        freedom = self.freedom + other.freedom
        squares = self.value * self.freedom + other.value * other.freedom
        return Variance(squares / (freedom + TINY), freedom)

    @property
    def log_error(self) -> PerGeo:
        """The sampling variance of `log(value)`, to second order."""
        freedom = jnp.maximum(self.freedom, 1)
        return 2 / freedom + 2 / freedom**2

    @property
    def log(self) -> PerGeo:
        """`log(value)`, less its bias."""
        return jnp.log(self.value + TINY) + 1 / jnp.maximum(self.freedom, 1)


def with_history(own: Variance, earlier: Variance, is_calm: Array) -> Variance:
    """Add the history's estimate, scaled up if the wave is noisier for all geos."""
    is_compared = is_calm & (own.freedom > 0) & (earlier.freedom > 0)
    growth = jnp.exp(jnp.maximum(masked_mean(own.log - earlier.log, is_compared, 0), 0))
    # A history that is far noisier than the wave held a shock of its own, which must not hide this one.
    most = own.value * jnp.exp(4 * jnp.sqrt(own.log_error))
    return own.pooled(Variance(jnp.minimum(earlier.value * growth, most), earlier.freedom))


def moderated(own: Variance, log_size: PerGeo, is_calm: Array) -> Variance:
    """Borrow degrees of freedom from geos of like size, as far as their variances agree (Smyth, 2004)."""
    is_used = is_calm & (own.freedom > 0)

    def mean(values: Array) -> Array:
        return masked_mean(values, is_used, 0)

    size = log_size - mean(log_size)
    slope = mean(size * own.log) / (mean(size**2) + TINY)
    expected = mean(own.log) + slope * size
    count = is_used.sum().astype(size.dtype)
    spare = jnp.maximum(count - 2, 1)
    scatter = mean((own.log - expected) ** 2) * count / spare
    leverage = (1 + size**2 / (mean(size**2) + TINY)) / jnp.maximum(count, 1)
    # The scatter beyond sampling error, taken one standard error high, and the line's own uncertainty.
    spread = jnp.maximum(scatter * (1 + jnp.sqrt(2 / spare)) - mean(own.log_error), 0) + scatter * leverage
    freedom = jnp.where(count > 4, jnp.minimum(2 / (spread + TINY), _MOST_PRIOR_FREEDOM), 0)
    return own.pooled(Variance(jnp.exp(jnp.minimum(expected, own.log.max())), freedom))


def tail_freedom(noise: Panel, seen: Array, is_calm: Array) -> Array:
    """Student's ν for the calm geos' noise, on the heavy side, from Geary's ratio of sd to mean deviation."""
    squares, deviation = (masked_mean(values, seen, 1)[:, 0] for values in (noise**2, jnp.abs(noise)))
    count = jnp.where(is_calm, seen.sum(1), 0).astype(noise.dtype)
    freedom = jnp.maximum(count - 2, 0)
    # A short series shows less of its tails than a long one.
    excess = (squares / (deviation**2 + TINY) - jnp.pi / 2 + 0.4 / (count + 1)) * (1 + 12 / (count + 1))
    heaviness = (excess * freedom).sum() / (freedom.sum() + TINY) / 1.6 + 2 / jnp.sqrt(freedom.sum() + 1)
    return 1 / jnp.clip(heaviness, 1 / 30, 1 / 2.5)
