"""The mask of one series' changes: how to trace it back from a recursion, and find one's way along it."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcp.backend.loops import elementwise_scan
from jaxcp.base.arrays import filled

FAR = 2**31 - 1  # the distance to a change that does not exist
_WORD = 32  # points whose flags share an integer
_BITS = 1 << np.arange(_WORD, dtype="uint32")
_UP_TO_EACH_BIT = _BITS | (_BITS - 1)


def trace_back(size: Array, starts: Array) -> Array:
    """The changes among the first `size` points, where `starts[t]` begins the segment that stops at t."""

    def step_back(carry: tuple[Array, Array], own_start: Array) -> tuple[tuple[Array, Array], Array]:
        time, start = carry
        ends_a_segment = time == start - 1
        start = jnp.where(ends_a_segment, own_start, start)
        return (time - 1, start), (time == start) & (time > 0) & (time < size)

    last_time = filled(starts, len(starts) - 1, (), "int32")
    _, is_change = elementwise_scan(
        step_back, (last_time, size + jnp.zeros_like(starts[0])), starts, reverse=True
    )
    return is_change


def _words(is_change: Array) -> tuple[Array, Array]:
    """The flags as `[words, 1]`, and each word's first index. A running extreme then takes one step a word."""
    flags = jnp.pad(is_change, (0, -len(is_change) % _WORD)).reshape(-1, _WORD)
    words = jnp.where(flags, _BITS, 0).sum(-1, dtype="uint32", keepdims=True)
    return words, _WORD * jnp.arange(len(words), dtype="int32")[:, None]


def segment_starts(is_change: Array) -> Array:
    """For each point, the latest change up to it, or 0."""
    words, firsts = _words(is_change)

    def latest_in(words: Array) -> Array:
        return jnp.where(words == 0, 0, firsts + _highest_bit(words))

    in_earlier_words = jnp.pad(lax.cummax(latest_in(words)), ((1, 0), (0, 0)))[:-1]
    return jnp.maximum(in_earlier_words, latest_in(words & _UP_TO_EACH_BIT)).ravel()[: len(is_change)]


def segment_stops(is_change: Array) -> Array:
    """For each point, the first change after it, or n."""
    n, (words, firsts) = len(is_change), _words(is_change)

    def earliest_in(words: Array) -> Array:
        lowest_alone = words & -words
        return jnp.where(words == 0, n, firsts + _highest_bit(lowest_alone))

    in_later_words = jnp.pad(
        lax.cummin(earliest_in(words), reverse=True), ((0, 1), (0, 0)), constant_values=n
    )[1:]
    return jnp.minimum(in_later_words, earliest_in(words & ~_UP_TO_EACH_BIT)).ravel()[:n]


def _highest_bit(words: Array) -> Array:
    return _WORD - 1 - lax.clz(words).astype("int32")


def distances_to_change(is_change: Array) -> Array:
    """From each point to the nearest change; `FAR` if there is none."""
    n = len(is_change)
    time, start, stop = jnp.arange(n, dtype="int32"), segment_starts(is_change), segment_stops(is_change)
    back = jnp.where((start > 0) | is_change[0], time - start, FAR)
    ahead = jnp.where(stop < n, stop - time, FAR)
    return jnp.minimum(back, ahead)
