"""Find ramps in a packed series: swift moves that take several points, such as a crash in a wandering price.

No one point of a ramp is a jump, and neither of its bends pays without the other, so the search misses it. It is
a stretch in which the moves have another mean. They are taken to be those of a random walk, which is cautious for
any noise that returns. Simulation chose the constants.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcp.base.arrays import take
from jaxcp.detection.choosing import Choice
from jaxcp.detection.medians import mean_where
from jaxcp.detection.noises import RANDOM_WALK, Noise, degrees_of_freedom, points_of
from jaxcp.detection.preparing import Prepared
from jaxcp.detection.prices import p_value_of, ramp_price
from jaxcp.detection.search import has_room
from jaxcp.detection.smoother import Kind, bends
from jaxcp.detection.stretches import earlier, over_stretch, running_sums

_NUM_WIDTHS = 24
_LONGEST_SHARE = 1 / 4  # of the series
_MOST_RAMPS = 5
_CAP = 3.0  # on a move, in sds, so that one shock is no ramp
_CORRELATION_BY_CHANCE = 1.0  # over the root of the length


class _Moves(NamedTuple):
    """From each point's predecessor, in sds of a random walk's."""

    size: Array
    elapsed: Array  # what a slope of 1 would add
    rounding_variance: Array


class _Ramp(NamedTuple):
    start: Array
    stop: Array
    deviance: Array


def with_ramps(series: Prepared, choice: Choice, alpha: Array) -> Choice:
    """Add a bend at both ends of each ramp that pays, the clearest first."""
    moves, index = _moves_of(series), jnp.arange(len(choice.kinds), dtype="int32")
    price = ramp_price(series.size, alpha)

    def add_next(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        num_left, kinds, p_value = state
        ramp = _clearest(moves, kinds, series)
        pays = ramp.deviance > price
        kinds = jnp.where(pays & ((index == ramp.start) | (index == ramp.stop)), Kind.BEND, kinds)
        return (num_left - 1) * pays, kinds, jnp.fmin(p_value, p_value_of(ramp.deviance - price, alpha))

    # Where the noise returns, a move that lasts shows as a step, and one that does not is no change.
    most_ramps = jnp.full_like(series.size, _MOST_RAMPS) * (choice.noise.phi == 1)
    start = most_ramps, choice.kinds, choice.p_value
    _, kinds, p_value = lax.while_loop(lambda state: state[0] > 0, add_next, start)
    return choice._replace(kinds=kinds, p_value=p_value)


def _moves_of(series: Prepared) -> _Moves:
    # A move carries the noise of both its ends, whose weights may differ widely.
    sd = jnp.hypot(series.sd, earlier(series.sd)) / math.sqrt(2)
    points = points_of(series._replace(sd=sd), Noise(*jnp.asarray(RANDOM_WALK, series.calm.dtype)[:, None]))
    in_sds = jnp.where(points.is_observed, lax.rsqrt(points.shock_variance), 0).at[0].set(0)
    fields = points.value - earlier(points.value), points.elapsed, points.rounding_variance * in_sds
    return _Moves(*((field * in_sds)[:, 0] for field in fields))


def _clearest(moves: _Moves, kinds: Array, series: Prepared) -> _Ramp:
    """The ramp that gains most, among those that lie between the changes in `kinds`."""
    index = jnp.arange(len(kinds), dtype="int32")
    # Each stretch between bends has its own slope, and the move at a step or a pulse is free.
    elapsed = jnp.where((kinds == Kind.NONE) | (kinds == Kind.BEND), moves.elapsed, 0)
    is_counted = elapsed > 0
    terms = jnp.stack([elapsed * moves.size, elapsed**2], 1)
    rise, whole_information = over_stretch(jnp.add, terms, bends(kinds)).T
    surprise = jnp.where(is_counted, moves.size - elapsed * rise / whole_information, 0)
    most = _CAP * jnp.sqrt(mean_where(surprise**2, is_counted))
    surprise = surprise.clip(-most, most)

    stops = (index + _widths(series)[:, None]).clip(max=len(index) - 1)
    is_taken = ~has_room((kinds != Kind.NONE)[:, None], series.size, series.min_size)[:, 0]
    before = earlier(running_sums(jnp.stack([elapsed * surprise, elapsed**2, is_taken], 1)))
    score, information, num_taken = jnp.unstack(take(before, stops) - before, axis=-1)
    is_free = (num_taken == 0) & ~take(is_taken, stops)
    gain = jnp.where(is_free, score**2 / information / (1 - information / whole_information), 0)
    width, start = jnp.unravel_index(gain.argmax(), gain.shape)
    stop = stops[width, start]

    slope = (score / information)[width, start]
    left = surprise - jnp.where((index >= start) & (index < stop), elapsed * slope, 0)
    squares = (left**2 + moves.rounding_variance).sum()
    freedom = degrees_of_freedom(series) - 1 - (kinds != Kind.NONE).sum()
    # Moves that follow each other, as on a smooth curve, add up to more by chance.
    correlation = (left * earlier(left)).sum() / squares
    correlation = (correlation - _CORRELATION_BY_CHANCE / jnp.sqrt(freedom)).clip(0)
    inflation = (1 + correlation) / (1 - correlation)
    return _Ramp(start, stop, freedom * jnp.log1p(gain.max() / squares / inflation))


def _widths(series: Prepared) -> Array:
    """In points, growing by equal ratios."""
    shortest = series.min_size.astype(series.calm.dtype)
    ratio = (_LONGEST_SHARE * series.size / shortest).clip(1)
    powers = jnp.linspace(0, 1, _NUM_WIDTHS, dtype=shortest.dtype)
    return jnp.round(shortest * ratio**powers).astype("int32")
