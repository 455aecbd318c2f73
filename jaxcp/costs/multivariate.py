"""Costs that need the scatter of several variables: a full covariance, and a regression.

The scatter is kept as a triangular factor, and merged by modified Gram–Schmidt (Björck, 1967). Sums of products
would square the condition number, which float32 can't spare.
"""

import dataclasses
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcp import scales
from jaxcp.backend.vectors import sum_over_channels
from jaxcp.base import checks
from jaxcp.base.pytrees import static
from jaxcp.base.special import log
from jaxcp.base.types import FROM_DATA, Number
from jaxcp.costs.base import Mergeable, NeedsWholeSeries, Part, Points
from jaxcp.costs.levels import Level, contrast_weight, shares

_RIDGE = 1e-6  # of each channel's noise variance
_INFLATION_DECAY = 0.43  # with the number of channels; chosen by simulation
_COLLINEAR_SPACINGS = 4  # a regressor that others explain to this many float spacings adds nothing


class Scatter(NamedTuple):
    """The sums of products about the means are `rows.T @ diag(pivots) @ rows`."""

    mean: Level  # [variables, ...]
    pivots: Array  # [variables, ...]: the sum of squares of each that the earlier ones leave unexplained
    rows: Array  # [variables, variables, ...], upper triangular

    @classmethod
    def of(cls, values: Array, pivots: Array) -> "Scatter":
        """Of single points, `[variables, n]`."""
        identity = jnp.eye(len(values), dtype=values.dtype)[..., None] + jnp.zeros_like(values)
        return cls(Level.of(values), pivots + jnp.zeros_like(values), identity)


