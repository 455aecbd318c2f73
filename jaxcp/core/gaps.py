"""Move a series' observed points to the front, and results back to where those points were."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcp.core.schedules import counter_type, suffix_sums


class Gaps(NamedTuple):
    """Where one series is observed."""

    observed: Array
    rank: Array  # how many points are observed before each index
    size: Array

    @classmethod
    def of(cls, observed: Array) -> "Gaps":
        remaining = suffix_sums(observed.astype(counter_type(observed))).astype("int32")
        return cls(observed, remaining[0] - remaining, remaining[0])

    def pack(self, values: Array, fill: Any) -> Array:
        """The observed entries of the last axis, followed by `fill`."""
        target = jnp.where(self.observed, self.rank, len(self.rank))
        return jnp.full_like(values, fill).at[..., target].set(values, mode="drop")

    def unpack(self, packed: Array, fill: Any) -> Array:
        """The inverse of `pack`."""
        return jnp.where(self.observed, packed[..., self.rank], fill)

    def unpack_holding(self, packed: Array, before: Any) -> Array:
        """`unpack`, with each gap repeating the entry before it."""
        last = self.rank - 1 + self.observed
        return jnp.where(last >= 0, packed[..., last], before)
