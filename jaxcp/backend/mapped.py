"""Control flow that stays cheap under `vmap`, which would run every branch and give each loop many counters."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jaxtyping import PyTree

from jaxcp.backend.batching import on_flat_batch
from jaxcp.backend.chunks import blank_results, gpu_chunk_size
from jaxcp.backend.platforms import by_platform

Result = TypeVar("Result")


@custom_vmap
def largest_mapped(count: Array) -> Array:
    """An integer itself; under `vmap`, the largest of all that are mapped, which is then not mapped."""
    return count


largest_mapped.def_vmap(lambda _, __, counts: (largest_mapped(counts.max(initial=0)), False))


def either_branch(is_first: Array, first: Callable[[], Result], second: Callable[[], Result]) -> Result:
    """`lax.cond`. On a GPU, where series run under `vmap`, a branch that none of them takes is skipped."""
    # Under `vmap` inside `shard_map`, `cond` fails on a branch's constants unless `jit` encloses them.
    first, second = jax.jit(first), jax.jit(second)

    def both() -> Result:
        return jax.tree.map(lambda a, b: jnp.where(is_first, a, b), first(), second())

    def as_needed() -> Result:
        needs_first, needs_second = (largest_mapped(flag.astype("int32")) for flag in (is_first, ~is_first))
        return lax.switch(needs_second * (1 + needs_first), [first, second, jax.jit(both)])

    return by_platform(cpu=lambda: lax.cond(is_first, first, second), gpu=as_needed)


def where_needed(
    function: Callable[[PyTree, PyTree], Result],
    row: PyTree,
    shared: PyTree,
    is_needed: Array,
    points_each: int,
) -> Result:
    """`function(row, shared)`, for a costly step in a loop that most series soon leave.

    On a GPU, where they run under `vmap`, those that need it are gathered into chunks, and the rest get zeros.
    The function must get every traced value through its arguments.
    """
    function = jax.jit(function)

    def of_rows(flagged: tuple[PyTree, Array], shared: PyTree) -> Result:
        rows, is_needed = flagged
        size = gpu_chunk_size(len(is_needed), points_each)
        order = jnp.argsort(~is_needed)

        def of_chosen(chosen: Array) -> Result:
            return jax.vmap(function, (0, None))(jax.tree.map(lambda leaf: leaf[chosen], rows), shared)

        def step(index: Array, results: Result) -> Result:
            chosen = lax.dynamic_slice_in_dim(order, index * size, size)
            return jax.tree.map(lambda whole, part: whole.at[chosen].set(part), results, of_chosen(chosen))

        zeros = blank_results(jax.eval_shape(of_chosen, order[:size]), is_needed)
        return lax.fori_loop(0, (is_needed.sum() + size - 1) // size, step, zeros) if size else zeros

    on_gpu = partial(on_flat_batch, of_rows, (), (row, is_needed), shared)
    return by_platform(cpu=partial(function, row, shared), gpu=on_gpu)
