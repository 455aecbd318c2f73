"""Resample a series through an autoregression fitted to it: the sieve bootstrap of Bühlmann (1997).

Series are packed: `size` observed points first, then zeros. Time is the first axis.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcp.backend.loops import loop_nest, tight_scan
from jaxcp.backend.vectors import plain_sum
from jaxcp.base.arrays import take
from jaxcp.single.ar1 import TINY, centred

BURN_IN = 32  # draws before a resample's first point
_ORDER = 4
# Sample correlations of a short series are biased low, by about these over n.
_FIRST_LAG_BIAS, _FIRST_LAG_BIAS_SLOPE = 1, 4
_LATER_LAG_BIASES = 3, 0, 0
_BIAS_IN_TESTING = 2
_STANDS_OUT = 4  # a squared z-score
_HIGHEST_PARTIAL = 0.95
_LEAST_UNEXPLAINED = 1e-12


class Sieve(NamedTuple):
    """An autoregression and the shocks that drove it."""

    coefficients: Array
    shocks: Array
    size: Array


def fit_sieve(z: Array, size: Array, lowest: float, highest: float) -> Sieve:
    """Fit an autoregression to one series.

    What it simulates is at least as persistent as AR(1) with φ = `lowest`, and has a lag-one correlation of at
    most `highest`.
    """
    z, count = centred(z, size), jnp.maximum(size, 1).astype(z.dtype)
    padded = jnp.pad(z, (_ORDER, 0))
    lagged = [padded[_ORDER - lag : len(padded) - lag] for lag in range(1, _ORDER + 1)]
    squares = jnp.maximum(plain_sum(z * z), TINY)
    correlations = [plain_sum(past * z) / squares for past in lagged]
    (first, *later), unexplained = _partial_correlations(correlations)
    later = [jnp.where(count * (p + _BIAS_IN_TESTING / count) ** 2 > _STANDS_OUT, p, 0) for p in later]

    # Each lag multiplies the long-run variance by (1 + p) / (1 - p), so later lags lower the first one's floor.
    floor_odds = (1 + lowest) / (1 - lowest) * math.prod(jnp.minimum((1 - p) / (1 + p), 1) for p in later)
    unbiased_first = first + (_FIRST_LAG_BIAS + _FIRST_LAG_BIAS_SLOPE * first) / count
    fitted = [first]
    simulated = [jnp.clip(unbiased_first, (floor_odds - 1) / (floor_odds + 1), highest)]
    for partial, bias in zip(later, _LATER_LAG_BIASES):
        fitted = _with_next_lag(fitted, partial)
        simulated = _with_next_lag(simulated, jnp.minimum(partial + bias / count, _HIGHEST_PARTIAL))

    shocks = z - sum(coefficient * past for coefficient, past in zip(fitted, lagged))
    shocks *= jnp.where(jnp.arange(len(z)) == 0, jnp.sqrt(unexplained), 1)  # the first point has no past
    return Sieve(jnp.stack(simulated), centred(shocks, size), size)


def _with_next_lag(coefficients: list[Array], partial: Array) -> list[Array]:
    """One step of the Levinson–Durbin recursion."""
    earlier = (own - partial * mirrored for own, mirrored in zip(coefficients, reversed(coefficients)))
    return [*earlier, partial]


def _partial_correlations(correlations: list[Array]) -> tuple[list[Array], Array]:
    """Those of each lag, and the share of the variance that they leave unexplained."""
    coefficients: list[Array] = []
    partials, unexplained = [], jnp.ones_like(correlations[0])
    for lag, correlation in enumerate(correlations):
        predicted = sum(a * b for a, b in zip(coefficients, reversed(correlations[:lag])))
        partial = (correlation - predicted) / unexplained
        coefficients = _with_next_lag(coefficients, partial)
        unexplained = unexplained * (1 - partial**2) + _LEAST_UNEXPLAINED
        partials.append(partial)
    return partials, unexplained


def resample(sieve: Sieve, uniform: Array, spikes: Array | None = None) -> Array:
    """Series `[n, count]` from uniform numbers `[BURN_IN + n, count]`. Spikes go with their shocks."""

    def pick(uniform: Array, size: Array, largest: Array) -> Array:
        picks = jnp.minimum((uniform * size).astype("int32"), jnp.maximum(size - 1, 0))
        # One shock may decide the statistic, and a third of plain resamples would lack it.
        time = jnp.arange(len(picks), dtype="int32")[:, None]
        return jnp.where(time == BURN_IN + picks[0], largest, picks)

    def autoregress(past: tuple[Array, ...], shock: Array) -> tuple[tuple[Array, ...], Array]:
        value = shock + sum(coefficient * lagged for coefficient, lagged in zip(sieve.coefficients, past))
        return (value, *past[:-1]), value

    surprises = sieve.shocks if spikes is None else sieve.shocks + spikes
    # In a loop of their own, since they would not vectorise inside the gather.
    picks = loop_nest(pick)(uniform, sieve.size, jnp.argmax(jnp.abs(surprises)).astype("int32"))
    shocks = take(sieve.shocks, picks)
    _, series = tight_scan(autoregress, (jnp.zeros_like(shocks[0]),) * _ORDER, shocks)
    series, picks = series[BURN_IN:], picks[BURN_IN:]
    return series if spikes is None else series + take(spikes, picks)
