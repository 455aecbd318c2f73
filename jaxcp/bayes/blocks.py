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
from jaxcp.bayes.recursion import ALARM_RUN_LENGTH, IMPOSSIBLE, Kept
from jaxcp.bayes.walking import Block, Hazards, Layout, Walked, shortest_runs

Result = TypeVar("Result")

_LARGEST_WEIGHT = 2**11  # beyond it, rounding would tell on the rest of a block
_NUM_YOUNGEST = ALARM_RUN_LENGTH - 1  # the earlier runs that reach that length inside a block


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

    @property
    def grown(self) -> Array:
        """The weights, jointly with each run's going on after the point."""
        return self.weights + self.hazards.goes_on

    @functools.cached_property
    def overall(self) -> Summary:
        """Over the runs, at each point."""
        return self.summarise(self.weights, 1)

    @property
    def ending(self) -> Summary:
        """The same, jointly with the run's ending at the point."""
        return self._jointly(self.hazards.ends)

    @property
    def going_on(self) -> Summary:
        """The same, jointly with its going on."""
        return self._jointly(self.hazards.goes_on)

    def _jointly(self, log_chance: Array) -> Summary:
        """With one hazard for all runs, one reduction serves every event."""
        if log_chance.ndim:
            return self.summarise(self.weights + log_chance, 1)
        total, largest, place = self.overall
        return Summary(total + log_chance, largest + log_chance, place)


class _Weighed(NamedTuple):
    """All runs in one block. A summary's `place` is how many points the likeliest held before each point."""

    inside: _Runs
    earlier: _Runs
    youngest: _Runs

    @property
    def overall(self) -> Summary:
        return self._joined(self.inside.overall, self.earlier.overall)

    @property
    def ending(self) -> Summary:
        return self._joined(self.inside.ending, self.earlier.ending)

    @property
    def going_on(self) -> Summary:
        return self._joined(self.inside.going_on, self.earlier.going_on)

    @property
    def alarming(self) -> Array:
        """After each point, the weight of the run that is `ALARM_RUN_LENGTH` points long."""
        begun_earlier = jnp.diagonal(self.youngest.grown[:, ::-1])
        begun_inside = jnp.diagonal(self.inside.grown[:, ::-1], -_NUM_YOUNGEST)
        return jnp.concatenate([begun_earlier, begun_inside])

    def _joined(self, inside: Summary, earlier: Summary) -> Summary:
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
    youngest: Walked  # by themselves, since a second use of the large array would have it stored once more


def _weigh(layout: Layout, walks: _Walks, summarise: Summarise, before: _Masses, links: _Links) -> _Weighed:
    width = layout.width
    earlier = _Runs(summarise, walks.earlier, layout.hazards_of(1, len(before.runs)), before.runs)
    arriving = jnp.concatenate([before.fresh[None], earlier.ending.total[:-1]]) + links.bonus
    starts = summarise(arriving[:, None] + links.paths, 0).total
    inside = _Runs(summarise, walks.inside, layout.hazards_of(1 - width, width), starts[::-1])
    first_hazards = layout.hazards_of(1, _NUM_YOUNGEST, num_points=_NUM_YOUNGEST)
    youngest = _Runs(summarise, walks.youngest, first_hazards, before.runs[:_NUM_YOUNGEST])
    return _Weighed(inside, earlier, youngest)


def _shifted(inside: Array, earlier: Array) -> Array:
    """The runs after a block. The slots that fall off the end are still empty."""
    return jnp.concatenate([inside, earlier], -1)[..., : earlier.shape[-1]]


def _masses_after(weighed: _Weighed) -> _Masses:
    total = weighed.overall.total[-1]
    runs = _shifted(weighed.inside.after, weighed.earlier.after)
    return _Masses(weighed.ending.total[-1] - total, jnp.maximum(runs - total, IMPOSSIBLE))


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
    by_first_point = segments[..., ::-1].mT
    to_next_start = jnp.roll(by_first_point, 1, -1)  # [a segment's first point, the one after its last]

    def links(summarise: Summarise) -> _Links:
        bonus = jnp.broadcast_to(bonuses[summarise], num_runs).reshape(num_blocks, width)
        return _Links(bonus, closure(summarise, to_next_start + bonus[:, None], IMPOSSIBLE))

    @partial(jax.checkpoint, prevent_cse=False)
    def take_block(carry: _Carry, block: tuple[Block, Walked, list[_Links]]) -> tuple[_Carry, Result]:
        kept, masses = carry
        points, inside, own_links = block
        earlier = layout.walk(1, num_runs, kept, points)
        first_points = jax.tree.map(lambda leaf: leaf[:_NUM_YOUNGEST], points)
        youngest = layout.walk(1, _NUM_YOUNGEST, shortest_runs(kept, _NUM_YOUNGEST), first_points)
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
    no_bonus = jnp.zeros_like(layout.typical)
    totals = _filter(layout, {by_sum: no_bonus}, lambda weighed: weighed.overall.total)
    return _evidence(problem, layout, totals)


def filtered(problem: Problem, width: int) -> tuple[tuple[Array, Array, Array], Array]:
    """`cp_prob`, the likeliest run length and the log evidence; and whether they are accurate."""
    layout, n = Layout.of(problem, width), problem.x.shape[-1]

    def record(weighed: _Weighed) -> tuple[Array, Array, Array]:
        total, grown = weighed.overall.total, weighed.going_on
        is_fresh = weighed.ending.total >= grown.largest
        return jnp.exp(weighed.alarming - total), jnp.where(is_fresh, 0, grown.place + 1), total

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
        return of_all.overall.total, of_best.ending.place, of_best.overall.place

    def evidence_with(bonus: Array) -> tuple[Array, PyTree]:
        totals, if_ending, if_last = _filter(layout, {by_sum: bonus, by_best: no_bonus}, record)
        evidence, is_accurate = _evidence(problem, layout, totals)
        is_last = jnp.arange(len(totals)) == problem.gaps.size - 1
        return evidence, (jnp.where(is_last, if_last, if_ending), is_accurate)

    with_gradient = jax.value_and_grad(evidence_with, has_aux=True)
    (evidence, (lengths, is_accurate)), starts_here = with_gradient(no_bonus)
    return (starts_here[:n], evidence, lengths[:n]), is_accurate
