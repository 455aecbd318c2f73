"""An alarm that waits for evidence: on the chance that the run is at most `lag` points long."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcp.backend.vectors import first_argmax, fold_sum
from jaxcp.base import checks
from jaxcp.base.special import exp_of_negative
from jaxcp.bayes.recursion import IMPOSSIBLE, Runs
from jaxcp.bayes.request import Hazard

_PUBLISHED_HAZARD = 0.04
_HAZARD_WITH_LAG = 0.001  # the published one expects a change within most lags, so noise would alarm


class Recent(NamedTuple):
    """The evidence for a change within the last `lag` points."""

    prob: Array
    statistic: Array  # the part of it that falls after the last alarm, so that one change alarms once
    length: Array  # of the likeliest run in that part


def hazard_for(lag: object, given: Hazard | None) -> Hazard:
    """The given hazard, or the default for this kind of alarm."""
    if given is not None:
        return given
    return _PUBLISHED_HAZARD if lag is None else _HAZARD_WITH_LAG


def lag_rule(cap: int | None) -> checks.Rule:
    """The longest run that a cap keeps stands for all longer ones, so it is never recent."""
    if cap is None:
        return checks.COUNT
    expected = f"a whole number from 1 to {cap - 1}, which is below max_run_length"
    return checks.Rule(expected, lambda lag: checks.COUNT.holds(lag) & (lag < cap))


def recent_change(runs: Runs, lag: Array, since_start: Array, since_alarm: Array) -> Recent:
    """The two counts are of the points after the first one, and after the last alarm or else the first."""
    length = jnp.arange(len(runs.log_mass), dtype="int32")
    mass = exp_of_negative(jnp.minimum(runs.log_mass, 0))
    is_recent = length <= jnp.minimum(lag.astype("int32"), since_start)
    is_new = is_recent & (length <= since_alarm)
    prob, prob_new = (jnp.minimum(fold_sum(jnp.where(counts, mass, 0)), 1) for counts in (is_recent, is_new))
    likeliest = first_argmax(jnp.where(is_new & (length > 0), runs.log_mass, 2 * IMPOSSIBLE))
    return Recent(prob, jnp.where(since_start > 0, prob_new, 0), likeliest)
