"""Tests that allow for autocorrelation: for one change, and for any change or trend."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import ArrayLike, Float

from jaxcp import costs, scales
from jaxcp.backend.arithmetic import share_of
from jaxcp.backend.batching import each_row, map_series, on_flat_batch
from jaxcp.backend.entry import entry_point
from jaxcp.backend.vectors import plain_max, plain_sum
from jaxcp.base import checks, limits, precision
from jaxcp.base.arrays import at_least
from jaxcp.base.gaps import pack_rows
from jaxcp.base.random import random_words, unit_interval
from jaxcp.costs.series import checked_series
from jaxcp.detection.evidence import HIGHEST_PHI, HIGHEST_SINGLE_PHI, any_change, one_change
from jaxcp.detection.spikes import clip_spikes, spike_reach
from jaxcp.single.sieve import centred, fit_sieve, inside, resample, resample_length
from jaxcp.single.significance import Significance, significance
from jaxcp.single.split import Direction, Search, scaled_split

FEWEST_POINTS = 10
_LOWEST_NULL_PHI = 0.38  # a short series can't rule out this much
_GROSS = 3  # spikes this many reaches out are resampled as they are, without an echo
_FARTHEST = 1e6
_LANES = 64
_STEPS_A_RESAMPLED_POINT = 20

_Statistic = Callable[[Array, Array, Any], Array]  # (centred columns, their size, options) -> one value each


class ChangeTest(NamedTuple):
    """Whether each series holds any change or trend."""

    statistic: Array
    """The best model's gain in -2 log likelihood over a constant, less a penalty for each further change."""
    p_value: Array
    detected: Array
    valid: Array
    resampled: Array
    """`[..., num_resamples]`. Series share their resampled times, so these keep their joint distribution."""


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
    y = _checked(checked_series(y, cost)[0], num_resamples, alpha)
    return _bootstrap_test(checks.as_key(key), y, search, alpha, num_resamples)


@entry_point
def change_test(
    key: Array, y: Float[ArrayLike, "*batch n"], *, num_resamples: int = 255, alpha: ArrayLike = 0.05
) -> ChangeTest:
    """Test for any number of changes in level, or a trend, against autocorrelated noise with spikes.

    This is the gate of `detect` and `screen`. A series needs ten points.
    """
    y = _checked(precision.centred(y).values, num_resamples, alpha)
    return _change_test(checks.as_key(key), y, alpha, num_resamples)


def _checked(y: Array, num_resamples: int, alpha: Any) -> Array:
    checks.check_static_count(num_resamples=num_resamples)
    steps = _STEPS_A_RESAMPLED_POINT * num_resamples * y.shape[-1]
    limits.check_work("y", y.shape, steps, "lower num_resamples, or average the points in blocks")
    checks.PROBABILITY.check(alpha=alpha)
    checks.check_per_series(y.shape[:-1], alpha=alpha)
    return at_least(8, y)  # room for the running medians


def _bootstrap(
    key: Array, y: Array, options: Any, statistic: _Statistic, count: int, is_gate: bool
) -> tuple[Array, Array, Array, Array]:
    """Each series' statistic, its resamples', the p-value, and whether the series varies."""
    lanes = _LANES if count >= _LANES // 2 else _LANES // 2  # fewer would not vectorise
    num_chunks, shape = math.ceil((count + 1) / lanes), (resample_length(y.shape[-1]), lanes)
    bounds = (_LOWEST_NULL_PHI, HIGHEST_PHI) if is_gate else (-HIGHEST_SINGLE_PHI, HIGHEST_SINGLE_PHI)

    def prepare(row: tuple[Array, Array]) -> tuple[Any, Array]:
        (z, varies), size = _standardised(*row), row[1]
        reach: Any = spike_reach(z, size, plain_sum) if is_gate else None
        calm = _without_gross_spikes(z, size, reach) if is_gate else z
        return (z, fit_sieve(calm, size, *bounds), z - calm if is_gate else None, reach), varies

    def run(rows: Array, shared: Any) -> tuple[Array, Array]:
        key, options = shared
        gaps, packed = pack_rows(rows, 0)
        series, varies = each_row(prepare, (packed, gaps.size))

        def chunk(index: Array) -> Array:
            uniform = unit_interval(random_words(key, shape, index)[0]).astype(rows.dtype)

            def one(row: Any) -> Array:
                # The series itself rides in the first lane, so one program serves it and its resamples.
                z, sieve, spikes, reach = row
                columns = jnp.where(
                    (jnp.arange(lanes) == 0) & (index == 0), z[:, None], resample(sieve, uniform, spikes)
                )
                columns = centred(clip_spikes(columns, sieve.size, reach) if is_gate else columns, sieve.size)
                return statistic(columns, sieve.size, options)

            return map_series(one, series, at_once=max(1, 2**20 // shape[0]))

        values = lax.map(chunk, jnp.arange(num_chunks, dtype="int32"))
        return values.swapaxes(0, 1).reshape(len(rows), num_chunks * lanes)[:, : count + 1], varies

    values, varies = on_flat_batch(run, y.shape[:-1], y, (key, options))
    reached = jnp.sum(~(values < values[..., :1] - 1e-3), -1)
    return values[..., 0], values[..., 1:], share_of(reached, count + 1, y.dtype), varies


def _standardised(packed: Array, size: Array) -> tuple[Array, Array]:
    """One series on a unit scale, and whether it varies."""
    is_finite = plain_max(jnp.abs(packed)) < jnp.inf
    packed = jnp.where(is_finite, packed, 0)
    # The level and the unit come from running medians, so that no spike, however large, costs digits.
    medians = clip_spikes(packed, size, 0)
    z, smooth = (jnp.where(inside(size, packed), values - medians[0], 0) for values in (packed, medians))
    largest, largest_smooth = plain_max(jnp.abs(z)), plain_max(jnp.abs(smooth))
    varies = is_finite & scales.exceeds_round_off(largest / 2, medians[0])
    unit = jnp.where(largest_smooth > 0, largest_smooth, largest)
    return jnp.clip(z / jnp.where(varies, unit, 1), -_FARTHEST, _FARTHEST), varies


def _without_gross_spikes(z: Array, size: Array, reach: Array) -> Array:
    """Clip only what stands alone. A large shock with an echo lifts its neighbours, and must stay whole."""
    median = clip_spikes(z, size, 0)
    return clip_spikes(z, size, _GROSS * reach + 3 * jnp.abs(centred(median, size)))


@partial(jax.jit, static_argnames="count")
def _bootstrap_test(key: Array, y: Array, search: Search, alpha: Array, count: int) -> Significance:
    split = scaled_split(y, search, "sd")
    statistic, _, p_value, _ = _bootstrap(key, y, search, one_change, count, is_gate=False)
    return significance(split.location, statistic, p_value, alpha, split.valid)


@partial(jax.jit, static_argnames="count")
def _change_test(key: Array, y: Array, alpha: Array, count: int) -> ChangeTest:
    statistic, resampled, p_value, varies = _bootstrap(key, y, (), any_change, count, is_gate=True)
    found = significance(
        jnp.int32(-1), statistic, p_value, alpha, varies & ((y == y).sum(-1) >= FEWEST_POINTS)
    )
    return ChangeTest(*found[1:], jnp.where(found.valid[..., None], resampled, jnp.nan))  # type: ignore[call-arg]
