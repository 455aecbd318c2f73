"""The centre and spread of a series, ignoring missing values."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import ArrayLike, Float

from jaxcp.backend.batching import on_flat_batch
from jaxcp.backend.compiling import program
from jaxcp.backend.entry import entry_point
from jaxcp.backend.reductions import MAX, MIN, SUM, TALLY
from jaxcp.backend.schedules import Schedule, run_kernel
from jaxcp.backend.shapes import Work, in_rounded_shape
from jaxcp.backend.sharing import shared_step
from jaxcp.base.arrays import at_least
from jaxcp.base.gaps import pack_rows
from jaxcp.base.precision import centred
from jaxcp.base.special import ordered_bits
from jaxcp.base.types import Number

MAD_TO_SD = 1.4826
MEDIAN_WINDOW = 5
_ROUND_OFF_STEPS = 3  # a spread of this many float spacings, or fewer, is taken for round-off
_CLEAR_RANGE = 2**12  # in float spacings; a curve that spans more is clear, however small its steps
_SPACINGS_IN_A_SCALE = 4  # with fewer, rounding tells on the answer
_FEWEST_COARSE_MOVES = 4
_TIED_SHARE = 0.05  # with more ties among neighbours, the MAD moves in coarse steps
_FARTHEST_NOISE = 4  # in sds of a difference; a larger one is a change or an outlier
_QUIET_MOVES = 6

_Bounded = tuple[Array, Array, Array]  # values, and bounds on them from below and above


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

    @property
    def is_round_off(self) -> Array:
        """Whether the spread, or the lack of one, may be the work of rounding alone."""
        return self.finite & is_round_off(self.sd, self.anchor)


class Spread(NamedTuple):
    """A robust centre and scale."""

    median: Array
    mad: Array

    @classmethod
    def of(cls, median: Array, median_deviation: Array, finite: Array) -> "Spread":
        return cls(
            jnp.where(finite, median, jnp.nan), jnp.where(finite, MAD_TO_SD * median_deviation, jnp.nan)
        )


class _Middle(NamedTuple):
    """A median in two parts, so that distances from it lose no digits."""

    lower: Array  # of the two middle values
    half_gap: Array

    @classmethod
    def between(cls, lower: Array, upper: Array) -> "_Middle":
        return cls(lower, (upper - lower) / 2)

    @property
    def median(self) -> Array:
        return self.lower + self.half_gap

    def distance_of(self, values: Array) -> Array:
        return jnp.abs((values - self.lower) - self.half_gap)


def exceeds_round_off(scale: Array, centre: Array) -> Array:
    """Whether `scale` is more than the rounding error of numbers near `centre`."""
    return scale > _ROUND_OFF_STEPS * jnp.finfo(scale.dtype).eps * jnp.abs(centre)


def is_round_off(scale: Array, centre: Array) -> Array:
    """Whether rounding may have made `scale`. Zero counts only where floats are whole numbers apart."""
    is_sparse = jnp.finfo(scale.dtype).eps * jnp.abs(centre) > 1
    return ~exceeds_round_off(scale, centre) & ((scale > 0) | is_sparse)


def _moves_and_spacings(y: Array) -> tuple[Array, Array]:
    """The distance between neighbours, and about that between the floats there."""
    y = lax.stop_gradient(y)
    return jnp.abs(jnp.diff(y)), jnp.finfo(y.dtype).eps * jnp.abs(y[..., 1:])


def shows_rounding(y: Array) -> Array:
    """Which moves may be rounding. `moves_by_round_off` is false for a series with none."""
    moves, spacings = _moves_and_spacings(y)
    return (moves <= _ROUND_OFF_STEPS * spacings) & ((moves > 0) | (spacings > 1))


def moves_by_round_off(y: Array) -> Array:
    """Whether most of what moves in one series, `[n]` or `[channels, n]`, is rounding."""
    moves, spacings = _moves_and_spacings(y)
    num_real = jnp.sum(moves > _ROUND_OFF_STEPS * spacings)
    num_rounded = jnp.sum(moves > 0) - num_real
    is_clear = jnp.any(jnp.abs(y[..., 1:] - y[..., :1]) > _CLEAR_RANGE * spacings)
    is_flattened = (num_real == 0) & jnp.any(spacings > 1)
    return ~is_clear & ((num_rounded > num_real) | is_flattened)


def is_too_coarse(y: Array, scale: Array) -> Array:
    """Whether a stretch of one series has only round-off to show, at a level too high to resolve `scale`."""
    moves, spacings = _moves_and_spacings(y)
    is_coarse = (moves <= _ROUND_OFF_STEPS * spacings) & (_SPACINGS_IN_A_SCALE * spacings > scale)
    return jnp.sum(is_coarse) >= _FEWEST_COARSE_MOVES


def resolves(level: Array, scale: Number) -> Array:
    """Whether floats near `level` lie close enough to show noise of this scale."""
    return _SPACINGS_IN_A_SCALE * jnp.finfo(level.dtype).eps * jnp.abs(level) <= scale


def resolves_near(level: Array, x: Array, scale: Number) -> Array:
    """Whether a point can be judged against a level. One far from a small level is a change, however coarse."""
    farthest = scale / (_SPACINGS_IN_A_SCALE * jnp.finfo(x.dtype).eps)
    return abs(x) <= jnp.where(abs(level) <= farthest, jnp.inf, farthest)  # one comparison for each point


def moments_kernel(schedule: Schedule, y: Array, _: object = ()) -> Moments:
    """The corrected two-pass mean and standard deviation of one series (Chan, Golub and LeVeque, 1983)."""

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


def spread_kernel(schedule: Schedule, y: Array, _: object = ()) -> Spread:
    """The median and scaled MAD of one series; NaN if it is empty or holds an infinity."""
    count, low, high = _count_and_range(schedule, y)
    finite = jnp.isfinite(high - low)

    # As two rounds of one loop, the median is compiled once.
    def take_median(bounded: _Bounded, _: None) -> tuple[_Bounded, Array]:
        values, low, high = bounded
        middle = _middle(schedule, values, count, low, high)
        return (middle.distance_of(values), jnp.zeros_like(low), high - low), middle.median

    median, median_deviation = lax.scan(take_median, (y, low, high), length=2)[1]
    return Spread.of(median, median_deviation, finite)


def _median_kernel(schedule: Schedule, y: Array, _: object = ()) -> Array:
    count, low, high = _count_and_range(schedule, y)
    return jnp.where(jnp.isfinite(high - low), _middle(schedule, y, count, low, high).median, jnp.nan)


def _spread_by_sorting(y: Array) -> Spread:
    """`spread_kernel`, from one sort."""
    ordered, count = jnp.sort(y, stable=False), jnp.sum(y == y, dtype="int32")
    finite = jnp.isfinite(ordered[count - 1] - ordered[0])
    ordered = jnp.where(jnp.isfinite(ordered), ordered, 0)  # which keeps NaN out of the gradient
    ranks = jnp.maximum((count + 1) // 2, 1), count // 2 + 1
    middle = _Middle.between(*(ordered[each - 1] for each in ranks))

    def kth_deviation(k: Array) -> Array:
        """The k smallest are those of neighbours in the order, and the largest of them is at an end."""
        first = jnp.arange((len(y) + 1) // 2 + 1, dtype="int32")
        ends = (ordered.at[place].get(mode="clip") for place in (first, first + k - 1))
        widest = jnp.maximum(*map(middle.distance_of, ends))
        return jnp.min(jnp.where(first + k <= count, widest, jnp.inf))

    return Spread.of(middle.median, _Middle.between(*map(kth_deviation, ranks)).median, finite)


def _count_and_range(schedule: Schedule, y: Array) -> tuple[Array, ...]:
    return schedule.reduce(
        lambda value: ((value == value).astype("int32"), *_for_extremes(value)),
        (TALLY, MIN, MAX),
        lax.stop_gradient(y),
    )


def _for_extremes(value: Array) -> tuple[Array, Array]:
    return jnp.where(value == value, value, jnp.inf), jnp.where(value == value, value, -jnp.inf)


def _middle(schedule: Schedule, y: Array, count: Array, low: Array, high: Array) -> _Middle:
    """By counting passes, which beat a sort tenfold."""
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
    has_two_middles = (below == rank) & (count % 2 == 0)
    return _Middle(lower, jnp.where(has_two_middles, _Middle.between(lower, upper).half_gap, 0))


moments = shared_step(partial(run_kernel, moments_kernel))
spread = shared_step(partial(run_kernel, spread_kernel, by_sorting=_spread_by_sorting))
median = shared_step(partial(run_kernel, _median_kernel, by_sorting=lambda y: _spread_by_sorting(y).median))


def _of_each(scale: Callable[[Array], Array], y: ArrayLike, steps_a_point: int) -> Array:
    series = centred(y).values
    return in_rounded_shape(Work(scale, lambda n: steps_a_point), scale, series, series.shape[:-1])


@entry_point
def sd(y: Float[ArrayLike, "*batch n"]) -> Float[Array, "*batch"]:
    """The standard deviation with `ddof=1`. NaN with under two points, an infinity or mere round-off."""
    return _of_each(_sd, y, 1)


@program
def _sd(y: Array) -> Array:
    found = moments(y)
    return jnp.where(found.finite & (found.size > 1) & ~found.is_round_off, found.sd, jnp.nan)


@entry_point
def mad(y: Float[ArrayLike, "*batch n"]) -> Float[Array, "*batch"]:
    """`1.4826 * median(|y - median(y)|)`. NaN with no points, an infinity or mere round-off."""
    return _of_each(_mad, y, 5)


@program
def _mad(y: Array) -> Array:
    found = spread(y)
    return jnp.where(is_round_off(found.mad, found.median), jnp.nan, found.mad)


@entry_point
def noise_sd(y: Float[ArrayLike, "*batch n"]) -> Float[Array, "*batch"]:
    """The sd of independent noise, from neighbours' differences, so that changes and trends do not inflate it.

    It is the MAD of the differences over √2. Where over 5% of neighbours tie, as in counts, it is their root
    mean square without the far ones. NaN with under three points, an infinity or mere round-off.
    """
    return _of_each(_noise_sd, y, 10)


@program
def _noise_sd(y: Array) -> Array:
    def of_rows(rows: Array, _: object) -> Array:
        gaps, packed = pack_rows(rows, jnp.nan)
        is_usable = (gaps.size >= 3) & ~jnp.isinf(rows).any(-1) & ~jax.vmap(moves_by_round_off)(packed)
        steps = jnp.diff(jnp.where(jnp.isinf(packed), 0, packed))
        return jnp.where(is_usable, jax.vmap(_sd_of_steps)(steps) / math.sqrt(2), jnp.nan)

    return on_flat_batch(of_rows, y.shape[:-1], at_least(2, y), fold_vmap=False)


def _sd_of_steps(steps: Array) -> Array:
    slope, step_mad = spread(steps)
    is_observed = steps == steps
    distances = jnp.where(is_observed, jnp.abs(steps - jnp.nan_to_num(slope)), 0)
    num_ties = jnp.sum(is_observed & (distances == 0)) - 1  # an odd count's median is one of its values
    # Where most neighbours tie, the MAD is zero, and the mean distance of the rest stands in for it.
    typical = jnp.where(step_mad > 0, step_mad, distances.sum() / jnp.maximum(jnp.sum(distances > 0), 1))
    typical = lax.stop_gradient(jnp.where(typical > 0, typical, 1))
    is_noise = is_observed & (distances <= _FARTHEST_NOISE * typical)
    mean_square = jnp.sum(jnp.where(is_noise, distances / typical, 0) ** 2) / jnp.maximum(is_noise.sum(), 1)
    root_mean_square = jnp.where(
        mean_square > 0, typical * jnp.sqrt(jnp.where(mean_square > 0, mean_square, 1)), 0
    )
    return jnp.where(num_ties > _TIED_SHARE * is_observed.sum(), root_mean_square, step_mad)


def quietest_variance(x: Array) -> Array:
    """The noise's variance in the quietest few neighbouring points that move at all; infinite if none do."""
    steps = jnp.diff(at_least(_QUIET_MOVES + 1, x))
    is_observed = steps == steps
    steps = jnp.where(exceeds_round_off(abs(steps), at_least(_QUIET_MOVES + 1, x)[1:]), steps, 0)
    starts = len(steps) - _QUIET_MOVES + 1
    squares = sum(steps[shift : shift + starts] ** 2 for shift in range(_QUIET_MOVES))
    is_whole = is_observed[_QUIET_MOVES - 1 :]  # missing values are at the end
    return jnp.min(jnp.where(is_whole & (squares > 0), squares, jnp.inf)) / (2 * _QUIET_MOVES)


