"""Resample a series through an autoregression fitted to it, and weigh fits under AR(1) noise.

Series are packed: `size` observed points first, then zeros. Time is the first axis.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcp.backend.cpu.fusion import fused
from jaxcp.backend.vectors import plain_sum
from jaxcp.base.arrays import take

_ORDER = 4
_BURN_IN = 32
_SECOND_LAG_BIAS = 3  # over n
_LEAST_UNEXPLAINED = 1e-6


class Sieve(NamedTuple):
    """An autoregression and the shocks that drove it."""

    coefficients: Array
    shocks: Array
    size: Array


def inside(size: Array, like: Array) -> Array:
    """Which times are observed."""
    return (jnp.arange(len(like)) < size).reshape(-1, *[1] * (like.ndim - 1))


def centred(z: Array, size: Array) -> Array:
    """The observed points less their mean."""
    z = jnp.where(inside(size, z), z, 0)
    total = plain_sum(z) if z.ndim == 1 else z.sum(0)
    return jnp.where(inside(size, z), z - total / jnp.maximum(size, 1), 0)


def _extended(coefficients: list[Array], partial: Array) -> list[Array]:
    return [*(a - partial * b for a, b in zip(coefficients, reversed(coefficients))), partial]


def fit_sieve(z: Array, size: Array, lowest: float, highest: float) -> Sieve:
    """Fit an autoregression to one series.

    What it simulates is at least as persistent as AR(1) with φ = `lowest`, and has a lag-one correlation of at
    most `highest`.
    """
    z, count = centred(z, size), jnp.maximum(size, 1).astype(z.dtype)
    padded = jnp.pad(z, (_ORDER, 0))
    lagged = [padded[_ORDER - lag : len(padded) - lag] for lag in range(1, _ORDER + 1)]
    squares = jnp.maximum(plain_sum(z * z), 1e-30)
    (first, *later), unexplained = _partial_correlations([plain_sum(past * z) / squares for past in lagged])
    # Higher lags count only where they stand out; sample correlations of a short series are biased low.
    later = [jnp.where(count * (p + 2 / count) ** 2 > 4, p, 0) for p in later]
    odds = (1 + lowest) / (1 - lowest) * math.prod(jnp.minimum((1 - p) / (1 + p), 1) for p in later)
    fitted, simulated = [first], [jnp.clip(first + (1 + 4 * first) / count, (odds - 1) / (odds + 1), highest)]
    for partial, bias in zip(later, (_SECOND_LAG_BIAS, 0, 0)):
        fitted = _extended(fitted, partial)
        simulated = _extended(simulated, jnp.minimum(partial + bias / count, 0.95))
    shocks = z - sum(coefficient * past for coefficient, past in zip(fitted, lagged))
    shocks *= jnp.where(jnp.arange(len(z)) == 0, jnp.sqrt(unexplained), 1)
    return Sieve(jnp.stack(simulated), centred(shocks, size), size)


def _partial_correlations(correlations: list[Array]) -> tuple[list[Array], Array]:
    """By Levinson's recursion; and the share of the variance that they leave unexplained."""
    fitted: list[Array] = []
    partials, unexplained = [], jnp.ones_like(correlations[0])
    for lag, correlation in enumerate(correlations):
        partial = (correlation - sum(a * b for a, b in zip(fitted, correlations[:lag][::-1]))) / unexplained
        fitted, unexplained = _extended(fitted, partial), unexplained * (1 - partial**2) + 1e-12
        partials.append(partial)
    return partials, unexplained


def resample(sieve: Sieve, uniform: Array, spikes: Array | None = None) -> Array:
    """Series `[n, lanes]` from uniform numbers `[resample_length(n), lanes]`. Spikes go with their shocks."""

    def colour(coefficients: Array, shocks: Array) -> Array:
        def step(past: tuple[Array, ...], shock: Array) -> tuple[tuple[Array, ...], Array]:
            value = shock + sum(c * p for c, p in zip(coefficients, past))
            return (value, *past[:-1]), value

        return lax.scan(step, (jnp.zeros_like(shocks[0]),) * _ORDER, shocks)[1][_BURN_IN:]

    def pick(uniform: Array, size: Array, largest: Array) -> Array:
        # One shock may decide the statistic, and a third of plain resamples would lack it.
        picks = jnp.minimum((uniform * size).astype("int32"), jnp.maximum(size - 1, 0))
        return jnp.where(
            jnp.arange(len(picks), dtype="int32")[:, None] == _BURN_IN + picks[0], largest, picks
        )

    largest = jnp.argmax(jnp.abs(sieve.shocks if spikes is None else sieve.shocks + spikes)).astype("int32")
    picks = fused(pick)(uniform, sieve.size, largest)  # inside a gather, it would not vectorise

    series = fused(colour)(sieve.coefficients, take(sieve.shocks, picks))
    return series if spikes is None else series + take(spikes, picks[_BURN_IN:])


def resample_length(n: int) -> int:
    """How many draws a resample of `n` points takes."""
    return n + _BURN_IN


def ar1_deviance(residuals: Array, size: Array, total: Array, highest: float) -> Array:
    """-2 log likelihood of residuals as AR(1) noise, up to a constant. `total` is the series' sum of squares."""
    squares, products = (residuals * residuals).sum(0), (residuals[1:] * residuals[:-1]).sum(0)
    ends = residuals[0] ** 2 + residuals[jnp.maximum(size - 1, 0)] ** 2
    total = jnp.maximum(total, 1e-30)
    phi = jnp.clip(products / (squares + _LEAST_UNEXPLAINED * total), 0, highest)
    unexplained = (squares + phi * phi * (squares - ends) - 2 * phi * products) / total
    return size * jnp.log(jnp.maximum(unexplained, 0) + _LEAST_UNEXPLAINED) - jnp.log1p(-phi * phi)
