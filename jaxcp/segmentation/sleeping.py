"""The starts before a block, for a cost that merges and that no split raises.

The starts of one earlier block form a tile. A segment from any of them costs at least its part up to the time
when the tile was last looked at, plus the cost of all points since. So one number bounds the whole tile, and
one merge a block keeps that bound up to date. The tile sleeps until its bound could beat the best offer for some
stop, and is dropped by PELT's rule (Killick, Fearnhead and Eckley, 2012). Few tiles are ever awake, even in a
long segment, where PELT alone would score every start at every stop.

All totals are less the search's reference, which moves on with each block. They are two floats, so that a
huge outlier takes no digits from the choices after it.
"""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp.backend import tuning
from jaxcp.backend.loops import Shelf, with_entry
from jaxcp.backend.vectors import first_argmax, fold_max, fold_min
from jaxcp.base.arrays import filled
from jaxcp.base.special import Wide
from jaxcp.costs.base import Mergeable, Part
from jaxcp.costs.parts import either
from jaxcp.segmentation.blocks import BlockCosts, Stops, Triangle
from jaxcp.segmentation.offers import NEVER, Offers, Rules, best_offers


class _Tile(NamedTuple):
    parts: Part  # from each start to when the tile was last awake
    totals: Wide  # of each start at that time


class _Bounds(NamedTuple):
    """For a group of tiles."""

    least: Array  # among the tile's totals
    since: Part  # the points since the tile was last awake; there may be none
    drift: Wide  # their cost, less the moves of the reference
    expiry: Array  # the first stop that can't need the tile

    @property
    def now(self) -> Array:
        """No start's total is below this."""
        return (self.least + self.drift.high) + self.drift.low


class _Passed(NamedTuple):
    """The last block, which the bounds have yet to take in."""

    whole: Part
    cost: Array
    shift: Wide  # of the reference
    least: Array  # the least total among its own starts


class _Waking(NamedTuple):
    tiles: Shelf  # of `_Tile`
    offers: Offers  # less the cost of the block's points up to each stop
    num_visits: Array


class Sleeping(NamedTuple):
    """Every earlier start."""

    tiles: Shelf  # of `_Tile`
    groups: Shelf  # of `_Bounds`
    oldest_group: Array
    passed: _Passed
    num_visits: Array

    @classmethod
    def none(cls, costs: BlockCosts) -> "Sleeping":
        """Before the first block."""
        parts = costs.blocks.singles
        num_blocks, zero = len(parts.count), filled(parts.count, 0)
        size = min(num_blocks, tuning.TILES_A_GROUP)
        shape = -(-num_blocks // size), size
        point = jax.tree.map(lambda leaf: leaf[0, ..., :1], parts)
        since = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (shape[0], *leaf.shape[:-1], size)), point)
        zeros, no_totals = filled(zero, 0, shape), jnp.zeros_like(parts.count)
        groups = Shelf.of(_Bounds(zeros + jnp.inf, since, Wide(zeros, zeros), zeros.astype("int32")))
        tiles = Shelf.of(_Tile(parts, Wide(no_totals, no_totals)))
        return cls(
            tiles, groups, zero.astype("int32"), _Passed(point, zero, Wide(zero, zero), zero + jnp.inf), zero
        )

    def offers(self, costs: BlockCosts, rules: Rules, stops: Stops) -> tuple["Sleeping", Offers]:
        """The best of these starts for each stop, wherever one is below the ceiling."""
        cost, size = cast(Mergeable, costs.cost), len(self.groups.held.least)

        def visit_group(group: Array, carry: tuple[_Waking, Shelf, Array]) -> tuple[_Waking, Shelf, Array]:
            waking, groups, oldest = carry
            tiles = group * size + jnp.arange(size, dtype="int32")
            bounds = _caught_up(cost, rules, stops, groups.get(group), self.passed, tiles == stops.index - 1)
            is_alive = bounds.expiry > stops.time + 1
            waking, bounds = _wake_contenders(cost, rules, stops, waking, bounds, is_alive, group * size)
            is_spent = (group == oldest) & ~is_alive.any() & (tiles[-1] < stops.index)
            return waking, groups.put(group, bounds), oldest + is_spent

        carry = (
            _Waking(self.tiles, Offers.none(stops.ceiling), self.num_visits),
            self.groups,
            self.oldest_group,
        )
        if len(self.groups.stacked.least) == 1:
            waking, groups, oldest = visit_group(jnp.zeros_like(stops.index), carry)
        else:
            num_groups = (stops.index - 1) // size + 1
            waking, groups, oldest = lax.fori_loop(self.oldest_group, num_groups, visit_group, carry)
        offers = waking.offers._replace(total=waking.offers.total.plus(stops.triangle.costs[0]))
        return Sleeping(waking.tiles, groups, oldest, self.passed, waking.num_visits), offers

    def joined_by(
        self, costs: BlockCosts, index: Array, triangle: Triangle, entries: Wide, shift: Wide
    ) -> "Sleeping":
        """With the starts of block `index`, which cost `entries` to reach, and with the reference moved by `shift`."""
        totals = entries.less(shift).plus(triangle.costs[:, -1])
        whole = jax.tree.map(lambda leaf: leaf[..., :1], triangle.to_last)
        passed = _Passed(whole, triangle.costs[0, -1], shift, _least(totals))
        return self._replace(tiles=self.tiles.put(index, _Tile(triangle.to_last, totals)), passed=passed)


