"""Choose the hazard and priors that make the data most probable (Turner, Saatçi and Rasmussen, 2009)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jaxtyping import ArrayLike, Float, PyTree

from jaxcp.backend.batching import map_series, on_flat_batch
from jaxcp.backend.entry import entry_point
from jaxcp.base import checks
from jaxcp.bayes.filtering import evidence_and_gradient
from jaxcp.bayes.problem import Problem, prepare
from jaxcp.bayes.request import Inputs, check_request, choose_model
from jaxcp.models import Model

_PASSES_A_STEP = 10  # a gradient costs about this many passes of the filter
_RISE_STIFFNESS = 16
_FIRST_RATE, _MOMENTUM, _SECOND_MOMENTUM = 0.3, 0.8, 0.95  # Adam, with a short memory for its few steps
_CONVERGED_SLOPE = 0.1  # in log evidence per series, for a step that multiplies a parameter by e
_UNFITTABLE_HAZARD = (
    "hazard must be a number to be fitted; differentiate bocd's log_evidence to fit one that varies"
)


class BocdFit(NamedTuple):
    """Fitted values, ready for `bocd(x, hazard=fit.hazard, model=fit.model)`."""

    hazard: Array
    model: Model
    """The fitted model. For a batch that is not pooled, each of its priors has the batch's shape."""
    log_evidence: Array
    """At the fitted values; summed over the valid series if pooled."""
    converged: Array
    """Whether the objective was flat at the end. If not, raise `num_steps`."""
    valid: Array


@entry_point
def fit_bocd(
    x: Float[ArrayLike, "*batch n"],
    *,
    hazard: ArrayLike = 0.04,
    mu0: ArrayLike | None = None,
    kappa0: ArrayLike = 1.0,
    alpha0: ArrayLike = 3.0,
    beta0: ArrayLike | None = None,
    model: Model | None = None,
    covariates: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    max_run_length: int | None = None,
    pooled: bool = False,
    fixed: tuple[str, ...] = (),
    prior_sd: ArrayLike = 3.0,
    num_steps: int = 150,
    optimizer: optax.GradientTransformation | None = None,
) -> BocdFit:
    """Maximise the log evidence over the hazard and the priors, starting from the arguments of `bocd`.

    Args:
        pooled: Fit one set of values to the whole batch, rather than one to each series.
        fixed: Names to leave at their starting values, such as `("hazard", "alpha0")`.
        prior_sd: A weak pull towards the start, as the sd of each parameter's logarithm (the hazard's
            logit; `mu0` in noise sds). A rise of the hazard is held four times as tightly. Without
            the pull, a series with few changes sends the priors to extremes.
        num_steps: The optimiser's steps.
        optimizer: An Optax optimiser; by default Adam with a decaying rate.
    """
    checks.check_static_count(num_steps=num_steps)
    checks.POSITIVE.check_scalar(prior_sd=prior_sd)
    if callable(hazard):
        raise ValueError(_UNFITTABLE_HAZARD)
    if max_run_length is not None:
        checks.check_static_count(minimum=3, max_run_length=max_run_length)
    model = choose_model(model, mu0=mu0, kappa0=kappa0, alpha0=alpha0, beta0=beta0)
    fixed = (fixed,) if isinstance(fixed, str) else tuple(fixed)
    undeclared = model.of_one_channel.undeclared()
    for name in fixed:
        checks.check_choice(("hazard", *model.fitted_fields, *undeclared), fixed=name)
    if unfitted := tuple(name for name in undeclared if name not in fixed):
        raise ValueError(
            f"model must declare which priors to fit. In class {type(model.of_one_channel).__name__}, set "
            f"`positive = {unfitted}` to fit these on a log scale; or pass fixed={unfitted} to keep them"
        )
    request = check_request(x, hazard, model, covariates, weights, cap=max_run_length, pooled=pooled)
    if request.inputs.hazard_by_time is not None:
        raise ValueError(_UNFITTABLE_HAZARD)
    request = request.within_limits(
        _PASSES_A_STEP * num_steps, "set a max_run_length such as 500, or fit a part"
    )
    settings = _Settings(fixed, max_run_length, num_steps, optimizer)
    fit = request.run(_fit_pooled if pooled else _fit_each, prior_sd, timed=(), settings=settings)
    return fit if request.level is None else fit._replace(model=fit.model.shifted(request.level))


