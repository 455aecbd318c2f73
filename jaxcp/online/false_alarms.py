"""Set a threshold for a mean time between false alarms."""

import math
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcp.backend.compiling import program
from jaxcp.backend.entry import entry_point
from jaxcp.base import checks
from jaxcp.base.callables import Traceable
from jaxcp.base.random import FIRST_FREE_STREAM, derive_key
from jaxcp.base.results import Calibration
from jaxcp.base.types import Number
from jaxcp.noise import Noise, draw
from jaxcp.online.detector import Detector, run
from jaxcp.online.stream import State
from jaxcp.online.trials import from_origin, noise_for, on_own_scale

_STREAMS = 32
_SEARCH_ROUNDS = 7
_SEARCH_ALARMS = 8  # expected in each stream of a round
_BLOCK = 2**12  # points drawn at once
_PIECE = 2**7  # points run at once; also how many peaks each stream gives
_BRACKET = 0.25  # the last two thresholds are this far to each side, in the log of the pilot's tail share
MEAN_TIME = checks.Rule("from 5 to 10**7 points", lambda x: (x >= 5) & (x <= 10**7))


@entry_point
def calibrate(
    key: Array,
    detector: Detector,
    mean_time: Number,
    *,
    noise: Noise | None = None,
    num_alarms: int = 4096,
) -> Calibration:
    """Find the threshold at which false alarms come `mean_time` points apart on average.

    Pass the result to `detector.with_threshold`. It simulates about `1.5 * num_alarms * mean_time` points.

    Args:
        key: A random key.
        detector: An online detector. Its own threshold is ignored.
        mean_time: The wanted mean time between false alarms. A new one does not recompile.
        noise: A function `(key, shape)`. For a detector that expects Gaussian data it has unit variance, and
            is put on the detector's own mean and sd; Gaussian by default. For other models it must give the
            data itself. It is drawn in independent blocks of 4,096 points.
        num_alarms: How many alarms the estimate rests on. The mean time is off by about its inverse root.
    """
    MEAN_TIME.check_scalar(mean_time=mean_time)
    checks.check_static_count(minimum=2 * _STREAMS * _SEARCH_ALARMS, num_alarms=num_alarms)
    key, detector = checks.as_key(key), from_origin(detector)
    if not getattr(detector, "restart", True):
        raise ValueError("detector must have restart=True, or one false alarm would run into the next")
    source = noise_for(detector, noise, key, (_STREAMS, *detector.point_shape, _BLOCK))
    return _calibrate(key, detector, source, checks.as_floats(mean_time, "mean_time"), num_alarms)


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
    key: Array, detector: Detector, noise: Noise, num_pieces: Array, state: State, index: Array
) -> tuple[State, _Round]:
    """Run the streams through `num_pieces` pieces. Shapes do not depend on that number, so one program serves."""
    pieces_a_block = _BLOCK // _PIECE

    def run_block(block: Array, carry: tuple[State, _Round]) -> tuple[State, _Round]:
        block_key = derive_key(key, FIRST_FREE_STREAM + index, block)
        xs = on_own_scale(detector, draw(noise, block_key, (_STREAMS, *detector.point_shape, _BLOCK)))
        first_piece = block * pieces_a_block

        def run_piece(piece: Array, carry: tuple[State, _Round]) -> tuple[State, _Round]:
            state, so_far = carry
            state, info = run(detector, lax.dynamic_slice_in_dim(xs, piece * _PIECE, _PIECE, -1), state)
            span = ((first_piece + piece) * _PIECE + jnp.arange(_PIECE)) // num_pieces
            return state, _Round(
                so_far.num_alarms + info.alarm.sum(),
                so_far.num_invalid + (~info.valid).sum(),
                so_far.peaks.at[span].max(jnp.nan_to_num(info.statistic).T),
            )

        return lax.fori_loop(0, jnp.minimum(num_pieces - first_piece, pieces_a_block), run_piece, carry)

    nothing = _Round(jnp.zeros((), int), jnp.zeros((), int), jnp.full((_PIECE, _STREAMS), -jnp.inf))
    return lax.fori_loop(0, (num_pieces - 1) // pieces_a_block + 1, run_block, (state, nothing))


@partial(program, static=("num_alarms",))
def _calibrate(
    key: Array, detector: Detector, noise: Traceable, mean_time: Array, num_alarms: int
) -> Calibration:
    is_in_range = MEAN_TIME.holds(mean_time)
    num_pieces = jnp.where(is_in_range, jnp.ceil(_SEARCH_ALARMS * mean_time / _PIECE), 1)
    wanted_alarms = _STREAMS * num_pieces * _PIECE / mean_time  # in a round
    num_pairs = math.ceil(num_alarms / (2 * _STREAMS * _SEARCH_ALARMS))

    def simulate(threshold: Array, state: State, index: Array) -> tuple[State, _Round]:
        tried = detector.with_threshold(threshold)
        return _simulate_round(key, tried, noise.value, num_pieces.astype("int32"), state, index)

    fresh = detector.init(_STREAMS)
    _, pilot = simulate(jnp.asarray(jnp.inf), fresh, jnp.int32(0))
    peaks = jnp.sort(pilot.peaks.ravel(), descending=True)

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
    valid = is_in_range & (abs(log_excess.mean()) < 2 * _BRACKET) & (slope < 0)
    return Calibration(
        jnp.where(valid, threshold, jnp.nan), jnp.where(valid, std_error, jnp.nan), invalid.sum(), valid
    )
