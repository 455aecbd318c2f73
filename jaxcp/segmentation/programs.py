"""The dynamic programmes behind `segment`.

Each gives the changes of packed series as `[series, counts, n]`. With a penalty, `counts` is None and that
axis has one entry. Each also says which series it had to give up on.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from jaxcp.backend.batching import map_series
from jaxcp.backend.cpu.fusion import fused
from jaxcp.backend.platforms import Choose
from jaxcp.backend.vectors import fold_min
from jaxcp.base import limits
from jaxcp.base.arrays import at
from jaxcp.base.special import Wide
from jaxcp.costs.series import Costed, blank_stats
from jaxcp.masks import trace_back
from jaxcp.segmentation.prefix_sums import by_prefix_sums, summed
from jaxcp.segmentation.pruning import pruned_level, starts_by_stop

_LONGEST_BY_PREFIX_SUMS = 2400
# Then one slot for every point. Noise needs about 2 log(n), smooth curves more. Under 64 would not vectorise.
_SLOTS = (64, 512)
_STEPS_A_SLOT = 3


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


def _pruned(row: PyTree, min_size: int, counts: range | None, slots: int) -> tuple[Array, Array]:
    """The changes of `y[n]` or of columns `y[n, lanes]`, and whether each outgrew the slots."""
    y, size, penalty = row
    level, overflowed = pruned_level(y, size, min_size, slots, penalty + (jnp.inf if counts else 0))
    if counts is None:
        return trace_back(size, starts_by_stop(level, min_size))[None], overflowed

    def add_change(below: PyTree, _: None) -> tuple[PyTree, tuple[Array, Array]]:
        level, overflowed = pruned_level(y, size, min_size, slots, penalty, below)
        return level, (starts_by_stop(level, min_size), overflowed)

    starts, overflows = lax.scan(add_change, level, length=counts[-1])[1]
    starts = jnp.concatenate([jnp.zeros_like(level.start)[None], starts])
    by_count = partial(_by_count, counts=counts)
    return (by_count if y.ndim == 1 else jax.vmap(by_count, -1, -1))(size, starts), overflows.any(0)


def for_the_mean(
    series: Costed, penalty: Array, min_size: int, counts: range | None, choose: Choose
) -> tuple[Array, Array]:
    """Try the fastest way first, and the next one for each series that it leaves in doubt."""
    n, rows = series.y.shape[-1], (series.y, series.gaps.size, penalty)
    num_levels = 1 if counts is None else counts[-1] + 1
    most_slots = min(n + 1, limits.MOST_STEPS_A_SERIES / (_STEPS_A_SLOT * n * num_levels))
    tiers = [*(slots for slots in _SLOTS if 3 * slots < most_slots - 1), 32 * math.ceil(most_slots / 32)]
    pruned = [partial(_pruned, min_size=min_size, counts=counts, slots=slots) for slots in tiers]

    def in_turn(ways: Sequence[Callable[..., PyTree]], rows: PyTree, results: PyTree) -> tuple[Array, Array]:
        def retry(pair: PyTree) -> tuple[Array, Array]:
            row, result = pair
            for way in ways:
                result = lax.cond(result[1], partial(way, row), lambda result=result: result)
            return result

        return lax.map(retry, (rows, results))

    def on_cpu(rows: PyTree) -> tuple[Array, Array]:
        if n > _LONGEST_BY_PREFIX_SUMS:
            return fused(lambda rows: in_turn(pruned[1:], rows, lax.map(pruned[0], rows)))(rows)

        def quickly(pair: PyTree) -> tuple[Array, Array]:
            return by_prefix_sums(pair[0], pair[1], n, min_size, counts)

        sums = jax.vmap(summed)(*rows[:2])
        return fused(lambda rows, sums: in_turn(pruned, rows, lax.map(quickly, (sums, rows[2]))))(rows, sums)

    def on_gpu(rows: PyTree) -> tuple[Array, Array]:
        by_time, overflowed = pruned[0]((rows[0].T, *rows[1:]))
        found = jnp.moveaxis(by_time, -1, 0), overflowed
        return lax.cond(overflowed.any(), lambda: in_turn(pruned[1:], rows, found), lambda: found)

    return choose(rows, cpu=on_cpu, gpu=on_gpu)


def _quadratic(series: Costed, penalty: Array, min_size: int, counts: range | None) -> Array:
    """Optimal partitioning: every start is a candidate at every time."""
    y, cost, n = series.y, series.cost, series.y.shape[-1]
    index = jnp.arange(n, dtype="int32")
    zeros = jnp.zeros_like(y, shape=n)
    blank, none_before = blank_stats(cost, zeros), Wide(jnp.where(index == 0, zeros, jnp.inf), zeros)

    def level(entries: Wide, _: None) -> tuple[Wide, Array]:
        # `entries` holds the cost before each start. Totals are compared less the last best, so that the cost
        # of a huge outlier, which all later starts share, takes none of their digits.
        def step(carry: PyTree, point: tuple[Array, Array]) -> tuple[PyTree, tuple[Wide, Array]]:
            (stats, entries, last_best), (time, value) = carry, point
            count = jnp.maximum(time - index, 0).astype(y.dtype)
            stats = jax.tree.map(
                lambda new, fresh: jnp.where(index <= time, new, fresh).astype(y.dtype),
                cost.add(stats, value, count),
                blank,
            )
            scores = cost.score(stats, count + 1)
            totals = jnp.where(index <= time + 1 - min_size, entries.minus(last_best) + scores, jnp.inf)
            least = fold_min(totals)
            start = fold_min(jnp.where(totals == least, index, time))
            own_entry = Wide(at(entries.high, start), at(entries.low, start))
            best = own_entry.plus(jnp.where(least < jnp.inf, at(scores, start), jnp.inf).astype(y.dtype))
            if counts is None:
                place = partial(lax.dynamic_update_index_in_dim, index=jnp.minimum(time + 1, n - 1), axis=0)
                entries = jax.tree.map(place, entries, Wide(best.high, best.low + penalty))
            last_best = jnp.where(least < jnp.inf, best.high + best.low, last_best)
            return (stats, entries, last_best), (best, start)

        best, starts = lax.scan(step, (blank, entries, zeros[0]), (index, y.T))[1]
        return Wide(jnp.where(index == 0, jnp.inf, jnp.roll(best.high, 1)), jnp.roll(best.low, 1)), starts

    if counts is None:
        return trace_back(series.gaps.size, level(none_before, None)[1])[None]
    return _by_count(series.gaps.size, lax.scan(level, none_before, length=counts[-1] + 1)[1], counts)


def for_any_cost(
    rows: Costed, penalty: Array, min_size: int, counts: range | None, choose: Choose
) -> tuple[Array, Array]:
    """Every start for every stop, in n² steps."""
    masks = map_series(lambda row: _quadratic(row[0], row[1], min_size, counts), (rows, penalty))
    return masks, jnp.zeros_like(rows.valid)
