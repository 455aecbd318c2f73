"""Changepoints as lists, and scores of found ones against true ones."""

import bisect
import math
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

import numpy as np

from jaxcp.base import checks


def locations(mask: Any) -> list[Any]:
    """The indices at which a mask `[..., n]` is true, as plain lists nested like the batch."""
    mask = np.asarray(mask)
    if mask.ndim == 0 or mask.dtype != bool:
        raise ValueError(
            f"mask must be a boolean array [..., n], such as .is_change; got {mask.dtype}{list(mask.shape)}"
        )
    return np.flatnonzero(mask).tolist() if mask.ndim == 1 else [locations(row) for row in mask]


def f1_score(true: Any, found: Iterable[int], *, margin: int = 5) -> float:
    """The F1 score of van den Burg and Williams (2020): a found change within `margin` matches one true one.

    Index 0 counts as a change in both, so two empty sets score 1. `true` may be a list or dict of several
    annotators' changes: precision is then against their union, and recall is their mean.
    """
    checks.NON_NEGATIVE.check_scalar(margin=margin)
    marked, guesses = [{0, *changes} for changes in _annotations(true)], {0, *_changes(found, "found")}

    def matches(targets: set[int]) -> int:
        unused = set(guesses)
        for target in sorted(targets):
            if near := [(abs(guess - target), guess) for guess in unused if abs(guess - target) <= margin]:
                unused.remove(min(near)[1])
        return len(guesses) - len(unused)

    precision = matches(set().union(*marked)) / len(guesses)
    recall = fmean(matches(targets) / len(targets) for targets in marked)
    return 2 * precision * recall / (precision + recall)


def covering(true: Any, found: Iterable[int], n: int) -> float:
    """How well the found segments cover the true ones, from 0 to 1; the mean, for several annotators.

    A series with no change is one segment, so two empty sets score 1.
    """
    checks.check_static_count(n=n)

    def bounds(changes: list[int]) -> np.ndarray:
        if changes and changes[-1] > n:
            raise ValueError(f"n must be at least the last change, {changes[-1]}; got {n}")
        return np.unique([0, *changes, n])

    guessed, scores = bounds(_changes(found, "found")), []
    for marked in map(bounds, _annotations(true)):
        pieces = np.union1d(marked, guessed)
        owner, guess = (np.searchsorted(edges, pieces[:-1], "right") - 1 for edges in (marked, guessed))
        shared, best = np.diff(pieces), np.zeros(len(marked) - 1)
        np.maximum.at(best, owner, shared / (np.diff(marked)[owner] + np.diff(guessed)[guess] - shared))
        scores.append(float(best @ np.diff(marked) / n))
    return fmean(scores)


def hausdorff(true: Iterable[int], found: Iterable[int]) -> float:
    """The largest distance from a change in either set to the other set: 0 if both are empty, inf if one is."""
    a, b = np.array(_changes(true, "true")), np.array(_changes(found, "found"))
    if not len(a) or not len(b):
        return 0.0 if len(a) == len(b) else math.inf
    distances = np.abs(a[:, None] - b)
    return float(max(distances.min(0).max(), distances.min(1).max()))


def detection_delay(true: Iterable[int], alarms: Iterable[int]) -> list[float]:
    """For each true change, the points until the first alarm at or after it; inf if the next change comes first."""
    changes, times = _changes(true, "true"), [*_changes(alarms, "alarms"), math.inf]
    firsts = (times[bisect.bisect_left(times, change)] for change in changes)
    return [
        float(at - change) if at < end else math.inf
        for at, change, end in zip(firsts, changes, [*changes[1:], math.inf])
    ]


def _changes(changes: Any, name: str) -> list[int]:
    """Sorted indices, from indices or from a mask."""
    array = np.asarray(changes if hasattr(changes, "ndim") else list(changes))
    if array.dtype == bool and array.ndim == 1:
        return locations(array)
    if array.ndim != 1 or (array.size and (array.dtype.kind not in "iu" or array.min() < 0)):
        raise ValueError(f"{name} must be a list of indices or a mask of one series, got {changes!r}")
    return np.unique(array).astype(int).tolist()


def _annotations(true: Any) -> list[list[int]]:
    if hasattr(true, "ndim"):
        return [_changes(true, "true")]
    entries = list(true.values() if isinstance(true, Mapping) else true)
    return [
        _changes(changes, "true")
        for changes in (entries if entries and isinstance(entries[0], Iterable) else [entries])
    ]
