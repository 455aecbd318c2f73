"""Run a cost along a series."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from jaxcp.backend.chunks import blocks_at_once
from jaxcp.backend.loops import elementwise_scan, in_whole_long_steps, long_scan, prefers_associative_scan
from jaxcp.costs.base import Cost, Mergeable, Part, Points
from jaxcp.costs.kernel import Kernel, PairTotals
from jaxcp.costs.parts import either, extended, singles

_LONGEST_RUN = 2048  # of points merged one by one; a longer float32 total would drift


class _Step(NamedTuple):
    """Leaves are `[..., n, lanes]`, or broadcast to that."""

    restarts: Array
    x: Array | None = None
    single: Part | None = None  # or else it is worked out at its turn, from these:
    time: Array | None = None
    weight: Array | None = None

    def as_part(self, cost: Cost) -> Part:
        if self.single is not None:
            return self.single
        x, time = cast(Array, self.x), cast(Array, self.time)
        weight = jnp.ones((), x.dtype) if self.weight is None else self.weight
        return singles(cost, Points(x, weight, time, jnp.zeros((0, *time.shape), x.dtype)))


class _Search(NamedTuple):
    before: Part  # the points before a split
    least: Array  # among the splits so far, of the two sides' costs


def running_costs(cost: Cost, points: Points, restarts: Array, *, reverse: bool = False) -> Array:
    """The cost of the points from the last restart up to each point. `restarts` is `[n]` or `[n, lanes]`."""
    n = len(restarts)
    in_order = partial(jnp.flip, axis=-2) if reverse else lambda leaf: leaf
    by_lane = in_order(restarts.reshape(n, -1)) | (jnp.arange(n) == 0)[:, None]
    if isinstance(cost, Kernel):
        steps, cost = _kernel_steps(cost, points, by_lane, reverse), PairTotals()
    else:
        steps = _steps_of(cost, points, by_lane, in_order)
    own = cost.of_one_channel
    run = _in_blocks if n > _LONGEST_RUN and own.merges else _one_by_one
    if own.merges and own.is_pointwise and prefers_associative_scan(n):
        run = _in_pairs
    return in_order(run(cost, steps, reverse)).reshape(restarts.shape)


def largest_split_gain(cost: Cost, points: Points, size: Array, allowed: Array) -> Array:
    """Among the first `size` points, where `allowed[t]` says whether a second segment may start at t.

    It is for a pointwise cost. Of all the running costs, only those from each point to the end are stored.
    """
    points, allowed = jax.tree.map(in_whole_long_steps, (points, allowed))
    time = jnp.arange(len(allowed))[:, None]
    backwards = _time_first(_steps_of(cost, points, time >= size - 1), -2)
    forwards = backwards._replace(restarts=(time == 0) | (time >= size))
    scan = partial(elementwise_scan, is_long_step=True)

    def take_earlier(part: Part, step: _Step) -> tuple[Part, Array]:
        part = _grown(cost, part, step, reverse=True)
        return part, cost.of_part(part)

    def take_later(search: _Search, split: tuple[_Step, Array, Array]) -> tuple[_Search, None]:
        step, cost_after, is_allowed = split
        total = jnp.where(is_allowed, cost.of_part(search.before) + cost_after, jnp.inf)
        before = _grown(cost, search.before, step, reverse=False)
        return _Search(before, jnp.minimum(search.least, total)), None

    first = _first(cost, forwards)
    _, costs_after = scan(take_earlier, first, backwards, reverse=True)
    start = _Search(first, jnp.full_like(first.count, jnp.inf))
    end, _ = scan(take_later, start, (forwards, costs_after, allowed))
    return (costs_after[0] - end.least)[0]


def _steps_of(
    cost: Cost, points: Points, restarts: Array, in_order: Callable[[Array], Array] = lambda leaf: leaf
) -> _Step:
    if cost.of_one_channel.is_pointwise:
        arrays = {"time": points.time, "weight": points.weight if points.weight.ndim else None}
    else:
        arrays = {"single": singles(cost, points)}  # type: ignore[dict-item]
    return _Step(restarts, **jax.tree.map(lambda leaf: in_order(leaf[..., None]), {"x": points.x, **arrays}))


def _kernel_steps(cost: Kernel, points: Points, restarts: Array, reverse: bool) -> _Step:
    time = jnp.arange(len(restarts), dtype="int32")[:, None]
    weight = points.weight + jnp.zeros_like(points.x, shape=len(time))
    x, weight = (jnp.flip(points.x, -1), weight[::-1]) if reverse else (points.x, weight)
    first = lax.cummax(jnp.where(restarts, time, 0))
    distances = cost.distances_back(points._replace(x=x, weight=weight), first)
    return _Step(restarts, single=Part(jnp.ones_like(weight)[:, None], weight[:, None], distances))


def _time_first(tree: PyTree, axis: int) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, axis, 0), tree)


def _first(cost: Cost, steps: _Step) -> Part:
    """The first point in every lane, from steps with time first."""
    step = jax.tree.map(lambda leaf: leaf[0], steps)
    single = step.as_part(cost)
    return either(step.restarts, single, single)


def _grown(cost: Cost, part: Part, step: _Step, reverse: bool) -> Part:
    single = step.as_part(cost)
    return either(
        step.restarts, single, extended(cost, part, single, cast(Array, step.x), is_earlier=reverse)
    )


def _one_by_one(cost: Cost, steps: _Step, reverse: bool) -> Array:
    def take_in(part: Part, step: _Step) -> tuple[Part, Array]:
        part = _grown(cost, part, step, reverse)
        return part, cost.of_part(part)

    steps = _time_first(steps, -2)
    scan = partial(elementwise_scan, is_long_step=True) if cost.is_pointwise else long_scan
    return scan(take_in, _first(cost, steps), steps)[1]


def _in_pairs(cost: Cost, steps: _Step, reverse: bool) -> Array:
    """An associative scan, which takes log n rounds."""

    def time_back(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -2), tree)

    def join(first: _Step, second: _Step) -> _Step:
        first, second = time_back((first, second))
        part = _grown(cost, cast(Part, first.single), second, reverse)
        return _time_first(_Step(first.restarts | second.restarts, single=part), -2)

    single = steps.as_part(cost)
    in_every_lane = _Step(steps.restarts, single=either(steps.restarts, single, single))
    return cost.of_part(time_back(lax.associative_scan(join, _time_first(in_every_lane, -2)).single))


def _in_blocks(cost: Cost, steps: _Step, reverse: bool) -> Array:
    """√n blocks, in groups that suit the hardware."""
    n = len(steps.restarts)
    length = math.isqrt(n) + 1
    group_size = blocks_at_once(math.ceil(n / length))

    def in_groups(leaf: Array) -> Array:
        spare = -n % (group_size * length)
        padded = jnp.pad(leaf, [(0, 0)] * (leaf.ndim - 2) + [(0, spare), (0, 0)], "edge")
        return padded.reshape(*leaf.shape[:-2], -1, group_size, length, leaf.shape[-1])

    groups = _time_first(jax.tree.map(in_groups, steps), -4)
    start = _first(cost, _time_first(steps, -2))
    _, costs = lax.scan(partial(_side_by_side, cost, reverse), start, groups)
    return costs.reshape(-1, costs.shape[-1])[:n]


def _side_by_side(cost: Cost, reverse: bool, so_far: Part, steps: _Step) -> tuple[Part, Array]:
    """A group of blocks: their totals, what precedes each, and then the points' costs."""
    steps = _time_first(steps, -2)
    is_first = jnp.arange(len(steps.restarts)) == 0
    within = steps._replace(restarts=steps.restarts | is_first[:, None, None])
    totals, _ = lax.scan(
        lambda part, step: (_grown(cost, part, step, reverse), None), _first(cost, within), within
    )

    blocks = _time_first(_Step(steps.restarts.any(0), single=totals), -2)
    so_far, before = lax.scan(lambda part, block: (_grown(cost, part, block, reverse), part), so_far, blocks)
    before = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -2), before)

    def take_in(carry: tuple[Part, Array], both: tuple[_Step, Array]) -> tuple[tuple[Part, Array], Array]:
        (part, has_restarted), (step, restarts) = carry, both
        part, has_restarted = _grown(cost, part, step, reverse), has_restarted | restarts
        whole = cast(Mergeable, cost).joined(*((part, before) if reverse else (before, part)))
        return (part, has_restarted), cost.of_part(either(has_restarted, part, whole))

    _, costs = lax.scan(take_in, (_first(cost, within), steps.restarts[0]), (within, steps.restarts))
    return so_far, costs.swapaxes(0, 1)
