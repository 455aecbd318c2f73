"""How long a detector takes to see a change."""

import dataclasses
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import ArrayLike, PyTree

from jaxcp.backend.batching import map_series
from jaxcp.backend.compiling import program
from jaxcp.backend.entry import entry_point
from jaxcp.base import checks
from jaxcp.base.callables import Traceable
from jaxcp.base.random import FIRST_FREE_STREAM, derive_key
from jaxcp.base.types import Number
from jaxcp.noise import Noise, draw
from jaxcp.online.detector import Detector
from jaxcp.online.false_alarms import MEAN_TIME, calibrate
from jaxcp.online.stream import State, run_to_alarm
from jaxcp.online.trials import from_origin, noise_for, on_own_scale

_BLOCK = 2**10  # points drawn at once for each stream
_GROUP = 2**9  # streams drawn at once
_POINTS_TO_LEARN = 200
_PATIENCE, _LONGEST_WAIT = 1.5, 100  # for a group's mean and for one stream, in units of `max_delay`
_FEWEST_STREAMS = 2  # for a standard error
_CHANGE_AT = checks.Rule("a whole number from 0 to 10**7", lambda x: (x >= 0) & (x <= 10**7) & (x % 1 == 0))
_MAX_DELAY = checks.Rule("from 1 to 10**7 points", lambda x: (x >= 1) & (x <= 10**7))


class Delay(NamedTuple):
    """The time from a change to the first alarm. Each field has the shape of `shift`."""

    mean: Array
    """In points. An alarm on the first changed point counts as 0."""
    std_error: Array
    num_streams: Array
    """How many streams the mean rests on: those with no false alarm before the change."""
    valid: Array
    """False if the mean is beyond `max_delay`, too few streams reached the change, or a point was not valid."""


class DelayCurve(NamedTuple):
    """Delay against the time between false alarms."""

    mean_time: Array
    """The mean times between false alarms that were asked for, `[m]`."""
    threshold: Array
    """The threshold that gives each."""
    mean: Array
    """The mean delay, `[..., m]`, where the leading axes are those of `shift`."""
    std_error: Array
    """Of the delay at that threshold."""
    valid: Array


