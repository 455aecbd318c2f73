"""For a very long series: analyse the means of blocks of rows, then place each step and spike among the rows."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from jaxcp.detection.find_changes import TIMED_FIELDS
from jaxcp.detection.questions import HostChanges, Question

_FIELDS_AT_CHANGES = "is_change", "size", "size_low", "size_high", "moved"


def find_in_blocks(
    find: Callable[[np.ndarray, Question], HostChanges], columns: np.ndarray, question: Question, size: int
) -> HostChanges:
    """What `find` makes of `columns[count, n]` in blocks of `size` rows, by row."""
    n = columns.shape[1]
    by_block = find(*_averaged(columns, question, size))
    repeated = {name: np.repeat(getattr(by_block, name), size, -1)[..., :n] for name in TIMED_FIELDS}
    found = by_block._replace(periods=by_block.periods * size, sd=by_block.sd * math.sqrt(size), **repeated)

    adjusted = columns - found.season
    found.is_outlier[:] &= _is_farthest_of_block(adjusted - found.fitted, size)
    found.is_spread_change[:] &= np.arange(n) % size == 0
    for name in _FIELDS_AT_CHANGES:
        getattr(found, name).fill(0)
    found.earliest[:] = found.latest[:] = -1
    for block in np.flatnonzero(by_block.is_change).tolist():
        _place_change(found, by_block, adjusted, block, size)
    found.fitted[np.isnan(columns)] = np.nan
    return found


def _averaged(columns: np.ndarray, question: Question, size: int) -> tuple[np.ndarray, Question]:
    starts = np.arange(0, columns.shape[1], size)
    weights = np.where(columns == columns, np.nan_to_num(question.weights), 0)
    totals = np.add.reduceat(np.nan_to_num(columns) * weights, starts, 1)
    block_weights = np.add.reduceat(weights, starts, 1)

    def in_blocks(periods: float | Sequence[float]) -> list[float]:
        return [period / size for period in np.ravel(periods).tolist() if period >= 2 * size]

    period = question.period
    coarse = question._replace(
        time=question.time[starts],
        weights=block_weights,
        period=period if period is None or isinstance(period, str) else in_blocks(period),
        likely_periods=in_blocks(question.likely_periods),
    )
    return totals / np.where(block_weights > 0, block_weights, np.nan), coarse


def _is_farthest_of_block(residual: np.ndarray, size: int) -> np.ndarray:
    distance, n = np.nan_to_num(abs(residual)), residual.shape[1]
    farthest = np.maximum.reduceat(distance, np.arange(0, n, size), 1)
    return distance == np.repeat(farthest, size, 1)[:, :n]


def _place_change(
    found: HostChanges, by_block: HostChanges, adjusted: np.ndarray, block: int, size: int
) -> None:
    """Write it into `found`, at the row of this block or the one before that best parts the two levels."""
    n = adjusted.shape[1]
    rows = np.arange((block - 1) * size, min((block + 1) * size, n))
    before, after = by_block.fitted[:, block - 1, None], by_block.fitted[:, block, None]
    values, sd = adjusted[:, rows], by_block.sd[:, None]
    prefers_before = ((values - after) / sd) ** 2 - ((values - before) / sd) ** 2
    row = rows[1 + np.nansum(prefers_before, 0).cumsum()[:-1].argmax()]

    for name in _FIELDS_AT_CHANGES:
        getattr(found, name)[..., row] = getattr(by_block, name)[..., block]
    found.earliest[row] = min(row, (by_block.earliest[block] - 1) * size + 1)
    found.latest[row] = min((by_block.latest[block] + 1) * size, n) - 1
    found.fitted[:, rows] = np.where(rows < row, before, after)
