"""Exact segmentation under the mean cost in near-linear time, by functional pruning.

Each candidate start keeps the range of means for which it beats all later ones, and a range in which
earlier ones beat it. It is dropped when the first is empty or inside the second. Comparisons lag
`min_size` points behind, so that no candidate is dropped for one that may not be used yet.

Arrays have time or slots first, and may have a second axis of series.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp.core.batching import long_scan
from jaxcp.core.folding import fold_max, fold_min
from jaxcp.core.fusion import recomputed
from jaxcp.core.special import compensated_add


class Level(NamedTuple):
    """One pass. Entry s is about the best segmentation of the first `s + min_size` points."""

    start: Array  # of its last segment
    increase: Array  # of a running total that is kept out of all costs, to save their digits
    excess: Array  # its cost above that total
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


def lookahead(y: Array, min_size: int) -> tuple[Array, Array]:
    """For the `min_size` points from each index: their mean less the first of them, and their sum of squares."""
    padded = jnp.pad(y, [(0, min_size)] + [(0, 0)] * (y.ndim - 1))

    def add(index: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        error = lax.dynamic_slice_in_dim(padded, index, len(y)) - y - totals[0]
        step = error / (index + 1).astype(y.dtype)
        return totals[0] + step, totals[1] + error * (error - step)

    return lax.fori_loop(1, min_size, add, (jnp.zeros_like(y), jnp.zeros_like(y)))


def _placed(index: Array, slot: Array, newcomer: Array, kept: Array) -> Array:
    if kept.ndim == 1:
        return lax.dynamic_update_index_in_dim(kept, newcomer, slot, 0, allow_negative_indices=False)
    return recomputed(jnp.where(index == slot, newcomer, kept))


def pruned_level(
    y: Array, size: Array, min_size: int, slots: int, penalty: Array, below: Level | None = None
) -> tuple[Level, Array]:
    """Segment `y`, and say whether the slots ran out, in which case the result may not be the best.

    Each change costs `penalty`. With `below`, the last segment instead follows one of that level's
    segmentations, which adds exactly one change.
    """
    zeros = jnp.zeros_like(y[0])
    index = jnp.arange(slots, dtype="int32").reshape(-1, *[1] * zeros.ndim)
    blank = jnp.zeros_like(y, shape=(slots, *zeros.shape))
    entries = jnp.full_like(y, jnp.inf, shape=(min_size, *zeros.shape))
    entries = entries if below is not None else jnp.concatenate([zeros[None], entries[1:]])

    def step(carry: tuple, point: tuple) -> tuple[tuple, Level]:
        old, entries, gap, overflowed = carry
        time, previous, value, (ahead_mean, ahead_squares), lower = point
        length = time - old.start
        inverse = 1 / jnp.maximum(length, 1)
        error = (previous - old.mean) - old.mean_lost
        mean, mean_lost = compensated_add(old.mean, old.mean_lost, error * inverse)
        cost = old.cost + error * error * (1 - inverse)
        least = fold_min(cost)
        increase = jnp.where(least < jnp.inf, least, 0)
        entry = entries[0] - increase

        # NaN, from a candidate that the newcomer beats everywhere, fails every comparison below.
        radius = jnp.sqrt((entries[0] - cost) * inverse)
        left, right = mean - radius, mean + radius
        low = recomputed(jnp.where(left < old.low, old.low, left))
        high = recomputed(jnp.where(right > old.high, old.high, right))
        lives = (low <= high) & ((low < old.beaten_low) | (high > old.beaten_high))
        last_mean = fold_max(jnp.where(cost == least, mean, -jnp.inf))
        pivot = last_mean if lower is None else lower.mean  # where the newcomer's change buys nothing
        touches = (left <= pivot) & (pivot <= right)
        beaten = fold_min(jnp.where(touches, left, jnp.inf)), fold_max(jnp.where(touches, right, -jnp.inf))
        cost = jnp.where(lives, cost - increase, jnp.inf)

        worst = fold_max(cost)
        slot = fold_min(jnp.where(cost == worst, index, slots))
        overflowed |= (worst < jnp.inf) & (time > 0) & (time + min_size <= size)  # spare steps have time 0
        newcomer = _Candidates(entry, time, value, zeros, zeros - jnp.inf, zeros + jnp.inf, *beaten)
        kept = _Candidates(cost, old.start, mean, mean_lost, low, high, old.beaten_low, old.beaten_high)
        new = jax.tree.map(partial(_placed, index, slot), newcomer, kept)

        length, offset = time - new.start, (value - new.mean) - new.mean_lost + ahead_mean
        totals = new.cost + offset * offset * (length * min_size / (length + min_size))
        best = fold_min(totals)
        start = fold_min(jnp.where(totals == best, new.start, time))
        level = Level(start.astype("int32"), increase, best + ahead_squares, last_mean)
        if lower is not None:
            gap = compensated_add(gap[0], gap[1], lower.increase - increase)
        following = level.excess + penalty if lower is None else lower.excess + gap[0]
        return (new, jnp.concatenate([entries[1:] - increase, following[None]]), gap, overflowed), level

    start = _Candidates(blank + jnp.inf, *[blank] * 7), entries, (zeros, zeros), zeros > 0
    points = (
        jnp.arange(len(y), dtype="int32").astype(y.dtype),
        jnp.roll(y, 1, 0),
        y,
        lookahead(y, min_size),
        below,
    )
    carry, level = long_scan(step, start, points)
    return level, carry[3]


def starts_by_stop(level: Level, min_size: int) -> Array:
    """`starts[t]`: where the segment that stops at point t begins."""
    return jnp.roll(level.start, min_size - 1, 0)
