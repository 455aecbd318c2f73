"""Gaussian segments, with the conjugate updates in Murphy (2007)."""

import dataclasses
import math
from typing import ClassVar, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from jaxcp import scales
from jaxcp.backend.snapshots import revised
from jaxcp.base import checks
from jaxcp.base.arrays import at_least
from jaxcp.base.special import log1p, log_gamma_half_step
from jaxcp.base.types import FROM_DATA, Number
from jaxcp.models.base import Context, Model, Moments

_FARTHEST = 1e15  # in prior sds; the square must fit a float32
PUBLISHED_KAPPA0 = 1.0
_PRIOR_REACH = 2  # the prior's sd over the levels' own, so that the farthest is no surprise
_WIDEST_SPREAD = 1e5  # of the levels, in noise sds; a regression loses its digits under a vaguer prior


class Scatter(NamedTuple):
    """The Inverse-Gamma's `beta` in units of `beta0`, and its logarithm."""

    beta: Array
    log_beta: Array

    def grown(self, increase: Array, alpha_after: Array) -> tuple["Scatter", Array]:
        """After a point, and the part of Student's log density of that point that depends on the data."""
        growth = log1p(increase / self.beta)
        log_kernel = -0.5 * self.log_beta - alpha_after * growth
        return Scatter(self.beta + increase, self.log_beta + growth), log_kernel

    @classmethod
    def of_prior(cls) -> "Scatter":
        return cls(jnp.ones(()), jnp.zeros(()))


class NormalStats(NamedTuple):
    """A run's posterior."""

    mean: Number  # from `mu0`, in units of the root of `beta0`
    scatter: Scatter


class Weights(NamedTuple):
    """What a run's length says about its next point."""

    gain: Array  # the share of the forecast error that goes into the mean
    error_weight: Array  # half the share of its square that counts as noise
    log_constant: Array  # the part of the log density that does not depend on the data
    alpha_after: Array | None
    log_normaliser: Array  # the part of that constant that does not depend on weights either

    @classmethod
    def of(
        cls, kappa: Array, weight: Number, log_normaliser: Array, alpha_after: Array | None = None
    ) -> "Weights":
        """For a point of this weight, after a run whose mean is worth `kappa`."""
        return cls(
            gain=weight / (kappa + weight),
            error_weight=kappa * weight / (2 * (kappa + weight)),
            log_constant=log_normaliser - 0.5 * (jnp.log1p(weight / kappa) - jnp.log(weight)),
            alpha_after=alpha_after,
            log_normaliser=log_normaliser,
        )


