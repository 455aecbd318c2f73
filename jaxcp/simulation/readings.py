"""What `compare` reads off each kind of result."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxcp import online
from jaxcp.bayes.filtering import ALARM_RUN_LENGTH, Bocd
from jaxcp.bayes.smoothing import ChangepointPosterior
from jaxcp.detection.deciding import Changes, Verdict
from jaxcp.segmentation.anomalies import Anomalies
from jaxcp.segmentation.segment import SegmentationPath


class Reading(NamedTuple):
    """Of one series. What a result does not tell is None."""

    valid: Array | bool
    statistic: Array | None = None  # larger for stronger evidence of a change
    detected: Array | None = None
    location: Array | None = None
    is_change: Array | None = None
    changes_at: Callable[[Array], Array] | None = None  # the mask for a threshold that the statistic passes


@functools.singledispatch
def read(result: PyTree) -> Reading:
    """A bare statistic, or any result by the names of its fields."""
    if isinstance(result, Array):
        return Reading(True, statistic=result)
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], online.State):
        result = result[1]
    if hasattr(result, "onset") and jnp.ndim(getattr(result, "alarm", False)):
        return _of_stream(result)

    statistic, detected, location, is_change = (
        getattr(result, name, None) for name in ("statistic", "detected", "location", "is_change")
    )
    if statistic is None:
        statistic = getattr(result, "log_bayes_factor", None)
    if statistic is None and hasattr(result, "p_value"):
        statistic = -result.p_value
    if is_change is not None and detected is None:
        detected = jnp.any(is_change)
    if is_change is not None and (location is not None or jnp.ndim(is_change) != 1):
        is_change = None
    return Reading(getattr(result, "valid", True), statistic, detected, location, is_change)


def _of_stream(info: online.Info) -> Reading:
    """It has no statistic, since an alarm may have cut that short."""
    beyond = len(info.alarm)
    is_onset = jnp.zeros_like(info.alarm).at[jnp.where(info.alarm, info.onset, beyond)].set(True, mode="drop")
    return Reading(jnp.all(info.valid), detected=info.alarm.any(), is_change=is_onset)


@read.register
def _(result: Anomalies) -> Reading:
    """An anomaly is two changes: away from the baseline, and back."""
    is_away = result.in_stretch | result.is_point
    is_change = result.is_start | result.is_point | (jnp.roll(is_away, 1) & ~is_away)
    return Reading(result.valid, detected=is_away.any(), is_change=is_change)


@read.register
def _(result: Bocd) -> Reading:
    evidence = jnp.where(jnp.arange(len(result.cp_prob)) >= ALARM_RUN_LENGTH, result.cp_prob, 0)
    return Reading(
        result.valid,
        evidence.max(),
        result.is_alarm.any(),
        is_change=result.is_change,
        changes_at=lambda threshold: jnp.roll(evidence > threshold, -1),
    )


@read.register
def _(result: ChangepointPosterior) -> Reading:
    """The statistic is the expected number of changes. If the likeliest segmentation has none, one is guessed."""
    has_change = result.is_change.any()
    is_likeliest = jnp.arange(len(result.change_prob)) == result.change_prob.argmax()
    return Reading(
        result.valid,
        result.change_prob.sum(),
        has_change,
        is_change=result.is_change,
        changes_at=lambda _: jnp.where(has_change, result.is_change, is_likeliest),
    )


@read.register
def _(result: Changes) -> Reading:
    has_moved = jnp.isin(result.verdict, jnp.array([Verdict.CHANGE, Verdict.TREND, Verdict.DRIFT]))
    return Reading(result.valid, -result.p_value, has_moved, is_change=result.is_change)


@read.register
def _(result: SegmentationPath) -> Reading:
    """The statistic is the largest penalty at which any changes pay for themselves."""
    counts = jnp.arange(len(result.cost))
    costs = jnp.where(jnp.isnan(result.cost), jnp.inf, result.cost)
    return Reading(
        result.valid[0],
        ((costs[0] - costs) / jnp.maximum(counts, 1)).max(),
        changes_at=lambda penalty: result.is_change[jnp.argmin(costs + penalty * counts)],
    )
