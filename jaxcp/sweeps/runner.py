"""The loop that sweeps and comparisons share: simulate a chunk, add it to the totals, save."""

import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from tqdm import tqdm

from jaxcp.core import checks, devices
from jaxcp.sweeps.checkpoint import Checkpoint, Totals

MOST_REPS = 2**31 - 2**27  # leaves room for the last chunk in a 32-bit index
_QUIET_SECONDS = 2
_SAMPLE_SIZE = 64

Outcomes = dict[str, np.ndarray]  # one entry a replication on axis 0


class Stage(NamedTuple):
    """One cell's worth of replications."""

    num_reps: int
    block_size: int
    simulate: Callable[[Array], dict[str, Array]]  # each block's first index -> arrays [blocks, size, ...]
    absorb: Callable[[Totals, Outcomes, int], None]  # adds the outcomes that start at an index


def check_reps(**options: int) -> None:
    """Check numbers of replications."""
    checks.check_static_count(**options)
    for name, count in options.items():
        if count > MOST_REPS:
            raise ValueError(f"{name} must be at most {MOST_REPS:,}, got {count:,}; split the run over keys")


class Runner:
    """Runs stages in order. Use it in a `with` block."""

    def __init__(
        self,
        mesh: Mesh | None,
        chunk_size: int | None,
        checkpoint: Checkpoint,
        total_reps: int,
        progress: bool,
    ) -> None:
        if chunk_size is not None:
            checks.check_static_count(chunk_size=chunk_size)
        self.mesh = devices.flat_mesh(mesh)
        self._chunk_size = chunk_size
        self._checkpoint = checkpoint
        self._stages_run = 0
        self._is_verified = False
        if self.mesh.is_multi_process:
            multihost_utils.assert_equal(
                np.array([done % 2**31 for done in (len(checkpoint.done), sum(checkpoint.done.values()))]),
                "checkpoint must be on a file system that all processes share.",
            )
        self._bar = tqdm(
            total=total_reps,
            initial=sum(checkpoint.done.values()),
            unit="rep",
            unit_scale=True,
            delay=_QUIET_SECONDS,
            mininterval=0.2 if sys.stderr.isatty() else 5,
            leave=False,
            disable=not progress or jax.process_index() != 0,
        )

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, error_type: Any, *_: Any) -> None:
        self._bar.close()
        # After an error the totals may hold half a chunk, so the last save stands.
        if error_type is None:
            self._checkpoint.save()

    def run(self, stage: Stage) -> Totals:
        """The totals over all replications of the next stage."""
        name = str(self._stages_run)
        self._stages_run += 1
        totals = self._checkpoint.totals.setdefault(name, {})
        done = self._checkpoint.done.get(name, 0)
        if self._checkpoint.path is not None and not self._is_verified:
            self._verify(stage)
        for first, outcomes in self._chunks(stage, done):
            stage.absorb(totals, outcomes, first)
            count = len(next(iter(outcomes.values())))
            self._checkpoint.done[name] = first + count
            self._checkpoint.save(only_if_due=True)
            self._bar.update(count)
        return totals

    def _verify(self, stage: Stage) -> None:
        """Names can't tell whether a user's function has changed, but its first results can."""
        _, outcomes = next(self._chunks(stage._replace(num_reps=min(stage.num_reps, _SAMPLE_SIZE)), 0))
        saved = self._checkpoint.totals.setdefault("sample", outcomes)
        self._checkpoint.done.setdefault("sample", 0)
        if saved.keys() != outcomes.keys() or not all(_agree(saved[name], outcomes[name]) for name in saved):
            raise self._checkpoint.mismatch("function: its first results differ")
        self._is_verified = True

    def _chunks(self, stage: Stage, done: int) -> Iterator[tuple[int, Outcomes]]:
        wanted = None if self._chunk_size is None else self._chunk_size // stage.block_size
        count = devices.blocks_per_chunk(self.mesh, math.ceil(stage.num_reps / stage.block_size), wanted)
        offsets = np.arange(count, dtype=np.uint32) * np.uint32(stage.block_size)

        def simulate(first: int) -> tuple[int, Outcomes]:
            arrays = stage.simulate(devices.scatter(self.mesh, offsets + np.uint32(first)))
            host = {name: np.asarray(array) for name, array in arrays.items()}
            return first, {
                name: a.reshape(-1, *a.shape[2:])[: stage.num_reps - first] for name, a in host.items()
            }

        firsts = range(done, stage.num_reps, len(offsets) * stage.block_size)
        return devices.on_threads(simulate, firsts, devices.num_threads(self.mesh))


def _agree(saved: np.ndarray, fresh: np.ndarray) -> bool:
    """Equal but for rounding on other hardware, which may also flip a rare verdict."""
    count = min(len(saved), len(fresh))
    if saved.shape[1:] != fresh.shape[1:]:
        return False
    return bool(np.isclose(saved[:count], fresh[:count], rtol=1e-3, atol=1e-6, equal_nan=True).mean() >= 0.98)
