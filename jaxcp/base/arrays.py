"""Small operations on arrays."""

from collections.abc import Iterable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import PyTree

from jaxcp.base.types import Shape

Tree = TypeVar("Tree")

_SUM_BLOCK = 32
_MOST_EXACT_IN_FLOAT32 = 2**24


def num_rows(rows: PyTree) -> int:
    """The length of the leading axis that all leaves share."""
    return jax.tree.leaves(rows)[0].shape[0]


def merge_leading_axes(leaf: Array, count: int) -> Array:
    """The first `count` axes as one."""
    return leaf.reshape(int(np.prod(leaf.shape[:count])), *leaf.shape[count:])


def joined(trees: Iterable[Tree], axis: int = 0) -> Tree:
    """`concatenate` for each leaf."""
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis), *trees)


def in_time(by_block: Tree, n: int | None = None) -> Tree:
    """Leaves `[blocks, points, ...]` as `[n, ...]`, without the points that only fill the last block."""
    return jax.tree.map(lambda leaf: merge_leading_axes(leaf, 2)[:n], by_block)


def filled(like: Array, value: float, shape: Shape = (), dtype: DTypeLike | None = None) -> Array:
    """A constant to start a loop with. Unlike `jnp.full`, it varies as `like` does inside `shard_map`."""
    canonical = None if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
    return lax.full_like(like, value, dtype=canonical, shape=shape)


def at_least(n: int, y: Array) -> Array:
    """`y` with missing values added up to a length of `n`, which changes no answer."""
    if y.shape[-1] >= n:
        return y
    missing = filled(y, jnp.nan, (*y.shape[:-1], n - y.shape[-1]))
    return jnp.concatenate([y, missing], -1)


def at(array: Array, index: Array) -> Array:
    """`array[index]` for an index known to be in range, without the checks that slow a tight loop."""
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def take(array: Array, indices: Array | tuple[object, ...]) -> Array:
    """The same for an array of indices, or a tuple that ends in one."""
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def counter_type(y: Array) -> DTypeLike:
    """The type to count the points of `y` in. Floats are faster than integers, as long as they are exact."""
    return jnp.float32 if len(y) <= _MOST_EXACT_IN_FLOAT32 else jnp.int32


def suffix_sums(x: Array) -> Array:
    """`sum(x[t:])` for each t. Summing within blocks, and then over them, keeps a long series accurate."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return lax.cumsum(x, reverse=True)
    n = len(x)
    if n <= _SUM_BLOCK:
        return jnp.matmul(x, np.tri(n, dtype=x.dtype), precision="highest")
    blocks = jnp.pad(x, (0, -n % _SUM_BLOCK)).reshape(-1, _SUM_BLOCK)
    within_block = jax.vmap(suffix_sums)(blocks)
    of_later_blocks = jnp.pad(suffix_sums(within_block[1:, 0]), (0, 1))
    return (within_block + of_later_blocks[:, None]).ravel()[:n]


def varying_like(like: Array, tree: PyTree) -> PyTree:
    """The same values. Inside `shard_map` they vary as `like` does, which a `cond` under `vmap` needs."""
    return jax.tree.map(lambda leaf: leaf + filled(like, 0, (), leaf.dtype), tree)
