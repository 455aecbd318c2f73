"""From the choices of a recursion over segments to a mask of changes."""

import jax.numpy as jnp
from jax import Array

from jaxcp.backend.loops import long_scan


def trace_back(size: Array, starts: Array) -> Array:
    """The changes among the first `size` points, where `starts[t]` begins the segment that stops at t."""

    def step_back(start: Array, point: tuple[Array, Array]) -> tuple[Array, Array]:
        time, own_start = point
        ends_a_segment = time == start - 1
        start = jnp.where(ends_a_segment, own_start, start)
        return start, (time == start) & (time > 0) & (time < size)

    times = jnp.arange(len(starts), dtype="int32")
    _, is_change = long_scan(step_back, size + jnp.zeros_like(starts[0]), (times, starts), reverse=True)
    return is_change
