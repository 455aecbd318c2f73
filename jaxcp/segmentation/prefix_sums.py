"""Segmentation under the mean cost from prefix sums, which is the fastest way for a short series.

A block of stops tries every start, at four operations a pair, back to the oldest that PELT (Killick and others,
2012) has not ruled out. Prefix sums lose digits after a large step, so the result says whether rounding could
have changed it.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import ArrayLike, PyTree

from jaxcp.backend import tuning
from jaxcp.backend.cpu.fusion import recomputed
from jaxcp.backend.reductions import MIN
from jaxcp.backend.vectors import extreme_with, fold_min
from jaxcp.base.arrays import at, suffix_sums

_STARTS_A_STEP = 4
_ROUNDINGS = 8


class Summed(NamedTuple):
    """One packed series."""

    sums: Array  # of the centred points from each index on
    size: Array
    error: ArrayLike  # a bound on that of a difference between two costs


def padded_for_sums(y: Array) -> Array:
    """With zeros for the last stop, and up to whole vectors. Time is the first axis."""
    return jnp.pad(y, [(0, 32 - len(y) % 32)] + [(0, 0)] * (y.ndim - 1))


def summed(y: Array, size: Array) -> Summed:
    """Prepare a series for `by_prefix_sums`."""
    centred = jnp.where(jnp.arange(len(y)) < size, y - y.sum() / jnp.maximum(size, 1), 0)
    sums = suffix_sums(padded_for_sums(centred))
    magnitude = (centred * centred).sum() + jnp.abs(sums).max() * jnp.abs(centred).max()
    return Summed(sums, size, _ROUNDINGS * jnp.finfo(y.dtype).eps * magnitude)


def by_prefix_sums(
    series: Summed, penalty: Array, n: int, min_size: int, counts: range | None
) -> tuple[Array, Array]:
    """The changes, for the penalty or for each of `counts`; and whether another segmentation comes too close."""
    time = jnp.arange(len(series.sums), dtype="int32")
    nothing = jnp.where(time == 0, jnp.zeros_like(series.sums), jnp.inf)

    def level(below: Array, _: None) -> tuple[Array, Array]:
        return _entries(series, penalty, n, min_size, below), below

    if counts is None:
        entries = _entries(series, penalty, n, min_size)[None]
    else:
        top, lower = lax.scan(level, nothing, length=counts[-1])
        entries = jnp.concatenate([lower, top[None]])

    def trace(count: Array) -> tuple[Array, Array]:
        def step(carry: PyTree) -> PyTree:
            stop, count, is_change, is_close = carry
            length, total = (stop - time).astype(entries.dtype), series.sums - at(series.sums, stop)
            costs = jnp.where(length >= min_size, at(entries, count) - total * total / length, jnp.inf)
            best, start = extreme_with(MIN, costs, MIN, time, stop - 1)
            is_close |= ~(fold_min(jnp.where(time == start, jnp.inf, costs)) - best > series.error)
            is_change = lax.dynamic_update_index_in_dim(is_change, start > 0, start, 0)
            return start, jnp.maximum(count - 1, 0), is_change, is_close

        stop = jnp.where(series.size >= (count + 1) * min_size, series.size, 0)
        return lax.while_loop(lambda carry: carry[0] > 0, step, (stop, count, nothing < 0, stop < 0))[2:]

    is_change, is_close = lax.map(trace, jnp.array(counts or [0], "int32"))
    return is_change[:, :n], is_close.any()


def _entries(series: Summed, penalty: Array, n: int, min_size: int, below: Array | None = None) -> Array:
    """For each start, the least cost of the points before it, less their sum of squares, plus the penalty.

    With `below`, the last segment follows one of that level's segmentations.
    """
    num_blocks = math.ceil((n + 1) / tuning.PREFIX_SUMS_BLOCK)
    width = tuning.NARROWEST_VECTOR * math.ceil((n + 1) / num_blocks / tuning.NARROWEST_VECTOR)
    padding = 0, max(num_blocks * width - len(series.sums), 0)
    sums = jnp.pad(series.sums, padding)
    below = None if below is None else jnp.pad(below, padding, constant_values=jnp.inf)
    time = jnp.arange(len(sums), dtype="int32")
    lengths = jnp.arange(-len(sums), len(sums), dtype="int32").astype(sums.dtype)
    inverses = jnp.where(lengths >= min_size, 1 / lengths, jnp.nan)  # NaN loses every comparison

    def take_block(carry: tuple[Array, Array], first: Array) -> tuple[tuple[Array, Array], None]:
        entries, oldest = carry
        block = _Block(sums, inverses, first, width)
        best = block.of(entries, first) - penalty
        if num_blocks > 1:
            best = block.from_earlier_starts(best, entries if below is None else below, oldest)
        best = block.from_own_starts(best, penalty, min_size, below)
        entries = lax.dynamic_update_slice_in_dim(entries, best + penalty, first, 0)
        if num_blocks > 2:
            rival = jnp.maximum(first + width - min_size, 0)  # the last start that all later stops may use
            is_beaten = _is_beaten(sums, entries if below is None else below, rival, series.error)
            oldest = fold_min(jnp.where(is_beaten | (time < oldest), rival, time))
        return (entries, oldest), None

    entries = jnp.where((time == 0) & (below is None), jnp.zeros_like(sums), jnp.inf)
    firsts = time[: num_blocks * width : width]
    (entries, _), _ = lax.scan(take_block, (entries, jnp.zeros_like(sums[0], "int32")), firsts)
    return entries[: len(series.sums)]


def _is_beaten(sums: Array, entries: Array, rival: Array, error: ArrayLike) -> Array:
    """PELT's rule: a start that costs more up to `rival` than starting there does will never catch up."""
    length = rival - jnp.arange(len(sums), dtype="int32")
    costs = entries - (sums - at(sums, rival)) ** 2 / length
    return (length > 0) & (costs > at(entries, rival) + error)


