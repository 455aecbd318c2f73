"""The best single change, by the likelihood ratio of Hinkley (1970)."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import ArrayLike, Float, PyTree

from jaxcp import scales
from jaxcp.backend.batching import in_search_chunks, on_flat_batch
from jaxcp.backend.entry import entry_point
from jaxcp.backend.loops import loop_nest
from jaxcp.backend.reductions import MIN, Score, Terms
from jaxcp.backend.schedules import Schedule, run_kernel
from jaxcp.backend.shapes import Program, in_rounded_shape
from jaxcp.backend.vectors import argmin_of_columns
from jaxcp.base import checks
from jaxcp.base.arrays import counter_type, suffix_sums
from jaxcp.costs import Cost, Mean, as_cost
from jaxcp.costs.base import check_unit_is_declared
from jaxcp.costs.gaussian import weighted_mean
from jaxcp.costs.running import running_costs
from jaxcp.costs.series import (
    Costed,
    Series,
    batch_shape_of,
    check_kernel_work,
    checked_series,
    pack_for_cost,
)

Direction = Literal["both", "up", "down"]
Result = TypeVar("Result")

_STEPS_A_COSTED_POINT = 20
_NO_WINDOW = 2**30
_TIE_SPACINGS = 32  # gains this close are a tie, which rounding must not break
_CLEAN_STEP_MARGIN = 0.1  # over n; the neighbour of a clean step gains at least 4 / n less


class Split(NamedTuple):
    """The best single change of each series."""

    location: Array
    """The index of the first point after the change; -1 if not valid."""
    gain: Array
    """The drop in the sum of squares."""
    statistic: Array
    """`gain / scale**2`."""
    valid: Array
    """Whether the series could be judged."""
    num_observed: Array
    """The number of points that are not missing."""


@jax.tree_util.register_static
class _Direction(str):
    __slots__ = ()


class Search(NamedTuple):
    """Which splits count."""

    min_size: Array | int
    window: Array | int
    direction: _Direction
    cost: Cost | None = None  # None is the unweighted mean, which has a faster path

    @classmethod
    def checked(
        cls,
        min_size: Array | int,
        window: Array | int | None = None,
        direction: str = "both",
        cost: str | Cost = "mean",
        series: Series | None = None,
    ) -> "Search":
        window = _NO_WINDOW if window is None else window
        checks.COUNT.check_scalar(min_size=min_size, window=window)
        checks.check_choice(("both", "up", "down"), direction=direction)
        too_narrow = window < 2 * min_size
        if not isinstance(too_narrow, jax.core.Tracer) and too_narrow:
            raise ValueError(f"window must be at least 2 * min_size = {2 * min_size}, got {window}")
        cost = as_cost(cost)
        is_mean = type(cost) is Mean
        if not is_mean and direction != "both":
            raise ValueError("direction must be 'both' for any cost but the mean")
        if series is not None:
            check_kernel_work(series, cost, 1, "use segment with a penalty, which prunes")
            is_mean &= series.weights is None
            if (fewest := cost.fewest_points(series.sizes(cost)[0])) > 1:
                min_size = jnp.where(min_size >= 1, jnp.maximum(min_size, fewest), min_size)
        return cls(min_size, window, _Direction(direction), None if is_mean else cost)

    def run(
        self,
        function: Callable[..., Result],
        series: Series,
        *options: PyTree,
        timed: bool = False,
        **static: str,
    ) -> Result:
        """`function(series, *options, search=self, **static)`, in a shape that other calls may share."""
        steps = (
            1
            if self.cost is None
            else _STEPS_A_COSTED_POINT * self.cost.steps_a_segment(*series.sizes(self.cost))
        )
        program = Program((function, type(self.cost)), lambda n: steps, timed, self.cost)
        compiled = partial(function, search=self, **static)
        return in_rounded_shape(program, compiled, series, series.roundable_batch(self.cost), *options)

    def is_possible(self, count: Array) -> Array:
        """Whether a series of `count` points has an allowed split."""
        whole = checks.COUNT.holds(self.min_size) & checks.COUNT.holds(self.window)
        return whole & (jnp.minimum(count, self.window) >= 2 * self.min_size)

    def gain(self, count: Array, observed: Array, total: Array, size: Array) -> Array:
        """The gain of a last segment of `size` centred points that sum to `total`; negative if not allowed."""
        longest = (jnp.minimum(count, self.window) - self.min_size).astype(size.dtype)
        allowed = observed & (size >= jnp.asarray(self.min_size, size.dtype)) & (size <= longest)
        if self.direction != "both":
            total = jnp.maximum(total, 0) if self.direction == "up" else jnp.minimum(total, 0)
        # With a centred series, t (n - t) / n times the squared gap of the means is n total² / (t (n - t)).
        after, before = size.astype(total.dtype), (count.astype(size.dtype) - size).astype(total.dtype)
        # The sign carries the mask, which would otherwise be worked out again in every pass.
        weight = jnp.maximum(count, 1).astype(total.dtype) / jnp.where(allowed, after * before, -1)
        return total * total * weight + MIN.combine(jnp.zeros_like(weight), weight)


def _suffix_gains(moments: scales.Moments, search: Search, y: Array) -> tuple[Terms, Score]:
    """The gain as a score on sums from the end, which are short and exact where a window looks."""

    def terms(value: Array) -> tuple[Array, Array]:
        return moments.standardise(value), (value == value).astype(counter_type(y))

    def gain(value: Array, total_after: Array, size_after: Array) -> Array:
        return search.gain(moments.size, value == value, total_after, size_after)

    return terms, gain


def _gains_kernel(schedule: Schedule, y: Array, search: Search) -> Array:
    moments = scales.moments_kernel(schedule, y)
    gains = schedule.scores(*_suffix_gains(moments, search, y), y)
    gains = jnp.where(gains < 0, -jnp.inf, gains * moments.span * moments.span)
    judged = ((moments.finite & ~moments.is_round_off) | (moments.size == 0)) & checks.COUNT.holds(
        search.min_size
    )
    return jnp.where(judged, gains, jnp.nan)


def _best_kernel(schedule: Schedule, y: Array, search: Search) -> tuple[scales.Moments, Array, Array]:
    moments = scales.moments_kernel(schedule, y)
    slack = 1 - min(_TIE_SPACINGS * float(np.finfo(y.dtype).eps), _CLEAN_STEP_MARGIN / schedule.length(y))
    return moments, *schedule.best(*_suffix_gains(moments, search, y), y, slack)


best_gain = jax.jit(partial(run_kernel, _best_kernel))
"""`(y, search)` -> the moments, the largest gain in units of `span**2`, and its index."""


@entry_point
def split_gains(
    y: Float[ArrayLike, "*batch n"],
    *,
    min_size: int = 3,
    cost: str | Cost = "mean",
    weights: Float[ArrayLike, "*batch n"] | None = None,
    covariates: Float[ArrayLike, "*batch p n"] | None = None,
) -> Float[Array, "*batch n"]:
    """The drop in the sum of squares from a change in the mean at each index.

    Args:
        y: The series, with time last.
        min_size: The fewest observed points on each side.
        cost: Another cost than the sum of squares, as for `segment`.
        weights: As for `segment`.
        covariates: For `costs.Regression`.

    Returns:
        The gains: `-inf` where no change is allowed, and NaN throughout a series with an infinity, or
        one that varies by mere round-off.
    """
    series, cost = checked_series(y, cost, weights, covariates)
    return Search.checked(min_size, cost=cost, series=series).run(_split_gains, series, timed=True)


@jax.jit
def _split_gains(series: Series, search: Search) -> Array:
    y = series.y
    gains = run_kernel(_gains_kernel, y, search) if search.cost is None else _cost_gains(series, search).gains
    return gains[..., : y.shape[-1]]


@entry_point
def best_split(
    y: Float[ArrayLike, "*batch n"],
    *,
    scale: Literal["sd", "mad"] | ArrayLike = "sd",
    window: int | None = None,
    min_size: int = 3,
    direction: Direction = "both",
    cost: str | Cost = "mean",
    weights: Float[ArrayLike, "*batch n"] | None = None,
    covariates: Float[ArrayLike, "*batch p n"] | None = None,
) -> Split:
    """Find the change in the mean that most lowers the sum of squares; the first, if several tie.

    Args:
        y: The series, with time last.
        scale: What the statistic is measured in: `"sd"`, `"mad"`, or a known noise level.
        window: Look only among the last `window` observed points. Means and scale use the whole series.
        min_size: The fewest observed points on each side.
        direction: Count only rises (`"up"`) or only falls (`"down"`).
        cost: Another cost, as for `segment`. The gain of a deviance needs no scale, and is the statistic.
        weights: As for `segment`. The scale is then that of a point of weight 1.
        covariates: For `costs.Regression`, whose scale is the sd of its residuals unless one is given.
    """
    series, cost = checked_series(y, cost, weights, covariates)
    search = Search.checked(min_size, window, direction, cost, series)
    check_unit_is_declared(cost)
    if isinstance(scale, str):
        checks.check_choice(("sd", "mad"), scale=scale)
        return search.run(scaled_split, series, estimator=scale)
    checks.POSITIVE.check_known(scale=scale)
    checks.check_per_series(batch_shape_of(series.y, cost), scale=scale)
    return search.run(scaled_split, series, scale, estimator="known")


@partial(jax.jit, static_argnames="estimator")
def scaled_split(
    series: Series, known: ArrayLike | None = None, *, search: Search, estimator: str = "sd"
) -> Split:
    """`best_split` on checked arguments."""
    if search.cost is not None:
        return _cost_split(series, search, estimator, known)
    y = series.y
    moments, gain, location = best_gain(y, search)
    scale, usable = _scale(y, moments, estimator, known)
    valid = usable & moments.finite & search.is_possible(moments.size)
    return _split(location, gain, moments.span, scale, valid, moments.size)


def on_unit_scales(series: Series, cost: Cost, estimator: str) -> Array:
    """Each channel over its own scale. One that does not vary becomes zero, and a series with no other NaN."""
    y, moments, scale, usable = _weighted_scale(series.broadcast(cost), estimator, None)
    deviations = y - moments.anchor[..., None] if cost.of_one_channel.ignores_level else y
    scaled = deviations / jnp.where(usable, scale, 1)[..., None]
    scaled = jnp.where(usable[..., None] | ~jnp.isfinite(y), scaled, 0)
    return jnp.where(usable.any(-1)[..., None, None], scaled, jnp.nan)


def _scale(y: Array, moments: scales.Moments, estimator: str, known: ArrayLike | None) -> tuple[Array, Array]:
    if estimator == "sd":
        scale, usable = moments.sd, moments.varies
    elif estimator == "mad":
        median, scale = scales.spread(y)
        usable = scales.exceeds_round_off(scale, median)
    else:
        scale = jnp.asarray(known, y.dtype)
        usable = checks.POSITIVE.holds(scale) & (moments.varies | scales.resolves(moments.anchor, scale))
    return scale, usable


def _split(location: Array, gain: Array, unit: Array, scale: Array, valid: Array, size: Array) -> Split:
    """The result, from a gain in units of `unit**2`."""
    gain = jnp.where(valid, gain, 0)
    ratio = jnp.where(valid, unit, 1) / jnp.where(valid, scale, 1)
    return Split(
        location=jnp.where(valid, location, -1),
        gain=jnp.where(valid, gain * unit * unit, jnp.nan),
        statistic=jnp.where(valid, gain * ratio * ratio, jnp.nan),
        valid=valid,
        num_observed=size,
    )


class _Gains(NamedTuple):
    """Of one series under a cost."""

    gains: Array
    best: Array
    location: Array
    size: Array
    whole_cost: Array
    typical_weight: Array


def _costs_on_each_side(series: Costed) -> tuple[Array, Array]:
    """Of the points up to each one, and of those from it on."""
    time = jnp.arange(series.y.shape[-1])
    before = running_costs(series.cost, series.points, time == 0)
    return before, running_costs(series.cost, series.points, time >= series.gaps.size - 1, reverse=True)


def _gains_of_one(series: Costed, cost_before: Array, cost_after: Array, search: Search) -> _Gains:
    points, size, time = series.points, series.gaps.size, jnp.arange(series.y.shape[-1])
    gains = cost_after[0] - jnp.roll(cost_before, 1) - cost_after

    observed = points._replace(x=jnp.where(time < size, points.x, jnp.nan))
    if search.direction != "both":
        mean = weighted_mean(observed)
        surplus = suffix_sums(
            jnp.where(time < size, points.weight * ((points.x - mean.anchor) - mean.offset), 0)
        )
        gains = jnp.where(surplus > 0 if search.direction == "up" else surplus < 0, gains, 0)
    num_after = size - time
    allowed = (num_after >= search.min_size) & (
        num_after <= jnp.minimum(size, search.window) - search.min_size
    )
    gains = series.gaps.unpack(jnp.where(allowed, gains, -jnp.inf), -jnp.inf)
    is_judged = series.valid & checks.COUNT.holds(search.min_size) & ~jnp.isnan(gains).any()
    location = argmin_of_columns(-lax.stop_gradient(gains))
    gains = jnp.where(is_judged, gains, jnp.nan)
    typical_weight = scales.typical_weight(observed.x, points.weight)
    return _Gains(gains, gains[location], location, size, cost_after[0], typical_weight)


def _cost_gains(series: Series, search: Search) -> _Gains:
    def each(rows: Series, search: Search) -> _Gains:
        packed = pack_for_cost(rows, search.cost or Mean())
        sides = loop_nest(jax.vmap(_costs_on_each_side))(packed)
        return jax.vmap(_gains_of_one, (0, 0, 0, None))(packed, *sides, search)

    def in_chunks(rows: Series, search: Search) -> _Gains:
        return in_search_chunks(lambda _, chunk: each(chunk, search), rows, series.y.shape[-1])

    batch_shape = batch_shape_of(series.y, search.cost)
    return on_flat_batch(in_chunks, batch_shape, series.broadcast(search.cost), search, differentiable=each)


def _weighted_scale(
    series: Series, estimator: str, known: ArrayLike | None
) -> tuple[Array, scales.Moments, Array, Array]:
    """The observed values and their moments; and the scale of a point of weight 1, and whether that is usable."""
    y = series.observed()
    moments = scales.moments(y)
    scale, usable = _scale(y, moments, estimator, known)
    if series.weights is None or estimator == "known":
        return y, moments, scale, usable
    weights = series.weights[..., None, :] if series.weights.ndim < y.ndim else series.weights
    weights = jnp.where(jnp.isfinite(y), weights, 0)
    deviations = jnp.where(jnp.isfinite(y), y - moments.anchor[..., None], 0)
    mean = (weights * deviations).sum(-1, keepdims=True) / weights.sum(-1, keepdims=True).clip(1e-30)
    if estimator == "sd":
        squares = (weights * (deviations - mean) ** 2).sum(-1)
        scale = jnp.sqrt(jnp.where(usable, squares, 1) / jnp.maximum(moments.size - 1, 1))
    else:
        scale = scales.spread(
            jnp.where(weights > 0, jnp.sqrt(weights + (weights == 0)) * (deviations - mean), jnp.nan)
        ).mad
    return y, moments, scale, usable


def _cost_split(series: Series, search: Search, estimator: str, known: ArrayLike | None) -> Split:
    found, cost = _cost_gains(series, search), search.cost or Mean()
    own, gain = cost.of_one_channel, found.best
    if cost.has_channels and known is not None:
        known = jnp.asarray(known)[..., None]
    _, moments, scale, usable = _weighted_scale(series.broadcast(cost), estimator, known)
    if not own.has_unit:
        scale, usable = jnp.ones_like(moments.sd), moments.varies
    if cost.has_channels:
        scale, usable = jnp.sqrt(jnp.mean(scale**2, -1)), usable.any(-1)
    if own.takes_covariates and estimator != "known":
        num_channels, num_covariates = series.sizes(cost)
        freedom = num_channels * (found.size - own.count_parameters(1, num_covariates))
        usable &= (freedom > 0) & scales.exceeds_round_off(jnp.sqrt(found.whole_cost / freedom), scale)
        scale = jnp.sqrt(jnp.where(usable, found.whole_cost, 1) / jnp.maximum(freedom, 1))
    valid = usable & jnp.isfinite(gain) & search.is_possible(found.size)
    root_of_unit = own.root_of_unit(jnp.where(valid, scale, 1), found.typical_weight, series.sizes(cost)[0])
    return _split(found.location, gain, jnp.ones_like(gain), root_of_unit, valid, found.size)
