"""Run the recursion along a whole series."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp.backend.batching import RowFunction, each_row, on_flat_batch
from jaxcp.backend.vectors import fold_sum
from jaxcp.base.arrays import num_rows
from jaxcp.bayes.problem import Problem, num_slots
from jaxcp.bayes.recursion import IMPOSSIBLE, Filter, Runs, Step, advance, log_sum_exp

_CELLS_WORTH_STAGING = 10**7
_STAGES = 4
_MOST_STORED_CELLS = 2**16

Record = Callable[[Array, Runs, Step], Any]  # (time, the runs after it, the step) -> what to keep


def begin(problem: Problem, width: int) -> tuple[Filter, Runs]:
    """The filter and its start."""
    prior = Filter.of(problem.model, problem.hazard, width, problem.x.dtype).narrowed(width)
    return prior, prior.start(width, problem.x[..., 0], len(problem.covariates))


def points(problem: Problem) -> tuple[Array, Array, Array]:
    """Times, values and covariates, each with time first."""
    return jnp.arange(problem.x.shape[-1], dtype="int32"), problem.x.T, problem.covariates.T


def stages_for(rows: Problem) -> int:
    """Early steps need few run lengths. Widening in stages saves work, but each stage must be compiled."""
    return _STAGES if num_rows(rows) * rows.x.shape[-1] ** 2 >= _CELLS_WORTH_STAGING else 1


def walk(
    problem: Problem,
    record: Record,
    *,
    cap: int | None = None,
    stages: int = 1,
    total: Callable[[Array], Array] = log_sum_exp,
    scan: Callable[..., Any] = lax.scan,
) -> Any:
    """`record` at every time, stacked."""
    n = problem.x.shape[-1]
    prior, runs = begin(problem, num_slots(n, cap))
    unborn = runs._replace(log_mass=jnp.full_like(runs.log_mass, IMPOSSIBLE))
    ends = sorted(
        {n, *(min(n, 32 * math.ceil(n * k / stages / 32) - 1) for k in range(1, stages) if cap is None)}
    )
    records, start = [], 0
    for end in ends:
        width = num_slots(end, cap)
        narrow = prior.narrowed(width)

        def step(runs: Runs, point: Any, narrow: Filter = narrow) -> tuple[Runs, Any]:
            runs, seen = advance(narrow, runs, *point[1:], capped=cap is not None, total=total)
            return runs, record(point[0], runs, seen)

        def resize(now: Array, blank: Array, width: int = width) -> Array:
            return jnp.concatenate([now, blank[..., now.shape[-1] :]], -1)[..., :width]

        log_mass, stats = jax.tree.map(resize, runs[:2], unborn[:2])
        span = tuple(leaf[start:end] for leaf in points(problem))
        runs, recorded = scan(step, runs._replace(log_mass=log_mass, stats=stats), span)
        records.append(recorded)
        start = end
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *records)


def observed_sum(problem: Problem, values: Array) -> Array:
    """The sum over the observed times."""
    return fold_sum(jnp.where(jnp.arange(len(values)) < problem.gaps.size, values, 0))


def in_blocks(xs: Any) -> Any:
    """Leaves `[n, ...]` as `[√n, √n, ...]`, repeating the last entry to fill the square."""
    size = math.isqrt(num_rows(xs) - 1) + 1

    def split(leaf: Array) -> Array:
        padded = jnp.pad(leaf, [(0, -len(leaf) % size)] + [(0, 0)] * (leaf.ndim - 1), "edge")
        return padded.reshape(len(padded) // size, size, *leaf.shape[1:])

    return jax.tree.map(split, xs)


def scan_for_gradients(step: Callable[..., Any], runs: Runs, xs: Any) -> tuple[Runs, Any]:
    """`lax.scan` whose reverse pass stores √n states, not n. The final carry is not meaningful."""
    n, step = num_rows(xs), jax.checkpoint(step, prevent_cse=False)
    if n * len(runs.log_mass) <= _MOST_STORED_CELLS:
        return lax.scan(step, runs, xs)
    block = jax.checkpoint(lambda runs, span: lax.scan(step, runs, span), prevent_cse=False)
    runs, recorded = lax.scan(block, runs, in_blocks(xs))
    return runs, jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:n], recorded)


def solve(
    one: Callable[..., Any],
    problems: Problem,
    extras: Any = (),
    *,
    differentiable: RowFunction | None = None,
) -> Any:
    """`one(problem, extra, stages)` for each series. `differentiable` gets `(problems, extras)` as its rows."""

    def run(rows: tuple[Problem, Any], _: Any) -> Any:
        return each_row(lambda row: one(*row, stages_for(rows[0])), rows)

    return on_flat_batch(run, problems.valid.shape, (problems, extras), differentiable=differentiable)
