"""Weigh fits to centred series by their likelihood under AR(1) noise.

Series are packed: `size` observed points first, then zeros. Time is the first axis.
"""

import jax.numpy as jnp
from jax import Array

from jaxcp.backend.schedules import best_of_columns
from jaxcp.backend.vectors import plain_sum
from jaxcp.single.search import Search

_LEAST_UNEXPLAINED = 1e-6  # of the sum of squares; a perfect fit must not have an infinite likelihood
_TIE_SLACK = 1 - 1e-6
TINY = 1e-30  # keeps a divisor from zero


def inside(size: Array, like: Array) -> Array:
    """Which times are observed."""
    return (jnp.arange(len(like)) < size).reshape(-1, *[1] * (like.ndim - 1))


def centred(z: Array, size: Array) -> Array:
    """The observed points less their mean."""
    z = jnp.where(inside(size, z), z, 0)
    total = plain_sum(z) if z.ndim == 1 else z.sum(0)
    return jnp.where(inside(size, z), z - total / jnp.maximum(size, 1), 0)


def best_step(z: Array, size: Array, search: Search) -> Array:
    """The two means of each column's best split; zeros if it has none."""

    def terms(value: Array) -> tuple[Array, Array]:
        is_observed = value == value
        return jnp.where(is_observed, value, 0), is_observed.astype(z.dtype)

    def score(value: Array, total: Array, count: Array) -> Array:
        return search.gain(size, value == value, total, count)

    gain, location = best_of_columns(terms, score, jnp.where(inside(size, z), z, jnp.nan), _TIE_SLACK)
    is_after = jnp.arange(len(z), dtype="int32")[:, None] >= location
    total_after = jnp.where(is_after & (gain > 0), z, 0).sum(0)
    mean_after = total_after / jnp.maximum(size - location, 1)
    mean_before = -total_after / jnp.maximum(location, 1)  # the series sums to zero
    return jnp.where(is_after, mean_after, mean_before)


def gain_under_ar1(fit: Array, z: Array, size: Array, highest_phi: float) -> Array:
    """By how much `fit` lowers -2 log likelihood against a constant, each with its own φ."""
    total = jnp.maximum((z * z).sum(0), TINY)
    residuals = jnp.where(inside(size, z), z - fit, 0)
    return _deviance(z, size, total, highest_phi) - _deviance(residuals, size, total, highest_phi)


def _deviance(residuals: Array, size: Array, total: Array, highest_phi: float) -> Array:
    """-2 log likelihood as stationary AR(1) noise, up to a constant. `total` is the series' sum of squares."""
    squares = (residuals * residuals).sum(0)
    lagged_products = (residuals[1:] * residuals[:-1]).sum(0)
    end_squares = residuals[0] ** 2 + residuals[jnp.maximum(size - 1, 0)] ** 2
    phi = jnp.clip(lagged_products / (squares + _LEAST_UNEXPLAINED * total), 0, highest_phi)
    unexplained = (squares + phi * phi * (squares - end_squares) - 2 * phi * lagged_products) / total
    return size * jnp.log(jnp.maximum(unexplained, 0) + _LEAST_UNEXPLAINED) - jnp.log1p(-phi * phi)
