"""Choose the hazard and priors that make the data most probable."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jaxtyping import ArrayLike, Float

from jaxcp.backend.batching import each_row, on_flat_batch
from jaxcp.backend.entry import entry_point
from jaxcp.base import checks
from jaxcp.bayes.filtering import evidence_and_gradient
from jaxcp.bayes.problem import Problem, Request, choose_model, pose, prepare
from jaxcp.models import Model

_PASSES_A_STEP = 10  # a gradient costs about this many passes of the filter
_RISE_STIFFNESS = 16
_CONVERGED_SLOPE = 0.1  # in log evidence per series, for a step that multiplies a parameter by e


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
        raise ValueError(
            "hazard must be a number to be fitted; differentiate bocd's log_evidence to fit a function"
        )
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
    posed = pose(x, hazard, model, covariates, cap=max_run_length, pooled=pooled)
    posed.check_work(
        max_run_length, _PASSES_A_STEP * num_steps, "set a max_run_length such as 500, or fit a part"
    )
    fit = posed.run(
        _fit,
        prior_sd,
        pooled=pooled,
        fixed=fixed,
        cap=max_run_length,
        num_steps=num_steps,
        optimizer=optimizer,
    )
    return fit if posed.level is None else fit._replace(model=fit.model.shifted(posed.level))


def _fit(request: Request, prior_sd: Array, *, pooled: bool, **settings: Any) -> BocdFit:
    problems = jax.vmap(prepare)(request)
    if pooled:
        return _fit_together(lax.stop_gradient(problems), prior_sd, **settings)

    def one(problem: Problem, prior_sd: Array) -> BocdFit:
        return _fit_together(jax.tree.map(lambda leaf: leaf[None], problem), prior_sd, **settings)

    def each(rows: Problem, prior_sd: Array) -> BocdFit:
        return each_row(lambda problem: one(problem, prior_sd), rows)

    return on_flat_batch(each, problems.valid.shape, problems, prior_sd)


def _fit_together(
    rows: Problem, prior_sd: Array, fixed: tuple[str, ...], cap: int | None, num_steps: int, optimizer: Any
) -> BocdFit:
    def typical(leaf: Array) -> Array:
        return jnp.nanmedian(jnp.where(rows.valid, leaf.T, jnp.nan).T, 0) if len(leaf) > 1 else leaf[0]

    model, hazard = jax.tree.map(typical, (rows.model, rows.hazard))
    start = jax.tree.map(jnp.zeros_like, {"hazard": hazard, **model.fitted_fields})
    num_series = jnp.maximum(rows.valid.sum(), 1).astype(hazard.dtype)

    def values(steps: dict[str, Array]) -> tuple[Model, Array]:
        steps = {name: step * (name not in fixed) for name, step in steps.items()}
        return model.moved(steps), jax.nn.sigmoid(jax.scipy.special.logit(hazard) + steps["hazard"])

    def evidence_and_slope(steps: dict[str, Array]) -> tuple[Array, Any]:
        shared, pull_back = jax.vjp(values, steps)
        each_model, each_hazard = jax.tree.map(lambda leaf: lax.broadcast(leaf, rows.valid.shape), shared)
        evidence, gradient = evidence_and_gradient(rows._replace(model=each_model, hazard=each_hazard), cap)
        evidence, gradient = jax.tree.map(
            lambda a: jnp.where(rows.valid, a.T, 0).T.sum(0), (evidence, gradient[2:])
        )
        # Once the priors make all segments alike, any hazard fits, and a high one fits noise slightly better.
        stiffness = dict.fromkeys(steps, 1.0) | {"hazard": jnp.where(steps["hazard"] > 0, _RISE_STIFFNESS, 1)}
        (slopes,) = pull_back(gradient)
        slope = {k: (slopes[k] - stiffness[k] * step / prior_sd**2) / num_series for k, step in steps.items()}
        return evidence, slope

    optimizer = optimizer or optax.adam(optax.cosine_decay_schedule(0.3, num_steps), b1=0.8, b2=0.95)

    def ascend(carry: Any, _: None) -> tuple[Any, Any]:
        steps, state = carry
        evidence, slope = evidence_and_slope(steps)
        updates, state = optimizer.update(jax.tree.map(jnp.negative, slope), state, steps)
        steepest = jnp.max(jnp.concatenate([abs(leaf).ravel() for leaf in slope.values()]))
        return (optax.apply_updates(steps, updates), state), (steps, evidence, steepest)

    history = lax.scan(ascend, (start, optimizer.init(start)), length=num_steps)[1]
    steps, evidence, steepest = jax.tree.map(lambda leaf: leaf[-1], history)
    valid = rows.valid.any() & checks.POSITIVE.holds(prior_sd) & jnp.isfinite(evidence)
    model, hazard, evidence = jax.tree.map(
        lambda leaf: jnp.where(valid, leaf, jnp.nan), (*values(steps), evidence)
    )
    return BocdFit(hazard, model, evidence, valid & (steepest < _CONVERGED_SLOPE), valid)
