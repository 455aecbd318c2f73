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
from jaxcp.backend.snapshots import revised
from jaxcp.backend.vectors import first_argmax, fold_max
from jaxcp.base import checks
from jaxcp.base.random import FIRST_FREE_STREAM, key_words, threefry, unit_interval
from jaxcp.base.special import exp_of_negative
from jaxcp.base.types import Shape
from jaxcp.bayes.passes import (
    Point,
    begin,
    filter_series,
    for_each_problem,
    in_square_blocks,
    observed_sum,
    points,
    stages_for,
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


def _change_probabilities(problem: Problem, *, keeps_all: bool) -> tuple[Array, Array]:
    """Pass the posterior backwards. Unless it `keeps_all`, it keeps a state every √n steps and recomputes the rest."""
    n, last_time = problem.x.shape[-1], problem.gaps.size - 1
    prior, start = begin(problem, num_slots(n, None))

    def filter_block(runs: Runs, block: Point) -> tuple[Runs, tuple[Array, Array]]:
        """Also each point's log predictive, and the log chance of each run length if its segment stops there."""

        def step(runs: Runs, point: Point) -> tuple[Runs, tuple[Array, Array]]:
            runs, seen = advance(prior, runs, point.x, point.known, capped=False)
            log_total = jnp.where(point.time == last_time, 0, runs.log_mass[0])
            return runs, (seen.log_predictive, _log_closing(problem, point.time, seen) - log_total)

        return lax.scan(step, runs, block)

    def forwards(runs: Runs, block: Point) -> tuple[Runs, tuple[Runs, Array]]:
        after, (log_predictive, _) = filter_block(runs, block)
        return after, (runs, log_predictive)

    def step_back(later: Array, point: tuple[Array, Array]) -> tuple[Array, Array]:
        # `later[r]` is the probability that the next point joins a run of r points.
        time, log_closing = point
        stops_here = jnp.where(time == last_time, 1, later[0])
        goes_on = jnp.pad(later[1:], (0, 1))
        now = goes_on + stops_here * exp_of_negative(jnp.minimum(log_closing, 0))
        return now, now[0]

    def backwards(later: Array, saved: tuple[Runs, Point]) -> tuple[Array, Array]:
        runs, block = saved
        _, (_, log_closing) = filter_block(runs, block)
        return lax.scan(step_back, later, (block.time, log_closing), reverse=True)

    series, nothing_later = points(problem), jnp.zeros_like(start.log_mass)
    if keeps_all:
        _, (log_predictive, log_closing) = filter_block(start, series)
        _, starts_here = lax.scan(step_back, nothing_later, (series.time, log_closing), reverse=True)
    else:
        blocks = in_square_blocks(series)
        blocks = blocks._replace(time=jnp.arange(blocks.time.size, dtype="int32").reshape(blocks.time.shape))
        _, saved = lax.scan(forwards, start, blocks)
        states, log_predictive = saved
        _, starts_here = lax.scan(backwards, nothing_later, (states, blocks), reverse=True)
    change_prob = jnp.where(jnp.arange(n) > 0, jnp.minimum(starts_here.ravel()[:n], 1), 0)
    return change_prob, observed_sum(problem, log_predictive.ravel())


def _posterior(inputs: Inputs) -> ChangepointPosterior:
    n = inputs.x.shape[-1]

    def smooth(problem: Problem, num_cells: float = math.inf) -> tuple[Array, Array, Array]:
        def likeliest_length(time: Array, _: Runs, step: Step) -> Array:
            return first_argmax(_log_closing(problem, time, step))

        lengths = filter_series(problem, likeliest_length, total=fold_max)
        change_prob, evidence = _change_probabilities(problem, keeps_all=num_cells <= _MOST_CELLS_KEPT)
        return change_prob, evidence, _trace_back(problem, lengths)

    def report(
        problem: Problem, change_prob: Array, evidence: Array, is_change: Array
    ) -> ChangepointPosterior:
        valid = problem.valid & ~jnp.isnan(evidence)
        return ChangepointPosterior(
            change_prob=jnp.where(valid, problem.gaps.unpack(change_prob, 0), jnp.nan)[:n],
            is_change=problem.gaps.unpack(is_change & valid, False)[:n],
            log_evidence=jnp.where(valid, evidence, jnp.nan),
            valid=valid,
        )

    problems = jax.vmap(prepare)(inputs)
    return jax.vmap(report)(problems, *for_each_problem(smooth, problems, differentiable=jax.vmap(smooth)))


def _sample(inputs: Inputs) -> SegmentationDraw:
    # Each time draws its segment's start as the filter passes. Tracing back uses each draw at most once,
    # so the result is exact, and no filtered state is stored.
    def draw(problem: Problem, words: Array, num_cells: int) -> tuple[Array, Array]:
        def draw_length(time: Array, _: Runs, step: Step) -> tuple[Array, Array]:
            bits = threefry(words, FIRST_FREE_STREAM + time, jnp.arange(len(step.log_ending)))[0]
            exponential = -jnp.log1p(-jnp.minimum(unit_interval(bits), _BELOW_ONE))
            gumbel = -jnp.log(exponential).astype(step.log_ending.dtype)
            return first_argmax(_log_closing(problem, time, step) + gumbel), step.log_predictive

        lengths, log_predictive = filter_series(problem, draw_length, num_stages=stages_for(num_cells))
        return _trace_back(problem, lengths), observed_sum(problem, log_predictive)

    def report(problem: Problem, is_change: Array, evidence: Array) -> SegmentationDraw:
        valid = problem.valid & ~jnp.isnan(evidence)
        return SegmentationDraw(problem.gaps.unpack(is_change & valid, False)[: inputs.x.shape[-1]], valid)

    problems = jax.vmap(prepare)(inputs)
    return jax.vmap(report)(problems, *for_each_problem(draw, problems, inputs.key_words))
