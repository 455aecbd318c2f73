"""Adams and MacKay's recursion with time in blocks, for hardware that wants few steps and large ones.

All earlier runs walk through a block, and one reduction then weighs them at each of its points. The runs that
start inside a block depend on each other, but only through a small triangle, which is solved for all blocks at
once. Weights are logarithms of joint probabilities, given the points before the block. The posterior
adds a pass back, in which the runs saved before each block walk through it again.
"""

import dataclasses
import functools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from jaxcp.backend.recursions import Blocking, Bundle, scan_recomputing
from jaxcp.backend.semirings import Summarise, Summary, by_best, by_sum, closure, sum_of_few
from jaxcp.base.arrays import in_time, joined
from jaxcp.bayes.problem import Problem
from jaxcp.bayes.recursion import ALARM_RUN_LENGTH, IMPOSSIBLE, Kept
from jaxcp.bayes.trail import Saved, Totals, Trail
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
    def totals(self) -> Totals:
        return Totals(self.inside.before[::-1], self.ending.total, self.overall.total)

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


_Carry = tuple[Kept, list[_Masses]]  # the earlier runs, and their masses in each way


class _Walks(NamedTuple):
    """Through one block."""

    inside: Walked
    earlier: Walked
    youngest: Walked  # by themselves, since a second use of the large array would have it stored once more


def _weigh(layout: Layout, walks: _Walks, summarise: Summarise, before: _Masses, paths: Array) -> _Weighed:
    width = layout.width
    earlier = _Runs(summarise, walks.earlier, layout.hazards_of(1, len(before.runs)), before.runs)
    arriving = jnp.concatenate([before.fresh[None], earlier.ending.total[:-1]])
    starts = summarise(arriving[:, None] + paths, 0).total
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


class _Prepared(NamedTuple):
    """What a block is by itself. A series' blocks are stacked on a further first axis."""

    points: Block
    inside: Walked
    paths: list[Array]  # in each way, from each start to each later one


def _prepare(layout: Layout, ways: list[Summarise]) -> _Prepared:
    """All blocks at once, for each way to total the segmentations."""
    width = layout.width
    inside = jax.vmap(partial(layout.walk, 1 - width, width, layout.empty))(layout.blocks)
    hazards = layout.during(layout.blocks).hazards_of(1 - width, width)
    segments = jnp.maximum(inside.log_joint + hazards.ends, IMPOSSIBLE)
    by_first_point = segments[..., ::-1].mT
    to_next_start = jnp.roll(by_first_point, 1, -1)  # [a segment's first point, the one after its last]
    return _Prepared(layout.blocks, inside, [closure(way, to_next_start, IMPOSSIBLE) for way in ways])


def _part(by_block: PyTree, stage: slice) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[stage], by_block)


def _widened(layout: Layout, carry: _Carry, num_runs: int) -> _Carry:
    """With empty slots after the runs."""

    def widen(runs: Array, empty: Array) -> Array:
        num_lacking = num_runs - runs.shape[-1]
        return jnp.concatenate([runs, jnp.broadcast_to(empty, (*runs.shape[:-1], num_lacking))], -1)

    kept, masses = carry
    no_mass = jnp.full_like(layout.typical, IMPOSSIBLE)
    kept = jax.tree.map(widen, kept, shortest_runs(layout.empty, 1))
    return kept, [_Masses(fresh, widen(runs, no_mass)) for fresh, runs in masses]


