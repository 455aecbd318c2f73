"""Segments of counts, and of zeros and ones."""

import dataclasses
import math
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from jaxcp.base import checks
from jaxcp.base.special import stirling_error
from jaxcp.models.base import Context, Model


class Poisson(Model):
    """Counts with an unknown rate, with a Gamma prior.

    Attributes:
        alpha0: The prior's shape.
        beta0: The prior's rate; by default such that the prior mean is the series' mean.
    """

    alpha0: Any = 1.0
    beta0: Any = None

    rules: ClassVar = dict.fromkeys(("alpha0", "beta0"), checks.POSITIVE)
    positive: ClassVar = ("alpha0", "beta0")

    def with_defaults(self, x: Array, covariates: Array) -> Self:
        if self.beta0 is not None:
            return self
        # Half a count keeps the prior proper on a series of zeros.
        return dataclasses.replace(
            self, beta0=self.alpha0 * jnp.sum(x == x) / jnp.maximum(jnp.nansum(x), 0.5)
        )

    def supports(self, x: Array) -> Array:
        return (x >= 0) & (x == jnp.round(x))

    def empty(self, num_covariates: int) -> Any:
        return self.alpha0 / self.beta0  # the posterior mean, which keeps its digits where a total would not

    def add(self, stats: Any, x: Array, context: Context) -> tuple[Any, Array]:
        # The negative binomial in Loader's saddle-point form: log-gammas of large counts would cancel.
        exposure = self.beta0 + context.count
        shape, events = stats * exposure, jnp.maximum(x, 1)
        total = shape + events
        surplus = (events - stats) * exposure / (exposure + 1)
        expected = total / (exposure + 1)
        deviance = _log_ratio(events, expected, surplus) + _log_ratio(shape, expected * exposure, -surplus)
        stirling = stirling_error(total) - stirling_error(shape) - stirling_error(events)
        some = stirling - deviance + 0.5 * jnp.log(shape / (total * events * (2 * math.pi)))
        # The second form is the more accurate, except that it cancels when the prior weighs little.
        mean = jnp.where(exposure < 1, (shape + x) / (exposure + 1), stats + (x - stats) / (exposure + 1))
        return mean, jnp.where(x > 0, some, -shape * jnp.log1p(1 / exposure))


def _log_ratio(count: Array, expected: Array, difference: Array) -> Array:
    """`count * log(count / expected)`, from the difference where the two are close."""
    relative = difference / expected
    return count * jnp.where(
        relative > -0.5, jnp.log1p(jnp.maximum(relative, -0.5)), jnp.log(count / expected)
    )


class Bernoulli(Model):
    """Zeros and ones with an unknown probability, with a Beta prior.

    Attributes:
        alpha0: The prior's count of ones.
        beta0: The prior's count of zeros.
    """

    alpha0: Any = 1.0
    beta0: Any = 1.0

    rules: ClassVar = dict.fromkeys(("alpha0", "beta0"), checks.POSITIVE)
    positive: ClassVar = ("alpha0", "beta0")

    def supports(self, x: Array) -> Array:
        return (x == 0) | (x == 1)

    def tabulate(self, count: Array) -> Any:
        return jnp.log(self.alpha0 + self.beta0 + count)

    def empty(self, num_covariates: int) -> Any:
        return 0.0  # the number of ones

    def add(self, stats: Any, x: Array, context: Context) -> tuple[Any, Array]:
        alike = jnp.where(x > 0, self.alpha0 + stats, self.beta0 + (context.count - stats))
        return stats + x, jnp.log(alike) - context.table
