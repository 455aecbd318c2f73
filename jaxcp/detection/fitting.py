"""Fit one channel alone, and once more if the first fit shows how to do better."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp.detection.choosing import Choice, choose
from jaxcp.detection.levels import Level, level_of, visible_changes
from jaxcp.detection.noises import degrees_of_freedom, points_of, unit_of
from jaxcp.detection.preparing import Hindsight, Prepared, Readings, prepare
from jaxcp.detection.ramps import with_ramps
from jaxcp.detection.seasons import Periods
from jaxcp.detection.smoother import Kind, bends, is_change, smooth
from jaxcp.detection.stretches import over_stretch, running_sums
from jaxcp.single.ar1 import inside

ODD, EVEN = 1, 2
_MOST_CYCLES_THAT_LEAK = 15  # a step leaks into a season by its size over the number of cycles
_LEADING_SHARE = 0.5  # of the largest step; a smaller one may itself be such a leak
_STRAIGHTER = 0.25  # the share of a straight line's squared misses that growth by equal amounts may leave


class Fit(NamedTuple):
    """A packed series under its chosen noise."""

    parity: Array  # ODD at the first, third, … change, EVEN at the others, and 0 elsewhere
    level: Level
    variance: Array
    information: Array  # the precision of a step's size, for a variance of 1
    evidence: Array  # [n, 2]: the gain of a change at each time, without the odd ones and without the even


class Channel(NamedTuple):
    """All that is known of one."""

    readings: Readings
    series: Prepared
    choice: Choice
    fit: Fit
    is_visible: Array
    has_slight_changes: Array

    @property
    def wanders(self) -> Array:
        """Whether the level moves by more than its line and its visible changes."""
        return self.has_slight_changes | (self.choice.noise.phi == 1)


def parity_of(is_marked: Array) -> Array:
    """Number the marks as odd and even. Between its neighbours of the other kind, each is alone."""
    return jnp.where(is_marked, EVEN - running_sums(is_marked.astype("int32")) % 2, 0)


def as_deviance(gain: Array, variance: Array, freedom: Array) -> Array:
    """A fall in the sum of squares, as one in -2 log likelihood."""
    return freedom * jnp.log1p(gain / (freedom * variance))


def fit_channel(readings: Readings, periods: Periods | None, alpha: Array, is_independent: bool) -> Channel:
    """The model that suits a channel by itself."""

    @jax.jit
    def look(hindsight: Hindsight) -> tuple[Prepared, Choice, Fit]:
        series = prepare(readings, periods, hindsight)
        choice = choose(series, alpha, is_independent)
        if not is_independent:
            choice = with_ramps(series, choice, alpha)
        return series, choice, refit(series, choice, parity_of(is_change(choice.kinds)))

    def look_again(state: tuple[Array, Hindsight, object]) -> tuple[Array, Hindsight, object]:
        looks_left, hindsight, _ = state
        found = look(hindsight)
        hindsight, is_news = _hindsight(*found)
        return (looks_left - 1) * (is_news & readings.valid), hindsight, found

    first = Hindsight(jnp.zeros_like(readings.time, shape=(2, len(readings.time))), readings.time)
    blank = jax.tree.map(
        lambda part: jnp.zeros_like(readings.time, part.dtype, part.shape), look.eval_shape(first)
    )
    start = jnp.full_like(readings.gaps.size, 2), first, blank
    series, choice, fit = lax.while_loop(lambda state: state[0] > 0, look_again, start)[2]
    is_visible = visible_changes(fit.level, series.time, series.size, choice.kinds, choice.noise.phi)
    return Channel(
        readings,
        series,
        choice,
        fit,
        is_visible & readings.valid,
        (is_change(choice.kinds) & ~is_visible).any(),
    )


def refit(series: Prepared, choice: Choice, parity: Array) -> Fit:
    """Smooth three times side by side: with all changes, without the odd ones, and without the even."""
    is_dropped = parity[:, None] == jnp.array([-1, ODD, EVEN])
    kinds = jnp.where(is_dropped, Kind.NONE, choice.kinds[:, None])
    points = points_of(series, jax.tree.map(lambda field: jnp.full(3, field), choice.noise))
    smoothed = smooth(points, kinds, choice.has_slope)
    level = level_of(points, smoothed, choice.kinds, choice.noise.phi == 1)
    freedom = degrees_of_freedom(series)
    variance = smoothed.squares[0] / (freedom - (choice.kinds != Kind.NONE).sum()).clip(freedom / 2)

    # Between its neighbours, a dropped change is offered again as the kind that it was.
    starts = (parity[:, None] > 0) & ~is_dropped
    kind = over_stretch(jnp.maximum, jnp.where(is_dropped, choice.kinds[:, None], Kind.NONE), starts)
    gain = jnp.select(
        [kind == Kind.BEND, kind == Kind.BREAK], [smoothed.bend_gain, smoothed.break_gain], smoothed.step_gain
    )
    return Fit(
        parity,
        Level(level.level * unit_of(series), level.jump * unit_of(series)),
        variance,
        information=jnp.take_along_axis(smoothed.step_information, parity[:, None], 1)[:, 0],
        evidence=as_deviance(gain[:, ODD:], variance, freedom),
    )


def _hindsight(series: Prepared, choice: Choice, fit: Fit) -> tuple[Hindsight, Array]:
    """What a second look should know, and whether it is worth taking."""
    level, jump = fit.level
    is_leading = (jump != 0) & (abs(jump) >= _LEADING_SHARE * abs(jump).max())
    steps = jnp.where(is_leading, series.scale.undo(jnp.stack([level - jump, level])), series.scale.centre)
    longest = series.seasons.periods.max(initial=0)
    may_have_leaked = is_leading.any() & (_MOST_CYCLES_THAT_LEAK * longest > series.time.max())

    curve = series.scale.log_ratio(level - running_sums(jump))
    clock, is_straighter = _clock_of_equal_amounts(curve, series.time, series.size)
    is_straighter &= bends(choice.kinds).any() | (choice.noise.phi == 1)
    hindsight = Hindsight(steps, jnp.where(is_straighter, clock, series.time))
    return hindsight, may_have_leaked | is_straighter


def _clock_of_equal_amounts(log_level: Array, time: Array, size: Array) -> tuple[Array, Array]:
    """Growth by equal amounts curves in logarithms. Give the time that straightens it, and whether it does."""
    is_inside = inside(size, time)

    def line_through(values: Array, weights: Array) -> Array:
        weights = jnp.where(is_inside, weights, 0)
        values = jnp.where(is_inside, values, 0)
        centred = time - (weights * time).sum() / weights.sum()
        slope = (weights * centred * values).sum() / (weights * centred**2).sum()
        return (weights * values).sum() / weights.sum() + slope * centred

    def misses(curve: Array) -> Array:
        return jnp.where(is_inside, (log_level - curve) ** 2, 0).sum()

    curved = jnp.log(line_through(jnp.exp(log_level), jnp.exp(-2 * log_level)))
    is_straighter = misses(curved) < _STRAIGHTER * misses(line_through(log_level, jnp.ones_like(time)))
    clock = (curved - curved[0]) / (curved[size - 1] - curved[0]) * time[size - 1]
    return jnp.where(is_inside, clock, 0), is_straighter
