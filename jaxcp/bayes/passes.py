"""Run the recursion along a whole series."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from jaxcp.backend.batching import map_series, on_flat_batch
from jaxcp.backend.recursions import PassBack, map_recursions
from jaxcp.backend.vectors import fold_sum, whole_vectors
from jaxcp.base.arrays import in_time, joined, num_rows
from jaxcp.bayes.problem import Problem
from jaxcp.bayes.recursion import Filter, Known, Runs, Step, advance
from jaxcp.bayes.request import num_slots

Memory = TypeVar("Memory")
Result = TypeVar("Result")

_CELLS_WORTH_STAGING = 10**7
_STAGES = 4
_MOST_STORED_CELLS = 2**16


class Point(NamedTuple):
    """One time of a series; or all of them, with time first."""

    time: Array
    x: Array
    known: Known


def points(problem: Problem) -> Point:
    """The whole series, for a scan."""
    return Point(
        jnp.arange(problem.x.shape[-1], dtype="int32"),
        problem.x.T,
        jax.tree.map(jnp.transpose, problem.known),
    )


def begin(problem: Problem, width: int) -> tuple[Filter, Runs]:
    """The filter and its start."""
    prior = Filter.of(problem.model, problem.hazard, width, problem.x.dtype).narrowed(width)
    num_covariates, is_weighted = len(problem.known.covariates), problem.known.weight is not None
    return prior, prior.start(width, problem.x[..., 0], num_covariates, is_weighted=is_weighted)


def resized(runs: Runs, fresh: Runs, width: int) -> Runs:
    """With `width` slots. New ones are those of the filter's start, which but for the first are empty."""

    def resize(now: Array, blank: Array) -> Array:
        return jnp.concatenate([now, blank[..., now.shape[-1] :]], -1)[..., :width]

    stats, tallies = jax.tree.map(resize, (runs.stats, runs.tallies), (fresh.stats, fresh.tallies))
    return runs._replace(log_mass=resize(runs.log_mass, fresh.log_mass), stats=stats, tallies=tallies)


def num_filter_stages(num_cells: int) -> int:
    """How many stages are worth compiling for this much work."""
    return _STAGES if num_cells >= _CELLS_WORTH_STAGING else 1


def filter_series(
    problem: Problem, record: Callable[[Array, Runs, Step], Result], **options: PyTree
) -> Result:
    """`record(time, the runs after it, the step)` at every time, stacked. The options are `follow_filter`'s."""
    return follow_filter(problem, lambda _, *seen: (None, record(*seen)), None, **options)[1]


def follow_filter(
    problem: Problem,
    follow: Callable[[Memory, Array, Runs, Step], tuple[Memory, Result]],
    memory: Memory,
    *,
    cap: int | None = None,
    num_stages: int = 1,
    scan: Callable[..., PyTree] = lax.scan,
) -> tuple[Memory, Result]:
    """Scan `follow(memory, time, the runs after it, the step)` along the series.

    Early times need few run lengths, so with several stages the filter starts narrow and is widened.
    """
    n = problem.x.shape[-1]
    prior, fresh = begin(problem, num_slots(n, cap))

    def filter_stage(runs: Runs, memory: Memory, start: int, stop: int) -> tuple[tuple[Runs, Memory], Result]:
        width = num_slots(stop, cap)
        narrow = prior.narrowed(width)

        def step(carry: tuple[Runs, Memory], point: Point) -> tuple[tuple[Runs, Memory], Result]:
            runs, memory = carry
            runs, seen = advance(narrow, runs, point.x, point.known, capped=cap is not None)
            memory, recorded = follow(memory, point.time, runs, seen)
            return (runs, memory), recorded

        stage = jax.tree.map(lambda leaf: leaf[start:stop], points(problem))
        return scan(step, (resized(runs, fresh, width), memory), stage)

    early_stops = {whole_vectors(math.ceil(n * stage / num_stages)) - 1 for stage in range(1, num_stages)}
    stops = sorted({n, *(stop for stop in early_stops if stop < n)})
    runs, records = fresh, []
    for start, stop in zip([0, *stops], stops):
        (runs, memory), recorded = filter_stage(runs, memory, start, stop)
        records.append(recorded)
    return memory, joined(records)


def observed_sum(problem: Problem, values: Array) -> Array:
    """The sum over the observed times."""
    return fold_sum(jnp.where(jnp.arange(len(values)) < problem.gaps.size, values, 0))


def in_square_blocks(series: Point) -> Point:
    """Leaves `[n, ...]` as `[√n, √n, ...]`. The last point fills the square, while time goes on."""
    size = math.isqrt(num_rows(series) - 1) + 1

    def split(leaf: Array) -> Array:
        padded = jnp.pad(leaf, [(0, -len(leaf) % size)] + [(0, 0)] * (leaf.ndim - 1), "edge")
        return padded.reshape(len(padded) // size, size, *leaf.shape[1:])

    squares = jax.tree.map(split, series)
    return squares._replace(time=jnp.arange(squares.time.size, dtype="int32").reshape(squares.time.shape))


def scan_for_gradients(
    step: Callable[[PyTree, Point], tuple[PyTree, Result]], carry: tuple[Runs, PyTree], xs: Point
) -> tuple[PyTree, Result]:
    """`lax.scan` whose reverse pass stores √n states, not n. The last carry may have been past the series' end."""
    n, step = num_rows(xs), jax.checkpoint(step, prevent_cse=False)
    runs, _ = carry
    if n * len(runs.log_mass) <= _MOST_STORED_CELLS:
        return lax.scan(step, carry, xs)
    scan_block = jax.checkpoint(lambda carry, block: lax.scan(step, carry, block), prevent_cse=False)
    carry, recorded = lax.scan(scan_block, carry, in_square_blocks(xs))
    return carry, in_time(recorded, n)


def for_each_problem(
    function: Callable[..., Result],
    problems: Problem,
    *extras: PyTree,
    blockwise: Callable[..., tuple[Result, Array]] | None = None,
    pass_back: PassBack = None,
    differentiable: Callable[..., Result] | None = None,
) -> Result:
    """`function(problem, *its extras, num_cells)` for each series, where `num_cells` is the whole batch's work.

    `blockwise(problem, *its extras, blocking)` and `pass_back` are for `map_recursions`.
    `differentiable` takes all the problems.
    """
    n = problems.x.shape[-1]

    def of_rows(rows: PyTree, _: object) -> Result:
        num_cells = num_rows(rows) * n * n

        def stepwise(row: PyTree) -> Result:
            return function(*row, num_cells)

        if blockwise is None:
            return map_series(stepwise, rows)
        return map_recursions(
            stepwise, lambda row, blocking: blockwise(*row, blocking), rows, n, pass_back=pass_back
        )

    derivative = None if differentiable is None else lambda rows, _: differentiable(*rows)
    return on_flat_batch(of_rows, problems.valid.shape, (problems, *extras), differentiable=derivative)
