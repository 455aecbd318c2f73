"""From the choices of a recursion over segments to a mask of changes."""

import jax.numpy as jnp
from jax import Array

from jaxcp.backend.loops import elementwise_scan
from jaxcp.base.arrays import filled


def trace_back(size: Array, starts: Array) -> Array:
    """The changes among the first `size` points, where `starts[t]` begins the segment that stops at t."""

    def step_back(carry: tuple[Array, Array], own_start: Array) -> tuple[tuple[Array, Array], Array]:
        time, start = carry
        ends_a_segment = time == start - 1
        start = jnp.where(ends_a_segment, own_start, start)
        return (time - 1, start), (time == start) & (time > 0) & (time < size)

    last_time = filled(starts, len(starts) - 1, (), "int32")
    _, is_change = elementwise_scan(
        step_back, (last_time, size + jnp.zeros_like(starts[0])), starts, reverse=True
    )
    return is_change
