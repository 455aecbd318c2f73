"""Segments of counts, and of zeros and ones."""

import dataclasses
import math
from typing import ClassVar, Self, cast

import jax.numpy as jnp
from jax import Array

from jaxcp.base.special import stirling_error
from jaxcp.base.types import FROM_DATA, Number
from jaxcp.models.base import Context, Model, Moments


class Poisson(Model):
    """Counts with an unknown rate, with a Gamma prior. A weight is a count's exposure.

    Attributes:
        alpha0: The prior's shape.
        beta0: The prior's rate; by default such that the prior mean is the series' mean.
    """

    alpha0: Number = 1.0
    beta0: Number = FROM_DATA

    positive: ClassVar = ("alpha0", "beta0")
    takes_weights: ClassVar = True

    def with_defaults(self, x: Array, covariates: Array) -> Self:
        return self._with_rate_of(x, jnp.sum(x == x))

    def with_weighted_defaults(self, x: Array, covariates: Array, weights: Array) -> Self:
        return self._with_rate_of(x, jnp.sum(jnp.where(x == x, weights, 0)))

    def _with_rate_of(self, x: Array, exposure: Array) -> Self:
        if self.beta0 is not None:
            return self
        # Half a count keeps the prior proper on a series of zeros.
        return dataclasses.replace(self, beta0=self.alpha0 * exposure / jnp.maximum(jnp.nansum(x), 0.5))

    def supports(self, x: Array) -> Array:
        return (x >= 0) & (x == jnp.round(x))

    def empty(self, num_covariates: int) -> Number:
        return self.alpha0 / self.beta0  # the posterior mean, which keeps its digits where a total would not

    def add(self, rate: Array, x: Array, context: Context) -> tuple[Array, Array]:
        if context.weight is None:
            return _negative_binomial(x, rate, self.beta0 + context.count)
        earlier_exposure = (self.beta0 + cast(Array, context.total_weight)) / context.weight
        mean, log_density = _negative_binomial(x, rate * context.weight, earlier_exposure)
        return mean / context.weight, log_density

    def segment_moments(self, rate: Array, count: Array, total_weight: Array) -> Moments:
        return Moments(rate, rate / (self.beta0 + total_weight))

    def next_moments(self, rate: Array, context: Context) -> Moments:
        exposure, earlier_exposure = context.weights
        mean = exposure * rate
        return Moments(mean, mean * (1 + exposure / (self.beta0 + earlier_exposure)))


def _negative_binomial(x: Array, mean: Array, exposure: Array) -> tuple[Array, Array]:
    """The posterior mean after the count `x`, and its log probability, if `mean` rests on `exposure` such points."""
    # This is Loader's (2000) saddle-point form: log-gammas of large counts would cancel.
    shape, events = mean * exposure, jnp.maximum(x, 1)
    total = shape + events
    surplus = (events - mean) * exposure / (exposure + 1)
    expected = total / (exposure + 1)
    deviance = _log_ratio(events, expected, surplus) + _log_ratio(shape, expected * exposure, -surplus)
    stirling = stirling_error(total) - stirling_error(shape) - stirling_error(events)
    log_density = stirling - deviance + 0.5 * jnp.log(shape / (total * events * (2 * math.pi)))
    log_density_of_zero = -shape * jnp.log1p(1 / exposure)
    # The second form is the more accurate, except that it cancels when the prior weighs little.
    mean = jnp.where(exposure < 1, (shape + x) / (exposure + 1), mean + (x - mean) / (exposure + 1))
    return mean, jnp.where(x > 0, log_density, log_density_of_zero)


def _log_ratio(count: Array, expected: Array, difference: Array) -> Array:
    """`count * log(count / expected)`, from the difference where the two are close."""
    relative = difference / expected
    return count * jnp.where(
        relative > -0.5, jnp.log1p(jnp.maximum(relative, -0.5)), jnp.log(count / expected)
    )


class Bernoulli(Model):
    """Zeros and ones with an unknown probability, with a Beta prior. With weights, successes in that many trials.

    Attributes:
        alpha0: The prior's count of ones.
        beta0: The prior's count of zeros.
    """

    alpha0: Number = 1.0
    beta0: Number = 1.0

    positive: ClassVar = ("alpha0", "beta0")
    takes_weights: ClassVar = True

    def supports(self, x: Array) -> Array:
        return (x == 0) | (x == 1)

    def supports_weighted(self, x: Array, weights: Array) -> Array:
        return (x >= 0) & (x <= weights) & (x == jnp.round(x))

    def tabulate(self, count: Array) -> Array:
        return jnp.log(self.alpha0 + self.beta0 + count)

    def empty(self, num_covariates: int) -> Number:
        return 0.0  # the number of ones

    def add(self, ones: Array, x: Array, context: Context) -> tuple[Array, Array]:
        if context.weight is not None:
            return ones + x, self._beta_binomial(ones, x, context.weight, cast(Array, context.total_weight))
        alike = jnp.where(x > 0, self.alpha0 + ones, self.beta0 + (context.count - ones))
        return ones + x, jnp.log(alike) - context.table

    def segment_moments(self, ones: Array, count: Array, total_weight: Array) -> Moments:
        successes, failures = self._beta_after(ones, total_weight)
        total = successes + failures
        return Moments(successes / total, (successes / total) * (failures / total) / (total + 1))

    def next_moments(self, ones: Array, context: Context) -> Moments:
        trials, earlier_trials = context.weights
        chance = self.segment_moments(ones, context.count, earlier_trials)
        all_trials = self.alpha0 + self.beta0 + earlier_trials + trials
        return Moments(trials * chance.mean, trials * chance.variance * all_trials)

    def _beta_after(self, ones: Array, trials: Array) -> tuple[Array, Array]:
        return self.alpha0 + ones, self.beta0 + jnp.maximum(trials - ones, 0)

    def _beta_binomial(self, ones: Array, x: Array, trials: Array, earlier_trials: Array) -> Array:
        """As two independent counts given their sum, which keeps its digits for many trials."""
        successes, failures = self._beta_after(ones, earlier_trials)
        exposure = (successes + failures) / trials
        of_successes, of_failures, of_sum = (
            _negative_binomial(count, shape / exposure, exposure)[1]
            for count, shape in ((x, successes), (trials - x, failures), (trials, successes + failures))
        )
        return of_successes + of_failures - of_sum
