"""Segmentations by penalty, by count, and along the path of penalties."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import ArrayLike, Float

from jaxcp import costs
from jaxcp.core import checks
from jaxcp.core.batching import in_chunks, like_batch, over_batch
from jaxcp.core.fusion import fused
from jaxcp.core.gaps import unpack_rows
from jaxcp.offline.costed import Costed, batch_shape_of, checked_series, lay_out, running_costs
from jaxcp.segmentation import programs
from jaxcp.segmentation.seeded import seeded

_LONGEST = 2**24  # times are float32
_LONGEST_QUADRATIC = 200_000
_CPU_CHUNK_POINTS = 2**14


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


def segment(
    y: Float[ArrayLike, "*batch n"],
    *,
    cost: str | costs.Cost = "mean",
    penalty: ArrayLike | None = None,
    num_changes: int | None = None,
    min_size: int = 2,
) -> Segmentation:
    """Find the exact minimum of the segments' costs plus `penalty` for each change.

    On long series, time is near-linear in n for the mean and rank costs, and quadratic for the others.

    Args:
        y: The series, with time last.
        cost: `"mean"`, `"variance"`, `"meanvar"`, `"linear"`, `"poisson"`, `"rank"` or a `costs.Cost`.
        penalty: In the cost's unit. For the mean cost, `2 * log(n) * sd**2` is usual on independent noise.
        num_changes: A fixed count, in place of a penalty.
        min_size: The fewest observed points in a segment.
    """
    if (penalty is None) == (num_changes is None):
        raise ValueError("penalty or num_changes must be given, and not both; jaxcp.detect needs neither")
    y, cost = _checked(y, cost, penalty, min_size, num_changes=num_changes)
    if num_changes is None:
        return _segment(y, cost, penalty, _exact(y, cost), min_size)
    return _segment(y, cost, 0.0, _exact(y, cost), min_size, range(num_changes, num_changes + 1))


def seeded_segment(
    y: Float[ArrayLike, "*batch n"], *, penalty: ArrayLike, cost: str | costs.Cost = "mean", min_size: int = 2
) -> Segmentation:
    """Split greedily while a split of a seeded interval gains more than `penalty`.

    It is not exact, but takes n log n steps for any cost. The arguments are those of `segment`. It pays for
    one change at a time, so noise needs a penalty about half as large again.
    """
    y, cost = _checked(y, cost, penalty, min_size)
    return _segment(y, cost, penalty, seeded, min_size)


def segment_path(
    y: Float[ArrayLike, "*batch n"],
    *,
    max_changes: int = 10,
    cost: str | costs.Cost = "mean",
    min_size: int = 2,
) -> SegmentationPath:
    """Find every exact segmentation of up to `max_changes` changes, and the penalties that would give each.

    Counts above `max_changes` are not considered, so the last range reaches down to zero.
    """
    y, cost = _checked(y, cost, None, min_size, max_changes=max_changes)
    return _path(_segment(y, cost, 0.0, _exact(y, cost), min_size, range(max_changes + 1), is_path=True))


def _checked(
    y: Any, cost: Any, penalty: Any, min_size: int, **counts: int | None
) -> tuple[Array, costs.Cost]:
    y, cost = checked_series(y, cost)
    checks.check_static_count(min_size=min_size)
    if y.shape[-1] > _LONGEST:
        raise ValueError(f"y must have at most {_LONGEST:,} points, got {y.shape[-1]:,}")
    if penalty is not None:
        checks.NON_NEGATIVE.check(penalty=penalty)
        checks.check_per_series(batch_shape_of(y, cost), penalty=penalty)
    for name, count in counts.items():
        checks.check_static_count(minimum=0, **{name: count or 0})
        if count and (count + 1) * min_size > y.shape[-1]:
            most = max(y.shape[-1] // min_size - 1, 0)
            raise ValueError(
                f"{name} must be at most {most} for {y.shape[-1]} points and min_size={min_size}, got {count}"
            )
    return y, cost


def _exact(y: Array, cost: costs.Cost) -> Callable[..., Array]:
    if type(cost) in (costs.Mean, costs.Rank):
        return programs.for_the_mean
    if y.shape[-1] > _LONGEST_QUADRATIC:
        raise ValueError(
            f"y must have at most {_LONGEST_QUADRATIC:,} points for this cost, which takes n² steps; use seeded_segment"
        )
    return programs.for_any_cost


def _total_cost(series: Costed, is_change: Array) -> Array:
    time = jnp.arange(len(is_change))
    is_last = (jnp.roll(is_change, -1) & (time < series.gaps.size)) | (time == series.gaps.size - 1)
    return jnp.where(is_last, running_costs(series.cost, series.y, is_change), 0)


@partial(jax.jit, static_argnames=("search", "min_size", "counts", "is_path"))
def _segment(
    y: Array,
    cost: costs.Cost,
    penalty: Array,
    search: Callable[..., Array],
    min_size: int,
    counts: range | None = None,
    is_path: bool = False,
) -> Segmentation:
    batch_shape, n = batch_shape_of(y, cost), y.shape[-1]
    fewest_points = (np.array(counts or [0]) + 1) * min_size

    def solve(total: Callable[..., Array], rows: tuple[Array, Array], cost: costs.Cost) -> Segmentation:
        series, is_right = lay_out(rows[0], cost), checks.NON_NEGATIVE.holds(rows[1])
        masks = search(*lax.stop_gradient((series, jnp.where(is_right, rows[1], 1))), min_size, counts)
        costs = total(series, masks).sum(-1)
        valid = (
            (series.valid & is_right)[:, None]
            & (series.gaps.size[:, None] >= fewest_points)
            & jnp.isfinite(costs)
        )
        masks = unpack_rows(series.gaps, masks & valid[..., None], False)[..., :n]
        found = Segmentation(
            masks, jnp.where(valid, masks.sum(-1, dtype="int32"), -1), jnp.where(valid, costs, jnp.nan), valid
        )
        return found if is_path else jax.tree.map(lambda leaf: leaf[:, 0], found)

    def in_cache(rows: tuple[Array, Array], cost: costs.Cost) -> Segmentation:
        size = 64 * math.ceil(_CPU_CHUNK_POINTS / 64 / max(n, 1))
        size = size if jax.default_backend() == "cpu" else len(rows[0])
        return in_chunks(lambda chunk: solve(fused(total), chunk, cost), rows, size)

    total = jax.vmap(jax.vmap(_total_cost, (None, 0)))
    rows = y, like_batch(y, len(batch_shape), jnp.broadcast_to(penalty, batch_shape).astype(y.dtype))
    return over_batch(in_cache, batch_shape, rows, cost, differentiable=partial(solve, total))


@jax.jit
def _path(found: Segmentation) -> SegmentationPath:
    # A count is best between the steepest saving that more changes offer and the gentlest that led to it.
    counts = jnp.arange(found.cost.shape[-1])
    extra = (counts - counts[:, None]).astype(found.cost.dtype)
    saving = (found.cost[..., :, None] - found.cost[..., None, :]) / jnp.where(extra == 0, 1, extra)
    low = jnp.where((extra > 0) & found.valid[..., None, :], saving, 0).max(-1)
    high = jnp.where(extra < 0, saving, jnp.inf).min(-1)
    is_used = found.valid & (low < high)
    return SegmentationPath(
        found.is_change,
        found.cost,
        jnp.where(is_used, low, jnp.nan),
        jnp.where(is_used, high, jnp.nan),
        found.valid,
    )
