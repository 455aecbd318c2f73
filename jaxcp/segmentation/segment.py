"""Segmentations by penalty, by count, and along the path of penalties.

They are the optimal partitioning of Jackson and others (2005), and the segment neighbourhoods of Auger and
Lawrence (1989).
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import ArrayLike, Float, PyTree

from jaxcp import costs
from jaxcp.backend.batching import on_flat_batch, sharded_like
from jaxcp.backend.chunks import in_search_chunks
from jaxcp.backend.compiling import is_outermost, program
from jaxcp.backend.entry import entry_point
from jaxcp.backend.loops import loop_nest
from jaxcp.backend.shapes import Work, in_rounded_shape
from jaxcp.base import checks, limits
from jaxcp.base.gaps import unpack_rows
from jaxcp.costs.running import running_costs
from jaxcp.costs.series import (
    Costed,
    Series,
    batch_shape_of,
    check_kernel_work,
    checked_series,
    num_channels_of,
    pack_for_cost,
)
from jaxcp.segmentation import programs
from jaxcp.segmentation.partitioning import can_sleep, check_length
from jaxcp.segmentation.seeded import seeded

_STEPS_A_PRUNED_POINT = 150
_PAIRS_A_POINT = 100  # of a start and a stop, where pruning works
_STEPS_A_PAIR_BY_PREFIX_SUMS = 0.1
_SAMPLED_POINTS = 24
_POINTS_A_PENALTY = 16  # a usual penalty is about the cost of this many points
_TOWERING_A_POINT = 64  # a long series has a large total anyway
_TOWERING = (
    2**17
)  # times the typical point's cost; beside such a point float32 can't tell close choices apart


class Segmentation(NamedTuple):
    """The changes of each series."""

    is_change: Array
    num_changes: Array
    """-1 if not valid."""
    cost: Array
    """The sum of the segments' costs, without the penalty."""
    valid: Array


class SegmentationPath(NamedTuple):
    """The best segmentation with 0, 1, 2, … changes. The axis before time runs over those counts."""

    is_change: Array
    cost: Array
    min_penalty: Array
    """With `max_penalty`, the penalties at which this count is the best one; NaN if there are none."""
    max_penalty: Array
    valid: Array


@entry_point
def segment(
    y: Float[ArrayLike, "*batch n"],
    *,
    cost: str | costs.Cost = "mean",
    penalty: ArrayLike | None = None,
    num_changes: int | None = None,
    min_size: int = 2,
    weights: Float[ArrayLike, "*batch n"] | None = None,
    covariates: Float[ArrayLike, "*batch p n"] | None = None,
) -> Segmentation:
    """Find the exact minimum of the segments' costs plus `penalty` for each change.

    Args:
        y: The series, with time last.
        cost: `"mean"`, `"linear"`, `"variance"`, `"meanvar"`, `"poisson"`, `"bernoulli"`, `"rank"`, `"l1"`,
            `"rbf"`, `"covariance"` or a `costs.Cost`.
        penalty: In the cost's unit. For the mean cost, `2 * log(n) * noise_sd(y)**2` is usual on
            independent noise.
        num_changes: A fixed count, in place of a penalty.
        min_size: The fewest observed points in a segment.
        weights: Each point's precision; its exposure under `"poisson"`, or its trials under `"bernoulli"`.
            A point of weight 0 or NaN is missing.
        covariates: For `costs.Regression`.
    """
    if (penalty is None) == (num_changes is None):
        raise ValueError("penalty or num_changes must be given, and not both; jaxcp.detect needs neither")
    series, cost = checked_series(y, cost, weights, covariates)
    min_size = _checked_size(series.y, cost, penalty, min_size, num_changes=num_changes)
    counts = None if num_changes is None else range(num_changes, num_changes + 1)
    return _solve(series, cost, penalty, _exact(series, cost, min_size, counts)).found


@entry_point
def seeded_segment(
    y: Float[ArrayLike, "*batch n"],
    *,
    penalty: ArrayLike,
    cost: str | costs.Cost = "mean",
    min_size: int = 2,
    weights: Float[ArrayLike, "*batch n"] | None = None,
    covariates: Float[ArrayLike, "*batch p n"] | None = None,
) -> Segmentation:
    """Split greedily while a split of a seeded interval gains more than `penalty`.

    It is not exact, but takes n log n steps for any cost but a kernel. The arguments are those of `segment`. It
    pays for one change at a time, so noise needs a penalty about half as large again.
    """
    series, cost = checked_series(y, cost, weights, covariates)
    min_size = _checked_size(series.y, cost, penalty, min_size)
    check_kernel_work(series, cost, 2 * math.log2(max(series.y.shape[-1], 2)), "use segment, which prunes")
    return _solve(series, cost, penalty, _Task(seeded, min_size)).found


