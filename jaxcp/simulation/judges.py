"""Any detector as a statistic for null series, and as a decision at a given threshold.

Most detectors give a statistic. The others have an option that sets how readily they fire, such as a penalty.
Their statistic is the value of it at which they just fall silent, so its quantile is the value to run them at.
"""

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import PyTree

from jaxcp.base.pytrees import Pytree
from jaxcp.simulation.readings import Reading, read

# The search for a penalty: 0.1% apart near the usual ones, and ever wider apart out to 2**±64.
_HALVINGS = 14
_USUAL_LOG2_PENALTY, _SEARCH_RANGE = 3, 4.2
_NO_HAZARD = 1e-30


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
        fires = jnp.asarray(reading.statistic, series.dtype) > thresholds
        return Finding.of(reading, series, fires, is_change)


class ByDecision(Judge):
    """Fires when the detector says so."""

    def __call__(self, key: Array, series: Array, thresholds: Array) -> Finding:
        result = self.call(key, series)
        reading = read(result)
        if not hasattr(result, "statistic"):  # a stand-in for one is of no use here, and could be NaN
            reading = reading._replace(statistic=None)
        fires = jnp.broadcast_to(jnp.asarray(reading.detected, bool), thresholds.shape)
        return Finding.of(reading, series, fires, reading.is_change)


class ByGain(Judge):
    """A fixed number of changes is always found, so it is judged by the cost that it saves."""

    def reading(self, key: Array, series: Array) -> Reading:
        result = self.call(key, series)
        return read(result)._replace(statistic=self.call(key, series, num_changes=0).cost - result.cost)


class ByEvidence(Judge):
    """A posterior is judged by its Bayes factor against no change."""

    def reading(self, key: Array, series: Array) -> Reading:
        result, unchanged = self.call(key, series), self.call(key, series, hazard=_NO_HAZARD)
        return read(result)._replace(statistic=result.log_evidence - unchanged.log_evidence)


class ByOption(Judge):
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


class ByPenalty(ByOption):
    """The result has no statistic, so one is searched for."""

    def on_nulls(self) -> Judge:
        return Judge(Call(Partial(_silencing_penalty, self), takes_key=True))


def _silencing_penalty(judge: ByPenalty, key: Array, series: Array) -> Array:
    """The least penalty at which no change is found, by bisection; NaN if the series can't be judged."""

    def penalty_at(place: Array) -> Array:
        return jnp.exp2(_USUAL_LOG2_PENALTY + 2 * jnp.sinh(_SEARCH_RANGE * place))

    def halve(halving: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        silent, valid = state
        middle = silent - jnp.exp2(-halving.astype(silent.dtype))
        reading = judge.reading_at(key, series, penalty_at(middle))
        return jnp.where(jnp.asarray(reading.detected), silent, middle), valid & reading.valid

    silent, valid = lax.fori_loop(0, _HALVINGS, halve, (jnp.ones((), series.dtype), jnp.array(True)))
    return jnp.where(valid, penalty_at(silent), jnp.nan)


class OfStream(ByOption):
    """An online detector, run from a cold start."""

    def on_nulls(self) -> Judge:
        return Judge(Call(Partial(_silencing_threshold, self.call), takes_key=True))


def _silencing_threshold(call: Call, key: Array, series: Array) -> Array:
    """Up to its first alarm, a stream's statistic does not depend on the threshold."""
    _, info = call(key, series, threshold=jnp.inf)
    return jnp.where(info.valid.all(), info.statistic.max(), jnp.nan)
