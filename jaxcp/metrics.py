"""Changepoints as lists, and scores of found ones against true ones."""

import bisect
import math
from collections.abc import Hashable, Iterable, Mapping
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxcp.base import checks

Annotations = Iterable[int] | Iterable[Iterable[int]] | Mapping[Hashable, Iterable[int]]
"""One set of changes, as indices or a mask; or a list or dict with one set for each annotator."""

NestedIndices = list[Any]
"""Lists of indices, nested as deep as a batch has axes."""


def locations(mask: ArrayLike) -> NestedIndices:
    """The indices at which a mask `[..., n]` is true, as plain lists nested like the batch."""
    mask = np.asarray(mask)
    if mask.ndim == 0 or mask.dtype != bool:
        raise ValueError(
            f"mask must be a boolean array [..., n], such as .is_change; got {mask.dtype}{list(mask.shape)}"
        )
    return np.flatnonzero(mask).tolist() if mask.ndim == 1 else [locations(row) for row in mask]


def f1_score(true: Annotations, found: Iterable[int], *, margin: int = 5) -> float:
    """The F1 score of van den Burg and Williams (2020): a found change within `margin` matches one true one.

    Index 0 counts as a change in both, so two empty sets score 1. `true` may be a list or dict of several
    annotators' changes: precision is then against their union, and recall is their mean.
    """
    checks.NON_NEGATIVE.check_scalar(margin=margin)
    marked = [{0, *changes} for changes in _annotations(true)]
    guesses = {0, *_changes(found, "found")}

    def matches(targets: set[int]) -> int:
        unused = set(guesses)
        for target in sorted(targets):
            if near := [(abs(guess - target), guess) for guess in unused if abs(guess - target) <= margin]:
                _, nearest = min(near)
                unused.remove(nearest)
        return len(guesses) - len(unused)

    precision = matches(set().union(*marked)) / len(guesses)
    recall = fmean(matches(targets) / len(targets) for targets in marked)
    return 2 * precision * recall / (precision + recall)


def covering(true: Annotations, found: Iterable[int], n: int) -> float:
    """How well the found segments cover the true ones, from 0 to 1; the mean, for several annotators.

    It is the covering of Arbeláez and others (2011), as van den Burg and Williams (2020) apply it to changes.
    A series with no change is one segment, so two empty sets score 1.
    """
    checks.check_static_count(n=n)

    def bounds(changes: list[int]) -> np.ndarray:
        if changes and changes[-1] > n:
            raise ValueError(f"n must be at least the last change, {changes[-1]}; got {n}")
        return np.unique([0, *changes, n])

    guessed = bounds(_changes(found, "found"))
    scores = []
    for marked in map(bounds, _annotations(true)):
        # Cut at both sets of edges, each piece is the intersection of one true segment and one found one.
        pieces = np.union1d(marked, guessed)
        owner, guess = (np.searchsorted(edges, pieces[:-1], "right") - 1 for edges in (marked, guessed))
        true_sizes, shared = np.diff(marked), np.diff(pieces)
        union = true_sizes[owner] + np.diff(guessed)[guess] - shared
        best_jaccard = np.zeros(len(true_sizes))
        np.maximum.at(best_jaccard, owner, shared / union)
        scores.append(float(best_jaccard @ true_sizes / n))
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
    changes = _changes(true, "true")
    times = [*_changes(alarms, "alarms"), math.inf]
    delays = []
    for change, next_change in zip(changes, [*changes[1:], math.inf]):
        first_alarm = times[bisect.bisect_left(times, change)]
        delays.append(float(first_alarm - change) if first_alarm < next_change else math.inf)
    return delays


def _changes(changes: Iterable[object], name: str) -> list[int]:
    """Sorted indices, from indices or from a mask."""
    array = np.asarray(changes if hasattr(changes, "ndim") else list(changes))
    if array.dtype == bool and array.ndim == 1:
        return locations(array)
    if array.ndim != 1 or (array.size and (array.dtype.kind not in "iu" or array.min() < 0)):
        raise ValueError(f"{name} must be a list of indices or a mask of one series, got {changes!r}")
    return np.unique(array).astype(int).tolist()


def _annotations(true: Annotations) -> list[list[int]]:
    if hasattr(true, "ndim"):
        return [_changes(true, "true")]
    entries: NestedIndices = list(true.values() if isinstance(true, Mapping) else true)
    has_annotators = bool(entries) and isinstance(entries[0], Iterable)
    by_annotator: list[NestedIndices] = entries if has_annotators else [entries]
    return [_changes(changes, "true") for changes in by_annotator]
