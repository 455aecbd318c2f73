"""A test for one change that allows for autocorrelation, by the AR-sieve bootstrap (Bühlmann, 1997)."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxcp import costs
from jaxcp.backend.compiling import program
from jaxcp.backend.entry import entry_point
from jaxcp.backend.shapes import Work, in_rounded_shape
from jaxcp.base import checks
from jaxcp.costs.levels import less_weighted_mean
from jaxcp.costs.series import Series, check_kernel_work, checked_series
from jaxcp.single.ar1 import best_step, centred, gain_under_ar1, inside
from jaxcp.single.resampling import STEPS_A_RESAMPLED_POINT, check_resampling, resampled_statistics, with_room
from jaxcp.single.search import Direction, Search
from jaxcp.single.sieve import Sieve, fit_sieve, resample
from jaxcp.single.significance import Significance, significance
from jaxcp.single.split import scaled_split

_HIGHEST_PHI = 0.98


@entry_point
def bootstrap_test(
    key: Array,
    y: Float[ArrayLike, "*batch n"],
    *,
    num_resamples: int = 999,
    alpha: ArrayLike = 0.05,
    window: int | None = None,
    min_size: int = 3,
    direction: Direction = "both",
    cost: str | costs.Cost = "mean",
    weights: Float[ArrayLike, "*batch n"] | None = None,
) -> Significance:
    """Test for one change against stationary, autocorrelated noise, by an AR-sieve bootstrap.

    For the mean cost the statistic is the best split's gain in -2 log likelihood under AR(1) noise. For
    another, or with `weights`, it is that of `best_split`; the cost must accept any real values, on one channel.
    The other arguments are those of `permutation_test`.
    """
    cost = costs.as_cost(cost)
    if isinstance(cost, costs.Poisson) or cost.has_channels:
        raise ValueError("cost must take any real values on one channel, since resamples are not counts")
    series, _ = checked_series(y, cost, weights)
    search = Search.checked(min_size, window, direction, cost, series)
    check_resampling(series.y, num_resamples, alpha)
    check_kernel_work(series, cost, num_resamples, "lower num_resamples")
    work = Work(
        ("bootstrap_test", num_resamples), lambda n: STEPS_A_RESAMPLED_POINT * num_resamples, extension=cost
    )
    test = partial(_bootstrap_test, key=checks.as_key(key), search=search, num_resamples=num_resamples)
    return in_rounded_shape(work, test, series, series.roundable_batch(None), alpha)


@partial(program, static=("num_resamples",))
def _bootstrap_test(
    series: Series, alpha: Array, key: Array, search: Search, num_resamples: int
) -> Significance:
    series = jax.tree.map(with_room, series.broadcast(None))
    split, y, weights = scaled_split(series, search=search), series.observed(), series.weights
    if weights is not None:
        # The noise is stationary once each point is on its own scale.
        weights = jnp.where(jnp.isfinite(y), weights, 1)
        y = less_weighted_mean(y, weights) * jnp.sqrt(weights)
    found = resampled_statistics(key, y, num_resamples, _fit_null, resample, _one_change, search, weights)
    return significance(split.location, found.observed, found.p_value, alpha, split.valid)


def _fit_null(z: Array, size: Array) -> Sieve:
    return fit_sieve(z, size, lowest=-_HIGHEST_PHI, highest=_HIGHEST_PHI)


def _one_change(columns: Array, size: Array, _: Sieve, search: Search, weights: Array | None = None) -> Array:
    """The evidence for each column's best split."""
    z = centred(columns, size)
    if search.cost is not None:
        rows = jnp.where(inside(size, z), z, jnp.nan).T
        series = Series(rows if weights is None else rows / jnp.sqrt(weights), weights)
        return scaled_split(series, search=search).statistic
    return gain_under_ar1(best_step(z, size, search), z, size, _HIGHEST_PHI)
