"""The starts before a block, for any cost: each is scored at every stop.

The starts of one earlier block form a tile. If the cost says how much a split can raise it, the oldest tiles are
dropped by PELT's rule (Killick, Fearnhead and Eckley, 2012). The methods are those of `Sleeping`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcp.backend.loops import Shelf
from jaxcp.base.arrays import filled
from jaxcp.base.special import Wide
from jaxcp.costs.base import Part
from jaxcp.segmentation.blocks import BlockCosts, Stops, Triangle
from jaxcp.segmentation.offers import NEVER, Offers, Rules, best_offers


class _Tile(NamedTuple):
    parts: Part  # from each start up to the block
    entries: Wide  # what it costs to reach each start
    expiry: Array  # the first stop that can't need the tile


class Awake(NamedTuple):
    """Every earlier start."""

    tiles: Shelf  # of `_Tile`
    oldest: Array
    reference: Wide
    num_visits: Array

    @classmethod
    def none(cls, costs: BlockCosts) -> "Awake":
        parts = costs.blocks.singles
        zeros, zero = jnp.zeros_like(parts.count), filled(parts.count, 0)
        tiles = _Tile(parts, Wide(zeros, zeros), filled(zero, NEVER, zeros.shape[:1], "int32"))
        return cls(Shelf.of(tiles), zero.astype("int32"), Wide(zero, zero), zero)

    def offers(self, costs: BlockCosts, rules: Rules, stops: Stops) -> tuple["Awake", Offers]:
        cost, index, time, fresh = costs.cost, stops.index, stops.time, stops.fresh

        def visit(age: Array, carry: tuple[Shelf, Offers, Part, Array]) -> tuple[Shelf, Offers, Part, Array]:
            tiles, offers, later, oldest = carry
            tile = index - age
            parts, absolute, expiry = tiles.get(tile)
            entries = absolute.less(self.reference)
            if (slack := cost.most_raised_by_split) is not None:
                # A segment that is still too short may have no meaningful cost.
                totals = entries.minus(fresh.high) - fresh.low + cost.of_part(parts)
                is_beaten = (entries.high == jnp.inf) | ((totals >= slack) & (parts.count >= rules.min_size))
                expiry = jnp.where(is_beaten.all(), jnp.minimum(expiry, time + rules.min_size), expiry)

            grown_costs, parts, later = costs.through(parts, tile, index, later)
            allowed_costs = jnp.where(rules.allows(stops.lengths_from(tile)), grown_costs, jnp.inf)
            offers, _ = best_offers(entries, allowed_costs, tile * stops.width).improved_by(offers)
            oldest = jnp.where(expiry > time + stops.width + 1, tile, oldest)
            return tiles.put(tile, _Tile(parts, absolute, expiry)), offers, later, oldest

        start = self.tiles, Offers.none(stops.ceiling), stops.triangle.from_first, index
        tiles, offers, _, oldest = lax.fori_loop(1, index - self.oldest + 1, visit, start)
        return Awake(tiles, oldest, self.reference, self.num_visits + (index - self.oldest)), offers

    def joined_by(
        self, costs: BlockCosts, index: Array, triangle: Triangle, entries: Wide, shift: Wide
    ) -> "Awake":
        tile = _Tile(triangle.to_last, entries.more(self.reference), jnp.full_like(index, NEVER))
        return self._replace(tiles=self.tiles.put(index, tile), reference=self.reference.more(shift))
