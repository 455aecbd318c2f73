"""Changepoints given the whole series: their probabilities, the likeliest set, and random draws.

The recursions are those of Fearnhead (2006) and Fearnhead and Liu (2007).
"""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import ArrayLike, Float, PyTree

from jaxcp.backend.compiling import is_outermost
from jaxcp.backend.entry import entry_point
from jaxcp.backend.recursions import Blocking, stages_of, takes_rows_in_turn
from jaxcp.backend.snapshots import revised
from jaxcp.backend.unused import leanest
from jaxcp.backend.vectors import first_argmax, fold_max
from jaxcp.base import checks, precision
from jaxcp.base.arrays import in_time, joined
from jaxcp.base.random import FIRST_FREE_STREAM, key_words, threefry, unit_interval
from jaxcp.base.special import exp_of_negative
from jaxcp.base.types import Numbers, Shape
from jaxcp.bayes import blocks, levels
from jaxcp.bayes.levels import Fits, Holding
from jaxcp.bayes.passes import (
    Point,
    begin,
    filter_series,
    for_each_problem,
    in_square_blocks,
    num_filter_stages,
    observed_sum,
    points,
    resized,
)
from jaxcp.bayes.problem import Problem, prepare
from jaxcp.bayes.recursion import Filter, Runs, Step, advance
from jaxcp.bayes.request import Hazard, Inputs, check_request, choose_model, num_slots
from jaxcp.bayes.stops import log_closing, log_shares
from jaxcp.bayes.walking import shortest_runs
from jaxcp.masks import trace_back
from jaxcp.models import Model, Moments

PASSES = 5  # of the filter, or their like in time
REMEDY = "use segment, or bocd with max_run_length"
_MOST_CELLS_KEPT = 2**20  # up to here, storing every state is quicker than filtering twice
_MOST_STAGES = 2  # each has three loops to compile
_BELOW_ONE = 1 - 1e-7  # keeps a Gumbel draw finite


class ChangepointPosterior(NamedTuple):
    """The posterior over changes, given the whole series."""

    change_prob: Array
    """The probability that a segment starts at each index; 0 at the first point and at missing ones."""
    is_change: Array
    """The most probable segmentation."""
    log_evidence: Array
    valid: Array
    mean: Numbers | None
    """The posterior mean of each point's segment mean or rate, in the shape of `x`. A missing point gets that
    of the point before, or NaN in a regression. None for a model without `segment_moments`."""
    sd: Array | None
    """Its posterior sd, which allows for where the changes may be."""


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
    """Find where the changes probably are, and the level at each point, with hindsight.

    The arguments are those of `bocd`.

    By default `kappa0` comes from the data, so that the prior covers the series' levels; see `models.Normal`.
    It is exact, and takes time in n² and memory in n^1.5, so it is refused beyond about 220,000 points.
    """
    model = choose_model(model, is_filtering=False, mu0=mu0, kappa0=kappa0, alpha0=alpha0, beta0=beta0)
    request = check_request(x, hazard, model, covariates, weights).within_limits(PASSES, REMEDY)
    timed = "change_prob", "is_change", "mean", "sd"
    found = request.run(_posterior, timed=timed, is_all_used=is_outermost())
    if request.level is None or found.mean is None:
        return found
    return found._replace(mean=precision.added(found.mean, request.level[..., None]))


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
    model = choose_model(model, is_filtering=False, mu0=mu0, kappa0=kappa0, alpha0=alpha0, beta0=beta0)
    request = check_request(x, hazard, model, covariates, weights).within_limits(PASSES, REMEDY)
    inputs = request.inputs._replace(key_words=_words_for_each(key, request.inputs.batch_shape))
    return request._replace(inputs=inputs).run(_sample, timed=("is_change",))


@partial(jax.jit, static_argnames="batch_shape")
def _words_for_each(key: Array, batch_shape: Shape) -> Array:
    if not batch_shape:
        return key_words(key)
    words = jax.vmap(key_words)(jax.random.split(key, batch_shape).ravel())
    return revised(words.reshape(*batch_shape, 2), "draws in a batch")


def _trace_back(problem: Problem, lengths: Array) -> Array:
    """The changes, given for each time how many points back a segment that stops there began."""
    return trace_back(problem.gaps.size, jnp.arange(len(lengths), dtype="int32") - lengths)


class _Forward(NamedTuple):
    """The filter, and beside it each run's log mass along its most probable segmentation."""

    runs: Runs
    log_likeliest: Array

    def resized(self, fresh: Runs, width: int) -> "_Forward":
        likeliest = resized(self.runs._replace(log_mass=self.log_likeliest), fresh, width)
        return _Forward(resized(self.runs, fresh, width), likeliest.log_mass)


