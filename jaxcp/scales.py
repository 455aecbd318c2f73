"""The centre and spread of a series, ignoring missing values."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import ArrayLike, Float

from jaxcp.core.checks import as_series
from jaxcp.core.folding import ordered_bits
from jaxcp.core.schedules import MAX, MIN, SUM, TALLY, Schedule, run_kernel

MAD_TO_SD = 1.4826
_ROUND_OFF_STEPS = 3  # a spread of this many float spacings, or fewer, is taken for round-off


class Moments(NamedTuple):
    """A series' mean is `anchor + residual * span`, in two parts so that a large offset costs no digits."""

    size: Array
    anchor: Array
    residual: Array
    span: Array  # the range, or 1 where that is zero; dividing by it keeps squares from overflowing
    sd: Array
    finite: Array  # some value is observed, and none is infinite

    def standardise(self, y: Array) -> Array:
        """Deviations from the mean in units of `span`; zero where `y` is missing."""
        observed = jnp.isfinite(y)
        deviation = (jnp.where(observed, y, self.anchor) - self.anchor) * (1 / self.span) - self.residual
        return jnp.where(observed, deviation, 0)

    @property
    def varies(self) -> Array:
        """Whether the series has a spread to judge by."""
        return self.finite & exceeds_round_off(self.sd, self.anchor)


class Spread(NamedTuple):
    """A robust centre and scale."""

    median: Array
    mad: Array


def exceeds_round_off(scale: Array, centre: Array) -> Array:
    """Whether `scale` is more than the rounding error of numbers near `centre`."""
    return scale > _ROUND_OFF_STEPS * jnp.finfo(scale.dtype).eps * jnp.abs(centre)


def moments_kernel(schedule: Schedule, y: Array, _: Any = ()) -> Moments:
    """The corrected two-pass mean and standard deviation of one series."""

    def first_pass(value: Array) -> tuple[Array, ...]:
        seen = value == value
        return seen.astype("int32"), jnp.where(seen, value, 0), *_for_extremes(value)

    count, total, low, high = schedule.reduce(first_pass, (TALLY, SUM, MIN, MAX), lax.stop_gradient(y))
    size = jnp.maximum(count, 1).astype(y.dtype)
    finite = jnp.isfinite(high - low)
    # A long sum at a large offset can drift outside the data.
    anchor = jnp.where(finite, jnp.clip(total / size, low, high), 0)
    span = jnp.where(finite & (high > low), high - low, 1)
    rough = Moments(count, anchor, jnp.zeros_like(span), span, span, finite)

    def second_pass(value: Array) -> tuple[Array, ...]:
        deviation = rough.standardise(value)
        return deviation, deviation * deviation

    total, squares = schedule.reduce(second_pass, (SUM, SUM), y)
    variance = (squares - total * total / size) / jnp.maximum(size - 1, 1)
    sd = jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), 0) * span
    return rough._replace(residual=total / size, sd=sd)


def spread_kernel(schedule: Schedule, y: Array, _: Any = ()) -> Spread:
    """The median and scaled MAD of one series; NaN if it is empty or holds an infinity."""
    count, low, high = schedule.reduce(
        lambda value: ((value == value).astype("int32"), *_for_extremes(value)),
        (TALLY, MIN, MAX),
        lax.stop_gradient(y),
    )
    finite = jnp.isfinite(high - low)
    lower, half_gap = _median(schedule, y, count, low, high)
    deviations = jnp.abs((y - lower) - half_gap)
    mad = MAD_TO_SD * sum(_median(schedule, deviations, count, jnp.zeros_like(low), high - low))
    return Spread(jnp.where(finite, lower + half_gap, jnp.nan), jnp.where(finite, mad, jnp.nan))


def _for_extremes(value: Array) -> tuple[Array, Array]:
    return jnp.where(value == value, value, jnp.inf), jnp.where(value == value, value, -jnp.inf)


def _median(schedule: Schedule, y: Array, count: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """The lower middle value, and the step from it to the median. Counting passes beat a sort tenfold."""
    rank = (count + 1) // 2
    fixed = lax.stop_gradient(y)
    integer = jnp.dtype(f"int{y.dtype.itemsize * 8}")

    def as_float(code: Array) -> Array:
        return lax.bitcast_convert_type(ordered_bits(code), y.dtype)

    def halve(bounds: tuple[Array, ...]) -> tuple[Array, ...]:
        low, high = bounds
        middle = (low & high) + ((low ^ high) >> 1)
        probe = as_float(middle)
        (below,) = schedule.reduce(lambda value: ((value <= probe).astype("int32"),), (TALLY,), fixed)
        low = jnp.where(below <= rank, middle + (below < rank), low)
        return low, jnp.where(below >= rank, middle, high)

    start = tuple(ordered_bits(lax.bitcast_convert_type(bound, integer)) for bound in (low, high))
    cut = as_float(lax.while_loop(lambda bounds: jnp.any(bounds[0] < bounds[1]), halve, start)[1])

    def around_cut(value: Array) -> tuple[Array, ...]:
        under = value <= cut
        return (
            under.astype("int32"),
            jnp.where(under, value, -jnp.inf),
            jnp.where(value > cut, value, jnp.inf),
        )

    below, lower, upper = schedule.reduce(around_cut, (TALLY, MAX, MIN), y)
    return lower, jnp.where((below == rank) & (count % 2 == 0), (upper - lower) / 2, 0)


moments = jax.jit(partial(run_kernel, moments_kernel))
spread = jax.jit(partial(run_kernel, spread_kernel))


def sd(y: Float[ArrayLike, "*batch n"]) -> Float[Array, "*batch"]:
    """The standard deviation with `ddof=1`. NaN with under two points or an infinity."""
    return _sd(as_series(y))


@jax.jit
def _sd(y: Array) -> Array:
    found = moments(y)
    return jnp.where(found.finite & (found.size > 1), found.sd, jnp.nan)


def mad(y: Float[ArrayLike, "*batch n"]) -> Float[Array, "*batch"]:
    """`1.4826 * median(|y - median(y)|)`. NaN with no points or an infinity."""
    return spread(as_series(y)).mad


def noise_variance(x: Array) -> tuple[Array, Array]:
    """The noise's variance, from neighbouring differences, which changes of level barely move; else NaN.

    Also the part of it that is put down to rounding, which is zero unless most neighbours tie.
    Missing values must be at the end.
    """
    steps = jnp.diff(x, append=jnp.nan)
    jumps = jnp.where(exceeds_round_off(abs(steps), x), abs(steps), jnp.nan)
    (centre, _, jump), (mad, step_mad, _) = spread(jnp.stack([x, steps, jumps]))
    is_tied = ~exceeds_round_off(step_mad / 2, centre)
    is_short = jnp.sum(x == x) < 3
    rounding = jnp.where(is_tied & ~is_short, jump**2 / 12, 0)
    variance = jnp.where(
        is_short, mad**2, jnp.where(is_tied, jnp.nanvar(steps, ddof=1), step_mad**2) / 2 + rounding
    )
    return jnp.where(exceeds_round_off(jnp.sqrt(variance), centre), variance, jnp.nan), rounding
