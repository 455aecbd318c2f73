"""Run a function over many series, equally fast for a batch and under `vmap`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.sharding import NamedSharding, PartitionSpec

from jaxcp.backend.cpu.fusion import fused
from jaxcp.backend.entry import standard_promotion

_LONGEST_UNBLOCKED = 8192
_BLOCK_STEPS = 512

# (rows, shared) -> results. Every leaf of `rows` and of the results has one entry a series on axis 0.
RowFunction = Callable[[Any, Any], Any]


def num_rows(rows: Any) -> int:
    """The length of the leading axis that all leaves share."""
    return jax.tree.leaves(rows)[0].shape[0]


def filled(like: Array, value: Any, shape: tuple[int, ...] = (), dtype: Any = None) -> Array:
    """A constant to start a loop with. Unlike `jnp.full`, it varies as `like` does inside `shard_map`."""
    return lax.full_like(like, value, dtype=dtype and jax.dtypes.canonicalize_dtype(dtype), shape=shape)


def at_least(n: int, y: Array) -> Array:
    """`y` with missing values added up to a length of `n`, which changes no answer."""
    if y.shape[-1] >= n:
        return y
    return jnp.concatenate([y, filled(y, jnp.nan, (*y.shape[:-1], n - y.shape[-1]))], -1)


def like_batch(series: Array, batch_ndim: int, value: Array) -> Array:
    """`value`, whose leading axes are the batch's, split over devices as the batch of `series` is."""
    zeros = jnp.zeros_like(series.sum(range(batch_ndim, series.ndim)), value.dtype)
    return value + lax.expand_dims(zeros, range(batch_ndim, value.ndim))


def at(array: Array, index: Array) -> Array:
    """`array[index]` for an index known to be in range, without the checks that slow a tight loop."""
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def take(array: Array, indices: Any) -> Array:
    """The same for an array of indices, or a tuple that ends in one."""
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def in_chunks(function: Callable[[Any], Any], rows: Any, size: int) -> Any:
    """Apply `function` to `size` rows at a time, so that its working set stays small."""
    total = num_rows(rows)
    if total <= size:
        return function(rows)
    function = jax.jit(function)  # traced once, for its shapes and for the loop
    num_chunks = math.ceil(total / size)

    def chunk_at(start: Any) -> Any:
        return jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, size), rows)

    def step(index: Array, results: Any) -> Any:
        # The last chunk overlaps the one before, which spares a padded copy and a second compilation.
        start = jnp.minimum(index * size, total - size)
        return jax.tree.map(
            lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, start, 0),
            results,
            function(chunk_at(start)),
        )

    shapes = function.eval_shape(chunk_at(0))
    like = jax.tree.leaves(rows)[0]
    empty = jax.tree.map(lambda part: filled(like, 0, (total, *part.shape[1:]), part.dtype), shapes)
    return lax.fori_loop(0, num_chunks, step, empty)


def spare_steps(n: int) -> int:
    """How many steps `long_scan` adds to `n`."""
    return 0 if n <= _LONGEST_UNBLOCKED else -n % _BLOCK_STEPS


