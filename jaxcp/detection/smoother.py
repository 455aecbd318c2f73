"""Score a step, a bend and a pulse at every time, in one pass of a Kalman smoother.

The method is that of de Jong and Penzer (1998). A series is a line, plus an AR(1) term that is a random walk at
φ = 1, plus white noise. Its state is the signal (the line and the AR term together), the slope and the AR term.
Arrays are `[n, fits]`, or broadcast to that: many fits are smoothed side by side.
"""

import enum
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcp.detection.stretches import earlier, scan

_PULSE_VARIANCE = 1000  # times that of an ordinary shock
_LEAST_INFORMATION = 1e-6  # where there is less, the series says nothing about a change
_LEAST_INDEPENDENCE = 1e-3  # of a step and a bend at one time; below it, rounding decides their joint gain


class Kind(enum.IntEnum):
    """What happens at a time."""

    NONE = 0
    STEP = 1
    BEND = 2
    BREAK = 3  # a step and a bend
    PULSE = 4  # an outsize shock, which dies away as the noise does


def is_change(kinds: Array) -> Array:
    """Whether the level or the slope changes for good."""
    return (kinds != Kind.NONE) & (kinds != Kind.PULSE)


def bends(kinds: Array) -> Array:
    """Whether the slope changes."""
    return (kinds == Kind.BEND) | (kinds == Kind.BREAK)


class Points(NamedTuple):
    """A series with its noise, whose variances are known up to one factor."""

    value: Array
    is_observed: Array
    elapsed: Array  # since the point before
    decay: Array  # of the AR term over that time
    shock_variance: Array
    white_variance: Array
    rounding_variance: Array


class _Vector(NamedTuple):
    signal: Array
    slope: Array
    ar: Array


class _Matrix(NamedTuple):
    """The upper triangle of a symmetric matrix over the state."""

    signal: Array
    signal_slope: Array
    signal_ar: Array
    slope: Array
    slope_ar: Array
    ar: Array


class Filtered(NamedTuple):
    """The result of the forward pass."""

    surprise: Array
    precision: Array  # of the surprise; zero where a change absorbs it
    gain: _Vector


class Smoothed(NamedTuple):
    """A gain is the fall in `squares` from adding one change to those that were given."""

    squares: Array  # [fits]; the generalised sum of squared residuals
    log_determinant: Array  # [fits]
    step_gain: Array
    bend_gain: Array
    break_gain: Array
    pulse_gain: Array
    step_score: Array  # a step's size, times its precision
    step_information: Array  # the precision of a step's size
    white_noise: Array
    shock: Array  # to the AR term


def smooth(points: Points, kinds: Array, has_slope: Array) -> Smoothed:
    """Fit the changes in `kinds`, whose sizes are free."""
    return smooth_back(*filter_forwards(points, kinds, has_slope))


def filter_forwards(points: Points, kinds: Array, has_slope: Array) -> tuple[Points, Filtered]:
    """The points with their pulses, and how each differs from what those before it predict."""
    is_first = (jnp.arange(len(kinds)) == 0)[:, None]
    kinds = jnp.where(is_first, jnp.where(has_slope, Kind.BREAK, Kind.STEP), kinds)
    frees_slope = (kinds == Kind.BEND) | (earlier(kinds) == Kind.BREAK)
    is_free = frees_slope | (kinds == Kind.STEP) | (kinds == Kind.BREAK)
    points = points._replace(
        shock_variance=points.shock_variance * jnp.where(kinds == Kind.PULSE, _PULSE_VARIANCE, 1)
    )
    return points, scan(_filter_step, _blank(points), (points, is_free, frees_slope), is_long_step=True)


def _blank(points: Points) -> tuple[_Vector, _Matrix]:
    zero = jnp.zeros_like(points.shock_variance[0])
    return _Vector(*[zero] * 3), _Matrix(*[zero] * 6)


def smooth_back(points: Points, filtered: Filtered) -> Smoothed:
    """The score of a change at any time is a weighted sum of the surprises from that time on."""
    score, information, error, error_precision = scan(
        _smoother_step, _blank(points), (points, filtered), reverse=True, is_long_step=True
    )

    # Rounding counts as white noise, so that a series of ties or a perfect line has a finite likelihood.
    squares = filtered.surprise**2 * filtered.precision + points.rounding_variance * error_precision
    log_variances = -jnp.log(jnp.where(filtered.precision > 0, filtered.precision, 1))
    return Smoothed(
        jnp.where(points.is_observed, squares, 0).sum(0),
        log_variances.sum(0),
        *_gains(score, information, points.elapsed),
        step_score=score.signal,
        step_information=information.signal,
        white_noise=points.white_variance * error,
        shock=points.shock_variance * (score.signal + score.ar),
    )


