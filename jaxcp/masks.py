"""The mask of one series' changes: how to trace it back from a recursion, and find one's way along it."""

import jax.numpy as jnp
from jax import Array, lax

from jaxcp.backend.loops import elementwise_scan
from jaxcp.base.arrays import filled

FAR = 2**31 - 1  # the distance to a change that does not exist
_WORD = 32  # points whose flags share an integer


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


def segment_starts(is_change: Array) -> Array:
    """For each point, the latest change up to it, or 0.

    It is a running maximum. Packing the flags into words leaves that only one step a word.
    """
    n, bit = len(is_change), jnp.arange(_WORD, dtype="uint32")
    flags = jnp.pad(is_change, (0, -n % _WORD)).reshape(-1, _WORD)
    words = (flags.astype("uint32") << bit).sum(-1, dtype="uint32", keepdims=True)
    word_ends = _WORD * jnp.arange(len(words), dtype="int32")[:, None] + (_WORD - 1)

    def latest_in(words: Array) -> Array:
        return jnp.where(words == 0, 0, word_ends - lax.clz(words).astype("int32"))

    in_earlier_words = jnp.pad(lax.cummax(latest_in(words)), ((1, 0), (0, 0)))[:-1]
    up_to_each_bit = (jnp.uint32(2) << bit) - 1
    return jnp.maximum(in_earlier_words, latest_in(words & up_to_each_bit)).ravel()[:n]


def segment_stops(is_change: Array) -> Array:
    """For each point, the first change after it, or n."""
    is_last = jnp.roll(is_change, -1)
    return len(is_change) - segment_starts(is_last[::-1])[::-1]


def distances_to_change(is_change: Array) -> Array:
    """From each point to the nearest change; `FAR` if there is none."""
    n = len(is_change)
    time, start, stop = jnp.arange(n, dtype="int32"), segment_starts(is_change), segment_stops(is_change)
    back = jnp.where((start > 0) | is_change[0], time - start, FAR)
    ahead = jnp.where(stop < n, stop - time, FAR)
    return jnp.minimum(back, ahead)
