"""Choose the levels, lines or trend that describe a series which has passed the gate.

This runs once, on one series of a known length, so it is NumPy in float64: there is nothing to compile.
"""

import bisect
import itertools
import math
from typing import NamedTuple

import numpy as np

from jaxcp.detection.evidence import CHANGE_PENALTY, HIGHEST_PHI

_MIN_SIZE = {False: 3, True: 5}  # of a level, and of a line
_LINE_PENALTY = 3.5  # times log(n), for a change of both level and slope
_STEEP = 3.0  # in noise sds; a trend that rises less can't be told from a step, and is taken for one
# These two were tuned on the Turing Change Point Dataset.
_SMOOTH = 0.1
_COARSE_SHARE = 0.08
_SLOPE_DISCOUNT = 0.6  # of a parameter; one slope is cheaper than a step, which must also be placed
_GENTLE_TREND_SURCHARGE = 5  # in -2 log likelihood, over a step's cost
_MOST_CHANGES = 20_000
_LONG = 10**5  # from here on, changes are refined once rather than at every step
_VARIANCE_FLOOR = 1e-14  # keeps the log of a perfect fit finite
_FINE_DECAY, _COARSE_DECAY = 1.5, 2  # the ratio of the lengths of seeded intervals, from layer to layer
_COARSE_DECAY_FROM = 10**4
_LEAST_GAIN_SHARE = 1 / 4  # of the penalty; weaker splits are not proposed
_COUNT_RATIO, _NUM_COUNTS = 1.2, 60  # the numbers of changes that are tried grow geometrically
_NUM_POLISHED = 3
_DROPPED_ONE_IN = 8  # how many of the changes to try dropping at once, at first
_MOVE_CAP, _MOVE_SLACK = 3, 1e-9  # times the median move, less the slack


class Coefficients(NamedTuple):
    """Of each segment and channel."""

    mean: np.ndarray
    slope: np.ndarray
    explained: np.ndarray
    """The sum of squares that the mean and slope account for."""


class Fit(NamedTuple):
    """A piecewise fit, with the AR(1) noise that it leaves in each channel."""

    changes: list[int]
    lines: bool
    fitted: np.ndarray  # [n, channels]
    phi: np.ndarray
    sd: np.ndarray
    deviance: float


