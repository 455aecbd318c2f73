"""The dynamic programmes behind `segment`. Each gives the changes of packed series."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp.core.batching import at, in_chunks
from jaxcp.core.folding import fold_min
from jaxcp.core.fusion import fused
from jaxcp.core.gaps import trace_back
from jaxcp.offline.costed import Costed, blank_stats
from jaxcp.segmentation.pruning import pruned_level, starts_by_stop

_LANES = 128
_FEWEST_SIDE_BY_SIDE = 16
_SLOTS = (32, 512)  # then one for every point. Noise needs about log(n); smooth curves need more


def _by_count(size: Array, starts: Array) -> Array:
    """The changes for each count from 0 up, where `starts[k]` traces segmentations with k changes."""
    time = jnp.arange(starts.shape[1], dtype="int32")

    def trace(count: Array) -> Array:
        def step(carry: tuple[Array, Array], level: Array) -> tuple[tuple[Array, Array], None]:
            stop, is_change = carry
            stop = jnp.where(level <= count, at(at(starts, level), jnp.maximum(stop - 1, 0)), stop)
            return (stop, is_change | ((time == stop) & (level <= count) & (time > 0))), None

        return lax.scan(
            step,
            (size, jnp.zeros_like(starts[0], bool)),
            jnp.arange(len(starts), dtype="int32"),
            reverse=True,
        )[0][1]

    return lax.map(trace, jnp.arange(len(starts), dtype="int32"))


def _pruned(
    y: Array, size: Array, penalty: Array, min_size: int, most: int | None, slots: int
) -> tuple[Array, Array]:
    """For columns `y[n, ...]`: the changes, or with `most` the starts for each count; and any overflow."""
    level, overflowed = pruned_level(y, size, min_size, slots, penalty if most is None else jnp.inf + penalty)
    if most is None:
        return trace_back(size, starts_by_stop(level, min_size)), overflowed

    def add_change(below: Any, _: None) -> tuple[Any, tuple[Array, Array]]:
        level, overflowed = pruned_level(y, size, min_size, slots, penalty, below)
        return level, (starts_by_stop(level, min_size), overflowed)

    starts, overflows = lax.scan(add_change, level, length=most)[1]
    return jnp.concatenate([jnp.zeros_like(level.start)[None], starts]), overflows.any(0)


def pruned(rows: Costed, penalty: Array, min_size: int, most: int | None) -> Array:
    """Solve with few slots, and again with more for each series that outgrew them."""
    n, arguments = rows.y.shape[-1], (rows.y, rows.gaps.size, penalty)
    tiers = [*(slots for slots in _SLOTS if 2 * slots < n), n + 1]

    def side_by_side(slots: int, chunk: Any) -> Any:
        found, overflowed = _pruned(chunk[0].T, chunk[1], chunk[2], min_size, most, slots)
        return jnp.moveaxis(found, -1, 0), overflowed

    def alone(slots: int) -> Callable[..., Any]:
        return fused(partial(_pruned, min_size=min_size, most=most, slots=slots))

    def retry(tiers: list[int], pair: Any) -> Array:
        row, result = pair
        for slots in tiers:
            result = lax.cond(result[1], partial(alone(slots), *row), lambda result=result: result)
        return result[0]

    if len(penalty) >= _FEWEST_SIDE_BY_SIDE:
        first = partial(side_by_side, min(2 * n.bit_length() - 2, n) + 1)
        results = lax.platform_dependent(
            arguments, cpu=fused(lambda rows: in_chunks(first, rows, _LANES)), default=first
        )
        tiers = tiers[1:] if n > 4096 else tiers[-1:]
    else:
        results, tiers = lax.map(lambda row: alone(tiers[0])(*row), arguments), tiers[1:]
    found = lax.cond(
        results[1].any(), lambda: lax.map(partial(retry, tiers), (arguments, results)), lambda: results[0]
    )
    return found if most is None else jax.vmap(_by_count)(rows.gaps.size, found)


def _quadratic(series: Costed, penalty: Array, min_size: int, most: int | None) -> Array:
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
            if most is None:
                entries = jnp.where(index == time + 1, best + penalty, entries)
            return (stats, entries), (best, fold_min(jnp.where(totals == best, index, time)))

        best, starts = lax.scan(step, (blank, entries), (index, y.T))[1]
        return jnp.where(index == 0, jnp.inf, jnp.roll(best, 1)), starts

    if most is None:
        return trace_back(series.gaps.size, level(none_before, None)[1])
    return _by_count(series.gaps.size, lax.scan(level, none_before, length=most + 1)[1])


def quadratic(rows: Costed, penalty: Array, min_size: int, most: int | None) -> Array:
    """Any cost, in n² steps."""

    def one(row: tuple[Costed, Array]) -> Array:
        return _quadratic(*row, min_size, most)

    return lax.platform_dependent((rows, penalty), cpu=fused(partial(lax.map, one)), default=jax.vmap(one))
