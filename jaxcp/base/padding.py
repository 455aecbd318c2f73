"""Batches of series of unequal length."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import ArrayLike

from jaxcp.base import checks


def pad(series: Iterable[ArrayLike]) -> np.ndarray:
    """Stack series of unequal length into one batch, with NaN after each one's end.

    Args:
        series: Each is `[n]`, or `[channels, n]` with the same channels.

    Returns:
        A NumPy array. It is float64 unless every series is float32, so that no digit is lost.
    """
    if checks.is_table(series) or isinstance(series, str | dict):
        raise ValueError(f"series must be a list of series, got {type(series).__name__}")
    rows = [np.asarray(checks.series_of_numbers(row, f"series[{i}]")) for i, row in enumerate(series)]
    leading = rows[0].shape[:-1] if rows else ()
    dtype = np.float32 if all(row.dtype == np.float32 for row in rows) else np.float64
    batch = np.full((len(rows), *leading, max((row.shape[-1] for row in rows), default=0)), np.nan, dtype)
    for index, row in enumerate(rows):
        if row.shape[:-1] != leading:
            raise ValueError(
                f"series must differ only in length, with time last: series[0] has shape {rows[0].shape} "
                f"and series[{index}] has {row.shape}"
            )
        batch[index, ..., : row.shape[-1]] = row
    return batch