@entry_point
def delay(
    key: Array,
    detector: Detector,
    *,
    shift: ArrayLike | None = None,
    change_at: Number | None = None,
    noise: Noise | None = None,
    after: Noise | None = None,
    num_streams: int = 8192,
    max_delay: Number = 10_000,
) -> Delay:
    """Simulate the mean delay of the first alarm after a change, given no alarm before it.

    Args:
        key: A random key. All shifts get the same noise, as do all detectors.
        detector: An online detector, with its threshold.
        shift: The change in level, in the sds that the detector expects; or several to try. With 0, the
            delay is the time to a false alarm.
        change_at: How many points come before the change. By default 0, a cold start; but 200 for a detector
            that must first learn the level, such as BOCD, or FOCuS with no `mean`.
        noise: As for `online.calibrate`. It is drawn in independent blocks of 1,024 points.
        after: The noise from the change on, for a change that is not just a shift, such as one of a rate.
        num_streams: How many streams to simulate, rounded up to a multiple of 512.
        max_delay: Give up once the mean delay is seen to be longer than this.
    """
    key, detector = checks.as_key(key), from_origin(detector)
    if shift is None and after is None:
        raise ValueError("shift must be given, in sds; or after, for another kind of change")
    shift = 0.0 if shift is None else shift
    checks.FINITE.check(shift=shift)
    if change_at is None:
        change_at = _POINTS_TO_LEARN if detector.learns_level else 0
    _CHANGE_AT.check_scalar(change_at=change_at)
    _MAX_DELAY.check_scalar(max_delay=max_delay)
    checks.check_static_count(num_streams=num_streams)
    shape = (_GROUP, *detector.point_shape, _BLOCK)
    before = noise_for(detector, noise, key, shape)
    noises = before, None if after is None else noise_for(detector, after, key, shape, "after")
    numbers = {"shift": shift, "change_at": change_at, "max_delay": max_delay}
    floats = {name: checks.as_floats(value, name) for name, value in numbers.items()}
    return _delays(key, detector, noises, **floats, num_groups=-(-num_streams // _GROUP))


@entry_point
def delay_curve(
    key: Array,
    detector: Detector,
    mean_times: ArrayLike,
    *,
    noise: Noise | None = None,
    num_alarms: int = 4096,
    **change: PyTree,
) -> DelayCurve:
    """Calibrate the detector to each mean time between false alarms, and simulate its delay there.

    Args:
        key: A random key.
        detector: An online detector. Its own threshold is ignored.
        mean_times: The mean times between false alarms, `[m]`.
        noise: As for `online.calibrate`.
        num_alarms: The same.
        change: `shift` and any other arguments of `online.delay`.
    """
    times = checks.as_numbers(mean_times, "mean_times")
    if times.ndim != 1 or not len(times):
        raise ValueError(f"mean_times must be a list of at least one number, got shape {times.shape}")
    MEAN_TIME.check(mean_times=times)
    calibration_key, delay_key = jax.random.split(checks.as_key(key))

    def at_mean_time(mean_time: Number) -> tuple[Array, ...]:
        found = calibrate(calibration_key, detector, mean_time, noise=noise, num_alarms=num_alarms)
        # Where no threshold was found it is NaN, at which no point is valid.
        calibrated = dataclasses.replace(detector, threshold=found.threshold)
        waited = delay(delay_key, calibrated, noise=noise, **change)
        return found.threshold, waited.mean, waited.std_error, waited.valid

    columns = zip(*map(at_mean_time, times))
    return DelayCurve(checks.as_floats(times, "mean_times"), *(jnp.stack(column, -1) for column in columns))


class _Streams(NamedTuple):
    """Each stream stops at its first alarm."""

    state: State
    has_alarmed: Array
    valid: Array


_Noises = tuple[Traceable, Traceable | None]  # before the change, and any other one after it


def _draw_block(key: Array, detector: Detector, noises: _Noises, is_changed: Array, shift: Array) -> Array:
    (before, after), shape = noises, (_GROUP, *detector.point_shape, _BLOCK)
    draws = draw(before.value, key, shape)
    if after is not None:
        draws = jnp.where(is_changed, draw(after.value, derive_key(key, FIRST_FREE_STREAM, 0), shape), draws)
    return on_own_scale(detector, draws + jnp.where(is_changed, shift, 0))


def _run_group(
    key: Array, detector: Detector, noises: _Noises, shift: Array, change_at: Array, max_delay: Array
) -> _Streams:
    """Until all streams have alarmed, or they have waited too long."""

    def goes_on(carry: tuple[Array, _Streams]) -> Array:
        _, streams = carry
        waits = jnp.maximum(streams.state.time - change_at, 0)
        is_patient = (waits.mean() <= _PATIENCE * max_delay) & (waits.max() <= _LONGEST_WAIT * max_delay)
        return is_patient & streams.valid.all() & ~streams.has_alarmed.all()

    def take_block(carry: tuple[Array, _Streams]) -> tuple[Array, _Streams]:
        block, streams = carry
        is_changed = block * _BLOCK + jnp.arange(_BLOCK) >= change_at
        xs = _draw_block(derive_key(key, FIRST_FREE_STREAM, block), detector, noises, is_changed, shift)
        counts = jnp.where(streams.has_alarmed, 0, _BLOCK)
        state, alarm, valid = map_series(
            lambda row: run_to_alarm(detector, *row), (streams.state, xs, counts)
        )
        return block + 1, _Streams(state, streams.has_alarmed | alarm, valid)

    fresh = _Streams(detector.init(_GROUP), jnp.zeros(_GROUP, bool), jnp.ones(_GROUP, bool))
    return lax.while_loop(goes_on, take_block, (jnp.int32(0), fresh))[1]


@partial(program, static=("num_groups",))
def _delays(
    key: Array,
    detector: Detector,
    noises: _Noises,
    shift: Array,
    change_at: Array,
    max_delay: Array,
    num_groups: int,
) -> Delay:
    detector = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), detector)
    has_sound_options = _CHANGE_AT.holds(change_at) & _MAX_DELAY.holds(max_delay)
    change_at = jnp.where(has_sound_options, change_at, 0).astype("int32")

    def of_shift(shift: Array) -> Delay:
        def take_group(is_sound: Array, group: Array) -> tuple[Array, Array]:
            patience = jnp.where(is_sound, max_delay, -1)  # after one failure, the rest are not run
            group_key = derive_key(key, FIRST_FREE_STREAM, group)
            streams = _run_group(group_key, detector, noises, shift, change_at, patience)
            return streams.has_alarmed.all() & streams.valid.all(), streams.state.time - 1 - change_at

        is_sound, delays = lax.scan(take_group, has_sound_options, jnp.arange(num_groups))
        is_after, delays = delays >= 0, delays.astype(shift.dtype)
        count, mean = is_after.sum(), jnp.mean(delays, where=is_after)
        std_error = jnp.sqrt(jnp.var(delays, where=is_after, ddof=1) / count)
        valid = is_sound & (count >= _FEWEST_STREAMS) & (mean <= max_delay)
        return Delay(jnp.where(valid, mean, jnp.nan), jnp.where(valid, std_error, jnp.nan), count, valid)

    return jax.tree.map(lambda leaf: leaf.reshape(shift.shape), lax.map(of_shift, shift.ravel()))
