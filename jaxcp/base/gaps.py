"""Move a series' observed points to the front, and results back to where those points were."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxcp.base.arrays import counter_type, suffix_sums, take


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

    def pack(self, values: Array, fill: float) -> Array:
        """The observed entries of the last axis, followed by `fill`."""
        target = jnp.where(self.observed, self.rank, len(self.rank))
        return (
            jnp.full_like(values, fill).at[..., target].set(values, mode="drop", wrap_negative_indices=False)
        )

    def unpack(self, packed: Array, fill: float) -> Array:
        """The inverse of `pack`."""
        return jnp.where(self.observed, take(packed, (..., self.rank)), fill)

    def index_of(self, place: Array) -> Array:
        """Where the point is that `pack` moves to `place`."""
        return jnp.sum(self.rank + self.observed <= place, dtype="int32")

    def unpack_holding(self, packed: Array, before: Array | float) -> Array:
        """`unpack`, with each gap repeating the entry before it."""
        last = self.rank - 1 + self.observed
        return jnp.where(last >= 0, packed[..., last], before)


def pack_rows(rows: Array, fill: float) -> tuple[Gaps, Array]:
    """Each row's gaps and its packed values. A batch with nothing missing is not moved."""

    def gapped(y: Array) -> tuple[Gaps, Array]:
        gaps = Gaps.of(y)
        return gaps, gaps.pack(y, fill)

    def whole(y: Array) -> tuple[Gaps, Array]:
        zeros = jnp.zeros_like(y, "int32", y.shape[-1:])
        return Gaps(zeros == 0, zeros + jnp.arange(len(zeros), dtype="int32"), zeros[0] + len(zeros)), y

    return lax.cond(jnp.isnan(rows).any(), jax.vmap(gapped), jax.vmap(whole), rows)


def unpack_rows(gaps: Gaps, packed: Array, fill: float) -> Array:
    """The inverse of `pack_rows`."""
    unpack = jax.vmap(lambda gaps, row: gaps.unpack(row, fill))
    return lax.cond(gaps.observed.all(), lambda _, packed: packed, unpack, gaps, packed)


def packed_times(gaps: Gaps, dtype: DTypeLike) -> Array:
    """For each row of a batch, the index of each packed point, and then the length."""
    n = gaps.rank.shape[-1]
    time = (jnp.arange(n, dtype="int32") + jnp.zeros_like(gaps.rank)).astype(dtype)
    pack = jax.vmap(lambda gaps, row: gaps.pack(row, n))
    return lax.cond(gaps.observed.all(), lambda _, time: time, pack, gaps, time)
