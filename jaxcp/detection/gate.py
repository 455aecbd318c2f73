"""Call `change_test` on columns of any length with few compilations, and judge many columns together."""

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxcp.base import checks
from jaxcp.base.columns import standardise
from jaxcp.detection.change_test import change_test

LONGEST = 2**22
_LONGEST_TESTED = 2**17
_SHORTEST_PADDED = 128
_SERIES_A_CALL = 64
_MANY_SERIES = 512
_LONG_SERIES = 2**14
_LEADING_BITS = 4  # of a large problem's length are kept, so padding adds at most an eighth
_LONGEST_BATCHED = 4096
_POINTS_WORTH_RESAMPLING = 5 * 2**22
_FEWEST_DRAWS, _USUAL_DRAWS = 32, 256  # the resamples and the observed series
_TAIL_QUANTILE = 0.95
_NARROWEST_TAIL = 1e-3
_LEAST_ALPHA = checks.Rule("from 0.0001 to 0.5", lambda x: (x >= 1e-4) & (x <= 0.5))


class Gate(NamedTuple):
    """Each column's p-value, and its statistic and resamples on a scale that all columns share."""

    p_values: np.ndarray
    scores: np.ndarray  # [columns, 1 + resamples], the observed one first


def check_options(alpha: float, seed: int, n: int) -> None:
    """Refuse what the gate can't do, before any work."""
    _LEAST_ALPHA.check_scalar(alpha=alpha)
    checks.check_static_count(minimum=0, seed=seed)
    if n > LONGEST:
        raise ValueError(
            f"data must have at most {LONGEST:,} rows, got {n:,}; average it in blocks, or use segment"
        )


def _averaged(columns: np.ndarray) -> np.ndarray:
    """Very long columns as means of blocks. Only changes that last under three blocks are lost."""
    size = math.ceil(columns.shape[1] / _LONGEST_TESTED)
    if size == 1:
        return columns
    starts, seen = np.arange(0, columns.shape[1], size), columns == columns
    sums, counts = (np.add.reduceat(values, starts, 1) for values in (np.where(seen, columns, 0), 1.0 * seen))
    return sums / np.where(counts > 0, counts, np.nan)


def run_gate(columns: np.ndarray, alpha: float, seed: int) -> Gate:
    """Test each row of `columns[count, n]`."""
    columns = _averaged(columns)
    count, n = columns.shape
    # Lengths and widths are rounded up, so that a loop over many series compiles only a few programs.
    # Where the work dwarfs the compiling, they are rounded by less.
    is_large = n > _LONG_SERIES or count > _MANY_SERIES
    fine_step = 2 ** max(n.bit_length() - _LEADING_BITS, 0)
    next_power_of_two = 2 ** (n - 1).bit_length()
    step = fine_step if is_large else max(_SHORTEST_PADDED, next_power_of_two)
    length = math.ceil(n / step) * step
    width = 1 if count <= _SERIES_A_CALL // 2 or length > _LONGEST_BATCHED else _SERIES_A_CALL
    # Both are powers of two: the first rounded down, the second up.
    affordable = 2 ** (_POINTS_WORTH_RESAMPLING // (length * count)).bit_length() // 2
    needed_for_alpha = 2 ** math.ceil(math.log2(1 / alpha))
    resamples = max(min(_USUAL_DRAWS, affordable), _FEWEST_DRAWS, needed_for_alpha) - 1
    padded = np.full((math.ceil(count / width) * width, length), np.nan, np.float32)
    padded[:count, :n] = standardise(columns.astype(np.float64))[0]
    key = jax.random.key(seed)
    found = [
        change_test(key, rows, num_resamples=resamples) for rows in np.split(padded, len(padded) // width)
    ]
    values = np.concatenate([np.column_stack([part.statistic, part.resampled]) for part in found])[:count]
    p_values = np.concatenate([part.p_value for part in found])[:count]
    middle, upper = np.quantile(values, [0.5, _TAIL_QUANTILE], axis=1, keepdims=True)
    width_of_tail = (upper - middle + np.median(upper - middle)) / 2
    return Gate(p_values.astype(float), (values - middle) / np.maximum(width_of_tail, _NARROWEST_TAIL))


def joint_p_value(gate: Gate) -> float:
    """For a change in any column. A soft maximum heeds both one large change and many small ones."""
    if len(gate.p_values) == 1:
        return float(gate.p_values[0])
    totals = np.logaddexp.reduce(gate.scores, 0)
    return float(np.mean(totals >= totals[0]))


def family_wise(gate: Gate) -> np.ndarray:
    """The step-down max-T of Westfall and Young (1993), which costs nothing for a column's copies."""
    order = np.argsort(gate.scores[:, 0])
    ordered = gate.scores[order]
    reached = (np.maximum.accumulate(ordered, 0) >= ordered[:, :1]).mean(1)
    adjusted = np.maximum.accumulate(np.maximum(reached, gate.p_values[order])[::-1])[::-1]
    return adjusted[np.argsort(order)]


def false_discovery(gate: Gate) -> np.ndarray:
    """The adjustment of Benjamini and Hochberg (1995).

    Pooling all columns' resamples resolves the small p-values it needs.
    """
    pool = np.sort(gate.scores[:, 1:], None)
    pooled = (len(pool) - np.searchsorted(pool, gate.scores[:, 0]) + 1) / (len(pool) + 1)
    order = np.argsort(pooled)
    ranks = np.arange(1, len(order) + 1)
    scaled = pooled[order] * len(order) / ranks
    adjusted = np.minimum.accumulate(scaled[::-1])[::-1]
    return np.maximum(adjusted[np.argsort(order)], gate.p_values)