@entry_point
def segment_path(
    y: Float[ArrayLike, "*batch n"],
    *,
    max_changes: int = 10,
    cost: str | costs.Cost = "mean",
    min_size: int = 2,
    weights: Float[ArrayLike, "*batch n"] | None = None,
    covariates: Float[ArrayLike, "*batch p n"] | None = None,
) -> SegmentationPath:
    """Find every exact segmentation of up to `max_changes` changes, and the penalties that would give each.

    Counts above `max_changes` are not considered, so the last range reaches down to zero. The other arguments
    are those of `segment`.
    """
    series, cost = checked_series(y, cost, weights, covariates)
    min_size = _checked_size(series.y, cost, None, min_size, max_changes=max_changes)
    task = _exact(series, cost, min_size, range(max_changes + 1))._replace(is_path=True)
    return _solve(series, cost, None, task).found


def _checked_size(
    y: Array, cost: costs.Cost, penalty: ArrayLike | None, min_size: int, **counts: int | None
) -> int:
    """Check the options, and give the `min_size` that the cost can use."""
    checks.check_static_count(min_size=min_size)
    min_size = max(min_size, cost.fewest_points(num_channels_of(y, cost)))
    check_length(y)
    if penalty is not None:
        checks.NON_NEGATIVE.check_known(penalty=penalty)
        checks.check_per_series(batch_shape_of(y, cost), penalty=penalty)
    for name, count in counts.items():
        checks.check_static_count(minimum=0, **{name: count or 0})
        if count and (count + 1) * min_size > y.shape[-1]:
            most = max(y.shape[-1] // min_size - 1, 0)
            raise ValueError(
                f"{name} must be at most {most} for {y.shape[-1]} points and min_size={min_size}, got {count}"
            )
    return min_size


class _Task(NamedTuple):
    """What is fixed in a compiled search."""

    search: programs.Search
    min_size: int
    counts: range | None = None
    is_path: bool = False
    second_way: programs.Way | None = None  # for each series that the search gives up on


def _exact(series: Series, cost: costs.Cost, min_size: int, counts: range | None) -> _Task:
    """Choose the search, and refuse one that is sure to take too long."""
    n = series.y.shape[-1]
    if type(cost) in (costs.Mean, costs.Rank) and series.weights is None:
        task = _Task(programs.for_the_mean, min_size, counts, second_way=programs.sure_way_for_the_mean(n))
        steps_a_point: float = _STEPS_A_PRUNED_POINT
    else:
        search = programs.for_simple_costs if programs.is_simple(cost) else programs.in_blocks.for_each
        task = _Task(search, min_size, counts)
        steps_a_point = _fewest_pairs(cost, n, task) * cost.steps_a_segment(*series.sizes(cost))
    num_levels = 1 if counts is None else counts[-1] + 1
    steps = n * num_levels * (steps_a_point + len(counts or [0]))
    is_kernel = isinstance(cost.of_one_channel, costs.Kernel)
    remedy = "give a penalty" if is_kernel else "use seeded_segment, which takes n log n steps"
    limits.check_work("y", (*batch_shape_of(series.y, cost), n), steps, remedy)
    return task


def _fewest_pairs(cost: costs.Cost, n: int, task: _Task) -> float:
    """How many starts each stop needs, where pruning works well."""
    own = cost.of_one_channel
    if not own.split_never_raises:
        return n
    # With a count, PELT's rule drops few starts, so it takes bounds that put them to sleep.
    return max(_PAIRS_A_POINT, task.min_size) if can_sleep(cost) or task.counts is None else n / 2


class _Solution(NamedTuple):
    found: PyTree  # a `Segmentation` or a path
    gave_up: Array
    needs_float64: Array


def _solve(series: Series, cost: costs.Cost, penalty: ArrayLike | None, task: _Task) -> _Solution:
    """Segment. Outside a trace, the mean's second way and float64 are compiled only for a series that needs them."""
    y, num_levels = series.y, 1 if task.counts is None else task.counts[-1] + 1

    def solve(series: Series, part: _Task) -> _Solution:
        def steps_a_point(n: int) -> float:
            if part.search is programs.for_the_mean:
                return num_levels * min(_STEPS_A_PAIR_BY_PREFIX_SUMS * n, _STEPS_A_PRUNED_POINT)
            return num_levels * _PAIRS_A_POINT * cost.steps_a_segment(*series.sizes(cost))

        name = "segment", type(cost), task.min_size, task.counts
        work = Work(name, steps_a_point, timed=("is_change",), extension=cost)
        compiled = partial(_segment, cost=cost, task=part)
        return in_rounded_shape(work, compiled, series, series.roundable_batch(cost), penalty)

    if not is_outermost():
        return solve(series, task)
    if y.ndim == 1 and task.second_way:
        first_way = task._replace(second_way=None)
        solution = solve(series, first_way)
        if _any(solution.gave_up):
            solution = solve(series, first_way._replace(search=task.second_way.for_each))
    else:
        solution = solve(series, task)
    if y.dtype == np.float64 or not _any(solution.needs_float64):
        return solution
    with jax.enable_x64():
        solution = solve(series._replace(y=y.astype(np.float64)), task)
        return jax.tree.map(lambda leaf: leaf.astype(y.dtype) if leaf.dtype == np.float64 else leaf, solution)


def _any(flags: Array) -> bool:
    return bool(np.asarray(flags).any() if flags.is_fully_addressable else flags.any())


def _segment_costs(series: Costed, is_change: Array) -> tuple[Array, Array]:
    """Each segment's cost at its last point, with zeros between; and what some points added to their segments."""
    time = jnp.arange(len(is_change))
    is_inside = time < series.gaps.size
    is_last = (jnp.roll(is_change, -1) & is_inside) | (time == series.gaps.size - 1)
    running = running_costs(series.cost, series.points, is_change)
    stride = (series.gaps.size // _SAMPLED_POINTS) | 1  # odd, since segments are often of even length
    at = 1 + stride * jnp.arange(2 * _SAMPLED_POINTS)
    added = jnp.where((at < series.gaps.size) & ~is_change[at], abs(running[at] - running[at - 1]), 0)
    return jnp.where(is_last, running, 0), lax.stop_gradient(added)


def _towers(totals: Array, added: Array, penalties: Array, factor: float) -> Array:
    """Whether a total is `factor` times the cost of most points that cost anything, and far above the penalty."""
    bar = abs(totals) / factor
    votes = jnp.where(added > 0, jnp.where(added < bar[..., None], 1.0, -1.0), 0)
    return (votes.sum(-1) > 0) & (bar > penalties[:, None] / _POINTS_A_PENALTY)


@partial(program, static=("task",))
def _segment(given: Series, penalty: Array | None, *, cost: costs.Cost, task: _Task) -> _Solution:
    search, min_size, counts, is_path, second_way = task
    y = given.y
    batch_shape, n = batch_shape_of(y, cost), y.shape[-1]
    fewest_points = (np.array(counts or [0]) + 1) * min_size

    def solve(
        costs_of: Callable[..., tuple[Array, Array]],
        rows: tuple[Series, Array],
        cost: costs.Cost,
    ) -> _Solution:
        is_right = checks.NON_NEGATIVE.holds(rows[1])
        penalties = lax.stop_gradient(jnp.where(is_right, rows[1], 1))
        series = pack_for_cost(rows[0], cost, penalties if counts is None else None)
        problems = lax.stop_gradient(series), penalties, min_size, counts
        masks, gave_up = search(*problems)
        if second_way is not None:
            masks, gave_up = second_way.where_needed(*problems, (masks, gave_up))
        by_segment, by_point = costs_of(series, masks)
        totals = by_segment.sum(-1)
        is_solved = series.valid & is_right & ~gave_up
        valid = is_solved[:, None] & (series.gaps.size[:, None] >= fewest_points) & jnp.isfinite(totals)
        needs_float64 = (
            valid & _towers(totals, by_point, penalties, max(_TOWERING, _TOWERING_A_POINT * n))
        ).any(-1)
        # A float that far out does not even register the noise of its neighbours.
        valid &= ~_towers(totals, by_point, penalties, float(jnp.finfo(y.dtype).eps) ** -2)
        masks = unpack_rows(series.gaps, masks & valid[..., None], False)[..., :n]
        num_changes = jnp.where(valid, masks.sum(-1, dtype="int32"), -1)
        found = Segmentation(masks, num_changes, jnp.where(valid, totals, jnp.nan), valid)
        if not is_path:
            return _Solution(jax.tree.map(lambda leaf: leaf[:, 0], found), gave_up, needs_float64)
        # A segment that two counts share cancels exactly here, however large its cost.
        saving = (jnp.roll(by_segment, 1, -2) - by_segment).sum(-1)
        path = _path(found, jnp.where(valid & jnp.roll(valid, 1, -1), saving, 0))
        return _Solution(path, gave_up, needs_float64)

    def in_chunks(rows: tuple[Series, Array], cost: costs.Cost) -> _Solution:
        return in_search_chunks(partial(solve, loop_nest(costs_of)), rows, cost, n)

    costs_of = jax.vmap(jax.vmap(_segment_costs, (None, 0)))
    penalties = jnp.broadcast_to(0 if penalty is None else penalty, batch_shape).astype(y.dtype)
    rows = given.broadcast(cost), sharded_like(y, len(batch_shape), penalties)
    return on_flat_batch(in_chunks, batch_shape, rows, cost, differentiable=partial(solve, costs_of))


def _path(found: Segmentation, saving: Array) -> SegmentationPath:
    # A count is best between the steepest saving that more changes offer and the gentlest that led to it.
    counts = jnp.arange(found.cost.shape[-1])
    extra = (counts - counts[:, None]).astype(found.cost.dtype)
    ahead = jnp.where(extra > 0, saving[..., None, :], 0).cumsum(-1) / jnp.maximum(extra, 1)
    low = jnp.where((extra > 0) & found.valid[..., None, :], ahead, 0).max(-1)
    high = jnp.where(extra > 0, ahead, jnp.inf).min(-2)
    is_used = found.valid & (low < high)
    return SegmentationPath(
        found.is_change,
        found.cost,
        jnp.where(is_used, low, jnp.nan),
        jnp.where(is_used, high, jnp.nan),
        found.valid,
    )
