"""The scores of one series on a device. `true` is `[annotators, n]`, and `found` is `[n]`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp import masks
from jaxcp.backend.arithmetic import stored
from jaxcp.backend.mapped import largest_mapped
from jaxcp.base.arrays import at, filled


def covering(true: Array, found: Array, size: Array | int) -> Array:
    """Of the first `size` points. NaN if a change lies beyond them."""
    n = len(found)
    time = jnp.arange(n, dtype="int32")
    found_start, found_stop = masks.segment_starts(found), jnp.minimum(masks.segment_stops(found), size)

    def of_annotator(marked: Array) -> Array:
        start, stop = masks.segment_starts(marked), jnp.minimum(masks.segment_stops(marked), size)
        shared = jnp.minimum(stop, found_stop) - jnp.maximum(start, found_start)
        union = jnp.maximum(stop, found_stop) - jnp.minimum(start, found_start)
        by_overlap = jnp.where(time < size, (stop - start) * (shared.astype(float) / union), 0)
        covered = jnp.zeros_like(by_overlap).at[start].max(by_overlap, indices_are_sorted=True).sum()
        is_right_size = (jnp.maximum(start[-1], found_start[-1]) <= size) & (size <= n)
        return jnp.where(is_right_size, covered / size, jnp.nan)

    return jax.vmap(of_annotator)(true).mean()


def hausdorff(true: Array, found: Array) -> Array:
    def farthest(changes: Array, others: Array) -> Array:
        return jnp.where(changes, masks.distances_to_change(others), 0).max()

    (marked,) = true
    distance = jnp.maximum(farthest(marked, found), farthest(found, marked))
    return jnp.where(distance == masks.FAR, jnp.inf, distance.astype(float))


def f1_score(true: Array, found: Array, margin: int) -> Array:
    is_first = jnp.arange(len(found)) == 0
    marked, guesses = true | is_first, found | is_first
    targets = marked if len(marked) == 1 else jnp.concatenate([marked, marked.any(0, keepdims=True)])
    counts = jax.vmap(lambda own: num_matched(own, guesses, margin))(targets).astype(float)
    precision = counts[-1] / guesses.sum()
    recall = (counts[: len(marked)] / marked.sum(-1)).mean()
    return 2 * precision * recall / (precision + recall)


class _Matching(NamedTuple):
    target: Array
    is_taken: Array  # for each place within the margin of the target
    total: Array


def num_matched(targets: Array, guesses: Array, margin: int) -> Array:
    """Each target in turn, from 0 on, takes the nearest guess that is left; of two, the earlier."""
    n, width = len(targets), 2 * margin + 1
    next_target, padded = masks.segment_stops(targets), stored(jnp.pad(guesses, margin))
    offsets = jnp.arange(-margin, margin + 1, dtype="int32")
    preference = 2 * abs(offsets) + (offsets > 0)

    def match(_: Array, state: _Matching) -> _Matching:
        # Under `vmap`, a series that has run out of targets waits at n for the others.
        is_free = lax.dynamic_slice_in_dim(padded, state.target, width) & ~state.is_taken & (state.target < n)
        is_chosen = preference == jnp.where(is_free, preference, masks.FAR).min()
        following = at(next_target, jnp.minimum(state.target, n - 1))
        is_taken = jnp.pad(state.is_taken | is_chosen, (0, width))
        moved_on = lax.dynamic_slice_in_dim(is_taken, jnp.minimum(following - state.target, width), width)
        return _Matching(following, moved_on, state.total + is_chosen.any())

    both = targets & guesses  # inside `shard_map`, the state varies as either does
    start = _Matching(filled(both, 0, (), "int32"), filled(both, 0, (width,)), filled(both, 0, (), "int32"))
    return lax.fori_loop(0, largest_mapped(targets.sum(dtype="int32")), match, start).total
