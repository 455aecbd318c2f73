"""Each cost as it is defined, in float64, and the optimal partitions under it."""

import functools
import itertools

import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from jaxcp import costs


class Range(costs.Cost):
    """A user's own cost, which a split may raise."""

    def empty(self):
        return np.inf, -np.inf

    def add(self, stats, x, count):
        return jnp.minimum(stats[0], x), jnp.maximum(stats[1], x)

    def score(self, stats, count):
        return jnp.sqrt(count) * (stats[1] - stats[0])


class PrunedRange(Range):
    split_never_raises = True

    def score(self, stats, count):
        return count * (stats[1] - stats[0])


def squares(x, w):
    return np.sum(w * (x - np.average(x, -1, w, keepdims=True)) ** 2)


def residual_squares(x, w, regressors):
    root = np.sqrt(w)
    design = (regressors - regressors.mean(-1, keepdims=True)).T
    design = np.c_[np.ones(len(x)), design] * root[:, None]
    return np.sum((x * root - design @ np.linalg.lstsq(design, x * root, 1e-6)[0]) ** 2)


def log_variance(squares, count, floor=1e-3):
    return count * np.log(max(squares / count, floor)) + min(squares / floor - count, 0)


def poisson(x, w):
    return 2 * special.kl_div(x, w * x.sum() / w.sum()).sum()


def kernel(x, w, gamma=0.3):
    x = np.atleast_2d(x)
    return w.sum() - w @ np.exp(-gamma * ((x[:, None] - x[:, :, None]) ** 2).sum(0)) @ w / w.sum()


def covariance(x, w, ridge=1e-3):
    deviations = x - np.average(x, -1, w, keepdims=True)
    return len(w) * np.linalg.slogdet(w * deviations @ deviations.T / len(w) + ridge * np.eye(len(x)))[1]


def lagged(y):
    return np.stack([np.r_[[y[0]] * lag, y[:-lag]] for lag in (1, 2)])


def sparse_ranks(y, w, s):
    ranks, unit = stats.rankdata(y, axis=1) * 12**0.5 / len(w), 1 / np.mean(1 / w)
    shift = np.average(ranks[:, s], 1, w[s]) - np.average(ranks, 1, w)
    toll = 2 * np.log(len(y)) * unit * (1 - w[s].sum() / w.sum())
    return squares(ranks[:, s], w[s]) + np.minimum(w[s].sum() * shift**2, toll).sum()


# name -> the cost, and its definition on observed points y of weights w, times t and covariates z, and a slice s
COSTS = {
    "mean": ("mean", lambda y, w, t, z, s: squares(y[s], w[s])),
    "variance": (
        costs.Variance(1e-3),
        lambda y, w, t, z, s: log_variance(w[s] @ (y[s] - np.average(y, 0, w)) ** 2, len(y[s])),
    ),
    "meanvar": (costs.MeanVariance(1e-3), lambda y, w, t, z, s: log_variance(squares(y[s], w[s]), len(y[s]))),
    "linear": ("linear", lambda y, w, t, z, s: residual_squares(y[s], w[s], t[None, s])),
    "poisson": ("poisson", lambda y, w, t, z, s: poisson(y[s], w[s])),
    "bernoulli": ("bernoulli", lambda y, w, t, z, s: poisson(y[s], w[s]) + poisson(w[s] - y[s], w[s])),
    "rank": ("rank", lambda y, w, t, z, s: squares((stats.rankdata(y) * 12**0.5 / len(y))[s], w[s])),
    "l1": ("l1", lambda y, w, t, z, s: (abs(y[s, None] - y[s]) @ w[s]).min()),
    "rbf": (costs.Kernel(0.3), lambda y, w, t, z, s: kernel(y[s], w[s])),
    "autoregression": (
        costs.Regression(2),
        lambda y, w, t, z, s: residual_squares(y[s], w[s], lagged(y)[:, s]),
    ),
    "regression": (costs.Regression(), lambda y, w, t, z, s: residual_squares(y[s], w[s], z[:, s])),
    "channels": (costs.Channels(), lambda y, w, t, z, s: squares(y[:, s], w[s])),
    "channels l1": (
        costs.Channels("l1"),
        lambda y, w, t, z, s: (abs(y[:, s, None] - y[:, None, s]) @ w[s]).min(1).sum(),
    ),
    "channels rbf": (costs.Channels(costs.Kernel(0.3)), lambda y, w, t, z, s: kernel(y[:, s], w[s])),
    "channels sparse": (costs.Channels("rank", sparse=True), lambda y, w, t, z, s: sparse_ranks(y, w, s)),
    "channels covariance": (costs.Covariance(1e-3), lambda y, w, t, z, s: covariance(y[:, s], w[s])),
    "channels own": (
        costs.Channels(Range()),
        lambda y, w, t, z, s: len(w[s]) ** 0.5 * np.ptp(y[:, s], 1).sum(),
    ),
    "own": (Range(), lambda y, w, t, z, s: len(y[s]) ** 0.5 * np.ptp(y[s])),
    "own pruned": (PrunedRange(), lambda y, w, t, z, s: len(y[s]) * np.ptp(y[s])),
}


class Exhaustive:
    """Every segment of one series' observed points."""

    def __init__(self, name, y, weights, covariates, min_size):
        seen = ~np.isnan(np.atleast_2d(y)).any(0) & (weights > 0)
        self.time = np.flatnonzero(seen)
        observed = (
            values[..., seen].astype(float) for values in (y, weights, np.arange(len(seen)), covariates)
        )
        define, self.n = functools.partial(COSTS[name][1], *observed), seen.sum()
        self.costs = np.full((self.n + 1, self.n + 1), np.inf)
        for start, stop in itertools.combinations(range(self.n + 1), 2):
            if stop - start >= min_size:
                self.costs[start, stop] = define(slice(start, stop))

    def cost_of(self, is_change):
        changes = np.flatnonzero(np.asarray(is_change)[self.time])
        return sum(self.costs[ends] for ends in itertools.pairwise([0, *changes, self.n]))

    def least(self, penalty):
        totals = np.r_[-penalty, np.full(self.n, np.inf)]
        for stop in range(1, self.n + 1):
            totals[stop] = np.min(totals + self.costs[:, stop]) + penalty
        return totals[-1]

    def least_by_count(self, most):
        totals = [self.costs[0]]
        for _ in range(most):
            totals.append((totals[-1][:, None] + self.costs).min(0))
        return np.array(totals)[:, -1]
