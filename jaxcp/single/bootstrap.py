"""A test for one change that allows for autocorrelation, by the AR-sieve bootstrap (Bühlmann, 1997)."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxcp import costs
from jaxcp.backend.entry import entry_point
from jaxcp.base import checks
from jaxcp.costs.series import checked_series
from jaxcp.single.ar1 import best_step, centred, gain_under_ar1, inside
from jaxcp.single.resampling import check_resampling, resampled_statistics
from jaxcp.single.sieve import Sieve, fit_sieve, resample
from jaxcp.single.significance import Significance, significance
from jaxcp.single.split import Direction, Search, scaled_split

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
) -> Significance:
    """Test for one change against stationary, autocorrelated noise, by an AR-sieve bootstrap.

    For the mean cost the statistic is the best split's gain in -2 log likelihood under AR(1) noise. For
    another it is that of `best_split`; it must accept any real values, on one channel. The other arguments
    are those of `permutation_test`.
    """
    search = Search.checked(min_size, window, direction, cost)
    if isinstance(search.cost, costs.Poisson | costs.Channels):
        raise ValueError("cost must take any real values on one channel, since resamples are not counts")
    series, _ = checked_series(y, cost)
    series = check_resampling(series, num_resamples, alpha)
    return _bootstrap_test(checks.as_key(key), series, search, alpha, num_resamples)


@partial(jax.jit, static_argnames="num_resamples")
def _bootstrap_test(key: Array, y: Array, search: Search, alpha: Array, num_resamples: int) -> Significance:
    split = scaled_split(y, search, "sd")
    found = resampled_statistics(key, y, num_resamples, _fit_null, resample, _one_change, search)
    return significance(split.location, found.observed, found.p_value, alpha, split.valid)


def _fit_null(z: Array, size: Array) -> Sieve:
    return fit_sieve(z, size, lowest=-_HIGHEST_PHI, highest=_HIGHEST_PHI)


def _one_change(columns: Array, size: Array, _: Sieve, search: Search) -> Array:
    """The evidence for each column's best split."""
    z = centred(columns, size)
    if search.cost is not None:
        return scaled_split(jnp.where(inside(size, z), z, jnp.nan).T, search, "sd").statistic
    return gain_under_ar1(best_step(z, size, search), z, size, _HIGHEST_PHI)
