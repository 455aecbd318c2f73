"""A local search for changes, in which every move is the same: hold some, then add the best between them.

Holding all changes adds new ones. Holding every other one moves or drops the rest. Holding a grid as well finds
short segments, as the intervals of seeded binary segmentation do (Kovács, Li, Bühlmann and Munk, 2023).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcp.base.arrays import take
from jaxcp.detection.smoother import Kind, is_change
from jaxcp.detection.stretches import best_of_each, earlier, later, running_sums

_FINEST_GRID = 12
_GRID_GROWTH = 2.3  # not a whole number, so that the grids share no points
_OPENING_MOVES = 2
_MOVES_A_ROUND = 3  # drop the odd changes, drop the even ones, add
_MOST_ROUNDS = 10
_LEAST_PROGRESS = 0.5  # in cost
_HOPE = 3  # a fit is still in the race if this many rounds like its last would bring it to the front


class Offers(NamedTuple):
    """How good each fit is, and what could be added to it."""

    cost: Array  # [fits]
    variance: Array  # [fits], or anything else that the next offers should know of the last whole fit
    worth: Array  # [n, fits]; a change pays where this is positive
    kind: Array
    pulse_worth: Array


class Found(NamedTuple):
    """The cheapest changes that each fit has had."""

    kinds: Array
    cost: Array


class _Progress(NamedTuple):
    move: Array
    kinds: Array
    variance: Array
    best: Found
    is_promising: Array


def search(
    make_offers: Callable[[Array, Array], Offers],
    kinds: Array,
    variance: Array,
    size: Array,
    min_size: Array,
    caution: float = 1,
) -> Found:
    """Improve `kinds[n, fits]`, of which `size` times are in use, with `min_size` in each segment.

    `make_offers` takes the changes that are held and the last whole fit's variance, which starts as `variance`.
    On a grid it gets `caution` times that, and later moves drop what was offered too boldly.
    """
    time = jnp.arange(len(kinds), dtype="int32")[:, None]
    num_grids = jnp.ceil(jnp.log(size / (2 * _FINEST_GRID)) / jnp.log(_GRID_GROWTH)).clip(0).astype("int32")

    def move(progress: _Progress) -> _Progress:
        # The first moves add, the next few hold a grid, and rounds follow.
        grid = progress.move - _OPENING_MOVES
        is_seeded = (grid >= 0) & (grid < num_grids)
        turn = jnp.where(grid >= num_grids, (grid - num_grids + 1) % _MOVES_A_ROUND, 0)
        is_whole = (turn == 0) & ~is_seeded
        rank = running_sums((progress.kinds != Kind.NONE).astype("int32"))
        held = jnp.where((turn > 0) & (rank % 2 == turn % 2), Kind.NONE, progress.kinds)
        spacing = (_FINEST_GRID * _GRID_GROWTH ** grid.clip(0, num_grids)).astype("int32")
        is_on_grid = is_seeded & (time % spacing == 0) & (held == Kind.NONE)
        with_grid = jnp.where(is_on_grid, Kind.STEP, held)

        offers = make_offers(with_grid, progress.variance * jnp.where(is_seeded, caution, 1))
        added = _additions(offers, held, with_grid, size, min_size)

        fall = jnp.where(is_whole, progress.best.cost - offers.cost, 0)
        best = Found(
            jnp.where(fall > 0, held, progress.best.kinds),
            jnp.where(fall > 0, offers.cost, progress.best.cost),
        )
        is_in_race = (fall > _LEAST_PROGRESS) & (best.cost - _HOPE * fall < best.cost.min())
        return _Progress(
            progress.move + 1,
            jnp.maximum(added, held),
            jnp.where(is_whole & (grid >= 0), offers.variance, progress.variance),
            best,
            ~is_whole | (grid < 0) | is_in_race.any(),
        )

    def goes_on(progress: _Progress) -> Array:
        return progress.is_promising & (
            progress.move < _OPENING_MOVES + num_grids + _MOST_ROUNDS * _MOVES_A_ROUND
        )

    unknown = Found(kinds, jnp.full_like(variance, jnp.inf, shape=kinds.shape[1:]))
    start = _Progress(jnp.zeros_like(num_grids), kinds, variance, unknown, size > 0)
    return lax.while_loop(goes_on, move, start).best


def _additions(offers: Offers, held: Array, with_grid: Array, size: Array, min_size: Array) -> Array:
    """The best offer between each two that are held."""
    is_free = has_room(held != Kind.NONE, size, min_size)
    worth = jnp.where(is_inner(len(held), size, min_size), offers.worth, 0)
    # What only leans on a peak that has no room is a sign that a held change must move.
    is_peak = (worth >= earlier(worth)) & (worth >= later(worth))
    worth = jnp.where(is_peak & is_free, worth, 0)
    # A missing step shows on both sides of a pulse, so only changes set the offers of changes apart.
    worth = jnp.where(best_of_each(worth, is_change(with_grid)), worth, 0)
    pulse_worth = jnp.where(is_free, offers.pulse_worth, 0)
    is_added = best_of_each(jnp.maximum(worth, pulse_worth), with_grid != Kind.NONE)
    return jnp.where(is_added, jnp.where(worth > pulse_worth, offers.kind, Kind.PULSE), Kind.NONE)


def is_inner(n: int, size: Array, min_size: Array) -> Array:
    """`[n, 1]`: where one change alone would leave no segment too short."""
    time = jnp.arange(n, dtype="int32")[:, None]
    return (time >= min_size) & (time <= size - min_size)


def has_room(is_taken: Array, size: Array, min_size: Array) -> Array:
    """Where a further change would leave no segment too short."""
    n = len(is_taken)
    num_before = jnp.pad(running_sums(is_taken.astype("int32")), ((1, 0), (0, 0)))
    time = jnp.arange(n, dtype="int32")
    first, stop = (time - min_size + 1).clip(0), (time + min_size).clip(max=n)
    return (take(num_before, first) == take(num_before, stop)) & is_inner(n, size, min_size)
