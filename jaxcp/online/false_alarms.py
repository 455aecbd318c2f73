"""Set a threshold for a mean time between false alarms."""

import dataclasses
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp.backend.entry import entry_point
from jaxcp.backend.snapshots import Reader
from jaxcp.base import checks
from jaxcp.base.callables import Traceable
from jaxcp.base.random import as_threefry, derive_key
from jaxcp.base.results import Calibration
from jaxcp.noise import Noise, draw, gaussian
from jaxcp.online.stream import Detector, run

_STREAMS = 32
_SEARCH_ROUNDS = 7
_SEARCH_ALARMS = 8  # expected in each stream of a round
_LONGEST_BLOCK = 2**15
_PILOT_BLOCKS = 2**12
_BRACKET = 0.25  # the last two thresholds are this far to each side, in the log of the pilot's tail share
_MEAN_TIME = checks.Rule("from 5 to 10**7 points", lambda x: (x >= 5) & (x <= 10**7))


@entry_point
def calibrate(
    key: Array,
    detector: Detector,
    mean_time: float,
    *,
    noise: Noise | None = None,
    num_alarms: int = 4096,
) -> Calibration:
    """Find the threshold at which false alarms come `mean_time` points apart on average.

    Pass the result to `detector.with_threshold`. It simulates about `1.5 * num_alarms * mean_time` points.

    Args:
        key: A random key.
        detector: An online detector. Its own threshold is ignored.
        mean_time: The wanted mean time between false alarms; static.
        noise: A function `(key, shape)`. For a detector that expects Gaussian data it has unit variance, and
            is put on the detector's own mean and sd; Gaussian by default. For other models it must give the
            data itself. It is drawn in independent blocks of at most 32,768 points.
        num_alarms: How many alarms the estimate rests on. The mean time is off by about its inverse root.
    """
    _MEAN_TIME.check_scalar(mean_time=mean_time)
    checks.check_static_count(minimum=2 * _STREAMS * _SEARCH_ALARMS, num_alarms=num_alarms)
    if not isinstance(detector, Detector) or detector._point_shapes[1]:
        raise ValueError("detector must be an online detector without covariates")
    if not getattr(detector, "restart", True):
        raise ValueError("detector must have restart=True, or one false alarm would run into the next")
    if noise is None and detector._null() is None:
        raise ValueError(
            "noise must be given for this model: a function (key, shape) that draws data with no change"
        )
    noise = gaussian() if noise is None else noise
    checks.check_noise(noise=noise)
    key, (_, length) = checks.as_key(key), _blocks(mean_time)
    source = Reader().snapshot(noise, as_threefry(key), (_STREAMS, *detector._point_shapes[0], length))
    from_origin = dataclasses.replace(detector, origin=None)  # type: ignore[type-var]
    return _calibrate(key, from_origin, Traceable.of(source), float(mean_time), num_alarms)


def _blocks(mean_time: float) -> tuple[int, int]:
    """How many blocks each stream takes in a round, and their length."""
    num_blocks = math.ceil(_SEARCH_ALARMS * mean_time / _LONGEST_BLOCK)
    return num_blocks, math.ceil(_SEARCH_ALARMS * mean_time / num_blocks)


@partial(jax.jit, static_argnames=("mean_time", "num_alarms"))
def _calibrate(
    key: Array, detector: Detector, noise: Traceable, mean_time: float, num_alarms: int
) -> Calibration:
    num_blocks, length = _blocks(mean_time)
    final_rounds = math.ceil(num_alarms / (2 * _STREAMS * _SEARCH_ALARMS))
    expected = _STREAMS * num_blocks * length / mean_time
    centre, sd = (jnp.asarray(value)[..., None] for value in detector._null() or (0, 1))

    def simulate(threshold: Array, state: Any, round_index: Array) -> tuple[Any, Array, Array, Array]:
        """One round: the streams' state, the alarms, the points not valid, and a sample of statistics."""

        def block(state: Any, index: Array) -> tuple[Any, Any]:
            shape = (_STREAMS, *detector._point_shapes[0], length)
            xs = centre + sd * draw(noise.value, derive_key(key, round_index + 4, index), shape)
            state, info = run(detector.with_threshold(threshold), xs, state)
            # Peaks over short spans: a bounded sample whose upper tail is that of the statistic.
            span = math.ceil(length * num_blocks / (_PILOT_BLOCKS / _STREAMS))
            peaks = jnp.pad(jnp.nan_to_num(info.statistic), ((0, 0), (0, -length % span))).reshape(
                _STREAMS, -1, span
            )
            return state, (info.alarm.sum(), (~info.valid).sum(), peaks.max(-1))

        state, (alarms, invalid, peaks) = lax.scan(block, state, jnp.arange(num_blocks))
        return state, alarms.sum(), invalid.sum(), peaks.ravel()

    fresh = detector.init(_STREAMS)
    peaks = jnp.sort(simulate(jnp.asarray(jnp.inf), fresh, jnp.int32(0))[3], descending=True)

    def threshold_at(log_rank: Array) -> Array:
        return jnp.interp(jnp.exp(log_rank), jnp.arange(1, len(peaks) + 1), peaks)

    def search(carry: Any, index: Array) -> tuple[Any, Any]:
        # Rounds first bisect the pilot's ranks, then alternate between the two sides of the answer.
        state, low, high = carry
        is_final = index > _SEARCH_ROUNDS
        log_rank = (low + high) / 2 + is_final * _BRACKET * (2 * (index % 2) - 1)
        state, alarms, invalid, _ = simulate(threshold_at(log_rank), state, index)
        low = jnp.where(~is_final & (alarms < expected), log_rank, low)
        high = jnp.where(~is_final & (alarms >= expected), log_rank, high)
        return (state, low, high), (threshold_at(log_rank), alarms, invalid)

    start = fresh, jnp.zeros(()), jnp.log(jnp.asarray(len(peaks), float))
    thresholds, alarms, invalid = lax.scan(
        search, start, jnp.arange(1, _SEARCH_ROUNDS + 2 * final_rounds + 1)
    )[1]
    counts = alarms[_SEARCH_ROUNDS:].reshape(final_rounds, 2).sum(0)
    log_excess = jnp.log(counts / (expected * final_rounds))
    slope = (thresholds[-1] - thresholds[-2]) / (log_excess[1] - log_excess[0])
    # A statistic on a lattice, or one that can't alarm so often, has no such threshold.
    valid = (abs(log_excess.mean()) < 2 * _BRACKET) & (slope < 0)
    blank = jnp.where(valid, 1, jnp.nan)
    threshold = thresholds[-1] - slope * log_excess[1]
    return Calibration(threshold * blank, -slope / jnp.sqrt(counts.sum()) * blank, invalid.sum(), valid)
