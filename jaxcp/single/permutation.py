"""The permutation test for one change, with the exact p-value of Phipson and Smyth (2010)."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import ArrayLike, Float

from jaxcp import scales
from jaxcp.backend.arithmetic import share_of
from jaxcp.backend.batching import on_flat_batch
from jaxcp.backend.chunks import in_cached_chunks, sum_over
from jaxcp.backend.compiling import program
from jaxcp.backend.entry import entry_point
from jaxcp.backend.loops import is_bound_by_memory
from jaxcp.backend.schedules import best_reordered
from jaxcp.backend.shapes import Work, in_rounded_shape
from jaxcp.backend.sharing import program_of_shared_steps, shared_step
from jaxcp.backend.snapshots import Reader
from jaxcp.base import checks, limits, precision
from jaxcp.base.arrays import at_least, counter_type, filled, take
from jaxcp.base.callables import Statistic, Traceable, apply_statistic
from jaxcp.base.gaps import Gaps
from jaxcp.base.pytrees import Pytree, static
from jaxcp.costs import Cost
from jaxcp.costs.series import Series, batch_shape_of, check_kernel_work, checked_series
from jaxcp.single.cost_gains import best_gain_of_complete, cost_gains
from jaxcp.single.mean_gains import best_gain
from jaxcp.single.permutation_grid import PermutationGrid, permutation_grid
from jaxcp.single.search import STEPS_A_COSTED_POINT, Direction, Search
from jaxcp.single.significance import Significance, significance
from jaxcp.single.split import scaled_split

# How many float spacings the rounding of a statistic may reach: some for each point, up to a limit.
_SPACINGS_A_POINT, _FEWEST_SPACINGS, _MOST_SPACINGS = 4, 128, 16_384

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
    statistic: Statistic | None = None,
    direction: Direction = "both",
    cost: str | Cost = "mean",
    weights: Float[ArrayLike, "*batch n"] | None = None,
    covariates: Float[ArrayLike, "*batch p n"] | None = None,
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
        weights: As for `segment`. Each is shuffled with its point, as covariates are.
        covariates: For `costs.Regression`.
    """
    key = checks.as_key(key)
    series, cost = checked_series(
        y if statistic is None else precision.uncentred(y), cost, weights, covariates
    )
    y = series.y
    checks.check_static_count(num_permutations=num_permutations)
    checks.PROBABILITY.check(alpha=alpha)
    checks.check_per_series(batch_shape_of(y, cost), alpha=alpha)
    search = Search.checked(min_size, window, direction, cost, series)
    check_kernel_work(series, cost, num_permutations, "lower num_permutations, or use bic")
    is_plain = statistic is None and search.cost is None
    steps_a_point = 1 if is_plain else max(STEPS_A_COSTED_POINT, cost.steps_a_segment(*series.sizes(cost)))
    steps = steps_a_point * num_permutations * y.shape[-1]
    limits.check_work("y", y.shape, steps, "lower num_permutations, or use bic")
    series = jax.tree.map(partial(at_least, 1), series)
    y = series.y
    shuffling = _Shuffling(key, y.shape[-1], num_permutations)
    if statistic is None:
        test = partial(_test_mean if is_plain else _test_cost, search=search, shuffling=shuffling)
        work = Work((test.func, num_permutations), lambda n: steps_a_point * num_permutations, extension=cost)
        return in_rounded_shape(work, test, series, series.roundable_batch(cost), alpha)
    checks.check_callable("of a series", statistic=statistic)
    if window is not None or direction != "both" or search.cost is not None:
        raise ValueError(
            "window, direction, cost and weights shape the built-in statistic; put them inside your own"
        )
    as_it_is_now = Reader().snapshot(statistic, np.zeros(y.shape[-1], y.dtype))
    return _test_statistic(y, Traceable.of(as_it_is_now), search, alpha, shuffling)


class _Shuffling(Pytree):
    """The permutations of a call."""

    key: Array
    length: Array | int  # of the series as given; points added after them stay where they are
    count: int = static(0)

    def grid(self, n: int) -> PermutationGrid:
        return permutation_grid(self.key, n, jnp.asarray(self.length, "int32"), self.count)

    def p_value(self, num_reaching: Array, y: Array) -> Array:
        return share_of(num_reaching + 1, self.count + 1, y.dtype)

    def lowered_for_ties(self, statistic: Array, y: Array) -> Array:
        """On discrete data many shuffles tie with the series, and rounding must not put them below it."""
        spacings = jnp.minimum(_SPACINGS_A_POINT * self.length + _FEWEST_SPACINGS, _MOST_SPACINGS)
        return statistic * (
            1 - jnp.sign(statistic) * (spacings.astype(y.dtype) * float(np.finfo(y.dtype).eps))
        )


