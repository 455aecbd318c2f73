"""Walk runs through a block of time. A run's predictions do not depend on how probable it is.

Arrays are `[a block's points, runs]`, with the shortest run first.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from jaxcp.backend.recursions import stages_of, stored_by_row
from jaxcp.bayes.passes import begin, points
from jaxcp.bayes.problem import Problem
from jaxcp.bayes.recursion import IMPOSSIBLE, Filter, Kept, Known, Met, predict

Result = TypeVar("Result")


class Block(NamedTuple):
    """Some points, with time first. A series' blocks are stacked on a further first axis."""

    x: Array
    known: Known
    previous: Array


class Hazards(NamedTuple):
    """The logs of the chances that a run ends with a point, and that it goes on. Numbers, or arrays."""

    ends: Array
    goes_on: Array

    @classmethod
    def of(cls, hazard: Array) -> "Hazards":
        return cls(jnp.log(hazard), jnp.log1p(-hazard))


class Walked(NamedTuple):
    """Some runs through one block."""

    kept: Kept  # after it
    log_joint: Array  # of the block's points so far, and of the run's lasting until each
    log_lasting: Array  # of all its points, and of the run's going on

    def stored(self, goes_on: Array) -> "Walked":
        """The same, for results that have many uses. `goes_on` is that of the runs' `Hazards`."""
        log_joint, kept = stored_by_row(self.log_joint, self.kept)
        return Walked(kept, log_joint, log_joint[-1] + (goes_on[-1] if goes_on.ndim else goes_on))


class Layout(NamedTuple):
    """One series in blocks. The tables start at a run length of `1 - width`, for runs that are yet to start."""

    prior: Filter
    hazards: Hazards
    empty: Kept  # for each run that starts in a block
    typical: Array  # a log density that is taken off each point's, to save the digits of their sums
    blocks: Block
    by_time: Hazards | None = None  # `[points, 1]`, in place of `hazards`; see `during`

    @classmethod
    def of(cls, problem: Problem, width: int) -> "Layout":
        """In blocks of `width` points."""
        length = width * math.ceil(problem.x.shape[-1] / width)
        prior, fresh = begin(problem, length + width)
        series = _whole(problem, length)
        kept = fresh.stats, fresh.tallies

        def from_unborn(table: Array) -> Array:
            if not table.ndim:
                return table
            leading_axes = [(0, 0)] * (table.ndim - 1)
            return jnp.pad(table, [*leading_axes, (width - 1, 0)], "edge")

        def in_blocks(leaf: Array) -> Array:
            return leaf.reshape(length // width, width, *leaf.shape[1:])

        table, hazard = jax.tree.map(from_unborn, (prior.table, prior.hazard))
        return cls(
            prior=Filter(prior.model, table, hazard),
            hazards=Hazards.of(hazard),
            empty=shortest_runs(kept, width),
            typical=_largest_prior_density(prior, kept, series, problem.gaps.size),
            blocks=jax.tree.map(in_blocks, series),
        )

    @property
    def width(self) -> int:
        return self.blocks.x.shape[1]

    def stages(self, num_stages: int) -> list[slice]:
        """The blocks of each stage."""
        return stages_of(len(self.blocks.x), num_stages)

    def narrowed(self, num_runs: int) -> "Layout":
        """With tables for only so many earlier runs."""
        prior = self.prior.narrowed(num_runs + 2 * self.width - 1)
        return self._replace(prior=prior, hazards=Hazards.of(prior.hazard))

    def during(self, block: Block) -> "Layout":
        """With that block's hazards, where they vary with time."""
        hazard = block.known.hazard
        return self if hazard is None else self._replace(by_time=Hazards.of(hazard[..., None]))

    def hazards_of(self, first_count: int, num_runs: int, *, num_points: int | None = None) -> Hazards:
        """For runs that hold `first_count` points, one more, and so on, before a block or its first points."""
        if self.by_time is not None:
            return jax.tree.map(lambda column: column[..., :num_points, :], self.by_time)
        first_row = first_count + self.width - 1
        rows = first_row + jnp.arange(num_points or self.width)[:, None] + jnp.arange(num_runs)
        return jax.tree.map(lambda table: table[rows] if table.ndim else table, self.hazards)

    def walk(self, first_count: int, num_runs: int, kept: Kept, block: Block) -> Walked:
        """Take such runs through a block. One with a negative count waits for its first point."""
        return self.walk_keeping(first_count, num_runs, kept, block, lambda _: None)[0]

    def walk_keeping(
        self, first_count: int, num_runs: int, kept: Kept, block: Block, keep: Callable[[Met], Result]
    ) -> tuple[Walked, Result]:
        """`walk`, and `keep(the runs as they met a point)` for each point."""

        def step(carry: tuple[Kept, Array], timed: PyTree) -> tuple[tuple[Kept, Array], tuple[Array, Result]]:
            kept, log_mass = carry
            first, point = timed

            def of_these_runs(table: Array) -> Array:
                if not table.ndim:
                    return table
                row = first + self.width - 1
                return lax.dynamic_slice_in_dim(table, row, num_runs, -1, allow_negative_indices=False)

            table, goes_on = jax.tree.map(of_these_runs, (self.prior.table, self.hazards.goes_on))
            if point.known.hazard is not None:
                goes_on = Hazards.of(point.known.hazard).goes_on
            counts = (first + jnp.arange(num_runs, dtype="int32")).astype(point.x.dtype)
            met, log_density = predict(
                self.prior.model, kept, jnp.maximum(counts, 0), table, point.previous, point.x, point.known
            )
            log_joint = log_mass + (log_density - self.typical)
            after = met.kept, log_joint + goes_on
            if first_count >= 0:
                return after, (log_joint, keep(met))
            has_started = counts >= 0
            after = jax.tree.map(partial(jnp.where, has_started), after, carry)
            return after, (jnp.where(has_started, log_joint, IMPOSSIBLE), keep(met))

        firsts = first_count + np.arange(len(block.x), dtype="int32")
        start = kept, jnp.zeros_like(self.typical, shape=num_runs)
        (kept, log_lasting), (log_joint, by_point) = lax.scan(step, start, (firsts, block), unroll=True)
        return Walked(kept, log_joint, log_lasting), by_point


def shortest_runs(of_runs: PyTree, count: int) -> PyTree:
    """The first `count` entries on each array's last axis."""
    return jax.tree.map(lambda leaf: leaf[..., :count], of_runs)


def _largest_prior_density(prior: Filter, empty: Kept, series: Block, size: Array) -> Array:
    """The log density with which an empty run predicts the likeliest of the first `size` points."""
    no_run, row = shortest_runs((empty, prior.table), 1)
    no_count = jnp.zeros_like(series.x, shape=1)
    from_prior = jax.vmap(partial(predict, prior.model, no_run, no_count, row))
    _, log_density = from_prior(series.previous, series.x, series.known)
    is_observed = jnp.arange(len(series.x)) < size
    return lax.stop_gradient(log_density[:, 0]).max(where=is_observed, initial=IMPOSSIBLE)


def _whole(problem: Problem, length: int) -> Block:
    """The series, with its last point repeated up to `length`."""
    series, time = points(problem), jnp.arange(length)
    index = jnp.minimum(time, len(series.time) - 1)
    earlier = jnp.maximum(index[:, None] - 1 - jnp.arange(problem.model.num_lags), 0)
    x, known = jax.tree.map(lambda leaf: leaf[index], (series.x, series.known))
    return Block(x, known, series.x[earlier])
