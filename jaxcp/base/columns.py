"""Prepare float64 columns for float32 detectors, and spot those that can't be judged."""

import warnings

import numpy as np

from jaxcp.base.precision import FLOAT64_ROUND_OFF

_FLOAT32_ROUND_OFF = 4 * float(np.finfo(np.float32).eps)
_FEWEST_COUNTER_STEPS = 3
_COUNTER_SHARE = 0.75  # of its steps must be the usual one; the rest may skip rows
_STEP_TOLERANCE = 1e-6
_LONGEST_SKIP, _CHANCE_OF_RUN = 2, 0.01


def standardise(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`(values - centre) / scale` in float64, the centre and the scale. NaN stays; a flat series gives zeros."""
    finite = np.where(np.isfinite(values), values, np.nan)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # a series with no values
        has_gaps = np.isnan(finite).any()
        median = np.nanmedian if has_gaps else np.median
        centre = np.nan_to_num(median(finite, -1, keepdims=True))
        scale = np.nanmean(np.abs(finite - centre), -1, keepdims=True)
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
    tolerance = _FLOAT32_ROUND_OFF if values.dtype == np.float32 else FLOAT64_ROUND_OFF
    round_off = tolerance * max(-low, high)
    return "constant but for round-off" if high - low <= round_off < np.inf else None


def is_counter(values: np.ndarray) -> bool:
    """Whether a column only numbers its rows: it moves one way, mostly by one fixed step."""
    steps = np.diff(values[values == values])
    moves_one_way = (steps > 0).all() or (steps < 0).all()
    if len(steps) < _FEWEST_COUNTER_STEPS or not moves_one_way:
        return False
    is_usual = np.isclose(steps, np.median(steps), rtol=_STEP_TOLERANCE, atol=0)
    if is_usual.mean() < _COUNTER_SHARE:
        return False
    # Skipped rows are scattered. A longer run of other steps than chance gives is a change of rate.
    longest_run = np.diff(np.flatnonzero(np.r_[True, is_usual, True])).max() - 1
    chance = len(steps) * (1 - is_usual.mean()) ** longest_run
    return bool(longest_run <= _LONGEST_SKIP or chance > _CHANCE_OF_RUN)
