"""BIC and ROBIN: the best split against a threshold."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxcp.core import checks
from jaxcp.costs import Cost
from jaxcp.offline.costed import batch_shape_of, checked_series
from jaxcp.offline.split import Direction, Search, Split, scaled_split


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
        cost: Another cost, as for `best_split`.
    """
    y, cost = checked_series(y, cost)
    checks.POSITIVE.check(c=c)
    _check_shapes(batch_shape_of(y, cost), threshold, c=c)
    return _bic(y, Search.checked(min_size, window, direction, cost), c, threshold)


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
        cost: Another cost, as for `best_split`.
    """
    y, cost = checked_series(y, cost)
    checks.POSITIVE.check(k=k)
    checks.SHARE.check(lam=lam)
    _check_shapes(batch_shape_of(y, cost), threshold, k=k, lam=lam)
    return _robin(y, Search.checked(min_size, window, direction, cost), k, lam, threshold)


def _check_shapes(batch_shape: tuple[int, ...], threshold: Any, **options: Any) -> None:
    if threshold is not None:
        checks.NUMBER.check(threshold=threshold)
    checks.check_per_series(batch_shape, threshold=threshold, **options)


@jax.jit
def _bic(y: Array, search: Search, c: Array, threshold: Array | None) -> Detection:
    split = scaled_split(y, search, "sd")
    formula = c * jnp.log(_searched(split, search))
    return _decide(split, formula if threshold is None else threshold, checks.POSITIVE.holds(c))


@jax.jit
def _robin(y: Array, search: Search, k: Array, lam: Array, threshold: Array | None) -> Detection:
    split = scaled_split(y, search, "mad")
    n = _searched(split, search)
    formula = k * (lam * jnp.log(n) + (1 - lam) * jnp.sqrt(n))
    options_hold = checks.POSITIVE.holds(k) & checks.SHARE.holds(lam)
    return _decide(split, formula if threshold is None else threshold, options_hold)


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
