"""Changepoints given the whole series: their probabilities, the likeliest set, and random draws.

The recursions are those of Fearnhead (2006) and Fearnhead and Liu (2007).
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import ArrayLike, Float, PyTree

from jaxcp.backend.entry import entry_point
from jaxcp.backend.recursions import Blocking
from jaxcp.backend.snapshots import revised
from jaxcp.backend.vectors import first_argmax, fold_max
from jaxcp.base import checks
from jaxcp.base.random import FIRST_FREE_STREAM, key_words, threefry, unit_interval
from jaxcp.base.special import exp_of_negative
from jaxcp.base.types import Shape
from jaxcp.bayes import blocks
from jaxcp.bayes.passes import (
    Point,
    begin,
    filter_series,
    for_each_problem,
    in_square_blocks,
    num_filter_stages,
    observed_sum,
    points,
)
from jaxcp.bayes.problem import Problem, prepare
from jaxcp.bayes.recursion import Runs, Step, advance
from jaxcp.bayes.request import Hazard, Inputs, Request, check_request, choose_model, num_slots
from jaxcp.masks import trace_back
from jaxcp.models import Model

_PASSES = 5  # of the filter, or their like in time
_MOST_CELLS_KEPT = 2**20  # up to here, storing every state is quicker than filtering twice
_BELOW_ONE = 1 - 1e-7  # keeps a Gumbel draw finite


class ChangepointPosterior(NamedTuple):
    """The posterior over changes, given the whole series."""

    change_prob: Array
    """The probability that a segment starts at each index; 0 at the first point and at missing ones."""
    is_change: Array
    """The most probable segmentation."""
    log_evidence: Array
    valid: Array


class SegmentationDraw(NamedTuple):
    """One draw from the posterior over segmentations."""

    is_change: Array
    valid: Array


@entry_point
def changepoint_posterior(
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
) -> ChangepointPosterior:
    """Find where the changes probably are, with hindsight. The arguments are those of `bocd`.

    By default `kappa0` comes from the data, so that the prior covers the series' levels; see `models.Normal`.
    It is exact, and takes time in n² and memory in n^1.5, so it is refused beyond about 220,000 points.
    """
    request = _checked(
        x, hazard, model, covariates, weights, mu0=mu0, kappa0=kappa0, alpha0=alpha0, beta0=beta0
    )
    return request.run(_posterior, timed=("change_prob", "is_change"))


@entry_point
def sample_segmentation(
    key: Array,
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
) -> SegmentationDraw:
    """Draw a segmentation exactly from its posterior, as a Gibbs step needs.

    The arguments are those of `changepoint_posterior`. Each series of a batch gets its own draw, from its
    entry of `jax.random.split(key, batch_shape)`.
    """
    key = checks.as_key(key)
    request = _checked(
        x, hazard, model, covariates, weights, mu0=mu0, kappa0=kappa0, alpha0=alpha0, beta0=beta0
    )
    inputs = request.inputs._replace(key_words=_words_for_each(key, request.inputs.batch_shape))
    return request._replace(inputs=inputs).run(_sample, timed=("is_change",))


def _checked(
    x: ArrayLike,
    hazard: Hazard,
    model: Model | None,
    covariates: ArrayLike | None,
    weights: ArrayLike | None,
    **priors: PyTree,
) -> Request:
    request = check_request(x, hazard, choose_model(model, is_filtering=False, **priors), covariates, weights)
    return request.within_limits(_PASSES, "use segment, or bocd with max_run_length")


@partial(jax.jit, static_argnames="batch_shape")
def _words_for_each(key: Array, batch_shape: Shape) -> Array:
    if not batch_shape:
        return key_words(key)
    words = jax.vmap(key_words)(jax.random.split(key, batch_shape).ravel())
    return revised(words.reshape(*batch_shape, 2), "draws in a batch")


def _log_closing(problem: Problem, time: Array, step: Step) -> Array:
    """The log weight of each start for a segment that stops after `time`. The last one need not end."""
    return jnp.where(time == problem.gaps.size - 1, step.log_posterior, step.log_ending)


def _trace_back(problem: Problem, lengths: Array) -> Array:
    """The changes, given for each time how many points back a segment that stops there began."""
    return trace_back(problem.gaps.size, jnp.arange(len(lengths), dtype="int32") - lengths)


class _Forward(NamedTuple):
    """The filter, and beside it each run's log mass along its most probable segmentation."""

    runs: Runs
    log_likeliest: Array


class _Seen(NamedTuple):
    """What the passes backwards need of a point."""

    log_predictive: Array
    likeliest_length: Array  # of a segment that stops there


