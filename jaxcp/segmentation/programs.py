"""The dynamic programmes behind `segment`.

Each gives the changes of packed series as `[series, counts, n]`. With a penalty, `counts` is None and that
axis has one entry.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp.core.batching import at, each_row
from jaxcp.core.folding import fold_min
from jaxcp.core.fusion import fused
from jaxcp.core.gaps import trace_back
from jaxcp.offline.costed import Costed, blank_stats
from jaxcp.segmentation.prefix_sums import by_prefix_sums, summed
from jaxcp.segmentation.pruning import pruned_level, starts_by_stop

_LONGEST_BY_PREFIX_SUMS = 2400
# Then one slot for every point. Noise needs about 2 log(n), smooth curves more. Under 64 would not vectorise.
_SLOTS = (64, 512)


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


def _pruned(row: Any, min_size: int, counts: range | None, slots: int) -> tuple[Array, Array]:
    """The changes of `y[n]` or of columns `y[n, lanes]`, and whether each outgrew the slots."""
    y, size, penalty = row
    level, overflowed = pruned_level(y, size, min_size, slots, penalty + (jnp.inf if counts else 0))
    if counts is None:
        return trace_back(size, starts_by_stop(level, min_size))[None], overflowed

    def add_change(below: Any, _: None) -> tuple[Any, tuple[Array, Array]]:
        level, overflowed = pruned_level(y, size, min_size, slots, penalty, below)
        return level, (starts_by_stop(level, min_size), overflowed)

    starts, overflows = lax.scan(add_change, level, length=counts[-1])[1]
    starts = jnp.concatenate([jnp.zeros_like(level.start)[None], starts])
    by_count = partial(_by_count, counts=counts)
    return (by_count if y.ndim == 1 else jax.vmap(by_count, -1, -1))(size, starts), overflows.any(0)


def for_the_mean(series: Costed, penalty: Array, min_size: int, counts: range | None) -> Array:
    """Try the fastest way first, and the next one for each series that it leaves in doubt."""
    n, rows = series.y.shape[-1], (series.y, series.gaps.size, penalty)
    tiers = [*(slots for slots in _SLOTS if 3 * slots < n), 32 * math.ceil((n + 1) / 32)]
    pruned = [partial(_pruned, min_size=min_size, counts=counts, slots=slots) for slots in tiers]

    def in_turn(ways: Sequence[Callable[..., Any]], rows: Any, results: Any) -> Array:
        def retry(pair: Any) -> Array:
            row, result = pair
            for way in ways:
                result = lax.cond(result[1], partial(way, row), lambda result=result: result)
            return result[0]

        return lax.map(retry, (rows, results))

    def on_cpu(rows: Any) -> Array:
        if n > _LONGEST_BY_PREFIX_SUMS:
            return fused(lambda rows: in_turn(pruned[1:], rows, lax.map(pruned[0], rows)))(rows)

        def quickly(pair: Any) -> tuple[Array, Array]:
            return by_prefix_sums(pair[0], pair[1], n, min_size, counts)

        sums = jax.vmap(summed)(*rows[:2])
        return fused(lambda rows, sums: in_turn(pruned, rows, lax.map(quickly, (sums, rows[2]))))(rows, sums)

    def on_gpu(rows: Any) -> Array:
        by_time, overflowed = pruned[0]((rows[0].T, *rows[1:]))
        found = jnp.moveaxis(by_time, -1, 0)
        return lax.cond(
            overflowed.any(), lambda: in_turn(pruned[1:], rows, (found, overflowed)), lambda: found
        )

    return lax.platform_dependent(rows, cpu=on_cpu, default=on_gpu)


def _quadratic(series: Costed, penalty: Array, min_size: int, counts: range | None) -> Array:
    """Optimal partitioning: every start is a candidate at every time."""
    y, cost, n = series.y, series.cost, series.y.shape[-1]
    index = jnp.arange(n, dtype="int32")
    zeros = jnp.zeros_like(y, shape=n)
    blank, none_before = blank_stats(cost, zeros), jnp.where(index == 0, zeros, jnp.inf)

    def level(entries: Array, _: None) -> tuple[Array, Array]:
        def step(carry: Any, point: tuple[Array, Array]) -> tuple[Any, tuple[Array, Array]]:
            (stats, entries), (time, value) = carry, point
            count = jnp.maximum(time - index, 0).astype(y.dtype)
            stats = jax.tree.map(
                lambda new, fresh: jnp.where(index <= time, new, fresh).astype(y.dtype),
                cost.add(stats, value, count),
                blank,
            )
            totals = jnp.where(index <= time + 1 - min_size, entries + cost.score(stats, count + 1), jnp.inf)
            best = fold_min(totals)
            if counts is None:
                entries = jnp.where(index == time + 1, best + penalty, entries)
            return (stats, entries), (best, fold_min(jnp.where(totals == best, index, time)))

        best, starts = lax.scan(step, (blank, entries), (index, y.T))[1]
        return jnp.where(index == 0, jnp.inf, jnp.roll(best, 1)), starts

    if counts is None:
        return trace_back(series.gaps.size, level(none_before, None)[1])[None]
    return _by_count(series.gaps.size, lax.scan(level, none_before, length=counts[-1] + 1)[1], counts)


def for_any_cost(rows: Costed, penalty: Array, min_size: int, counts: range | None) -> Array:
    """Every start for every stop, in n² steps."""
    return each_row(lambda row: _quadratic(row[0], row[1], min_size, counts), (rows, penalty))
