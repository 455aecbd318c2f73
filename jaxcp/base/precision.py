"""Bring float64 and integer series into float32 without losing what moves in them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcp.base import checks
from jaxcp.base.types import Numbers

FLOAT64_ROUND_OFF = 1e-13  # relative; a few hundred float64 spacings, as sums and 15-digit exports leave
_FINE_MOVE = 2.0**-10  # of the level; float32 keeps about four digits of such a move
_PROBED_PAIRS = 5
_LOW_BITS = 8  # a 32-bit integer without them fits a float32


class Centred(NamedTuple):
    """Series less a level of their own."""

    values: Array
    level: Numbers | None  # one for each series, in the input's precision; None if nothing was taken off


def centred(values: object, name: str = "y", *, shared_axes: int = 0) -> Centred:
    """For a function that no level affects: take it off each series that sits far from zero.

    The series along the first `shared_axes` axes get one level.
    """
    series = checks.series_of_numbers(values, name)
    if not series.size or not _may_lose_digits(series):
        return Centred(checks.as_floats(series, name), None)
    if isinstance(series, Array):
        return Centred(*_centred_integers(series, shared_axes))
    rows = series.reshape(-1, series.shape[-1])
    (suspects,) = np.nonzero(_moves_finely(rows))
    if series.dtype.kind == "f":
        suspects = suspects[_is_worth_centring(rows[suspects])]
    if not len(suspects):
        return Centred(checks.as_floats(series, name), None)
    level = np.zeros(series.shape[:-1], series.dtype)
    level.flat[suspects] = _middle_values(rows[suspects])
    if shared_axes:
        by_series = level.reshape(-1, *level.shape[shared_axes:])
        level = np.sort(by_series, 0)[len(by_series) // 2, ...]
    return Centred(checks.as_floats(_difference(series, level[..., None]), name), level.astype(np.float64))


def uncentred(values: object, name: str = "y") -> Array:
    """For any other function: a series that float32 would flatten becomes infinite, and so not valid."""
    series = checks.series_of_numbers(values, name)
    floats = checks.as_floats(series, name)
    if isinstance(series, Array) or not series.size or not _may_lose_digits(series):
        return floats
    rows = series.reshape(-1, series.shape[-1])
    is_flattened = _moves_finely(rows)
    suspects = rows[is_flattened].astype(np.float64)
    with np.errstate(all="ignore"):
        moves = np.abs(np.diff(suspects)) > FLOAT64_ROUND_OFF * np.abs(suspects[:, 1:])
        is_erased = moves & (np.diff(suspects.astype(floats.dtype)) == 0)
    is_flattened[is_flattened] = 2 * is_erased.sum(-1) > np.isfinite(suspects).sum(-1)
    if not is_flattened.any():
        return floats
    return checks.as_floats(np.where(is_flattened.reshape(*series.shape[:-1], 1), np.inf, series), name)


def added(value: Numbers | float, by: Numbers) -> Numbers:
    """`value + by`, in float64 where both are on the host or can be brought there."""
    if not any(isinstance(term, jax.core.Tracer) for term in (value, by)):
        return np.asarray(value, np.float64) + np.asarray(by, np.float64)
    if isinstance(by, Array):
        return value + by
    rounded = np.asarray(by, jnp.result_type(float))
    return (value + rounded) + (by - rounded)


def as_two_floats(integers: Array) -> tuple[Array, Array]:
    """32-bit integers as a large part and a small one, each of which is exact as a float."""
    small = integers & (2**_LOW_BITS - 1) if integers.dtype.itemsize > 1 else integers
    return (integers - small).astype(float), small.astype(float)


def _may_lose_digits(series: Numbers) -> bool:
    if isinstance(series, Array):
        return series.dtype.kind in "iu" and series.dtype.itemsize == 4 == jnp.result_type(float).itemsize
    if series.dtype.kind == "f":
        return series.dtype.itemsize > jnp.result_type(float).itemsize
    return series.dtype.itemsize >= 4


def _moves_finely(rows: np.ndarray) -> np.ndarray:
    """Whether neighbours are close, for their size. It looks at a few pairs, since most input is plain."""
    last = rows.shape[-1] - 1
    at = np.linspace(0, max(last - 1, 0), _PROBED_PAIRS).astype(int)
    first, second = (rows[:, index].astype(np.float64) for index in (at, np.minimum(at + 1, last)))
    with np.errstate(all="ignore"):
        move, size = np.abs(second - first), np.abs(first)
        is_small_count = (move == 0) & (size < 1 / _FINE_MOVE) & (first == np.round(first))
        is_plain = is_small_count | (move > _FINE_MOVE * size)
    return 2 * is_plain.sum(-1) <= (move == move).sum(-1)


def _is_worth_centring(rows: np.ndarray) -> np.ndarray:
    """Centring must not pass round-off for data: neither float64's, nor that of an earlier float32."""
    with np.errstate(all="ignore"):
        low, high = np.fmin.reduce(rows, -1), np.fmax.reduce(rows, -1)
        exceeds_round_off = high - low > FLOAT64_ROUND_OFF * np.maximum(-low, high)
        fits_float32 = ((rows.astype(np.float32) == rows) | (rows != rows)).all(-1)
    return np.isfinite(low) & ((low == high) | (exceeds_round_off & ~fits_float32))


def _middle_values(rows: np.ndarray) -> np.ndarray:
    """The lower median of each row's observed values."""
    middle = ((rows == rows).sum(-1, keepdims=True) - 1) // 2
    return np.take_along_axis(np.sort(rows), middle, -1)[:, 0]


def _difference(series: np.ndarray, level: np.ndarray) -> np.ndarray:
    if series.dtype.kind == "f":
        return series - level
    # Unsigned integers hold any distance between two integers, and float64 may hold neither of the two.
    larger, smaller = (extreme(series, level).astype(np.uint64) for extreme in (np.maximum, np.minimum))
    return np.where(series < level, -1.0, 1.0) * (larger - smaller)


def _centred_integers(series: Array, shared_axes: int) -> tuple[Array, Array]:
    """The same for 32-bit integers on a device."""
    high, low = as_two_floats(series)
    first, middle, last = high[..., 0], high[..., series.shape[-1] // 2], high[..., -1]
    level = jnp.clip(middle, jnp.minimum(first, last), jnp.maximum(first, last))[(0,) * shared_axes]
    level = jnp.where(abs(level) > 1 / _FINE_MOVE, level, 0)
    return (high - level[..., None]) + low, level
