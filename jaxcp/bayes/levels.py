"""The posterior of each point's segment mean, in one pass back in time.

Each run carries the chance that it holds the point, and its segment's moments over all later stops. Nothing is
subtracted: a running sum over the segments that start, less those that end, would lose the sd to a large step.
"""

from functools import partial, reduce
from operator import itemgetter
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from jaxcp.backend.vectors import fold_sum
from jaxcp.base.arrays import in_time, joined
from jaxcp.bayes.passes import begin, points
from jaxcp.bayes.problem import Problem
from jaxcp.bayes.recursion import Met, advance
from jaxcp.bayes.stops import Stops
from jaxcp.bayes.trail import Trail
from jaxcp.bayes.walking import shortest_runs
from jaxcp.models import Model, Moments

_NEGLIGIBLE = 1e-18  # a chance; a gradient divides by its square


class Fits(NamedTuple):
    """Each run as a whole segment that stops at a point. The last axis runs over them."""

    moments: Moments
    regressors: Array | None  # at that point


class Holding(NamedTuple):
    """Each run, jointly with its holding a point."""

    chance: Array
    moments: Moments | None  # of its whole segment, if they are wanted

    @classmethod
    def nothing(cls, like: Array, fits: Fits | None, num_slots: int) -> "Holding":
        """After the series. `fits` need only have the shapes of one point's."""

        def zeros(*own_shape: int) -> Array:
            return jnp.zeros_like(like, shape=(*own_shape, num_slots))

        if fits is None:
            return cls(zeros(), None)
        return cls(zeros(), jax.tree.map(lambda leaf: zeros(*leaf.shape[:-1]), fits.moments))

    def with_stop(self, chance: Array, moments: Moments | None) -> "Holding":
        """Mixed with the segments that stop at the point, by the update of Chan, Golub and LeVeque (1983)."""
        total = self.chance + chance
        if moments is None or self.moments is None:
            return Holding(total, None)
        inverse = 1 / lax.max(total, lax.full_like(total, _NEGLIGIBLE))  # `lax.reduce` allows no `jit`
        later, here = self.chance * inverse, chance * inverse
        gap = moments.mean - self.moments.mean
        is_vector = moments.variance.ndim > gap.ndim
        square = gap[..., None, :] * gap[..., None, :, :] if is_vector else gap * gap
        variance = later * self.moments.variance + here * (moments.variance + later * square)
        return Holding(total, Moments(self.moments.mean + here * gap, variance))

    def earlier(self, count: int) -> "Holding":
        """By the slots of `count` points before, when the youngest runs had not begun."""
        return jax.tree.map(
            lambda leaf: jnp.pad(leaf[..., count:], [(0, 0)] * (leaf.ndim - 1) + [(0, count)]), self
        )

    def level(self, regressors: Array | None) -> Moments:
        """Of the segment mean at the point."""
        mean, variance = cast(Moments, self.moments)
        if regressors is not None:
            mean = (regressors * mean).sum(-2)
            variance = (regressors * (regressors[..., None, :, :] * variance).sum(-2)).sum(-2)
        return mixture(self.chance, Moments(mean, variance))


def mixture(chances: Array, parts: Moments) -> Moments:
    """The moments of a mixture, whose parts lie along the last axis."""

    def total(values: Array) -> Array:
        return fold_sum(jnp.moveaxis(values, -1, 0))

    scale = 1 / jnp.maximum(total(chances), _NEGLIGIBLE)
    mean = total(chances * parts.mean) * scale
    return Moments(mean, total(chances * (parts.variance + (parts.mean - mean[..., None]) ** 2)) * scale)


def shapes_of_fits(problems: Problem) -> Fits | None:
    """Of one series at one point. None for a model that does not give them."""

    def at_first_point(problem: Problem) -> Fits:
        first = jax.tree.map(itemgetter(0), points(problem))
        _, step = advance(*begin(problem, 2), first.x, first.known, capped=False)
        return fits_of(problem.model, step.met)

    if not problems.model.defines("segment_moments"):
        return None
    one = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), problems)
    return jax.eval_shape(at_first_point, one)


def fits_of(model: Model, met: Met) -> Fits:
    """What the pass back needs of these runs."""

    def of_one(met: Met) -> Fits:
        (stats, _), context = met
        weight, earlier_weight = context.weights
        moments = model.segment_moments(stats, context.count + 1, earlier_weight + weight)
        return Fits(Moments(*moments), model.segment_regressors(context))

    return jax.tree.map(lambda leaf: leaf.astype(met.context.count.dtype), jax.vmap(of_one, -1, -1)(met))


