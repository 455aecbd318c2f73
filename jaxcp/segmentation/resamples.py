"""Segment the resamples of one series under the mean cost. They are the columns of `z[n, count]`, and centred.

No search is retried: where rounding or a lack of slots tells, it does so on all of them alike.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from jaxcp.backend import tuning
from jaxcp.backend.batching import map_series
from jaxcp.backend.loops import sums_down_rows
from jaxcp.backend.platforms import by_platform
from jaxcp.backend.recursions import stages_of, stored_by_row
from jaxcp.backend.reductions import MIN
from jaxcp.backend.vectors import extreme_with
from jaxcp.base.arrays import merge_leading_axes
from jaxcp.masks import trace_back
from jaxcp.segmentation.prefix_sums import Summed, by_prefix_sums, padded_for_sums
from jaxcp.segmentation.pruning import pruned_level, starts_by_stop

_SLOTS = 12

_LONGEST_BY_PREFIX_SUMS = 384


def best_changes(z: Array, size: Array, penalty: Array, min_size: int) -> Array:
    """The mask of changes among each column's first `size` points, for that column's penalty."""
    if len(z) > _LONGEST_BY_PREFIX_SUMS:
        level, _ = pruned_level(z, size, min_size, _SLOTS, penalty, evicts=True)
        return trace_back(size, starts_by_stop(level, min_size))
    sums = sums_down_rows(padded_for_sums(z), reverse=True)
    cpu, gpu = (partial(search, n=len(z), min_size=min_size) for search in (_in_turn, _side_by_side))
    return by_platform(sums, size, penalty, cpu=cpu, gpu=gpu)


def _in_turn(sums: Array, size: Array, penalty: Array, n: int, min_size: int) -> Array:
    def of_column(column: tuple[Array, Array]) -> Array:
        own_sums, own_penalty = column
        changes, _ = by_prefix_sums(Summed(own_sums, size, 0), own_penalty, n, min_size, None)
        return changes[0]

    return map_series(of_column, (sums.T, penalty), has_own_loops=True).T


def _side_by_side(sums: Array, size: Array, penalty: Array, n: int, min_size: int) -> Array:
    """Optimal partitioning, a block of stops at a time. No loop's length depends on the data."""
    width = tuning.GPU_NARROW_BLOCK
    sums = jnp.pad(sums, ((0, -len(sums) % width), (0, 0)))
    time = jnp.arange(len(sums), dtype="int32")[:, None]

    def offer(entry: Array, total: Array, length: Array | int) -> Array:
        """A last segment's cost, less its sum of squares, after what it costs to reach its start."""
        inverse = jnp.where(length >= min_size, 1 / jnp.asarray(length, sums.dtype), jnp.nan)
        return entry - total * total * inverse  # NaN loses every comparison

    @jax.jit  # traced once for all stages
    def with_own_starts(least: list[Array], starts: list[Array], own_sums: Array, first: Array) -> PyTree:
        for stop in range(width):
            for start in range(stop - min_size + 1):
                within = offer(least[start] + penalty, own_sums[start] - own_sums[stop], stop - start)
                starts[stop] = jnp.where(within < least[stop], first + start, starts[stop])
                least[stop] = MIN.combine(least[stop], within)
        return stored_by_row(jnp.stack(least) + penalty, starts)

    def take_block(entries: Array, first: Array) -> tuple[Array, Array]:
        own_sums = lax.dynamic_slice_in_dim(sums, first, width)
        earlier = time[: len(entries), None]
        totals = sums[: len(entries), None] - own_sums
        offers = offer(entries[:, None], totals, first + time[:width] - earlier)
        least, starts = extreme_with(MIN, offers, MIN, earlier, len(sums))
        reached, starts = with_own_starts(list(least), list(starts), own_sums, first)
        reached = jnp.where(first + time[:width] == 0, 0, reached)
        return lax.dynamic_update_slice_in_dim(entries, reached, first, 0), jnp.stack(starts)

    # Early stops have few starts, so each stage is compiled for only as many as it has.
    entries, starts = jnp.zeros_like(sums[:1]), []
    num_blocks = n // width + 1
    for stage in stages_of(num_blocks, tuning.GPU_STAGES):
        num_new = stage.stop * width - len(entries)
        entries = jnp.pad(entries, ((0, num_new), (0, 0)), constant_values=jnp.inf)
        firsts = width * jnp.arange(stage.start, stage.stop, dtype="int32")
        entries, own_starts = lax.scan(take_block, entries, firsts)
        starts.append(merge_leading_axes(own_starts, 2))
    return trace_back(size, jnp.concatenate(starts)[1 : n + 1])