class GaussianModel(Model):
    """What the Gaussian models share: a prior mean, and a scale in whose units they work."""

    mu0: Number = FROM_DATA

    @property
    def sd(self) -> Array:
        """The prior's typical noise sd."""
        raise NotImplementedError

    def standardise(self, x: Array, variance: Number) -> Array:
        """The distance from `mu0`, in units of the root of `variance`."""
        return jnp.clip((x - self.mu0) * lax.rsqrt(variance), -_FARTHEST, _FARTHEST)

    @property
    def _lacks_noise(self) -> bool:
        return bool({"beta0", "variance"} & set(self.unset()))

    def with_noise(self, noise: scales.Noise) -> Self:
        """The model with its noise's prior set."""
        raise NotImplementedError

    def with_defaults(self, x: Array, covariates: Array) -> Self:
        noise = scales.noise_of(x) if self._lacks_noise else None
        model = self if noise is None else self.with_noise(noise)
        if self.mu0 is None:
            model = dataclasses.replace(model, mu0=scales.median(x) if noise is None else noise.median)
        if model.kappa0 is not None:  # type: ignore[attr-defined]
            return model
        return dataclasses.replace(model, kappa0=revised(1 / model._variance_of_levels(x), "kappa0"))  # type: ignore[call-arg]

    def with_weighted_defaults(self, x: Array, covariates: Array, weights: Array) -> Self:
        model = self.with_defaults(x, covariates)
        if not self._lacks_noise:
            return model
        # The series shows the noise of a point of typical weight, so the weights' unit changes no answer.
        return model.for_weights_of(scales.typical_weight(x, weights), self)

    def for_weights_of(self, typical: Array, given: Self) -> Self:
        """The same prior, if a point that had weight 1 has weight `typical`. `given` had no defaults set."""
        noise = "beta0" if hasattr(self, "beta0") else "variance"
        return dataclasses.replace(
            self, **{name: getattr(self, name) * typical for name in ("kappa0", noise)}
        )

    def _weights(self, context: Context) -> Weights:
        if context.weight is None:
            return context.table
        kappa = self.kappa0 + context.total_weight  # type: ignore[attr-defined]
        return Weights.of(kappa, context.weight, context.table.log_normaliser, context.table.alpha_after)

    def _variance_of_levels(self, x: Array) -> Array:
        """A prior variance that covers the levels, in units of the noise's. Running medians keep outliers out."""
        is_proper = checks.POSITIVE.holds(self.sd) & checks.FINITE.holds(self.mu0)
        mu0, sd = jnp.where(is_proper, self.mu0, 0), jnp.where(is_proper, self.sd, 1)
        x = at_least(scales.MEDIAN_WINDOW, x)
        is_whole = (x == x)[scales.MEDIAN_WINDOW - 1 :]  # missing values are at the end
        levels = (scales.running_medians(jnp.nan_to_num(x)) - mu0) / sd
        levels = jnp.where(is_whole, jnp.clip(levels, -_WIDEST_SPREAD, _WIDEST_SPREAD), 0)
        mean_square = jnp.sum(levels**2) / jnp.maximum(is_whole.sum(), 1)
        return 1 + _PRIOR_REACH**2 * jnp.maximum(mean_square - 1, 0)

    def resolves(self, x: Array) -> Array:
        return ~scales.is_too_coarse(x, self.sd)

    def for_filtering(self) -> Self:
        if self.kappa0 is not None:  # type: ignore[attr-defined]
            return self
        return dataclasses.replace(self, kappa0=PUBLISHED_KAPPA0)  # type: ignore[call-arg]

    def moved(self, steps: dict[str, Array]) -> Self:
        return dataclasses.replace(super().moved(steps), mu0=self.mu0 + steps["mu0"] * self.sd)

    @property
    def fitted_fields(self) -> dict[str, Number]:
        return {"mu0": self.mu0, **super().fitted_fields}


