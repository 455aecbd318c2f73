"""Set a threshold for a mean time between false alarms."""

import dataclasses
import math
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcp.backend.compiling import program
from jaxcp.backend.entry import entry_point
from jaxcp.backend.snapshots import Reader
from jaxcp.base import checks
from jaxcp.base.callables import Traceable
from jaxcp.base.random import FIRST_FREE_STREAM, as_threefry, derive_key
from jaxcp.base.results import Calibration
from jaxcp.noise import Noise, draw, gaussian
from jaxcp.online.detector import Detector, run
from jaxcp.online.stream import State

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
    if not isinstance(detector, Detector) or detector.num_covariates:
        raise ValueError("detector must be an online detector without covariates")
    if not getattr(detector, "restart", True):
        raise ValueError("detector must have restart=True, or one false alarm would run into the next")
    if noise is None and detector.expected_noise() is None:
        raise ValueError(
            "noise must be given for this model: a function (key, shape) that draws data with no change"
        )
    noise = gaussian() if noise is None else noise
    checks.check_noise(noise=noise)
    key, (_, length) = checks.as_key(key), _blocks(mean_time)
    source = Reader().snapshot(noise, as_threefry(key), (_STREAMS, *detector.point_shape, length))
    from_origin = dataclasses.replace(detector, origin=None)  # type: ignore[type-var]
    return _calibrate(key, from_origin, Traceable.of(source), float(mean_time), num_alarms)


def _blocks(mean_time: float) -> tuple[int, int]:
    """How many blocks each stream takes in a round, and their length."""
    num_blocks = math.ceil(_SEARCH_ALARMS * mean_time / _LONGEST_BLOCK)
    return num_blocks, math.ceil(_SEARCH_ALARMS * mean_time / num_blocks)


class _Round(NamedTuple):
    """What all streams showed at one threshold."""

    num_alarms: Array
    num_invalid: Array
    peaks: Array  # of the statistic over short spans: a bounded sample whose upper tail is the statistic's


class _Bisection(NamedTuple):
    """The threshold is sought by its rank among the peaks of a run without alarms."""

    streams: State
    low_log_rank: Array
    high_log_rank: Array


def _simulate_round(
    key: Array, detector: Detector, noise: Noise, mean_time: float, state: State, index: Array
) -> tuple[State, _Round]:
    num_blocks, length = _blocks(mean_time)
    span = math.ceil(length * num_blocks / (_PILOT_BLOCKS / _STREAMS))
    centre, sd = (jnp.asarray(value)[..., None] for value in detector.expected_noise() or (0, 1))

    def run_block(state: State, block: Array) -> tuple[State, _Round]:
        block_key = derive_key(key, FIRST_FREE_STREAM + index, block)
        xs = centre + sd * draw(noise, block_key, (_STREAMS, *detector.point_shape, length))
        state, info = run(detector, xs, state)
        spans = jnp.pad(jnp.nan_to_num(info.statistic), ((0, 0), (0, -length % span))).reshape(
            _STREAMS, -1, span
        )
        return state, _Round(info.alarm.sum(), (~info.valid).sum(), spans.max(-1))

    state, blocks = lax.scan(run_block, state, jnp.arange(num_blocks))
    return state, _Round(blocks.num_alarms.sum(), blocks.num_invalid.sum(), blocks.peaks.ravel())


@partial(program, static=("mean_time", "num_alarms"))
def _calibrate(
    key: Array, detector: Detector, noise: Traceable, mean_time: float, num_alarms: int
) -> Calibration:
    num_blocks, length = _blocks(mean_time)
    wanted_alarms = _STREAMS * num_blocks * length / mean_time  # in a round
    num_pairs = math.ceil(num_alarms / (2 * _STREAMS * _SEARCH_ALARMS))

    def simulate(threshold: Array, state: State, index: Array) -> tuple[State, _Round]:
        return _simulate_round(key, detector.with_threshold(threshold), noise.value, mean_time, state, index)

    fresh = detector.init(_STREAMS)
    _, pilot = simulate(jnp.asarray(jnp.inf), fresh, jnp.int32(0))
    peaks = jnp.sort(pilot.peaks, descending=True)

    def try_threshold(search: _Bisection, index: Array) -> tuple[_Bisection, tuple[Array, Array, Array]]:
        # Rounds first bisect the ranks, then alternate between the two sides of the answer.
        is_bisecting, side = index <= _SEARCH_ROUNDS, 2 * (index % 2) - 1
        log_rank = (search.low_log_rank + search.high_log_rank) / 2 + ~is_bisecting * _BRACKET * side
        threshold = jnp.interp(jnp.exp(log_rank), jnp.arange(1, len(peaks) + 1), peaks)
        streams, found = simulate(threshold, search.streams, index)
        is_too_high = found.num_alarms < wanted_alarms
        low = jnp.where(is_bisecting & is_too_high, log_rank, search.low_log_rank)
        high = jnp.where(is_bisecting & ~is_too_high, log_rank, search.high_log_rank)
        return _Bisection(streams, low, high), (threshold, found.num_alarms, found.num_invalid)

    start = _Bisection(fresh, jnp.zeros(()), jnp.log(jnp.asarray(len(peaks), float)))
    rounds = jnp.arange(1, _SEARCH_ROUNDS + 2 * num_pairs + 1)
    _, by_round = lax.scan(try_threshold, start, rounds)
    thresholds, alarms, invalid = by_round

    # Between the two sides, the log of the alarm rate is taken as linear in the threshold.
    alarms_by_side = alarms[_SEARCH_ROUNDS:].reshape(num_pairs, 2).sum(0)
    log_excess = jnp.log(alarms_by_side / (wanted_alarms * num_pairs))
    slope = (thresholds[-1] - thresholds[-2]) / (log_excess[1] - log_excess[0])
    threshold = thresholds[-1] - slope * log_excess[1]
    std_error = -slope / jnp.sqrt(alarms_by_side.sum())
    # A statistic on a lattice, or one that can't alarm so often, has no such threshold.
    valid = (abs(log_excess.mean()) < 2 * _BRACKET) & (slope < 0)
    return Calibration(
        jnp.where(valid, threshold, jnp.nan), jnp.where(valid, std_error, jnp.nan), invalid.sum(), valid
    )
