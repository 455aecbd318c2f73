"""Walk through a filter's blocks again, from the runs that it saved before each."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from jaxcp.backend.recursions import Bundle
from jaxcp.base.arrays import joined
from jaxcp.bayes.recursion import IMPOSSIBLE, Met
from jaxcp.bayes.stops import Stops
from jaxcp.bayes.walking import Block, Layout

Memory = TypeVar("Memory")
Notes = TypeVar("Notes")
Result = TypeVar("Result")


class Saved(NamedTuple):
    """The earlier runs, before a block."""

    kept: Bundle
    log_mass: Array


class Totals(NamedTuple):
    """Log weights at each point of a block, given the points before the block."""

    starting: Array  # of a run's starting with the point, before it is seen
    ending: Array  # of any run's ending with it
    overall: Array


class Trail(NamedTuple):
    """What the filter leaves for a second pass."""

    layout: Layout
    stages: list[slice]
    saved: list[Saved]  # by stage
    totals: Totals
    last_time: Array

    def num_slots(self, stage: int) -> int:
        """Of that stage's `Stops`."""
        return (self.stages[stage].stop + 1) * self.layout.width

    def scan(
        self,
        stage: int,
        follow: Callable[[Memory, Stops[Notes]], tuple[Memory, Result]],
        memory: Memory,
        note: Callable[[Met], Notes],
        *,
        reverse: bool = False,
    ) -> tuple[Memory, Result]:
        """Scan `follow` over the `Stops` of one stage's blocks."""
        width, blocks = self.layout.width, self.stages[stage]
        layout = self.layout.narrowed(blocks.stop * width)
        times = jnp.arange(self.totals.overall.size, dtype="int32").reshape(-1, width)
        of_stage = jax.tree.map(lambda leaf: leaf[blocks], (times, layout.blocks, self.totals))

        def take_block(memory: Memory, block: PyTree) -> tuple[Memory, Result]:
            return follow(memory, _stops(layout, self.last_time, note, *block))

        return lax.scan(take_block, memory, (self.saved[stage], *of_stage), reverse=reverse)


def _stops(
    layout: Layout,
    last_time: Array,
    note: Callable[[Met], Notes],
    saved: Saved,
    time: Array,
    points: Block,
    totals: Totals,
) -> Stops[Notes]:
    kept = joined([layout.empty, saved.kept.arrays], -1)
    before = jnp.concatenate([totals.starting[::-1], saved.log_mass])
    runs = 1 - layout.width, len(before)
    walked, notes = layout.walk_keeping(*runs, kept, points, note)
    if_ending = layout.during(points).hazards_of(*runs).ends - totals.ending[:, None]
    closing = jnp.where((time == last_time)[:, None], -totals.overall[:, None], if_ending)
    log_share = jnp.clip(walked.log_joint + before + closing, IMPOSSIBLE, 0)
    return Stops(time, jnp.where((time <= last_time)[:, None], log_share, IMPOSSIBLE), notes)
