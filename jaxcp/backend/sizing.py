"""How many blocks of replications a GPU takes in one call: what its memory holds, and what ends soon."""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jaxtyping import PyTree

from jaxcp.backend import devices, tuning
from jaxcp.backend.chunks import in_chunks
from jaxcp.backend.platforms import by_platform
from jaxcp.backend.snapshots import fingerprint_of

Simulate = Callable[[devices.MapBlocks, Array], PyTree]  # (how to map blocks, their indices) -> outcomes

_UNKNOWN_MEMORY = 2**33  # bytes, for a device that does not tell
_BYTES_A_VALUE = 4
_OUTCOME_COPIES = 4  # reducing outcomes widens them to float64
_OPEN_LOOP_TRIPS = 32  # a guess


def blocks_per_chunk(
    mesh: Mesh, simulate: Simulate, total: int, block_size: int, wanted: int | None = None
) -> int:
    """How many of `total` blocks to run in one call: the same number on each device, and about `wanted` in all."""
    needed = math.ceil(total / mesh.size)
    most = None if wanted is None else max(1, wanted // mesh.size)
    if devices.is_gpu(mesh):
        return mesh.size * _blocks_per_gpu(mesh, simulate, block_size, needed, most)
    usual = 1 if mesh.size == 1 else tuning.BLOCKS_PER_CPU
    return mesh.size * min(most or usual, needed)


def _blocks_per_gpu(mesh: Mesh, simulate: Simulate, block_size: int, needed: int, most: int | None) -> int:
    allowed = int(tuning.GPU_MEMORY_SHARE * _memory_of(mesh))
    one_block = jax.make_jaxpr(partial(simulate, devices.mapper(None)))(np.zeros(1, devices.INDEX))
    most = most or _brief_count(mesh, one_block, block_size)
    # Compiling tries kernels out on the card, so even the first size must be about right.
    bytes_each = tuning.ARRAYS_ALIVE * _BYTES_A_VALUE * fingerprint_of(one_block).largest_array
    count = _in_whole_rounds(needed, min(most, _power_of_two(allowed / bytes_each)))
    while count > 1 and (used := bytes_used(mesh, simulate, count * mesh.size)) > allowed:
        count = _power_of_two(count * allowed / used)
    return count


def bytes_used(mesh: Mesh, simulate: Simulate, count: int) -> int:
    """On each device, by a chunk of `count` blocks. This compiles its programs, and runs none."""
    scratch, results = [], []

    def rehearse(
        function: Callable[..., PyTree], shared: PyTree, blocks: PyTree, gather: bool = True
    ) -> PyTree:
        compiled = devices.map_on_gpus.lower(function, mesh, shared, blocks, gather=gather).compile()
        if (sizes := compiled.memory_analysis()) is not None:
            scratch.append(sizes.temp_size_in_bytes)
            results.append(sizes.output_size_in_bytes * (_OUTCOME_COPIES if gather else 1))
        return compiled.out_info

    indices: Any = jax.ShapeDtypeStruct((count,), devices.INDEX, sharding=devices.dealt_out(mesh))
    simulate(rehearse, indices)
    return max(scratch, default=0) + sum(results)


def is_oversized(largest_array: int) -> bool:
    """Whether one block with such an array may be too much for a card."""
    return largest_array > tuning.GPU_CHUNK_POINTS


def in_pieces(function: Callable[[Array], PyTree], block: Array, points_each: int) -> PyTree:
    """`function` of a block of series. A GPU takes an oversized one a few series at a time."""
    if not is_oversized(len(block) * points_each):
        return function(block)
    size = _power_of_two(tuning.GPU_CHUNK_POINTS / points_each)
    return by_platform(block, cpu=function, gpu=partial(in_chunks, function, size=size))


@functools.cache
def _memory_of(mesh: Mesh) -> int:
    """The least of any device, in bytes. All processes must come to the same chunks."""
    limits = [
        (device.memory_stats() or {}).get("bytes_limit", _UNKNOWN_MEMORY) for device in mesh.local_devices
    ]
    if not mesh.is_multi_process:
        return min(limits)
    return int(multihost_utils.process_allgather(np.float32(min(limits))).min())


def _brief_count(mesh: Mesh, one_block: Any, block_size: int) -> int:
    """Enough blocks to fill a GPU, and more if they are so light that it would wait for the host."""
    brief = min(tuning.GPU_BRIEF_WORK // _work(one_block), tuning.GPU_MOST_REPS // (block_size * mesh.size))
    return max(tuning.BLOCKS_PER_GPU, brief)


def _in_whole_rounds(needed: int, most: int) -> int:
    """A program takes its blocks in rounds, and would compile a last, shorter one separately."""
    width = tuning.BLOCKS_PER_GPU
    if min(needed, most) <= width:
        return min(needed, most)
    num_rounds = math.ceil(needed / width)
    num_chunks = math.ceil(num_rounds / (most // width))
    return width * math.ceil(num_rounds / num_chunks)


def _power_of_two(limit: float) -> int:
    """The largest within `limit`, or 1."""
    return 2 ** int(math.log2(max(limit, 1)))


def _work(jaxpr: Any) -> int:
    """About how many values a trace computes, on the costlier side of each branch."""
    total = 1
    for equation in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        inner = [_work(part) for part in jax.tree.leaves(equation.params) if hasattr(part, "eqns")]
        if not inner:
            total += sum(getattr(result.aval, "size", 1) for result in equation.outvars)
        elif equation.primitive.name == "while":
            total += _OPEN_LOOP_TRIPS * sum(inner)
        else:
            total += equation.params.get("length", 1) * max(inner)
    return total