def _filter(
    layout: Layout,
    prepared: _Prepared,
    ways: list[Summarise],
    stages: list[slice],
    record: Callable[..., Result],
) -> tuple[Result, list[Saved]]:
    """`record(*a block as each way weighs it)` for each block; and by stage, the runs before each block."""

    def take_block(layout: Layout, carry: _Carry, block: _Prepared) -> tuple[_Carry, tuple[Result, Saved]]:
        kept, masses = carry
        layout, num_runs = layout.during(block.points), len(masses[0].runs)
        earlier = layout.walk(1, num_runs, kept, block.points).stored(layout.hazards_of(1, num_runs).goes_on)
        first_points = _part(block.points, slice(_NUM_YOUNGEST))
        youngest = layout.walk(1, _NUM_YOUNGEST, shortest_runs(kept, _NUM_YOUNGEST), first_points)
        walks = _Walks(block.inside, earlier, youngest)
        weighed = [_weigh(layout, walks, *way) for way in zip(ways, masses, block.paths)]
        kept_after = jax.tree.map(_shifted, block.inside.kept, earlier.kept)
        saved = Saved(Bundle.of(kept), masses[0].runs)
        return (kept_after, [*map(_masses_after, weighed)]), (record(*weighed), saved)

    no_masses = _Masses(jnp.zeros_like(layout.typical), jnp.zeros_like(layout.typical, shape=0))
    carry = shortest_runs(layout.empty, 0), [no_masses] * len(ways)
    records, states = [], []
    for stage in stages:
        num_runs = stage.stop * layout.width
        step = partial(take_block, layout.narrowed(num_runs))
        carry = _widened(layout, carry, num_runs)
        carry, (recorded, kept) = scan_recomputing(step, carry, _part(prepared, stage))
        records.append(recorded)
        states.append(kept)
    return joined(records), states


def _filter_by_sum(layout: Layout, num_stages: int, record: Callable[[_Weighed], Result]) -> Result:
    """`record`, whose results have the block's points first, joined in time."""
    records, _ = _filter(layout, _prepare(layout, [by_sum]), [by_sum], layout.stages(num_stages), record)
    return in_time(records)


def _evidence(problem: Problem, layout: Layout, totals: Array) -> tuple[Array, Array]:
    """The log evidence, and whether all weights were small enough to keep their digits."""
    time, size = jnp.arange(len(totals)), problem.gaps.size
    ends_a_block = (time < size) & (((time + 1) % layout.width == 0) | (time == size - 1))
    is_accurate = (abs(totals) <= _LARGEST_WEIGHT).all(where=time < size) | ~problem.valid
    return jnp.where(ends_a_block, totals, 0).sum() + layout.typical * size, is_accurate


def log_evidence(problem: Problem, blocking: Blocking) -> tuple[Array, Array]:
    """Of one series, and whether it is accurate."""
    layout = Layout.of(problem, blocking.width)
    totals = _filter_by_sum(layout, blocking.num_stages, lambda weighed: weighed.overall.total)
    return _evidence(problem, layout, totals)


def filtered(problem: Problem, blocking: Blocking) -> tuple[tuple[Array, Array, Array], Array]:
    """`cp_prob`, the likeliest run length and the log evidence; and whether they are accurate."""
    layout, n = Layout.of(problem, blocking.width), problem.x.shape[-1]

    def record(weighed: _Weighed) -> tuple[Array, Array, Array]:
        total, grown = weighed.overall.total, weighed.going_on
        is_fresh = weighed.ending.total >= grown.largest
        return jnp.exp(weighed.alarming - total), jnp.where(is_fresh, 0, grown.place + 1), total

    cp_prob, run_length, totals = _filter_by_sum(layout, blocking.num_stages, record)
    evidence, is_accurate = _evidence(problem, layout, totals)
    return (cp_prob[:n], run_length[:n], evidence), is_accurate


def trail(problem: Problem, blocking: Blocking) -> tuple[tuple[Trail, Array], Array]:
    """What the filter leaves for a second pass, and the log evidence; and whether they are accurate."""
    layout = Layout.of(problem, blocking.width)
    prepared, stages = _prepare(layout, [by_sum]), layout.stages(blocking.num_stages)
    totals, states = _filter(layout, prepared, [by_sum], stages, lambda weighed: weighed.totals)
    evidence, is_accurate = _evidence(problem, layout, totals.overall.ravel())
    return (Trail(layout, stages, states, totals, problem.gaps.size - 1), evidence), is_accurate


class _Ahead(NamedTuple):
    """What the pass back needs of a block, besides its runs."""

    prepared: _Prepared
    total: Array  # of all weights after it, which the next block's leave out
    is_last: Array  # for each point
    is_before_last: Array
    finish: Array  # what makes the weights at the series' last point add up to one


