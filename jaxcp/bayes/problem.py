"""One series, ready for the recursion."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcp.base import checks
from jaxcp.base.arrays import at_least
from jaxcp.base.gaps import Gaps
from jaxcp.bayes.request import Inputs
from jaxcp.models import Model


class Smooth(NamedTuple):
    """The parts of a problem in which the evidence is differentiable."""

    x: Array
    covariates: Array
    model: Model
    hazard: Array


class Problem(NamedTuple):
    """One series with its observed points first and its priors set. If it is not valid, it is harmless."""

    x: Array
    covariates: Array
    model: Model
    hazard: Array
    gaps: Gaps
    valid: Array

    @property
    def smooth(self) -> Smooth:
        return Smooth(self.x, self.covariates, self.model, self.hazard)


def prepare(inputs: Inputs) -> Problem:
    """A point is missing if any of its channels or covariates is."""
    x, covariates = at_least(1, inputs.x), at_least(1, inputs.covariates)
    values = jnp.concatenate([jnp.atleast_2d(x), covariates])
    gaps = Gaps.of(values)
    x, covariates = gaps.pack(x, jnp.nan), gaps.pack(covariates, jnp.nan)

    is_possible = ~jnp.isinf(values).any() & jnp.all(inputs.model.supports(x) | (x != x))
    is_sound = is_possible & (gaps.size > 0) & jnp.all(checks.PROBABILITY.holds(inputs.hazard))
    model = inputs.model.with_defaults(jnp.where(is_sound, x, jnp.nan), jnp.where(is_sound, covariates, 0))
    valid = is_sound & model.is_proper() & model.resolves(x)

    return Problem(
        x=jnp.where(valid & (x == x), x, 0),
        covariates=jnp.where(valid & (covariates == covariates), covariates, 0),
        model=jax.tree.map(lambda prior: jnp.where(valid, prior, 1).astype(x.dtype), model),
        hazard=jnp.where(valid, inputs.hazard, 0.5),
        gaps=gaps,
        valid=valid,
    )