def running_medians(z: Array) -> Array:
    """The median of each five neighbours along the first axis."""
    a, b, c, d, e = (z[shift : len(z) - MEDIAN_WINDOW + 1 + shift] for shift in range(MEDIAN_WINDOW))
    low = jnp.maximum(jnp.minimum(a, b), jnp.minimum(c, d))
    high = jnp.minimum(jnp.maximum(a, b), jnp.maximum(c, d))
    return jnp.clip(e, jnp.minimum(low, high), jnp.maximum(low, high))


def nearest_medians(z: Array, size: Array | int) -> Array:
    """For each of the first `size` points, the median of the five around it, or of the nearest five."""
    last_window = jnp.maximum(size - MEDIAN_WINDOW, 0)
    return running_medians(z)[jnp.clip(jnp.arange(len(z)) - MEDIAN_WINDOW // 2, 0, last_window)]


class Noise(NamedTuple):
    """What the default priors and floors take from one series."""

    variance: Array  # NaN if the series shows no noise
    rounding: Array  # the part of it that is put down to rounding; zero unless most neighbours tie
    median: Array  # of the series


def noise_of(x: Array) -> Noise:
    """From neighbouring differences, which changes of level barely move. Missing values must be at the end."""
    steps = jnp.diff(x, append=jnp.nan)
    jumps = jnp.where(exceeds_round_off(abs(steps), x), abs(steps), jnp.nan)
    medians, mads = spread(jnp.stack([x, steps, jumps]))
    centre, typical_jump, value_mad, step_mad = medians[0], medians[2], mads[0], mads[1]
    is_tied = ~exceeds_round_off(step_mad / 2, centre)
    size = jnp.sum(x == x)
    is_short, num_steps = size < 3, jnp.maximum(size - 1, 2).astype(x.dtype)
    rounding = jnp.where(is_tied & ~is_short, typical_jump**2 / 12, 0)  # Sheppard's correction
    mean_step = jnp.where(is_short, 0, x[size - 1] - x[0]) / num_steps
    squares = jnp.sum(jnp.where(steps == steps, steps - mean_step, 0) ** 2)
    step_variance = jnp.where(is_tied, squares / (num_steps - 1), step_mad**2)
    variance = jnp.where(is_short, value_mad**2, step_variance / 2 + rounding)
    return Noise(
        jnp.where(exceeds_round_off(jnp.sqrt(variance), centre), variance, jnp.nan), rounding, centre
    )


def typical_weight(x: Array, weights: Array) -> Array:
    """The harmonic mean of the weights of one series' observed points, by which their plain variance is smaller."""
    if not weights.ndim:
        return weights
    is_observed = jnp.atleast_2d(x == x).all(0)
    total = jnp.sum(jnp.where(is_observed, 1 / weights, 0))
    return jnp.where(total > 0, is_observed.sum() / jnp.where(total > 0, total, 1), 1)
