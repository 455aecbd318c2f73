"""Add up a stage's outcomes on the GPU that made them, so that the host need not touch each replication."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from jaxcp.backend import devices
from jaxcp.base.arrays import merge_leading_axes
from jaxcp.simulation import rates
from jaxcp.simulation.checkpoint import Outcomes, Totals


class Chunk(NamedTuple):
    """Some blocks of replications, on a device that may still be simulating them."""

    blocks: dict[str, Array]  # [blocks, size, ...]
    first: int  # the index of the first replication there
    start: int  # and the range of those that are wanted
    stop: int

    def read(self) -> tuple[int, Outcomes]:
        """The first wanted index, and the wanted outcomes on the host."""
        wanted = slice(self.start - self.first, self.stop - self.first)
        on_host = jax.tree.map(np.asarray, self.blocks)
        return self.start, jax.tree.map(lambda array: merge_leading_axes(array, 2)[wanted], on_host)

    def rows(self) -> tuple[dict[str, Array], Array, Array]:
        """Inside `jit`: each replication's outcomes, its index, and whether it is wanted."""
        outcomes = {name: merge_leading_axes(array, 2) for name, array in self.blocks.items()}
        index = self.first + jnp.arange(self.size, dtype="int32")
        return outcomes, index, (index >= self.start) & (index < self.stop)

    @property
    def size(self) -> int:
        """How many replications it holds, wanted or not."""
        return math.prod(next(iter(self.blocks.values())).shape[:2])


class Tally(Protocol):
    """Brings a stage's totals up to date."""

    def add(self, chunk: Chunk) -> None:
        """Start on this chunk, and wait for the one before, so that the device always has work."""

    def settle(self) -> None:
        """Make the totals hold all chunks so far."""


class Summed:
    """A tally for which a few numbers stand for a chunk."""

    def __init__(
        self,
        reduce: Callable[..., PyTree],
        merge: Callable[[Totals, PyTree], None],
        totals: Totals,
        *options: PyTree,
    ) -> None:
        """`reduce(*options, outcomes, is_wanted)` runs on the device, and `merge` takes its result."""
        self._reduce, self._merge = partial(_reduced, reduce, options), partial(merge, totals)
        self._unread: PyTree = None

    def add(self, chunk: Chunk) -> None:
        with jax.enable_x64(True):  # as on the host
            reduced = jax.copy_to_host_async(self._reduce(_local(chunk)))
        self.settle()
        self._unread = reduced

    def settle(self) -> None:
        if self._unread is not None:
            self._merge(jax.tree.map(np.asarray, self._unread))
            self._unread = None


@partial(jax.jit, static_argnums=0)
def _reduced(reduce: Callable[..., PyTree], options: PyTree, chunk: Chunk) -> PyTree:
    outcomes, _, is_wanted = chunk.rows()
    return reduce(*options, outcomes, is_wanted)


class _Candidates(NamedTuple):
    """For each detector, null statistics that may be in its tail. An empty slot holds minus infinity."""

    values: Array
    indices: Array


class Tail:
    """A tally of each detector's largest null statistics, as `rates.absorb_tail` keeps them.

    Chunks are written behind the tail until there are as many of their values, and one sort then picks the next.
    """

    def __init__(self, alpha: float, num_nulls: int, totals: Totals) -> None:
        self._alpha, self._size, self._totals = alpha, rates.tail_size(alpha, num_nulls), totals
        self._candidates: _Candidates | None = None
        self._num_filled = 0
        self._counts = Summed(_count_valid, rates.add_counts, totals)

    def add(self, chunk: Chunk) -> None:
        if self._candidates is None:
            self._candidates = self._from_totals(chunk)
        if self._num_filled + chunk.size > self._candidates.values.shape[1]:
            self._candidates, self._num_filled = _pruned(self._candidates, self._size), self._size
        self._candidates = _written(self._candidates, self._num_filled, _local(chunk))
        self._num_filled += chunk.size
        self._counts.add(chunk)

    def settle(self) -> None:
        self._counts.settle()
        if self._candidates is not None:
            self._candidates, self._num_filled = _pruned(self._candidates, self._size), self._size
            tails = _largest(self._candidates, self._size)
            read_off = _read_off(tails, rates.level_ranks(self._alpha, self._totals["count"]))
            rates.store_tail(self._totals, *jax.device_get(tails))
            self._totals.update(jax.device_get(read_off)._asdict())

    def _from_totals(self, chunk: Chunk) -> _Candidates:
        statistic = _local(chunk).blocks["statistic"]
        num_slots = self._size + chunk.size * math.ceil(self._size / chunk.size)
        saved = [self._totals[name] for name in _Candidates._fields if name in self._totals]
        self._num_filled = num_slots if saved else self._size
        return _with_room(statistic, saved, num_slots)


def _local(chunk: Chunk) -> Chunk:
    return chunk._replace(blocks=devices.local_copy(chunk.blocks))


def _count_valid(outcomes: dict[str, Array], is_wanted: Array) -> dict[str, Array]:
    return {"count": (outcomes["valid"] & is_wanted[:, None]).sum(0)}


@partial(jax.jit, static_argnums=2, keep_unused=True)  # `statistic` also says on which device
def _with_room(statistic: Array, saved: list[Array], num_slots: int) -> _Candidates:
    shape = statistic.shape[-1], num_slots
    empty = _Candidates(jnp.full(shape, -np.inf, statistic.dtype), jnp.full(shape, -1, "int32"))
    return _put(empty, _Candidates(*saved), 0) if saved else empty


def _put(candidates: _Candidates, part: _Candidates, slot: Array | int) -> _Candidates:
    def put(whole: Array, part: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(whole, part.astype(whole.dtype), slot, 1)

    return jax.tree.map(put, candidates, part)


@partial(jax.jit, donate_argnums=0)
def _written(candidates: _Candidates, slot: Array, chunk: Chunk) -> _Candidates:
    outcomes, index, is_wanted = chunk.rows()
    is_kept = outcomes["valid"].T & is_wanted
    fresh = _Candidates(jnp.where(is_kept, outcomes["statistic"].T, -np.inf), jnp.where(is_kept, index, -1))
    return _put(candidates, fresh, slot)


@partial(jax.jit, static_argnums=1, donate_argnums=0)
def _pruned(candidates: _Candidates, size: int) -> _Candidates:
    """The `size` largest, in falling order, and then empty slots."""

    def of_one(own: _Candidates) -> _Candidates:
        negated, indices = lax.sort((-own.values, own.indices), num_keys=1)
        is_kept = jnp.arange(len(indices)) < size
        return _Candidates(jnp.where(is_kept, -negated, -np.inf), jnp.where(is_kept, indices, -1))

    return lax.map(of_one, candidates)


@partial(jax.jit, static_argnums=1)
def _largest(pruned: _Candidates, size: int) -> _Candidates:
    return jax.tree.map(lambda leaf: leaf[:, :size], pruned)


@jax.jit
def _read_off(tails: _Candidates, ranks: Array) -> rates.ReadOff:
    levels = jnp.take_along_axis(tails.values, ranks.T - 1, 1).T
    exceeding = jnp.sort(jnp.where(tails.values >= levels[1][:, None], tails.indices, -1), stable=False)

    def overlaps_with(own: Array) -> Array:
        is_shared = own[jnp.searchsorted(own, exceeding)] == exceeding
        return (is_shared & (exceeding >= 0)).sum(1, dtype="int32")

    return rates.ReadOff(levels, lax.map(overlaps_with, exceeding))
