"""Move a series' observed points to the front, and results back to where those points were."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcp.core.batching import take
from jaxcp.core.schedules import counter_type, suffix_sums


class Gaps(NamedTuple):
    """Where one series is observed."""

    observed: Array
    rank: Array  # how many points are observed before each index
    size: Array

    @classmethod
    def of(cls, values: Array) -> "Gaps":
        """From `[n]` or `[channels, n]`. A time is missing if any channel is."""
        observed = ~jnp.isnan(jnp.atleast_2d(values)).any(0)
        remaining = suffix_sums(observed.astype(counter_type(observed))).astype("int32")
        size = remaining[:1].sum(dtype="int32")
        return cls(observed, size - remaining, size)

    def pack(self, values: Array, fill: Any) -> Array:
        """The observed entries of the last axis, followed by `fill`."""
        target = jnp.where(self.observed, self.rank, len(self.rank))
        return (
            jnp.full_like(values, fill).at[..., target].set(values, mode="drop", wrap_negative_indices=False)
        )

    def unpack(self, packed: Array, fill: Any) -> Array:
        """The inverse of `pack`."""
        return jnp.where(self.observed, take(packed, (..., self.rank)), fill)

    def unpack_holding(self, packed: Array, before: Any) -> Array:
        """`unpack`, with each gap repeating the entry before it."""
        last = self.rank - 1 + self.observed
        return jnp.where(last >= 0, packed[..., last], before)


def trace_back(size: Array, starts: Array) -> Array:
    """The changes among the first `size` points, where `starts[t]` begins the segment that stops at t."""

    def step(start: Array, point: tuple[Array, Array]) -> tuple[Array, Array]:
        time, begins = point
        start = jnp.where(time == start - 1, begins, start)
        return start, (time == start) & (time > 0) & (time < size)

    times = jnp.arange(len(starts), dtype="int32")
    return lax.scan(step, size + jnp.zeros_like(starts[0]), (times, starts), reverse=True)[1]
