"""Adams and MacKay's recursion with time in blocks, for hardware that wants few steps and large ones.

All earlier runs walk through a block, and one reduction then weighs them at each of its points. The runs that
start inside a block depend on each other, but only through a small triangle, which is solved for all blocks at
once. Weights are logarithms of joint probabilities, given the points before the block.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from jaxcp.backend.semirings import Summarise, Summary, by_best, by_sum, closure
from jaxcp.base.arrays import merge_leading_axes
from jaxcp.bayes.problem import Problem
from jaxcp.bayes.recursion import IMPOSSIBLE, Kept
from jaxcp.bayes.walking import Block, Hazards, Layout, Walked

Result = TypeVar("Result")

_LARGEST_WEIGHT = 2**11  # beyond it, rounding would tell on the rest of a block


@dataclasses.dataclass
class _Runs:
    """Some runs in one block."""

    summarise: Summarise
    walked: Walked
    hazards: Hazards
    before: Array  # each run's weight before its first point in the block

    @property
    def weights(self) -> Array:
        """`[points, runs]`."""
        return jnp.maximum(self.walked.log_joint + self.before, IMPOSSIBLE)

    @property
    def after(self) -> Array:
        """The weights of the runs that outlast the block."""
        return self.walked.log_lasting + self.before

    @functools.cached_property
    def _plain(self) -> Summary:
        return self.summarise(self.weights, 1)

    def summary(self, event: str | None) -> Summary:
        """Over the runs, jointly with the hazards' `event`. With one hazard, one reduction serves every event."""
        if event is None:
            return self._plain
        if (log_chance := getattr(self.hazards, event)).ndim:
            return self.summarise(self.weights + log_chance, 1)
        total, largest, place = self._plain
        return Summary(total + log_chance, largest + log_chance, place)


class _Weighed(NamedTuple):
    """All runs in one block."""

    inside: _Runs
    earlier: _Runs
    youngest: Array  # the weight of the first of those after the first point

    def summary(self, event: str | None = None) -> Summary:
        """Its `place` is how many points the likeliest run held before each point."""
        inside, earlier = (runs.summary(event) for runs in (self.inside, self.earlier))
        width = len(inside.total)
        total = self.inside.summarise(jnp.stack([inside.total, earlier.total]), 0).total
        slot = jnp.where(inside.largest >= earlier.largest, inside.place, width + earlier.place)
        count = slot + jnp.arange(1 - width, 1, dtype="int32")
        return Summary(total, jnp.maximum(inside.largest, earlier.largest), count)


class _Masses(NamedTuple):
    """Before a block."""

    fresh: Array
    runs: Array


class _Links(NamedTuple):
    """Between the starts in a block, in the order of time."""

    bonus: Array  # for each start
    paths: Array  # from each to each later one


_Carry = tuple[Kept, list[_Masses]]  # the earlier runs, and their masses in each way


class _Walks(NamedTuple):
    """Through one block."""

    inside: Walked
    earlier: Walked
    youngest: Walked  # by itself, since a second use of the large array would have it stored once more


def _weigh(layout: Layout, walks: _Walks, summarise: Summarise, before: _Masses, links: _Links) -> _Weighed:
    earlier = _Runs(summarise, walks.earlier, layout.hazards_of(1, len(before.runs)), before.runs)
    arriving = jnp.concatenate([before.fresh[None], earlier.summary("ends").total[:-1]]) + links.bonus
    starts = summarise(arriving[:, None] + links.paths, 0).total
    inside = _Runs(summarise, walks.inside, layout.hazards_of(1 - layout.width, layout.width), starts[::-1])
    return _Weighed(inside, earlier, walks.youngest.log_lasting + before.runs[:1])


def _shifted(inside: Array, earlier: Array) -> Array:
    """The runs after a block. The slots that fall off the end are still empty."""
    return jnp.concatenate([inside, earlier], -1)[..., : earlier.shape[-1]]


def _masses_after(weighed: _Weighed) -> _Masses:
    total = weighed.summary().total[-1]
    runs = _shifted(weighed.inside.after, weighed.earlier.after)
    return _Masses(weighed.summary("ends").total[-1] - total, jnp.maximum(runs - total, IMPOSSIBLE))