class _Seen(NamedTuple):
    """What the passes backwards need of a point."""

    log_predictive: Array
    likeliest_length: Array  # of a segment that stops there


class _Closing(NamedTuple):
    """Each run, if its segment stops at a point."""

    log_share: Array
    fits: Fits | None


class _Found(NamedTuple):
    """What the pass back finds at a point."""

    starts_here: Array
    level: Moments | None


class Smoothed(NamedTuple):
    """One series' posterior, by the times of its packed points."""

    starts_here: Array  # the probability of a start
    log_evidence: Array
    is_change: Array
    levels: Moments | None


def _step(problem: Problem, prior: Filter, like: Fits | None, state: _Forward, point: Point) -> PyTree:
    is_last = point.time == problem.gaps.size - 1
    take_in = partial(
        advance, prior.narrowed(len(state.log_likeliest)), x=point.x, known=point.known, capped=False
    )
    runs, of_all = take_in(state.runs)
    likeliest, of_likeliest = take_in(state.runs._replace(log_mass=state.log_likeliest), total=fold_max)
    seen = _Seen(of_all.log_predictive, first_argmax(log_closing(of_likeliest, is_last)))
    fits = None if like is None else levels.fits_of(problem.model, of_all.met)
    return _Forward(runs, likeliest.log_mass), (seen, _Closing(log_shares(runs, of_all, is_last), fits))


def _step_back(last_time: Array, later: Holding, point: tuple[Array, _Closing]) -> tuple[Holding, _Found]:
    # `later.chance[r]` is the probability that the next point joins a run of r points.
    time, (log_share, fits) = point
    stops_here = jnp.where(time == last_time, 1, later.chance[0])
    stopping = stops_here * exp_of_negative(log_share), None if fits is None else fits.moments
    now = later.earlier(1).with_stop(*levels.zero_unless(time <= last_time, stopping))
    return now, _Found(now.chance[0], None if fits is None else now.level(fits.regressors))


def _stepwise(like: Fits | None, problem: Problem, num_cells: int, *, may_keep_all: bool = True) -> Smoothed:
    """`num_cells` is the whole batch's work. A derivative may not keep all states, as it stores far more of each."""
    n = problem.x.shape[-1]
    prior, fresh = begin(problem, num_slots(n, None))
    step, step_back = partial(_step, problem, prior, like), partial(_step_back, problem.gaps.size - 1)
    series, start = points(problem), _Forward(fresh, fresh.log_mass)
    nothing_later = Holding.nothing(fresh.log_mass, like, len(fresh.log_mass))

    if may_keep_all and (n * n if takes_rows_in_turn() else num_cells) <= _MOST_CELLS_KEPT:
        seen, closings = lax.scan(step, start, series)[1]
        _, found = lax.scan(step_back, nothing_later, (series.time, closings), reverse=True)
    else:
        num_stages = min(num_filter_stages(num_cells), _MOST_STAGES)
        seen, found = _filtering_twice(step, step_back, start, nothing_later, series, num_stages)
    evidence = observed_sum(problem, seen.log_predictive)
    return Smoothed(found.starts_here, evidence, _trace_back(problem, seen.likeliest_length), found.level)


def _filtering_twice(
    step: Callable[[_Forward, Point], PyTree],
    step_back: Callable[[Holding, PyTree], tuple[Holding, _Found]],
    start: _Forward,
    later: Holding,
    series: Point,
    num_stages: int,
) -> tuple[_Seen, _Found]:
    """The filter's state is kept only every √n steps, and recomputed between. Early stages need few slots."""
    n, squares = len(series.time), in_square_blocks(series)
    num_blocks, length = squares.time.shape

    def block_forwards(state: _Forward, block: Point) -> tuple[_Forward, tuple[_Forward, _Seen]]:
        after, (seen, _) = lax.scan(step, state, block)
        return after, (state, seen)

    def block_backwards(later: Holding, saved: tuple[_Forward, Point]) -> tuple[Holding, _Found]:
        state, block = saved
        _, (_, closings) = lax.scan(step, state, block)
        return lax.scan(step_back, later, (block.time, closings), reverse=True)

    state, saved, seen = start, [], []
    for stage in stages_of(num_blocks, num_stages):
        own_blocks = jax.tree.map(itemgetter(stage), squares)
        state = state.resized(start.runs, num_slots(min(stage.stop * length, n), None))
        state, recorded = lax.scan(block_forwards, state, own_blocks)
        states, own_seen = recorded
        saved.append((states, own_blocks))
        seen.append(own_seen)

    found: list[_Found] = []
    for states, own_blocks in reversed(saved):
        later = shortest_runs(later, states.log_likeliest.shape[-1])
        later, own_found = lax.scan(block_backwards, later, (states, own_blocks), reverse=True)
        found.insert(0, own_found)
    return in_time(joined(zip(seen, found)), n)


