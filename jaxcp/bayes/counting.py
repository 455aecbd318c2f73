"""The posterior over the number of changes, and the evidence for none.

Given a stop, the segment's start is all that matters of the past (Fearnhead and Liu, 2007). So the count up to
a stop is a mixture of the counts up to each start.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import ArrayLike, Float

from jaxcp.backend.entry import entry_point
from jaxcp.base import checks
from jaxcp.base.special import exp_of_negative
from jaxcp.bayes.following import Follower, follow_each
from jaxcp.bayes.problem import Problem, prepare
from jaxcp.bayes.request import Hazard, Inputs, check_request, choose_model
from jaxcp.bayes.smoothing import PASSES, REMEDY
from jaxcp.bayes.stops import Stops
from jaxcp.models import Model

_MOST_CHANGES = 10_000
_COUNTS_A_PASS = 4  # so many counts take about as long as the filter

_product = partial(jnp.matmul, precision="highest")


class NumChangesPosterior(NamedTuple):
    """The posterior over the number of changes."""

    prob: Array
    """The probability of exactly 0, 1, ..., `max_changes` changes."""
    valid: Array
    prob_more: Array
    """That of more than `max_changes`; with `prob`, it adds up to 1."""
    log_bayes_factor: Array
    """For some change against none. It is negative where the data favour no change."""
    log_evidence_no_change: Array
    """The log probability of the series as one segment."""
    log_evidence: Array
    """The same over all segmentations."""


@entry_point
def num_changes_posterior(
    x: Float[ArrayLike, "*batch n"],
    *,
    max_changes: int = 20,
    hazard: Hazard = 0.04,
    mu0: ArrayLike | None = None,
    kappa0: ArrayLike | None = None,
    alpha0: ArrayLike = 3.0,
    beta0: ArrayLike | None = None,
    model: Model | None = None,
    covariates: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> NumChangesPosterior:
    """Find how many changes there probably are, and weigh the evidence for none at all.

    The other arguments are those of `changepoint_posterior`. It is exact, and takes time in `max_changes` · n².
    """
    checks.check_static_count(minimum=0, max_changes=max_changes)
    if max_changes > _MOST_CHANGES:
        raise ValueError(f"max_changes must be at most {_MOST_CHANGES:,}, got {max_changes:,}")
    model = choose_model(model, is_filtering=False, mu0=mu0, kappa0=kappa0, alpha0=alpha0, beta0=beta0)
    request = check_request(x, hazard, model, covariates, weights)
    request = request.within_limits(
        max(PASSES, max_changes / _COUNTS_A_PASS), f"lower max_changes, or {REMEDY}"
    )
    return request.run(_num_changes, timed=(), max_changes=max_changes)


class _Counts(NamedTuple):
    """Distributions of the number of changes, in which the last entry stands for all larger numbers."""

    by_start: Array  # given a start at each time so far, which counts unless it is the first
    next_start: Array
    overall: Array
    log_last_start: Array  # the chance of each start for the last segment


def _plus(num_changes: int, counts: Array) -> Array:
    """The distributions after that many more changes."""
    num_kept = max(counts.shape[-1] - 1 - num_changes, 0)
    zeros = jnp.zeros_like(counts[..., num_kept + 1 :])
    return jnp.concatenate([zeros, counts[..., :num_kept], counts[..., num_kept:].sum(-1, keepdims=True)], -1)


class _Counter(Follower):
    def __init__(self, max_changes: int, problem: Problem, _: None) -> None:
        super().__init__(problem)
        self.size = max_changes + 2

    def start(self, num_slots: int) -> _Counts:
        zeros = partial(jnp.zeros_like, self.problem.x)
        none = zeros(shape=self.size).at[0].set(1)
        return _Counts(zeros(shape=(num_slots, self.size)), none, none, zeros(shape=num_slots))

    def follow(self, counts: _Counts, stops: Stops) -> tuple[_Counts, None]:
        width, log_share = len(stops.time), stops.log_share_by_start
        share = exp_of_negative(log_share)
        from_earlier = _product(share, counts.by_start)
        from_inside = exp_of_negative(stops.log_share[:, :width][:, ::-1])

        # A start inside a block follows a stop inside it. Each round doubles the chains of them that are counted.
        starts = jnp.concatenate([counts.next_start[None], _plus(1, from_earlier[:-1])])
        chains = jnp.pad(from_inside[:-1], ((1, 0), (0, 0)))
        for doubling in range(width.bit_length() - 1):
            starts += _plus(2**doubling, _product(chains, starts))
            chains = _product(chains, chains)
        by_stop = from_earlier + _product(from_inside, starts)
        after = _Counts(
            by_start=lax.dynamic_update_slice_in_dim(counts.by_start, starts, stops.time[0], 0),
            next_start=_plus(1, by_stop[-1]),
            overall=self.at_last_point(stops, by_stop, counts.overall),
            log_last_start=self.at_last_point(stops, log_share, counts.log_last_start),
        )
        return after, None

    def finish(self, counts: _Counts, _: None) -> tuple[Array, Array, Array]:
        """The distribution, and the log chances of no change and of some, which do not underflow."""
        log_none, log_others = counts.log_last_start[0], counts.log_last_start[1:]
        return counts.overall / counts.overall.sum(), log_none, jax.nn.logsumexp(log_others)


def _log_prior_of_no_change(problem: Problem) -> Array:
    n = problem.x.shape[-1]
    hazard = problem.hazard if problem.known.hazard is None else problem.known.hazard
    goes_on = jnp.broadcast_to(jnp.log1p(-hazard[:n] if hazard.ndim else -hazard), n)
    return jnp.where(jnp.arange(n) < problem.gaps.size - 1, goes_on, 0).sum()


def _num_changes(inputs: Inputs, *, max_changes: int) -> NumChangesPosterior:
    def report(problem: Problem, found: tuple[Array, Array, Array], evidence: Array) -> NumChangesPosterior:
        (prob, log_none, log_some), valid = found, problem.valid & ~jnp.isnan(evidence)
        log_prior_none, may_change = _log_prior_of_no_change(problem), problem.gaps.size > 1
        log_prior_some = jnp.log(-jnp.expm1(jnp.where(may_change, log_prior_none, -1)))
        log_factor = (log_some - log_prior_some) - (log_none - log_prior_none)

        def if_valid(values: Array) -> Array:
            return jnp.where(valid, values, jnp.nan)

        return NumChangesPosterior(
            prob=if_valid(prob[:-1]),
            valid=valid,
            prob_more=if_valid(prob[-1]),
            log_bayes_factor=if_valid(jnp.where(may_change, log_factor, 0)),
            log_evidence_no_change=if_valid(evidence + log_none - log_prior_none),
            log_evidence=if_valid(evidence),
        )

    problems = jax.vmap(prepare)(inputs)
    return jax.vmap(report)(problems, *follow_each(partial(_Counter, max_changes), problems))
