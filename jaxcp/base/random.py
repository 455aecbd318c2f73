"""Counter-based random numbers (Salmon, Moraes, Dror and Shaw, 2011). Every seeded result rests on these."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_KEY_PARITY = np.uint32(0x1BD11BDA)
FIRST_FREE_STREAM = 4  # counters from here on are clear of `random_words`, and of JAX's own splits

Counter = Array | int


def key_words(key: Array) -> Array:
    """Any JAX key as two 32-bit words."""
    words = jax.random.key_data(key)
    return words if words.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32)


def as_threefry(key: Array) -> Array:
    """A key of JAX's default generator: the key itself, or one derived from it."""
    return jax.random.wrap_key_data(key_words(key), impl="threefry2x32")


def threefry(words: Array, high: Counter, low: Counter) -> tuple[Array, Array]:
    """Two random words for each counter: JAX's own generator, Threefry-2x32 with 20 rounds.

    JAX keeps one of the two words, and may run the rounds as a loop over whole arrays. This is several times faster.
    """
    schedule = words[0], words[1], words[0] ^ words[1] ^ _KEY_PARITY
    a, b = jnp.asarray(high).astype("uint32") + schedule[0], jnp.asarray(low).astype("uint32") + schedule[1]
    for group in range(1, 6):
        for rotation in _ROTATIONS[1 - group % 2]:
            a = a + b
            b = a ^ ((b << rotation) | (b >> (32 - rotation)))
        a, b = a + schedule[group % 3], b + (schedule[(group + 1) % 3] + group)
    return a, b


@partial(jax.jit, static_argnames="shape")
def random_words(key: Array, shape: tuple[int, ...], stream: Counter = 0) -> tuple[Array, Array]:
    """Two arrays of random bits. Each `stream` of a key is independent of the others, and of its splits."""
    return words_at(key, jnp.arange(math.prod(shape), dtype="uint32").reshape(shape), stream)


def words_at(key: Array, places: Array, stream: Counter = 0) -> tuple[Array, Array]:
    """The entries of `random_words` at these flat indices."""
    if places.size >= 2**32:
        raise ValueError(f"shape must hold fewer than 2**32 values, got {places.shape}")
    return threefry(key_words(key), stream + 1, places)


@jax.jit
def derive_key(key: Array, first: Counter, second: Counter) -> Array:
    """`fold_in` for two numbers at once. `first` should be at least `FIRST_FREE_STREAM`."""
    return jax.random.wrap_key_data(jnp.stack(threefry(key_words(key), first, second)), impl="threefry2x32")


def unit_interval(bits: Array) -> Array:
    """Uniform numbers in (0, 1], with all 32 bits of resolution near zero."""
    return (bits.astype(float) + 0.5) * 2.0**-32
