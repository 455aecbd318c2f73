"""Find a packed series' periods, and its mean shape over each. Time starts at 0, and its usual step is 1."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcp.base.arrays import take
from jaxcp.detection.medians import mean_where, typical_size
from jaxcp.detection.stretches import earlier, moving_means, running_sums
from jaxcp.single.ar1 import inside

MOST_PERIODS = 3
FEWEST_CYCLES = 2  # of a period that is given, or likely
_FEWEST_CYCLES_OF_ANY = 6.5  # fewer could as well be a few steps up and down
_OVERSAMPLING = 4  # of the periodogram
_BACKGROUND_BINS = 16  # on each side of a frequency
_MEAN_FOURTH_ROOT = 0.9064  # of an exponential variable, Γ(5/4)
_HARMONIC_COUNTS = np.array([1, 2, 3, 6, 12])
_LIKELY_EVIDENCE = 6.0  # in log likelihood; any other period must also pay for the search
_SEARCH_PRICE = 1.6  # times log n
_MOST_MOVE = 30  # times the typical one, in the periodogram
_JUMP = 6  # times the typical surprise in a move; about 3 sd
_SMOOTHING_SHARES = np.array([0, 1 / 96, 1 / 32, 1 / 12])  # of a period, on each side of a phase
_PRICE_OF_A_PHASE = 3  # in -2 log likelihood
_POINTS_AN_EVOLVING_PARAMETER = 5
_REFITS = 3
_NYQUIST = 1 / 2  # the highest frequency that points at the usual step can show
_SHORTEST_SOUGHT = 2
_FEWEST_CYCLES_IN_ROOM = 4  # whole periods are tried up to the array's length over this
_SPARSE = 1 / 2  # the share of usual steps that have a point
_HALF_STEP = 1 / 2  # times that are closer than this fall on the same point
_MEAN_SQUARED_AGE = 1 / 3  # of ages spread evenly from -1 to 1
_ROUND_OFF = 1e-4  # of a move


class Periods(NamedTuple):
    """Which seasons to fit."""

    given: Array | None  # without it, those that show
    likely: Array | None  # these need less evidence and fewer cycles
    may_be_any: Array | bool


class Seasons(NamedTuple):
    """All of a series' seasons together."""

    values: Array
    periods: Array  # 0 for none
    num_parameters: Array

    @classmethod
    def none(cls, z: Array, periods: Periods | None) -> "Seasons":
        """With room for those in `periods`."""
        room = 0 if periods is None else MOST_PERIODS if periods.given is None else len(periods.given)
        return cls(jnp.zeros_like(z), jnp.zeros_like(z, shape=room), jnp.zeros_like(z[0]))


def has_cycles(period: Array, time: Array) -> Array:
    """Whether the series is long enough to fit a season of this period."""
    return FEWEST_CYCLES * period <= time.max() + 1


def fit_seasons(z: Array, time: Array, size: Array, periods: Periods) -> Seasons:
    """One period after another, each from what the earlier ones leave."""
    is_inside = inside(size, z)

    def add_next(state: tuple[Array, Array, Seasons]) -> tuple[Array, Array, Seasons]:
        count, _, seasons = state
        rest = z - seasons.values
        if periods.given is None:
            period = _strongest_period(rest, time, is_inside, periods, seasons.periods)
        else:
            period = periods.given[count]

        @jax.jit  # under `vmap` inside `shard_map`, `cond` fails on a bare branch's constants
        def with_period() -> Seasons:
            shape, num_parameters = _mean_shape(rest, time, size, period)
            known = seasons.periods.at[count].set(period)
            return Seasons(seasons.values + shape, known, seasons.num_parameters + num_parameters)

        is_seen = (period > 0) & has_cycles(period, time)
        goes_on = (count + 1 < len(seasons.periods)) & (is_seen | (periods.given is not None))
        return count + 1, goes_on, lax.cond(is_seen, with_period, lambda: seasons)

    start = jnp.zeros_like(size), size > 0, Seasons.none(z, periods)
    return lax.while_loop(lambda state: state[1], add_next, start)[2]


