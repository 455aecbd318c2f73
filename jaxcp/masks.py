"""The mask of one series' changes: how to trace it back from a recursion, and find one's way along it."""

import jax.numpy as jnp
from jax import Array

from jaxcp.backend.loops import elementwise_scan
from jaxcp.backend.running import running
from jaxcp.base.arrays import filled

FAR = 2**31 - 1  # the distance to a change that does not exist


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


def segment_starts(is_change: Array) -> Array:
    """For each point, the latest change up to it, or 0."""
    time = jnp.arange(len(is_change), dtype="int32")
    return running(jnp.maximum, jnp.where(is_change, time, 0))


def segment_stops(is_change: Array) -> Array:
    """For each point, the first change after it, or n."""
    n = len(is_change)
    points_left = jnp.arange(n - 1, -1, -1, dtype="int32")
    is_last = jnp.roll(is_change, -1)
    return n - running(jnp.maximum, jnp.where(is_last, points_left, 0), reverse=True)


def distances_to_change(is_change: Array) -> Array:
    """From each point to the nearest change; `FAR` if there is none."""
    n = len(is_change)
    time, start, stop = jnp.arange(n, dtype="int32"), segment_starts(is_change), segment_stops(is_change)
    back = jnp.where((start > 0) | is_change[0], time - start, FAR)
    ahead = jnp.where(stop < n, stop - time, FAR)
    return jnp.minimum(back, ahead)
