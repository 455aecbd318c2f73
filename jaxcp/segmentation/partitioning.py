"""Optimal partitioning (Jackson and others, 2005) for any cost, with time in blocks.

The least total for the first t points is the least, over the starts s of the last segment, of the total for the
first s points, the penalty and that segment's cost. For the stops in one block, the starts before the block make
their offers first. Those inside it depend on each other, and are settled in rounds, or in turn
where the work must not depend on the data.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp.backend import tuning
from jaxcp.backend.loops import entry, with_entry
from jaxcp.backend.recursions import stages_of
from jaxcp.base.arrays import filled, take
from jaxcp.base.special import Wide
from jaxcp.costs import Channels, Cost
from jaxcp.costs.series import Costed
from jaxcp.segmentation.awake import Awake
from jaxcp.segmentation.blocks import BlockCosts, Stops, block_costs, in_blocks
from jaxcp.segmentation.exhaustive import EveryStart, substituted
from jaxcp.segmentation.offers import Offers, Rules, best_offers
from jaxcp.segmentation.sleeping import Sleeping

_LONGEST = 2**24
_FEWEST_BLOCKS_A_STAGE, _MOST_STAGES = 4, 4


class Partitions(NamedTuple):
    """The best partition of the points up to each one."""

    total: Wide
    start: Array  # of its last segment
    is_idle: Array  # whether that is a stretch of points that paid their own way


class _Progress(NamedTuple):
    index: Array  # type: ignore[assignment]
    earlier: Sleeping | Awake | EveryStart
    reference: Wide  # it is kept out of all totals, to save their digits
    before: Wide  # the least total of the points before the block
    found: Partitions  # in blocks

    @classmethod
    def none(cls, series: Costed, costs: BlockCosts, earlier: Sleeping | Awake | EveryStart) -> "_Progress":
        blank = Offers.none(costs.blocks.singles.count)
        zero = Wide(*(filled(series.y, 0) for _ in Wide._fields))
        nothing = Partitions(blank.total, blank.start, blank.start < 0)
        return cls(filled(series.y, 0, (), "int32"), earlier, zero, zero, nothing)

    def found_in(self, series: Costed) -> Partitions:
        return jax.tree.map(lambda blocks: blocks.ravel()[: series.y.shape[-1]], self.found)


def check_length(y: Array) -> None:
    """Refuse a series whose times would not be exact in float32."""
    if y.shape[-1] > _LONGEST:
        raise ValueError(f"y must have at most {_LONGEST:,} points, got {y.shape[-1]:,}")


def laid_out(series: Costed) -> BlockCosts:
    """A series in blocks."""
    return block_costs(series.cost, series.points, tuning.SEARCH_BLOCK)


def can_sleep(cost: Cost) -> bool:
    """Whether the cost allows the faster way with earlier starts."""
    own, is_sparse = cost.of_one_channel, isinstance(cost, Channels) and cost.sparse
    return own.merges and own.split_never_raises and not is_sparse


def partitions(
    series: Costed,
    costs: BlockCosts,
    rules: Rules,
    most_pairs: Array | float,
    *,
    entries: Wide | None = None,
    idle: Array | None = None,
) -> tuple[Partitions, Array]:
    """Partition one series, and count the pairs of a start and a stop that took. It gives up after `most_pairs`.

    Args:
        series: The series.
        costs: The same, `laid_out`.
        rules: For each segment.
        most_pairs: The limit on the work.
        entries: The total before each start, in place of this search's own. That adds exactly one segment.
        idle: What each point costs if it is left out of all segments; by default none may be.
    """
    width = costs.blocks.singles.count.shape[1]
    take_block = _block_step(costs, rules, entries, idle)

    def goes_on(progress: _Progress) -> Array:
        has_points = series.valid & (progress.index * width < series.gaps.size)
        return has_points & (_num_pairs(progress, width) <= most_pairs)

    earlier = Sleeping.none(costs) if can_sleep(series.cost) else Awake.none(costs)
    end = lax.while_loop(goes_on, take_block, _Progress.none(series, costs, earlier))
    return end.found_in(series), _num_pairs(end, width)


def exhaustive_partitions(
    series: Costed, costs: BlockCosts, rules: Rules, most_pairs: Array | float, *, entries: Wide | None = None
) -> tuple[Partitions, Array]:
    """`partitions` with `EveryStart`. Its work is known beforehand, so it counts none and never gives up."""
    num_blocks, width = costs.blocks.singles.count.shape
    take_block = _block_step(costs, rules, entries, None)
    progress = _Progress.none(series, costs, EveryStart.none(costs))

    def take_numbered(index: Array, progress: _Progress) -> _Progress:
        # The loop's own count serves, which spares keeping a second.
        return take_block(progress._replace(index=index.astype("int32")))._replace(index=progress.index)

    # Early blocks have few starts before them, but each loop over fewer must be compiled.
    num_stages = min(math.ceil(num_blocks / _FEWEST_BLOCKS_A_STAGE), _MOST_STAGES)
    for stage in stages_of(num_blocks, num_stages):
        earlier = cast(EveryStart, progress.earlier).with_room_for(stage.stop * width)
        progress = lax.fori_loop(stage.start, stage.stop, take_numbered, progress._replace(earlier=earlier))
    return progress.found_in(series), filled(series.y, 0)


def _num_pairs(progress: _Progress, width: int) -> Array:
    return cast(Sleeping | Awake, progress.earlier).num_visits * width**2


def _block_step(
    costs: BlockCosts, rules: Rules, entries: Wide | None, idle: Array | None
) -> Callable[[_Progress], _Progress]:
    width = costs.blocks.singles.count.shape[1]
    place = jnp.arange(width, dtype="int32")
    length = place - place[:, None] + 1
    given, idle_blocks = jax.tree.map(lambda values: in_blocks(values, width), (entries, idle))

    def take_block(progress: _Progress) -> _Progress:
        index, earlier, reference, before, found = progress
        triangle = costs.triangle(index)
        steps = jnp.where(rules.allows(length), triangle.costs + rules.penalty, jnp.inf)
        room = jnp.where(rules.allows(place + 1), rules.penalty, jnp.inf)
        if idle_blocks is not None:
            idle_costs = _sums_of_stretches(entry(idle_blocks, index))
            steps, is_cheaper = jnp.minimum(steps, idle_costs), idle_costs <= steps
            room = jnp.minimum(room, idle_costs[0] - triangle.costs[0])
        own = None if given is None else entry(given, index).less(reference)
        first = before if own is None else entry(own, jnp.int32(0))
        ceiling = (first.high + first.low) + room
        earlier, offers = earlier.offers(
            costs, rules, Stops(index, triangle, first.plus(rules.penalty), ceiling)
        )

        def own_entries(offers: Offers) -> Wide:
            return _entries(before, offers) if own is None else own

        if not isinstance(earlier, EveryStart):
            offers = _settled(offers, own_entries, steps, index * width)
        elif own is None:
            offers = substituted(offers, before, steps, index * width)
        else:
            offers, _ = offers.improved_by(best_offers(own, steps, index * width, offers.total.high))

        is_idle = offers.start < 0
        if idle_blocks is not None:
            row = offers.start - index * width
            is_idle = (row >= 0) & take(is_cheaper, (jnp.maximum(row, 0), place))
        new = Partitions(offers.total.more(reference), offers.start, is_idle)
        found = with_entry(found, index, new)

        last = jax.tree.map(lambda totals: totals[-1], offers.total)
        is_reached = last.high + last.low < jnp.inf
        shift = jax.tree.map(lambda part: jnp.where(is_reached, part, 0), last)
        earlier = earlier.joined_by(costs, index, triangle, own_entries(offers).plus(rules.penalty), shift)
        before = Wide(jnp.where(is_reached, 0, jnp.inf).astype(shift.high.dtype), jnp.zeros_like(shift.low))
        return _Progress(index + 1, earlier, reference.more(shift), before, found)

    return take_block


def _sums_of_stretches(values: Array) -> Array:
    """`sum(values[s : t + 1])`, and infinite where t < s."""
    place = jnp.arange(len(values))
    sums = jnp.where(place[:, None] <= place, values[:, None], 0).sum(0)
    return jnp.where(place[:, None] <= place, sums - (sums - values)[:, None], jnp.inf)


def _entries(before: Wide, offers: Offers) -> Wide:
    """The total before each of a block's points."""
    return jax.tree.map(
        lambda first, totals: jnp.concatenate([first[None], totals[:-1]]), before, offers.total
    )


def _settled(offers: Offers, entries: Callable[[Offers], Wide], steps: Array, first_start: Array) -> Offers:
    """Let the block's own starts improve its stops until none can.

    That takes a round for each change in the block, and one more where a huge cost blurred the first.
    """

    def improve(state: tuple[Offers, Array, Array]) -> tuple[Offers, Array, Array]:
        offers, _, rounds = state
        new = best_offers(entries(offers), steps, first_start, offers.total.high)
        offers, is_better = offers.improved_by(new)
        return offers, is_better.any(), rounds + 1

    start = offers, offers.start[0] >= 0, jnp.int32(0)
    return lax.while_loop(lambda state: state[1] & (state[2] < 2 * len(steps)), improve, start)[0]
