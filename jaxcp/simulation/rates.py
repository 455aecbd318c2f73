"""Thresholds and detection rates from streams of outcomes, with their joint sampling error."""

import bisect
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxcp.base.types import AnyArray, Numbers
from jaxcp.simulation.calibration import rank_sd, tail_ranks
from jaxcp.simulation.checkpoint import Outcomes, Totals

RATES = "fpr", "power", "power_anywhere"
LOCATED = "power", "f1", "covering"  # the scores that depend on where changes were found
METRICS = *RATES, "f1", "covering"
NUM_LEVELS = 3


class Thresholds(NamedTuple):
    """One threshold for each detector; NaN for one that keeps its own decision."""

    levels: np.ndarray  # [3, detectors]: a higher value, the threshold and a lower value
    std_error: np.ndarray
    rate_gap: np.ndarray  # the share of nulls between the outer levels
    covariance: np.ndarray  # [detectors, detectors], of the thresholds' true false-positive rates

    @classmethod
    def unset(cls, count: int) -> "Thresholds":
        return cls(
            np.full((NUM_LEVELS, count), np.nan),
            np.full(count, np.nan),
            np.ones(count),
            np.zeros((count, count)),
        )


class ReadOff(NamedTuple):
    """All that the thresholds need of the tails."""

    levels: Numbers
    overlaps: Numbers  # for each pair of detectors, how many nulls reach the thresholds of both


def tail_size(alpha: float, num_nulls: int) -> int:
    """How many of the largest null statistics can affect a threshold or its error."""
    return min(int(tail_ranks(alpha, num_nulls)[2]) + 1, num_nulls)


def store_tail(totals: Totals, values: np.ndarray, indices: np.ndarray) -> None:
    """Replace the tails by these, `[detectors, tail_size]` in falling order."""
    used = np.array([bisect.bisect_left(own, np.inf, key=np.negative) for own in values])
    totals.update(values=values, indices=indices, floor=values[:, -1].astype(float), used=used)


def _make_room(totals: Totals, num_slots: int) -> None:
    for name, empty in (("values", -np.inf), ("indices", -1)):
        if num_lacking := num_slots - totals[name].shape[1]:
            totals[name] = np.pad(totals[name], [(0, 0), (0, num_lacking)], constant_values=empty)


def absorb_tail(alpha: float, num_nulls: int, totals: Totals, outcomes: Outcomes, first: int) -> None:
    """Keep each detector's largest null statistics and their indices; the rest can't affect a threshold."""
    statistics = np.where(outcomes["valid"], outcomes["statistic"], np.nan).T
    needed = tail_size(alpha, num_nulls)
    if not totals:
        shape = len(statistics), 1
        store_tail(totals, np.full(shape, -np.inf, statistics.dtype), np.full(shape, -1, np.int32))
    for name in ReadOff._fields:  # a device's, which these nulls outdate
        totals.pop(name, None)
    _make_room(totals, 2 * needed)  # so that the tails are seldom pruned
    add_counts(totals, {"count": (statistics == statistics).sum(1)})
    for detector, fresh in enumerate(statistics):
        (rising,) = np.nonzero(fresh > totals["floor"][detector])
        values, indices, used = fresh[rising], first + rising, totals["used"][detector]
        if used + len(values) > 2 * needed:
            values = np.concatenate([totals["values"][detector, :used], values])
            indices = np.concatenate([totals["indices"][detector, :used], indices])
            top = np.argpartition(values, -needed)[-needed:]
            values, indices, used = values[top], indices[top], 0
            totals["floor"][detector], totals["values"][detector] = values.min(), -np.inf
        totals["values"][detector, used : used + len(values)] = values
        totals["indices"][detector, used : used + len(values)] = indices
        totals["used"][detector] = used + len(values)


def _ranks(alpha: float, counts: np.ndarray) -> np.ndarray:
    return np.array([tail_ranks(alpha, count) for count in counts.tolist()], "int32").T


