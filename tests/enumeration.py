"""Closed-form segment likelihoods, and the posterior from listing every segmentation."""

import itertools

import numpy as np
from scipy import stats
from scipy.special import betaln, gammaln, logsumexp


def regression(y, design, prior_sds, alpha0, beta0):
    shape = beta0 / alpha0 * (np.eye(len(y)) + (design * np.square(prior_sds)) @ design.T)
    return stats.multivariate_t(np.zeros(len(y)), shape, df=2 * alpha0).logpdf(y)


def normal(y, mu0, kappa0, alpha0, beta0):
    return regression(y - mu0, np.ones((len(y), 1)), [kappa0**-0.5], alpha0, beta0)


def known_variance(y, mu0, variance, kappa0):
    return stats.multivariate_normal(np.full(len(y), mu0), variance * (np.eye(len(y)) + 1 / kappa0)).logpdf(y)


def poisson(y, alpha0, beta0):
    shape = alpha0 + y.sum()
    return (
        gammaln(shape)
        - gammaln(alpha0)
        + alpha0 * np.log(beta0)
        - shape * np.log(beta0 + len(y))
        - gammaln(y + 1).sum()
    )


def bernoulli(y, alpha0, beta0):
    return betaln(alpha0 + y.sum(), beta0 + len(y) - y.sum()) - betaln(alpha0, beta0)


def enumerate_posterior(segment, n, hazard):
    """Every mask of changes, its posterior probability, and the log evidence.

    `hazard` takes a run length, or lists the chance of a start at each index.
    """

    def chance(start, length):
        return hazard(length) if callable(hazard) else hazard[start + length]

    scores = {(a, b): segment(a, b) for a, b in itertools.combinations(range(n + 1), 2)}
    masks = np.array([(False, *rest) for rest in itertools.product((False, True), repeat=n - 1)])
    joint = np.zeros(len(masks))
    for row, mask in enumerate(masks):
        for a, b in itertools.pairwise([0, *np.flatnonzero(mask), n]):
            joint[row] += scores[a, b] + sum(np.log1p(-chance(a, r)) for r in range(1, b - a))
            joint[row] += np.log(chance(a, b - a)) if b < n else 0
    return masks, np.exp(joint - logsumexp(joint)), logsumexp(joint)
