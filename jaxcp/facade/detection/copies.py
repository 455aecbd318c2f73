"""Group the columns that move as one."""

import math

import numpy as np

from jaxcp.base.columns import standardise

_NEAR_COPY = 0.95  # the correlation of two columns' differences
_CAP_QUANTILE, _CAP_FACTOR = 0.9, 3  # steps are capped at this multiple of this quantile of their sizes
_CHANCE_OF_FALSE_COPY = 1e-3
_TINY_NORM = 1e-300
_COLUMNS_A_BLOCK = 512


def near_copies(values: np.ndarray) -> np.ndarray:
    """Each column's group. Differences show shared noise; levels would join any two that step together."""
    steps = np.diff(standardise(values)[0])
    steps = np.nan_to_num(steps)
    # Without the cap, one large step would make copies of unrelated columns.
    cap = _CAP_FACTOR * np.quantile(np.abs(steps), _CAP_QUANTILE, axis=1, keepdims=True)
    steps = np.where(cap > 0, np.clip(steps, -cap, cap), steps)
    steps -= steps.mean(1, keepdims=True)
    unit = (steps / np.maximum(np.linalg.norm(steps, axis=1, keepdims=True), _TINY_NORM)).astype(np.float32)
    degrees_of_freedom = max(unit.shape[1] - 2, 1)
    # The correlation that unrelated columns can reach. It is near 1 if there are few rows.
    by_chance = 1 - (_CHANCE_OF_FALSE_COPY / len(unit)) ** (2 / degrees_of_freedom)
    threshold = max(_NEAR_COPY, by_chance)
    blocks = np.array_split(unit, math.ceil(len(unit) / _COLUMNS_A_BLOCK))
    has_copy = np.concatenate([(np.abs(block @ unit.T) >= threshold).sum(1) > 1 for block in blocks])
    groups, count = np.full(len(unit), -1), 0
    for first in range(len(unit)):
        if groups[first] >= 0:
            continue
        reached = np.array([first])
        count += 1
        while len(reached):  # a chain of neighbours, as in a spectrum, is one group
            groups[reached] = count - 1
            if not has_copy[first]:
                break
            reached = np.flatnonzero((np.abs(unit[reached] @ unit.T) >= threshold).any(0) & (groups < 0))
    return groups
