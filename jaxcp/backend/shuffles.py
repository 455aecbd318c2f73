"""Random permutations. A CPU swaps and a GPU sorts, so their draws differ."""

import jax.numpy as jnp
from jax import Array, lax

from jaxcp.backend.cpu.fusion import fused
from jaxcp.backend.platforms import by_platform
from jaxcp.base.arrays import at, filled
from jaxcp.base.random import words_at


def permutations(key: Array, count: int, n: int, size: Array | None = None) -> Array:
    """`count` independent uniform permutations of `range(n)`, as rows.

    With `size`, they are those of `range(size)`, and leave the later indices where they are.
    """
    size = jnp.int32(n) if size is None else size
    index = lax.broadcasted_iota("int32", (count, n), 1)
    is_moved = index < size
    words = words_at(key, lax.broadcasted_iota("int32", (count, n), 0) * size + index)

    def by_sorting(words: tuple[Array, Array]) -> Array:
        first, second = (jnp.where(is_moved, word, ~jnp.uint32(0)) for word in words)
        return lax.sort((first, second, index + filled(first, 0, (), "int32")), num_keys=2)[2]

    def by_swapping(words: tuple[Array, Array]) -> Array:
        targets = (words[0] % (index + 1).astype("uint32")).astype("int32")
        return fused(_fisher_yates)(jnp.where(is_moved, targets, index))

    return by_platform(words, cpu=by_swapping, gpu=by_sorting)


def _fisher_yates(targets: Array) -> Array:
    """Its inside-out form: each index takes its target's place, whose entry moves to the end."""

    def shuffle(row: Array) -> Array:
        def insert(index: Array, order: Array) -> Array:
            target = at(row, index)
            order = lax.dynamic_update_index_in_dim(order, at(order, target), index, 0)
            return lax.dynamic_update_index_in_dim(order, index.astype("int32"), target, 0)

        return lax.fori_loop(0, len(row), insert, filled(row, 0, row.shape))

    return lax.map(shuffle, targets)
