"""Segments that follow a linear regression."""

import dataclasses
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxcp.base import checks
from jaxcp.base.pytrees import static
from jaxcp.models.base import Context
from jaxcp.models.normal import Normal, Scatter


class Regression(Normal):
    """A regression with unknown coefficients and variance, both of which change between segments.

    The regressors are an intercept, then any of a trend, lags and the call's `covariates`. The priors of
    `Normal` apply to the intercept and the variance; given the variance σ², the other coefficients are
    independent Normals around zero. `fit_bocd` fits the priors of `Normal`, and keeps the three scales.

    Attributes:
        trend: Regress on the number of points since the segment began.
        lags: Regress on this many earlier points, less `mu0`.
        slope_scale: The prior sd of the slope per point, in units of σ.
        lag_scale: The prior sd of a lag's coefficient, when σ is the prior's typical sd.
        covariate_scale: The prior sd of each covariate's coefficient, in units of σ. By default one over
            the covariate's root mean square in a whole series, and 1 in a stream.
    """

    trend: bool = static(False)
    lags: int = static(0)
    slope_scale: Any = 1.0
    lag_scale: Any = 0.5
    covariate_scale: Any = None

    positive: ClassVar = Normal.positive  # the three scales stay as given
    level: ClassVar = "mu0"
    vectors: ClassVar = ("covariate_scale",)
    takes_covariates: ClassVar = True
    rules: ClassVar = Normal.rules | dict.fromkeys(("slope_scale", "lag_scale"), checks.POSITIVE)

    @property
    def num_lags(self) -> int:
        return self.lags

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

    def tabulate(self, count: Array) -> Any:
        return self.alpha0 + (count + 1) / 2, self.log_constant(count)

    def empty(self, num_covariates: int) -> Any:
        size = 1 + self.trend + self.lags + num_covariates
        return jnp.zeros(size), jnp.eye(size), Scatter(jnp.ones(()), jnp.zeros(()))

    def add(self, stats: Any, x: Array, context: Context) -> tuple[Any, Array]:
        (coefficients, root, scatter), (alpha_after, constant) = stats, context.table
        # Scaled so that every coefficient's prior has unit variance.
        regressors = [
            lax.rsqrt(self.kappa0),
            *([context.count * self.slope_scale] if self.trend else []),
            *(self.standardise(context.previous, self.beta0 / self.alpha0) * self.lag_scale),
            *(context.covariates * (1 if self.covariate_scale is None else self.covariate_scale)),
        ]
        error = self.standardise(x, self.beta0) - sum(c * r for c, r in zip(coefficients, regressors))
        projected = jnp.asarray(sum(row * r for row, r in zip(root, regressors)))
        variance = jnp.asarray(1 + sum(p * p for p in projected))
        # Potter's update of the covariance's square root, which stays positive in float32.
        direction = jnp.asarray(sum(column * p for column, p in zip(root.T, projected)))
        root = root - direction[:, None] * projected / (variance + jnp.sqrt(variance))
        scatter, kernel = scatter.grown(
            (error * error / variance + self.rounding / self.beta0) / 2, alpha_after
        )
        return (coefficients + direction * (error / variance), root, scatter), constant - 0.5 * jnp.log(
            variance
        ) + kernel
