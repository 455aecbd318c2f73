"""One step of Adams and MacKay's (2007) recursion over run lengths."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import PyTree

from jaxcp.backend.snapshots import revised
from jaxcp.backend.vectors import first_argmax, fold_max, fold_sum, shifted_in
from jaxcp.base.special import exp_of_negative
from jaxcp.models import Context, Model

IMPOSSIBLE = -1e30  # a log mass; -inf would make gradients NaN
ALARM_RUN_LENGTH = 2  # the mass at 0 is just the hazard, and that at 1 rises at any outlier
_MOST_POINTS_LEARNED = 2**16  # beyond it, one more point is lost in a float32 running total


class Known(NamedTuple):
    """What comes with a point, or with each point of a series."""

    covariates: Array
    weight: Array | None
    num_skipped: Array | None  # missing points just before it, for a model that counts time
    hazard: Array | None = None  # the chance that its run ends with it, where that varies with time


class Tallies(NamedTuple):
    """Each run's totals of those, where there are any."""

    weight: Array | None
    num_skipped: Array | None


Kept = tuple[PyTree, Tallies]  # a model's statistics of some runs, and their tallies


class Met(NamedTuple):
    """Some runs that have just taken in a point. The last axis of each array runs over them."""

    kept: Kept
    context: Context  # in which each met the point


class Runs(NamedTuple):
    """Every hypothesis about the current run. The last axis is the run length."""

    log_mass: Array
    stats: PyTree
    previous: Array  # the last observed points, for models with lags
    longest: Array  # the true length of the run in the last slot, once a cap has merged runs into it
    tallies: Tallies


class Filter(NamedTuple):
    """A model and a hazard, tabulated by run length."""

    model: Model
    table: PyTree
    hazard: Array  # a number, or for each slot the chance that its run ends with the next point

    @classmethod
    def of(cls, model: Model, hazard: Array, width: int, dtype: DTypeLike) -> "Filter":
        return cls(model, jax.vmap(model.tabulate, out_axes=-1)(jnp.arange(width, dtype=dtype)), hazard)

    def narrowed(self, width: int) -> "Filter":
        """The same filter for the first `width` run lengths."""
        table, hazard = jax.tree.map(lambda a: a[..., :width] if a.ndim else a, (self.table, self.hazard))
        return Filter(self.model, table, hazard)

    def start(self, width: int, point: Array, num_covariates: int, *, is_weighted: bool) -> Runs:
        """All mass on an empty run. `point` is the first point, or anything of its shape."""
        zero = jnp.zeros_like(point, shape=())  # varies as the data does under `shard_map`

        def in_every_slot(leaf: Array) -> Array:
            leaf = jnp.asarray(leaf, point.dtype)
            return lax.broadcast_in_dim(leaf, (*leaf.shape, width), range(leaf.ndim)) + zero

        return Runs(
            log_mass=jnp.where(jnp.arange(width) == 0, zero, IMPOSSIBLE),
            stats=jax.tree.map(in_every_slot, self.model.empty(num_covariates)),
            previous=lax.broadcast(point, (self.model.num_lags,)),
            longest=zero.astype("int32") + width - 1,
            tallies=Tallies(
                in_every_slot(zero) if is_weighted else None,
                in_every_slot(zero) if self.model.counts_time else None,
            ),
        )


class Step(NamedTuple):
    """What one point showed."""

    log_predictive: Array
    log_posterior: Array  # of the run that the point joined, by that run's length before it
    log_ending: Array  # the same, jointly with the run ending at the point
    met: Met  # those runs


def log_sum_exp(values: Array) -> Array:
    """Of a vector whose largest entry is finite."""
    largest = lax.stop_gradient(fold_max(values))
    return largest + jnp.log(fold_sum(exp_of_negative(values - largest)))


def context_of(
    tallies: Tallies, count: Array, row: PyTree, previous: Array, known: Known
) -> tuple[Context, Tallies]:
    """What a model is told as one run meets a point, and the run's tallies after it."""
    weight, skipped = tallies
    context = Context(count, row, previous, known.covariates, known.weight, count, count)
    if weight is not None and known.weight is not None:
        context, weight = context._replace(total_weight=weight), weight + known.weight
    if skipped is not None and known.num_skipped is not None:
        skipped = jnp.where(count > 0, skipped + revised(known.num_skipped, "the time of a trend"), 0)
        context = context._replace(elapsed=count + skipped)
    return context, Tallies(weight, skipped)


