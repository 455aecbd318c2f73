"""What the simulations of a detector share."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxcp.backend.snapshots import Reader
from jaxcp.base import checks
from jaxcp.base.callables import Traceable
from jaxcp.base.random import as_threefry
from jaxcp.base.types import Shape
from jaxcp.noise import Noise, gaussian
from jaxcp.online.detector import Detector


def from_origin(detector: Detector) -> Detector:
    """The detector, checked, for points that have had its origin taken off."""
    if not isinstance(detector, Detector) or detector.num_covariates:
        raise ValueError("detector must be an online detector without covariates")
    return dataclasses.replace(detector, origin=None)  # type: ignore[type-var]


def noise_for(
    detector: Detector, noise: Noise | None, key: Array, shape: Shape, name: str = "noise"
) -> Traceable:
    """The noise, checked and ready for `jit`, which will draw it in this shape."""
    if noise is None and detector.expected_noise() is None:
        raise ValueError(
            "noise must be given for this model: a function (key, shape) that draws data with no change"
        )
    noise = gaussian() if noise is None else noise
    checks.check_noise(**{name: noise})
    return Traceable.of(Reader().snapshot(noise, as_threefry(key), shape))


def on_own_scale(detector: Detector, draws: Array) -> Array:
    """Draws with time last, on the mean and sd that the detector expects, if any."""
    centre, sd = (jnp.asarray(value)[..., None] for value in detector.expected_noise() or (0, 1))
    return centre + sd * draws
