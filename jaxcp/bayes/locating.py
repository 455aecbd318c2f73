"""A credible interval for the location of each change, given the changes on either side of it.

Every second change bounds the stretches in which the others may move. So two sets of stretches, each of which
covers the series once, serve all changes.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import ArrayLike, Float

from jaxcp.backend.entry import entry_point
from jaxcp.base import checks
from jaxcp.bayes.following import Follower, follow_each
from jaxcp.bayes.problem import Problem, prepare
from jaxcp.bayes.recursion import IMPOSSIBLE
from jaxcp.bayes.request import Hazard, Inputs, check_request, choose_model
from jaxcp.bayes.smoothing import PASSES, REMEDY, smooth
from jaxcp.bayes.stops import Stops
from jaxcp.models import Model


class LocationIntervals(NamedTuple):
    """The most probable changes, each with a credible interval."""

    is_change: Array
    """The most probable segmentation, as from `changepoint_posterior`."""
    first: Array
    """At each change, the first index of its interval; elsewhere -1. So `first[is_change]` lists them."""
    last: Array
    """The same for the last index, which the interval includes."""
    valid: Array


@entry_point
def location_intervals(
    x: Float[ArrayLike, "*batch n"],
    *,
    level: ArrayLike = 0.95,
    hazard: Hazard = 0.04,
    mu0: ArrayLike | None = None,
    kappa0: ArrayLike | None = None,
    alpha0: ArrayLike = 3.0,
    beta0: ArrayLike | None = None,
    model: Model | None = None,
    covariates: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> LocationIntervals:
    """Give each change of the most probable segmentation a credible interval for its location.

    It is exact given that the change exists, and that the others are where they are. At most `(1 - level) / 2`
    of the probability lies on each side of it. The other arguments are those of `changepoint_posterior`.
    """
    checks.PROBABILITY.check(level=level)
    model = choose_model(model, is_filtering=False, mu0=mu0, kappa0=kappa0, alpha0=alpha0, beta0=beta0)
    request = check_request(x, hazard, model, covariates, weights, level=level)
    return request.within_limits(PASSES, REMEDY).run(_intervals, timed=("is_change", "first", "last"))


def _stretch_starts(is_change: Array) -> Array:
    """For each of the two sets, where each point's stretch begins. Set 0 has the odd changes inside its stretches."""
    is_odd = jnp.cumsum(is_change) % 2 == 1
    is_bound = is_change & jnp.stack([~is_odd, is_odd])
    return lax.cummax(jnp.where(is_bound, jnp.arange(len(is_change), dtype="int32"), 0), 1)


class _Locator(Follower):
    """Weighs each time as the only change in its stretch: one segment stops before it, and one starts at it."""

    def __init__(self, problem: Problem, is_change: Array) -> None:
        super().__init__(problem)
        self.begins = _stretch_starts(is_change)

    def start(self, num_slots: int) -> Array:
        return jnp.zeros_like(self.problem.x, shape=(2, num_slots))

    def follow(self, log_after: Array, stops: Stops) -> tuple[Array, Array]:
        log_share = stops.log_share_by_start
        begin, next_begin = (
            self.begins.at[:, time].get(mode="clip") for time in (stops.time, stops.time + 1)
        )
        ends_a_stretch = (stops.time == self.last_time) | (next_begin > begin)
        start = jnp.arange(log_share.shape[1])
        is_inside = (start > begin[..., None]) & (start <= stops.time[:, None])
        log_after += jnp.where(ends_a_stretch[..., None] & is_inside, log_share, 0).sum(1)
        return log_after, jnp.take_along_axis(log_share, begin.T, 1)

    def finish(self, log_after: Array, log_until: Array) -> Array:
        time = jnp.arange(len(log_until))
        log_weight = jnp.roll(log_until.T, 1, 1) + log_after[:, : len(time)]
        return jnp.where((time > self.begins) & (time <= self.last_time), log_weight, IMPOSSIBLE)


def _central_intervals(log_weight: Array, begins: Array, level: Array) -> tuple[Array, Array]:
    """For each point, the first and last time of the central interval of its stretch."""
    time = jnp.arange(len(begins), dtype="int32")

    def by_stretch(reduce: Callable[..., Array], values: Array) -> Array:
        return reduce(values, begins, len(begins), indices_are_sorted=True)[begins]

    weight = jnp.exp(log_weight - by_stretch(jax.ops.segment_max, log_weight))
    prob = weight / by_stretch(jax.ops.segment_sum, weight)
    # Each stretch adds up to 1. Taking that off as the next begins keeps the running sum small, and so exact.
    so_far = jnp.cumsum(prob - (time == begins))
    up_to = so_far - (so_far - prob)[begins]
    tail = (1 - level) / 2
    is_central = (up_to > tail) & (up_to - prob < 1 - tail)
    first = by_stretch(jax.ops.segment_min, jnp.where(is_central, time, len(time)))
    return first, by_stretch(jax.ops.segment_max, jnp.where(is_central, time, -1))


def _intervals(inputs: Inputs) -> LocationIntervals:
    def report(
        problem: Problem, is_change: Array, log_weights: Array, evidence: Array, level: Array
    ) -> LocationIntervals:
        gaps, time = problem.gaps, jnp.arange(len(is_change), dtype="int32")
        valid = problem.valid & ~jnp.isnan(evidence) & checks.PROBABILITY.holds(level)
        in_each_set = jax.vmap(_central_intervals, (0, 0, None))(
            log_weights, _stretch_starts(is_change), level
        )
        is_odd = jnp.cumsum(is_change) % 2 == 1
        first, last = (jnp.where(is_odd, bounds[0], bounds[1]) for bounds in in_each_set)
        index, is_reported = gaps.pack(time + jnp.zeros_like(gaps.rank), -1), is_change & valid

        def at_changes(bound: Array) -> Array:
            return gaps.unpack(jnp.where(is_reported, index[bound], -1), -1)[:n]

        # In a very skewed posterior, the likeliest place may lie in a tail.
        first, last = at_changes(jnp.minimum(first, time)), at_changes(jnp.maximum(last, time))
        return LocationIntervals(gaps.unpack(is_reported, False)[:n], first, last, valid)

    n, problems = inputs.x.shape[-1], lax.stop_gradient(jax.vmap(prepare)(inputs))
    is_change = smooth(problems).is_change
    return jax.vmap(report)(
        problems, is_change, *follow_each(_Locator, problems, is_change), inputs.options["level"]
    )