class _Tested(NamedTuple):
    """Series, and the gain that a shuffle must reach."""

    y: Array
    moments: scales.Moments
    bar: Array


@program_of_shared_steps
def _test_mean(series: Series, alpha: Array, search: Search, shuffling: _Shuffling) -> Significance:
    moments, gain, location = best_gain(series.y, search)
    valid = moments.varies & search.is_possible(moments.size)
    p_value = _p_value_of_gain(series.y, moments, gain, search, shuffling)
    return significance(
        location, jnp.where(valid, gain, 0) * moments.span * moments.span, p_value, alpha, valid
    )


@shared_step
def _p_value_of_gain(
    y: Array, moments: scales.Moments, gain: Array, search: Search, shuffling: _Shuffling
) -> Array:
    def count(rows: _Tested, shared: tuple[_Shuffling, Search]) -> Array:
        shuffling, search = shared
        return _count_gains(rows, shuffling.grid(y.shape[-1]), search)

    tested = _Tested(y, moments, shuffling.lowered_for_ties(gain, y))
    return shuffling.p_value(on_flat_batch(count, y.shape[:-1], tested, (shuffling, search)), y)


def _count_gains(rows: _Tested, grid: PermutationGrid, search: Search) -> Array:
    width, n = grid.first.shape

    def count_chunk(chunk: _Tested) -> Array:
        standardised = jax.vmap(scales.Moments.standardise)(chunk.moments, chunk.y)
        centred = jnp.where(chunk.y == chunk.y, standardised, jnp.nan)

        def count(has_gaps: bool) -> Array:
            def largest_gain(table: Array, order: Array) -> Array:
                sizes = jnp.tile(chunk.moments.size, width) if has_gaps else None
                return _largest_gain(table, sizes, order, search)

            return _count_reaching(largest_gain, centred, chunk.bar, grid, 1)

        return lax.cond(jnp.all(chunk.moments.size == n), partial(count, False), partial(count, True))

    return in_cached_chunks(count_chunk, rows, points_each=width * n, as_tables=True)


def _largest_gain(centred: Array, sizes: Array | None, order: Array, search: Search) -> Array:
    # With nothing missing there are no sizes, and all columns share each step's weight.
    size = jnp.int32(len(centred)) if sizes is None else sizes

    def is_observed(value: Array) -> Array:
        return jnp.bool_(True) if sizes is None else value == value

    def terms(value: Array) -> tuple[Array, Array]:
        return jnp.where(is_observed(value), value, 0), is_observed(value).astype(counter_type(centred))

    def gain(value: Array, total_after: Array, size_after: Array) -> Array:
        return search.gain(size, is_observed(value), total_after, size_after)

    return best_reordered(terms, gain, centred, order)


@program
def _test_statistic(
    y: Array, statistic: Traceable, search: Search, alpha: ArrayLike, shuffling: _Shuffling
) -> Significance:
    observed, p_value = _rank_among_shuffles(y, statistic.value, shuffling)
    moments = scales.moments(y)
    valid = moments.varies & search.is_possible(moments.size) & ~jnp.isnan(observed)
    return significance(jnp.int32(-1), observed, p_value, jnp.asarray(alpha), valid)


@program
def _test_cost(series: Series, alpha: Array, search: Search, shuffling: _Shuffling) -> Significance:
    split, n = scaled_split(series, search=search), series.y.shape[-1]

    def count(rows: tuple[Series, Array], shared: tuple[_Shuffling, Search]) -> Array:
        shuffling, search = shared
        grid = shuffling.grid(n)
        count_chunk = partial(_count_costed, grid=grid, search=search)
        return in_cached_chunks(
            count_chunk, rows, points_each=len(grid.first) * math.prod(rows[0].y.shape[1:])
        )

    observed = split.statistic if _is_scaled(search) else split.gain
    rows = series.broadcast(search.cost), shuffling.lowered_for_ties(observed, series.y)
    p_value = shuffling.p_value(on_flat_batch(count, split.valid.shape, rows, (shuffling, search)), series.y)
    return significance(split.location, split.gain, p_value, jnp.asarray(alpha), split.valid)


def _is_scaled(search: Search) -> bool:
    """A regression's residuals grow when its lags are shuffled, so its gain counts in their units."""
    return search.cost is not None and search.cost.of_one_channel.takes_covariates