class _Settings(NamedTuple):
    fixed: tuple[str, ...]
    cap: int | None
    num_steps: int
    optimizer: optax.GradientTransformation | None


_Moves = dict[str, Array]  # each parameter's distance from its start, with no unit


def _fit_pooled(inputs: Inputs, prior_sd: Array, *, settings: _Settings) -> BocdFit:
    return _fit_together(lax.stop_gradient(jax.vmap(prepare)(inputs)), prior_sd, settings)


def _fit_each(inputs: Inputs, prior_sd: Array, *, settings: _Settings) -> BocdFit:
    def of_rows(rows: Problem, prior_sd: Array) -> BocdFit:
        def of_one(problem: Problem) -> BocdFit:
            return _fit_together(jax.tree.map(lambda leaf: leaf[None], problem), prior_sd, settings)

        return map_series(of_one, rows)

    problems = jax.vmap(prepare)(inputs)
    return on_flat_batch(of_rows, problems.valid.shape, problems, prior_sd)


def _fit_together(rows: Problem, prior_sd: Array, settings: _Settings) -> BocdFit:
    def where_valid(leaf: Array, otherwise: float) -> Array:
        return jnp.where(rows.valid, leaf.T, otherwise).T

    def typical(leaf: Array) -> Array:
        return jnp.nanmedian(where_valid(leaf, jnp.nan), 0) if len(leaf) > 1 else leaf[0]

    first_model, first_hazard = jax.tree.map(typical, (rows.model, rows.hazard))
    num_series = jnp.maximum(rows.valid.sum(), 1).astype(first_hazard.dtype)

    def parameters(moves: _Moves) -> tuple[Model, Array]:
        moves = {name: move * (name not in settings.fixed) for name, move in moves.items()}
        return first_model.moved(moves), jax.nn.sigmoid(
            jax.scipy.special.logit(first_hazard) + moves["hazard"]
        )

    def evidence_and_slopes(moves: _Moves) -> tuple[Array, _Moves]:
        shared, pull_back = jax.vjp(parameters, moves)
        model, hazard = jax.tree.map(lambda leaf: lax.broadcast(leaf, rows.valid.shape), shared)
        by_series = evidence_and_gradient(rows._replace(model=model, hazard=hazard), settings.cap)
        evidence, gradient = jax.tree.map(lambda leaf: where_valid(leaf, 0).sum(0), by_series)
        (slopes,) = pull_back((gradient.model, gradient.hazard))
        # Once the priors make all segments alike, any hazard fits, and a high one fits noise slightly better.
        stiffness = {"hazard": jnp.where(moves["hazard"] > 0, _RISE_STIFFNESS, 1)}
        pulls = {name: stiffness.get(name, 1.0) * move / prior_sd**2 for name, move in moves.items()}
        return evidence, {name: (slopes[name] - pulls[name]) / num_series for name in moves}

    rates = optax.cosine_decay_schedule(_FIRST_RATE, settings.num_steps)
    optimizer = settings.optimizer or optax.adam(rates, b1=_MOMENTUM, b2=_SECOND_MOMENTUM)

    def ascend(carry: tuple[_Moves, optax.OptState], _: None) -> tuple[PyTree, tuple[_Moves, Array, Array]]:
        moves, state = carry
        evidence, slopes = evidence_and_slopes(moves)
        updates, state = optimizer.update(jax.tree.map(jnp.negative, slopes), state, moves)
        steepest = jnp.max(jnp.concatenate([abs(slope).ravel() for slope in slopes.values()]))
        return (optax.apply_updates(moves, updates), state), (moves, evidence, steepest)

    start = jax.tree.map(jnp.zeros_like, {"hazard": first_hazard, **first_model.fitted_fields})
    _, history = lax.scan(ascend, (start, optimizer.init(start)), length=settings.num_steps)
    moves, evidence, steepest = jax.tree.map(lambda leaf: leaf[-1], history)
    valid = rows.valid.any() & checks.POSITIVE.holds(prior_sd) & jnp.isfinite(evidence)
    model, hazard, evidence = jax.tree.map(
        lambda leaf: jnp.where(valid, leaf, jnp.nan), (*parameters(moves), evidence)
    )
    return BocdFit(hazard, model, evidence, valid & (steepest < _CONVERGED_SLOPE), valid)
