"""The mask of one series' changes: how to trace it back from a recursion, and find one's way along it."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcp.backend.loops import elementwise_scan
from jaxcp.base.arrays import at, filled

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


def next_change(is_change: Array) -> Callable[[Array], Array]:
    """A function from one index to the first change after it, or `FAR`."""
    words, firsts = _packed(_in_words(is_change))
    in_later_words = _earliest_in_later(words, firsts)

    def after(index: Array) -> Array:
        word, bit = jnp.divmod(jnp.minimum(index, len(is_change) - 1), _WORD)
        later_bits = at(words, word) & (~np.uint32(1) << bit.astype("uint32"))
        return jnp.minimum(_earliest_in(later_bits, word * _WORD), at(in_later_words, word))[0]

    return after


def farthest_from(changes: Array, others: Array) -> Array:
    """The largest distance from one of `changes` to the nearest of `others`: 0 without any, `FAR` without others."""
    flags, (words, firsts) = _in_words(changes), _packed(_in_words(others))
    time = firsts + jnp.arange(_WORD, dtype="int32")
    in_earlier_words = jnp.pad(lax.cummax(_latest_in(words, firsts)), ((1, 0), (0, 0)), constant_values=-1)[
        :-1
    ]
    before = jnp.maximum(_latest_in(words & _UP_TO_EACH_BIT, firsts), in_earlier_words)
    after = jnp.minimum(_earliest_in(words & ~_UP_TO_EACH_BIT, firsts), _earliest_in_later(words, firsts))
    back, ahead = jnp.where(before < 0, FAR, time - before), jnp.where(after == FAR, FAR, after - time)
    return jnp.where(flags, jnp.minimum(back, ahead), 0).max(1).max()


def _in_words(is_change: Array) -> Array:
    """As `[words, 32]`. XLA vectorises work on the bits only while it keeps that shape."""
    return jnp.pad(is_change, (0, -len(is_change) % _WORD)).reshape(-1, _WORD)


def _packed(flags: Array) -> tuple[Array, Array]:
    """Each word as one integer, and its first index. A running extreme then takes one step a word."""
    words = jnp.where(flags, _BITS, 0).sum(-1, dtype="uint32", keepdims=True)
    return words, _WORD * jnp.arange(len(words), dtype="int32")[:, None]


def _latest_in(words: Array, firsts: Array) -> Array:
    return jnp.where(words == 0, -1, firsts + _WORD - 1 - lax.clz(words).astype("int32"))


def _earliest_in(words: Array, firsts: Array) -> Array:
    lowest_alone = words & -words
    return jnp.where(words == 0, FAR, _latest_in(lowest_alone, firsts))


def _earliest_in_later(words: Array, firsts: Array) -> Array:
    from_each_word = lax.cummin(_earliest_in(words, firsts), reverse=True)
    return jnp.pad(from_each_word, ((0, 1), (0, 0)), constant_values=FAR)[1:]
