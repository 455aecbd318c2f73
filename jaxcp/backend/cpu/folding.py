"""Reductions of one vector by halving it. Inside a CPU loop they are several times as fast as XLA's."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcp.backend.reductions import MAX, MIN, SUM, Reduction

_PIECE = 32  # XLA reduces this many values directly


def _fold(reduction: Reduction, whole: Callable[[Array], Array], values: Array) -> Array:
    """Reduce the first axis in pairs, which also keeps a long sum accurate."""
    if values.ndim > 1:  # the other axes fill the vector lanes
        # XLA would recompute a tree of slices in every consumer. A reduction it computes once.
        is_float = jnp.issubdtype(values.dtype, jnp.floating)
        identity = reduction.identity if is_float else np.clip(reduction.identity, -(2**31), 2**31 - 1)
        return lax.reduce(values, np.array(identity, values.dtype), reduction.combine, (0,))
    pieces = []
    while len(values) >= 2 * _PIECE:
        half = len(values) // (2 * _PIECE) * _PIECE
        pieces.append(values[2 * half :])
        values = reduction.combine(values[:half], values[half : 2 * half])
    pieces = [part for piece in (*pieces, values) for part in (piece[:_PIECE], piece[_PIECE:]) if len(part)]
    full, short = (
        [piece for piece in pieces if (len(piece) == _PIECE) == wanted] for wanted in (True, False)
    )
    pieces = [*short, functools.reduce(reduction.combine, full)] if full else short
    return functools.reduce(reduction.combine, map(whole, pieces))


def ordered_bits(bits: Array) -> Array:
    """Make the order of floats' bit patterns, read as integers, that of the floats; or undo that."""
    return bits ^ ((bits >> (8 * bits.dtype.itemsize - 1)) & jnp.iinfo(bits.dtype).max)


def _as_integers(extreme: Callable[[Array], Array], values: Array) -> Array:
    """LLVM vectorises the extreme of integers, but not of floats. No gradient flows."""
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return extreme(values)
    bits = lax.bitcast_convert_type(lax.stop_gradient(values), f"int{8 * values.dtype.itemsize}")
    return lax.bitcast_convert_type(ordered_bits(extreme(ordered_bits(bits))), values.dtype)


fold_sum = functools.partial(_fold, SUM, jnp.sum)
fold_min = functools.partial(_fold, MIN, functools.partial(_as_integers, jnp.min))
fold_max = functools.partial(_fold, MAX, functools.partial(_as_integers, jnp.max))


def first_max(values: Array) -> tuple[Array, Array]:
    """The largest of a vector, and its first index."""
    largest, last = fold_max(values), len(values) - 1
    return largest, fold_min(jnp.where(values == largest, jnp.arange(len(values), dtype="int32"), last))


@functools.partial(jax.jit, static_argnums=0)
def _in_turn(reduction: Reduction, values: Array) -> Array:
    """Reduce a vector by a scalar loop on a CPU. That is slow to run, but by far the quickest to compile."""

    def loop(values: Array) -> Array:
        start = jnp.full_like(values, reduction.identity, shape=())
        return lax.scan(lambda total, value: (reduction.combine(total, value), None), start, values)[0]

    return lax.platform_dependent(values, cpu=loop, default=reduction.whole)


plain_sum = functools.partial(_in_turn, SUM)
plain_max = functools.partial(_in_turn, MAX)
