"""Draw the series of a comparison, and run its detectors on them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxcp.backend import devices, sizing
from jaxcp.backend.sharing import sharing_work
from jaxcp.backend.snapshots import Snapshot
from jaxcp.base.callables import HostKey, Traceable
from jaxcp.base.pytrees import Pytree
from jaxcp.base.random import derive_key
from jaxcp.noise import draw
from jaxcp.simulation.calibration import block_size

Detector = Callable[..., PyTree]  # (y) or (key, y) -> a result with `.statistic` and `.location`
_KEYS_A_STREAM = 2  # one for the noise and one for the detectors
_NUM_STREAMS = 2


class Verdict(Pytree):
    """Any detector as a function from a key and one series to the four outcomes that are scored."""

    detector: Detector
    takes_key: bool

    def __call__(self, key: Array, series: Array) -> dict[str, Array]:
        result = self.detector(key, series) if self.takes_key else self.detector(series)
        statistic = getattr(result, "statistic", result if isinstance(result, Array) else None)
        if statistic is None and not hasattr(result, "detected"):
            raise ValueError(f"detectors must return a result with .statistic, got {type(result).__name__}")
        if jnp.shape(statistic := 0.0 if statistic is None else statistic) != ():
            raise ValueError(f"detectors must give one statistic a series, got shape {jnp.shape(statistic)}")
        return {
            "statistic": jnp.asarray(statistic, series.dtype),
            "location": jnp.asarray(getattr(result, "location", -1), "int32"),
            "detected": jnp.asarray(getattr(result, "detected", -1), "int8"),
            "valid": jnp.logical_and(getattr(result, "valid", True), statistic == statistic),
        }


def simulate_chunk(
    key: HostKey,
    verdicts: list[Snapshot],
    n: int,
    width: int,
    onset: int,
    noise: Snapshot,
    stream: int,
    shift: float | None,
    map_blocks: devices.MapBlocks,
    firsts: Array,
) -> dict[str, Array]:
    """The outcomes of the blocks that start at `firsts`: series of `n` points, padded to `width`."""
    # Two programs, so that a detector compiles once for all noises, and a noise once for all detectors.
    detectors = Traceable.of(verdicts)
    shared = key, stream, n, Traceable.of((noise, width))
    blocks = map_blocks(_draw_block, shared, firsts, gather=False)
    outcomes = map_blocks(_detect_block, (detectors, n, onset, 0.0), blocks)
    if shift is not None:
        shifted = map_blocks(_detect_block, (detectors, n, onset, float(shift)), blocks)
        outcomes |= {f"shifted {name}": values for name, values in shifted.items()}
    return outcomes


def _draw_block(shared: tuple[HostKey, Array, Array, Traceable], first: Array) -> tuple[Array, Array]:
    host_key, stream, n, source = shared
    noise, width = source.value
    counters = (n * _NUM_STREAMS + stream) * _KEYS_A_STREAM + jnp.arange(_KEYS_A_STREAM)
    noise_key, detector_key = jax.vmap(derive_key, (None, 0, None))(host_key.key, counters, first)
    return detector_key, draw(noise, noise_key, (block_size(width), width))


def _detect_block(
    shared: tuple[Traceable, Array, Array, Array], block: tuple[Array, Array]
) -> dict[str, Array]:
    (detectors, n, onset, shift), (key, noise) = shared, block
    time = jnp.arange(noise.shape[-1])
    y = noise + jnp.where(time < n, jnp.where(time >= onset, shift, 0), jnp.nan).astype(noise.dtype)

    def judge(series: Array) -> list[dict[str, Array]]:
        with sharing_work():
            return [verdict(key, series) for verdict in detectors.value]

    points_each = max(verdict.fingerprint.largest_array for verdict in detectors.value)
    verdicts = sizing.in_pieces(jax.vmap(judge), y, points_each)
    return jax.tree.map(lambda *columns: jnp.stack(columns, -1), *verdicts)