class _Block:
    """Consecutive stops. `best` is each one's least cost so far; a few starts at once spare its loads and stores."""

    def __init__(self, sums: Array, inverses: Array, first: Array, width: int) -> None:
        self.sums, self.inverses, self.first, self.width = sums, inverses, first, width
        self.own_sums = self.of(sums, first)

    def of(self, values: Array, first: Array) -> Array:
        return lax.dynamic_slice_in_dim(values, first, self.width, allow_negative_indices=False)

    def offer(self, best: Array, start: Array, entry: Array) -> Array:
        inverse_length = self.of(self.inverses, len(self.sums) + self.first - start)
        return MIN.combine(best, entry - (self.own_sums - at(self.sums, start)) ** 2 * inverse_length)

    def from_earlier_starts(self, best: Array, entries: Array, oldest: Array) -> Array:
        def step(group: Array, best: Array) -> Array:
            for j in range(_STARTS_A_STEP):
                start = _STARTS_A_STEP * group + j
                best = self.offer(best, start, at(entries, start))
            return recomputed(best)

        return lax.fori_loop(oldest // _STARTS_A_STEP, self.first // _STARTS_A_STEP, step, best)

    def from_own_starts(self, best: Array, penalty: Array, min_size: int, below: Array | None) -> Array:
        def step(carry: PyTree, index: Array) -> PyTree:
            # The starts of a step first settle their own entries in turn.
            best, heads = carry
            sums = [at(self.own_sums, index + j) for j in range(_STARTS_A_STEP)]
            entries: list[Array] = []
            for j, head in enumerate(heads):
                for k in range(j + 1 - min_size):
                    head = MIN.combine(head, entries[k] - (sums[j] - sums[k]) ** 2 / (j - k))
                entries.append(head + penalty if below is None else at(below, self.first + index + j))
            for j, entry in enumerate(entries):
                best = self.offer(best, self.first + index + j, entry)
            best = recomputed(best)
            return (best, [at(best, index + _STARTS_A_STEP + j) for j in range(_STARTS_A_STEP)]), None

        indices = jnp.arange(0, self.width, _STARTS_A_STEP, dtype="int32")
        (best, _), _ = lax.scan(step, (best, list(best[:_STARTS_A_STEP])), indices)
        return best
