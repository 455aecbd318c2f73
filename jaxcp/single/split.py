"""The best single change, by the likelihood ratio of Hinkley (1970)."""

from functools import partial
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxcp import scales
from jaxcp.backend.compiling import program
from jaxcp.backend.entry import entry_point
from jaxcp.backend.sharing import program_of_shared_steps
from jaxcp.base import checks
from jaxcp.costs import Cost, Mean
from jaxcp.costs.base import check_unit_is_declared
from jaxcp.costs.levels import less_weighted_mean
from jaxcp.costs.series import (
    Series,
    batch_shape_of,
    checked_series,
)
from jaxcp.single.cost_gains import cost_gains
from jaxcp.single.mean_gains import best_gain, mean_gains
from jaxcp.single.search import Direction, Search


class Split(NamedTuple):
    """The best single change of each series."""

    location: Array
    """The index of the first point after the change; -1 if not valid."""
    gain: Array
    """The drop in the sum of squares."""
    statistic: Array
    """`gain / scale**2`."""
    valid: Array
    """Whether the series could be judged."""
    num_observed: Array
    """The number of points that are not missing."""


@entry_point
def split_gains(
    y: Float[ArrayLike, "*batch n"],
    *,
    min_size: int = 3,
    cost: str | Cost = "mean",
    weights: Float[ArrayLike, "*batch n"] | None = None,
    covariates: Float[ArrayLike, "*batch p n"] | None = None,
) -> Float[Array, "*batch n"]:
    """The drop in the sum of squares from a change in the mean at each index.

    Args:
        y: The series, with time last.
        min_size: The fewest observed points on each side.
        cost: Another cost than the sum of squares, as for `segment`.
        weights: As for `segment`.
        covariates: For `costs.Regression`.

    Returns:
        The gains: `-inf` where no change is allowed, and NaN throughout a series with an infinity, or
        one that varies by mere round-off.
    """
    series, cost = checked_series(y, cost, weights, covariates)
    return Search.checked(min_size, cost=cost, series=series).run(_split_gains, series, timed=True)


@program
def _split_gains(series: Series, search: Search) -> Array:
    y = series.y
    gains = mean_gains(y, search) if search.cost is None else cost_gains(series, search).gains
    return gains[..., : y.shape[-1]]


@entry_point
def best_split(
    y: Float[ArrayLike, "*batch n"],
    *,
    scale: Literal["sd", "mad"] | ArrayLike = "sd",
    window: int | None = None,
    min_size: int = 3,
    direction: Direction = "both",
    cost: str | Cost = "mean",
    weights: Float[ArrayLike, "*batch n"] | None = None,
    covariates: Float[ArrayLike, "*batch p n"] | None = None,
) -> Split:
    """Find the change in the mean that most lowers the sum of squares; the first, if several tie.

    Args:
        y: The series, with time last.
        scale: What the statistic is measured in: `"sd"`, `"mad"`, or a known noise level.
        window: Look only among the last `window` observed points. Means and scale use the whole series.
        min_size: The fewest observed points on each side.
        direction: Count only rises (`"up"`) or only falls (`"down"`).
        cost: Another cost, as for `segment`. The gain of a deviance needs no scale, and is the statistic.
        weights: As for `segment`. The scale is then that of a point of weight 1.
        covariates: For `costs.Regression`, whose scale is the sd of its residuals unless one is given.
    """
    series, cost = checked_series(y, cost, weights, covariates)
    search = Search.checked(min_size, window, direction, cost, series)
    check_unit_is_declared(cost)
    if isinstance(scale, str):
        checks.check_choice(("sd", "mad"), scale=scale)
        return search.run(scaled_split, series, estimator=scale)
    checks.POSITIVE.check_known(scale=scale)
    checks.check_per_series(batch_shape_of(series.y, cost), scale=scale)
    return search.run(scaled_split, series, scale, estimator="known")


@partial(program_of_shared_steps, static=("estimator",))
def scaled_split(
    series: Series, known: ArrayLike | None = None, *, search: Search, estimator: str = "sd"
) -> Split:
    """`best_split` on checked arguments."""
    if search.cost is not None:
        return _cost_split(series, search, estimator, known)
    y = series.y
    moments, gain, location = best_gain(y, search)
    scale, usable = _scale(y, moments, estimator, known)
    valid = usable & moments.finite & search.is_possible(moments.size)
    return _split(location, gain, moments.span, scale, valid, moments.size)


