"""Bayesian online changepoint detection (Adams and MacKay, 2007) on whole series."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float, PyTree

from jaxcp.backend.batching import map_series, on_flat_batch
from jaxcp.backend.entry import entry_point, standard_promotion
from jaxcp.backend.loops import long_scan
from jaxcp.backend.recursions import Blocking, map_recursions
from jaxcp.base import checks
from jaxcp.base.gaps import Gaps
from jaxcp.bayes import blocks
from jaxcp.bayes.alarms import hazard_for, lag_rule, recent_change
from jaxcp.bayes.passes import (
    filter_series,
    follow_filter,
    for_each_problem,
    num_filter_stages,
    observed_sum,
    scan_for_gradients,
)
from jaxcp.bayes.problem import Problem, Smooth, prepare
from jaxcp.bayes.recursion import ALARM_RUN_LENGTH, Runs, Step, summarise
from jaxcp.bayes.request import Hazard, Inputs, check_request, choose_model
from jaxcp.models import Model

_LARGEST_POSTERIOR = 2**31


class Bocd(NamedTuple):
    """What BOCD believed after each point. At a missing point nothing alarms, and beliefs carry over."""

    cp_prob: Array
    """The probability that the run is two points long, so began at the point before; 0 where missing.
    With `lag`, that it is at most so long, and is not the first run."""
    run_length_map: Array
    """The most probable run length; -1 if not valid."""
    is_alarm: Array
    """`cp_prob > threshold`, from the third point on. With `lag`, only runs begun since the last alarm count."""
    is_change: Array
    """The onset that each alarm refers to."""
    threshold: Array
    log_evidence: Array
    """The log probability of the whole series."""
    valid: Array
    run_length_posterior: Array | None
    """On request, `[..., run length, n]`."""


@entry_point
def bocd(
    x: Float[ArrayLike, "*batch n"],
    *,
    hazard: Hazard | None = None,
    mu0: ArrayLike | None = None,
    kappa0: ArrayLike = 1.0,
    alpha0: ArrayLike = 3.0,
    beta0: ArrayLike | None = None,
    threshold: ArrayLike = 0.5,
    lag: ArrayLike | None = None,
    model: Model | None = None,
    max_run_length: int | None = None,
    covariates: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    return_posterior: bool = False,
) -> Bocd:
    """Follow the posterior over the time since the last change, point by point.

    Exact inference takes time in n² and memory in n, so it is refused beyond 500,000 points.

    Args:
        x: The series, with time last.
        hazard: The chance of a change after each point. Or `[..., n]`, the chance that a segment starts at
            each index; or a function from an array of run lengths (1 upwards) to the chances that they end.
            By default 0.04, or with `lag` 0.001.
        mu0: The default model's prior mean; by default the median. See `models.Normal`.
        kappa0: How many points `mu0` is worth.
        alpha0: Half the number of points that the prior variance is worth.
        beta0: `alpha0` times the prior variance; by default from the series' differences.
        threshold: Alarm above this `cp_prob`.
        lag: Give the evidence for a change this many points to build. None is the published rule, which
            sees only changes that two points make plain.
        model: A model from `jaxcp.models`, or your own, in place of the default and its four priors.
        max_run_length: Merge all longer runs into one, which makes the time linear in n.
        covariates: `[..., p, n]`, for `models.Regression`.
        weights: Each point's precision; its exposure under `models.Poisson`, or its trials under
            `models.Bernoulli`. A point of weight 0 or NaN is missing.
        return_posterior: Also return the whole run-length posterior, which takes memory in n².
    """
    x = checks.series_of_numbers(x, "x")
    checks.SHARE.check(threshold=threshold)
    if max_run_length is not None:
        checks.check_static_count(minimum=ALARM_RUN_LENGTH + 1, max_run_length=max_run_length)
    if lag is not None:
        lag_rule(max_run_length).check(lag=lag)
    cap = max_run_length if max_run_length is not None and max_run_length < x.shape[-1] else None
    model = choose_model(model, mu0=mu0, kappa0=kappa0, alpha0=alpha0, beta0=beta0)
    request = check_request(
        x, hazard_for(lag, hazard), model, covariates, weights, cap=cap, threshold=threshold, lag=lag
    )
    request = request.within_limits(1, "set a max_run_length such as 500, which makes the time linear in n")
    if return_posterior and x.size * (cap or x.shape[-1]) > _LARGEST_POSTERIOR:
        raise ValueError(
            "return_posterior would hold over 2**31 numbers; set max_run_length or pass fewer series"
        )
    timed = "cp_prob", "run_length_map", "is_alarm", "is_change"
    return request.run(_bocd, timed=timed, cap=cap, keep=return_posterior)


class _Filtered(NamedTuple):
    cp_prob: Array
    run_length: Array
    log_evidence: Array
    posterior: Array | None = None
    alarming_length: Array | None = None  # with a lag: of the run that each alarm refers to, and else 0


class _Waiting(NamedTuple):
    """The options of an alarm with a lag."""

    lag: Array
    threshold: Array


def _filter(
    problem: Problem, waiting: _Waiting | None, cap: int | None, keep: bool, **options: PyTree
) -> _Filtered:
    def follow(last_alarm: Array, time: Array, runs: Runs, step: Step) -> tuple[Array, _Filtered]:
        posterior = jnp.exp(runs.log_mass[: problem.x.shape[-1] + 1]) if keep else None
        found = _Filtered(*summarise(runs, capped=cap is not None), step.log_predictive, posterior)
        if waiting is None:
            return last_alarm, found
        recent = recent_change(runs, waiting.lag, time, time - last_alarm)
        is_alarm = recent.statistic > waiting.threshold
        found = found._replace(cp_prob=recent.prob, alarming_length=jnp.where(is_alarm, recent.length, 0))
        return jnp.where(is_alarm, time, last_alarm), found

    _, found = follow_filter(problem, follow, jnp.zeros_like(problem.gaps.size), cap=cap, **options)
    return found._replace(log_evidence=observed_sum(problem, found.log_evidence))


def evidence_and_gradient(rows: Problem, cap: int | None) -> tuple[Array, Smooth]:
    """Each series' log evidence, and its gradient."""

    def log_predictive(time: Array, runs: Runs, step: Step) -> Array:
        return step.log_predictive

    def evidence(smooth: Smooth, gaps: Gaps, valid: Array) -> Array:
        problem = Problem(*smooth, gaps, valid)
        terms = filter_series(problem, log_predictive, cap=cap, scan=scan_for_gradients)
        return observed_sum(problem, terms)

    def of_one(problem: Problem) -> tuple[Array, Smooth]:
        return jax.value_and_grad(evidence)(problem.smooth, problem.gaps, problem.valid)

    def in_blocks(problem: Problem, blocking: Blocking) -> tuple[tuple[Array, Smooth], Array]:
        def evidence(smooth: Smooth) -> tuple[Array, Array]:
            return blocks.log_evidence(Problem(*smooth, problem.gaps, problem.valid), blocking)

        (value, is_accurate), gradient = jax.value_and_grad(evidence, has_aux=True)(problem.smooth)
        return (value, gradient), is_accurate

    def of_rows(rows: Problem, _: object) -> tuple[Array, Smooth]:
        if cap is not None:
            return map_series(of_one, rows)
        return map_recursions(of_one, in_blocks, rows, rows.x.shape[-1], pass_back="gradient")

    return on_flat_batch(of_rows, rows.valid.shape, rows, differentiable=of_rows)


