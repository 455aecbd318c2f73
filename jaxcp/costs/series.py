"""Check series against a cost, and lay them out for it."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import ArrayLike

from jaxcp import scales
from jaxcp.backend.batching import map_series, sharded_like
from jaxcp.base import checks, limits, precision
from jaxcp.base.arrays import at_least
from jaxcp.base.gaps import Gaps, pack_rows, packed_times
from jaxcp.base.types import Shape
from jaxcp.costs.base import Cost, Points
from jaxcp.costs.kernel import Kernel
from jaxcp.costs.names import as_cost

_SQUARING_MARGIN = 32  # the squares of moves far smaller than the largest value must not underflow either


class Series(NamedTuple):
    """The arrays of a call, with time last."""

    y: Array
    weights: Array | None = None
    covariates: Array | None = None

    def broadcast(self, cost: Cost | None) -> "Series":
        """With weights and covariates for each series of the batch."""
        batch_shape = batch_shape_of(self.y, cost)

        def for_each(values: Array | None, own_ndim: int) -> Array | None:
            if values is None:
                return None
            values = jnp.broadcast_to(values, batch_shape + values.shape[-own_ndim:]).astype(self.y.dtype)
            return sharded_like(self.y, len(batch_shape), values)

        return Series(self.y, for_each(self.weights, 1), for_each(self.covariates, 2))

    def roundable_batch(self, cost: Cost | None) -> Shape | None:
        """The batch's shape, if its series share their weights and covariates."""
        is_shared = np.ndim(self.weights) <= 1 and np.ndim(self.covariates) <= 2  # type: ignore[arg-type]
        return batch_shape_of(self.y, cost) if is_shared else None

    def sizes(self, cost: Cost | None) -> tuple[int, int]:
        """How many channels and covariates a series has."""
        return num_channels_of(self.y, cost), 0 if self.covariates is None else self.covariates.shape[-2]

    def observed(self) -> Array:
        """`y` of a broadcast batch: NaN where a weight is 0 or NaN, or a covariate NaN; infinite where one is wrong."""
        y = self.y
        if self.weights is not None:
            weights = checks.marked_weights(self.weights)
            y = _marked(y, jnp.isnan(weights), jnp.isinf(weights))
        if self.covariates is not None:
            y = _marked(y, jnp.isnan(self.covariates).any(-2), jnp.isinf(self.covariates).any(-2))
        return y


def _marked(y: Array, is_missing: Array, is_wrong: Array) -> Array:
    if is_missing.ndim < y.ndim:  # the channels share them
        is_missing, is_wrong = is_missing[..., None, :], is_wrong[..., None, :]
    return jnp.where(is_missing | jnp.isnan(y), jnp.nan, jnp.where(is_wrong, jnp.inf, y))


class Costed(NamedTuple):
    """One series with its observed points first, then zeros. If it is not valid, it is all zeros."""

    points: Points
    cost: Cost
    gaps: Gaps
    valid: Array

    @property
    def y(self) -> Array:
        return self.points.x


def checked_series(
    y: ArrayLike, cost: str | Cost, weights: ArrayLike | None = None, covariates: ArrayLike | None = None
) -> tuple[Series, Cost]:
    """The series and the cost, checked against each other."""
    cost = as_cost(cost)
    own = cost.of_one_channel
    y = precision.centred(y).values if own.ignores_level else precision.uncentred(y)
    if cost.has_channels and y.ndim < 2:
        raise ValueError(f"y must have shape [..., channels, n] for this cost, got {y.shape}")
    if weights is None and covariates is None:
        return Series(y), cost
    shape = *batch_shape_of(y, cost), y.shape[-1]
    if weights is not None and not own.takes_weights:
        raise ValueError(
            f"weights must go with a cost that takes them. {type(own).__name__} adds one point at a time; "
            "make it a subclass of costs.Mergeable"
        )
    if covariates is not None and not own.takes_covariates:
        raise ValueError("covariates must go with a cost that uses them, such as costs.Regression()")
    return Series(y, checks.as_weights(weights, shape), _checked_covariates(covariates, own, shape)), cost


def _checked_covariates(covariates: ArrayLike | None, cost: Cost, shape: Shape) -> Array | None:
    if covariates is None:
        return None
    given = checks.covariates_for(covariates, shape)
    return (
        precision.centred(given, "covariates").values
        if cost.ignores_level
        else checks.as_floats(given, "covariates")
    )


