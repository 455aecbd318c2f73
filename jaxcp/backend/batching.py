"""Run a function over many series, equally fast for a batch and under `vmap`.

`rows` is a pytree whose leaves have one entry a series on axis 0, as those of the results have.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import PyTree

from jaxcp.backend import tuning
from jaxcp.backend.chunks import in_chunks, vmap_in_chunks
from jaxcp.backend.cpu.fusion import fused
from jaxcp.backend.entry import standard_promotion
from jaxcp.backend.platforms import by_platform, by_platform_throughout
from jaxcp.backend.snapshots import fingerprint_of
from jaxcp.base.arrays import at, merge_leading_axes, num_rows
from jaxcp.base.types import Shape

Rows = TypeVar("Rows")
Result = TypeVar("Result")
RowFunction = Callable[[PyTree, PyTree], Result]  # (rows, what all of them share) -> results


def sharded_like(series: Array, batch_ndim: int, value: Array) -> Array:
    """`value`, whose leading axes are the batch's, split over devices as the batch of `series` is."""
    zeros = jnp.zeros_like(series.sum(range(batch_ndim, series.ndim)), value.dtype)
    return value + lax.expand_dims(zeros, range(batch_ndim, value.ndim))


def map_series(
    function: Callable[[Rows], Result],
    rows: Rows,
    *,
    points_each: int | None = None,
    has_own_loops: bool = False,
) -> Result:
    """`function` of each row: in turn on a CPU, and side by side on a GPU.

    Args:
        function: Of one row.
        rows: The series.
        points_each: The size of one row's largest arrays, if the whole batch's might not fit in memory.
        has_own_loops: The function or its caller already marks its loops, so this one is left as it is.
    """
    function = jax.jit(function)  # traced once for both platforms
    side_by_side: Callable[[Rows], Result] = jax.vmap(function)
    if points_each is not None:
        side_by_side = partial(vmap_in_chunks, function, points_each=points_each)
    in_turn = partial(lax.map, function)
    return by_platform(rows, cpu=in_turn if has_own_loops else fused(in_turn), gpu=side_by_side)


def map_streams(function: Callable[[Rows], Result], rows: Rows, *, has_scalar_state: bool) -> Result:
    """`map_series` for a loop over time. Where each step is scalar, a CPU fills its lanes with streams."""
    side_by_side = jax.vmap(function)
    if has_scalar_state and num_rows(rows) >= tuning.FEWEST_LANES:
        on_cpu = partial(in_chunks, side_by_side, size=tuning.LANES)
        return by_platform(rows, cpu=fused(on_cpu), gpu=side_by_side)
    return map_series(function, rows)


def on_flat_batch(
    function: RowFunction[Result],
    batch_shape: Shape,
    series: PyTree,
    shared: PyTree = (),
    *,
    differentiable: RowFunction[Result] | None = None,
    fold_vmap: bool = True,
) -> Result:
    """Call `function(rows, shared)` with the axes `batch_shape` of `series` as one, and restore them.

    With `fold_vmap`, the axes of any enclosing `vmap` join the rows too. `function` must then get every traced
    value through its arguments, and derivatives come from `differentiable`, which computes the same results;
    without it they are zero.
    """
    if not fold_vmap:
        return _on_each_device(function, batch_shape, series, shared)
    folding = _folding_vmap(function)
    if differentiable is None:
        return _on_each_device(folding, batch_shape, *lax.stop_gradient((series, shared)))
    with_derivative = jax.custom_jvp(lambda rows, shared: folding(rows, shared))

    # JAX may call this rule, and that of `vmap`, long after the entry point has returned.
    @with_derivative.defjvp
    @standard_promotion()
    def derivative(primals: PyTree, tangents: PyTree) -> tuple[Result, Result]:
        return jax.jvp(differentiable, primals, tangents)

    return _on_each_device(with_derivative, batch_shape, series, shared)


def _on_each_device(
    function: RowFunction[Result], batch_shape: Shape, series: PyTree, shared: PyTree
) -> Result:
    batch_ndim = len(batch_shape)
    sharding = jax.typeof(jax.tree.leaves(series)[0]).sharding
    split = PartitionSpec(*tuple(sharding.spec)[:batch_ndim])

    def on_device(series: PyTree, shared: PyTree) -> Result:
        local_shape = jax.tree.leaves(series)[0].shape[:batch_ndim]
        rows = jax.tree.map(lambda leaf: merge_leading_axes(leaf, batch_ndim), series)
        return jax.tree.map(lambda leaf: leaf.reshape(local_shape + leaf.shape[1:]), function(rows, shared))

    if not any(tuple(split)):
        return on_device(series, shared)
    # The batch is explicitly sharded, so each device takes its own series.
    series = jax.sharding.reshard(series, NamedSharding(sharding.mesh, split))
    return jax.shard_map(
        on_device, mesh=sharding.mesh, in_specs=(split, PartitionSpec()), out_specs=split, check_vma=False
    )(series, shared)


def _folding_vmap(function: RowFunction[Result]) -> RowFunction[Result]:
    folding = custom_vmap(lambda rows, shared: function(rows, shared))

    @folding.def_vmap
    @standard_promotion()
    def fold(size: int, is_mapped: PyTree, rows: PyTree, shared: PyTree) -> tuple[Result, PyTree]:
        rows_mapped, shared_mapped = is_mapped
        if any(jax.tree.leaves(shared_mapped)):
            results = _map_with_own_options(folding, function, size, (rows, shared), is_mapped)
        else:
            rows = jax.tree.map(
                lambda leaf, mapped: leaf if mapped else lax.broadcast(leaf, (size,)), rows, rows_mapped
            )
            inner_size = jax.tree.leaves(rows)[0].shape[1]
            results = folding(jax.tree.map(lambda leaf: merge_leading_axes(leaf, 2), rows), shared)
            results = jax.tree.map(lambda leaf: leaf.reshape(size, inner_size, *leaf.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    return folding


def _map_with_own_options(
    folding: RowFunction[Result],
    function: RowFunction[Result],
    size: int,
    arguments: PyTree,
    is_mapped: PyTree,
) -> Result:
    """Where each call has its own key, say, so that its rows can't join the others'."""

    def call(function: RowFunction[Result], index: Array) -> Result:
        own = jax.tree.map(
            lambda leaf, mapped: at(leaf, index) if mapped else leaf, arguments, tuple(is_mapped)
        )
        return function(*own)

    def side_by_side(indices: Array) -> Result:
        each = jax.jit(partial(call, function))
        one = each.trace(jax.ShapeDtypeStruct((), indices.dtype))
        return vmap_in_chunks(each, indices, fingerprint_of(one.jaxpr).largest_array)

    return by_platform_throughout(
        jnp.arange(size), cpu=partial(lax.map, partial(call, folding)), gpu=side_by_side
    )
