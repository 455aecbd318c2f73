"""BIC (Schwarz, 1978; Yao, 1988) and ROBIN, its form with a robust scale: the best split against a threshold."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxcp.backend.entry import entry_point
from jaxcp.backend.snapshots import revised
from jaxcp.base import checks
from jaxcp.costs import Cost
from jaxcp.costs.base import check_unit_is_declared
from jaxcp.costs.series import batch_shape_of, checked_series
from jaxcp.single.allowance import allowance
from jaxcp.single.split import Direction, Search, Split, on_unit_scales, scaled_split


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
    """
    y, cost = checked_series(y, cost)
    check_unit_is_declared(cost)
    checks.POSITIVE.check(c=c)
    _check_shapes(batch_shape_of(y, cost), threshold, c=c)
    return _bic(y, Search.checked(min_size, window, direction, cost), c, threshold)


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
    """
    y, cost = checked_series(y, cost)
    check_unit_is_declared(cost)
    checks.POSITIVE.check(k=k)
    checks.SHARE.check(lam=lam)
    _check_shapes(batch_shape_of(y, cost), threshold, k=k, lam=lam)
    return _robin(y, Search.checked(min_size, window, direction, cost), k, lam, threshold)


def _check_shapes(batch_shape: tuple[int, ...], threshold: ArrayLike | None, **options: ArrayLike) -> None:
    if threshold is not None:
        checks.NUMBER.check(threshold=threshold)
    checks.check_per_series(batch_shape, threshold=threshold, **options)


@jax.jit
def _bic(y: Array, search: Search, c: Array, threshold: Array | None) -> Detection:
    split = _best(y, search, "sd")
    if threshold is None:
        n = _searched(split, search)
        threshold = _raised_for_cost(c * jnp.log(n), y, n, search)
    return _decide(split, threshold, checks.POSITIVE.holds(c))


@jax.jit
def _robin(y: Array, search: Search, k: Array, lam: Array, threshold: Array | None) -> Detection:
    split = _best(y, search, "mad")
    if threshold is None:
        n = _searched(split, search)
        threshold = _raised_for_cost(k * (lam * jnp.log(n) + (1 - lam) * jnp.sqrt(n)), y, n, search)
    return _decide(split, threshold, checks.POSITIVE.holds(k) & checks.SHARE.holds(lam))


def _best(y: Array, search: Search, estimator: str) -> Split:
    cost = search.cost
    if cost is None or not cost.has_channels or not cost.of_one_channel.in_squared_units:
        return scaled_split(y, search, estimator)
    scaled = revised(on_unit_scales(y, cost, estimator), "channels' scales")
    return scaled_split(scaled, search, "known", 1.0)


def _raised_for_cost(for_the_mean: Array, y: Array, n: Array, search: Search) -> Array:
    if search.cost is None:
        return for_the_mean
    num_channels = y.shape[-2] if search.cost.has_channels else 1
    if num_channels * search.cost.of_one_channel.num_parameters <= 1:
        return for_the_mean
    return for_the_mean + revised(allowance(search.cost, num_channels, n, search.min_size), "thresholds")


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