def _filter_differentiably(cap: int | None, keep: bool, rows: Problem, waiting: _Waiting | None) -> _Filtered:
    # Samplers and fits need only the evidence, whose gradient has a faster way of its own.
    # When nothing else is used, the general filter below is dead code.
    @jax.custom_jvp
    def evidence(smooth: Smooth, gaps: Gaps, valid: Array) -> Array:
        return jax.vmap(partial(_filter, cap=cap, keep=False))(
            Problem(*smooth, gaps, valid), None
        ).log_evidence

    @evidence.defjvp
    @standard_promotion()
    def evidence_jvp(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
        (smooth, gaps, valid), (direction, _, _) = primals, tangents
        value, gradient = evidence_and_gradient(Problem._make((*smooth, gaps, valid)), cap)
        parts = jax.tree.map(lambda a, b: (a * b).sum(range(1, a.ndim)), gradient, direction)
        return value, jax.tree.reduce(jnp.add, parts)

    general = jax.vmap(partial(_filter, cap=cap, keep=keep, scan=scan_for_gradients))(rows, waiting)
    return general._replace(log_evidence=evidence(rows.smooth, rows.gaps, rows.valid))


def _bocd(inputs: Inputs, *, cap: int | None, keep: bool) -> Bocd:
    def filter_one(problem: Problem, waiting: _Waiting | None, num_cells: int) -> _Filtered:
        if cap is None:
            return _filter(
                problem, waiting, cap, keep, num_stages=1 if keep else num_filter_stages(num_cells)
            )
        return _filter(problem, waiting, cap, keep, scan=long_scan)

    def in_blocks(problem: Problem, _: None, blocking: Blocking) -> tuple[_Filtered, Array]:
        found, is_accurate = blocks.filtered(problem, blocking)
        return _Filtered(*found), is_accurate

    problems, threshold, lag = jax.vmap(prepare)(inputs), inputs.options["threshold"], inputs.options["lag"]
    if lag is not None:
        problems = problems._replace(valid=problems.valid & lag_rule(cap).holds(lag))
    # A cap merges runs by their probabilities, and with a lag each alarm depends on the one before.
    suits_blocks = cap is None and lag is None and not keep
    found = for_each_problem(
        filter_one,
        problems,
        None if lag is None else _Waiting(lag, threshold),
        blockwise=in_blocks if suits_blocks else None,
        differentiable=partial(_filter_differentiably, cap, keep),
    )
    return jax.vmap(partial(_report, inputs.x.shape[-1]))(problems, found, threshold)


def _report(n: int, problem: Problem, found: _Filtered, threshold: Array) -> Bocd:
    """One series' result, at the original indices."""
    gaps, time = problem.gaps, jnp.arange(len(found.cp_prob))
    valid = problem.valid & checks.SHARE.holds(threshold) & ~jnp.isnan(found.log_evidence)
    may_alarm = valid & (time < gaps.size)
    if found.alarming_length is None:
        is_alarm = may_alarm & (found.cp_prob > threshold) & (time >= ALARM_RUN_LENGTH)
        is_onset = jnp.roll(is_alarm, -1)
    else:
        is_alarm = may_alarm & (found.alarming_length > 0)
        onset = jnp.where(is_alarm, time + 1 - found.alarming_length, len(time))
        is_onset = jnp.zeros_like(is_alarm).at[onset].set(True, mode="drop")
    posterior = None
    if found.posterior is not None:
        no_run_yet = jnp.arange(found.posterior.shape[1])[:, None] == 0
        posterior = jnp.where(valid, gaps.unpack_holding(found.posterior.T, no_run_yet)[:, :n], jnp.nan)
    return Bocd(
        cp_prob=jnp.where(valid, gaps.unpack(found.cp_prob, 0), jnp.nan)[:n],
        run_length_map=jnp.where(valid, gaps.unpack_holding(found.run_length, 0), -1)[:n],
        is_alarm=gaps.unpack(is_alarm, False)[:n],
        is_change=gaps.unpack(is_onset, False)[:n],
        threshold=jnp.where(valid, threshold, jnp.nan),
        log_evidence=jnp.where(valid, found.log_evidence, jnp.nan),
        valid=valid,
        run_length_posterior=posterior,
    )
