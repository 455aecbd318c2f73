"""Walk runs through a block of time. A run's predictions do not depend on how probable it is.

Arrays are `[a block's points, runs]`, with the shortest run first.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from jaxcp.bayes.passes import begin, points
from jaxcp.bayes.problem import Problem
from jaxcp.bayes.recursion import IMPOSSIBLE, Filter, Kept, Known, predict


class Block(NamedTuple):
    """Some points, with time first. A series' blocks are stacked on a further first axis."""

    x: Array
    known: Known
    previous: Array


class Hazards(NamedTuple):
    """The logs of the chances that a run ends with a point, and that it goes on. Numbers, or arrays."""

    ends: Array
    goes_on: Array


class Walked(NamedTuple):
    """Some runs through one block."""

    kept: Kept  # after it
    log_joint: Array  # of the block's points so far, and of the run's lasting until each
    log_lasting: Array  # of all its points, and of the run's going on


class Layout(NamedTuple):
    """One series in blocks. The tables start at a run length of `1 - width`, for runs that are yet to start."""

    prior: Filter
    hazards: Hazards
    empty: Kept  # for each run that starts in a block
    typical: Array  # a log density that is taken off each point's, to save the digits of their sums
    blocks: Block

    @classmethod
    def of(cls, problem: Problem, width: int) -> "Layout":
        """In blocks of `width` points."""
        length = width * math.ceil(problem.x.shape[-1] / width)
        prior, fresh = begin(problem, length + width)
        series, kept = _whole(problem, length), (fresh.stats, fresh.tallies)

        no_run, no_count, row = jax.tree.map(
            lambda leaf: leaf[..., :1], (kept, jnp.zeros_like(fresh.log_mass), prior.table)
        )
        _, by_prior = jax.vmap(partial(predict, prior.model, no_run, no_count, row))(
            series.previous, series.x, series.known
        )
        is_observed = jnp.arange(length) < problem.gaps.size
        typical = lax.stop_gradient(by_prior[:, 0]).max(where=is_observed, initial=IMPOSSIBLE)

        def from_unborn(table: Array) -> Array:
            return (
                jnp.pad(table, [(0, 0)] * (table.ndim - 1) + [(width - 1, 0)], "edge")
                if table.ndim
                else table
            )

        table, hazard = jax.tree.map(from_unborn, (prior.table, prior.hazard))
        return cls(
            prior=Filter(prior.model, table, hazard),
            hazards=Hazards(jnp.log(hazard), jnp.log1p(-hazard)),
            empty=jax.tree.map(lambda leaf: leaf[..., :width], kept),
            typical=typical,
            blocks=jax.tree.map(lambda leaf: leaf.reshape(length // width, width, *leaf.shape[1:]), series),
        )

    @property
    def width(self) -> int:
        return self.blocks.x.shape[1]

    def hazards_of(self, first_count: int, num_runs: int) -> Hazards:
        """For runs that hold `first_count` points, one more, and so on, before a block."""
        rows = (first_count + self.width - 1) + jnp.arange(self.width)[:, None] + jnp.arange(num_runs)
        return jax.tree.map(lambda table: table[rows] if table.ndim else table, self.hazards)

    def walk(self, first_count: int, num_runs: int, kept: Kept, block: Block) -> Walked:
        """Take such runs through a block. One with a negative count waits for its first point."""

        def step(carry: tuple[Kept, Array], timed: PyTree) -> tuple[tuple[Kept, Array], Array]:
            (kept, log_mass), (first, point) = carry, timed

            def of_these_runs(table: Array) -> Array:
                if not table.ndim:
                    return table
                row = first + self.width - 1
                return lax.dynamic_slice_in_dim(table, row, num_runs, -1, allow_negative_indices=False)

            table, goes_on = jax.tree.map(of_these_runs, (self.prior.table, self.hazards.goes_on))
            counts = (first + jnp.arange(num_runs, dtype="int32")).astype(point.x.dtype)
            added, log_density = predict(
                self.prior.model, kept, jnp.maximum(counts, 0), table, point.previous, point.x, point.known
            )
            log_joint = log_mass + (log_density - self.typical)
            after = added, log_joint + goes_on
            if first_count >= 0:
                return after, log_joint
            has_started = counts >= 0
            after = jax.tree.map(partial(jnp.where, has_started), after, carry)
            return after, jnp.where(has_started, log_joint, IMPOSSIBLE)

        firsts = first_count + np.arange(len(block.x), dtype="int32")
        start = kept, jnp.zeros_like(self.typical, shape=num_runs)
        (kept, log_lasting), log_joint = lax.scan(step, start, (firsts, block), unroll=True)
        return Walked(kept, log_joint, log_lasting)


def _whole(problem: Problem, length: int) -> Block:
    """The series, with its last point repeated up to `length`."""
    series, time = points(problem), jnp.arange(length)
    index = jnp.minimum(time, len(series.time) - 1)
    earlier = jnp.maximum(index[:, None] - 1 - jnp.arange(problem.model.num_lags), 0)
    x, known = jax.tree.map(lambda leaf: leaf[index], (series.x, series.known))
    return Block(x, known, series.x[earlier])