def batch_shape_of(y: Array, cost: Cost | None) -> Shape:
    """The axes of `y` that run over series."""
    return y.shape[: -2 if cost is not None and cost.has_channels else -1]


def num_channels_of(y: Array, cost: Cost | None) -> int:
    """1 for a cost without channels."""
    return y.shape[-2] if cost is not None and cost.has_channels else 1


def check_kernel_work(series: Series, cost: Cost, passes: float, remedy: str) -> None:
    """A kernel's pass along a series compares every pair of points; refuse too many."""
    if isinstance(cost.of_one_channel, Kernel):
        n = series.y.shape[-1]
        steps = passes * n * n * cost.steps_a_segment(*series.sizes(cost))
        limits.check_work("y", (*batch_shape_of(series.y, cost), n), steps, remedy)


def pack_for_cost(rows: Series, cost: Cost, penalties: Array | None = None) -> Costed:
    """Prepare each series of a flat batch. A penalty says how small a move the caller cares about."""
    rows = jax.tree.map(lambda values: at_least(1, values), rows)
    gaps, packed = pack_rows(rows.observed(), jnp.nan)
    if penalties is not None and rows.weights is not None:
        penalties /= jnp.nan_to_num(jnp.nanmean(lax.stop_gradient(rows.weights), -1), nan=1)
    is_lost = lax.cond(
        _may_be_lost_in_rounding(packed, cost, penalties),
        lambda: map_series(lambda row: _is_lost_in_rounding(cost, *row), (packed, penalties)),
        lambda: jnp.zeros_like(gaps.size, bool),
    )
    times = packed_times(gaps, packed.dtype)
    return jax.vmap(partial(_costed, cost))(gaps, rows._replace(y=packed), times, is_lost)


def complete_for_cost(series: Series, cost: Cost) -> Costed:
    """Prepare one series that has no gaps and is not lost in rounding."""
    time = jnp.arange(series.y.shape[-1], dtype=series.y.dtype)
    return _costed(cost, Gaps.of(time), series, time, jnp.bool_(False))


def _least_squarable(y: Array) -> float:
    return _SQUARING_MARGIN * float(jnp.finfo(y.dtype).tiny) ** 0.5


def _may_be_lost_in_rounding(rows: Array, cost: Cost, penalties: Array | None) -> Array:
    """One pass over the whole batch, which spares plain data the several of `_is_lost_in_rounding`."""
    is_tiny = (rows != 0) & (abs(rows) < _least_squarable(rows))
    if penalties is None or not cost.of_one_channel.in_squared_units:
        return jnp.any(is_tiny[..., 1:] | scales.shows_rounding(rows))
    finest = jnp.sqrt(jnp.min(penalties, initial=jnp.inf))
    return jnp.any(is_tiny | (~scales.resolves(rows, finest) & (rows == rows)))


def _is_lost_in_rounding(cost: Cost, y: Array, penalty: Array | None) -> Array:
    if not cost.of_one_channel.in_squared_units:
        return scales.moves_by_round_off(y)
    largest = jnp.max(jnp.where(y == y, jnp.abs(y), 0))
    underflows = (largest > 0) & (largest < _least_squarable(y))
    if penalty is None:
        return underflows | scales.moves_by_round_off(y)
    return underflows | ((penalty > 0) & scales.is_too_coarse(y, jnp.sqrt(penalty)))


def _costed(cost: Cost, gaps: Gaps, series: Series, time: Array, is_lost: Array) -> Costed:
    y, weights, covariates = series
    n, is_finite = y.shape[-1], ~jnp.isinf(y).any()
    weight, regressors = jnp.ones((), y.dtype), y[..., :0].reshape(0, n)
    if weights is not None:
        weight = jnp.where(is_finite, gaps.pack(weights, 1), 1)
    if covariates is not None:
        regressors = jnp.where(is_finite, gaps.pack(covariates, 0), 0)
    points = Points(jnp.where(is_finite, y, jnp.nan), weight, time, regressors)
    cost, packed = cost.prepared_with(points)
    is_inside = jnp.arange(n) < gaps.size
    valid = is_finite & ~is_lost & (jnp.isfinite(packed) | ~is_inside).all()
    return Costed(points._replace(x=jnp.where(valid & is_inside, packed, 0)), cost, gaps, valid)