def _filter(layout: Layout, bonuses: dict[Summarise, Array], record: Callable[..., Result]) -> Result:
    """`record(*a block as each way weighs it)`, joined in time.

    Args:
        layout: The series.
        bonuses: Each way to total the segmentations, and a log weight for a start at each time.
        record: Its results have the block's points first.
    """
    num_blocks, width = layout.blocks.x.shape[:2]
    num_runs = num_blocks * width
    walked = jax.vmap(partial(layout.walk, 1 - width, width, layout.empty))(layout.blocks)
    segments = jnp.maximum(walked.log_joint + layout.hazards_of(1 - width, width).ends, IMPOSSIBLE)
    to_next_start = jnp.roll(
        segments[..., ::-1].mT, 1, -1
    )  # [a segment's first point, the one after its last]

    def links(summarise: Summarise) -> _Links:
        bonus = jnp.broadcast_to(bonuses[summarise], num_runs).reshape(num_blocks, width)
        return _Links(bonus, closure(summarise, to_next_start + bonus[:, None], IMPOSSIBLE))

    @partial(jax.checkpoint, prevent_cse=False)
    def take_block(carry: _Carry, block: tuple[Block, Walked, list[_Links]]) -> tuple[_Carry, Result]:
        (kept, masses), (points, inside, own_links) = carry, block
        earlier = layout.walk(1, num_runs, kept, points)
        first_point = jax.tree.map(lambda leaf: leaf[:1], points)
        youngest = layout.walk(1, 1, jax.tree.map(lambda leaf: leaf[..., :1], kept), first_point)
        walks = _Walks(inside, earlier, youngest)
        weighed = [_weigh(layout, walks, *way) for way in zip(bonuses, masses, own_links)]
        kept = jax.tree.map(_shifted, inside.kept, earlier.kept)
        return (kept, [*map(_masses_after, weighed)]), record(*weighed)

    zero = jnp.zeros_like(layout.typical)
    no_runs = jax.tree.map(partial(jnp.tile, reps=num_blocks), layout.empty)
    no_masses = _Masses(zero, jnp.full_like(zero, IMPOSSIBLE, shape=num_runs))
    blocks = layout.blocks, walked, [*map(links, bonuses)]
    _, records = lax.scan(take_block, (no_runs, [no_masses] * len(bonuses)), blocks)
    return jax.tree.map(partial(merge_leading_axes, count=2), records)


def _evidence(problem: Problem, layout: Layout, totals: Array) -> tuple[Array, Array]:
    """The log evidence, and whether all weights were small enough to keep their digits."""
    time, size = jnp.arange(len(totals)), problem.gaps.size
    ends_a_block = (time < size) & (((time + 1) % layout.width == 0) | (time == size - 1))
    is_accurate = (abs(totals) <= _LARGEST_WEIGHT).all(where=time < size) | ~problem.valid
    return jnp.where(ends_a_block, totals, 0).sum() + layout.typical * size, is_accurate


def log_evidence(problem: Problem, width: int) -> tuple[Array, Array]:
    """Of one series, and whether it is accurate."""
    layout = Layout.of(problem, width)
    return _evidence(
        problem,
        layout,
        _filter(layout, {by_sum: jnp.zeros_like(layout.typical)}, lambda each: each.summary().total),
    )


def _of_two_points(weighed: _Weighed) -> Array:
    """After each of the block's points, the weight of the run that began at the one before."""
    inside = weighed.inside.weights + weighed.inside.hazards.goes_on
    return jnp.concatenate([weighed.youngest, jnp.diagonal(inside[:, ::-1], -1)])


def filtered(problem: Problem, width: int) -> tuple[tuple[Array, Array, Array], Array]:
    """`cp_prob`, the likeliest run length and the log evidence; and whether they are accurate."""
    layout, n = Layout.of(problem, width), problem.x.shape[-1]

    def record(weighed: _Weighed) -> tuple[Array, Array, Array]:
        total, grown = weighed.summary().total, weighed.summary("goes_on")
        is_fresh = weighed.summary("ends").total >= grown.largest
        alarming = _of_two_points(weighed)
        return jnp.exp(alarming - total), jnp.where(is_fresh, 0, grown.place + 1), total

    cp_prob, run_length, totals = _filter(layout, {by_sum: jnp.zeros_like(layout.typical)}, record)
    evidence, is_accurate = _evidence(problem, layout, totals)
    return (cp_prob[:n], run_length[:n], evidence), is_accurate


def smoothed(problem: Problem, width: int) -> tuple[tuple[Array, Array, Array], Array]:
    """The probability of a start at each time, the log evidence, and each stop's likeliest earlier points.

    The probability is the evidence's derivative by a bonus for that start, so the pass back is JAX's own.
    """
    layout, n = Layout.of(problem, width), problem.x.shape[-1]
    no_bonus = jnp.zeros_like(layout.typical, shape=math.prod(layout.blocks.x.shape[:2]))

    def record(of_all: _Weighed, of_best: _Weighed) -> tuple[Array, Array, Array]:
        return of_all.summary().total, of_best.summary("ends").place, of_best.summary().place

    def evidence_with(bonus: Array) -> tuple[Array, PyTree]:
        totals, if_ending, if_last = _filter(layout, {by_sum: bonus, by_best: no_bonus}, record)
        evidence, is_accurate = _evidence(problem, layout, totals)
        is_last = jnp.arange(len(totals)) == problem.gaps.size - 1
        return evidence, (jnp.where(is_last, if_last, if_ending), is_accurate)

    (evidence, (lengths, is_accurate)), starts_here = jax.value_and_grad(evidence_with, has_aux=True)(
        no_bonus
    )
    return (starts_here[:n], evidence, lengths[:n]), is_accurate
