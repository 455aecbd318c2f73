"""Random permutations. A CPU swaps and a GPU sorts, so their draws differ."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp.backend.cpu.fusion import fused
from jaxcp.backend.platforms import by_platform
from jaxcp.base.arrays import at, filled
from jaxcp.base.random import random_words


def permutations(key: Array, count: int, n: int) -> Array:
    """`count` independent uniform permutations of `range(n)`, as rows."""

    def by_sorting(key: Array) -> Array:
        in_order = lax.broadcasted_iota("int32", (count, n), 1)
        return jax.random.permutation(key, in_order, axis=1, independent=True)

    def by_swapping(key: Array) -> Array:
        bits, _ = random_words(key, (count, n))
        targets = bits % jnp.arange(1, n + 1, dtype=jnp.uint32)
        return fused(_fisher_yates)(targets.astype("int32"))

    return by_platform(key, cpu=by_swapping, gpu=by_sorting)


def _fisher_yates(targets: Array) -> Array:
    """Its inside-out form: each index takes its target's place, whose entry moves to the end."""

    def shuffle(row: Array) -> Array:
        def insert(index: Array, order: Array) -> Array:
            target = at(row, index)
            order = lax.dynamic_update_index_in_dim(order, at(order, target), index, 0)
            return lax.dynamic_update_index_in_dim(order, index.astype("int32"), target, 0)

        return lax.fori_loop(0, len(row), insert, filled(row, 0, row.shape))

    return lax.map(shuffle, targets)
