"""Follow the `Stops` of whole series forwards in time: point by point, or in blocks."""

import abc
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from jaxcp.backend.recursions import Blocking
from jaxcp.base.arrays import in_time
from jaxcp.bayes import blocks
from jaxcp.bayes.passes import follow_filter, for_each_problem, observed_sum, scan_for_gradients
from jaxcp.bayes.problem import Problem
from jaxcp.bayes.recursion import IMPOSSIBLE, Met, Runs, Step
from jaxcp.bayes.request import num_slots
from jaxcp.bayes.stops import Stops, log_shares


class Follower(abc.ABC):
    """Sums one series up as its stops go by."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.last_time = problem, problem.gaps.size - 1

    @abc.abstractmethod
    def start(self, num_slots: int) -> PyTree:
        """The memory before the first point."""

    @abc.abstractmethod
    def follow(self, memory: PyTree, stops: Stops) -> tuple[PyTree, PyTree]:
        """The memory after some points, and any records, with those points first."""

    @abc.abstractmethod
    def finish(self, memory: PyTree, records: PyTree) -> PyTree:
        """The summary, from the last memory and the records of all points."""

    def note(self, met: Met) -> PyTree:
        """What `Stops.notes` holds for a point."""
        return None

    def at_last_point(self, stops: Stops, rows: Array, otherwise: Array) -> Array:
        """The row of the series' last point, if it is among these stops."""
        is_last = stops.time == self.last_time
        row = jnp.where(is_last.reshape(-1, *[1] * (rows.ndim - 1)), rows, 0).sum(0, rows.dtype)
        return jnp.where(is_last.any(), row, otherwise)


def follow_each(
    make: Callable[..., Follower], problems: Problem, extras: PyTree = None
) -> tuple[PyTree, Array]:
    """The summary by `make(problem, its extras)` of each series, and its log evidence."""

    def stepwise(
        problem: Problem, extras: PyTree, _: int = 0, scan: PyTree = lax.scan
    ) -> tuple[PyTree, Array]:
        follower = make(problem, extras)

        def follow(memory: PyTree, time: Array, runs: Runs, step: Step) -> tuple[PyTree, PyTree]:
            log_share = log_shares(runs, step, time == follower.last_time)
            log_share = jnp.where(time <= follower.last_time, log_share, IMPOSSIBLE)
            one_point = jax.tree.map(lambda leaf: leaf[None], Stops(time, log_share, follower.note(step.met)))
            memory, records = follower.follow(memory, one_point)
            return memory, (records, step.log_predictive)

        start = follower.start(num_slots(problem.x.shape[-1], None))
        memory, (records, log_predictive) = follow_filter(problem, follow, start, scan=scan)
        return _finished(follower, memory, records), observed_sum(problem, log_predictive)

    def in_blocks(problem: Problem, extras: PyTree, blocking: Blocking) -> tuple[tuple[PyTree, Array], Array]:
        follower = make(problem, extras)
        (trail, evidence), is_accurate = blocks.trail(problem, blocking._replace(num_stages=1))
        memory, records = trail.scan(0, follower.follow, follower.start(trail.num_slots(0)), follower.note)
        return (_finished(follower, memory, records), evidence), is_accurate

    differentiable = jax.vmap(partial(stepwise, scan=scan_for_gradients))
    return for_each_problem(
        stepwise, problems, extras, blockwise=in_blocks, pass_back="gradient", differentiable=differentiable
    )


def _finished(follower: Follower, memory: PyTree, by_step: PyTree) -> PyTree:
    return follower.finish(memory, in_time(by_step, follower.problem.x.shape[-1]))
