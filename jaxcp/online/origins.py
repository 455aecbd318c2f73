"""Take a known level off a stream's points before they are rounded."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcp import scales
from jaxcp.base import checks, precision
from jaxcp.base.types import Number, Numbers

_FAR_LEVEL = 1024  # in noise sds


def origin_for(level: Number | None, sd: Number) -> np.ndarray | None:
    """A float32 near a known level, if that is so far from zero that points would lose their noise."""
    if level is None or any(isinstance(value, jax.core.Tracer) for value in (level, sd)):
        return None
    is_far = np.abs(np.asarray(level, np.float64)) > _FAR_LEVEL * np.asarray(sd)
    return np.asarray(level, np.float32) if is_far.any() else None


def less_origin(x: Numbers, origin: Numbers, sd: Array) -> Array:
    """`x - origin`. A point that was rounded too coarsely before becomes infinite, and so not valid."""
    if isinstance(x, np.ndarray) and x.dtype != np.float32 and not isinstance(origin, jax.core.Tracer):
        return checks.as_floats(precision.added(x, -origin), "x")
    if isinstance(x, Array) and x.dtype.kind in "iu":
        high, low = precision.as_two_floats(x)
        return (high - origin) + low
    rounded = checks.as_floats(x, "x")
    is_coarse = ~scales.resolves_near(jnp.asarray(origin), rounded, sd) & (rounded == rounded)
    return jnp.where(is_coarse, jnp.inf, rounded - origin)
