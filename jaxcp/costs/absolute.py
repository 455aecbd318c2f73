"""The L1 cost, by range queries on a wavelet matrix (Claude, Navarro and Ordóñez, 2015).

Each level of the matrix halves the range of values, and keeps the points of each half in the order of time. So
a segment is one run at every level, and its median is found by following the half that holds it.
"""

import dataclasses
import math
from functools import partial
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp.base.arrays import take
from jaxcp.base.special import Wide, exact_sum
from jaxcp.base.types import Number
from jaxcp.costs.base import Mergeable, NeedsWholeSeries, Part, Points

_STEPS_A_QUERY = 60
_GAIN_A_SD = math.sqrt(2 * math.pi) / 4  # under Gaussian noise, a gain over this many sds is chi-squared


class Span(NamedTuple):
    """A segment's first index, and the one after its last."""

    first: Array
    stop: Array


class _Halving(NamedTuple):
    """One level. A point's place at the next is after the same half's earlier points, the lower half first."""

    num_lower: Array  # [n + 1]: among the points before each place
    pivot: Array  # for each place: a value between the two halves that its point is sorted into
    distances: (
        Wide  # [n + 1], by place at the next level: the running sum of weight × distance from the pivot
    )
    weights: Wide | None  # the same of the weights, if there are any


class _Matrix(NamedTuple):
    levels: _Halving
    last_order: Array  # the values by place after the last level


def _running_sums(values: Array) -> Wide:
    """Of `[n, levels]`, from zero, as `[levels, n + 1]`. Two floats keep the digits of their differences."""

    def add(total: Wide, value: Array) -> tuple[Wide, Wide]:
        total = total.plus(value)
        total = Wide(*exact_sum(total.high, total.low))
        return total, total

    zeros = jnp.zeros_like(values[0])
    _, sums = lax.scan(add, Wide(zeros, zeros), values)
    return jax.tree.map(lambda part: jnp.pad(part.T, ((0, 0), (1, 0))), sums)


def _sum_over(sums: Wide, depth: Array, span: Span) -> Array:
    high, low = (take(part, (depth, span.stop)) - take(part, (depth, span.first)) for part in sums)
    return high + low


def _wavelet_matrix(x: Array, weight: Array) -> _Matrix:
    n, index = len(x), jnp.arange(len(x), dtype="int32")
    order = jnp.argsort(lax.stop_gradient(x)).astype("int32")
    by_rank, weight_by_rank = x[order], jnp.broadcast_to(weight, n)[order]

    def halve(ranks: Array, bit: Array) -> tuple[Array, tuple[Array, ...]]:
        def pivot_of(ranks: Array) -> Array:
            return take(by_rank, jnp.minimum((ranks >> bit | 1) << bit, n - 1))

        is_lower = (ranks >> bit) & 1 == 0
        num_lower = jnp.pad(jnp.cumsum(is_lower, dtype="int32"), (1, 0))
        place = jnp.where(is_lower, num_lower[:-1], num_lower[-1] + index - num_lower[:-1])
        moved = jnp.zeros_like(ranks).at[place].set(ranks)
        weights = take(weight_by_rank, moved)
        return moved, (
            num_lower,
            pivot_of(ranks),
            weights * abs(take(by_rank, moved) - pivot_of(moved)),
            weights,
        )

    bits = jnp.arange(max(n - 1, 1).bit_length(), dtype="int32")[::-1]
    ranks, by_level = lax.scan(halve, jnp.zeros_like(order).at[order].set(index), bits)
    num_lower, pivot, distances, weights = by_level
    weight_sums = _running_sums(weights.T) if weight.ndim else None
    return _Matrix(_Halving(num_lower, pivot, _running_sums(distances.T), weight_sums), take(by_rank, ranks))


class _Descent(NamedTuple):
    """The search for a segment's median. The points that have left it lie below or above `pivot`."""

    span: Span
    weight: Array  # of the points that remain
    balance: Array  # the weight that has left below, less that above
    pivot: Array
    cost: Array  # of the points that have left, about the pivot


