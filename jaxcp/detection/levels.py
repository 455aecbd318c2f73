"""The level that a fit implies, and which of its changes are worth reporting. Series are packed."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcp.detection.smoother import Kind, Points, Smoothed, bends, is_change
from jaxcp.detection.stretches import (
    best_of_each,
    earlier,
    first_of_stretch,
    last_of_stretch,
    running_sums,
    scan,
)
from jaxcp.single.ar1 import inside

_VISIBLE_SHARE = 0.1  # of a series' movement; on a plot, a smaller change is lost in it
_PERSISTENT = 0.8
_FLURRIES_A_SERIES, _FEWEST_IN_FLURRY = 25, 3
_LASTING_SHARE = 0.5  # of a step, in the means on either side
_FEW_BENDS = 2
_OUTLINE_ROUNDS = 5


class Level(NamedTuple):
    """One fit, on the scale on which it was made."""

    level: Array  # with any drift
    jump: Array  # the size of each step


def level_of(points: Points, fit: Smoothed, kinds: Array, is_drift: Array) -> Level:
    """From the first of the fits."""

    def autoregress(last: Array, point: tuple[Array, Array]) -> tuple[Array, Array]:
        decay, shock = point
        return (decay * last + shock,) * 2

    value, elapsed, is_inside = points.value[:, 0], points.elapsed[:, 0], points.is_observed[:, 0]
    ar_term = scan(autoregress, jnp.zeros_like(value[0]), (points.decay[:, 0], fit.shock[:, 0]))
    signal = value - fit.white_noise[:, 0]
    line = signal - ar_term
    slope, _ = _chords(line, running_sums(elapsed), is_change(kinds) | ~is_inside)
    is_step = (kinds == Kind.STEP) | (kinds == Kind.BREAK)
    jump = jnp.where(is_step, line - earlier(line) - earlier(slope) * elapsed, 0)
    return Level(jnp.where(is_drift, signal, line), jump)


def _chords(curve: Array, time: Array, starts: Array) -> tuple[Array, Array]:
    """The slope of the line between the ends of each stretch, and the curve's distance from it."""
    place = jnp.stack([curve, time], 1)
    first, last = first_of_stretch(place, starts), last_of_stretch(place, starts)
    (rise, run), (height, start) = (last - first).T, first.T
    slope = jnp.where(run > 0, rise / run, 0)
    return slope, curve - height - slope * (time - start)


def visible_changes(fit: Level, time: Array, size: Array, kinds: Array, phi: Array) -> Array:
    """A series that wanders, or curves smoothly, has many slight changes. They are part of its drift.

    A step must stand out from the wandering. Bends are kept as far as they outline the series, by the rule of
    Douglas and Peucker (1973).
    """
    is_inside = inside(size, kinds)
    wanders = (phi == 1) | (bends(kinds).sum() > _FEW_BENDS)
    curve = fit.level - running_sums(fit.jump)

    def extent(values: Array) -> Array:
        return jnp.ptp(jnp.where(is_inside, values, values[0]))

    def outline(_: Array, is_kept: Array) -> Array:
        starts = is_kept | ~is_inside
        excess = abs(_chords(curve, time, starts)[1]) - _VISIBLE_SHARE * extent(fit.level)
        return is_kept | best_of_each(jnp.where(bends(kinds) & ~is_kept, excess, 0), starts)

    overall_slope = (curve[size - 1] - curve[0]) / time[size - 1]
    is_clear_step = abs(fit.jump) > _VISIBLE_SHARE * extent(curve - overall_slope * time)
    is_kept = lax.fori_loop(0, _OUTLINE_ROUNDS, outline, is_clear_step)
    is_flurry = (phi >= _PERSISTENT) & _is_in_flurry(fit, size, is_change(kinds))
    return is_change(kinds) & (is_kept | ~wanders) & ~is_flurry


def _is_in_flurry(fit: Level, size: Array, is_marked: Array) -> Array:
    """Several changes in quick succession that leave no lasting step only trace the shape of an incident."""
    index = jnp.arange(len(is_marked), dtype="int32")
    width = (size // _FLURRIES_A_SERIES).clip(1)
    first, last = (index - width).clip(0), jnp.minimum(index + width, size - 1)
    count, height = running_sums(jnp.stack([is_marked, fit.level - fit.level[0]], 1)).T
    shift = (height[last] - height) / (last - index).clip(1) - (height - height[first]) / (
        index - first
    ).clip(1)
    is_lasting = (fit.jump != 0) & (shift / fit.jump > _LASTING_SHARE)
    return (count[last] - count[first] >= _FEWEST_IN_FLURRY) & ~is_lasting
