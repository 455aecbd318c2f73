"""Stretches in which a packed series leaves its level and returns."""

import jax.numpy as jnp
from jax import Array

from jaxcp.base.arrays import take
from jaxcp.detection.stretches import earlier, later, over_stretch, running_sums, scan

_MOST_STEPS = 4  # of one incident
_LEFT_OVER = 1 / 3  # of its depth, once it has returned
_LONGEST_SHARE = 1 / 3  # of the series
_EDGE, _CORE, _FEWEST_CORE_POINTS = 2.0, 4.5, 3  # of an excursion, in sds of the residuals


def between_steps(jump: Array, size: Array) -> Array:
    """How far the level is from where it started, within a few steps that cancel; elsewhere zero."""
    n = len(jump)
    index = jnp.arange(n, dtype="int32")
    is_step = jump != 0
    count = running_sums(is_step.astype("int32"))
    slot = jnp.where(is_step, count - 1, n)
    jumps, times = (jnp.zeros_like(values).at[slot].set(values, mode="drop") for values in (jump, index))

    net, depth, num_later = jumps, abs(jumps), jnp.zeros_like(times)
    for ahead in range(1, _MOST_STEPS):
        net += later(jumps, ahead)
        is_brief = (later(times, ahead) > 0) & (later(times, ahead) - times <= _LONGEST_SHARE * size)
        has_returned = is_brief & (abs(net) <= _LEFT_OVER * depth)
        num_later = jnp.where((num_later == 0) & has_returned, ahead, num_later)
        depth = jnp.maximum(depth, abs(net))

    def follow(state: tuple[Array, Array], step: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        (num_left, away), (own_jump, own_num_later) = state, step
        away = jnp.where(num_left > 0, away, 0) + own_jump
        num_left = jnp.where(num_left > 0, num_left - 1, own_num_later)
        return (num_left, away), jnp.where(num_left > 0, away, 0)

    away = scan(follow, (jnp.zeros_like(size), jnp.zeros_like(jump[0])), (jumps, num_later))
    return jnp.where(count > 0, take(away, (count - 1).clip(0)), 0)


def in_excursion(residual: Array, size: Array) -> Array:
    """Runs of residuals, in their own sds, that lie far to one side and end before the series does."""
    index = jnp.arange(len(residual))
    side = jnp.where((abs(residual) > _EDGE) & (index < size), jnp.sign(residual), 0)
    is_at_end = (index == 0) | (index == size - 1)
    counts = jnp.stack([abs(residual) > _CORE, is_at_end], 1).astype("int32")
    num_core, num_ends = over_stretch(jnp.add, counts, side != earlier(side)).T
    return (side != 0) & (num_core >= _FEWEST_CORE_POINTS) & (num_ends == 0)
