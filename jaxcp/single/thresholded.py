"""BIC (Schwarz, 1978; Yao, 1988) and ROBIN, its form with a robust scale: the best split against a threshold."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxcp.backend.entry import entry_point
from jaxcp.backend.sharing import program_of_shared_steps
from jaxcp.backend.snapshots import revised
from jaxcp.base import checks
from jaxcp.costs import Channels, Cost
from jaxcp.costs.base import check_unit_is_declared
from jaxcp.costs.series import Series, batch_shape_of, checked_series
from jaxcp.single.allowance import allowance, sparse_allowance
from jaxcp.single.search import Direction, Search
from jaxcp.single.split import Split, on_unit_scales, scaled_split


class Detection(NamedTuple):
    """A detector's verdict on each series."""

    location: Array
    """The best split, whether or not it is detected; -1 if not valid."""
    statistic: Array
    threshold: Array
    detected: Array
    """`statistic > threshold`."""
    valid: Array
    """Whether the series could be judged."""


@entry_point
def bic(
    y: Float[ArrayLike, "*batch n"],
    *,
    c: ArrayLike = 2.0,
    window: int | None = None,
    min_size: int = 3,
    threshold: ArrayLike | None = None,
    direction: Direction = "both",
    cost: str | Cost = "mean",
    weights: Float[ArrayLike, "*batch n"] | None = None,
    covariates: Float[ArrayLike, "*batch p n"] | None = None,
) -> Detection:
    """Detect a change in the mean when `gain / sd**2` exceeds `c * log(n)`.

    The formula promises no false-positive rate. For one, pass a `threshold` from `calibrate`.

    Args:
        y: The series, with time last.
        c: The threshold's factor.
        window: Look only among the last `window` observed points; it then stands for `n`.
        min_size: The fewest observed points on each side.
        threshold: A value to use in place of the formula.
        direction: Count only rises (`"up"`) or only falls (`"down"`).
        cost: Another cost, as for `best_split`. If it lets several parameters or channels change, the
            threshold rises so that false alarms are about as rare as for the mean. Each channel is put on its
            own scale.
        weights: As for `segment`.
        covariates: For `costs.Regression`.
    """
    series, cost = checked_series(y, cost, weights, covariates)
    check_unit_is_declared(cost)
    checks.POSITIVE.check(c=c)
    _check_shapes(batch_shape_of(series.y, cost), threshold, c=c)
    return Search.checked(min_size, window, direction, cost, series).run(_bic, series, c, threshold)


@entry_point
def robin(
    y: Float[ArrayLike, "*batch n"],
    *,
    k: ArrayLike = 2.0,
    lam: ArrayLike = 0.5,
    window: int | None = None,
    min_size: int = 3,
    threshold: ArrayLike | None = None,
    direction: Direction = "both",
    cost: str | Cost = "mean",
    weights: Float[ArrayLike, "*batch n"] | None = None,
    covariates: Float[ArrayLike, "*batch p n"] | None = None,
) -> Detection:
    """Detect a change in the mean when `gain / mad**2` exceeds `k * (lam * log(n) + (1 - lam) * sqrt(n))`.

    A series whose MAD is zero, because over half its values tie, is not valid.

    Args:
        y: The series, with time last.
        k: The threshold's factor.
        lam: The weight of `log(n)` against `sqrt(n)`.
        window: Look only among the last `window` observed points; it then stands for `n`.
        min_size: The fewest observed points on each side.
        threshold: A value to use in place of the formula.
        direction: Count only rises (`"up"`) or only falls (`"down"`).
        cost: Another cost, as for `bic`.
        weights: As for `segment`.
        covariates: For `costs.Regression`.
    """
    series, cost = checked_series(y, cost, weights, covariates)
    check_unit_is_declared(cost)
    checks.POSITIVE.check(k=k)
    checks.SHARE.check(lam=lam)
    _check_shapes(batch_shape_of(series.y, cost), threshold, k=k, lam=lam)
    return Search.checked(min_size, window, direction, cost, series).run(_robin, series, k, lam, threshold)


def _check_shapes(batch_shape: tuple[int, ...], threshold: ArrayLike | None, **options: ArrayLike) -> None:
    if threshold is not None:
        checks.NUMBER.check(threshold=threshold)
    checks.check_per_series(batch_shape, threshold=threshold, **options)


@program_of_shared_steps
def _bic(series: Series, c: Array, threshold: Array | None, search: Search) -> Detection:
    split = _best(series, search, "sd")
    if threshold is None:
        n = _searched(split, search)
        threshold = _raised_for_cost(c * jnp.log(n), series, n, search)
    return _decide(split, threshold, checks.POSITIVE.holds(c))


@program_of_shared_steps
def _robin(series: Series, k: Array, lam: Array, threshold: Array | None, search: Search) -> Detection:
    split = _best(series, search, "mad")
    if threshold is None:
        n = _searched(split, search)
        threshold = _raised_for_cost(k * (lam * jnp.log(n) + (1 - lam) * jnp.sqrt(n)), series, n, search)
    return _decide(split, threshold, checks.POSITIVE.holds(k) & checks.SHARE.holds(lam))


def _best(series: Series, search: Search, estimator: str) -> Split:
    cost = search.cost
    if cost is None or not cost.has_channels or not cost.of_one_channel.has_unit:
        return scaled_split(series, search=search, estimator=estimator)
    scaled = series._replace(y=revised(on_unit_scales(series, cost, estimator), "channels' scales"))
    if cost.of_one_channel.takes_covariates:
        return scaled_split(scaled, search=search, estimator=estimator)
    return scaled_split(scaled, 1.0, search=search, estimator="known")


def _raised_for_cost(for_the_mean: Array, series: Series, n: Array, search: Search) -> Array:
    cost = search.cost
    if cost is None:
        return for_the_mean
    num_channels, num_covariates = series.sizes(cost)
    if isinstance(cost, Channels) and cost.sparse:
        return for_the_mean + sparse_allowance(num_channels)
    freedom = cost.count_parameters(num_channels, num_covariates)
    if freedom <= 1:
        return for_the_mean
    return for_the_mean + revised(allowance(cost, freedom, num_channels, n, search.min_size), "thresholds")


def _searched(split: Split, search: Search) -> Array:
    return jnp.clip(split.num_observed, 1, search.window).astype(split.statistic.dtype)


def _decide(split: Split, threshold: Array, options_hold: Array) -> Detection:
    threshold = jnp.asarray(threshold, split.statistic.dtype)
    valid = split.valid & options_hold & checks.NUMBER.holds(threshold)
    return Detection(
        location=jnp.where(valid, split.location, -1),
        statistic=jnp.where(valid, split.statistic, jnp.nan),
        threshold=jnp.where(valid, threshold, jnp.nan),
        detected=valid & (split.statistic > threshold),
        valid=valid,
    )
