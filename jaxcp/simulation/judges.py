"""Any detector as a statistic for null series, and as a decision at a given threshold.

Most detectors give a statistic. The others have an option that sets how readily they fire, such as a penalty.
Their statistic is the value of it at which they just fall silent, so its quantile is the value to run them at.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import PyTree

from jaxcp import online
from jaxcp.base import checks
from jaxcp.base.pytrees import Pytree
from jaxcp.bayes.filtering import Bocd
from jaxcp.detection.deciding import Changes
from jaxcp.simulation.readings import Reading, read

Detector = Callable[..., PyTree] | online.Detector  # the function is of (y) or (key, y)

# The search for a penalty: 0.1% apart near the usual ones, and ever wider apart out to 2**±64.
_HALVINGS = 14
_USUAL_LOG2_PENALTY, _SEARCH_RANGE = 3, 4.2
_CALLERS_FRAME = 5  # above `judge_of`, the plan, `compare` and its `entry_point`


class Uncalibrated(NamedTuple):
    """What `uncalibrated` returns."""

    detector: Detector


def uncalibrated(detector: Detector) -> Uncalibrated:
    """Mark a detector for `compare` to score by its own decision, with no threshold set for it."""
    return Uncalibrated(detector)


class Finding(NamedTuple):
    """What a detector made of one series."""

    statistic: Array
    location: Array  # -1 if it gives none; the first of several
    detected: Array  # its own decision; -1 if it gives none
    valid: Array
    fires: Array  # at each threshold
    is_change: Array | None  # [thresholds, n], from a detector of many changes

    @classmethod
    def of(cls, reading: Reading, series: Array, fires: Array, is_change: Array | None) -> "Finding":
        statistic = jnp.asarray(0 if reading.statistic is None else reading.statistic, series.dtype)
        location = reading.location
        if is_change is not None:
            is_change = is_change & fires[:, None]
            location = is_change[len(fires) // 2].argmax()
        return cls(
            statistic,
            jnp.asarray(-1 if location is None else location, "int32"),
            jnp.asarray(-1 if reading.detected is None else reading.detected, "int8"),
            jnp.logical_and(reading.valid, statistic == statistic),
            fires,
            is_change,
        )


class Call(Pytree):
    """A function of a series, which may want a key first."""

    function: Callable[..., PyTree]
    takes_key: bool

    @classmethod
    def of(cls, function: Callable[..., PyTree]) -> "Call":
        required = [
            parameter
            for parameter in inspect.signature(function).parameters.values()
            if parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        ]
        return cls(function, sum(parameter.name != "penalty" for parameter in required) == 2)

    def __call__(self, key: Array, series: Array, **options: PyTree) -> PyTree:
        return self.function(key, series, **options) if self.takes_key else self.function(series, **options)


class Judge(Pytree):
    """Fires when the detector's statistic is above the threshold."""

    call: Call

    def on_nulls(self) -> "Judge":
        """The judge whose statistic sets this one's threshold."""
        return self

    def reading(self, key: Array, series: Array) -> Reading:
        return read(self.call(key, series))

    def __call__(self, key: Array, series: Array, thresholds: Array) -> Finding:
        reading = self.reading(key, series)
        is_change = reading.is_change
        if reading.changes_at is not None:
            is_change = jnp.stack([reading.changes_at(threshold) for threshold in thresholds])
        return Finding.of(
            reading, series, jnp.asarray(reading.statistic, series.dtype) > thresholds, is_change
        )


class ByDecision(Judge):
    """Fires when the detector says so."""

    def __call__(self, key: Array, series: Array, thresholds: Array) -> Finding:
        reading = self.reading(key, series)
        fires = jnp.broadcast_to(jnp.asarray(reading.detected, bool), thresholds.shape)
        return Finding.of(reading, series, fires, reading.is_change)


class _ByGain(Judge):
    """A fixed number of changes is always found, so it is judged by the cost that it saves."""

    def reading(self, key: Array, series: Array) -> Reading:
        result = self.call(key, series)
        return read(result)._replace(statistic=self.call(key, series, num_changes=0).cost - result.cost)


