"""What each single change in the mean gains, from running sums."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcp import scales
from jaxcp.backend.reductions import Score, Terms
from jaxcp.backend.schedules import Schedule, run_kernel
from jaxcp.backend.sharing import shared_step
from jaxcp.base import checks
from jaxcp.base.arrays import counter_type
from jaxcp.single.search import Search

_TIE_SPACINGS = 32  # gains this close are a tie, which rounding must not break
_CLEAN_STEP_MARGIN = 0.1  # over n; the neighbour of a clean step gains at least 4 / n less


def _suffix_gains(moments: scales.Moments, search: Search, y: Array) -> tuple[Terms, Score]:
    """The gain as a score on sums from the end, which are short and exact where a window looks."""

    def terms(value: Array) -> tuple[Array, Array]:
        return moments.standardise(value), (value == value).astype(counter_type(y))

    def gain(value: Array, total_after: Array, size_after: Array) -> Array:
        return search.gain(moments.size, value == value, total_after, size_after)

    return terms, gain


def _gains_kernel(schedule: Schedule, y: Array, search: Search) -> Array:
    moments = scales.moments_kernel(schedule, y)
    gains = schedule.scores(*_suffix_gains(moments, search, y), y)
    gains = jnp.where(gains < 0, -jnp.inf, gains * moments.span * moments.span)
    is_sound = (moments.finite & ~moments.is_round_off) | (moments.size == 0)
    return jnp.where(is_sound & checks.COUNT.holds(search.min_size), gains, jnp.nan)


def _best_kernel(schedule: Schedule, y: Array, search: Search) -> tuple[scales.Moments, Array, Array]:
    moments = scales.moments_kernel(schedule, y)
    slack = 1 - min(_TIE_SPACINGS * float(np.finfo(y.dtype).eps), _CLEAN_STEP_MARGIN / schedule.length(y))
    return moments, *schedule.best(*_suffix_gains(moments, search, y), y, slack)


mean_gains = partial(run_kernel, _gains_kernel)
"""`(y, search)` -> the gain at each index."""

best_gain = shared_step(partial(run_kernel, _best_kernel))
"""`(y, search)` -> the moments, the largest gain in units of `span**2`, and its index."""
