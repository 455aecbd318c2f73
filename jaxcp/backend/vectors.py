"""Reductions of one vector by halving it. Inside a CPU loop they are several times as fast as XLA's."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcp.backend import tuning
from jaxcp.backend.platforms import by_platform
from jaxcp.backend.reductions import MAX, MIN, SUM, Reduction
from jaxcp.base.special import ordered_bits


def whole_vectors(count: int) -> int:
    """`count`, rounded up to a length that leaves a vectorised loop no remainder."""
    return tuning.VECTOR * math.ceil(count / tuning.VECTOR)


def _identity(reduction: Reduction, values: Array) -> np.ndarray:
    identity = reduction.identity
    if not jnp.issubdtype(values.dtype, jnp.floating):
        identity = np.clip(identity, np.iinfo(np.int32).min, np.iinfo(np.int32).max)
    return np.array(identity, values.dtype)


def _fold(reduction: Reduction, reduce_piece: Callable[[Array], Array], values: Array) -> Array:
    """Reduce the first axis in pairs, which also keeps a long sum accurate."""
    if values.ndim > 1:  # the other axes fill the vector lanes
        # XLA would recompute a tree of slices in every consumer. A reduction it computes once.
        return lax.reduce(values, _identity(reduction, values), reduction.combine, (0,))
    width, remainders = tuning.VECTOR, []
    while len(values) >= 2 * width:
        half = len(values) // (2 * width) * width
        remainders.append(values[2 * half :])
        values = reduction.combine(values[:half], values[half : 2 * half])
    parts = [part for piece in (*remainders, values) for part in (piece[:width], piece[width:])]
    pieces = [part for part in parts if 0 < len(part) < width]
    if full := [part for part in parts if len(part) == width]:
        pieces.append(functools.reduce(reduction.combine, full))
    return functools.reduce(reduction.combine, map(reduce_piece, pieces))


def _as_integers(extreme: Callable[[Array], Array], values: Array) -> Array:
    """LLVM vectorises the extreme of integers, but not of floats. No gradient flows."""
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return extreme(values)
    bits = lax.bitcast_convert_type(lax.stop_gradient(values), f"int{8 * values.dtype.itemsize}")
    return lax.bitcast_convert_type(ordered_bits(extreme(ordered_bits(bits))), values.dtype)


fold_sum = functools.partial(_fold, SUM, jnp.sum)
fold_min = functools.partial(_fold, MIN, functools.partial(_as_integers, jnp.min))
fold_max = functools.partial(_fold, MAX, functools.partial(_as_integers, jnp.max))
_FOLDS = {MIN: fold_min, MAX: fold_max}


def extreme_with(
    of_keys: Reduction, keys: Array, of_values: Reduction, values: Array, otherwise: ArrayLike
) -> tuple[Array, Array]:
    """The `MIN` or `MAX` of `keys` over the first axis, and that of the `values` which go with it.

    `otherwise` must lose to every value, or tie. It is given where a NaN leaves no key the extreme one.
    """

    def in_two_passes(keys: Array, values: Array) -> tuple[Array, Array]:
        extreme = _FOLDS[of_keys](keys)
        return extreme, _FOLDS[of_values](jnp.where(keys == extreme, values, otherwise))

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        (key_a, value_a), (key_b, value_b) = a, b
        key = of_keys.combine(key_a, key_b)
        alone = lax.select(lax.eq(key, key_a), value_a, value_b)
        return key, lax.select(lax.eq(key_a, key_b), of_values.combine(value_a, value_b), alone)

    def in_one_pass(keys: Array, values: Array) -> tuple[Array, Array]:
        # A second pass on a GPU might work the keys out again with other rounding, and match none.
        pairs = lax.stop_gradient((keys, jnp.broadcast_to(values, keys.shape)))
        identities = _identity(of_keys, keys), _identity(of_values, values)
        extreme, value = lax.reduce(pairs, identities, better, (0,))
        return extreme, of_values.combine(value, jnp.full_like(value, otherwise))

    return by_platform(keys, values, cpu=in_two_passes, gpu=in_one_pass)


def first_argmax(values: Array) -> Array:
    """The first index of a vector's largest entry."""
    return extreme_with(MAX, values, MIN, jnp.arange(len(values), dtype="int32"), len(values) - 1)[1]


def shifted_in(first: Array, values: Array) -> Array:
    """`values` one place later on the last axis, after the first entry of `first`.

    A concatenation would not vectorise.
    """
    start = jnp.broadcast_to(first[..., :1], values.shape)
    return lax.dynamic_update_slice_in_dim(start, values[..., :-1], 1, values.ndim - 1)


@functools.partial(jax.jit, static_argnums=0)
def _in_turn(reduction: Reduction, values: Array) -> Array:
    """Reduce a vector by a scalar loop on a CPU. That is slow to run, but by far the quickest to compile."""

    def loop(values: Array) -> Array:
        start = jnp.full_like(values, reduction.identity, shape=())
        total, _ = lax.scan(lambda total, value: (reduction.combine(total, value), None), start, values)
        return total

    return by_platform(values, cpu=loop, gpu=reduction.whole)


plain_sum = functools.partial(_in_turn, SUM)
plain_max = functools.partial(_in_turn, MAX)


def sum_over_channels(values: Array) -> Array:
    """Over a short first axis. Spelled out, the sum joins the loop that computes its terms."""
    if len(values) > tuning.MOST_CHANNELS_SPELLED_OUT:
        return values.sum(0)
    return functools.reduce(jnp.add, (values[channel] for channel in range(len(values))))


def channel_groups(values: Array) -> list[Array]:
    """Few channels each by itself, since a moving slice of several does not vectorise; many as one group."""
    return [values] if len(values) > tuning.MOST_CHANNELS_SPELLED_OUT else jnp.split(values, len(values))


def argmin_of_columns(values: Array) -> Array:
    """The first row that holds each column's least entry."""

    def in_two_passes(values: Array) -> Array:
        # A CPU does not vectorise `argmin`. The second pass may work the values out again with other rounding,
        # so it takes the nearest to the least, whose row it keeps in the distance's lowest bits.
        integer, row_bits = f"int{8 * values.dtype.itemsize}", 2 ** (len(values) - 1).bit_length() - 1
        distance = lax.bitcast_convert_type(abs(values - fold_min(values)), integer) & ~row_bits
        nearest = (distance | lax.broadcasted_iota(integer, values.shape, 0)).min(0)
        return (nearest & row_bits).astype("int32")

    return by_platform(values, cpu=in_two_passes, gpu=lambda values: lax.argmin(values, 0, "int32"))
