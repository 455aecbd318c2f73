"""Work on all the stretches between marked times at once. Time is the first axis."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxcp.backend.loops import Carry, Output, Step, elementwise_scan, loop_nest
from jaxcp.base.arrays import varying_like


def scan(
    step: Step[Carry, Output], carry: Carry, xs: PyTree, *, reverse: bool = False, is_long_step: bool = False
) -> Output:
    """What an elementwise `step` puts out at each time."""
    walk = partial(elementwise_scan, step, reverse=reverse, is_long_step=is_long_step)
    return loop_nest(lambda carry, xs: walk(carry, xs)[1])(carry, xs)


def earlier(values: Array, by: int = 1) -> Array:
    """Each time's value from `by` times before, and zeros at the start."""
    return jnp.pad(values, [(by, 0)] + [(0, 0)] * (values.ndim - 1))[: len(values)]


def later(values: Array, by: int = 1) -> Array:
    """Each time's value from `by` times after, and zeros at the end."""
    return jnp.pad(values, [(0, by)] + [(0, 0)] * (values.ndim - 1))[by:]


def running(
    combine: Callable[[Array, Array], Array], values: Array, starts: Array, *, reverse: bool = False
) -> Array:
    """Combine each value with all before it in its stretch; with `reverse`, with all after it."""
    restarts = later(starts).at[-1].set(True) if reverse else starts.at[0].set(True)

    def step(so_far: Array, point: tuple[Array, Array]) -> tuple[Array, Array]:
        value, restart = point
        so_far = jnp.where(restart, value, combine(so_far, value))
        return so_far, so_far

    return scan(step, varying_like(starts, values[0]), (values, restarts), reverse=reverse)


def first_of_stretch(values: Array, starts: Array) -> Array:
    """The value at which each time's stretch starts."""
    return running(lambda kept, _: kept, values, starts)


def last_of_stretch(values: Array, starts: Array) -> Array:
    """The value at which it ends."""
    return running(lambda kept, _: kept, values, starts, reverse=True)


def over_stretch(combine: Callable[[Array, Array], Array], values: Array, starts: Array) -> Array:
    """Combine all the values of each time's stretch."""
    return last_of_stretch(running(combine, values, starts), starts)


def running_sums(values: Array) -> Array:
    """The sum up to and including each time."""
    return running(jnp.add, values, jnp.zeros(len(values), bool))


def best_of_each(worth: Array, starts: Array) -> Array:
    """Mark the first time of greatest worth in each stretch, if that worth is positive."""

    def forwards(best: Array, point: tuple[Array, Array]) -> tuple[Array, Array]:
        value, restart = point
        best = jnp.where(restart, 0, best)
        return jnp.maximum(best, value), value > best

    def backwards(is_taken: Array, point: tuple[Array, Array]) -> tuple[Array, Array]:
        is_record, restart = point
        return (is_taken | is_record) & ~restart, is_record & ~is_taken

    is_record = scan(forwards, jnp.zeros_like(worth[0]), (worth, starts))
    return scan(backwards, jnp.zeros_like(is_record[0]), (is_record, starts), reverse=True)


def moving_means(values: Array, width: Array, size: Array) -> Array:
    """The mean of the `width` values around each of the first `size`, or of the nearest `width`."""
    width = width.clip(1)
    first = jnp.minimum(jnp.arange(len(values), dtype="int32") - width // 2, size - width).clip(0)
    sums = jnp.pad(running_sums(values), (1, 0))
    return (sums[first + width] - sums[first]) / width
