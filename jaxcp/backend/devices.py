"""Spread blocks of replications over devices and hosts."""

import collections
import contextlib
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxcp.base.arrays import num_rows

Result = TypeVar("Result")

_AXIS = "blocks"
_BLOCKS_PER_CPU = 16  # enough to hide the exchange between devices
_BLOCKS_PER_GPU = 256  # a block is sized for a CPU's cache; a GPU needs many at once to be busy

# A caller's `with` block does not reach other threads, which would then compile another program.
_THREAD_SETTINGS: tuple[Any, ...] = (
    jax.enable_x64,
    jax.threefry_partitionable,
    jax.default_prng_impl,
    jax.default_matmul_precision,
    jax.numpy_rank_promotion,
    jax.numpy_dtype_promotion,
)


def flat_mesh(mesh: Mesh | None) -> Mesh:
    """The devices of `mesh` along one axis; by default, those of all processes."""
    if mesh is not None and not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}")
    return Mesh(np.array(jax.devices()) if mesh is None else mesh.devices.ravel(), (_AXIS,))


def _is_cpu(mesh: Mesh) -> bool:
    return mesh.devices.flat[0].platform == "cpu"


def blocks_per_chunk(mesh: Mesh, total: int, wanted: int | None = None) -> int:
    """How many of `total` blocks to run in one call: the same number on each device, and about `wanted` in all."""
    if wanted is not None:
        each = wanted // mesh.size
    elif _is_cpu(mesh):
        each = 1 if mesh.size == 1 else _BLOCKS_PER_CPU
    else:
        each = _BLOCKS_PER_GPU
    return mesh.size * max(1, min(each, math.ceil(total / mesh.size)))


def num_threads(mesh: Mesh) -> int:
    """How many threads keep the mesh busy. A CPU device runs one program for each thread that calls it."""
    if not _is_cpu(mesh) or mesh.size > 1:
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def on_threads(function: Callable[[int], Result], arguments: range, threads: int) -> Iterator[Result]:
    """`function` of each argument in order, with one call running ahead on each thread."""
    in_force = [(setting, setting.value) for setting in _THREAD_SETTINGS]

    def call(argument: int) -> Result:
        with contextlib.ExitStack() as contexts:
            for setting, value in in_force:
                contexts.enter_context(setting(value))
            return function(argument)

    yield from map(function, arguments[:1])  # compiles once, on the caller's thread
    pending: collections.deque[Future[Result]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for argument in arguments[1:]:
            pending.append(pool.submit(call, argument))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def scatter(mesh: Mesh, blocks: np.ndarray) -> jax.Array:
    """Deal the entries of a host array, the same in every process, out to the devices."""
    return jax.make_array_from_callback(
        blocks.shape, NamedSharding(mesh, PartitionSpec(_AXIS)), blocks.__getitem__
    )


@partial(jax.jit, static_argnames=("function", "mesh", "gather"))
def map_blocks(
    function: Callable[[Any, Any], Any], mesh: Mesh | None, shared: Any, blocks: Any, gather: bool = True
) -> Any:
    """`function(shared, block)` for each entry of `blocks`, whose length is a multiple of the mesh's.

    With `gather`, every device and so every process gets all the results.
    """
    on_cpu = jax.default_backend() == "cpu" if mesh is None else _is_cpu(mesh)
    is_spread = mesh is not None and mesh.size > 1

    def on_device(shared: Any, blocks: Any) -> Any:
        one = partial(function, shared)
        if num_rows(blocks) == 1:
            results = jax.tree.map(lambda leaf: leaf[None], one(jax.tree.map(lambda leaf: leaf[0], blocks)))
        else:
            results = lax.map(one, blocks, batch_size=None if on_cpu else _BLOCKS_PER_GPU)
        return lax.all_gather(results, _AXIS, tiled=True) if gather and is_spread else results

    if not is_spread:
        return on_device(shared, blocks)
    whole, split = PartitionSpec(), PartitionSpec(_AXIS)
    # The check would make users' own loops declare which of their carries vary by device.
    return jax.shard_map(
        on_device, mesh=mesh, in_specs=(whole, split), out_specs=whole if gather else split, check_vma=False
    )(shared, blocks)
