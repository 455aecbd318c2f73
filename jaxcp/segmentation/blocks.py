"""The costs of the segments that stop in one block of time."""

from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp.backend.arithmetic import stored
from jaxcp.backend.loops import entry, sums_down_rows
from jaxcp.base.special import Wide
from jaxcp.costs.base import Cost, Mergeable, Part, Points
from jaxcp.costs.kernel import Kernel
from jaxcp.costs.parts import either, extended, singles


class Block(NamedTuple):
    """A few points, with time last. The series' blocks are stacked on a first axis."""

    singles: Part
    x: Array


class Triangle(NamedTuple):
    """The segments that both start and stop in a block."""

    costs: Array  # [first point, last point]; meaningless below the diagonal
    from_first: Part  # from the block's first point to each
    to_last: Part  # from each point to the block's last


class Stops(NamedTuple):
    """A block, as the starts before it see it."""

    index: Array  # type: ignore[assignment]
    triangle: Triangle
    fresh: Wide  # the total of a segment that starts with the block, before any point
    ceiling: (
        Array  # a total that the block's own starts reach at each stop, less the cost of its points so far
    )

    @property
    def width(self) -> int:
        return len(self.ceiling)

    @property
    def time(self) -> Array:
        """How many points come before the block."""
        return self.index * self.width

    def lengths_from(self, tile: Array) -> Array:
        """Of the segments `[start, stop]` that start in an earlier block."""
        place = jnp.arange(self.width, dtype="int32")
        return (self.time - tile * self.width + 1) + place - place[:, None]


def in_blocks(values: Array, width: int) -> Array:
    """`[..., n]` as `[blocks, ..., width]`. The last entry fills the last block."""
    padded = jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % width)], "edge")
    return jnp.moveaxis(padded.reshape(*values.shape[:-1], padded.shape[-1] // width, width), -2, 0)


class PointByPoint(NamedTuple):
    """For a cost with statistics: step them through the block."""

    cost: Cost
    blocks: Block

    @classmethod
    def of(cls, cost: Cost, points: Points, width: int) -> "PointByPoint":
        return cls(
            cost, jax.tree.map(lambda leaf: in_blocks(leaf, width), Block(singles(cost, points), points.x))
        )

    def _points(self, index: Array) -> Block:
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0)[..., None], entry(self.blocks, index))

    def triangle(self, index: Array) -> Triangle:
        """Of one block."""
        alone = entry(self.blocks.singles, index)
        place = jnp.arange(len(alone.count), dtype="int32")

        def take_in(parts: Part, step: tuple[Array, Block]) -> tuple[Part, tuple[Array, Part]]:
            time, point = step
            parts = either(place < time, extended(self.cost, parts, point.singles, point.x), alone)
            return parts, (self.cost.of_part(parts), jax.tree.map(lambda leaf: leaf[..., 0], parts))

        to_last, by_stop = lax.scan(take_in, alone, (place, self._points(index)))
        costs, from_first = by_stop
        return Triangle(costs.T, jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), from_first), to_last)

    def through(self, parts: Part, tile: Array, index: Array, later: Part) -> tuple[Array, Part, Part]:
        """Extend the segments that start in block `tile` through block `index`.

        Gives their costs `[start, stop]`, and their parts. `later` is passed on from each tile to the one before.
        """

        def take_in(parts: Part, point: Block) -> tuple[Part, Array]:
            parts = extended(self.cost, parts, point.singles, point.x)
            return parts, self.cost.of_part(parts)

        parts, costs = lax.scan(take_in, parts, self._points(index))
        return costs.T, parts, later


class _Sides(NamedTuple):
    """A block, cut into stretches of one length."""

    from_first: Part  # from its stretch's first point to each point
    to_last: Part  # from each point to its stretch's last

    def doubled(self, cost: Mergeable, length: int) -> "_Sides":
        """With each two stretches of `length` points as one."""
        from_first, to_last = jax.tree.map(lambda leaf: leaf.reshape(*leaf.shape[:-1], -1, 2, length), self)
        first_half = jax.tree.map(lambda leaf: leaf[..., :1, -1:], from_first)
        second_half = jax.tree.map(lambda leaf: leaf[..., 1:, -1:], from_first)
        is_second = jnp.arange(2)[:, None] == 1
        in_pairs = _Sides(
            from_first=either(is_second, cost.joined(first_half, from_first), from_first),
            to_last=either(is_second, to_last, cost.joined(to_last, second_half)),
        )
        return jax.tree.map(lambda leaf: leaf.reshape(*leaf.shape[:-3], -1), in_pairs)