def _take_back(layout: Layout, later: _Masses, block: tuple[_Ahead, Bundle]) -> tuple[_Masses, Array]:
    """Fearnhead's (2006) pass back: the weight of the rest of the series, given each run and each start."""
    ahead, kept = block
    layout = layout.during(ahead.prepared.points)
    width, num_runs = layout.width, len(later.runs)
    fresh, runs = (jnp.where(ahead.is_before_last[-1], rest - ahead.total, IMPOSSIBLE) for rest in later)
    runs = jnp.pad(runs, (0, width), constant_values=IMPOSSIBLE)

    def rest_given(walked: Walked, hazards: Hazards, next_starts: Array, outlasting: Array) -> Array:
        """For each run, over the points at which it may stop, and its outlasting the block."""
        if_ending = jnp.where(ahead.is_before_last[:, None], hazards.ends + next_starts[:, None], IMPOSSIBLE)
        closing = jnp.where(ahead.is_last[:, None], ahead.finish, if_ending)
        closings = [log_joint + weight for log_joint, weight in zip(walked.log_joint, closing)]
        return jnp.maximum(sum_of_few([*closings, walked.log_lasting + outlasting]), IMPOSSIBLE)

    # First for a start that is the block's last, and then through the paths to such a start.
    after_block = jnp.where(jnp.arange(width) == width - 1, fresh, IMPOSSIBLE)
    as_last = rest_given(
        ahead.prepared.inside, layout.hazards_of(1 - width, width), after_block, runs[:width]
    )
    starts = by_sum(ahead.prepared.paths[0] + as_last[::-1], 1).total
    earlier = layout.walk(1, num_runs, kept.arrays, ahead.prepared.points)
    next_starts = jnp.concatenate([starts[1:], fresh[None]])
    given_earlier = rest_given(earlier, layout.hazards_of(1, num_runs), next_starts, runs[width:])
    return _Masses(starts[0], given_earlier), starts


def _rest_given_starts(layout: Layout, ahead: _Ahead, stages: list[slice], states: list[Saved]) -> Array:
    nothing = jnp.full_like(layout.typical, IMPOSSIBLE)
    later = _Masses(nothing, jnp.full_like(nothing, IMPOSSIBLE, shape=stages[-1].stop * layout.width))
    by_stage = []
    for stage, (kept, _) in reversed(list(zip(stages, states))):
        num_runs = stage.stop * layout.width
        step = partial(_take_back, layout.narrowed(num_runs))
        later = later._replace(runs=later.runs[:num_runs])
        later, starts = lax.scan(step, later, (_part(ahead, stage), kept), reverse=True)
        by_stage.append(starts)
    return joined(by_stage[::-1])


def smoothed(problem: Problem, blocking: Blocking) -> tuple[tuple[Array, Array, Array, Trail], Array]:
    """The probability of a start at each time, the log evidence, each stop's likeliest earlier points, and a trail."""
    layout, n = Layout.of(problem, blocking.width), problem.x.shape[-1]
    ways: list[Summarise] = [by_sum, by_best]
    prepared, stages = _prepare(layout, ways), layout.stages(blocking.num_stages)

    def record(of_all: _Weighed, of_best: _Weighed) -> tuple[Totals, Array, Array]:
        return of_all.totals, of_best.ending.place, of_best.overall.place

    (recorded, if_ending, if_last), states = _filter(layout, prepared, ways, stages, record)
    starts, _, totals = recorded
    evidence, is_accurate = _evidence(problem, layout, totals.ravel())
    time, last_time = jnp.arange(totals.size).reshape(totals.shape), problem.gaps.size - 1
    is_last = time == last_time
    finish = -totals.sum(1, where=is_last)
    ahead = _Ahead(prepared, totals[:, -1], is_last, time < last_time, finish)
    starts_here = jnp.exp(starts + _rest_given_starts(layout, ahead, stages, states))
    lengths = jnp.where(is_last, if_last, if_ending)
    left = Trail(layout, stages, states, recorded, last_time)
    return (starts_here.ravel()[:n], evidence, lengths.ravel()[:n], left), is_accurate