def predict(
    model: Model, kept: Kept, counts: Array, table: PyTree, previous: Array, x: Array, known: Known
) -> tuple[Met, Array]:
    """Each run after one more point, and the log density with which it predicted that."""

    def add(kept: Kept, count: Array, row: PyTree) -> tuple[Met, Array]:
        stats, tallies = kept
        context, tallies = context_of(tallies, count, row, previous, known)
        stats, log_density = model.add(stats, x, context)
        return Met((stats, tallies), context), log_density

    return jax.tree.map(lambda leaf: leaf.astype(x.dtype), jax.vmap(add, -1, -1)(kept, counts, table))


def advance(
    prior: Filter,
    runs: Runs,
    x: Array,
    known: Known,
    *,
    capped: bool,
    total: Callable[[Array], Array] = log_sum_exp,
) -> tuple[Runs, Step]:
    """Weigh each run by its prediction of `x`, then grow it or end it.

    With `capped`, the last slot stands for all runs at least that long; without, it must stay empty.
    `total=fold_max` follows the most probable segmentation instead of all of them.
    """
    model, table = prior.model, prior.table
    counts = jnp.arange(len(runs.log_mass), dtype="int32").astype(x.dtype)
    if capped:
        most = max(_MOST_POINTS_LEARNED, len(counts))
        learned = jnp.minimum(runs.longest, most).astype(x.dtype)
        counts, table = jax.tree.map(_with_last, (counts, table), (learned, model.tabulate(learned)))

    kept = runs.stats, runs.tallies
    met, log_density = predict(model, kept, counts, table, runs.previous, x, known)
    joint = runs.log_mass + log_density
    log_predictive = total(joint)
    log_posterior = jnp.maximum(joint - log_predictive, IMPOSSIBLE)
    hazard = prior.hazard if known.hazard is None else known.hazard
    log_ending = log_posterior + jnp.log(hazard)
    grown = log_posterior + jnp.log1p(-hazard)
    fresh = total(log_ending) if hazard.ndim else jnp.log(hazard)

    log_mass = shifted_in(jnp.full_like(grown, fresh), grown)
    # Slot 0 keeps the prior.
    shifted = jax.tree.map(shifted_in, kept, met.kept)
    longest = runs.longest
    if capped:
        # Two runs meet in the last slot. Their masses add, and the likelier one's statistics go on.
        stays, is_full = grown[-1] > grown[-2], runs.longest >= most
        log_mass = _with_last(log_mass, jnp.logaddexp(grown[-1], grown[-2]))

        def merge(shifted: Array, old: Array, new: Array) -> Array:
            of_longest = jnp.where(is_full, old[..., -1], new[..., -1])
            return _with_last(shifted, jnp.where(stays, of_longest, new[..., -2]))

        shifted = jax.tree.map(merge, shifted, kept, met.kept)
        longest = jnp.where(stays, longest + 1, len(counts) - 1)
    previous = jnp.concatenate([x[None], runs.previous])[: len(runs.previous)]
    stats, tallies = shifted
    step = Step(log_predictive, log_posterior, log_ending, met)
    return Runs(log_mass, stats, previous, longest, tallies), step


def summarise(runs: Runs, *, capped: bool) -> tuple[Array, Array]:
    """`cp_prob` and the most probable run length."""
    likeliest = first_argmax(runs.log_mass)
    if capped:
        likeliest = jnp.where(likeliest == len(runs.log_mass) - 1, runs.longest, likeliest)
    return jnp.exp(runs.log_mass[ALARM_RUN_LENGTH]), likeliest


def _with_last(array: Array, value: Array) -> Array:
    is_last = jnp.arange(array.shape[-1], dtype="int32") == array.shape[-1] - 1
    return jnp.where(is_last, jnp.asarray(value, array.dtype)[..., None], array)