def level_ranks(alpha: float, counts: np.ndarray) -> np.ndarray:
    """`[levels, detectors]`, from the top with 1 first, among each detector's count of valid nulls."""
    return np.clip(_ranks(alpha, counts), 1, np.maximum(counts, 1)).astype("int32")


def _read_off(totals: Totals, alpha: float) -> ReadOff:
    """On the host, unless a device has done it."""
    if "overlaps" in totals:
        return ReadOff(*(totals[name] for name in ReadOff._fields))
    ranks, values = level_ranks(alpha, totals["count"]), totals["values"]
    levels = np.take_along_axis(np.sort(values), -ranks.T, 1).T
    exceeding = [indices[own >= level] for indices, own, level in zip(totals["indices"], values, levels[1])]
    overlaps = np.diag([len(indices) for indices in exceeding])
    for (a, of_a), (b, of_b) in itertools.combinations(enumerate(exceeding), 2):
        overlaps[a, b] = overlaps[b, a] = len(np.intersect1d(of_a, of_b, assume_unique=True))
    return ReadOff(levels, overlaps)


def thresholds_from(totals: Totals, alpha: float, is_calibrated: np.ndarray) -> Thresholds:
    """From the kept tails."""
    levels, overlaps = map(np.asarray, _read_off(totals, alpha))
    is_set = is_calibrated & (_ranks(alpha, totals["count"])[1] >= 1)
    counts, ranks = np.maximum(totals["count"], 1), level_ranks(alpha, totals["count"])
    high, _, low = levels = np.where(is_set, levels, np.nan)
    rate_gap = np.where(is_set, np.maximum(ranks[2] - ranks[0], 1) / counts, 1)
    std_error = (
        (high - low) / rate_gap * np.array([rank_sd(alpha, count) for count in counts.tolist()]) / counts
    )

    # A threshold that ties with both its neighbours does not vary.
    overlaps = overlaps * np.outer(high > low, high > low)
    sizes, larger = np.diag(overlaps), np.maximum.outer(counts, counts)
    covariance = (overlaps / larger - np.outer(sizes, sizes) / larger**2) / larger
    return Thresholds(levels.astype(float), std_error, rate_gap, covariance)


def count_hits(name: str, hits: AnyArray, valid: AnyArray) -> dict[str, AnyArray]:
    """The sums of `hits[reps, levels, detectors]`, with the cross-products that pairing needs.

    A hit may be a share, or NaN if there was nothing to hit.
    """
    xp, valid = hits.__array_namespace__(), valid & (hits[:, 1] == hits[:, 1])
    hits = xp.where(valid[:, None], hits, False).astype(np.float64)
    both = xp.concatenate([hits[:, 1], valid.astype(np.float64)], axis=1)
    return {f"{name}/products": both.T @ both, f"{name}/hits": hits.sum(0)}


def add_counts(totals: Totals, counts: Mapping[str, Numbers]) -> None:
    """Add a chunk's counts to the totals."""
    for name, count in counts.items():
        totals[name] = totals.get(name, 0) + np.asarray(count)


def rates_from(totals: Totals, name: str, thresholds: Thresholds) -> tuple[np.ndarray, np.ndarray]:
    """Each detector's rate among its valid series, and the covariance of those rates.

    The covariance adds two independent parts: the series that were scored, and, by the delta method, the
    nulls that set the thresholds.
    """
    products, hits = totals[f"{name}/products"], totals[f"{name}/hits"]
    size = hits.shape[1]
    valid = np.diag(products)[size:]
    high, rate, low = hits / np.maximum(valid, 1)
    residual = np.concatenate([np.eye(size), -np.diag(rate)]) / np.maximum(valid, 1)
    slope = (low - high) / thresholds.rate_gap
    covariance = residual.T @ products @ residual + np.outer(slope, slope) * thresholds.covariance
    return np.where(valid > 0, rate, np.nan), covariance