class Normal(GaussianModel):
    """Unknown mean and variance, with a Normal–Inverse-Gamma prior. This is the default model.

    A weight is a point's precision, and the priors then describe a point of weight 1. Where the noise's prior
    is left to the data, `kappa0` counts points of typical weight, so that the weights' unit does not matter.

    Attributes:
        mu0: The prior mean; by default the series' median.
        kappa0: How many points `mu0` is worth. By default 1 in `bocd`, `fit_bocd` and streams. In
            the functions with hindsight, such as `changepoint_posterior`, it is at most 1, and small enough for the
            prior to be about twice as wide as the spread of the series' levels.
        alpha0: Half the number of points that the prior variance is worth.
        beta0: `alpha0` times the prior variance; by default that of the noise, from differences.
        rounding: A variance that every point adds, as rounding does. It keeps a run of ties from looking
            noiseless, after which any blip would be a change. With the default `beta0`, and only where
            most neighbours tie, it is the typical jump squared over 12.
    """

    kappa0: Number = FROM_DATA
    alpha0: Number = 3.0
    beta0: Number = FROM_DATA
    rounding: Number = 0.0

    rules: ClassVar = {"mu0": checks.FINITE, "rounding": checks.NON_NEGATIVE}
    positive: ClassVar = ("kappa0", "alpha0", "beta0")
    level: ClassVar = "mu0"
    takes_weights: ClassVar = True

    @property
    def sd(self) -> Array:
        return jnp.sqrt(self.beta0 / self.alpha0)

    def with_noise(self, noise: scales.Noise) -> Self:
        variance, rounding, _ = noise
        # A NaN factor would reach the gradient of alpha0, which other series share.
        beta0 = jnp.where(variance > 0, self.alpha0 * jnp.nan_to_num(variance), jnp.nan)
        return dataclasses.replace(self, beta0=beta0, rounding=jnp.maximum(self.rounding, rounding))

    def rounding_in(self, context: Context) -> Number:
        """What the rounding of the new point adds to a sum of weighted squares."""
        return self.rounding if context.weight is None else self.rounding * context.weight

    def log_constant(self, count: Array) -> Array:
        """The part of Student's log density that depends on the count alone."""
        log_scale = 0.5 * (jnp.log(self.beta0) + math.log(2 * math.pi))
        return log_gamma_half_step(self.alpha0 + count / 2) - log_scale

    def tabulate(self, count: Array) -> PyTree:
        return Weights.of(self.kappa0 + count, 1.0, self.log_constant(count), self.alpha0 + (count + 1) / 2)

    def empty(self, num_covariates: int) -> PyTree:
        return NormalStats(0.0, Scatter.of_prior())

    def add(self, stats: PyTree, x: Array, context: Context) -> tuple[PyTree, Array]:
        weights = self._weights(context)
        error = self.standardise(x, self.beta0) - stats.mean
        increase = weights.error_weight * error * error + self.rounding_in(context) / (2 * self.beta0)
        scatter, log_kernel = stats.scatter.grown(increase, weights.alpha_after)
        return NormalStats(stats.mean + weights.gain * error, scatter), weights.log_constant + log_kernel

    def noise_variance(self, scatter: Scatter, count: Array) -> Array:
        """The posterior mean of the noise's variance. It is infinite until `alpha` is above 1."""
        excess = self.alpha0 + count / 2 - 1
        return scatter.beta * jnp.where(excess > 0, self.beta0 / jnp.where(excess > 0, excess, 1), jnp.inf)

    def segment_moments(self, stats: PyTree, count: Array, total_weight: Array) -> Moments:
        variance = self.noise_variance(stats.scatter, count) * (1 / (self.kappa0 + total_weight))
        return Moments(stats.mean * jnp.sqrt(self.beta0), variance)

    def next_moments(self, stats: PyTree, context: Context) -> Moments:
        weight, total_weight = context.weights
        mean, variance = self.segment_moments(stats, context.count, total_weight)
        return Moments(mean, variance + self.noise_variance(stats.scatter, context.count) / weight)

    def moments_origin(self) -> Number:
        return self.mu0


class KnownVariance(GaussianModel):
    """Unknown mean, with a Normal prior.

    Attributes:
        mu0: The prior mean; by default the series' median.
        variance: The noise's variance; by default estimated from differences.
        kappa0: How many points `mu0` is worth; by default as for `Normal`.
    """

    variance: Number = FROM_DATA
    kappa0: Number = FROM_DATA

    rules: ClassVar = {"mu0": checks.FINITE, "variance": checks.POSITIVE}
    positive: ClassVar = ("kappa0",)
    level: ClassVar = "mu0"
    takes_weights: ClassVar = True

    @property
    def sd(self) -> Array:
        return jnp.sqrt(self.variance)

    def with_noise(self, noise: scales.Noise) -> Self:
        return dataclasses.replace(self, variance=noise.variance)

    def tabulate(self, count: Array) -> Weights:
        return Weights.of(self.kappa0 + count, 1.0, -0.5 * (jnp.log(self.variance) + math.log(2 * math.pi)))

    def empty(self, num_covariates: int) -> float:
        return 0.0  # the posterior mean, from `mu0` in noise sds

    def add(self, mean: Array, x: Array, context: Context) -> tuple[Array, Array]:
        weights = self._weights(context)
        error = self.standardise(x, self.variance) - mean
        return mean + weights.gain * error, weights.log_constant - weights.error_weight * error * error

    def segment_moments(self, mean: Array, count: Array, total_weight: Array) -> Moments:
        return Moments(mean * self.sd, self.variance / (self.kappa0 + total_weight))

    def next_moments(self, mean: Array, context: Context) -> Moments:
        weight, total_weight = context.weights
        level = self.segment_moments(mean, context.count, total_weight)
        return Moments(level.mean, level.variance + self.variance / weight)

    def moments_origin(self) -> Number:
        return self.mu0
