"""The permutation test for one change."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import ArrayLike, Float

from jaxcp import scales
from jaxcp.backend.arithmetic import share_of
from jaxcp.backend.batching import in_chunks, on_flat_batch, over_rows
from jaxcp.backend.cpu.fusion import fused
from jaxcp.backend.cpu.sequential import Sequential
from jaxcp.backend.entry import entry_point
from jaxcp.backend.gpu.parallel import Parallel
from jaxcp.backend.schedules import Schedule
from jaxcp.backend.snapshots import Reader
from jaxcp.base import checks, limits, precision
from jaxcp.base.arrays import at_least, counter_type, filled, take
from jaxcp.base.callables import Traceable, apply_statistic
from jaxcp.base.gaps import Gaps
from jaxcp.costs import Cost
from jaxcp.costs.series import batch_shape_of, checked_series
from jaxcp.single.permutation_grid import PermutationGrid, permutation_grid
from jaxcp.single.significance import Significance, significance
from jaxcp.single.split import Direction, Search, best_gain, scaled_split

_CACHED_POINTS = 2**15
_CPU_CHUNK_POINTS = 2**17
_GPU_CHUNK_POINTS = 2**25
_STEPS_A_COSTED_POINT = 20

# (shuffled series as columns, an order of time) -> the statistic of each column in that order
_TableStatistic = Callable[[Array, Array], Array]


@entry_point
def permutation_test(
    key: Array,
    y: Float[ArrayLike, "*batch n"],
    *,
    num_permutations: int = 9999,
    alpha: ArrayLike = 0.05,
    window: int | None = None,
    min_size: int = 3,
    statistic: Callable[[Array], Any] | None = None,
    direction: Direction = "both",
    cost: str | Cost = "mean",
) -> Significance:
    """Test for a change by shuffling time. Exact for independent noise of any distribution.

    Args:
        key: A random key. The series of a batch share their permutations.
        y: The series, with time last.
        num_permutations: The smallest p-value is `1 / (num_permutations + 1)`.
        alpha: The false-positive rate.
        window: Look only among the last `window` observed points.
        min_size: The fewest observed points on each side.
        statistic: Your own function of a series, large where there is a change, in place of the largest
            gain. It sees missing values where `y` has them; only observed values are shuffled.
        direction: Count only rises (`"up"`) or only falls (`"down"`).
        cost: Another cost, as for `best_split`.
    """
    key = checks.as_key(key)
    y, cost = checked_series(y if statistic is None else precision.uncentred(y), cost)
    checks.check_static_count(num_permutations=num_permutations)
    checks.PROBABILITY.check(alpha=alpha)
    checks.check_per_series(batch_shape_of(y, cost), alpha=alpha)
    search = Search.checked(min_size, window, direction, cost)
    weight = 1 if statistic is None and search.cost is None else _STEPS_A_COSTED_POINT
    limits.check_work(
        "y", y.shape, weight * num_permutations * y.shape[-1], "lower num_permutations, or use bic"
    )
    y = at_least(1, y)
    if statistic is None:
        return (_test_gain if search.cost is None else _test_cost)(key, y, search, alpha, num_permutations)
    checks.check_callable("of a series", statistic=statistic)
    if window is not None or direction != "both" or search.cost is not None:
        raise ValueError("window, direction and cost shape the built-in statistic; put them inside your own")
    as_it_is_now = Reader().snapshot(statistic, np.zeros(y.shape[-1], y.dtype))
    return _test_own(key, y, Traceable.of(as_it_is_now), search, alpha, num_permutations)


@partial(jax.jit, static_argnames="num_permutations")
def _test_gain(key: Array, y: Array, search: Search, alpha: Array, num_permutations: int) -> Significance:
    moments, gain, location = best_gain(y, search)
    valid = moments.varies & search.is_possible(moments.size)
    gain = jnp.where(valid, gain, 0)

    def count(rows: Any, shared: Any) -> Array:
        key, search = shared
        grid = permutation_grid(key, y.shape[-1], num_permutations)
        on_cpu = fused(partial(_count_gains, Sequential, _CACHED_POINTS))
        on_gpu = partial(_count_gains, Parallel, _GPU_CHUNK_POINTS)
        return lax.platform_dependent(rows, grid, search, cpu=on_cpu, default=on_gpu)

    rows = y, moments, _lowered_for_ties(gain, y)
    reached = on_flat_batch(count, y.shape[:-1], rows, (key, search))
    p_value = share_of(reached + 1, num_permutations + 1, y.dtype)
    return significance(location, gain * moments.span * moments.span, p_value, alpha, valid)


def _count_gains(schedule: Schedule, points: int, rows: Any, grid: PermutationGrid, search: Search) -> Array:
    width, n = grid.first.shape

    def count_chunk(chunk: Any) -> Array:
        y, moments, bar = chunk
        centred = jnp.where(y == y, jax.vmap(scales.Moments.standardise)(moments, y), jnp.nan)

        def count_with(complete: bool) -> Array:
            def statistic(table: Array, order: Array) -> Array:
                counts = None if complete else jnp.tile(moments.size, width)
                return schedule.apply(_largest_gain, (table, counts), (order, search))

            return _count_reaching(statistic, centred, bar, grid)

        return lax.cond(jnp.all(moments.size == n), partial(count_with, True), partial(count_with, False))

    return in_chunks(count_chunk, rows, max(1, points // (width * n)))


def _largest_gain(
    schedule: Schedule, columns: tuple[Array, Array | None], shared: tuple[Array, Search]
) -> Array:
    # With nothing missing there are no counts, and all lanes share each step's size and weight.
    (centred, counts), (order, search) = columns, shared
    count = jnp.int32(len(centred)) if counts is None else counts

    def seen(value: Array) -> Array:
        return jnp.bool_(True) if counts is None else value == value

    return schedule.best_reordered(
        lambda value: (jnp.where(seen(value), value, 0), seen(value).astype(counter_type(centred))),
        lambda value, total, size: search.gain(count, seen(value), total, size),
        centred,
        order,
    )


@partial(jax.jit, static_argnames="num_permutations")
def _test_own(
    key: Array, y: Array, statistic: Traceable, search: Search, alpha: Array, num_permutations: int
) -> Significance:
    grid = permutation_grid(key, y.shape[-1], num_permutations)

    def count_chunk(chunk: tuple[Array, Array]) -> Array:
        series, bar = chunk

        def count_with(arrange: Callable[[Array], Array]) -> Array:
            def table_statistic(table: Array, order: Array) -> Array:
                return apply_statistic(statistic.value, arrange(take(table, order).T))

            return _count_reaching(table_statistic, series, bar, grid)

        restore_gaps = partial(jax.vmap(_with_gaps_of), jnp.tile(series, (len(grid.first), 1)))
        return lax.cond(
            jnp.isnan(series).any(), lambda: count_with(restore_gaps), lambda: count_with(jnp.asarray)
        )

    def test(rows: Array, _: Any) -> tuple[Array, Array]:
        observed = apply_statistic(statistic.value, rows)
        chunks = lax.stop_gradient((rows, _lowered_for_ties(observed, y)))
        return observed, in_chunks(count_chunk, chunks, max(1, _CPU_CHUNK_POINTS // grid.first.size))

    # Not `on_flat_batch`: the user's function may close over values that an enclosing `vmap` maps.
    observed, reached = over_rows(test, y.shape[:-1], y)
    moments = scales.moments(y)
    valid = moments.varies & search.is_possible(moments.size) & ~jnp.isnan(observed)
    p_value = share_of(reached + 1, num_permutations + 1, y.dtype)
    return significance(jnp.int32(-1), observed, p_value, alpha, valid)


@partial(jax.jit, static_argnames="num_permutations")
def _test_cost(key: Array, y: Array, search: Search, alpha: Array, num_permutations: int) -> Significance:
    def p_value(series: Array) -> Array:
        # Shuffling the times themselves serves one channel or many.
        def gain(times: Array) -> Array:
            shuffled = jnp.where(times == times, series[..., jnp.nan_to_num(times).astype("int32")], jnp.nan)
            return scaled_split(shuffled, search, "sd").gain

        times = jnp.where(
            jnp.isnan(jnp.atleast_2d(series)).any(0), jnp.nan, jnp.arange(y.shape[-1], dtype=y.dtype)
        )
        return _test_own.__wrapped__(key, times, Traceable.of(gain), search, 0.5, num_permutations).p_value  # type: ignore[attr-defined]

    split = scaled_split(y, search, "sd")
    p_values = over_rows(lambda rows, _: lax.map(p_value, rows), split.valid.shape, lax.stop_gradient(y))
    return significance(split.location, split.gain, p_values, jnp.asarray(alpha), split.valid)


def _count_reaching(statistic: _TableStatistic, rows: Array, bar: Array, grid: PermutationGrid) -> Array:
    """For each row, the permutations whose statistic is not below `bar`. A NaN counts against a change."""
    width, n = grid.first.shape
    table = take(rows.T, grid.first.T).reshape(n, -1)
    bars = jnp.tile(bar, width)

    def add_row(counts: Array, cells: tuple[Array, Array]) -> tuple[Array, None]:
        order, is_counted = cells
        return counts + (~(statistic(table, order) < bars) & jnp.repeat(is_counted, len(rows))), None

    start = filled(rows, 0, table.shape[1:], "int32")
    return lax.scan(add_row, start, (grid.second, grid.counts))[0].reshape(width, -1).sum(0, dtype="int32")


def _with_gaps_of(original: Array, shuffled: Array) -> Array:
    """The observed values of `shuffled`, in their order, at the places where `original` is observed."""
    return Gaps.of(original).unpack(Gaps.of(shuffled).pack(shuffled, 0), jnp.nan)


def _lowered_for_ties(statistic: Array, y: Array) -> Array:
    """On discrete data many shuffles tie with the series, and rounding must not put them below it."""
    tolerance = min(4 * y.shape[-1] + 128, 16_384) * float(np.finfo(y.dtype).eps)
    return statistic * (1 - jnp.sign(statistic) * tolerance)
