"""A test for any change or trend, by the AR-sieve bootstrap (Bühlmann, 1997) with spikes set apart."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxcp import scales
from jaxcp.backend.compiling import program
from jaxcp.backend.entry import entry_point
from jaxcp.backend.shapes import Work, in_rounded_shape
from jaxcp.base import checks, precision
from jaxcp.detection.evidence import HIGHEST_PHI, any_change
from jaxcp.detection.preparing import FEWEST_POINTS
from jaxcp.detection.spikes import clip_spikes, spike_reach
from jaxcp.single.ar1 import centred
from jaxcp.single.resampling import check_resampling, resampled_statistics, with_room
from jaxcp.single.sieve import Sieve, fit_sieve, resample
from jaxcp.single.significance import significance

_STEPS_A_RESAMPLED_POINT = 50
_LOWEST_NULL_PHI = 0.38  # a short series can't rule out this much
_GROSS_REACHES = 3  # spikes this far out are resampled as they are, without an echo
_ECHO_ALLOWANCE = 3  # times the neighbours' own distance from the mean


class ChangeTest(NamedTuple):
    """Whether each series holds any change or trend."""

    statistic: Array
    """The best model's gain in -2 log likelihood over a constant, less a penalty for each further change."""
    p_value: Array
    detected: Array
    valid: Array
    resampled: Array
    """`[..., num_resamples]`. Series share their resampled times, so these keep their joint distribution."""


class _Null(NamedTuple):
    sieve: Sieve
    gross_spikes: Array
    reach: Array


@entry_point
def change_test(
    key: Array, y: Float[ArrayLike, "*batch n"], *, num_resamples: int = 255, alpha: ArrayLike = 0.05
) -> ChangeTest:
    """Test for any number of changes in level, or a trend, against autocorrelated noise with spikes.

    Its p-value is by the bootstrap, where that of `find_changes` is by a formula. A series needs ten points.
    """
    series = precision.centred(y).values
    check_resampling(series, num_resamples, alpha)
    work = Work(("change_test", num_resamples), lambda n: _STEPS_A_RESAMPLED_POINT * num_resamples)
    test = partial(_change_test, key=checks.as_key(key), num_resamples=num_resamples)
    return in_rounded_shape(work, test, series, series.shape[:-1], alpha)


@partial(program, static=("num_resamples",))
def _change_test(y: Array, alpha: Array, key: Array, num_resamples: int) -> ChangeTest:
    found = resampled_statistics(key, with_room(y), num_resamples, _fit_null, _draw, _statistic)
    is_judged = found.varies & ((y == y).sum(-1) >= FEWEST_POINTS)
    verdict = significance(jnp.int32(-1), found.observed, found.p_value, alpha, is_judged)
    resampled = jnp.where(verdict.valid[..., None], found.resampled, jnp.nan)
    return ChangeTest(verdict.statistic, verdict.p_value, verdict.detected, verdict.valid, resampled)


def _fit_null(z: Array, size: Array) -> _Null:
    reach = spike_reach(z, size)
    # Clip only what stands alone. A large shock with an echo lifts its neighbours, and must stay whole.
    echo = jnp.abs(centred(scales.nearest_medians(z, size), size))
    calm = clip_spikes(z, size, _GROSS_REACHES * reach + _ECHO_ALLOWANCE * echo)
    return _Null(fit_sieve(calm, size, _LOWEST_NULL_PHI, HIGHEST_PHI), z - calm, reach)


def _draw(null: _Null, uniform: Array) -> Array:
    return resample(null.sieve, uniform, null.gross_spikes)


def _statistic(columns: Array, size: Array, null: _Null, _: object) -> Array:
    return any_change(centred(clip_spikes(columns, size, null.reach), size), size)
