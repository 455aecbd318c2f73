"""Draw the series of a comparison, and run its detectors on them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcp.backend import devices, sizing
from jaxcp.backend.sharing import sharing_work
from jaxcp.backend.snapshots import Snapshot
from jaxcp.base.callables import HostKey, Traceable
from jaxcp.base.random import derive_key
from jaxcp.base.types import Shape
from jaxcp.noise import draw
from jaxcp.simulation.alternatives import Step, scores_on_mask
from jaxcp.simulation.judges import Finding

CHANGED = "shifted "  # begins the names of the changed series' outcomes

_KEYS_A_STREAM = 2  # one for the noise and one for the detectors
_NUM_STREAMS = 2
_ALTERATIONS = np.uint32(2**31)  # a counter that the detectors' own draws do not reach

_Outcomes = dict[str, Array]


class Trial(NamedTuple):
    """What one stage does with each series."""

    key: HostKey
    stream: int
    noise: Snapshot
    block_shape: Shape  # the series have `n` points, and are padded to this
    n: int
    judges: list[Snapshot]
    tolerance: int
    judges_nulls: bool = True
    change: Step | Snapshot | None = None  # the snapshot is of an `Alteration`

    @property
    def functions(self) -> list[Snapshot]:
        return [self.noise, *self.judges, *([self.change] if isinstance(self.change, Snapshot) else [])]

    def simulate(self, thresholds: np.ndarray, map_blocks: devices.MapBlocks, firsts: Array) -> _Outcomes:
        """The outcomes of the blocks that start at `firsts`."""
        # Separate programs, so that a detector compiles once for all noises and changes, and they once for all.
        source = self.key, self.stream, self.n, Traceable.of((self.noise, self.block_shape))
        blocks = map_blocks(_draw_block, source, firsts, gather=False)
        panel = _Panel(Traceable.of(self.judges), thresholds, self.n)
        outcomes, changed = {}, {}
        if self.judges_nulls:
            outcomes = map_blocks(_judge_stepped, (panel, Step(0.0, 0, 0)), blocks)
            del outcomes["power"]
        if isinstance(self.change, Step):
            changed = map_blocks(_judge_stepped, (panel, self.change), blocks)
        elif self.change is not None:
            altered = map_blocks(_alter_block, Traceable.of(self.change), blocks, gather=False)
            margin = Traceable.of(min(self.tolerance, self.block_shape[-1]))
            changed = map_blocks(_judge_altered, (panel, margin), altered)
        return outcomes | {CHANGED + name: values for name, values in changed.items()}


def _draw_block(shared: tuple[HostKey, Array, Array, Traceable], first: Array) -> tuple[Array, Array]:
    host_key, stream, n, source = shared
    noise, shape = source.value
    counters = (n * _NUM_STREAMS + stream) * _KEYS_A_STREAM + jnp.arange(_KEYS_A_STREAM)
    noise_key, detector_key = jax.vmap(derive_key, (None, 0, None))(host_key.key, counters, first)
    return detector_key, draw(noise, noise_key, shape)


def _alter_block(alteration: Traceable, block: tuple[Array, Array]) -> tuple[Array, Array, Array]:
    key, noise = block
    keys = jax.vmap(partial(derive_key, key, _ALTERATIONS))(jnp.arange(len(noise)))
    y, is_change = jax.vmap(alteration.value)(keys, noise)
    return key, y, is_change


class _Panel(NamedTuple):
    """The detectors, with their thresholds as `[3, detectors]`."""

    judges: Traceable
    thresholds: Array | np.ndarray
    n: Array | int

    def outcomes(self, score: Callable[..., _Outcomes], key: Array, y: Array, *truths: Array) -> _Outcomes:
        """`[series, ..., detectors]`. `score` takes a series' `truths`, and then a finding."""

        def of_finding(found: Finding, truths: list[Array]) -> _Outcomes:
            fields = {name: value for name, value in found._asdict().items() if name != "is_change"}
            return fields | score(*truths, found)

        def of_series(row: tuple[Array, ...]) -> list[_Outcomes]:
            (series, *truths), judges = row, zip(self.judges.value, self.thresholds.T)
            with sharing_work():
                return [of_finding(judge(key, series, own), truths) for judge, own in judges]

        y = jnp.where(jnp.arange(y.shape[-1]) < self.n, y, jnp.nan)
        points_each = max(judge.fingerprint.largest_array for judge in self.judges.value)
        by_judge = sizing.in_pieces(jax.vmap(of_series), (y, *truths), points_each)
        return jax.tree.map(lambda *columns: jnp.stack(columns, -1), *by_judge)


def _judge_stepped(shared: tuple[_Panel, Step], block: tuple[Array, Array]) -> _Outcomes:
    (panel, step), (key, noise) = shared, block
    level = jnp.where(jnp.arange(noise.shape[-1]) >= step.onset, step.shift, 0)
    return panel.outcomes(step.scores, key, noise + level.astype(noise.dtype))


def _judge_altered(shared: tuple[_Panel, Traceable], block: tuple[Array, Array, Array]) -> _Outcomes:
    panel, tolerance = shared
    return panel.outcomes(partial(scores_on_mask, panel.n, tolerance.value), *block)
