"""Choose the dynamic programme for a cost.

Each gives the changes of packed series as `[series, counts, n]`. With a penalty, `counts` is None and that
axis has one entry. Each also says which series it had to give up on.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from jaxcp.backend import tuning
from jaxcp.backend.batching import map_series
from jaxcp.backend.chunks import vmap_in_chunks
from jaxcp.backend.deferred import by_platform_lazily
from jaxcp.backend.loops import in_whole_blocks, loop_nest
from jaxcp.backend.platforms import by_platform
from jaxcp.backend.vectors import whole_vectors
from jaxcp.base import limits
from jaxcp.base.arrays import at
from jaxcp.base.special import Wide
from jaxcp.costs import Cost
from jaxcp.costs.series import Costed
from jaxcp.masks import trace_back
from jaxcp.segmentation.blocks import BlockCosts, ByHalves
from jaxcp.segmentation.exhaustive import trace_back_by_doubling
from jaxcp.segmentation.offers import Rules
from jaxcp.segmentation.partitioning import Partitions, can_sleep, exhaustive_partitions, laid_out, partitions
from jaxcp.segmentation.prefix_sums import by_prefix_sums, summed
from jaxcp.segmentation.pruning import pruned_level, starts_by_stop

_SLOTS = 64  # for functional pruning. Noise needs about 2 log(n), and fewer would not vectorise
_LONGEST_WITH_ALL_SLOTS = 256  # up to here a slot for each point is as fast as blocks, and compiles sooner


Found = tuple[Array, Array]
Search = Callable[[Costed, Array, int, range | None], Found]  # (series, penalties, min_size, counts)
_Partitioner = Callable[..., tuple[Partitions, Array]]


@dataclasses.dataclass(frozen=True)
class Way:
    """A programme that takes one series."""

    of_one: Search

    def for_each(self, rows: Costed, penalty: Array, min_size: int, counts: range | None) -> Found:
        def of_row(row: tuple[Costed, Array]) -> Found:
            return self.of_one(*row, min_size, counts)

        return map_series(of_row, (rows, penalty))

    def where_needed(
        self, rows: Costed, penalty: Array, min_size: int, counts: range | None, found: Found
    ) -> Found:
        """Only for the series that an earlier programme gave up on. A GPU has used its only one."""

        def retry(row: tuple[Costed, Array, Found]) -> Found:
            series, penalty, found = row
            again = partial(self.of_one, series, penalty, min_size, counts)
            return lax.cond(found[1], loop_nest(again), lambda: found)

        def on_cpu() -> Found:
            return lax.cond(found[1].any(), lambda: lax.map(retry, (rows, penalty, found)), lambda: found)

        return by_platform(cpu=on_cpu, gpu=lambda: found)


def for_the_mean(rows: Costed, penalty: Array, min_size: int, counts: range | None) -> Found:
    """On a CPU, prefix sums or functional pruning, which give up on ties and on smooth curves."""
    return _unless_on_a_gpu(_by_sums_or_pruning, rows, penalty, min_size, counts)


def for_simple_costs(rows: Costed, penalty: Array, min_size: int, counts: range | None) -> Found:
    """For a cost that `is_simple`."""
    return _unless_on_a_gpu(in_blocks.for_each, rows, penalty, min_size, counts)


def is_simple(cost: Cost) -> bool:
    """Whether a few operations on a few numbers merge two parts, and no split raises the cost."""
    return can_sleep(cost) and cost.of_one_channel.is_pointwise


def _unless_on_a_gpu(
    on_cpu: Search, rows: Costed, penalty: Array, min_size: int, counts: range | None
) -> Found:
    def run(search: Search, arrays: tuple[Costed, Array]) -> Found:
        return search(*arrays, min_size, counts)

    return by_platform_lazily((rows, penalty), cpu=partial(run, on_cpu), gpu=partial(run, _on_a_gpu))


def _on_a_gpu(rows: Costed, penalty: Array, min_size: int, counts: range | None) -> Found:
    """A batch tries every start. Long series take turns, and prune in blocks wide enough to fill the card."""
    num_series, num_channels, n = len(rows.y), math.prod(rows.y.shape[1:-1]), rows.y.shape[-1]

    def of_row(search: _Partitioner, widest: int, row: tuple[Costed, Array]) -> Found:
        series, penalty = row
        width = 2 ** (min(widest, 2 * n - 1).bit_length() - 1)
        costs = ByHalves.of(series.cost, series.points, width)
        return _partitioned(search, trace_back_by_doubling, costs, series, penalty, min_size, counts)

    if n > min(num_series * tuning.GPU_POINTS_WORTH_A_TURN, tuning.GPU_LONGEST_EXHAUSTIVE):
        widest = math.ceil(tuning.GPU_LONG_SEARCH_BLOCK / math.sqrt(num_channels))
        return lax.map(partial(of_row, partitions, widest), (rows, penalty))

    width, num_levels = tuning.GPU_WIDE_BLOCK, 1 if counts is None else counts[-1] + 1
    stored_pairs = width * n if num_channels > 1 else 0  # a sum over channels may be a step of its own
    points_each = num_channels * (width**2 + n) + stored_pairs + num_levels * n
    return vmap_in_chunks(partial(of_row, exhaustive_partitions, width), (rows, penalty), points_each)


def _by_sums_or_pruning(rows: Costed, penalty: Array, min_size: int, counts: range | None) -> Found:
    y, size, n = rows.y, rows.gaps.size, rows.y.shape[-1]
    if n > tuning.LONGEST_BY_PREFIX_SUMS:
        pruned = partial(_pruned, min_size=min_size, counts=counts)
        masks, gave_up = loop_nest(partial(lax.map, pruned))((y, size, penalty))
    else:
        each = partial(lax.map, lambda row: by_prefix_sums(row[0], row[1], n, min_size, counts))
        masks, gave_up = loop_nest(each)((jax.vmap(summed)(y, size), penalty))
    return masks, gave_up & rows.valid


def sure_way_for_the_mean(n: int) -> Way:
    """For series of `n` points as they were given, so that a rounded shape breaks ties as they would."""
    return _with_all_slots if n <= _LONGEST_WITH_ALL_SLOTS else in_blocks


@Way
def _with_all_slots(series: Costed, penalty: Array, min_size: int, counts: range | None) -> Found:
    slots = whole_vectors(min(series.y.shape[-1], _LONGEST_WITH_ALL_SLOTS) + 1)
    return _pruned((series.y, series.gaps.size, penalty), min_size, counts, max(slots, _SLOTS))


@Way
def in_blocks(series: Costed, penalty: Array, min_size: int, counts: range | None) -> Found:
    """Optimal partitioning under any cost."""
    return _partitioned(partitions, trace_back, laid_out(series), series, penalty, min_size, counts)


def _partitioned(
    search: _Partitioner,
    trace: Callable[[Array, Array], Array],
    costs: BlockCosts,
    series: Costed,
    penalty: Array,
    min_size: int,
    counts: range | None,
) -> Found:
    size = jnp.where(series.valid, series.gaps.size, 0)
    steps_a_pair = series.cost.steps_a_segment(math.prod(series.y.shape[:-1]), len(series.points.covariates))
    # Wider blocks take more pairs for the same series.
    widening = max(costs.blocks.singles.count.shape[1] / tuning.SEARCH_BLOCK, 1)
    most_pairs = widening * limits.MOST_STEPS_A_SERIES / steps_a_pair
    if counts is None:
        found, num_pairs = search(series, costs, Rules(penalty, min_size), most_pairs)
        return trace(size, found.start)[None], num_pairs > most_pairs

    zeros = jnp.zeros_like(series.y, shape=series.y.shape[-1:])
    is_first = jnp.arange(len(zeros)) == 0

    def add_segment(carry: tuple[Wide, Array], _: None) -> tuple[tuple[Wide, Array], Array]:
        entries, pairs_left = carry
        found, num_pairs = search(series, costs, Rules(zeros[0], min_size), pairs_left, entries=entries)
        high, low = (jnp.roll(part, 1) for part in found.total)
        return (Wide(jnp.where(is_first, jnp.inf, high), low), pairs_left - num_pairs), found.start

    start = Wide(jnp.where(is_first, zeros, jnp.inf), zeros), zeros[0] + most_pairs
    (_, pairs_left), starts = lax.scan(add_segment, start, length=counts[-1] + 1)
    return _by_count(size, starts, counts), pairs_left < 0


def _pruned(row: PyTree, min_size: int, counts: range | None, slots: int = _SLOTS) -> Found:
    """The changes of one series, and whether it outgrew the slots."""
    (y, size, penalty), n = row, len(row[0])
    y = in_whole_blocks(y)
    level, overflowed = pruned_level(y, size, min_size, slots, penalty + (jnp.inf if counts else 0))
    if counts is None:
        return trace_back(size, starts_by_stop(level, min_size))[None, :n], overflowed

    def add_change(below: PyTree, _: None) -> tuple[PyTree, tuple[Array, Array]]:
        level, overflowed = pruned_level(y, size, min_size, slots, penalty, below)
        return level, (starts_by_stop(level, min_size), overflowed)

    starts, overflows = lax.scan(add_change, level, length=counts[-1])[1]
    starts = jnp.concatenate([jnp.zeros_like(level.start)[None], starts])
    return _by_count(size, starts[:, :n], counts), overflows.any(0)


def _by_count(size: Array, starts: Array, counts: range) -> Array:
    """The changes for each of `counts`, where `starts[k]` traces segmentations with k changes."""
    time = jnp.arange(starts.shape[1], dtype="int32")

    def trace(count: Array) -> Array:
        def step(carry: tuple[Array, Array], level: Array) -> tuple[tuple[Array, Array], None]:
            stop, is_change = carry
            stop = jnp.where(level <= count, at(at(starts, level), jnp.maximum(stop - 1, 0)), stop)
            return (stop, is_change | ((time == stop) & (level <= count) & (time > 0))), None

        levels = jnp.arange(len(starts), dtype="int32")
        (_, is_change), _ = lax.scan(step, (size, jnp.zeros_like(starts[0], bool)), levels, reverse=True)
        return is_change

    return lax.map(trace, jnp.array(counts, "int32"))