def on_unit_scales(series: Series, cost: Cost, estimator: str) -> Array:
    """Each channel over its own scale. One that does not vary becomes zero, and a series with no other NaN."""
    y, moments, scale, usable = _weighted_scale(series.broadcast(cost), estimator, None)
    deviations = y - moments.anchor[..., None] if cost.of_one_channel.ignores_level else y
    scaled = deviations / jnp.where(usable, scale, 1)[..., None]
    scaled = jnp.where(usable[..., None] | ~jnp.isfinite(y), scaled, 0)
    return jnp.where(usable.any(-1)[..., None, None], scaled, jnp.nan)


def _scale(y: Array, moments: scales.Moments, estimator: str, known: ArrayLike | None) -> tuple[Array, Array]:
    if estimator == "sd":
        scale, usable = moments.sd, moments.varies
    elif estimator == "mad":
        median, scale = scales.spread(y)
        usable = scales.exceeds_round_off(scale, median)
    else:
        scale = jnp.asarray(known, y.dtype)
        usable = checks.POSITIVE.holds(scale) & (moments.varies | scales.resolves(moments.anchor, scale))
    return scale, usable


def _split(location: Array, gain: Array, unit: Array, scale: Array, valid: Array, size: Array) -> Split:
    """The result, from a gain in units of `unit**2`."""
    gain = jnp.where(valid, gain, 0)
    ratio = jnp.where(valid, unit, 1) / jnp.where(valid, scale, 1)
    return Split(
        location=jnp.where(valid, location, -1),
        gain=jnp.where(valid, gain * unit * unit, jnp.nan),
        statistic=jnp.where(valid, gain * ratio * ratio, jnp.nan),
        valid=valid,
        num_observed=size,
    )


def _weighted_scale(
    series: Series, estimator: str, known: ArrayLike | None
) -> tuple[Array, scales.Moments, Array, Array]:
    """The observed values and their moments; and the scale of a point of weight 1, and whether that is usable."""
    y = series.observed()
    moments = scales.moments(y)
    scale, usable = _scale(y, moments, estimator, known)
    if series.weights is None or estimator == "known":
        return y, moments, scale, usable
    weights = series.weights[..., None, :] if series.weights.ndim < y.ndim else series.weights
    is_observed = jnp.isfinite(y)
    weights = jnp.where(is_observed, weights, 1)
    deviations = jnp.sqrt(weights) * less_weighted_mean(jnp.where(is_observed, y, 0), weights * is_observed)
    if estimator == "sd":
        squares = jnp.sum(jnp.where(is_observed, deviations, 0) ** 2, -1)
        scale = jnp.sqrt(jnp.where(usable, squares, 1) / jnp.maximum(moments.size - 1, 1))
    else:
        scale = scales.spread(jnp.where(is_observed, deviations, jnp.nan)).mad
    return y, moments, scale, usable


def _cost_split(series: Series, search: Search, estimator: str, known: ArrayLike | None) -> Split:
    found, cost = cost_gains(series, search), search.cost or Mean()
    own, gain = cost.of_one_channel, found.best
    if cost.has_channels and known is not None:
        known = jnp.asarray(known)[..., None]
    _, moments, scale, usable = _weighted_scale(series.broadcast(cost), estimator, known)
    if not own.has_unit:
        scale, usable = jnp.ones_like(moments.sd), moments.varies
    if cost.has_channels:
        scale, usable = jnp.sqrt(jnp.mean(scale**2, -1)), usable.any(-1)
    if own.takes_covariates and estimator != "known":
        num_channels, num_covariates = series.sizes(cost)
        freedom = num_channels * (found.size - own.count_parameters(1, num_covariates))
        usable &= (freedom > 0) & scales.exceeds_round_off(jnp.sqrt(found.whole_cost / freedom), scale)
        scale = jnp.sqrt(jnp.where(usable, found.whole_cost, 1) / jnp.maximum(freedom, 1))
    valid = usable & jnp.isfinite(gain) & search.is_possible(found.size)
    root_of_unit = own.root_of_unit(jnp.where(valid, scale, 1), found.typical_weight, series.sizes(cost)[0])
    return _split(found.location, gain, jnp.ones_like(gain), root_of_unit, valid, found.size)
