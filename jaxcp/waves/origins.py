"""Keep a geo's noise from being rounded away beside a large level."""

import jax
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxcp.base import checks

_ROUND_OFF = 1e-13  # relative; a few hundred float64 spacings


def from_origins(
    outcome: ArrayLike, name: str
) -> tuple[Float[Array, "*geos periods"], Float[Array, "*geos 1"]]:
    """Each geo's outcome less an origin, taken out before any rounding to float32; and that origin."""
    series = checks.as_series(outcome, name)
    is_traced = isinstance(series, jax.core.Tracer)
    if is_traced or not series.size or getattr(outcome, "dtype", None) == series.dtype:
        return series, checks.as_floats(np.zeros((*series.shape[:-1], 1), series.dtype), name)
    exact = np.ma.filled(np.asanyarray(outcome).astype(np.float64), np.nan)
    low, high = (extreme.reduce(exact, -1, keepdims=True) for extreme in (np.fmin, np.fmax))
    # The value nearest to zero, which no huge outlier can drag along.
    origin = np.nan_to_num(np.clip(0, low, high), posinf=0, neginf=0)
    moves = exact - origin
    moves[np.abs(moves) <= _ROUND_OFF * np.abs(origin)] = 0
    return checks.as_floats(moves, name), checks.as_floats(origin, name)
