"""What each single change gains under any cost, from its running statistics."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp import scales
from jaxcp.backend.batching import on_flat_batch
from jaxcp.backend.chunks import in_search_chunks
from jaxcp.backend.loops import loop_nest
from jaxcp.backend.sharing import shared_step
from jaxcp.backend.vectors import argmin_of_columns
from jaxcp.base import checks
from jaxcp.base.arrays import suffix_sums
from jaxcp.costs import Mean
from jaxcp.costs.levels import less_weighted_mean
from jaxcp.costs.running import largest_split_gain, running_costs
from jaxcp.costs.series import (
    Costed,
    Series,
    batch_shape_of,
    complete_for_cost,
    pack_for_cost,
)
from jaxcp.single.search import Search


class Gains(NamedTuple):
    """Of one series under a cost."""

    gains: Array
    best: Array
    location: Array
    size: Array
    whole_cost: Array
    typical_weight: Array


def _costs_on_each_side(series: Costed) -> tuple[Array, Array]:
    """Of the points up to each one, and of those from it on."""
    time = jnp.arange(series.y.shape[-1])
    before = running_costs(series.cost, series.points, time == 0)
    return before, running_costs(series.cost, series.points, time >= series.gaps.size - 1, reverse=True)


def _is_allowed(time: Array, size: Array, search: Search) -> Array:
    num_after = size - time
    most_after = jnp.minimum(size, search.window) - search.min_size
    return (num_after >= search.min_size) & (num_after <= most_after)


def _gains_of_one(series: Costed, cost_before: Array, cost_after: Array, search: Search) -> Gains:
    points, size, time = series.points, series.gaps.size, jnp.arange(series.y.shape[-1])
    gains = cost_after[0] - jnp.roll(cost_before, 1) - cost_after

    if search.direction != "both":
        weights = jnp.where(time < size, points.weight, 0)
        surplus = suffix_sums(weights * less_weighted_mean(points.x, weights))
        gains = jnp.where(surplus > 0 if search.direction == "up" else surplus < 0, gains, 0)
    gains = jnp.where(_is_allowed(time, size, search), gains, -jnp.inf)
    is_judged = series.valid & checks.COUNT.holds(search.min_size) & ~jnp.isnan(gains).any()
    place = argmin_of_columns(-lax.stop_gradient(gains))
    best, location = jnp.where(is_judged, gains[place], jnp.nan), series.gaps.index_of(place)
    gains = jnp.where(is_judged, series.gaps.unpack(gains, -jnp.inf), jnp.nan)
    typical_weight = scales.typical_weight(jnp.where(time < size, points.x, jnp.nan), points.weight)
    return Gains(gains, best, location, size, cost_after[0], typical_weight)


def best_gain_of_complete(series: Series, search: Search) -> Array:
    """`cost_gains(...).best` in fewer passes, for one series that `complete_for_cost` takes.

    The cost must be pointwise, and the search in both directions.
    """
    packed = complete_for_cost(series, search.cost or Mean())
    allowed = _is_allowed(jnp.arange(series.y.shape[-1]), packed.gaps.size, search)
    # With a size of its own, each series of a batch keeps all its statistics, and no step waits for shared ones.
    size = jnp.where(packed.valid, packed.gaps.size, 0)
    return jnp.where(packed.valid, largest_split_gain(packed.cost, packed.points, size, allowed), jnp.nan)


@shared_step
def cost_gains(series: Series, search: Search) -> Gains:
    """Of each series of a batch."""

    def each(rows: Series, search: Search) -> Gains:
        packed = pack_for_cost(rows, search.cost or Mean())
        sides = loop_nest(jax.vmap(_costs_on_each_side))(packed)
        return jax.vmap(_gains_of_one, (0, 0, 0, None))(packed, *sides, search)

    def in_chunks(rows: Series, search: Search) -> Gains:
        return in_search_chunks(each, rows, search, series.y.shape[-1])

    batch_shape = batch_shape_of(series.y, search.cost)
    return on_flat_batch(in_chunks, batch_shape, series.broadcast(search.cost), search, differentiable=each)
