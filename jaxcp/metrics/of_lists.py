"""The scores of one series on the host, from sorted lists of indices."""

import bisect
import math
from collections.abc import Hashable, Iterable, Mapping
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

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


def as_indices(changes: Iterable[object], name: str) -> list[int]:
    """Sorted indices, from indices or from a mask."""
    array = np.asarray(changes if hasattr(changes, "ndim") else list(changes))
    if array.dtype == bool and array.ndim == 1:
        return locations(array)
    if array.ndim != 1 or (array.size and (array.dtype.kind not in "iu" or array.min() < 0)):
        raise ValueError(f"{name} must be a list of indices or a mask of one series, got {changes!r}")
    return np.unique(array).astype(int).tolist()


def by_annotator(true: Annotations, name: str = "true") -> list[list[int]]:
    """`as_indices` for each annotator, of whom there may be just one."""
    if hasattr(true, "ndim"):
        return [as_indices(true, name)]
    entries: NestedIndices = list(true.values() if isinstance(true, Mapping) else true)
    has_annotators = bool(entries) and isinstance(entries[0], Iterable)
    return [as_indices(changes, name) for changes in (entries if has_annotators else [entries])]


def f1_score(annotations: list[list[int]], found: list[int], margin: float) -> float:
    marked = [{0, *changes} for changes in annotations]
    guesses = sorted({0, *found})

    def num_matched(targets: set[int]) -> int:
        behind, ahead = [-math.inf], [math.inf, *reversed(guesses)]  # unused guesses, the nearest last
        count = 0
        for target in sorted(targets):
            while ahead[-1] <= target:
                behind.append(ahead.pop())
            nearer = behind if target - behind[-1] <= ahead[-1] - target else ahead
            if abs(nearer[-1] - target) <= margin:
                nearer.pop()
                count += 1
        return count

    precision = num_matched(set().union(*marked)) / len(guesses)
    recall = fmean(num_matched(targets) / len(targets) for targets in marked)
    return 2 * precision * recall / (precision + recall)


def covering(annotations: list[list[int]], found: list[int], n: int) -> float:
    def bounds(changes: list[int]) -> np.ndarray:
        if changes and changes[-1] > n:
            raise ValueError(f"n must be at least the last change, {changes[-1]}; got {n}")
        return np.unique([0, *changes, n])

    guessed = bounds(found)
    scores = []
    for marked in map(bounds, annotations):
        # Cut at both sets of edges, each piece is the intersection of one true segment and one found one.
        pieces = np.union1d(marked, guessed)
        owner, guess = (np.searchsorted(edges, pieces[:-1], "right") - 1 for edges in (marked, guessed))
        true_sizes, shared = np.diff(marked), np.diff(pieces)
        union = true_sizes[owner] + np.diff(guessed)[guess] - shared
        best_jaccard = np.zeros(len(true_sizes))
        np.maximum.at(best_jaccard, owner, shared / union)
        scores.append(float(best_jaccard @ true_sizes / n))
    return fmean(scores)


def hausdorff(true: list[int], found: list[int]) -> float:
    def farthest(changes: list[int], others: list[int]) -> float:
        fenced = np.array([-math.inf, *others, math.inf])
        after = np.searchsorted(fenced, changes)
        return float(np.minimum(changes - fenced[after - 1], fenced[after] - changes).max(initial=0))

    return max(farthest(true, found), farthest(found, true))


def detection_delay(changes: list[int], alarms: list[int]) -> list[float]:
    times = [*alarms, math.inf]
    delays = []
    for change, next_change in zip(changes, [*changes[1:], math.inf]):
        first_alarm = times[bisect.bisect_left(times, change)]
        delays.append(float(first_alarm - change) if first_alarm < next_change else math.inf)
    return delays
