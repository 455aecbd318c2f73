"""Take a batch in chunks that suit a CPU's cache or a GPU's memory."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from jaxcp.backend import tuning
from jaxcp.backend.cpu.fusion import fused
from jaxcp.backend.deferred import by_platform_lazily
from jaxcp.backend.platforms import by_platform, by_platform_throughout, knowing, known_platform
from jaxcp.base.arrays import filled, num_rows

Rows = TypeVar("Rows")
Result = TypeVar("Result")


def in_chunks(function: Callable[[Rows], Result], rows: Rows, size: int) -> Result:
    """Apply `function` to `size` rows at a time, so that its working set stays small."""
    total = num_rows(rows)
    if total <= size:
        return function(rows)
    traced_once = jax.jit(function)  # for its shapes and for the loop

    def chunk_at(start: Array | int) -> Rows:
        return jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, size), rows)

    def step(index: Array, results: Result) -> Result:
        # The last chunk overlaps the one before, which spares a padded copy and a second compilation.
        start = jnp.minimum(index * size, total - size)
        write = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(write, results, traced_once(chunk_at(start)))

    blank = blank_results(traced_once.eval_shape(chunk_at(0)), rows)
    return lax.fori_loop(0, math.ceil(total / size), step, blank)


def blank_results(of_chunk: Result, rows: Rows) -> Result:
    """Zeros for all of `rows`, from the shapes of a chunk's results."""
    like = jax.tree.leaves(rows)[0]
    return jax.tree.map(lambda part: filled(like, 0, (len(like), *part.shape[1:]), part.dtype), of_chunk)


def in_cached_chunks(
    function: Callable[[Rows], Result], rows: Rows, points_each: int, *, as_tables: bool = False
) -> Result:
    """`in_chunks` for a statistic, of a size that a CPU's cache or a GPU's memory holds.

    `as_tables` is for a function whose tight loops pass many times over each row's `points_each` values.
    """

    def in_chunks_of(points: int) -> Callable[[Rows], Result]:
        return partial(in_chunks, function, size=_even_chunk_size(num_rows(rows), points // points_each))

    on_cpu = (
        fused(in_chunks_of(tuning.CPU_TABLE_POINTS))
        if as_tables
        else in_chunks_of(tuning.CPU_STATISTIC_POINTS)
    )
    return by_platform_throughout(rows, cpu=on_cpu, gpu=in_chunks_of(tuning.GPU_TABLE_POINTS))


def sum_over(function: Callable[[Rows], Array], cases: Rows, zeros: Array, points_each: int) -> Array:
    """The sum of `function` over `cases`: in turn on a CPU, and on a GPU as many at once as its memory holds."""

    def in_turn(cases: Rows) -> Array:
        return lax.scan(lambda total, case: (total + function(case), None), zeros, cases)[0]

    def side_by_side(cases: Rows) -> Array:
        return vmap_in_chunks(function, cases, points_each).sum(0, dtype=zeros.dtype)

    return by_platform(cases, cpu=in_turn, gpu=side_by_side)


def gpu_chunk_size(total: int, points_each: int) -> int:
    """How many of `total` rows a GPU takes at once, in chunks of about one size."""
    return _even_chunk_size(total, tuning.GPU_CHUNK_POINTS // max(tuning.ARRAYS_ALIVE * points_each, 1))


def blocks_at_once(num_blocks: int) -> int:
    """How many blocks of a long series to take side by side: all, or as many as a CPU's cache holds."""
    if known_platform.value != "cpu":
        return num_blocks
    return _even_chunk_size(num_blocks, tuning.LANES, tuning.NARROWEST_VECTOR)


def _even_chunk_size(total: int, most: int, multiple: int = 1) -> int:
    """The last chunk overlaps the one before, so uneven ones could double the work."""
    num_chunks = math.ceil(total / max(most, 1))
    return multiple * math.ceil(total / max(num_chunks, 1) / multiple)


def vmap_in_chunks(function: Callable[[Rows], Result], rows: Rows, points_each: int) -> Result:
    """`vmap`, in chunks that a GPU's memory holds."""
    return in_chunks(jax.vmap(function), rows, gpu_chunk_size(num_rows(rows), points_each))


def in_search_chunks(search: Callable[[Rows, PyTree], Result], rows: Rows, shared: PyTree, n: int) -> Result:
    """`search(rows, shared)` on series of `n` points. It must get every traced value through its arguments.

    The platform is known inside it, and a GPU's program is traced only when it is compiled.
    """

    def in_chunks_of(size: int, arguments: tuple[Rows, PyTree]) -> Result:
        rows, shared = arguments
        return in_chunks(lambda chunk: search(chunk, shared), rows, size)

    most_on_cpu = tuning.LANES * math.ceil(tuning.CPU_SEARCH_POINTS / tuning.LANES / max(n, 1))
    cpu_size = _even_chunk_size(num_rows(rows), most_on_cpu, tuning.NARROWEST_VECTOR)
    gpu_size = _even_chunk_size(num_rows(rows), tuning.GPU_SEARCH_POINTS // max(n, 1))
    return by_platform_lazily(
        (rows, shared),
        cpu=knowing("cpu", partial(in_chunks_of, cpu_size)),
        gpu=knowing("gpu", partial(in_chunks_of, gpu_size)),
    )
