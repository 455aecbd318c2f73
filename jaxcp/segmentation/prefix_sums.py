"""Segmentation under the mean cost from prefix sums, which is the fastest way for a short series.

Every start is tried for every stop, at four operations a pair. Prefix sums lose digits after a large step, so
the result says whether rounding could have changed it.
"""

import itertools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import ArrayLike, PyTree

from jaxcp.backend.cpu.fusion import recomputed
from jaxcp.backend.reductions import MIN
from jaxcp.backend.vectors import extreme_with, fold_min
from jaxcp.base.arrays import at, suffix_sums

_STOPS_A_STAGE = 100  # later starts have fewer stops, but each narrower loop must be compiled
_MOST_STAGES = 4
_PAIRS_WORTH_STAGING = 2**18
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


def stages_for(num_series: int, n: int) -> int:
    """Into how many loops, each narrower than the last, to split the starts."""
    if num_series * n * n < _PAIRS_WORTH_STAGING:
        return 1
    return min(max(n // _STOPS_A_STAGE, 1), _MOST_STAGES)


def by_prefix_sums(
    series: Summed, penalty: Array, n: int, stages: int, min_size: int, counts: range | None
) -> tuple[Array, Array]:
    """The changes, for the penalty or for each of `counts`; and whether another segmentation comes too close."""
    time = jnp.arange(len(series.sums), dtype="int32")
    nothing = jnp.where(time == 0, jnp.zeros_like(series.sums), jnp.inf)

    def level(below: Array, _: None) -> tuple[Array, Array]:
        return _entries(series.sums, nothing + jnp.inf, penalty, n, stages, min_size, below), below

    if counts is None:
        entries = _entries(series.sums, nothing - penalty, penalty, n, stages, min_size)[None]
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


def _entries(
    sums: Array, best: Array, penalty: Array, n: int, stages: int, min_size: int, below: Array | None = None
) -> Array:
    """For each start, the least cost of the points before it, less their sum of squares, plus the penalty.

    With `below`, the last segment follows one of that level's segmentations.
    """
    width = 8 * math.ceil((n + 1) / 8)
    lengths = jnp.arange(-width, width, dtype="int32").astype(sums.dtype)
    inverses = jnp.where(lengths >= min_size, 1 / lengths, jnp.nan)  # NaN loses every comparison
    settled: list[Array] = []
    best, beyond = best[:width], best[width:]
    for first, last in itertools.pairwise(8 * round(width * k / stages / 8) for k in range(stages + 1)):

        def step(carry: PyTree, index: Array, here: Array = sums[first:width], first: int = first) -> PyTree:
            # A few starts at once spare loads and stores. They first settle their own entries in turn.
            best, heads = carry
            own = [at(here, index + j) for j in range(_STARTS_A_STEP)]
            entries: list[Array] = []
            for j, head in enumerate(heads):
                for k in range(j + 1 - min_size):
                    head = MIN.combine(head, entries[k] - (own[j] - own[k]) ** 2 / (j - k))
                entries.append(head + penalty if below is None else at(below, first + index + j))
            for j, entry in enumerate(entries):
                offset = width - index - j
                inverse = lax.dynamic_slice_in_dim(inverses, offset, len(here), allow_negative_indices=False)
                best = MIN.combine(best, entry - (here - own[j]) ** 2 * inverse)
            best = recomputed(best)
            return (best, [at(best, index + _STARTS_A_STEP + j) for j in range(_STARTS_A_STEP)]), None

        indices = jnp.arange(0, last - first, _STARTS_A_STEP, dtype="int32")
        (best, _), _ = lax.scan(step, (best, list(best[:_STARTS_A_STEP])), indices)
        settled, best = [*settled, best[: last - first]], best[last - first :]
    return jnp.concatenate([*settled, beyond]) + penalty
