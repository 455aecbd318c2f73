"""Lay a series out for a cost, and run that cost along it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import ArrayLike, PyTree

from jaxcp import scales
from jaxcp.backend.batching import map_series
from jaxcp.backend.loops import long_scan
from jaxcp.base import precision
from jaxcp.base.arrays import at_least
from jaxcp.base.gaps import Gaps, pack_rows
from jaxcp.costs.base import Cost
from jaxcp.costs.names import as_cost

_SQUARING_MARGIN = 32  # the squares of moves far smaller than the largest value must not underflow either


class Costed(NamedTuple):
    """One series with its observed points first, then zeros. If it is not valid, it is all zeros."""

    y: Array
    cost: Cost
    gaps: Gaps
    valid: Array


def checked_series(y: ArrayLike, cost: str | Cost) -> tuple[Array, Cost]:
    """The series and the cost, checked against each other."""
    cost = as_cost(cost)
    y = precision.centred(y).values if cost.of_one_channel.ignores_level else precision.uncentred(y)
    if cost.has_channels and y.ndim < 2:
        raise ValueError(f"y must have shape [..., channels, n] for this cost, got {y.shape}")
    return y, cost


def batch_shape_of(y: Array, cost: Cost | None) -> tuple[int, ...]:
    """The axes of `y` that run over series."""
    return y.shape[: -2 if cost is not None and cost.has_channels else -1]


def pack_for_cost(rows: Array, cost: Cost, penalties: Array | None = None) -> Costed:
    """Prepare each series. A penalty says how small a move the caller cares about."""
    gaps, packed = pack_rows(at_least(1, rows), jnp.nan)
    is_lost = lax.cond(
        _may_be_lost_in_rounding(packed, cost, penalties),
        lambda: map_series(lambda row: _is_lost_in_rounding(cost, *row), (packed, penalties)),
        lambda: jnp.zeros_like(gaps.size, bool),
    )
    return jax.vmap(_costed, (0, 0, None, 0))(gaps, packed, cost, is_lost)


def _least_squarable(y: Array) -> float:
    return _SQUARING_MARGIN * float(jnp.finfo(y.dtype).tiny) ** 0.5


def _may_be_lost_in_rounding(rows: Array, cost: Cost, penalties: Array | None) -> Array:
    """One pass over the whole batch, which spares plain data the several of `_is_lost_in_rounding`."""
    is_tiny = (rows != 0) & (abs(rows) < _least_squarable(rows))
    if penalties is None or not cost.of_one_channel.in_squared_units:
        return jnp.any(is_tiny[..., 1:] | scales.shows_rounding(rows))
    finest = jnp.sqrt(jnp.min(penalties, initial=jnp.inf))
    return jnp.any(is_tiny | (~scales.resolves(rows, finest) & (rows == rows)))


def _is_lost_in_rounding(cost: Cost, y: Array, penalty: Array | None) -> Array:
    if not cost.of_one_channel.in_squared_units:
        return scales.moves_by_round_off(y)
    largest = jnp.max(jnp.where(y == y, jnp.abs(y), 0))
    underflows = (largest > 0) & (largest < _least_squarable(y))
    if penalty is None:
        return underflows | scales.moves_by_round_off(y)
    return underflows | ((penalty > 0) & scales.is_too_coarse(y, jnp.sqrt(penalty)))


def _costed(gaps: Gaps, y: Array, cost: Cost, is_lost: Array) -> Costed:
    is_finite = ~jnp.isinf(y).any()
    cost, packed = cost.prepared(jnp.where(is_finite, y, jnp.nan))
    is_inside = jnp.arange(y.shape[-1]) < gaps.size
    valid = is_finite & ~is_lost & (jnp.isfinite(packed) | ~is_inside).all()
    return Costed(jnp.where(valid & is_inside, packed, 0), cost, gaps, valid)


def blank_stats(cost: Cost, like: Array) -> PyTree:
    """Empty statistics for as many segments as `like` has entries."""
    return jax.tree.map(lambda leaf: jnp.zeros_like(like) + leaf, cost.empty())


def running_costs(cost: Cost, y: Array, restarts: Array, *, reverse: bool = False) -> Array:
    """The cost of the points from the last restart up to each point. `restarts` is `[n]` or `[n, lanes]`."""
    zeros = jnp.zeros_like(y, shape=restarts.shape[1:])
    blank = blank_stats(cost, zeros), zeros

    def step(carry: tuple[PyTree, Array], point: tuple[Array, Array]) -> tuple[tuple[PyTree, Array], Array]:
        x, restarts_here = point
        stats, count = jax.tree.map(lambda fresh, kept: jnp.where(restarts_here, fresh, kept), blank, carry)
        stats = jax.tree.map(lambda leaf: (leaf + zeros).astype(y.dtype), cost.add(stats, x, count))
        return (stats, count + 1), cost.score(stats, count + 1)

    _, costs = long_scan(step, blank, (y.T, restarts), reverse=reverse)
    return costs


def gains_under(costed: Costed) -> Array:
    """The drop in cost from a change at each packed index."""
    time, last = jnp.arange(costed.y.shape[-1]), costed.gaps.size - 1
    before = running_costs(costed.cost, costed.y, time == 0)
    after = running_costs(costed.cost, costed.y, time >= last, reverse=True)
    return after[0] - jnp.roll(before, 1) - after