def _moves(z: Array, is_inside: Array) -> tuple[Array, Array]:
    has_moved = is_inside & earlier(is_inside)
    return jnp.where(has_moved, z - earlier(z), 0), has_moved


def _strongest_period(z: Array, time: Array, is_inside: Array, options: Periods, known: Array) -> Array:
    """The period whose first harmonics stand highest above the spectrum around them; 0 if none stands out."""
    span = time.max() + 1
    whole = jnp.arange(
        _SHORTEST_SOUGHT, max(len(z) // _FEWEST_CYCLES_IN_ROOM, _SHORTEST_SOUGHT) + 1, dtype=z.dtype
    )
    periods = whole if options.likely is None else jnp.concatenate([options.likely, whole])
    is_likely = jnp.arange(len(periods)) < len(periods) - len(whole)
    density = is_inside.sum() / span
    highest = jnp.where(density < _SPARSE, density, 1) * _NYQUIST  # sparse points can't show fast cycles

    peaks = _relative_periodogram(z, time, is_inside)
    harmonic = jnp.arange(1, _HARMONIC_COUNTS[-1] + 1, dtype=z.dtype)[:, None]
    frequency = harmonic / periods.clip(1)
    heights = take(peaks, jnp.round((len(peaks) - 1) * (frequency / _NYQUIST).clip(max=1)).astype("int32"))
    is_summed = (harmonic <= _HARMONIC_COUNTS[:, None, None]) & (frequency <= highest)
    count, total = is_summed.sum(1, z.dtype), jnp.where(is_summed, heights, 0).sum(1)
    # On noise, each height is an exponential variable. This is the log likelihood ratio of a larger mean.
    evidence = jnp.where(total > count, total - count - count * jnp.log(total / count), 0).max(0)

    price = _LIKELY_EVIDENCE + jnp.where(is_likely, 0, _SEARCH_PRICE * jnp.log(span))
    is_repeated = jnp.where(is_likely, FEWEST_CYCLES, _FEWEST_CYCLES_OF_ANY) * periods <= span
    is_new = ~_divides(periods, known[:, None]).any(0)
    worth = jnp.where(
        (is_likely | options.may_be_any) & is_repeated & is_new & (periods > 0), evidence - price, 0
    )
    best = periods[worth.argmax()]
    # Once a day is known, half a week is a harmonic of the week.
    is_multiple = is_likely & (known[0] > 0) & (worth > 0) & _divides(best, periods)
    best = jnp.where(is_multiple.any(), jnp.where(is_multiple, periods, jnp.inf).min(), best)
    return jnp.where(worth.max() > 0, best, 0)


def _divides(short: Array, long: Array) -> Array:
    times = jnp.round(long / short)
    return (times >= 1) & (abs(long - times * short) <= _HALF_STEP)


def _relative_periodogram(z: Array, time: Array, is_inside: Array) -> Array:
    """The periodogram of the moves, over its local mean. Trends, steps and drift are flat in it."""
    moves, has_moved = _moves(z, is_inside)
    elapsed = jnp.where(has_moved, time - earlier(time), 0)
    most = _MOST_MOVE * typical_size(moves, has_moved) * elapsed.clip(1)
    moves = moves.clip(-most, most)
    moves -= elapsed * moves.sum() / time.max()
    length = _OVERSAMPLING * 2 ** (len(z) - 1).bit_length()
    slots = jnp.round(time).astype("int32") % length
    root = jnp.sqrt(abs(jnp.fft.rfft(jnp.zeros_like(z, shape=length).at[slots].add(moves))))

    reach = (_BACKGROUND_BINS * jnp.maximum(length / (time.max() + 1), 1)).astype("int32")
    index = jnp.arange(len(root), dtype="int32")
    low, high = (index - reach).clip(0), (index + reach).clip(max=len(root) - 1)
    sums = running_sums(root)
    background = (take(sums, high) - take(sums, low)) / (high - low) / _MEAN_FOURTH_ROOT
    return jnp.where(background > 0, root / background, 0) ** 4


def _mean_shape(z: Array, time: Array, size: Array, period: Array) -> tuple[Array, Array]:
    """Classical decomposition, with the mean of each phase smoothed as far as pays; and its parameters."""
    n = len(z)
    index = jnp.arange(n, dtype="int32")
    is_inside = index < size
    num_phases = jnp.ceil(period).clip(1, n).astype("int32")
    phase = (
        ((time + _HALF_STEP) % period * jnp.minimum(n / period, 1)).astype("int32").clip(0, num_phases - 1)
    )
    calm = _without_jumps(z, time, is_inside, phase)

    count = size.astype(z.dtype)
    rows = jnp.round(period * count / (time.max() + 1)).clip(2, count).astype("int32")
    half_widths = (_SMOOTHING_SHARES[:, None] * num_phases).astype("int32")
    # A season may also evolve: each phase then has a slope, or a parabola, over the series.
    age = 2 * time / time.max() - 1
    bases = jnp.where(
        is_inside[:, None], jnp.stack([jnp.ones_like(z), age, age**2 - _MEAN_SQUARED_AGE], 1), 0
    )
    num_parameters = num_phases / (2 * half_widths + 1) * np.arange(1, bases.shape[1] + 1)
    is_affordable = (num_parameters <= count / _POINTS_AN_EVOLVING_PARAMETER).at[:, 0].set(True)
    num_parameters = jnp.minimum(num_parameters, count / FEWEST_CYCLES)

    def refit(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        shape, _ = state
        detrended = jnp.where(is_inside, calm - moving_means(calm - shape, rows, size), 0)
        # The evolving terms are fitted to what the mean of each phase leaves.
        by_phase = take(jax.ops.segment_sum(jnp.stack([detrended, bases[:, 0]], 1), phase, n), phase)
        left = detrended - by_phase[:, 0] / by_phase[:, 1].clip(1)
        terms = jnp.concatenate([bases * jnp.stack([detrended, left, left], 1), bases**2], 1)
        up_to_phase = jnp.pad(running_sums(jax.ops.segment_sum(terms, phase, n)), ((1, 0), (0, 0)))

        def up_to(phase: Array) -> Array:
            return (phase // num_phases)[..., None] * up_to_phase[-1] + up_to_phase[phase % num_phases]

        products, norms = jnp.split(up_to(phase + half_widths + 1) - up_to(phase - half_widths), 2, -1)
        parts = jnp.where(norms > 0, products / norms, 0) * bases
        shapes = jnp.stack(list(itertools.accumulate(jnp.unstack(parts, axis=-1))), 1)  # [widths, bases, n]
        cost = count * jnp.log(((detrended - shapes) ** 2).sum(-1)) + _PRICE_OF_A_PHASE * num_parameters
        best = jnp.where(is_affordable, cost, jnp.inf).argmin()
        return shapes.reshape(-1, n)[best], num_parameters.ravel()[best].astype(z.dtype)

    shape, parameters = lax.fori_loop(0, _REFITS, refit, (jnp.zeros_like(z), jnp.zeros_like(z[0])))
    return jnp.where(is_inside, shape - mean_where(shape, is_inside), 0), parameters


def _without_jumps(z: Array, time: Array, is_inside: Array, phase: Array) -> Array:
    """The series less its trend and the jumps that do not recur, which would leak into the season."""
    moves, has_moved = _moves(z, is_inside)
    is_plain = has_moved & (time - earlier(time) < 1 + _HALF_STEP)
    bins = jnp.where(is_plain, phase, len(z))
    total, count = take(jax.ops.segment_sum(jnp.stack([moves, jnp.ones_like(z)], 1), bins, len(z)), phase).T
    largest, less_smallest = take(jax.ops.segment_max(jnp.stack([moves, -moves], 1), bins, len(z)), phase).T
    is_judged = is_plain & (count > 2)
    trimmed_mean = (total - largest + less_smallest) / (count - 2)
    surprise = jnp.where(is_judged, moves - trimmed_mean, 0)
    # With few cycles the trimmed mean is one of the moves, whose surprise is only rounding.
    reach = _JUMP * typical_size(surprise, abs(surprise) > _ROUND_OFF * abs(moves))
    moves = jnp.where(abs(surprise) > reach, trimmed_mean, moves)
    slope = moves.sum() / time.max()
    return jnp.where(is_inside, running_sums(moves - slope * (time - earlier(time)) * has_moved), 0)
