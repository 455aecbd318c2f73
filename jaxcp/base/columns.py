"""Prepare float64 columns for float32 detectors, and spot those that can't be judged."""

import warnings

import numpy as np

from jaxcp.base.precision import FLOAT64_ROUND_OFF


def standardise(values: np.ndarray, axis: int | None = -1) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`(values - centre) / scale` in float64, the centre and the scale. NaN stays; a flat series gives zeros."""
    finite = np.where(np.isfinite(values), values, np.nan)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # a series with no values
        has_gaps = np.isnan(finite).any()
        centre = np.nan_to_num((np.nanmedian if has_gaps else np.median)(finite, axis, keepdims=True))
        scale = np.nanmean(np.abs(finite - centre), axis, keepdims=True)
    scale = np.where(scale > 0, scale, 1)
    return (values - centre) / scale, centre, scale


def why_flat(values: np.ndarray) -> str | None:
    """Why a column does not vary, if it doesn't."""
    observed = values[values == values]
    if not len(observed):
        return "no values"
    low, high = float(observed.min()), float(observed.max())
    if low == high:
        return "constant"
    tolerance = 4 * float(np.finfo(np.float32).eps) if values.dtype == np.float32 else FLOAT64_ROUND_OFF
    return "constant but for round-off" if high - low <= tolerance * max(-low, high) < np.inf else None


def is_counter(values: np.ndarray) -> bool:
    """Whether a column only numbers its rows: it moves one way, mostly by one fixed step."""
    steps = np.diff(values[values == values])
    if len(steps) < 3 or not ((steps > 0).all() or (steps < 0).all()):
        return False
    return bool(np.isclose(steps, np.median(steps), rtol=1e-6, atol=0).mean() >= 0.75)
