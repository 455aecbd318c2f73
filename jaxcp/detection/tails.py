"""The chances of far values, in noise whose tails are known only from a sample. All are one-sided."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import erfc

from jaxcp.detection.medians import mean_where

# Student's t with these degrees of freedom, and how likely each is before any data. Simulation chose the priors.
_DEGREES = np.array([1.0, 2.0, 3.0, 5.0, 10.0, 100.0])
_PRIORS = np.array([0.05, 0.15, 0.4, 0.2, 0.1, 0.1])
_LOG_PEAKS = np.array(
    [math.lgamma((nu + 1) / 2) - math.lgamma(nu / 2) - math.log(nu * math.pi) / 2 for nu in _DEGREES],
)
_SCALE_ROUNDS = 6
_OUTLIER = 5.0  # in sds
# A further outlier is r times as far as a known one with a chance of r to minus this power.
_OUTLIERS_INDEX = 4
_SLIGHT = 0.03  # below this, the series of the Poisson deviance is exact enough, and its formula loses digits
_ROUNDING_SCALE = 0.3  # of the resolution; the sd of rounding to it
_MOMENT_BY_CHANCE = 1.5  # over the root of the sample's size
_GAUSSIAN_KURTOSIS = 3


class Sample(NamedTuple):
    """Noise, in sds of what is left without its spikes."""

    values: Array
    is_counted: Array
    grain: Array  # the least move that it can make

    @property
    def size(self) -> Array:
        """At least 1."""
        return self.is_counted.sum(dtype=self.values.dtype).clip(1)


class Shape(NamedTuple):
    """By how much a noise has longer tails than a standard Gaussian one, beyond doubt."""

    variance: Array  # at least 1
    skewness: Array
    kurtosis: Array


def student_tail(squared: Array, freedom: Array) -> Array:
    """The chance that t exceeds the root of `squared`, by the approximation of Wallace (1959)."""
    z = (8 * freedom + 1) / (8 * freedom + 3) * jnp.sqrt(freedom * jnp.log1p(squared / freedom))
    return erfc(z / math.sqrt(2)) / 2


def skewed_deviance(z: Array, skewness: Array) -> Array:
    """What stands for z² in the long tail of a Poisson variable of this skewness, as in Bennett's inequality."""
    excess = z * skewness
    exact = 2 * ((1 + excess) * jnp.log1p(excess) - excess) / excess**2
    return z**2 * jnp.where(excess > _SLIGHT, exact, 1 - excess / 3)


def capped_shape(sample: Sample, side: Array, cap: float) -> Shape:
    """Of the noise once it is capped, with its skewness towards each of `side`. That of counts is their grain."""
    capped = sample.values.clip(-cap, cap)
    second, third, fourth = (mean_where(capped**power, sample.is_counted) for power in (2, 3, 4))
    variance, by_chance = second.clip(1), _MOMENT_BY_CHANCE / jnp.sqrt(sample.size)
    return Shape(
        variance,
        skewness=jnp.maximum(side * third / variance ** (3 / 2) - by_chance, sample.grain),
        kurtosis=(fourth / variance**2 - _GAUSSIAN_KURTOSIS - by_chance).clip(0),
    )


def far_tail(far: Array, sample: Sample) -> Array:
    """The chance of a value beyond each of `far`, on its side of zero."""
    as_a_count = student_tail(skewed_deviance(abs(far), sample.grain), sample.size)
    return jnp.maximum(
        as_a_count, jnp.maximum(_of_some_student(far, sample), _like_known_outliers(far, sample))
    )


def _of_some_student(far: Array, sample: Sample) -> Array:
    """A sample without outliers does not rule out heavy tails, so each t counts by its posterior probability."""
    degrees, priors, log_peaks = jnp.asarray(np.stack([_DEGREES, _PRIORS, _LOG_PEAKS]), far.dtype)
    squares, is_counted = sample.values[:, None] ** 2, sample.is_counted[:, None]

    def rescaled(_: Array, variance: Array) -> Array:
        weighted = (degrees + 1) * squares / (degrees + squares / variance)
        return jnp.maximum(mean_where(weighted, is_counted), (_ROUNDING_SCALE * sample.grain) ** 2)

    variance = lax.fori_loop(0, _SCALE_ROUNDS, rescaled, jnp.ones_like(far, shape=len(degrees)))
    misfit = mean_where(jnp.log1p(squares / variance / degrees), is_counted)
    log_density = log_peaks - jnp.log(variance) / 2 - (degrees + 1) / 2 * misfit
    posterior = jax.nn.softmax(sample.size * log_density + jnp.log(priors))
    freedom = 1 / (1 / degrees + 1 / sample.size)  # the scale is uncertain too
    return (posterior * student_tail(far[:, None] ** 2 / variance, freedom)).sum(1)


def _like_known_outliers(far: Array, sample: Sample) -> Array:
    """No t distribution has a second mode, such as a benchmark's slow runs. This allows for one on each side."""
    sizes = sample.values[:, None] * jnp.array([-1, 1], far.dtype)
    is_outlier = sample.is_counted[:, None] & (sizes > _OUTLIER)
    share = is_outlier.sum(0, far.dtype) / sample.size
    typical = jnp.exp(mean_where(jnp.log(sizes), is_outlier))
    side = (far > 0).astype("int32")
    return share[side] * (typical[side] / abs(far)).clip(max=1) ** _OUTLIERS_INDEX
