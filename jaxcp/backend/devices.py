"""Spread blocks of replications over devices and hosts."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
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
from jaxcp.backend.chunks import gpu_chunk_size
from jaxcp.backend.compiling import is_outermost, num_cores, program, running_at_once
from jaxcp.backend.cpu.fusion import is_fusing
from jaxcp.backend.platforms import by_platform, known_platform
from jaxcp.base.arrays import num_rows

Result = TypeVar("Result")
MapBlocks = Callable[..., PyTree]  # `map_blocks` with its mesh given

INDEX = np.uint32  # of a block or a replication

_AXIS = "blocks"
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
    has_choice = "cpu" in backends() and len(backends()) > 1
    if has_choice and num_values <= tuning.SMALL_JOB and jax.default_device.value is None:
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


def is_gpu(mesh: Mesh) -> bool:
    """Whether outcomes should be reduced where they are, since the host could not keep up with them."""
    return not _is_cpu(mesh)


def describe_tracing(mesh: Mesh) -> str:
    """All outside jaxcp's source that shapes a trace or its draws on these devices."""
    facts = [f"JAX {jax.__version__} on {mesh.devices.flat[0].platform}"]
    if is_fusing():
        facts.append("fusing")
    with running_at_once():
        if known_platform.value is None:  # as for a mesh of CPUs in a process that also has a GPU
            facts.append("traced for any platform")
    return ", ".join(facts)


def replications_side_by_side(largest_array: int) -> int:
    """How many replications can run at once with their largest array still in the cache."""
    fitting = max(1, tuning.SWEEP_BLOCK_ELEMENTS // largest_array)
    return min(tuning.WIDEST_SWEEP_BLOCK, 2 ** int(math.log2(fitting)))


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


def one_ahead(started: Iterable[Result]) -> Iterator[Result]:
    """Each item once the next has been started, so that a device works on that while the host reads this."""
    waiting: list[Result] = []
    for item in started:
        yield from waiting
        waiting = [item]
    yield from waiting


def dealt_out(mesh: Mesh) -> NamedSharding:
    """An equal share of the blocks for each device."""
    return NamedSharding(mesh, PartitionSpec(_AXIS))


def scatter(mesh: Mesh, blocks: np.ndarray) -> jax.Array:
    """Deal the entries of a host array, the same in every process, out to the devices."""
    return jax.make_array_from_callback(blocks.shape, dealt_out(mesh), blocks.__getitem__)


def local_copy(gathered: PyTree) -> PyTree:
    """That of one of this process's devices. Work on it need not keep step with other processes."""
    return jax.tree.map(lambda array: array.addressable_data(0), gathered)


def _map_blocks(
    function: Callable[[PyTree, PyTree], Result],
    mesh: Mesh | None,
    shared: PyTree,
    blocks: PyTree,
    gather: bool = True,
    width: int | None = None,
) -> Result:
    """`function(shared, block)` for each entry of `blocks`, whose length is a multiple of the mesh's.

    With `gather`, every device and so every process gets all the results. A GPU takes `width` blocks at once.
    """
    is_spread = mesh is not None and mesh.size > 1

    def on_device(shared: PyTree, blocks: PyTree) -> Result:
        one = partial(function, shared)
        in_turn = partial(lax.map, one)
        side_by_side = partial(lax.map, one, batch_size=width or tuning.BLOCKS_PER_GPU)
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


_STATIC = "function", "mesh", "gather", "width"
map_blocks = program(_map_blocks, static=_STATIC)
map_on_gpus = jax.jit(
    _map_blocks, static_argnames=_STATIC
)  # which can be compiled ahead, to learn its scratch


def mapper(mesh: Mesh | None) -> MapBlocks:
    """`map_blocks` on these devices."""
    mapping = map_on_gpus if mesh is not None and is_gpu(mesh) else map_blocks
    return lambda function, shared, blocks, gather=True: mapping(
        function, mesh, shared, blocks, gather=gather
    )


def gpu_width(largest_array: int) -> int:
    """How many blocks with such an array to take at once, where the card and the scratch are not known."""
    return gpu_chunk_size(tuning.BLOCKS_PER_GPU, largest_array)


def is_inside_a_transformation() -> bool:
    """Whether JAX is tracing, so that work can't be sent to other threads and gathered on the host."""
    return not is_outermost() or not get_abstract_mesh().empty
