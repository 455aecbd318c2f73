"""Each model's posterior for one segment in closed form, and the summaries that enumeration gives from it."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.special import betaln, gammaln

from tests.enumeration import enumerate_posterior


class Segment(NamedTuple):
    log_evidence: float
    level: tuple  # the mean and variance of the segment's mean at each of its points
    following: tuple  # those of the point after it, if the segment goes on


def gaussian(y, w, design, mu0, alpha0=None, beta0=None, variance=None):
    """The prior of `design`'s coefficients has unit variance. It and `w` have one more row, for the next point."""
    rows, weights, centred = design[:-1], w[:-1], y - mu0
    covariance = np.linalg.inv(np.eye(design.shape[1]) + rows.T * weights @ rows)
    fitted = design @ covariance @ (rows.T * weights @ centred)
    shape = np.diag(1 / weights) + rows @ rows.T
    evidence = 0.0
    if variance is None:
        if len(y):
            evidence = stats.multivariate_t(0 * y, beta0 / alpha0 * shape, df=2 * alpha0).logpdf(centred)
        squares = weights * centred @ (centred - fitted[:-1])
        variance = (beta0 + squares / 2) / (alpha0 + len(y) / 2 - 1)
    elif len(y):
        evidence = stats.multivariate_normal(0 * y, variance * shape).logpdf(centred)
    mean, spread = mu0 + fitted, variance * np.sum(design @ covariance * design, 1)
    return Segment(evidence, (mean[:-1], spread[:-1]), (mean[-1], spread[-1] + variance / w[-1]))


def _constant(evidence, count, level, following):
    return Segment(evidence, tuple(np.full(count, moment) for moment in level.stats()), following.stats())


def poisson(y, w, alpha0, beta0):
    shape, rate = alpha0 + y.sum(), beta0 + w[:-1].sum()
    of_points = np.sum(y * np.log(w[:-1]) - gammaln(y + 1))
    evidence = of_points + gammaln(shape) - gammaln(alpha0) + alpha0 * np.log(beta0) - shape * np.log(rate)
    return _constant(
        evidence, len(y), stats.gamma(shape, scale=1 / rate), stats.nbinom(shape, rate / (rate + w[-1]))
    )


def binomial(y, w, alpha0, beta0):
    trials = w[:-1]
    ones, zeros = alpha0 + y.sum(), beta0 + (trials - y).sum()
    choices = np.sum(gammaln(trials + 1) - gammaln(y + 1) - gammaln(trials - y + 1))
    evidence = choices + betaln(ones, zeros) - betaln(alpha0, beta0)
    return _constant(evidence, len(y), stats.beta(ones, zeros), stats.betabinom(int(w[-1]), ones, zeros))


def waits(y, alpha0, beta0):
    shape, scale = alpha0 + len(y), beta0 + y.sum()
    evidence = gammaln(shape) - gammaln(alpha0) + alpha0 * np.log(beta0) - shape * np.log(scale)
    return _constant(evidence, len(y), stats.invgamma(shape, scale=scale), stats.lomax(shape, scale=scale))


def channels(*each):
    evidences, levels, following = zip(*each)
    return Segment(sum(evidences), tuple(np.swapaxes(levels, 0, 1)), tuple(np.transpose(following)))


def _mean_and_sd(chances, moments):
    means, variances = (np.array(values) for values in zip(*moments))
    mean = np.tensordot(chances, means, 1)
    return mean, np.sqrt(np.tensordot(chances, variances + (means - mean) ** 2, 1))


class Enumerated:
    """`segment(a, b)` describes the points from a up to b, and `hazard` is as for `enumerate_posterior`."""

    def __init__(self, segment, n, hazard):
        self.n, self.hazard = n, hazard
        self.segments = {(a, b): segment(a, b) for a, b in [*itertools.combinations(range(n + 1), 2), (n, n)]}
        self.masks, self.prob, self.log_evidence = enumerate_posterior(
            lambda a, b: self.segments[a, b].log_evidence, n, hazard
        )
        self.prior = enumerate_posterior(lambda a, b: 0, n, hazard)[1]
        self.is_change = self.masks[self.prob.argmax()]

    def _bounds(self, mask):
        return list(itertools.pairwise([0, *np.flatnonzero(mask), self.n]))

    def level(self):
        def joined(mask):
            return np.concatenate([self.segments[bounds].level for bounds in self._bounds(mask)], -1)

        return _mean_and_sd(self.prob, map(joined, self.masks))

    def forecast(self):
        chances, moments = [], []
        for mask, prob in zip(self.masks, self.prob):
            start, stop = self._bounds(mask)[-1]
            ends = self.hazard(stop - start) if callable(self.hazard) else self.hazard[-1]
            chances += [prob * (1 - ends), prob * ends]
            moments += [self.segments[start, stop].following, self.segments[stop, stop].following]
        return _mean_and_sd(chances, moments)

    def num_changes(self):
        return np.bincount(self.masks.sum(1), self.prob)

    def log_bayes_factor(self):
        return np.log(self.prob[1:].sum() / self.prob[0] * self.prior[0] / self.prior[1:].sum())

    def intervals(self, level):
        """Each change is moved between its neighbours."""
        bounds, found = [0, *np.flatnonzero(self.is_change), self.n], []
        for before, change, after in zip(bounds, bounds[1:], bounds[2:]):
            places = np.arange(before + 1, after)
            moved = [
                (self.is_change & (np.arange(self.n) != change)) | (np.arange(self.n) == t) for t in places
            ]
            cumulative = np.cumsum([self.prob[(self.masks == mask).all(1)][0] for mask in moved])
            first, last = places[
                np.searchsorted(cumulative / cumulative[-1], [(1 - level) / 2, (1 + level) / 2])
            ]
            found.append((min(first, change), max(last, change)))
        return np.reshape(found, (-1, 2)).astype(int)