def _smoothed(problem: Problem, num_cells: float) -> tuple[Array, Array, Array]:
    """The probability of a start at each time, the log evidence, and each stop's likeliest earlier points.

    Unless the batch has few cells, the filter's state is kept only every √n steps, and recomputed between.
    """
    n, last_time = problem.x.shape[-1], problem.gaps.size - 1
    prior, fresh = begin(problem, num_slots(n, None))

    def step(state: _Forward, point: Point) -> tuple[_Forward, PyTree]:
        """Also what it saw, and the log chance of each run length if the point's segment stops there."""
        take_in = partial(advance, prior, x=point.x, known=point.known, capped=False)
        runs, of_all = take_in(state.runs)
        likeliest, of_likeliest = take_in(state.runs._replace(log_mass=state.log_likeliest), total=fold_max)
        seen = _Seen(of_all.log_predictive, first_argmax(_log_closing(problem, point.time, of_likeliest)))
        log_total = jnp.where(point.time == last_time, 0, runs.log_mass[0])
        log_closing = _log_closing(problem, point.time, of_all) - log_total
        return _Forward(runs, likeliest.log_mass), (seen, log_closing)

    def step_back(later: Array, point: tuple[Array, Array]) -> tuple[Array, Array]:
        # `later[r]` is the probability that the next point joins a run of r points.
        time, log_closing = point
        stops_here = jnp.where(time == last_time, 1, later[0])
        goes_on = jnp.pad(later[1:], (0, 1))
        now = goes_on + stops_here * exp_of_negative(jnp.minimum(log_closing, 0))
        return now, now[0]

    def block_forwards(state: _Forward, block: Point) -> tuple[_Forward, PyTree]:
        after, (seen, _) = lax.scan(step, state, block)
        return after, (state, seen)

    def block_backwards(later: Array, saved: tuple[_Forward, Point]) -> tuple[Array, Array]:
        state, block = saved
        _, (_, log_closing) = lax.scan(step, state, block)
        return lax.scan(step_back, later, (block.time, log_closing), reverse=True)

    series = points(problem)
    start = _Forward(fresh, fresh.log_mass)
    nothing_later = jnp.zeros_like(fresh.log_mass)
    if num_cells <= _MOST_CELLS_KEPT:
        seen, log_closing = lax.scan(step, start, series)[1]
        _, starts_here = lax.scan(step_back, nothing_later, (series.time, log_closing), reverse=True)
    else:
        squares = in_square_blocks(series)
        times = jnp.arange(squares.time.size, dtype="int32")  # the filling must not repeat the last time
        squares = squares._replace(time=times.reshape(squares.time.shape))
        states, seen = lax.scan(block_forwards, start, squares)[1]
        _, starts_here = lax.scan(block_backwards, nothing_later, (states, squares), reverse=True)
    starts_here, log_predictive, lengths = (values.ravel()[:n] for values in (starts_here, *seen))
    return starts_here, observed_sum(problem, log_predictive), lengths


def _posterior(inputs: Inputs) -> ChangepointPosterior:
    n = inputs.x.shape[-1]

    def stepwise(problem: Problem, num_cells: float = math.inf) -> tuple[Array, Array, Array]:
        starts_here, evidence, lengths = _smoothed(problem, num_cells)
        return starts_here, evidence, _trace_back(problem, lengths)

    def in_blocks(problem: Problem, blocking: Blocking) -> tuple[tuple[Array, Array, Array], Array]:
        (starts_here, evidence, lengths), is_accurate = blocks.smoothed(problem, blocking)
        return (starts_here, evidence, _trace_back(problem, lengths)), is_accurate

    def report(
        problem: Problem, starts_here: Array, evidence: Array, is_change: Array
    ) -> ChangepointPosterior:
        valid = problem.valid & ~jnp.isnan(evidence)
        change_prob = jnp.where(jnp.arange(len(starts_here)) > 0, jnp.minimum(starts_here, 1), 0)
        return ChangepointPosterior(
            change_prob=jnp.where(valid, problem.gaps.unpack(change_prob, 0), jnp.nan)[:n],
            is_change=problem.gaps.unpack(is_change & valid, False)[:n],
            log_evidence=jnp.where(valid, evidence, jnp.nan),
            valid=valid,
        )

    problems = jax.vmap(prepare)(inputs)
    found = for_each_problem(
        stepwise, problems, blockwise=in_blocks, pass_back="own", differentiable=jax.vmap(stepwise)
    )
    return jax.vmap(report)(problems, *found)


def _sample(inputs: Inputs) -> SegmentationDraw:
    # Each time draws its segment's start as the filter passes. Tracing back uses each draw at most once,
    # so the result is exact, and no filtered state is stored.
    def draw(problem: Problem, words: Array, num_cells: int) -> tuple[Array, Array]:
        def draw_length(time: Array, _: Runs, step: Step) -> tuple[Array, Array]:
            bits = threefry(words, FIRST_FREE_STREAM + time, jnp.arange(len(step.log_ending)))[0]
            exponential = -jnp.log1p(-jnp.minimum(unit_interval(bits), _BELOW_ONE))
            gumbel = -jnp.log(exponential).astype(step.log_ending.dtype)
            return first_argmax(_log_closing(problem, time, step) + gumbel), step.log_predictive

        lengths, log_predictive = filter_series(problem, draw_length, num_stages=num_filter_stages(num_cells))
        return _trace_back(problem, lengths), observed_sum(problem, log_predictive)

    def report(problem: Problem, is_change: Array, evidence: Array) -> SegmentationDraw:
        valid = problem.valid & ~jnp.isnan(evidence)
        return SegmentationDraw(problem.gaps.unpack(is_change & valid, False)[: inputs.x.shape[-1]], valid)

    problems = jax.vmap(prepare)(inputs)
    return jax.vmap(report)(problems, *for_each_problem(draw, problems, inputs.key_words))
