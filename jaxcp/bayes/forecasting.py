"""The posterior predictive mean and sd of the next point."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxcp.backend.entry import entry_point
from jaxcp.base import checks, precision
from jaxcp.base.arrays import joined
from jaxcp.base.types import Numbers
from jaxcp.bayes.following import Follower, follow_each
from jaxcp.bayes.levels import mean_and_sd, mixture, zero_unless
from jaxcp.bayes.passes import begin
from jaxcp.bayes.problem import Problem, prepare
from jaxcp.bayes.recursion import Kept, Known, Met, context_of
from jaxcp.bayes.request import Hazard, Inputs, check_request, check_takes_weights, choose_model
from jaxcp.bayes.smoothing import PASSES, REMEDY
from jaxcp.bayes.stops import Stops
from jaxcp.models import Model, Moments


class Forecast(NamedTuple):
    """Of the next point, or of each of its channels."""

    mean: Numbers
    sd: Array
    """It allows for the noise, for what is not known of the segment, and for a change just before the point."""
    valid: Array


@entry_point
def forecast(
    x: Float[ArrayLike, "*batch n"],
    *,
    hazard: Hazard = 0.04,
    mu0: ArrayLike | None = None,
    kappa0: ArrayLike | None = None,
    alpha0: ArrayLike = 3.0,
    beta0: ArrayLike | None = None,
    model: Model | None = None,
    covariates: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    next_covariates: ArrayLike | None = None,
    next_weight: ArrayLike | None = None,
    next_hazard: ArrayLike | None = None,
) -> Forecast:
    """Predict the point after the last observed one, over all segmentations.

    The other arguments are those of `changepoint_posterior`.

    Args:
        next_covariates: That point's covariates, `[..., p]`, if the series has any.
        next_weight: Its precision, exposure or trials; by default 1.
        next_hazard: The chance that it starts a segment. By default `hazard` says, or its last value if that
            varies with time.
    """
    model = choose_model(model, is_filtering=False, mu0=mu0, kappa0=kappa0, alpha0=alpha0, beta0=beta0)
    if not model.defines("next_moments"):
        name = type(model.of_one_channel).__name__
        raise ValueError(
            f"model must be able to forecast. In class {name}, define `next_moments(stats, context)`"
        )
    if next_weight is not None:
        check_takes_weights(model)
        checks.POSITIVE.check(next_weight=next_weight)
    if next_hazard is not None:
        checks.SHARE.check(next_hazard=next_hazard)
    request = check_request(
        x, hazard, model, covariates, weights, next_weight=next_weight, next_hazard=next_hazard
    )
    options = request.inputs.options | {"next_covariates": _each_covariate(next_covariates, request.inputs)}
    request = request._replace(inputs=request.inputs._replace(options=options))
    found = request.within_limits(PASSES, REMEDY).run(_forecast, timed=())
    return found if request.level is None else found._replace(mean=precision.added(found.mean, request.level))


def _each_covariate(next_covariates: ArrayLike | None, inputs: Inputs) -> tuple[ArrayLike, ...]:
    """Each as one number, or one for each series."""
    count = 0 if inputs.covariates is None else inputs.covariates.shape[-2]
    values = checks.as_numbers(() if next_covariates is None else next_covariates, "next_covariates")
    if values.shape[-1:] != (count,):
        got = None if next_covariates is None else f"shape {values.shape}"
        raise ValueError(f"next_covariates must have shape [..., {count}], one for each covariate; got {got}")
    checks.check_per_series(
        inputs.batch_shape, next_covariates=jax.ShapeDtypeStruct(values.shape[:-1], float)
    )
    return tuple(values[..., index] for index in range(count))


class _Last(NamedTuple):
    """The runs after the series' last point. Slot r holds the one that began r points before `time`."""

    log_share: Array
    kept: Kept
    time: Array


class _Next(NamedTuple):
    """What is known of the next point."""

    covariates: Array
    weight: Array | None
    hazard: Array | None


class _Forecaster(Follower):
    def __init__(self, problem: Problem, coming: _Next) -> None:
        super().__init__(problem)
        self.coming = coming

    def start(self, num_slots: int) -> _Last:
        _, fresh = begin(self.problem, num_slots)
        return _Last(fresh.log_mass, (fresh.stats, fresh.tallies), self.last_time)

    def note(self, met: Met) -> Kept:
        return met.kept

    def follow(self, last: _Last, stops: Stops[Kept]) -> tuple[_Last, None]:
        rows = _Last(stops.log_share, stops.notes, jnp.broadcast_to(stops.time[-1], stops.time.shape))
        return jax.tree.map(partial(self.at_last_point, stops), rows, last), None

    def finish(self, last: _Last, _: None) -> Moments:
        """A mixture of the runs that go on, and of an empty one."""
        slots = jnp.arange(len(last.log_share))
        lengths = jnp.maximum(slots + 1 - (last.time - self.last_time), 1)
        share, hazard = jnp.exp(last.log_share), self._hazard(lengths)
        chances = jnp.append(share * (1 - hazard), jnp.sum(share * hazard))
        kept = joined([last.kept, self.start(1).kept], -1)
        counts = jnp.append(lengths, 0).astype(share.dtype)
        parts = jax.vmap(self._predicted_by, -1, -1)(kept, counts)
        return mixture(chances, zero_unless(chances > 0, parts))

    def _hazard(self, lengths: Array) -> Array:
        """The chance that a run of each length has ended."""
        hazard, by_time = self.problem.hazard, self.problem.known.hazard
        if self.coming.hazard is not None:
            return self.coming.hazard
        if by_time is not None:
            return by_time[self.last_time]
        return hazard.at[lengths - 1].get(mode="clip") if hazard.ndim else hazard

    def _predicted_by(self, kept: Kept, count: Array) -> Moments:
        (stats, tallies), model, x = kept, self.problem.model, self.problem.x
        previous = x.T[jnp.maximum(self.last_time - jnp.arange(model.num_lags), 0)]
        known = Known(self.coming.covariates, self.coming.weight, num_skipped=jnp.zeros_like(count))
        context, _ = context_of(tallies, count, model.tabulate(count), previous, known)
        return Moments(*(jnp.asarray(moment, x.dtype) for moment in model.next_moments(stats, context)))


def _forecast(inputs: Inputs) -> Forecast:
    def prepare_next(problem: Problem, options: dict[str, Array]) -> tuple[_Next, Array]:
        """Also whether it is sound."""
        covariates = jnp.asarray(options["next_covariates"], problem.x.dtype)
        weight, hazard = options["next_weight"], options["next_hazard"]
        if weight is None and problem.known.weight is not None:
            weight = jnp.ones_like(problem.x, shape=())
        is_sound = (
            jnp.isfinite(covariates).all()
            & (weight is None or checks.POSITIVE.holds(weight))
            & (hazard is None or checks.SHARE.holds(hazard))
        )
        harmless = jax.tree.map(lambda leaf: jnp.where(is_sound, leaf, 1), _Next(covariates, weight, hazard))
        return harmless, is_sound

    def report(problem: Problem, is_sound: Array, moments: Moments, evidence: Array) -> Forecast:
        valid = problem.valid & is_sound & ~jnp.isnan(evidence)
        mean, sd = (jnp.where(valid, value, jnp.nan) for value in mean_and_sd(problem.model, moments))
        return Forecast(mean, sd, valid)

    problems = jax.vmap(prepare)(inputs)
    coming, is_sound = jax.vmap(prepare_next)(problems, inputs.options)
    return jax.vmap(report)(problems, is_sound, *follow_each(_Forecaster, problems, coming))