class _ByOption(Judge):
    """Runs the detector again with these options at each threshold, times `sign`."""

    names: tuple[str, ...]
    sign: int = 1

    def on_nulls(self) -> Judge:
        return Judge(self.call)

    def reading_at(self, key: Array, series: Array, threshold: Array) -> Reading:
        result = self.call(key, series, **dict.fromkeys(self.names, self.sign * threshold))
        return read(result)._replace(changes_at=None)

    def __call__(self, key: Array, series: Array, thresholds: Array) -> Finding:
        each = lax.map(functools.partial(self.reading_at, key, series), thresholds)
        middle = len(thresholds) // 2
        reading = Reading(jnp.asarray(each.valid)[middle], detected=each.detected[middle])
        return Finding.of(reading, series, each.detected, each.is_change)


class _ByPenalty(_ByOption):
    def on_nulls(self) -> Judge:
        return Judge(Call(Partial(_silencing_penalty, self), takes_key=True))


def _silencing_penalty(judge: _ByPenalty, key: Array, series: Array) -> Array:
    """The least penalty at which no change is found, by bisection; NaN if the series can't be judged."""

    def penalty_at(place: Array) -> Array:
        return jnp.exp2(_USUAL_LOG2_PENALTY + 2 * jnp.sinh(_SEARCH_RANGE * place))

    def halve(halving: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        silent, valid = state
        middle = silent - jnp.exp2(-halving.astype(silent.dtype))
        reading = judge.reading_at(key, series, penalty_at(middle))
        return jnp.where(reading.detected, silent, middle), valid & reading.valid

    silent, valid = lax.fori_loop(0, _HALVINGS, halve, (jnp.ones((), series.dtype), jnp.array(True)))
    return jnp.where(valid, penalty_at(silent), jnp.nan)


def _stream(detector: online.Detector, series: Array, threshold: float = jnp.inf) -> PyTree:
    """Up to its first alarm, a stream's statistic does not depend on the threshold."""
    return online.run(detector.with_threshold(threshold), series)


def judge_of(
    name: str, detector: Detector | Uncalibrated, trace: Callable[[Callable[..., None]], object]
) -> Judge:
    """Choose by the detector's options and its result. `trace` traces a function of `(key, series)`."""
    is_own = isinstance(detector, Uncalibrated)
    function = detector.detector if isinstance(detector, Uncalibrated) else detector
    if isinstance(function, online.Detector):
        function = Partial(online.run if is_own else _stream, function)
    checks.check_callable("(y) or (key, y), or an online detector", **{name: function})
    call = Call.of(function)
    defaults = {option.name: option.default for option in inspect.signature(function).parameters.values()}
    has_count = defaults.get("num_changes") is not None
    lacks_penalty = defaults.get("penalty", 0) is None or defaults.get("penalty") is inspect.Parameter.empty
    trial_options = {"penalty": 1.0} if lacks_penalty and not has_count and not is_own else {}
    tried = []

    def try_out(key: Array, series: Array) -> None:
        result = call(key, series, **trial_options)
        tried.extend([result, read(result)])  # tracers, of which only the types and shapes are used

    trace(try_out)
    result, reading = tried

    if reading.statistic is not None and jnp.shape(reading.statistic) != ():
        raise ValueError(f"{name} must give one statistic a series, got shape {jnp.shape(reading.statistic)}")
    if is_own:
        if reading.detected is None:
            raise ValueError(f"{name} is uncalibrated, so its result must have .detected or .is_change")
        return ByDecision(call)
    if "threshold" in defaults and (isinstance(result, Bocd) or getattr(function, "func", None) is _stream):
        return _ByOption(call, ("threshold",))
    if "alpha" in defaults and isinstance(result, Changes):
        return _ByOption(call, ("alpha",), sign=-1)
    if reading.statistic is not None:
        return Judge(call)
    if reading.detected is None:
        raise ValueError(
            f"{name} must return a number, or a result with .statistic or .is_change; got {type(result).__name__}"
        )
    if has_count and hasattr(result, "cost"):
        return _ByGain(call)
    if "penalty" in defaults:
        is_point_free = defaults.get("point_penalty", 0) is None
        return _ByPenalty(call, ("penalty", "point_penalty") if is_point_free else ("penalty",))
    warnings.warn(
        f"{name} has no statistic and no argument named penalty, so it keeps its own false-positive rate. "
        "To match that, pass a function (y, penalty); if you want it so, wrap it in jaxcp.uncalibrated",
        stacklevel=_CALLERS_FRAME,
    )
    return ByDecision(call)
