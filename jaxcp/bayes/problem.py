"""One series, ready for the recursion."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcp.base import checks
from jaxcp.base.arrays import at_least
from jaxcp.base.gaps import Gaps
from jaxcp.bayes.recursion import Known
from jaxcp.bayes.request import Inputs, strictly_between
from jaxcp.models import Model


class Smooth(NamedTuple):
    """The parts of a problem in which the evidence is differentiable."""

    x: Array
    known: Known
    model: Model
    hazard: Array


class Problem(NamedTuple):
    """One series with its observed points first and its priors set. If it is not valid, it is harmless."""

    x: Array
    known: Known
    model: Model
    hazard: Array
    gaps: Gaps
    valid: Array

    @property
    def smooth(self) -> Smooth:
        return Smooth(self.x, self.known, self.model, self.hazard)


def prepare(inputs: Inputs) -> Problem:
    """A point is missing if any of its channels or covariates is, or if its weight is 0 or NaN."""
    x, covariates, weights = jax.tree.map(partial(at_least, 1), (inputs.x, inputs.covariates, inputs.weights))
    weight_rows = [] if weights is None else [checks.marked_weights(weights)[None]]
    values = jnp.concatenate([jnp.atleast_2d(x), covariates, *weight_rows])
    gaps, is_finite = Gaps.of(values), ~jnp.isinf(values).any()
    x, covariates = gaps.pack(x, jnp.nan), gaps.pack(covariates, jnp.nan)
    weights = None if weights is None else jnp.where(is_finite, gaps.pack(weights, 1), 1)

    model = inputs.model
    is_supported = model.supports(x) if weights is None else model.supports_weighted(x, weights)
    is_possible = is_finite & jnp.all(is_supported | (x != x))
    ending = None if inputs.hazard_by_time is None else _chances_of_ending(gaps, inputs.hazard_by_time)
    hazard = inputs.hazard if ending is None else ending
    is_sound = is_possible & (gaps.size > 0) & jnp.all(checks.PROBABILITY.holds(hazard))
    sound = jnp.where(is_sound, x, jnp.nan), jnp.where(is_sound, covariates, 0)
    model = model.with_defaults(*sound) if weights is None else model.with_weighted_defaults(*sound, weights)
    valid = is_sound & model.is_proper() & model.resolves(x)

    return Problem(
        x=jnp.where(valid & (x == x), x, 0),
        known=Known(
            covariates=jnp.where(valid & (covariates == covariates), covariates, 0),
            weight=weights,
            num_skipped=_num_skipped(gaps, x) if model.counts_time else None,
            hazard=None if ending is None else jnp.where(valid, ending, 0.5),
        ),
        model=jax.tree.map(lambda prior: jnp.where(valid, prior, 1).astype(x.dtype), model),
        hazard=jnp.where(valid, inputs.hazard, 0.5),
        gaps=gaps,
        valid=valid,
    )


def _chances_of_ending(gaps: Gaps, hazard_by_time: Array) -> Array:
    """For each packed point, the chance that the next one starts a segment. The last point's holds after it."""
    starting = gaps.pack(at_least(1, hazard_by_time), 0.5)
    following = jnp.minimum(jnp.arange(1, len(starting) + 1), gaps.size - 1)
    return strictly_between(starting[following])


def _num_skipped(gaps: Gaps, x: Array) -> Array:
    """For each packed point, the missing ones between it and the one before."""
    time = gaps.pack(jnp.arange(x.shape[-1], dtype="int32") + jnp.zeros_like(gaps.rank), 0)
    return jnp.maximum(time - jnp.roll(time, 1) - 1, 0).astype(x.dtype)
