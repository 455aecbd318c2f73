"""Seeded binary segmentation (Kovács, Li, Bühlmann and Munk, 2023), for any cost, in n log n steps."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcp.backend.arithmetic import stored
from jaxcp.backend.batching import map_series
from jaxcp.backend.loops import loop_nest
from jaxcp.costs.running import running_costs
from jaxcp.costs.series import Costed


def seeded(rows: Costed, penalty: Array, min_size: int, *_: object) -> tuple[Array, Array]:
    """The changes of packed series."""
    n = rows.y.shape[-1]
    points_each = 2 * n.bit_length() * n
    masks = map_series(
        lambda row: _one(row[0], row[1], min_size),
        (rows, penalty),
        points_each=points_each,
        has_own_loops=True,
    )
    return masks[:, None], jnp.zeros_like(rows.valid)


def _one(series: Costed, penalty: Array, min_size: int) -> Array:
    # Each lane tiles the series with intervals of one length, a power of two, at an offset of 0 or a half.
    n, size = series.y.shape[-1], series.gaps.size
    lengths = 2 ** np.arange(
        math.ceil(math.log2(2 * min_size)), math.ceil(math.log2(max(n, 2 * min_size))) + 1
    )
    length, offset = np.repeat(lengths, 2), np.stack([0 * lengths, lengths // 2], 1).ravel()
    time = jnp.arange(n, dtype="int32")[:, None]
    tile = (time + offset) // length
    first, stop = jnp.maximum(tile * length - offset, 0), jnp.minimum((tile + 1) * length - offset, size)

    before = loop_nest(running_costs)(series.cost, series.points, time == first)
    after = loop_nest(partial(running_costs, reverse=True))(series.cost, series.points, time >= stop - 1)
    gains = jnp.take_along_axis(after, first, 0) - jnp.roll(before, 1, 0) - after
    gains = jnp.where((time - first >= min_size) & (stop - time >= min_size), gains, -jnp.inf)

    num_tiles = (n - 1 + offset) // length + 1
    interval = (tile + np.cumsum(num_tiles) - num_tiles).ravel()
    gain, split = _best_in_groups(
        gains.ravel(), jnp.repeat(time, len(length)), interval, int(num_tiles.sum())
    )
    lane = np.repeat(np.arange(len(length)), num_tiles)
    split = jnp.minimum(split, n - 1)
    first, stop = first[split, lane], stop[split, lane]

    def add_changes(state: tuple[Array, Array]) -> tuple[Array, Array]:
        # Every segment takes the best interval that lies inside it, as the greedy rule would in turn.
        segment = jnp.cumsum(state[0], dtype="int32")
        is_open = (segment[first] == segment[jnp.maximum(stop - 1, 0)]) & (gain > penalty)
        best, chosen = _best_in_groups(jnp.where(is_open, gain, -jnp.inf), split, segment[first], n)
        return state[0].at[jnp.where(best > -jnp.inf, chosen, n)].set(True, mode="drop"), is_open.any()

    return lax.while_loop(
        lambda state: state[1], add_changes, (jnp.zeros_like(series.gaps.observed), series.valid)
    )[0]


def _best_in_groups(values: Array, places: Array, group: Array, num_groups: int) -> tuple[Array, Array]:
    """Each group's largest value, and its first place."""
    values = stored(values)  # so that the largest is found again
    best = jax.ops.segment_max(values, group, num_groups)
    return best, jax.ops.segment_min(jnp.where(values == best[group], places, 2**30), group, num_groups)
