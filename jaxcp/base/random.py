"""Random numbers that are cheap on a CPU."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcp.backend.cpu.fusion import fused
from jaxcp.base.arrays import at, filled

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def key_words(key: Array) -> Array:
    """Any JAX key as two 32-bit words."""
    words = jax.random.key_data(key)
    return words if words.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32)


def as_threefry(key: Array) -> Array:
    """A key of JAX's default generator: the key itself, or one derived from it."""
    return jax.random.wrap_key_data(key_words(key), impl="threefry2x32")


def threefry(words: Array, high: Any, low: Any) -> tuple[Array, Array]:
    """Two random words for each counter: JAX's own generator, Threefry-2x32 with 20 rounds.

    On a CPU, JAX runs the rounds as a loop over whole arrays and keeps one word. Unrolled, they fuse with
    whatever uses both words, which is several times faster.
    """
    schedule = words[0], words[1], words[0] ^ words[1] ^ np.uint32(0x1BD11BDA)
    a, b = jnp.asarray(high).astype("uint32") + schedule[0], jnp.asarray(low).astype("uint32") + schedule[1]
    for group in range(1, 6):
        for rotation in _ROTATIONS[1 - group % 2]:
            a = a + b
            b = a ^ ((b << rotation) | (b >> (32 - rotation)))
        a, b = a + schedule[group % 3], b + (schedule[(group + 1) % 3] + group)
    return a, b


@partial(jax.jit, static_argnames="shape")
def random_words(key: Array, shape: tuple[int, ...], stream: Any = 0) -> tuple[Array, Array]:
    """Two arrays of random bits. Each `stream` of a key is independent of the others, and of its splits."""
    if math.prod(shape) >= 2**32:
        raise ValueError(f"shape must hold fewer than 2**32 values, got {shape}")
    return threefry(key_words(key), stream + 1, jnp.arange(math.prod(shape), dtype="uint32").reshape(shape))


@jax.jit
def derive_key(key: Array, first: Any, second: Any) -> Array:
    """`fold_in` for two numbers at once. With `first` of 4 or more it stays clear of `random_words`."""
    return jax.random.wrap_key_data(jnp.stack(threefry(key_words(key), first, second)), impl="threefry2x32")


def unit_interval(bits: Array) -> Array:
    """Uniform numbers in (0, 1], with all 32 bits of resolution near zero."""
    return (bits.astype(float) + 0.5) * 2.0**-32


def permutations(key: Array, count: int, n: int) -> Array:
    """`count` independent uniform permutations of `range(n)`, as rows."""

    def by_sorting(key: Array) -> Array:
        return jax.random.permutation(key, lax.broadcasted_iota("int32", (count, n), 1), 1, independent=True)

    def by_swapping(key: Array) -> Array:
        bits, _ = random_words(key, (count, n))
        return fused(_fisher_yates)((bits % jnp.arange(1, n + 1, dtype=jnp.uint32)).astype("int32"))

    return lax.platform_dependent(key, cpu=by_swapping, default=by_sorting)


def _fisher_yates(targets: Array) -> Array:
    def shuffle(row: Array) -> Array:
        def insert(index: Array, order: Array) -> Array:
            target = at(row, index)
            order = lax.dynamic_update_index_in_dim(order, at(order, target), index, 0)
            return lax.dynamic_update_index_in_dim(order, index.astype("int32"), target, 0)

        return lax.fori_loop(0, len(row), insert, filled(row, 0, row.shape))

    return lax.map(shuffle, targets)