def _merged(earlier: Part, later: Part, num_regressors: int = 0, num_covariates: int = 0) -> Scatter:
    """The first variables may be regressors, and the first of those covariates. Collinear ones are dropped."""
    a, b = earlier.stats, later.stats
    mean, rise = a.mean.merged(b.mean, *shares(earlier, later)), b.mean.above(a.mean)

    def stacked(*parts: Array, shape: tuple[int, ...]) -> Array:
        return jnp.concatenate([jnp.broadcast_to(part, (len(part), *shape)) for part in parts])

    rows = stacked(a.rows, b.rows, rise[None], shape=rise.shape)
    weights = stacked(a.pivots, b.pivots, contrast_weight(earlier, later)[None], shape=rise.shape[1:])
    least = jnp.zeros_like(rise)
    if num_regressors:
        # A covariate that was worked out from others was rounded at its own level.
        variable = lax.broadcasted_iota("int32", rise.shape, 0)
        of_level = jnp.where(variable < num_covariates, (earlier.weight + later.weight) * mean.anchor**2, 0)
        size = sum_over_channels(weights[:, None] * rows**2) + of_level
        tolerance = _COLLINEAR_SPACINGS * jnp.finfo(rise.dtype).eps
        least = jnp.where(variable < num_regressors, tolerance**2 * size, 0)

    def eliminate(rows: Array, variable: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        index, least = variable
        column = lax.dynamic_index_in_dim(rows, index, 1)
        products = sum_over_channels(weights[:, None] * column * rows)
        pivot = lax.dynamic_index_in_dim(products, index, keepdims=False)
        is_used = pivot > least
        coefficients = jnp.where(is_used, products / jnp.where(is_used, pivot, 1), 0)
        is_later = lax.broadcasted_iota("int32", products.shape, 0) > index
        return jnp.where(is_later, rows - column * coefficients, 0), (
            jnp.where(is_used, pivot, 0),
            coefficients,
        )

    _, pivots_and_rows = lax.scan(eliminate, rows, (jnp.arange(len(rise), dtype="int32"), least))
    return Scatter(mean, *pivots_and_rows)


class Covariance(NeedsWholeSeries, Mergeable):
    """`count * log(det(covariance))`: Gaussian channels, whose means, variances and correlations may change.

    Series are `[..., channels, n]`. A segment has at least one point more than there are channels.

    Attributes:
        ridge: A variance added to each channel's, which keeps the determinant above zero. By default 10⁻⁶ of
            that channel's noise.
    """

    ridge: Number = FROM_DATA

    in_squared_units: ClassVar = False
    ignores_level: ClassVar = True
    split_never_raises: ClassVar = True
    has_channels: ClassVar = True

    def fewest_points(self, num_channels: int) -> int:
        return num_channels + 1

    def count_parameters(self, num_channels: int, num_covariates: int) -> int:
        return num_channels * (num_channels + 3) // 2

    def steps_a_segment(self, num_channels: int, num_covariates: int) -> int:
        return (num_channels + 1) ** 3

    @staticmethod
    def null_inflation(count: np.ndarray, num_channels: int) -> np.ndarray | float:
        spare = np.maximum(count - num_channels, 1)  # points beyond those that the last channel's fit uses up
        return ((spare + num_channels) / spare) ** (num_channels**-_INFLATION_DECAY)

    def prepared_with(self, points: Points) -> tuple[Self, Array]:
        cost, y = self.prepared(points.x)
        ridge = self.ridge
        if ridge is None:
            noise = jax.vmap(scales.noise_of)(y).variance
            # A constant channel costs the same under any segmentation, whatever its ridge.
            ridge = jnp.where(
                noise > 0, _RIDGE * scales.typical_weight(points.x, points.weight) * jnp.nan_to_num(noise), 1
            )
            y = jnp.where((noise > 0).any(), y, jnp.nan)
        is_usable = checks.POSITIVE.holds(jnp.asarray(ridge)).all()
        ridge = jnp.broadcast_to(jnp.where(is_usable, ridge, 1), len(y))
        return dataclasses.replace(cost, ridge=ridge), jnp.where(is_usable, y, jnp.nan)

    def of_points(self, points: Points) -> Scatter:
        return Scatter.of(points.x, jnp.asarray(self.ridge)[:, None])

    def merge(self, earlier: Part, later: Part) -> Scatter:
        return _merged(earlier, later)

    def score(self, stats: Scatter, count: Array) -> Array:
        return count * sum_over_channels(log(stats.pivots / count))

    def gain(self, earlier: Part, later: Part) -> Array:
        # In ratios, so that the unit costs no digits.
        variances = self.merge(earlier, later).pivots / (earlier.count + later.count)
        of_earlier, of_later = (
            part.count * sum_over_channels(log(variances * (part.count / part.stats.pivots)))
            for part in (earlier, later)
        )
        return of_earlier + of_later


class Regression(NeedsWholeSeries, Mergeable):
    """The sum of squared residuals from a regression on an intercept, lags and the call's `covariates`.

    Attributes:
        lags: Regress on this many earlier observed points, which may lie in an earlier segment. The first
            point stands in for those before it.
    """

    lags: int = static(0)

    in_squared_units: ClassVar = True
    ignores_level: ClassVar = True
    split_never_raises: ClassVar = True
    takes_covariates: ClassVar = True

    def __post_init__(self) -> None:
        checks.check_static_count(minimum=0, lags=self.lags)

    def count_parameters(self, num_channels: int, num_covariates: int) -> int:
        return 1 + self.lags + num_covariates

    def steps_a_segment(self, num_channels: int, num_covariates: int) -> int:
        return (2 + self.lags + num_covariates) ** 3

    def of_points(self, points: Points) -> Scatter:
        x = points.x
        lagged = [jnp.pad(x, (lag, 0), "edge")[None, : len(x)] for lag in range(1, self.lags + 1)]
        return Scatter.of(jnp.concatenate([points.covariates, *lagged, x[None]]), jnp.zeros_like(x))

    def merge(self, earlier: Part, later: Part) -> Scatter:
        num_regressors = len(earlier.stats.pivots) - 1
        return _merged(earlier, later, num_regressors, num_regressors - self.lags)

    def score(self, stats: Scatter, count: Array) -> Array:
        return stats.pivots[-1]
