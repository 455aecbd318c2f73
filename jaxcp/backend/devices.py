"""Spread blocks of replications over devices and hosts."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.extend.backend import backends
from jax.sharding import Mesh, NamedSharding, PartitionSpec, get_abstract_mesh
from jaxtyping import PyTree

from jaxcp.backend import tuning
from jaxcp.backend.compiling import is_outermost, num_cores, program
from jaxcp.backend.cpu.fusion import is_fusing
from jaxcp.backend.platforms import by_platform
from jaxcp.base.arrays import num_rows

Result = TypeVar("Result")

_AXIS = "blocks"
_SMALL_JOB = 2**20  # values, which a CPU finishes in less time than a GPU's program takes to compile
# A caller's `with` block does not reach other threads, which would then compile another program.
_THREAD_SETTINGS: tuple[Any, ...] = (
    jax.enable_x64,
    jax.threefry_partitionable,
    jax.default_prng_impl,
    jax.default_matmul_precision,
    jax.numpy_rank_promotion,
    jax.numpy_dtype_promotion,
)


@contextlib.contextmanager
def device_for(num_values: int) -> Iterator[None]:
    """Make the CPU the default device for a small job, unless the user has chosen one."""
    is_free_to_move = jax.default_device.value is None and jax.default_backend() != "cpu"
    if is_free_to_move and num_values <= _SMALL_JOB and "cpu" in backends():
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            yield
    else:
        yield


def flat_mesh(mesh: Mesh | None) -> Mesh:
    """The devices of `mesh` along one axis; by default, those of all processes."""
    if mesh is not None and not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}")
    return Mesh(np.array(jax.devices()) if mesh is None else mesh.devices.ravel(), (_AXIS,))


def _is_cpu(mesh: Mesh) -> bool:
    return mesh.devices.flat[0].platform == "cpu"


def describe_tracing(mesh: Mesh) -> str:
    """All outside jaxcp's source that shapes a trace or its draws on these devices."""
    return f"JAX {jax.__version__} on {mesh.devices.flat[0].platform}{', fusing' if is_fusing() else ''}"


def replications_side_by_side(largest_array: int) -> int:
    """How many replications can run at once with their largest array still in the cache."""
    fitting = max(1, tuning.SWEEP_BLOCK_ELEMENTS // largest_array)
    return min(tuning.WIDEST_SWEEP_BLOCK, 2 ** int(math.log2(fitting)))


def blocks_per_chunk(mesh: Mesh, total: int, wanted: int | None = None) -> int:
    """How many of `total` blocks to run in one call: the same number on each device, and about `wanted` in all."""
    if wanted is not None:
        each = wanted // mesh.size
    elif _is_cpu(mesh):
        each = 1 if mesh.size == 1 else tuning.BLOCKS_PER_CPU
    else:
        each = tuning.BLOCKS_PER_GPU
    return mesh.size * max(1, min(each, math.ceil(total / mesh.size)))


def num_threads(mesh: Mesh) -> int:
    """How many threads keep the mesh busy. A CPU device runs one program for each thread that calls it."""
    return num_cores() if _is_cpu(mesh) and mesh.size == 1 else 1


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


@partial(program, static=("function", "mesh", "gather"))
def map_blocks(
    function: Callable[[PyTree, PyTree], Result],
    mesh: Mesh | None,
    shared: PyTree,
    blocks: PyTree,
    gather: bool = True,
) -> Result:
    """`function(shared, block)` for each entry of `blocks`, whose length is a multiple of the mesh's.

    With `gather`, every device and so every process gets all the results.
    """
    is_spread = mesh is not None and mesh.size > 1

    def on_device(shared: PyTree, blocks: PyTree) -> Result:
        one = partial(function, shared)
        in_turn, side_by_side = partial(lax.map, one), partial(lax.map, one, batch_size=tuning.BLOCKS_PER_GPU)
        if num_rows(blocks) == 1:
            results = jax.tree.map(lambda leaf: leaf[None], one(jax.tree.map(lambda leaf: leaf[0], blocks)))
        elif mesh is None:
            results = by_platform(blocks, cpu=in_turn, gpu=side_by_side)
        else:  # the mesh says what is being compiled for, so one branch is traced
            results = in_turn(blocks) if _is_cpu(mesh) else side_by_side(blocks)
        return lax.all_gather(results, _AXIS, tiled=True) if gather and is_spread else results

    if not is_spread:
        return on_device(shared, blocks)
    whole, split = PartitionSpec(), PartitionSpec(_AXIS)
    # The check would make users' own loops declare which of their carries vary by device.
    return jax.shard_map(
        on_device, mesh=mesh, in_specs=(whole, split), out_specs=whole if gather else split, check_vma=False
    )(shared, blocks)


def is_inside_a_transformation() -> bool:
    """Whether JAX is tracing, so that work can't be sent to other threads and gathered on the host."""
    return not is_outermost() or not get_abstract_mesh().empty