def _filter_step(
    belief: tuple[_Vector, _Matrix], inputs: tuple[Points, Array, Array]
) -> tuple[tuple[_Vector, _Matrix], Filtered]:
    point, is_free, frees_slope = inputs
    mean, cov = _predicted(*belief, point)
    surprise, variance = point.value - mean.signal, cov.signal + point.white_variance
    precision = jnp.where(point.is_observed & ~is_free, 1 / variance, 0)
    # A change of unknown size fits its first point exactly, which is the limit of an infinite prior variance.
    gain = _Vector(
        jnp.where(is_free, 1, cov.signal * precision),
        jnp.where(frees_slope, 1 / point.elapsed, cov.signal_slope * precision),
        cov.signal_ar * precision,
    )
    # Joseph's form of the update, which holds for any gain. `excess` is zero for the usual one.
    with_signal = _Vector(cov.signal, cov.signal_slope, cov.signal_ar)
    excess = _Vector(*(variance * own - shared for own, shared in zip(gain, with_signal)))
    mean = _Vector(*(part + own * surprise for part, own in zip(mean, gain)))
    cov = _Matrix(
        cov.signal + gain.signal * (excess.signal - cov.signal),
        cov.signal_slope + gain.slope * excess.signal - gain.signal * cov.signal_slope,
        cov.signal_ar + gain.ar * excess.signal - gain.signal * cov.signal_ar,
        cov.slope + gain.slope * (excess.slope - cov.signal_slope),
        cov.slope_ar + gain.ar * excess.slope - gain.slope * cov.signal_ar,
        cov.ar + gain.ar * (excess.ar - cov.signal_ar),
    )
    return (mean, cov), Filtered(surprise, precision, gain)


def _predicted(mean: _Vector, cov: _Matrix, point: Points) -> tuple[_Vector, _Matrix]:
    elapsed, decay, loss = point.elapsed, point.decay, point.decay - 1
    # The covariances of the next signal, before its shock, with the present state.
    with_signal = cov.signal + elapsed * cov.signal_slope + loss * cov.signal_ar
    with_slope = cov.signal_slope + elapsed * cov.slope + loss * cov.slope_ar
    with_ar = cov.signal_ar + elapsed * cov.slope_ar + loss * cov.ar
    return (
        _Vector(mean.signal + elapsed * mean.slope + loss * mean.ar, mean.slope, decay * mean.ar),
        _Matrix(
            with_signal + elapsed * with_slope + loss * with_ar + point.shock_variance,
            with_slope,
            decay * with_ar + point.shock_variance,
            cov.slope,
            decay * cov.slope_ar,
            decay**2 * cov.ar + point.shock_variance,
        ),
    )


def _smoother_step(
    future: tuple[_Vector, _Matrix], inputs: tuple[Points, Filtered]
) -> tuple[tuple[_Vector, _Matrix], tuple[_Vector, _Matrix, Array, Array]]:
    """The score and the information of a shock to the state: r and N in the paper. `error` is its u."""
    (score, info), (point, (surprise, precision, gain)) = future, inputs
    pull = _Vector(
        info.signal * gain.signal + info.signal_slope * gain.slope + info.signal_ar * gain.ar,
        info.signal_slope * gain.signal + info.slope * gain.slope + info.slope_ar * gain.ar,
        info.signal_ar * gain.signal + info.slope_ar * gain.slope + info.ar * gain.ar,
    )
    error = surprise * precision - _dot(gain, score)
    error_precision = precision + _dot(gain, pull)
    score = score._replace(signal=score.signal + error)
    info = info._replace(
        signal=info.signal + error_precision - 2 * pull.signal,
        signal_slope=info.signal_slope - pull.slope,
        signal_ar=info.signal_ar - pull.ar,
    )
    return _carried_back(score, info, point), (score, info, error, error_precision)


def _carried_back(score: _Vector, info: _Matrix, point: Points) -> tuple[_Vector, _Matrix]:
    elapsed, decay, loss = point.elapsed, point.decay, point.decay - 1
    signal_slope = elapsed * info.signal + info.signal_slope
    signal_ar = loss * info.signal + decay * info.signal_ar
    return (
        _Vector(score.signal, elapsed * score.signal + score.slope, loss * score.signal + decay * score.ar),
        _Matrix(
            info.signal,
            signal_slope,
            signal_ar,
            elapsed * (signal_slope + info.signal_slope) + info.slope,
            elapsed * signal_ar + loss * info.signal_slope + decay * info.slope_ar,
            loss * signal_ar + decay * (loss * info.signal_ar + decay * info.ar),
        ),
    )


def _dot(first: _Vector, second: _Vector) -> Array:
    return first.signal * second.signal + first.slope * second.slope + first.ar * second.ar


def _gains(score: _Vector, info: _Matrix, elapsed: Array) -> tuple[Array, Array, Array, Array]:
    """Of a step, a bend, a break and a pulse."""

    def gain(score: Array, information: Array, least: Array | float = 0) -> Array:
        return jnp.where(information > least + _LEAST_INFORMATION, score**2 / information, 0)

    step = gain(score.signal, info.signal)
    bend = gain(
        elapsed * score.signal + score.slope,
        elapsed**2 * info.signal + 2 * elapsed * info.signal_slope + info.slope,
    )
    overlap = info.signal_slope / jnp.maximum(info.signal, _LEAST_INFORMATION)
    bend_beside_step = gain(
        score.slope - overlap * score.signal,
        info.slope - overlap * info.signal_slope,
        _LEAST_INDEPENDENCE * info.slope,
    )
    pulse = gain(score.signal + score.ar, info.signal + 2 * info.signal_ar + info.ar)
    return step, bend, step + bend_beside_step, pulse
