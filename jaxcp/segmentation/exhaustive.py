"""Score every start at every stop, for a cost that merges. No loop's length then depends on the data.

That takes n² / 2 steps, but in a few large operations for each block.
"""

from functools import partial, reduce
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp.backend.arithmetic import stored
from jaxcp.backend.loops import entry, long_steps_at_once
from jaxcp.base.arrays import take
from jaxcp.base.special import Wide
from jaxcp.costs.base import Mergeable, Part
from jaxcp.segmentation.blocks import BlockCosts, Stops, Triangle
from jaxcp.segmentation.offers import Offers, Rules, lesser


class EveryStart(NamedTuple):
    """The starts before a block. The methods are those of `Sleeping`."""

    parts: Part  # from each start up to the block
    totals: Wide  # of each start at that time; infinite for one that is yet to come

    @classmethod
    def none(cls, costs: BlockCosts) -> "EveryStart":
        """Before the first block."""
        parts = jax.tree.map(lambda leaf: leaf[0], costs.blocks.singles)
        zeros = jnp.zeros_like(parts.count)
        return cls(parts, Wide(zeros + jnp.inf, zeros))

    def with_room_for(self, num_starts: int) -> "EveryStart":
        """With places for starts that are yet to come."""
        num_new = num_starts - len(self.parts.count)

        def padded(leaf: Array, fill: Array | float) -> Array:
            places = jnp.full((*leaf.shape[:-1], num_new), fill, leaf.dtype)
            return jnp.concatenate([leaf, places], -1)

        parts = jax.tree.map(lambda leaf: padded(leaf, leaf[..., :1]), self.parts)
        return EveryStart(parts, Wide(padded(self.totals.high, jnp.inf), padded(self.totals.low, 0.0)))

    def offers(self, costs: BlockCosts, rules: Rules, stops: Stops) -> tuple["EveryStart", Offers]:
        """The best of these starts for each stop."""
        cost, from_first = cast(Mergeable, costs.cost), stops.triangle.from_first
        stop = stops.time + 1 + jnp.arange(stops.width, dtype="int32")

        def gains(earlier: Part, later: Part, length: Array) -> Array:
            return jnp.where(rules.allows(length), cost.gain(earlier, later), jnp.inf)

        by_start = jax.tree.map(lambda leaf: leaf[..., None, :], self.parts)
        by_stop = jax.tree.map(lambda leaf: leaf[..., None], from_first)
        lengths = stop[:, None] - jnp.arange(len(self.parts.count), dtype="int32")
        start = lax.argmin(self.totals.high + self.totals.low + gains(by_start, by_stop, lengths), 1, "int32")

        # Scoring the winners again spares storing every pair's score.
        parts, totals = jax.tree.map(lambda leaf: take(leaf, (..., start)), self)
        totals = totals.plus(gains(parts, from_first, stop - start)).plus(cost.of_part(from_first))
        return self, Offers(totals, start)

    def joined_by(
        self, costs: BlockCosts, index: Array, triangle: Triangle, entries: Wide, shift: Wide
    ) -> "EveryStart":
        """Brought up to the end of block `index`, and with its starts."""
        cost, width = cast(Mergeable, costs.cost), len(entries.high)
        whole = jax.tree.map(lambda leaf: leaf[..., :1], triangle.to_last)
        growth = cost.of_part(whole) + cost.gain(self.parts, whole)
        old = EveryStart(cost.joined(self.parts, whole), self.totals.less(shift).plus(growth))
        new = EveryStart(triangle.to_last, entries.less(shift).plus(cost.of_part(triangle.to_last)))
        tile = jnp.arange(len(self.parts.count), dtype="int32") // width
        in_every_tile = jax.tree.map(partial(jnp.tile, reps=len(tile) // width), new)
        return jax.tree.map(partial(jnp.where, tile == index), in_every_tile, old)


def substituted(offers: Offers, before: Wide, steps: Array, first_start: Array) -> Offers:
    """Let each of the block's own starts improve its stops in turn. The total before the first is `before`."""
    size, steps = min(long_steps_at_once(), len(steps)), stored(steps)
    few_from = partial(lax.dynamic_slice_in_dim, slice_size=size, allow_negative_indices=False)

    def take_starts(group: Array, offers: Offers) -> Offers:
        # A few starts at once first settle what it costs to reach each other.
        first = group.astype("int32") * size
        own_steps = few_from(steps, first)
        among_themselves = few_from(own_steps, first, axis=1)
        settled = entry(offers.total, jnp.maximum(first - 1, 0))
        entries = [jax.tree.map(partial(jnp.where, first == 0), before, settled)]
        for stop in range(size - 1):
            totals = (reached.plus(among_themselves[start, stop]) for start, reached in enumerate(entries))
            entries.append(reduce(lesser, totals, entry(offers.total, first + stop)))

        for start, reached in enumerate(entries):
            offers, _ = offers.improved_by(
                Offers(reached.plus(own_steps[start]), first_start + first + start)
            )
        return offers

    return lax.fori_loop(0, len(steps) // size, take_starts, offers)


def trace_back_by_doubling(size: Array, starts: Array) -> Array:
    """`masks.trace_back` in log2(n) rounds, each of which doubles the number of segments that a leap spans."""
    n = len(starts)
    time = jnp.arange(n + 1, dtype="int32")
    is_reached, leap = time == size, jnp.pad(starts, (1, 0))
    for _ in range((n - 1).bit_length()):
        landings = jnp.where(is_reached, leap, n + 1)
        is_reached = is_reached.at[landings].set(True, mode="drop", wrap_negative_indices=False)
        leap = stored(take(leap, leap))
    return (is_reached & (time > 0) & (time < size))[:n]