def long_scan(step: Callable[[Any, Any], Any], carry: Any, xs: Any, *, reverse: bool = False) -> Any:
    """`lax.scan` in blocks of time, since with several cores JAX 0.12 fuses no loop that touches large arrays.

    The last carry has also been through `spare_steps` on zeros.
    """
    n = num_rows(xs)
    if n <= _LONGEST_UNBLOCKED:
        return lax.scan(step, carry, xs, reverse=reverse)
    padding = (spare_steps(n), 0) if reverse else (0, spare_steps(n))

    def split(leaf: Array) -> Array:
        padded = jnp.pad(leaf, [padding] + [(0, 0)] * (leaf.ndim - 1))
        return padded.reshape(len(padded) // _BLOCK_STEPS, _BLOCK_STEPS, *leaf.shape[1:])

    block = partial(lax.scan, step, reverse=reverse)
    carry, ys = lax.scan(block, carry, jax.tree.map(split, xs), reverse=reverse)
    return carry, jax.tree.map(lambda leaf: _merge_axes(leaf, 2)[padding[0] : padding[0] + n], ys)


def map_series(function: Callable[[Any], Any], rows: Any, *, at_once: int | None = None) -> Any:
    """`function` of each row: in turn on a CPU, and elsewhere all at once, or `at_once` rows at a time."""
    function = jax.jit(function)  # traced once for both
    together = jax.vmap(function) if at_once is None else partial(lax.map, function, batch_size=at_once)
    return lax.platform_dependent(rows, cpu=partial(lax.map, function), default=together)


def each_row(function: Callable[[Any], Any], rows: Any) -> Any:
    """`map_series`, fused."""
    return fused(partial(map_series, function))(rows)


def over_rows(function: RowFunction, batch_shape: tuple[int, ...], series: Any, shared: Any = ()) -> Any:
    """Call `function` on `series` with the axes `batch_shape` flattened into one, and restore them."""
    sharding = jax.typeof(jax.tree.leaves(series)[0]).sharding
    split = PartitionSpec(*tuple(sharding.spec)[: len(batch_shape)])

    def on_device(series: Any, shared: Any) -> Any:
        local_shape = jax.tree.leaves(series)[0].shape[: len(batch_shape)]
        results = function(jax.tree.map(lambda leaf: _merge_axes(leaf, len(local_shape)), series), shared)
        return jax.tree.map(lambda leaf: leaf.reshape(local_shape + leaf.shape[1:]), results)

    if not any(tuple(split)):
        return on_device(series, shared)
    # The batch is explicitly sharded, so each device takes its own series.
    series = jax.sharding.reshard(series, NamedSharding(sharding.mesh, split))
    return jax.shard_map(
        on_device, mesh=sharding.mesh, in_specs=(split, PartitionSpec()), out_specs=split, check_vma=False
    )(series, shared)


def on_flat_batch(
    function: RowFunction,
    batch_shape: tuple[int, ...],
    series: Any,
    shared: Any = (),
    *,
    differentiable: RowFunction | None = None,
) -> Any:
    """`over_rows`, with the axes of any enclosing `vmap` flattened into the rows as well.

    `function` must get every traced value through its arguments. Derivatives come from
    `differentiable`, which computes the same results; without it they are zero.
    """
    folding = _folding_vmap(function)
    if differentiable is None:
        return over_rows(folding, batch_shape, *lax.stop_gradient((series, shared)))
    with_derivative = jax.custom_jvp(lambda rows, shared: folding(rows, shared))
    # JAX may call this rule and `vmap`'s long after the entry point has returned.
    with_derivative.defjvp(
        standard_promotion()(lambda primals, tangents: jax.jvp(differentiable, primals, tangents))
    )
    return over_rows(with_derivative, batch_shape, series, shared)


def _merge_axes(leaf: Array, count: int) -> Array:
    return leaf.reshape(math.prod(leaf.shape[:count]), *leaf.shape[count:])


def _folding_vmap(function: RowFunction) -> RowFunction:
    folding = custom_vmap(lambda rows, shared: function(rows, shared))

    @folding.def_vmap
    @standard_promotion()
    def fold(size: int, is_mapped: Any, rows: Any, shared: Any) -> Any:
        rows_mapped, shared_mapped = is_mapped
        if any(jax.tree.leaves(shared_mapped)):
            results = _map_in_turn(folding, size, (rows, shared), (rows_mapped, shared_mapped))
        else:
            rows = jax.tree.map(
                lambda leaf, mapped: leaf if mapped else lax.broadcast(leaf, (size,)), rows, rows_mapped
            )
            inner = jax.tree.leaves(rows)[0].shape[1]
            results = folding(jax.tree.map(lambda leaf: _merge_axes(leaf, 2), rows), shared)
            results = jax.tree.map(lambda leaf: leaf.reshape(size, inner, *leaf.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    return folding


def _map_in_turn(function: RowFunction, size: int, arguments: Any, is_mapped: Any) -> Any:
    def call(index: Array) -> Any:
        return function(*jax.tree.map(lambda a, mapped: a[index] if mapped else a, arguments, is_mapped))

    return lax.map(call, jnp.arange(size))