def _in_blocks(like: Fits | None, problem: Problem, blocking: Blocking) -> tuple[Smoothed, Array]:
    (starts_here, evidence, lengths, trail), is_accurate = blocks.smoothed(problem, blocking)
    moments = None if like is None else levels.in_blocks(trail, starts_here, like)
    moments = jax.tree.map(lambda leaf: leaf[: len(starts_here)], moments)
    return Smoothed(starts_here, evidence, _trace_back(problem, lengths), moments), is_accurate


def smooth(problems: Problem, like: Fits | None = None) -> Smoothed:
    """Of each series; with its levels if `like` gives the shapes of the model's fits."""
    stepwise = partial(_stepwise, like)
    return for_each_problem(
        stepwise,
        problems,
        blockwise=partial(_in_blocks, like),
        pass_back="own",
        differentiable=jax.vmap(partial(stepwise, num_cells=0, may_keep_all=False)),
    )


def _smooth_with_levels_if_used(problems: Problem, like: Fits) -> Smoothed:
    def with_levels() -> tuple[Smoothed, Moments | None]:
        found = smooth(problems, like)
        return found._replace(levels=None), found.levels

    found, moments = leanest(partial(smooth, problems), with_levels)
    return found._replace(levels=moments)


def _posterior(inputs: Inputs, *, is_all_used: bool) -> ChangepointPosterior:
    n, problems = inputs.x.shape[-1], jax.vmap(prepare)(inputs)
    like = levels.shapes_of_fits(problems)

    def report(problem: Problem, found: Smoothed) -> ChangepointPosterior:
        gaps, valid = problem.gaps, problem.valid & ~jnp.isnan(found.log_evidence)
        change_prob = jnp.where(jnp.arange(len(gaps.rank)) > 0, jnp.minimum(found.starts_here, 1), 0)
        mean = sd = None
        if like is not None and found.levels is not None:
            # A missing point lies in the segment of the one before, but its regressors are not known.
            is_known = valid if like.regressors is None else valid & gaps.observed
            mean, sd = (
                jnp.where(is_known, gaps.unpack_holding(values.T, values.T[..., :1]), jnp.nan)[..., :n]
                for values in levels.mean_and_sd(problem.model, found.levels)
            )
        return ChangepointPosterior(
            change_prob=jnp.where(valid, gaps.unpack(change_prob, 0), jnp.nan)[:n],
            is_change=gaps.unpack(found.is_change & valid, False)[:n],
            log_evidence=jnp.where(valid, found.log_evidence, jnp.nan),
            valid=valid,
            mean=mean,
            sd=sd,
        )

    if like is None or is_all_used:
        return jax.vmap(report)(problems, smooth(problems, like))
    return jax.vmap(report)(problems, _smooth_with_levels_if_used(problems, like))


def _sample(inputs: Inputs) -> SegmentationDraw:
    # Each time draws its segment's start as the filter passes. Tracing back uses each draw at most once,
    # so the result is exact, and no filtered state is stored.
    def draw(problem: Problem, words: Array, num_cells: int) -> tuple[Array, Array]:
        def draw_length(time: Array, _: Runs, step: Step) -> tuple[Array, Array]:
            bits = threefry(words, FIRST_FREE_STREAM + time, jnp.arange(len(step.log_ending)))[0]
            exponential = -jnp.log1p(-jnp.minimum(unit_interval(bits), _BELOW_ONE))
            gumbel = -jnp.log(exponential).astype(step.log_ending.dtype)
            return first_argmax(
                log_closing(step, time == problem.gaps.size - 1) + gumbel
            ), step.log_predictive

        lengths, log_predictive = filter_series(problem, draw_length, num_stages=num_filter_stages(num_cells))
        return _trace_back(problem, lengths), observed_sum(problem, log_predictive)

    def report(problem: Problem, is_change: Array, evidence: Array) -> SegmentationDraw:
        valid = problem.valid & ~jnp.isnan(evidence)
        return SegmentationDraw(problem.gaps.unpack(is_change & valid, False)[: inputs.x.shape[-1]], valid)

    problems = jax.vmap(prepare)(inputs)
    return jax.vmap(report)(problems, *for_each_problem(draw, problems, inputs.key_words))