def _pooled(holdings: list[Holding]) -> list[Holding]:
    """Each with all its runs as one, in a single pass. The moments must not be a regression's."""
    shape = cast(Moments, holdings[0].moments).mean.shape
    leaves, structure = jax.tree.flatten(holdings)

    def combine(first: list[Array], second: list[Array]) -> list[Array]:
        pairs = zip(*(jax.tree.unflatten(structure, leaves) for leaves in (first, second)))
        return jax.tree.leaves([one.with_stop(*other) for one, other in pairs])

    zeros = [np.zeros((), leaf.dtype) for leaf in leaves]
    totals = lax.reduce([jnp.broadcast_to(leaf, shape) for leaf in leaves], zeros, combine, (len(shape) - 1,))
    pooled = jax.tree.unflatten(structure, [total[..., None] for total in totals])
    return [Holding(chance.ravel()[:1], moments) for chance, moments in pooled]


def _levels_by_run(later: Holding, stopping: list[Holding], regressors: Array | None) -> Moments:
    """At each point of a block, from the runs that outlast it and those that stop at each point."""
    by_point, width = [], len(stopping)
    for point in reversed(range(width)):
        later = later.with_stop(*stopping[point])
        has_begun = jnp.arange(len(later.chance)) >= width - 1 - point
        by_point.append(later._replace(chance=later.chance * has_begun))
    return jax.vmap(Holding.level)(
        jax.tree.map(lambda *rows: jnp.stack(rows), *reversed(by_point)), regressors
    )


def _with_earlier_runs_pooled(holdings: list[Holding], width: int) -> list[Holding]:
    """The runs that began before a block hold the same points of it, so one slot serves them all."""
    inside = shortest_runs(holdings, width)
    earlier = _pooled(jax.tree.map(lambda leaf: leaf[..., width:], holdings))
    return joined([inside, earlier], -1)


def in_blocks(trail: Trail, starts_here: Array, like: Fits) -> Moments:
    """Each point's level, with time first, given the probability of a start at each time."""
    width, note = trail.layout.width, partial(fits_of, trail.layout.prior.model)

    def take_back(later: Holding, stops: Stops[Fits]) -> tuple[Holding, Moments]:
        starts_next = starts_here.at[stops.time + 1].get(mode="clip")
        stops_here = jnp.where(stops.time == trail.last_time, 1, starts_next)

        def stopping_at(point: int) -> Holding:
            chance = stops_here[point] * jnp.exp(stops.log_share[point])
            moments = jax.tree.map(itemgetter(point), stops.notes.moments)
            return zero_unless(stops.time[point] <= trail.last_time, Holding(chance, moments))

        stopping = [stopping_at(point) for point in range(width)]
        before = reduce(lambda holding, stop: holding.with_stop(*stop), stopping, later)
        if like.regressors is None:
            later, *stopping = _with_earlier_runs_pooled([later, *stopping], width)
        return before.earlier(width), _levels_by_run(later, stopping, stops.notes.regressors)

    holding, by_stage = Holding.nothing(starts_here, like, trail.num_slots(-1)), []
    for stage in reversed(range(len(trail.stages))):
        holding = shortest_runs(holding, trail.num_slots(stage))
        holding, levels = trail.scan(stage, take_back, holding, note, reverse=True)
        by_stage.append(levels)
    return in_time(joined(reversed(by_stage)))


def zero_unless(is_observed: Array, values: PyTree) -> PyTree:
    """Past the series' end, a model may have made NaN of the filling."""
    return jax.tree.map(lambda leaf: jnp.where(is_observed, leaf, 0), values)


def mean_and_sd(model: Model, moments: Moments) -> tuple[Array, Array]:
    """From moments `[..., channels]` or `[...]`, as the model gave them."""
    # NaN comes of an infinite variance, and a negative one of rounding.
    variance = jnp.where(jnp.isnan(moments.variance), jnp.inf, moments.variance)
    is_positive = variance > 0
    sd = jnp.where(is_positive, jnp.sqrt(jnp.where(is_positive, variance, 1)), 0)
    return moments.mean + model.moments_origin(), sd
