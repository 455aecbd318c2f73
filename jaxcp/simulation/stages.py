"""One cell's worth of replications, and how to simulate them in chunks."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxcp.backend import devices
from jaxcp.backend.snapshots import Snapshot
from jaxcp.base import checks
from jaxcp.simulation.checkpoint import Outcomes, Totals

MOST_REPS = 2**31 - 2**27  # leaves room for the last chunk in a 32-bit index

Absorb = Callable[[Totals, Outcomes, int], None]  # adds the outcomes that start at an index


class Stage(NamedTuple):
    """What to simulate, and how to add it up."""

    cell: dict[str, object]
    functions: list[Snapshot]  # all of the user's code that it runs
    num_reps: int
    block_size: int
    simulate: Callable[[Array], dict[str, Array]]  # each block's first index -> arrays [blocks, size, ...]
    absorber: Callable[
        [list[Totals]], Absorb
    ]  # from the totals of all stages, of which it reads earlier ones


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

    def outcomes(self, stage: Stage, start: int, stop: int) -> Iterator[tuple[int, Outcomes]]:
        """The replications from `start` to `stop`, as each chunk's first index and its outcomes."""
        wanted = None if self.chunk_size is None else self.chunk_size // stage.block_size
        count = devices.blocks_per_chunk(self.mesh, math.ceil(stage.num_reps / stage.block_size), wanted)
        offsets = np.arange(count, dtype=np.uint32) * np.uint32(stage.block_size)

        def simulate(first: int) -> tuple[int, Outcomes]:
            arrays = stage.simulate(devices.scatter(self.mesh, offsets + np.uint32(first)))
            wanted = slice(max(start - first, 0), stop - first)
            host = {name: np.asarray(array) for name, array in arrays.items()}
            return first + wanted.start, {
                name: a.reshape(-1, *a.shape[2:])[wanted] for name, a in host.items()
            }

        # A block may draw from one key, so a run that ended inside one goes on from that block's start.
        block_start = start - start % stage.block_size
        firsts = range(block_start, stop if start < stop else 0, count * stage.block_size)
        return devices.on_threads(simulate, firsts, devices.num_threads(self.mesh))


def num_outcomes(outcomes: Outcomes) -> int:
    """How many replications there are."""
    return len(next(iter(outcomes.values())))
