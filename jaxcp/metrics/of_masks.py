"""The scores of one series on a device. `true` is `[annotators, n]`, and `found` is `[n]`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp import masks
from jaxcp.backend.arithmetic import stored
from jaxcp.backend.mapped import largest_mapped
from jaxcp.base.arrays import filled
from jaxcp.base.special import Wide


class _Covering(NamedTuple):
    true_start: Array
    found_start: Array
    best_overlap: Array  # of the true segment with any found one so far
    covered: Wide


def covering(true: Array, found: Array, size: Array | int) -> Array:
    """Of the first `size` points. NaN if a change lies beyond them."""
    time, found_stop_after = jnp.arange(len(found)), masks.next_change(found)

    def of_annotator(marked: Array) -> Array:
        true_stop_after, either = masks.next_change(marked), (marked | found) & (time > 0)

        def take_overlap(_: Array, state: _Covering) -> _Covering:
            true_start, found_start, best, covered = state
            true_stop = jnp.minimum(true_stop_after(true_start), size)
            found_stop = jnp.minimum(found_stop_after(found_start), size)
            shared = jnp.minimum(true_stop, found_stop) - jnp.maximum(true_start, found_start)
            union = jnp.maximum(true_stop, found_stop) - jnp.minimum(true_start, found_start)
            # Under `vmap`, a series that has run out of segments waits at its end with empty ones.
            best = jnp.maximum(best, shared.astype(best.dtype) / jnp.maximum(union, 1))
            is_done = true_stop <= found_stop
            return _Covering(
                true_start=jnp.where(is_done, true_stop, true_start),
                found_start=jnp.where(found_stop <= true_stop, found_stop, found_start),
                best_overlap=jnp.where(is_done, 0, best),
                covered=covered.plus(jnp.where(is_done, (true_stop - true_start) * best, 0)),
            )

        num_overlaps = jnp.where(size > 0, either.sum(dtype="int32") + 1, 0)
        first, zero = filled(num_overlaps, 0), filled(num_overlaps, 0, (), float)
        start = _Covering(first, first, zero, Wide(zero, zero))
        covered = lax.fori_loop(0, largest_mapped(num_overlaps), take_overlap, start).covered
        is_right_size = ~(either & (time > size)).any() & (size <= len(found))
        return jnp.where(is_right_size, (covered.high + covered.low) / size, jnp.nan)

    return jax.vmap(of_annotator)(true).mean()


def hausdorff(true: Array, found: Array) -> Array:
    (marked,) = true
    distance = jnp.maximum(masks.farthest_from(marked, found), masks.farthest_from(found, marked))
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
    next_target, padded = masks.next_change(targets), stored(jnp.pad(guesses, margin))
    offsets = jnp.arange(-margin, margin + 1, dtype="int32")
    preference = 2 * abs(offsets) + (offsets > 0)

    def match(_: Array, state: _Matching) -> _Matching:
        # Under `vmap`, a series that has run out of targets waits at n for the others.
        is_free = lax.dynamic_slice_in_dim(padded, state.target, width) & ~state.is_taken & (state.target < n)
        is_chosen = preference == jnp.where(is_free, preference, masks.FAR).min()
        following = jnp.minimum(next_target(state.target), n)
        is_taken = jnp.pad(state.is_taken | is_chosen, (0, width))
        moved_on = lax.dynamic_slice_in_dim(is_taken, jnp.minimum(following - state.target, width), width)
        return _Matching(following, moved_on, state.total + is_chosen.any())

    both = targets & guesses  # inside `shard_map`, the state varies as either does
    start = _Matching(filled(both, 0, (), "int32"), filled(both, 0, (width,)), filled(both, 0, (), "int32"))
    return lax.fori_loop(0, largest_mapped(targets.sum(dtype="int32")), match, start).total