class Sums:
    """Running sums of `z[n, channels]`, from which any segment's fit follows in a few operations."""

    def __init__(self, z: np.ndarray, lines: bool, coarse_variance: np.ndarray | None = None) -> None:
        self.z, self.lines, self.n, self.min_size = z, lines, len(z), _MIN_SIZE[lines]
        self._coarse_variance = coarse_variance
        self._totals = np.pad(np.cumsum(z, 0), ((1, 0), (0, 0)))
        self._moments = np.pad(np.cumsum(z * (np.arange(self.n) - self.n / 2)[:, None], 0), ((1, 0), (0, 0)))

    def coefficients(self, start: np.ndarray, stop: np.ndarray) -> Coefficients:
        """Each segment's mean, its slope, and the sum of squares that they explain."""
        size, total = np.asarray(stop - start, float)[..., None], self._totals[stop] - self._totals[start]
        mean = total / size
        if not self.lines:
            return Coefficients(mean, 0 * mean, mean * total)
        moment = (
            self._moments[stop]
            - self._moments[start]
            - total * np.asarray(start + stop - 1 - self.n)[..., None] / 2
        )
        slope = moment * (12 / (size * (size * size - 1)))
        return Coefficients(mean, slope, mean * total + slope * moment)

    def gains(self, start: np.ndarray, split: np.ndarray, stop: np.ndarray) -> np.ndarray:
        """The drop in each channel's sum of squares from splitting."""
        left, right, whole = (
            self.coefficients(*ends).explained for ends in ((start, split), (split, stop), (start, stop))
        )
        return left + right - whole

    def profile(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Every allowed split of one stretch, and its gains."""
        splits = np.arange(start + self.min_size, stop - self.min_size + 1)
        return splits, self.gains(np.array([start]), splits, np.array([stop]))

    def fit(self, changes: list[int]) -> Fit:
        """Least squares in each segment, then the likelihood of what is left as AR(1) noise."""
        edges = np.array([0, *changes, self.n])
        mean, slope, _ = self.coefficients(edges[:-1], edges[1:])
        intercept = mean - slope * (edges[:-1] + edges[1:] - 1)[:, None] / 2
        fitted = np.repeat(intercept, np.diff(edges), 0)
        if self.lines:
            fitted += np.repeat(slope, np.diff(edges), 0) * np.arange(self.n)[:, None]
        left = self.z - fitted
        squares = np.einsum("tc,tc->c", left, left) + _VARIANCE_FLOOR * self.n
        products = np.einsum("tc,tc->c", left[1:], left[:-1])
        phi = np.clip(products / squares, 0, HIGHEST_PHI)
        unexplained = squares + phi**2 * (squares - left[0] ** 2 - left[-1] ** 2) - 2 * phi * products
        deviance = float(np.sum(self.n * np.log(unexplained) - np.log1p(-(phi**2))))
        if self._coarse_variance is not None:
            deviance = float(np.sum(squares / self._coarse_variance))
        return Fit(
            changes, self.lines, fitted, phi, np.sqrt(squares / max(self.n - len(edges) + 1, 1)), deviance
        )


def _greedy_order(sums: Sums, least_gain: float) -> list[int]:
    """Seeded binary segmentation (Kovács, Li, Bühlmann and Munk, 2023): changes from the strongest down."""
    found, length = [], sums.n
    while length >= 2 * sums.min_size:
        count = 2 * math.ceil(sums.n / length) - 1
        starts = np.unique(np.linspace(0, sums.n - length, count).astype(int))[:, None]
        splits = starts + np.arange(sums.min_size, length - sums.min_size + 1)
        gains = sums.gains(starts, splits, starts + length).sum(-1)
        found.append(
            np.column_stack(
                [gains.max(1), starts[:, 0] + sums.min_size + gains.argmax(1), starts, starts + length]
            )
        )
        length = int(length / (_FINE_DECAY if sums.n < _COARSE_DECAY_FROM else _COARSE_DECAY))
    candidates = np.concatenate(found) if found else np.empty((0, 4))
    candidates = candidates[candidates[:, 0] >= min(least_gain, candidates[:, 0].max(initial=0))]
    order: list[int] = []
    taken: list[int] = []
    for split, start, stop in (
        candidates[np.argsort(-candidates[:, 0], kind="stable"), 1:].astype(int).tolist()
    ):
        if (
            bisect.bisect_right(taken, start) == bisect.bisect_left(taken, stop)
            and len(order) < _MOST_CHANGES
        ):
            order.append(split)
            bisect.insort(taken, split)
    return order


def _refined(sums: Sums, changes: list[int]) -> list[int]:
    """Move each change to the best place between its neighbours."""
    edges = [0, *changes, sums.n]
    for index in range(1, len(edges) - 1):
        splits, gains = sums.profile(edges[index - 1], edges[index + 1])
        edges[index] = int(splits[gains.sum(1).argmax()])
    return edges[1:-1]


def _best_segmentation(sums: Sums, penalty: float) -> Fit | None:
    def score(fit: Fit) -> float:
        return fit.deviance + penalty * len(fit.changes)

    order = _greedy_order(sums, least_gain=penalty * _LEAST_GAIN_SHARE)
    counts = {min(round(_COUNT_RATIO**power), len(order)) for power in range(_NUM_COUNTS)} - {0}
    if not counts:
        return None
    fits = sorted((score(sums.fit(sorted(order[:count]))), count) for count in counts)
    polished = (
        _pruned(sums, _refined(sums, sorted(order[:count])), penalty)
        for _, count in fits[: _NUM_POLISHED if sums.n < _LONG else 1]
    )
    return min(polished, key=score)


def _pruned(sums: Sums, changes: list[int], penalty: float) -> Fit:
    """Drop the weakest changes for as long as that pays."""
    best, batch = sums.fit(changes), max(1, len(changes) // _DROPPED_ONE_IN)
    while len(best.changes) > 1 and batch:
        edges = np.array([0, *best.changes, sums.n])
        gains = sums.gains(edges[:-2], edges[1:-1], edges[2:]).sum(1)
        weakest = np.argsort(gains)[: min(batch, len(best.changes) - 1)]
        weakest = weakest[~np.isin(weakest - 1, weakest)]  # of two neighbours, one may be needed
        kept = np.delete(best.changes, weakest).tolist()
        trial = sums.fit(_refined(sums, kept) if sums.n < _LONG else kept)
        if trial.deviance < best.deviance + penalty * len(weakest):
            best = trial
        else:
            batch //= 2
    return best if sums.n < _LONG else sums.fit(_refined(sums, best.changes))


def _is_smooth(z: np.ndarray) -> bool:
    """Whether the series is persistent and its successive moves agree, where those of AR(1) noise cancel."""
    moves = np.diff(z, axis=0)
    if (moves.var(0) > 2 * (1 - HIGHEST_PHI) * z.var(0)).any():
        return False
    moves = moves - np.median(moves, 0)
    # Capped so that steps, and a series with no noise, don't count.
    cap = _MOVE_CAP * np.median(np.abs(moves), 0) - _MOVE_SLACK
    moves = np.clip(moves, -cap, cap) * (cap > 0)
    return bool(np.all((moves[1:] * moves[:-1]).sum(0) > _SMOOTH * (moves * moves).sum(0)))


def best_fit(z: np.ndarray) -> tuple[Fit, Sums]:
    """The best description of `z[n, channels]`, which is in units of its noise."""
    n, channels = z.shape
    # A smooth series has no noise to measure by, and every wiggle would count. Its own spread stands in.
    coarse = _COARSE_SHARE * z.var(0) if _is_smooth(z) else None
    levels, lines, log_n = Sums(z, False, coarse), Sums(z, True, coarse), math.log(n)
    # Each further channel adds a level, and for lines a slope, to every segment.
    step_cost = (CHANGE_PENALTY + channels - 1) * log_n
    bend_cost = (_LINE_PENALTY + 2 * (channels - 1)) * log_n
    trend = lines.fit([])
    is_steep = (np.abs(trend.fitted[-1] - trend.fitted[0]) > _STEEP * trend.sd).any()
    slope_cost = (channels - _SLOPE_DISCOUNT) * log_n
    options = [
        (trend.deviance + (slope_cost if is_steep else step_cost + _GENTLE_TREND_SURCHARGE), trend, lines)
    ]
    for sums, cost, base in ((levels, step_cost, 0), (lines, bend_cost, slope_cost)):
        if fit := _best_segmentation(sums, cost):
            options.append((fit.deviance + base + cost * len(fit.changes), fit, sums))
    return min(options, key=lambda option: option[0])[1:]


def fit_like(z: np.ndarray, changes: list[int], lines: bool) -> tuple[Fit, Sums]:
    """The same kind of fit as a near-copy's, with each change moved to where it suits `z`."""
    sums = Sums(z, lines)
    return sums.fit(_refined(sums, changes)), sums


def segments_of(fit: Fit) -> list[tuple[int, int]]:
    """Each segment's start and stop."""
    return list(itertools.pairwise([0, *fit.changes, len(fit.fitted)]))