class ByHalves(PointByPoint):
    """For a cost that merges, where the width is a power of two. A triangle then takes log2(width) steps."""

    @classmethod
    def of(cls, cost: Cost, points: Points, width: int) -> "PointByPoint":
        if not points.weight.ndim:
            # A constant in place of each series' own 1 lets a batch share what follows from lengths alone.
            points = points._replace(weight=jnp.ones((), points.weight.dtype))
        return super().of(cost, points, width)

    def triangle(self, index: Array) -> Triangle:
        cost, alone = cast(Mergeable, self.cost), entry(self.blocks.singles, index)
        alone = alone._replace(stats=stored(alone.stats))
        last = jnp.arange(len(alone.count), dtype="int32")
        first = last[:, None]
        by_first = partial(jax.tree.map, lambda leaf: leaf[..., None])
        by_last = partial(jax.tree.map, lambda leaf: leaf[..., None, :])

        # A segment is cut in the middle of the shortest stretch that holds it.
        earlier, later = by_first(alone), by_last(alone)
        sides = _Sides(alone, alone)
        for level in range(len(last).bit_length() - 1):
            is_cut = first ^ last >= 2**level
            earlier = either(is_cut, by_first(sides.to_last), earlier)
            later = either(is_cut, by_last(sides.from_first), later)
            sides = sides.doubled(cost, 2**level)
        parts = either(first == last, earlier, cost.joined(earlier, later))
        return Triangle(cost.of_part(parts), sides.from_first, sides.to_last)


class PairByPair(NamedTuple):
    """The same for a kernel, from the distances between two blocks' points."""

    cost: Kernel
    blocks: Block

    @classmethod
    def of(cls, cost: Kernel, points: Points, width: int) -> "PairByPair":
        ones = jnp.ones_like(points.x, shape=points.x.shape[-1:])
        whole = Block(Part(ones, ones * points.weight, 0 * ones), jnp.atleast_2d(points.x))
        return cls(cost, jax.tree.map(lambda leaf: in_blocks(leaf, width), whole))

    def _distances(self, earlier: Block, later: Block) -> Array:
        weights = earlier.singles.weight[:, None] * later.singles.weight
        return weights * self.cost.distance(earlier.x[:, :, None], later.x[:, None])

    def triangle(self, index: Array) -> Triangle:
        block = entry(self.blocks, index)
        place = jnp.arange(len(block.singles.count), dtype="int32")
        length = jnp.maximum(place - place[:, None] + 1, 0).astype(block.x.dtype) * block.singles.count
        weight = sums_down_rows(jnp.where(length > 0, block.singles.weight[:, None], 0), reverse=True)
        parts = Part(length, weight, _sums_between(jnp.triu(self._distances(block, block), 1)))
        from_first, to_last = (jax.tree.map(pick, parts) for pick in (lambda a: a[0], lambda a: a[:, -1]))
        return Triangle(self.cost.of_part(parts), from_first, to_last)

    def through(self, parts: Part, tile: Array, index: Array, later: Part) -> tuple[Array, Part, Part]:
        # `later.stats` sums the pairs that end in the block and begin after this tile.
        across = (
            _sums_between(self._distances(entry(self.blocks, tile), entry(self.blocks, index))) + later.stats
        )
        grown = Part(
            count=parts.count[:, None] + later.count,
            weight=parts.weight[:, None] + later.weight,
            stats=parts.stats[:, None] + across,
        )
        return (
            self.cost.of_part(grown),
            jax.tree.map(lambda a: a[:, -1], grown),
            later._replace(stats=across[0]),
        )


def _sums_between(terms: Array) -> Array:
    """For each `[s, t]`, the sum of `terms[s:, : t + 1]`."""
    return sums_down_rows(sums_down_rows(terms.T).T, reverse=True)


BlockCosts = PointByPoint | PairByPair


def block_costs(cost: Cost, points: Points, width: int) -> BlockCosts:
    """The way that suits a prepared cost."""
    return (
        PairByPair.of(cost, points, width)
        if isinstance(cost, Kernel)
        else PointByPoint.of(cost, points, width)
    )
