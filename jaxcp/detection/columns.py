"""Call `find_changes` on the host's columns, of any length and number, with few compilations."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxcp.backend.devices import device_for
from jaxcp.base import checks
from jaxcp.detection.deciding import CHANNEL_FIELDS
from jaxcp.detection.find_changes import TIMED_FIELDS, find_changes

LONGEST = 2**22
_LONGEST_AS_IT_IS = 2**17
_SHORTEST_PADDED = 256
_LONG_SERIES = 2**12
_MANY_SERIES = 256
_SERIES_A_CALL = 64
_LEADING_BITS = 4  # of a large problem's length are kept, so padding adds at most an eighth
_PLAIN_EXPONENT = 40
_LARGEST = 1e37  # a larger value, which float32 might not hold, is a fill value all the same
_FIELDS_WITH_UNITS = "fitted", "season", "size", "size_low", "size_high", "incident", "sd", "missable_size"
_ALPHA = checks.Rule("from 0.0001 to 0.5", lambda x: (x >= 1e-4) & (x <= 0.5))

Period = Literal["auto"] | float | Sequence[float] | None
Noise = Literal["auto", "independent"]
HostChanges = Any
"""`Changes` whose fields are NumPy arrays."""


class Question(NamedTuple):
    """The options of `find_changes`. `time` and `weights` have an entry for each row."""

    time: np.ndarray
    weights: np.ndarray
    period: Period
    likely_periods: Sequence[float]
    noise: Noise
    alpha: float


def check_options(alpha: float, seed: int, noise: Noise, n: int) -> None:
    """Refuse what can't be done, before any work."""
    _ALPHA.check_scalar(alpha=alpha)
    checks.check_static_count(minimum=0, seed=seed)
    checks.check_choice(("auto", "independent"), noise=noise)
    if n > LONGEST:
        raise ValueError(
            f"data must have at most {LONGEST:,} rows, got {n:,}; average it in blocks, or use segment"
        )


def find_jointly(columns: np.ndarray, question: Question) -> HostChanges:
    """The changes that `columns[count, n]` share, as NumPy arrays."""
    return _find(columns, question, is_joint=True, is_large=False)


def find_in_each(columns: np.ndarray, question: Question, read: Callable[[int, HostChanges], None]) -> None:
    """Hand `read` each column's number and its own changes, so that they need not all be kept."""
    count, n = columns.shape
    width = _SERIES_A_CALL if count > _MANY_SERIES and n <= _LONG_SERIES else 1
    for first in range(0, count, width):
        if width == 1:  # the program of `detect`
            together = find_jointly(columns[first, None], question)
            read(first, together._replace(**{name: getattr(together, name)[0] for name in CHANNEL_FIELDS}))
            continue
        batch = np.full((width, n), np.nan)
        batch[: count - first] = columns[first : first + width]
        found = _find(batch, question, is_joint=False, is_large=True)
        for index in range(min(width, count - first)):
            read(first + index, found._make(part[index] for part in found))


def _find(columns: np.ndarray, question: Question, *, is_joint: bool, is_large: bool) -> HostChanges:
    n = columns.shape[1]
    if n > _LONGEST_AS_IT_IS:
        return _find_in_blocks(columns, question)
    if is_large or n > _LONG_SERIES:
        step = 2 ** max(n.bit_length() - _LEADING_BITS, 0)
    else:
        step = max(_SHORTEST_PADDED, 2 ** (n - 1).bit_length())

    def padded(values: np.ndarray) -> np.ndarray:
        return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -n % step)], constant_values=np.nan)

    options = question._replace(time=padded(question.time), weights=padded(question.weights))._asdict()
    units = _units(columns)
    with np.errstate(over="ignore"):
        scaled = np.clip(columns / units[:, None], -_LARGEST, _LARGEST)
    with device_for(columns.size):
        found = jax.device_get(find_changes(jax.random.key(0), padded(scaled), channels=is_joint, **options))
    found = found._replace(**{name: getattr(found, name)[..., :n] for name in TIMED_FIELDS})
    if (units == 1).all():
        return found
    return found._replace(**{name: (getattr(found, name).T * units).T for name in _FIELDS_WITH_UNITS})


def _units(columns: np.ndarray) -> np.ndarray:
    """A power of two for each column whose usual size is near the ends of float32's range, and else 1."""
    is_counted = np.isfinite(columns) & (columns != 0)
    _, exponents = np.frexp(columns)
    usual = np.ma.median(np.ma.masked_where(~is_counted, exponents), 1).filled(0).astype(int)
    return np.ldexp(1.0, np.where(abs(usual) > _PLAIN_EXPONENT, usual - 1, 0))


def _find_in_blocks(columns: np.ndarray, question: Question) -> HostChanges:
    """Analyse the means of blocks of rows, then place each step and spike among the rows themselves."""
    n = columns.shape[1]
    size = math.ceil(n / _LONGEST_AS_IT_IS)
    starts = np.arange(0, n, size)
    weights = np.where(columns == columns, np.nan_to_num(question.weights), 0)
    totals, block_weights = (
        np.add.reduceat(part, starts, 1) for part in (np.nan_to_num(columns) * weights, weights)
    )

    def in_blocks(periods: float | Sequence[float]) -> list[float]:
        return [period / size for period in np.ravel(periods).tolist() if period >= 2 * size]

    period = question.period
    coarse = question._replace(
        time=question.time[starts],
        weights=block_weights,
        period=period if period is None or isinstance(period, str) else in_blocks(period),
        likely_periods=in_blocks(question.likely_periods),
    )
    found = find_jointly(totals / np.where(block_weights > 0, block_weights, np.nan), coarse)
    by_row = {name: np.repeat(getattr(found, name), size, -1)[..., :n] for name in TIMED_FIELDS}
    residual = np.nan_to_num((columns - by_row["fitted"] - by_row["season"]) / found.sd[:, None].clip(1e-30))

    # Of the copies of each block's marks, one row keeps them.
    keeps = np.arange(n) % size == 0
    for block in np.flatnonzero(found.is_change):
        start, rows = starts[block], slice(starts[block - 1], starts[block] + size)
        before, after = (found.fitted[:, at, None] for at in (block - 1, block))
        values = columns[:, rows] - by_row["season"][:, rows]
        prefers_before = ((values - after) ** 2 - (values - before) ** 2) / found.sd[:, None].clip(1e-30) ** 2
        row = rows.start + 1 + np.nan_to_num(prefers_before).sum(0).cumsum()[:-1].argmax()
        keeps[start], keeps[row] = False, True
        for name in ("is_change", "size", "size_low", "size_high", "moved"):
            by_row[name][..., row] = getattr(found, name)[..., block]
        by_row["earliest"][row] = min(row, starts[found.earliest[block] - 1] + 1)
        by_row["latest"][row] = min(starts[found.latest[block]] + size, n) - 1
        by_row["fitted"][:, rows] = np.where(np.arange(n)[rows] < row, before, after)
    for name in ("is_change", "moved", "is_spread_change"):
        by_row[name] &= keeps
    farthest = np.repeat(np.maximum.reduceat(abs(residual), starts, 1), size, 1)[:, :n]
    by_row["is_outlier"] &= abs(residual) == farthest
    by_row["fitted"][np.isnan(columns)] = np.nan
    return found._replace(periods=found.periods * size, sd=found.sd * math.sqrt(size), **by_row)
