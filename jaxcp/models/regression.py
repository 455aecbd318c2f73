"""Segments that follow a linear regression."""

import dataclasses
from collections.abc import Iterable
from typing import ClassVar, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxcp.base import checks
from jaxcp.base.pytrees import static
from jaxcp.base.types import FROM_DATA, Number
from jaxcp.models.base import Context, Moments
from jaxcp.models.normal import Normal, Scatter


class RegressionStats(NamedTuple):
    """A run's posterior, for regressors that are scaled to give each coefficient's prior unit variance."""

    coefficients: Array
    root: Array  # a square root of their covariance
    scatter: Scatter


class Regression(Normal):
    """A regression with unknown coefficients and variance, both of which change between segments.

    The regressors are an intercept, then any of a trend, lags and the call's `covariates`. The priors of
    `Normal` apply to the intercept and the variance; given the variance σ², the other coefficients are
    independent Normals around zero. `fit_bocd` fits the priors of `Normal`, and keeps the three scales.

    Attributes:
        trend: Regress on the time since the segment began, in which missing points count.
        lags: Regress on this many earlier points, less `mu0`.
        slope_scale: The prior sd of the slope per point, in units of σ.
        lag_scale: The prior sd of a lag's coefficient, when σ is the prior's typical sd.
        covariate_scale: The prior sd of each covariate's coefficient, in units of σ. By default one over
            the covariate's root mean square in a whole series, and 1 in a stream.
    """

    trend: bool = static(False)
    lags: int = static(0)
    slope_scale: Number = 1.0
    lag_scale: Number = 0.5
    covariate_scale: Number = FROM_DATA

    positive: ClassVar = Normal.positive  # the three scales stay as given
    level: ClassVar = "mu0"
    vectors: ClassVar = ("covariate_scale",)
    takes_covariates: ClassVar = True
    takes_weights: ClassVar = True
    rules: ClassVar = Normal.rules | dict.fromkeys(("slope_scale", "lag_scale"), checks.POSITIVE)

    @property
    def num_lags(self) -> int:
        return self.lags

    @property
    def counts_time(self) -> bool:
        return self.trend

    def for_weights_of(self, typical: Array, given: Self) -> Self:
        names = ("slope_scale", "covariate_scale") if given.covariate_scale is None else ("slope_scale",)
        scales = {name: getattr(self, name) * lax.rsqrt(typical) for name in names}
        return dataclasses.replace(super().for_weights_of(typical, given), **scales)

    def check(self) -> None:
        super().check()
        checks.check_static_count(minimum=0, lags=self.lags)
        if self.covariate_scale is not None:
            checks.POSITIVE.check(covariate_scale=self.covariate_scale)

    def with_defaults(self, x: Array, covariates: Array) -> Self:
        model = super().with_defaults(x, covariates)
        if self.covariate_scale is not None:
            return model
        power = jnp.nansum(covariates**2, -1) / jnp.maximum(jnp.sum(x == x), 1)
        return dataclasses.replace(model, covariate_scale=lax.rsqrt(jnp.where(power > 0, power, 1)))

    def tabulate(self, count: Array) -> tuple[Array, Array]:
        alpha_after = self.alpha0 + (count + 1) / 2
        return alpha_after, self.log_constant(count)

    def empty(self, num_covariates: int) -> RegressionStats:
        size = 1 + self.trend + self.lags + num_covariates
        return RegressionStats(jnp.zeros(size), jnp.eye(size), Scatter.of_prior())

    def _regressors(self, context: Context) -> list[Array]:
        elapsed = context.count if context.elapsed is None else context.elapsed
        trend = [elapsed * self.slope_scale] if self.trend else []
        lags = self.standardise(context.previous, self.beta0 / self.alpha0) * self.lag_scale
        covariates = context.covariates * (1 if self.covariate_scale is None else self.covariate_scale)
        return [lax.rsqrt(self.kappa0), *trend, *lags, *covariates]

    def add(self, stats: RegressionStats, x: Array, context: Context) -> tuple[RegressionStats, Array]:
        regressors, (alpha_after, log_constant) = self._regressors(context), context.table
        error = self.standardise(x, self.beta0) - _weighted_sum(stats.coefficients, regressors)
        if context.weight is not None:  # a weighted regression is a plain one on scaled points
            root_weight = jnp.sqrt(context.weight)
            error, regressors = error * root_weight, [regressor * root_weight for regressor in regressors]
            log_constant += jnp.log(root_weight)
        projected = _weighted_sum(stats.root, regressors)
        variance = 1 + _weighted_sum(projected, projected)  # of the forecast, in units of the noise's
        direction = _weighted_sum(stats.root.T, projected)
        # Potter's (1963) update of the covariance's square root, which stays positive in float32.
        root = stats.root - direction[:, None] * projected / (variance + jnp.sqrt(variance))
        coefficients = stats.coefficients + direction * (error / variance)
        increase = (error * error / variance + self.rounding_in(context) / self.beta0) / 2
        scatter, log_kernel = stats.scatter.grown(increase, alpha_after)
        log_density = log_constant - 0.5 * jnp.log(variance) + log_kernel
        return RegressionStats(coefficients, root, scatter), log_density

    def segment_moments(self, stats: RegressionStats, count: Array, total_weight: Array) -> Moments:
        covariance = jnp.asarray(sum(column[:, None] * column for column in stats.root.T))
        noise = self.noise_variance(stats.scatter, count)
        return Moments(stats.coefficients * jnp.sqrt(self.beta0), noise * covariance)

    def segment_regressors(self, context: Context) -> Array:
        return jnp.stack(self._regressors(context))

    def next_moments(self, stats: RegressionStats, context: Context) -> Moments:
        regressors, (weight, _) = self._regressors(context), context.weights
        projected = _weighted_sum(stats.root, regressors)
        share = 1 / weight + _weighted_sum(projected, projected)  # in units of the noise's variance
        mean = _weighted_sum(stats.coefficients, regressors) * jnp.sqrt(self.beta0)
        return Moments(mean, share * self.noise_variance(stats.scatter, context.count))

    def moments_origin(self) -> Number:
        return self.mu0


def _weighted_sum(rows: Array, weights: Iterable[Array]) -> Array:
    """`weights @ rows`, spelled out: for so few terms, a matrix product costs more than it saves."""
    return jnp.asarray(sum(row * weight for row, weight in zip(rows, weights)))
