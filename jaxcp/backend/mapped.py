"""Control flow that stays cheap under `vmap`, which would run every branch and give each loop many counters."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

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