def _descend(levels: _Halving, depth: Array, state: _Descent) -> _Descent:
    # Under `vmap`, a scan over the levels would transpose all of them for each query.
    lower = Span(*(take(levels.num_lower, (depth, end)) for end in state.span))
    all_lower = take(levels.num_lower, (depth, levels.num_lower.shape[1] - 1))
    upper = Span(*(all_lower + end - before for end, before in zip(state.span, lower)))
    has_upper = upper.stop > upper.first
    if levels.weights is None:
        lower_weight = (lower.stop - lower.first).astype(state.weight.dtype)
    else:
        lower_weight = jnp.where(has_upper, _sum_over(levels.weights, depth, lower), state.weight)
    upper_weight = state.weight - lower_weight
    goes_lower = (lower.stop > lower.first) & (~has_upper | (state.balance + lower_weight >= upper_weight))

    def choose(if_lower: Span, if_upper: Span) -> Span:
        return Span(*(jnp.where(goes_lower, a, b) for a, b in zip(if_lower, if_upper)))

    leaving = choose(upper, lower)
    # A pivot with points on both sides is within the segment's range, so moving there costs no digits.
    pivot = jnp.where(
        leaving.stop > leaving.first, take(levels.pivot, (depth, state.span.first)), state.pivot
    )
    return _Descent(
        span=choose(lower, upper),
        weight=jnp.where(goes_lower, lower_weight, upper_weight),
        balance=state.balance + jnp.where(goes_lower, -upper_weight, lower_weight),
        pivot=pivot,
        cost=state.cost + state.balance * (pivot - state.pivot) + _sum_over(levels.distances, depth, leaving),
    )


class RangeStats(NamedTuple):
    """All that the matrix needs to find a segment's cost."""

    span: Span
    weight: Array


class L1(NeedsWholeSeries, Mergeable):
    """The sum of absolute deviations from the segment's median, each times its weight. It resists outliers."""

    matrix: _Matrix | None = dataclasses.field(default=None, repr=False)

    in_squared_units: ClassVar = False
    ignores_level: ClassVar = True
    split_never_raises: ClassVar = True

    @property
    def has_unit(self) -> bool:
        return True

    def steps_a_segment(self, num_channels: int, num_covariates: int) -> int:
        return _STEPS_A_QUERY

    def root_of_unit(self, scale: Array, typical_weight: Number, num_channels: int) -> Array:
        return jnp.sqrt(_GAIN_A_SD * scale * jnp.sqrt(typical_weight))

    def prepared_with(self, points: Points) -> tuple[Self, Array]:
        cost, y = self.prepared(points.x)
        matrix = _wavelet_matrix(jnp.where(jnp.isfinite(y), y, 0), points.weight)
        return dataclasses.replace(cost, matrix=matrix), y

    def of_points(self, points: Points) -> RangeStats:
        zeros = jnp.zeros_like(points.x)
        index = jnp.arange(len(zeros), dtype="int32") + zeros.astype("int32")
        return RangeStats(Span(index, index + 1), zeros + points.weight)

    def merge(self, earlier: Part, later: Part) -> RangeStats:
        first, stop = jnp.broadcast_arrays(earlier.stats.span.first, later.stats.span.stop)
        return RangeStats(Span(first, stop), earlier.weight + later.weight)

    def score(self, stats: RangeStats, count: Array) -> Array:
        assert self.matrix is not None
        first, stop = stats.span
        zeros = jnp.zeros_like(stats.weight)
        start = _Descent(Span(first, jnp.maximum(stop, first + 1)), stats.weight, zeros, zeros, zeros)
        levels = self.matrix.levels
        end = lax.fori_loop(0, len(levels.pivot), partial(_descend, levels), start)
        median = take(self.matrix.last_order, end.span.first)
        return end.cost + end.balance * (median - end.pivot)
