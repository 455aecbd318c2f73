"""Reductions of one vector by halving it. Inside a CPU loop they are several times as fast as XLA's."""

import functools

import jax.numpy as jnp
from jax import Array

from jaxcp.core.schedules import MAX, MIN, SUM, Reduction

_PIECE = 32  # XLA reduces this many values directly


def fold(reduction: Reduction, values: Array) -> Array:
    """Reduce the first axis in pairs, which also keeps a long sum accurate."""
    pieces = []
    while len(values) >= 2 * _PIECE:
        half = len(values) // (2 * _PIECE) * _PIECE
        pieces.append(values[2 * half :])
        values = reduction.combine(values[:half], values[half : 2 * half])
    pieces = [part for piece in (*pieces, values) for part in (piece[:_PIECE], piece[_PIECE:]) if len(part)]
    whole = [piece for piece in pieces if len(piece) == _PIECE]
    pieces = [piece for piece in pieces if len(piece) < _PIECE] + (
        [functools.reduce(reduction.combine, whole)] if whole else []
    )
    return functools.reduce(reduction.combine, map(reduction.whole, pieces))


fold_sum = functools.partial(fold, SUM)
fold_min = functools.partial(fold, MIN._replace(whole=jnp.min))  # for integers too
fold_max = functools.partial(fold, MAX)


def first_max(values: Array) -> tuple[Array, Array]:
    """The largest of a vector, and its first index."""
    largest, last = fold_max(values), len(values) - 1
    indices = jnp.where(values == largest, jnp.arange(len(values), dtype="int32"), last)
    return largest, fold_min(indices)
