"""One cell's worth of replications, and how to simulate them in chunks."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh

from jaxcp.backend import devices, sizing
from jaxcp.backend.snapshots import Snapshot
from jaxcp.base import checks
from jaxcp.simulation.checkpoint import Outcomes, Totals
from jaxcp.simulation.tallies import Chunk, Tally

MOST_REPS = 2**31 - 2**27  # leaves room for the last chunk in a 32-bit index

Absorb = Callable[[Totals, Outcomes, int], None]  # adds the outcomes that start at an index


class Stage(NamedTuple):
    """What to simulate, and how to add it up."""

    cell: dict[str, object]
    functions: list[Snapshot]  # all of the user's code that it runs
    num_reps: int
    block_size: int
    # These take the totals of all stages, of which they read earlier ones.
    simulator: Callable[[list[Totals]], sizing.Simulate]  # from blocks' first indices to [blocks, size, ...]
    absorber: Callable[[list[Totals]], Absorb]
    tally: (
        Callable[[list[Totals], Totals], Tally] | None
    )  # for its own totals, unless they hold every outcome


def check_reps(**options: int) -> None:
    """Check numbers of replications."""
    checks.check_static_count(**options)
    for name, count in options.items():
        if count > MOST_REPS:
            raise ValueError(f"{name} must be at most {MOST_REPS:,}, got {count:,}; split the run over keys")


class Chunking(NamedTuple):
    """Where replications run, and about how many at once. Neither changes a draw."""

    mesh: Mesh
    chunk_size: int | None

    @classmethod
    def checked(cls, mesh: Mesh | None, chunk_size: int | None) -> "Chunking":
        if chunk_size is not None:
            checks.check_static_count(chunk_size=chunk_size)
        return cls(devices.flat_mesh(mesh), chunk_size)

    def outcomes(
        self, stage: Stage, totals: list[Totals], start: int, stop: int
    ) -> Iterator[tuple[int, Outcomes]]:
        """The replications from `start` to a later `stop`, as each chunk's first index and its outcomes."""
        if devices.is_gpu(self.mesh):
            return map(Chunk.read, devices.one_ahead(self.chunks(stage, totals, start, stop)))
        launch, firsts = self._plan(stage, totals, start, stop)
        return devices.on_threads(lambda first: launch(first).read(), firsts, devices.num_threads(self.mesh))

    def chunks(self, stage: Stage, totals: list[Totals], start: int, stop: int) -> Iterator[Chunk]:
        """The same, left on the devices. Each is started when it is asked for."""
        return map(*self._plan(stage, totals, start, stop))

    def _plan(
        self, stage: Stage, totals: list[Totals], start: int, stop: int
    ) -> tuple[Callable[[int], Chunk], range]:
        """How to start a chunk from its first index, and those indices."""
        size, simulate = stage.block_size, stage.simulator(totals)
        wanted = None if self.chunk_size is None else self.chunk_size // size
        total = math.ceil(stage.num_reps / size)
        count = sizing.blocks_per_chunk(self.mesh, simulate, total, size, wanted)
        offsets = np.arange(count, dtype=devices.INDEX) * devices.INDEX(size)
        map_blocks = devices.mapper(self.mesh)

        def launch(first: int) -> Chunk:
            blocks = simulate(map_blocks, devices.scatter(self.mesh, offsets + devices.INDEX(first)))
            return Chunk(blocks, first, max(start, first), min(stop, first + count * size))

        # A block may draw from one key, so a run that ended inside one goes on from that block's start.
        return launch, range(start - start % size, stop, count * size)


def num_outcomes(outcomes: Outcomes) -> int:
    """How many replications there are."""
    return len(next(iter(outcomes.values())))