def _count_costed(chunk: tuple[Series, Array], grid: PermutationGrid, search: Search) -> Array:
    """Shuffling the times themselves serves one channel or many, and carries the weights along."""
    (rows, bar), (width, n) = chunk, grid.first.shape
    is_missing = jnp.isnan(rows.observed()).reshape(len(bar), -1, n).any(1)
    times = jnp.where(is_missing, jnp.nan, jnp.arange(n, dtype=rows.y.dtype))

    def in_order(one: Series, shuffled_times: Array, own_times: Array, has_gaps: bool) -> Series:
        if has_gaps:
            shuffled_times = _with_gaps_of(own_times, shuffled_times)
        index = jnp.nan_to_num(shuffled_times).astype("int32")
        shuffled = jax.tree.map(lambda values: take(values, (..., index)), one)
        return shuffled._replace(y=jnp.where(own_times == own_times, shuffled.y, jnp.nan))

    def of_complete(_: Array, order: Array) -> Array:
        def of_shuffle(index: Array) -> Array:
            shuffled = jax.tree.map(lambda values: take(values, (..., index)), rows)
            return jax.vmap(best_gain_of_complete, (0, None))(shuffled, search)

        return jax.vmap(of_shuffle)(take(grid.first, (..., order))).ravel()

    is_pointwise = search.cost is not None and search.cost.of_one_channel.is_pointwise
    spares_passes = (
        is_bound_by_memory() and is_pointwise and search.direction == "both" and not _is_scaled(search)
    )

    def count(has_gaps: bool) -> Array:
        def evidence(table: Array, order: Array) -> Array:
            shuffled_times = take(table, order).T.reshape(width, len(bar), n)
            each_row = jax.vmap(partial(in_order, has_gaps=has_gaps))
            shuffled = jax.vmap(each_row, (None, 0, None))(rows, shuffled_times, times)
            if _is_scaled(search):
                return scaled_split(shuffled, search=search).statistic.ravel()
            return cost_gains(shuffled, search).best.ravel()

        statistic = of_complete if spares_passes and not has_gaps else evidence
        return _count_reaching(statistic, times, bar, grid, math.prod(rows.y.shape[1:]))

    return lax.cond(is_missing.any(), partial(count, True), partial(count, False))


def _rank_among_shuffles(y: Array, statistic: Statistic, shuffling: _Shuffling) -> tuple[Array, Array]:
    """Any statistic of each series, and its p-value."""
    grid = shuffling.grid(y.shape[-1])

    def count_chunk(chunk: tuple[Array, Array]) -> Array:
        series, bar = chunk
        originals = jnp.tile(series, (len(grid.first), 1))

        def count(has_gaps: bool) -> Array:
            def of_table(table: Array, order: Array) -> Array:
                shuffled = take(table, order).T
                return apply_statistic(
                    statistic, jax.vmap(_with_gaps_of)(originals, shuffled) if has_gaps else shuffled
                )

            return _count_reaching(of_table, series, bar, grid, y.shape[-1])

        return lax.cond(jnp.isnan(series).any(), partial(count, True), partial(count, False))

    def of_rows(rows: Array, _: object) -> tuple[Array, Array]:
        observed = apply_statistic(statistic, rows)
        tested = lax.stop_gradient((rows, shuffling.lowered_for_ties(observed, y)))
        return observed, in_cached_chunks(count_chunk, tested, points_each=grid.first.size)

    # The user's function may close over values that an enclosing `vmap` maps.
    observed, num_reaching = on_flat_batch(of_rows, y.shape[:-1], y, fold_vmap=False)
    return observed, shuffling.p_value(num_reaching, y)


def _count_reaching(
    statistic: _TableStatistic, rows: Array, bar: Array, grid: PermutationGrid, points_a_column: int
) -> Array:
    """For each row, the permutations whose statistic is not below `bar`. A NaN counts against a change.

    The statistic keeps `points_a_column` values in memory for each column of the table.
    """
    width, n = grid.first.shape
    table = take(rows.T, grid.first.T).reshape(n, -1)
    bars = jnp.tile(bar, width)

    def reaching(cells: tuple[Array, Array]) -> Array:
        order, is_counted = cells
        return ~(statistic(table, order) < bars) & jnp.repeat(is_counted, len(rows))

    zeros = filled(rows, 0, table.shape[1:], "int32")
    counts = sum_over(reaching, (grid.second, grid.counts), zeros, points_each=points_a_column * len(bars))
    return counts.reshape(width, -1).sum(0, dtype="int32")


def _with_gaps_of(original: Array, shuffled: Array) -> Array:
    """The observed values of `shuffled`, in their order, at the places where `original` is observed."""
    return Gaps.of(original).unpack(Gaps.of(shuffled).pack(shuffled, 0), jnp.nan)
