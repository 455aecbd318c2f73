"""The best single change, by the likelihood ratio of Hinkley (1970)."""

from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxcp import scales
from jaxcp.backend.batching import on_flat_batch
from jaxcp.backend.entry import entry_point
from jaxcp.backend.reductions import MIN, Score, Terms
from jaxcp.backend.schedules import Schedule, run_kernel
from jaxcp.base import checks
from jaxcp.base.arrays import counter_type
from jaxcp.costs import Cost, Mean, as_cost
from jaxcp.costs.base import check_unit_is_declared
from jaxcp.costs.series import Costed, batch_shape_of, checked_series, gains_under, pack_for_cost

Direction = Literal["both", "up", "down"]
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
    cost: Cost | None = None  # None is the mean, which has a faster path

    @classmethod
    def checked(
        cls,
        min_size: Array | int,
        window: Array | int | None = None,
        direction: str = "both",
        cost: str | Cost = "mean",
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
        return cls(min_size, window, _Direction(direction), None if is_mean else cost)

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
    slack = 1 - min(_TIE_SPACINGS * float(np.finfo(y.dtype).eps), _CLEAN_STEP_MARGIN / len(y))
    return moments, *schedule.best(*_suffix_gains(moments, search, y), y, slack)


best_gain = jax.jit(partial(run_kernel, _best_kernel))
"""`(y, search)` -> the moments, the largest gain in units of `span**2`, and its index."""


@entry_point
def split_gains(
    y: Float[ArrayLike, "*batch n"], *, min_size: int = 3, cost: str | Cost = "mean"
) -> Float[Array, "*batch n"]:
    """The drop in the sum of squares from a change in the mean at each index.

    Args:
        y: The series, with time last.
        min_size: The fewest observed points on each side.
        cost: Another cost than the sum of squares, as for `segment`.

    Returns:
        The gains: `-inf` where no change is allowed, and NaN throughout a series with an infinity, or
        one that varies by mere round-off.
    """
    return _split_gains(checked_series(y, cost)[0], Search.checked(min_size, cost=cost))


@jax.jit
def _split_gains(y: Array, search: Search) -> Array:
    gains = run_kernel(_gains_kernel, y, search) if search.cost is None else _cost_gains(y, search)[0]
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
) -> Split:
    """Find the change in the mean that most lowers the sum of squares; the first, if several tie.

    Args:
        y: The series, with time last.
        scale: What the statistic is measured in: `"sd"`, `"mad"`, or a known noise level.
        window: Look only among the last `window` observed points. Means and scale use the whole series.
        min_size: The fewest observed points on each side.
        direction: Count only rises (`"up"`) or only falls (`"down"`).
        cost: Another cost, as for `segment`. The gain of a deviance needs no scale, and is the statistic.
    """
    y, search = checked_series(y, cost)[0], Search.checked(min_size, window, direction, cost)
    check_unit_is_declared(as_cost(cost))
    if isinstance(scale, str):
        checks.check_choice(("sd", "mad"), scale=scale)
        return scaled_split(y, search, scale)
    checks.POSITIVE.check_known(scale=scale)
    checks.check_per_series(batch_shape_of(y, search.cost), scale=scale)
    return scaled_split(y, search, "known", scale)


@partial(jax.jit, static_argnames="estimator")
def scaled_split(y: Array, search: Search, estimator: str, known: ArrayLike | None = None) -> Split:
    """`best_split` on checked arguments."""
    if search.cost is not None:
        return _cost_split(y, search, estimator, known)
    moments, gain, location = best_gain(y, search)
    scale, usable = _scale(y, moments, estimator, known)
    valid = usable & moments.finite & search.is_possible(moments.size)
    return _split(location, gain, moments.span, scale, valid, moments.size)


def on_unit_scales(y: Array, cost: Cost, estimator: str) -> Array:
    """Each channel over its own scale. One that does not vary becomes zero, and a series with no other NaN."""
    moments = scales.moments(y)
    scale, usable = _scale(y, moments, estimator, None)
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


def _cost_gains(y: Array, search: Search) -> tuple[Array, Array]:
    """The gains under `search.cost`, and the number of observed points."""

    def one(series: Costed, search: Search) -> tuple[Array, Array]:
        size = series.gaps.size
        after = size - jnp.arange(series.y.shape[-1])
        allowed = (after >= search.min_size) & (after <= jnp.minimum(size, search.window) - search.min_size)
        gains = series.gaps.unpack(jnp.where(allowed, gains_under(series), -jnp.inf), -jnp.inf)
        return jnp.where(series.valid & checks.COUNT.holds(search.min_size), gains, jnp.nan), size

    def each(rows: Array, search: Search) -> tuple[Array, Array]:
        return jax.vmap(one, (0, None))(pack_for_cost(rows, search.cost or Mean()), search)

    return on_flat_batch(each, batch_shape_of(y, search.cost), y, search, differentiable=each)


def _cost_split(y: Array, search: Search, estimator: str, known: ArrayLike | None) -> Split:
    (gains, size), cost = _cost_gains(y, search), search.cost or Mean()
    moments, gain = scales.moments(y), gains.max(-1)
    if cost.has_channels and known is not None:
        known = jnp.asarray(known)[..., None]
    scale, usable = _scale(y, moments, estimator, known)
    if not cost.of_one_channel.in_squared_units:
        scale, usable = jnp.ones_like(moments.sd), moments.varies
    if cost.has_channels:
        scale, usable = jnp.sqrt(jnp.mean(scale**2, -1)), usable.any(-1)
    valid = usable & jnp.isfinite(gain) & search.is_possible(size)
    return _split(gains.argmax(-1).astype("int32"), gain, jnp.ones_like(gain), scale, valid, size)
