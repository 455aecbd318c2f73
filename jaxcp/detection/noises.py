"""The noises that `find_changes` weighs, and a series as the smoother sees it under each."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcp.detection.medians import mean_where
from jaxcp.detection.preparing import Prepared
from jaxcp.detection.smoother import Points
from jaxcp.detection.stretches import earlier
from jaxcp.single.ar1 import inside

_LEAST_ELAPSED = 1e-3
_FEWEST_DEGREES = 4
_INDEPENDENT = [(0.0, 0.0, 1.0, 0.0)]
_AUTOREGRESSIONS = [(phi, 1.0, 0.0, 0.0) for phi in (0.2, 0.4, 0.55, 0.68, 0.8, 0.9)]
# A faint slow term can mimic a small step, so the fainter it is, the more it pays.
_UNDER_WHITE_NOISE = [
    (0.7, 0.3, 0.7, 1.0),
    (0.85, 0.5, 0.4, 0.0),
    (0.85, 0.2, 0.6, 1.0),
    (0.85, 0.05, 0.9, 3.0),
]
RANDOM_WALK = 1.0, 1.0, 0.0, 0.0
_DRIFTS = [
    RANDOM_WALK,
    (1.0, 0.4, 0.4, 1.0),
    (1.0, 0.1, 0.7, 3.0),
    (1.0, 0.015, 0.9, 7.0),
    (1.0, 0.001, 1.0, 9.0),
]


class Noise(NamedTuple):
    """An AR(1) term and white noise. At φ = 1 the first is a drift."""

    phi: Array
    shock_variance: Array
    white_variance: Array
    price: Array  # in -2 log likelihood

    @property
    def roughness(self) -> Array:
        """The variance of a point about the mean of its neighbours, relative to that in unit white noise."""
        return self.white_variance + self.shock_variance * (3 - self.phi) / (3 * (1 + self.phi))


def noise_table(is_independent: bool) -> np.ndarray:
    """A row for each `Noise`."""
    return np.array(
        _INDEPENDENT + ([] if is_independent else _AUTOREGRESSIONS + _UNDER_WHITE_NOISE + _DRIFTS)
    )


def points_of(series: Prepared, noise: Noise) -> Points:
    """The series under each noise, in units of its typical sd."""
    index = jnp.arange(len(series.calm))[:, None]
    is_inside = index < series.size
    sd = series.sd[:, None]

    def steps_of(time: Array) -> Array:
        return jnp.where(is_inside & (index > 0), (time - earlier(time))[:, None].clip(_LEAST_ELAPSED), 1)

    # Points that are closer than usual are taken to be no more alike.
    lag = steps_of(series.time)
    lag = jnp.maximum(lag * mean_where(1 / lag.clip(1), is_inside), 1)
    elapsed = steps_of(series.clock)
    is_drift = noise.phi == 1
    decay = jnp.where(index > 0, noise.phi**lag, 0)
    num_shocks = jnp.where(is_drift, lag, (1 - decay**2) / (1 - noise.phi**2))
    unit = unit_of(series)
    variance = jnp.where(is_inside, sd / unit, 1) ** 2
    return Points(
        value=series.calm[:, None] / unit,
        is_observed=is_inside,
        elapsed=elapsed,
        decay=decay,
        shock_variance=noise.shock_variance * num_shocks * variance,
        white_variance=noise.white_variance * variance,
        rounding_variance=jnp.full_like(elapsed, (series.least_sd / unit) ** 2),
    )


def unit_of(series: Prepared) -> Array:
    """The typical sd of the noise."""
    return jnp.exp(mean_where(jnp.log(series.sd), inside(series.size, series.sd)))


def degrees_of_freedom(series: Prepared) -> Array:
    """What the mean and the seasons leave."""
    return jnp.maximum(series.size - 1 - series.seasons.num_parameters, _FEWEST_DEGREES)
