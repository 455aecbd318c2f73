"""Spread blocks of replications over devices and hosts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxcp.core.batching import num_rows

_AXIS = "blocks"
BLOCKS_PER_GPU = 256  # a block is sized for a CPU's cache; a GPU needs many at once to be busy


def flat_mesh(mesh: Mesh | None) -> Mesh:
    """The devices of `mesh` along one axis; by default, those of all processes."""
    if mesh is not None and not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}")
    return Mesh(np.array(jax.devices()) if mesh is None else mesh.devices.ravel(), (_AXIS,))


def is_cpu(mesh: Mesh) -> bool:
    """Whether the devices are CPUs."""
    return mesh.devices.flat[0].platform == "cpu"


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
    on_cpu = jax.default_backend() == "cpu" if mesh is None else is_cpu(mesh)
    is_spread = mesh is not None and mesh.size > 1

    def on_device(shared: Any, blocks: Any) -> Any:
        one = partial(function, shared)
        if num_rows(blocks) == 1:
            results = jax.tree.map(lambda leaf: leaf[None], one(jax.tree.map(lambda leaf: leaf[0], blocks)))
        else:
            results = lax.map(one, blocks, batch_size=None if on_cpu else BLOCKS_PER_GPU)
        return lax.all_gather(results, _AXIS, tiled=True) if gather and is_spread else results

    if not is_spread:
        return on_device(shared, blocks)
    whole, split = PartitionSpec(), PartitionSpec(_AXIS)
    # The check would make users' own loops declare which of their carries vary by device.
    return jax.shard_map(
        on_device, mesh=mesh, in_specs=(whole, split), out_specs=whole if gather else split, check_vma=False
    )(shared, blocks)
