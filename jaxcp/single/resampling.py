"""The bootstrap itself: fit a null model to each series, draw from it, and rank the series among the draws."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import ArrayLike, PyTree

from jaxcp import scales
from jaxcp.backend.arithmetic import share_of
from jaxcp.backend.batching import map_series, on_flat_batch
from jaxcp.backend.vectors import plain_max
from jaxcp.base import checks, limits
from jaxcp.base.arrays import at_least
from jaxcp.base.gaps import pack_rows
from jaxcp.base.random import random_words, unit_interval
from jaxcp.single.ar1 import inside
from jaxcp.single.sieve import BURN_IN

Null = TypeVar("Null")

_LARGE_BLOCK, _SMALL_BLOCK = 64, 32  # resamples drawn together; this is part of every seeded p-value
_SHORTEST = 8  # room for the running medians
STEPS_A_RESAMPLED_POINT = 20
_FARTHEST = 1e6  # on the unit scale
_TIE = 1e-3  # rounding must not put a resample below the series that it ties with


class Resampled(NamedTuple):
    """Each series' statistic among those of its resamples."""

    observed: Array
    resampled: Array
    p_value: Array
    varies: Array


def check_resampling(y: Array, num_resamples: int, alpha: ArrayLike) -> None:
    """Check the options."""
    checks.check_static_count(num_resamples=num_resamples)
    checks.PROBABILITY.check(alpha=alpha)
    checks.check_per_series(y.shape[:-1], alpha=alpha)
    steps = STEPS_A_RESAMPLED_POINT * num_resamples * y.shape[-1]
    limits.check_work("y", y.shape, steps, "lower num_resamples, or average the points in blocks")


def with_room(y: Array) -> Array:
    """Series that are long enough to compute on."""
    return at_least(_SHORTEST, y)


def resampled_statistics(
    key: Array,
    y: Array,
    num_resamples: int,
    fit_null: Callable[[Array, Array], Null],
    draw: Callable[[Null, Array], Array],
    statistic: Callable[..., Array],
    options: PyTree = (),
    weights: Array | None = None,
) -> Resampled:
    """Bootstrap each series of `y[..., n]`, packed and on a unit scale. The series share their random numbers.

    Args:
        key: A random key.
        y: The series.
        num_resamples: For each series.
        fit_null: (a series, its size) -> its null model.
        draw: (a null model, uniform numbers `[BURN_IN + n, count]`) -> columns `[n, count]`.
        statistic: (columns, their size, their null model, `options`) -> one value for each column.
        options: Any traced values that `statistic` needs.
        weights: If given, `statistic` also gets those of the observed points.
    """
    block = _LARGE_BLOCK if num_resamples >= _SMALL_BLOCK else _SMALL_BLOCK
    num_blocks = math.ceil((num_resamples + 1) / block)
    shape = BURN_IN + y.shape[-1], block

    def prepare(row: tuple[Array, Array]) -> tuple[tuple[Array, Array, Null], Array]:
        packed, size = row
        z, varies = _on_unit_scale(packed, size)
        return (z, size, fit_null(z, size)), varies

    def of_rows(arrays: tuple[Array, Array | None], shared: tuple[Array, PyTree]) -> tuple[Array, Array]:
        (rows, weights), (key, options) = arrays, shared
        gaps, packed = pack_rows(rows, 0)
        series, varies = map_series(prepare, (packed, gaps.size))
        if weights is not None:
            series = (*series, jax.vmap(lambda gaps, row: gaps.pack(row, 1))(gaps, weights))  # type: ignore[assignment]

        def of_block(index: Array) -> Array:
            bits, _ = random_words(key, shape, index)
            uniform = unit_interval(bits).astype(rows.dtype)
            # The series itself is the first column, so one program serves it and its resamples.
            is_own = (jnp.arange(block) == 0) & (index == 0)

            def of_series(row: PyTree) -> Array:
                z, size, null, *own_weights = row
                columns = jnp.where(is_own, z[:, None], draw(null, uniform))
                return statistic(columns, size, null, options, *own_weights)

            return map_series(of_series, series, points_each=math.prod(shape), has_own_loops=True)

        by_block = lax.map(of_block, jnp.arange(num_blocks, dtype="int32"))
        values = by_block.swapaxes(0, 1).reshape(len(rows), num_blocks * block)
        return values[:, : num_resamples + 1], varies

    values, varies = on_flat_batch(of_rows, y.shape[:-1], (y, weights), (key, options))
    num_reaching = jnp.sum(~(values < values[..., :1] - _TIE), -1)
    return Resampled(
        values[..., 0], values[..., 1:], share_of(num_reaching, num_resamples + 1, y.dtype), varies
    )


def _on_unit_scale(packed: Array, size: Array) -> tuple[Array, Array]:
    """One series on a unit scale, and whether it varies."""
    is_finite = plain_max(jnp.abs(packed)) < jnp.inf
    packed = jnp.where(is_finite, packed, 0)
    # The level and the unit come from running medians, so that no spike, however large, costs digits.
    medians = scales.nearest_medians(packed, size)
    level = medians[0]
    z, smooth = (jnp.where(inside(size, packed), values - level, 0) for values in (packed, medians))
    largest, largest_smooth = plain_max(jnp.abs(z)), plain_max(jnp.abs(smooth))
    varies = is_finite & scales.exceeds_round_off(largest / 2, level)
    unit = jnp.where(largest_smooth > 0, largest_smooth, largest)
    return jnp.clip(z / jnp.where(varies, unit, 1), -_FARTHEST, _FARTHEST), varies
