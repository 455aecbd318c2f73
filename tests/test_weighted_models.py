"""Weights and missing time in the Bayesian models, against the closed forms of one segment's evidence."""

import numpy as np
import pytest
from scipy import special, stats

import jaxcp
from jaxcp import models, online
from tests.helpers import KEY, REFERENCE, quick_and_slow, steps

N, HAZARD = 12, 0.2


def student(x, w, design):
    shape = 2 / 3 * (np.diag(1 / w) + design @ design.T)
    return stats.multivariate_t(np.full(len(x), 0.5), shape, df=6).logpdf(x)


def known_variance(x, w, t):
    return stats.multivariate_normal(np.full(len(x), 0.5), 2 * (np.diag(1 / w) + 1 / 0.25)).logpdf(x)


def gamma_poisson(x, w, t):
    prior = 2 * np.log(0.5) - special.gammaln(2)
    of_points = np.sum(x * np.log(w) - special.gammaln(x + 1))
    return prior + of_points + special.gammaln(2 + x.sum()) - (2 + x.sum()) * np.log(0.5 + w.sum())


def beta_binomial(x, w, t):
    choices = np.sum(special.gammaln(w + 1) - special.gammaln(x + 1) - special.gammaln(w - x + 1))
    return choices + special.betaln(2 + x.sum(), 3 + (w - x).sum()) - special.betaln(2, 3)


PRIORS = {"mu0": 0.5, "kappa0": 0.25, "alpha0": 3.0, "beta0": 2.0}
MODELS = {
    "normal": (models.Normal(**PRIORS), lambda x, w, t: student(x, w, np.full((len(x), 1), 2.0))),
    "known": (models.KnownVariance(0.5, 2.0, 0.25), known_variance),
    "trend": (
        models.Regression(**PRIORS, trend=True),
        lambda x, w, t: student(x, w, np.c_[2 + 0 * t, t - t[0]]),
    ),
    "poisson": (models.Poisson(2.0, 0.5), gamma_poisson),
    "bernoulli": (models.Bernoulli(2.0, 3.0), beta_binomial),
}


def log_evidence(of_segment, x, weights):
    t = np.flatnonzero((x == x) & (weights > 0))
    ended = [0.0]
    for stop in range(1, len(t) + 1):
        parts = (t[start:stop] for start in range(stop))
        terms = [
            of_segment(x[part], weights[part], part) + (len(part) - 1) * np.log1p(-HAZARD) for part in parts
        ]
        ended.append(special.logsumexp(np.add(ended, terms)) + np.log(HAZARD))
    return ended[-1] - np.log(HAZARD)


@pytest.mark.parametrize("name", quick_and_slow(MODELS, "trend"))
def test_weighted_evidence(name):
    (model, of_segment), rng = MODELS[name], np.random.default_rng(0)
    weights = rng.choice([1.0, 4.0, 30.0, 5000.0], N)
    x = steps(0, [6, 6], [0, 2])
    if name in ("poisson", "bernoulli"):
        x = rng.binomial(weights.astype(int), np.repeat([0.1, 0.6], 6)).astype(float)
    x[[3, 4]], weights[8] = np.nan, 0
    expected = pytest.approx(log_evidence(of_segment, x, weights), abs=5e-3)
    options = {"model": model, "hazard": HAZARD}
    assert jaxcp.bocd(x, weights=weights, **options).log_evidence == expected
    detector = online.bocd(weighted=True, max_run_length=15, **options)
    state, infos = online.run(detector, x[:-1], weights=weights[:-1])
    _, last = detector.step(state, x[-1], weights=weights[-1])
    assert infos.log_predictive.sum() + last.log_predictive == expected


@pytest.mark.slow
@pytest.mark.parametrize("model", [models.Normal(), models.Regression(trend=True), models.KnownVariance()])
def test_the_unit_of_precisions_does_not_matter_by_default(model):
    weights = np.tile([1.0, 9.0], 30)
    x = np.repeat([0, 4], 30) + np.random.default_rng(0).standard_normal(60) / np.sqrt(weights)
    both = jaxcp.changepoint_posterior([x, x], weights=[weights / 1e4, weights * 1e4], model=model)
    np.testing.assert_allclose(*both.change_prob, atol=2e-3)
    assert both.change_prob[0, 30] > 0.9


@pytest.mark.slow
def test_exposure_is_no_change_of_rate():
    exposure = np.repeat([1.0, 40.0], 30)
    counts = np.random.default_rng(0).poisson(2 * exposure, (2, 60))
    options = {"model": models.Channels(models.Poisson()), "weights": exposure, "hazard": 0.01}
    assert not jaxcp.changepoint_posterior(counts, **options).is_change.any()
    assert not jaxcp.sample_segmentation(KEY, counts, **options).is_change[30]
    assert jaxcp.fit_bocd(counts, num_steps=20, **options).hazard < 0.01


def test_weights_are_never_ignored():
    class Own(models.Poisson):
        def add(self, rate, x, context):
            return super().add(rate, x, context)

    with pytest.raises(ValueError, match="takes_weights = True"):
        jaxcp.bocd(np.ones(5), model=Own(), weights=np.ones(5))
    with pytest.raises(ValueError, match="weighted=True"):
        online.run(online.cusum(), np.ones(5), weights=np.ones(5))


def test_a_released_trend_resumes_and_counts_later_gaps():
    x = steps(0, [30, 20], [0, 3]) + 0.1 * np.arange(50)
    x[35:38] = np.nan
    detector = online.bocd(model=models.Regression(**PRIORS, trend=True), max_run_length=15)
    saved = online.load(REFERENCE.parent / "stored/trend_state_v1.npz", detector)  # after 30 points
    resumed, whole = online.run(detector, x[30:], saved)[1], online.run(detector, x)[1]
    np.testing.assert_allclose(resumed.log_predictive, whole.log_predictive[30:], atol=1e-3)