def _least(totals: Wide) -> Array:
    """As one float, which rounding has not raised."""
    least = fold_min(totals.high + totals.low)
    return least * (1 - jnp.sign(least) * jnp.finfo(least.dtype).eps)


def _restarted(bounds: _Bounds, is_awake: Array, least: Array) -> _Bounds:
    return bounds._replace(
        least=least,
        since=bounds.since._replace(count=jnp.where(is_awake, 0, bounds.since.count)),
        drift=jax.tree.map(lambda part: jnp.where(is_awake, 0, part), bounds.drift),
    )


def _caught_up(
    cost: Mergeable, rules: Rules, stops: Stops, bounds: _Bounds, passed: _Passed, is_new: Array
) -> _Bounds:
    """A group's bounds after the last block, and with that block's own tile."""
    has_slept = bounds.since.count > 0
    growth = passed.cost + jnp.where(has_slept, cost.gain(bounds.since, passed.whole), 0)
    bounds = bounds._replace(
        since=either(has_slept, cost.joined(bounds.since, passed.whole), passed.whole),
        drift=bounds.drift.less(passed.shift).plus(growth),
    )
    bounds = _restarted(bounds, is_new, jnp.where(is_new, passed.least, bounds.least))
    too_long_at = NEVER if rules.max_size is None else stops.time + rules.max_size
    expiry = jnp.where(is_new, too_long_at, bounds.expiry)
    # A start here is then at least as good, but only once its segment is long enough.
    is_beaten = ~(bounds.now < stops.fresh.high + stops.fresh.low)
    return bounds._replace(
        expiry=jnp.where(is_beaten, jnp.minimum(expiry, stops.time + rules.min_size), expiry)
    )


def _wake_contenders(
    cost: Mergeable,
    rules: Rules,
    stops: Stops,
    waking: _Waking,
    bounds: _Bounds,
    is_alive: Array,
    first: Array,
) -> tuple[_Waking, _Bounds]:
    """Wake a group's tiles, lowest bound first, until no bound is below the best offer for any stop."""

    def has_contender(state: tuple[_Waking, Array, Array]) -> Array:
        waking, asleep, _ = state
        best = waking.offers.total
        return fold_min(asleep) < fold_max(jnp.minimum(best.high + best.low, stops.ceiling))

    def wake_lowest(state: tuple[_Waking, Array, Array]) -> tuple[_Waking, Array, Array]:
        waking, asleep, least = state
        slot = first_argmax(-asleep)
        own = jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, slot, 1, -1), bounds)
        waking, exact = _wake(cost, rules, stops, waking, first + slot, own)
        return waking, with_entry(asleep, slot, jnp.full_like(exact, jnp.inf)), with_entry(least, slot, exact)

    sleepers = jnp.where(is_alive & (bounds.now < jnp.inf), bounds.now, jnp.inf)
    waking, asleep, least = lax.while_loop(has_contender, wake_lowest, (waking, sleepers, bounds.least))
    return waking, _restarted(bounds, asleep > sleepers, least)


def _wake(
    cost: Mergeable, rules: Rules, stops: Stops, waking: _Waking, tile: Array, bound: _Bounds
) -> tuple[_Waking, Array]:
    """Bring one tile up to the block, and score its starts at every stop. Also gives their least total."""
    (parts, totals), since = waking.tiles.get(tile), bound.since
    has_slept = since.count > 0
    totals = totals.more(bound.drift).plus(jnp.where(has_slept, cost.gain(parts, since), 0))
    parts = either(has_slept, cost.joined(parts, since), parts)

    by_start = jax.tree.map(lambda leaf: leaf[..., None], parts)
    by_stop = jax.tree.map(lambda leaf: leaf[..., None, :], stops.triangle.from_first)
    gains = jnp.where(rules.allows(stops.lengths_from(tile)), cost.gain(by_start, by_stop), jnp.inf)
    offers, _ = waking.offers.improved_by(best_offers(totals, gains, tile * stops.width))
    return _Waking(waking.tiles.put(tile, _Tile(parts, totals)), offers, waking.num_visits + 1), _least(
        totals
    )
