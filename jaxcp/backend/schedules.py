"""Ways to pass over time, so that each formula is written once.

A kernel is a function `(schedule, y, shared)` with time first in `y`. It states its sums and maxima through the
schedule, which is `Sequential` on a CPU, `Striped` for a long series there, `Blocked` on a GPU, and `Parallel`
under `grad`.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from jaxcp.backend import tuning, walks
from jaxcp.backend.batching import on_flat_batch
from jaxcp.backend.chunks import in_chunks
from jaxcp.backend.cpu.fusion import fused
from jaxcp.backend.cpu.sequential import Sequential
from jaxcp.backend.cpu.striped import Striped, as_stripes
from jaxcp.backend.gpu.blocked import Blocked
from jaxcp.backend.parallel import Parallel
from jaxcp.backend.platforms import by_platform
from jaxcp.backend.reductions import Score, Terms
from jaxcp.base.arrays import at_least

_LONGEST_STRIPED = 2**24  # its counts are floats

Result = TypeVar("Result")
Schedule = type[Sequential] | type[Parallel]
Kernel = Callable[[Schedule, Array, PyTree], Result]


def run_kernel(
    kernel: Kernel[Result],
    y: Array,
    shared: PyTree = (),
    *,
    by_sorting: Callable[[Array], Result] | None = None,
) -> Result:
    """Run `kernel` on each series of `y[..., n]`, with the schedule that suits the platform and the size.

    `by_sorting` gives the same for one series. A GPU sorts sooner than it makes a kernel's many passes.
    """

    def on_gpu(rows: Array, shared: PyTree) -> Result:
        return _each(Blocked, kernel, rows, shared) if by_sorting is None else jax.vmap(by_sorting)(rows)

    y, parallel = at_least(1, y), partial(_each, Parallel, kernel)
    on_rows = partial(by_platform, cpu=partial(_on_cpu, kernel), gpu=on_gpu)
    differentiable = parallel if by_sorting is None else partial(by_platform, cpu=parallel, gpu=on_gpu)
    return on_flat_batch(on_rows, y.shape[:-1], y, shared, differentiable=differentiable)


def _each(schedule: Schedule, kernel: Kernel[Result], rows: Array, shared: PyTree) -> Result:
    return jax.vmap(lambda series: kernel(schedule, series, shared))(rows)


def _in_lanes(kernel: Kernel[Result], rows: Array, shared: PyTree) -> Result:
    # Missing values change no answer. These spare the unrolled loops a remainder, and fill the lanes.
    count, n = rows.shape
    spare_lanes = max(tuning.FEWEST_LANES - count, 0) if count >= tuning.FEWEST_SERIES_TO_PAD else 0
    if n % tuning.CLASHING_STRIDE == 0 and count > tuning.FEWEST_SERIES_TO_PAD:
        # Rows this far apart evict each other from the cache. XLA would skip a plain copy.
        rows = lax.map(lambda row: jnp.pad(row, (0, tuning.VECTOR // 2)), rows)[:, :n]
    columns = jnp.pad(rows.T, ((0, -n % tuning.UNROLL), (0, spare_lanes)), constant_values=np.nan)

    def as_rows(result: Array) -> Array:
        has_time = result.ndim == 2
        return (result[:n].T if has_time else result)[:count]

    return jax.tree.map(as_rows, kernel(Sequential, columns, shared))


def _striped(kernel: Kernel[Result], rows: Array, shared: PyTree) -> Result:
    def of_one(series: Array) -> Result:
        results = kernel(cast(Schedule, Striped), as_stripes(series), shared)
        return jax.tree.map(lambda result: result[: len(series)] if result.ndim else result, results)

    return lax.map(of_one, rows)


def _on_cpu(kernel: Kernel[Result], rows: Array, shared: PyTree) -> Result:
    count, n = rows.shape
    longest = tuning.LONGEST_SEQUENTIAL if count >= tuning.FEWEST_SERIES_TO_PAD else tuning.LONGEST_ALONE
    if count and longest < n <= _LONGEST_STRIPED:
        return fused(partial(_striped, kernel))(rows, shared)
    if not count or n > longest:
        size = max(1, tuning.CPU_CHUNK_POINTS // n)
        return in_chunks(lambda chunk: _each(Parallel, kernel, chunk, shared), rows, size)

    def lanes_at_a_time(rows: Array, shared: PyTree) -> Result:
        return in_chunks(lambda chunk: _in_lanes(kernel, chunk, shared), rows, tuning.LANES)

    return fused(lanes_at_a_time)(rows, shared)


def best_of_columns(terms: Terms, score: Score, columns: Array, slack: float) -> tuple[Array, Array]:
    """`walks.best`, for many series that are already side by side as `[n, count]`."""
    on_cpu, on_gpu = _unrolled(partial(walks.best, terms, score, slack=slack))
    return by_platform(columns, cpu=fused(on_cpu), gpu=on_gpu)


def best_reordered(terms: Terms, score: Score, columns: Array, order: Array) -> Array:
    """The same for `walks.best_reordered`. It belongs inside `in_cached_chunks` of tables."""
    on_cpu, on_gpu = _unrolled(partial(walks.best_reordered, terms, score))
    return by_platform(columns, order, cpu=on_cpu, gpu=on_gpu)


def _unrolled(walk: Callable[..., Result]) -> tuple[Callable[..., Result], Callable[..., Result]]:
    """For a CPU, and for a GPU."""
    return partial(walk, unroll=tuning.UNROLL), partial(walk, unroll=tuning.GPU_UNROLL)
