"""The mean cost in near-linear time, by functional pruning (Maidstone and others, 2017).

Each candidate start keeps the range of means for which it beats all later ones, and a range in which
earlier ones beat it. It is dropped when the first is empty or inside the second. Comparisons lag
`min_size` points behind, so that no candidate is dropped for one that may not be used yet.

Costs are kept relative to the best so far. A huge outlier enters them once, and is taken off again before
it can round away the differences that decide the rest of the series.

Arrays have time or slots first, and may have a second axis of series.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp.backend.cpu.fusion import recomputed
from jaxcp.backend.loops import long_scan, with_entry
from jaxcp.backend.reductions import MAX, MIN
from jaxcp.backend.vectors import extreme_with, fold_max, fold_min
from jaxcp.base.arrays import filled
from jaxcp.base.special import Wide, compensated_add


class Level(NamedTuple):
    """One pass. Entry s is about the best segmentation of the first `s + min_size` points."""

    start: Array  # of its last segment
    increase: Array  # of a running total that is kept out of all costs, to save their digits
    excess: Wide  # its cost above that total
    mean: Array  # of the last segment before s


class _Candidates(NamedTuple):
    cost: Array  # infinite in a free slot
    start: Array
    mean: Array
    mean_lost: Array
    low: Array
    high: Array
    beaten_low: Array
    beaten_high: Array


class _Search(NamedTuple):
    candidates: _Candidates
    entries: Wide  # the cost before each of the next `min_size` starts
    gap: Wide  # the running total of the level below, less this one's
    overflowed: Array
    time: Array
    previous: Array  # the point before `time`


def lookahead(y: Array, min_size: int) -> tuple[Array, Array]:
    """For the `min_size` points from each index: their mean less the first of them, and their sum of squares."""
    padded = jnp.pad(y, [(0, min_size)] + [(0, 0)] * (y.ndim - 1))

    def add(index: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        error = lax.dynamic_slice_in_dim(padded, index, len(y)) - y - totals[0]
        step = error / (index + 1).astype(y.dtype)
        return totals[0] + step, totals[1] + error * (error - step)

    return lax.fori_loop(1, min_size, add, (jnp.zeros_like(y), jnp.zeros_like(y)))


def _with_newcomer(kept: _Candidates, newcomer: _Candidates, index: Array, slot: Array) -> _Candidates:
    """Of one series, the fields that no step changes are written in that slot alone."""
    placed = jax.tree.map(partial(jnp.where, index == slot), newcomer, kept)
    if slot.ndim:
        return jax.tree.map(recomputed, placed)
    fixed = "start", "beaten_low", "beaten_high"
    return placed._replace(
        **{name: with_entry(getattr(kept, name), slot, getattr(newcomer, name)) for name in fixed}
    )


def pruned_level(
    y: Array,
    size: Array,
    min_size: int,
    slots: int,
    penalty: Array,
    below: Level | None = None,
    *,
    evicts: bool = False,
) -> tuple[Level, Array]:
    """Segment `y`, and say whether the slots ran out, in which case the result may not be the best.

    Each change costs `penalty`. With `below`, the last segment instead follows one of that level's
    segmentations, which adds exactly one change.

    If it `evicts`, a newcomer takes the worst candidate's slot, so that few slots still give a good result.
    Otherwise it takes one that was free a step ago, and less of a step has to wait for the pruning.
    """
    zeros = jnp.zeros_like(y[0])
    index = jnp.arange(slots, dtype="int32").reshape(-1, *[1] * zeros.ndim)
    blank = jnp.zeros_like(y, shape=(slots, *zeros.shape))
    entries = jnp.full_like(y, jnp.inf, shape=(min_size, *zeros.shape))
    if below is None:
        entries = jnp.concatenate([zeros[None], entries[1:]])

    def step(search: _Search, point: tuple) -> tuple[_Search, Level]:
        old, entries, gap, overflowed, time, previous = search
        value, ahead, lower = point
        ahead_mean, ahead_squares = ahead or (zeros, zeros)

        # Each candidate takes in the previous point.
        length = time - old.start
        inverse = 1 / jnp.maximum(length, 1)
        error = (previous - old.mean) - old.mean_lost
        mean, mean_lost = compensated_add(old.mean, old.mean_lost, error * inverse)
        cost = old.cost + error * error * (1 - inverse)
        entry = Wide(entries.high[0], entries.low[0])
        entry_cost = entry.high + entry.low

        # NaN, from a candidate that the newcomer beats everywhere, fails every comparison below.
        radius = jnp.sqrt((entry_cost - cost) * inverse)
        left, right = mean - radius, mean + radius
        low = recomputed(jnp.where(left < old.low, old.low, left))
        high = recomputed(jnp.where(right > old.high, old.high, right))
        lives = (low <= high) & ((low < old.beaten_low) | (high > old.beaten_high))
        ranking = cost if evicts else old.cost
        _, last_mean = extreme_with(MIN, ranking, MAX, mean, -jnp.inf)
        pivot = last_mean if lower is None else lower.mean  # where the newcomer's change buys nothing
        touches = (left <= pivot) & (pivot <= right)
        beaten_low = fold_min(jnp.where(touches, left, jnp.inf))
        beaten_high = fold_max(jnp.where(touches, right, -jnp.inf))
        living_cost = jnp.where(lives, cost, jnp.inf)

        # Each start's cost up to `min_size` points ahead, less those points' own squares.
        offset = (value - mean) - mean_lost + ahead_mean
        contrast_weight = length * min_size / (length + min_size)
        totals = (living_cost if evicts else cost) + offset * offset * contrast_weight
        best_old, old_start = extreme_with(MIN, totals, MIN, old.start, time)
        is_new_best = entry_cost < best_old
        start = jnp.where(is_new_best, time, old_start)
        best = jnp.where(is_new_best, entry_cost, best_old)
        increase = jnp.where(best < jnp.inf, best, 0)
        left_over = jnp.where(is_new_best, entry.minus(increase), best - increase)
        level = Level(start.astype("int32"), increase, Wide(ahead_squares, left_over), last_mean)

        if evicts:
            worst, slot = extreme_with(MAX, living_cost, MIN, index, slots)
            is_full = worst < jnp.inf
        else:
            slot = fold_min(jnp.where(old.cost < jnp.inf, slots, index))
            is_full = slot == slots
        overflowed |= is_full & (time + min_size <= size)
        newcomer = _Candidates(
            cost=entry.minus(increase),
            start=time,
            mean=value,
            mean_lost=zeros,
            low=zeros - jnp.inf,
            high=zeros + jnp.inf,
            beaten_low=beaten_low,
            beaten_high=beaten_high,
        )
        kept = old._replace(cost=living_cost - increase, mean=mean, mean_lost=mean_lost, low=low, high=high)
        new = _with_newcomer(kept, newcomer, index, slot)

        if lower is None:
            following = Wide(ahead_squares, left_over + penalty)
        else:
            gap = gap.plus(lower.increase).plus(-increase)
            following = Wide(lower.excess.high, lower.excess.low + gap.low).plus(gap.high)
        waiting = Wide(entries.high[1:], entries.low[1:]).plus(-increase)
        entries = jax.tree.map(_appended, waiting, following)
        return _Search(new, entries, gap, overflowed, time + 1, value), level

    blanks = _Candidates._make(blank for _ in _Candidates._fields)
    start = _Search(
        candidates=blanks._replace(cost=blank + jnp.inf),
        entries=Wide(entries, jnp.zeros_like(entries)),
        gap=Wide(zeros, zeros),
        overflowed=zeros > 0,
        time=filled(y, 0),
        previous=zeros,
    )
    ahead = lookahead(y, min_size) if min_size > 1 else None
    end, level = long_scan(step, start, (y, ahead, below))
    return level, end.overflowed


def _appended(values: Array, last: Array) -> Array:
    return jnp.concatenate([values, last[None]])


def starts_by_stop(level: Level, min_size: int) -> Array:
    """`starts[t]`: where the segment that stops at point t begins."""
    return jnp.roll(level.start, min_size - 1, 0)
