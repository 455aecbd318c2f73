import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxcp
from jaxcp import locations, models, online
from tests import enumeration as exact
from tests.helpers import KEY, quick_and_slow, reference, steps

N = 9
Y, OTHER = steps(0, [4, 5], [0, 4]), steps(1, [4, 5], [2, -1])
COUNTS, FLIPS = np.array([0, 2, 1, 0, 9, 14, 8, 0, 11.0]), np.array([0, 0, 0, 1, 0, 1, 1, 1, 1.0])
LARGE_COUNTS = 10**6 + np.round(1000 * Y)
PRIOR = {"mu0": 0.5, "kappa0": 0.3, "alpha0": 2.0, "beta0": 1.5}


class Exponential(models.Model):
    """A user's own model."""

    rate: float = 1.0

    def empty(self, num_covariates):
        return self.rate

    def add(self, stats, x, context):
        shape = 1 + context.count
        return stats + x, jnp.log(shape) + shape * jnp.log(stats) - (shape + 1) * jnp.log(stats + x)


def regression_segment(a, b):
    lagged = (np.r_[Y[0], Y[:-1]] - 0.5) / np.sqrt(1.5 / 2)
    design = np.stack([np.ones(b - a), np.arange(b - a), lagged[a:b], OTHER[a:b]], 1)
    return exact.regression(Y[a:b] - 0.5, design, [0.3**-0.5, 1, 0.5, 2], 2.0, 1.5)


# name -> the data, the model, a segment's log likelihood, and covariates
MODELS = {
    "normal": (Y, models.Normal(**PRIOR), lambda a, b: exact.normal(Y[a:b], **PRIOR), None),
    "known variance": (
        Y,
        models.KnownVariance(1, 2, 0.2),
        lambda a, b: exact.known_variance(Y[a:b], 1, 2, 0.2),
        None,
    ),
    "poisson": (COUNTS, models.Poisson(0.7, 0.2), lambda a, b: exact.poisson(COUNTS[a:b], 0.7, 0.2), None),
    "large counts": (
        LARGE_COUNTS,
        models.Poisson(1, 1e-6),
        lambda a, b: exact.poisson(LARGE_COUNTS[a:b], 1, 1e-6),
        None,
    ),
    "bernoulli": (
        FLIPS,
        models.Bernoulli(0.5, 0.8),
        lambda a, b: exact.bernoulli(FLIPS[a:b], 0.5, 0.8),
        None,
    ),
    "regression": (
        Y,
        models.Regression(**PRIOR, trend=True, lags=1, covariate_scale=2.0),
        regression_segment,
        OTHER[None],
    ),
    "channels": (
        np.stack([Y, OTHER]),
        models.Channels(models.Normal(**PRIOR | {"mu0": np.array([0.5, 1.0])})),
        lambda a, b: exact.normal(Y[a:b], **PRIOR) + exact.normal(OTHER[a:b], **PRIOR | {"mu0": 1.0}),
        None,
    ),
    "own": (
        COUNTS,
        Exponential(2.0),
        lambda a, b: (
            np.log(2) + np.sum(np.log(np.arange(1, b - a + 1))) - (b - a + 1) * np.log(2 + COUNTS[a:b].sum())
        ),
        None,
    ),
}


def rising_hazard(length):
    return 0.6 * length / (length + 4)


@pytest.mark.parametrize("name", quick_and_slow(MODELS, "normal", "poisson", "regression"))
def test_every_model_matches_enumeration(name):
    x, model, segment, covariates = MODELS[name]
    masks, probability, evidence = exact.enumerate_posterior(segment, N, rising_hazard)
    options = {"hazard": rising_hazard, "model": model, "covariates": covariates}
    posterior = jaxcp.changepoint_posterior(x, **options)
    np.testing.assert_allclose(posterior.change_prob, probability @ masks, atol=2e-4)
    np.testing.assert_array_equal(posterior.is_change, masks[probability.argmax()])
    assert posterior.log_evidence == pytest.approx(evidence, abs=5e-4)

    detector = online.bocd(
        hazard=rising_hazard, model=model, max_run_length=N, num_covariates=int(covariates is not None)
    )
    info = online.run(detector, x, covariates=covariates)[1]
    assert info.log_predictive.sum() == pytest.approx(evidence, abs=5e-4)
    began_two_ago = probability[masks[:, -2] & ~masks[:, -1]].sum()
    assert info.cp_prob[-1] == pytest.approx(began_two_ago * (1 - rising_hazard(2)), abs=2e-4)


def test_draws_follow_the_posterior():
    masks, probability, _ = exact.enumerate_posterior(MODELS["normal"][2], 6, rising_hazard)
    x = np.insert(Y[:6], 2, np.nan)
    draw = jax.vmap(lambda key: jaxcp.sample_segmentation(key, x, hazard=rising_hazard, **PRIOR).is_change)
    draws = np.delete(draw(jax.random.split(KEY, 20_000)), 2, 1)
    counts = (draws[:, None] == masks).all(-1).sum(0)
    assert stats.chisquare(counts, 20_000 * probability).pvalue > 0.001


@pytest.mark.parametrize("name", reference("bocd.json"))
@pytest.mark.slow
def test_matches_the_reference(name, request):
    case = reference("bocd.json")[name]
    if name == "nile":
        case["x"] = request.getfixturevalue("nile")
    found = jaxcp.bocd(case["x"], **case["options"])
    np.testing.assert_allclose(found.cp_prob, case["cp_prob"], atol=1e-4)
    assert found.run_length_map.tolist() == case["run_length_map"]
    assert locations(found.is_alarm) == case["alarms"]
    assert locations(found.is_change) == [t - 1 for t in case["alarms"]]
    if "change_prob" in case:
        posterior = jaxcp.changepoint_posterior(case["x"], kappa0=1.0)
        np.testing.assert_allclose(posterior.change_prob, case["change_prob"], atol=1e-4)
        np.testing.assert_allclose(
            [found.log_evidence, posterior.log_evidence], case["log_evidence"], rtol=1e-6, atol=1e-4
        )
        assert locations(posterior.is_change) == case["most_probable_changes"]


@pytest.mark.slow
def test_the_nile_at_any_scale(nile):
    assert locations(jaxcp.changepoint_posterior(nile * [[1], [1e-9], [1e9]]).is_change) == [[28]] * 3


@pytest.mark.slow
def test_blips_in_tied_data_do_not_alarm_but_steps_do():
    blips = np.random.default_rng(0).random((40, 200)) < np.repeat([0.01, 0.03, 0.1, 0.3], 10)[:, None]
    assert jaxcp.bocd(blips[blips.any(1)]).is_alarm.sum() < 0.01 * blips.sum()
    assert locations(jaxcp.bocd([0] * 14 + [1] * 16).is_change) == [14]


@pytest.mark.slow
def test_change_prob_peaks_at_the_change():
    assert jaxcp.changepoint_posterior(steps(0, [80, 80], [0, 5])).change_prob.argmax() == 80


@pytest.mark.slow
def test_stages_and_the_full_posterior_agree():
    x = np.stack([steps(seed, [150, 150], [0, 4]) for seed in range(120)])
    staged, whole = jaxcp.bocd(x), jaxcp.bocd(x[:2], return_posterior=True)
    np.testing.assert_allclose(staged.cp_prob[:2], whole.run_length_posterior[:, 2], atol=1e-5)
    np.testing.assert_array_equal(staged.run_length_map[:2], whole.run_length_posterior.argmax(1))
    np.testing.assert_allclose(whole.run_length_posterior.sum(1), 1, atol=1e-4)


@pytest.mark.slow
def test_a_regime_longer_than_the_cap_raises_no_false_alarm():
    x = steps(3, [900, 100], [0, 8])
    full, capped = (jaxcp.bocd(x, hazard=0.001, max_run_length=cap) for cap in (None, 20))
    assert locations(capped.is_change) == locations(full.is_change) == [900]
    assert capped.run_length_map[899] == 900
    np.testing.assert_allclose(capped.cp_prob, full.cp_prob, atol=0.02)


@pytest.mark.slow
def test_memory_is_linear():
    compiled = jax.jit(jaxcp.bocd).lower(jnp.zeros(4000)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 200 * 4000


@pytest.mark.parametrize("cap", [None, 30])
@pytest.mark.slow
def test_gradients_match_differences_beside_an_invalid_series(cap):
    x = np.stack([steps(0, [150, 150], [0, 3]), np.full(300, np.inf)])
    x[0, 5] = np.nan

    def evidence(values):
        return jaxcp.bocd(
            x, hazard=values[0], max_run_length=cap, **dict(zip(PRIOR, values[1:]))
        ).log_evidence[0]

    start = np.array([0.02, *PRIOR.values()])
    gradient = jax.jit(jax.grad(evidence))(start)
    with jax.enable_x64():
        differences = [(evidence(start + step) - evidence(start - step)) / 2e-7 for step in 1e-7 * np.eye(5)]
    np.testing.assert_allclose(gradient, differences, rtol=2e-3, atol=2e-3)
    assert np.isfinite(jax.grad(lambda alpha0: jaxcp.bocd(x[:, :20], alpha0=alpha0).log_evidence[0])(3.0))


def from_the_prior(count, n, hazard, kappa0):
    rng = np.random.default_rng(0)
    segment = np.cumsum(rng.random((count, n)) < hazard, 1)
    sd = (6 / rng.gamma(3, size=(count, n + 1))) ** 0.5
    mean = 10 + sd * rng.standard_normal(sd.shape) / kappa0**0.5
    return np.take_along_axis(mean, segment, 1) + np.take_along_axis(sd, segment, 1) * rng.standard_normal(
        (count, n)
    )


@pytest.mark.slow
def test_a_pooled_fit_recovers_the_truth():
    x = from_the_prior(40, 100, 0.1, 0.1)
    x[0] = np.inf
    fit = jaxcp.fit_bocd(x, pooled=True)
    assert fit.converged
    np.testing.assert_allclose(
        [fit.hazard, fit.model.mu0, fit.model.kappa0, fit.model.sd], [0.1, 10, 0.1, 2**0.5], rtol=0.2
    )
    again = jaxcp.bocd(x, hazard=fit.hazard, model=fit.model).log_evidence
    assert np.nansum(again) == pytest.approx(float(fit.log_evidence), rel=1e-5)


def test_fits_of_single_series_can_be_used_and_do_not_invent_changes():
    x = np.random.default_rng(0).standard_normal((6, 100))
    fit = jaxcp.fit_bocd(x, fixed=("alpha0",))
    assert (fit.hazard < 0.08).all()
    assert (fit.model.alpha0 == 3).all()
    again = jax.vmap(lambda x, fit: jaxcp.bocd(x, hazard=fit.hazard, model=fit.model))(x, fit)
    np.testing.assert_allclose(again.log_evidence, fit.log_evidence, rtol=1e-5)
    np.testing.assert_allclose(
        jaxcp.bocd(x, hazard=fit.hazard, model=fit.model).log_evidence, fit.log_evidence, rtol=1e-5
    )


@pytest.mark.slow
def test_default_priors_of_the_other_models_find_plain_changes():
    rng = np.random.default_rng(0)
    bend = np.r_[np.arange(40), 40 - np.arange(40)] + 0.5 * rng.standard_normal(80)
    for x, model in (
        (rng.poisson(np.repeat([3, 15], 40)), models.Poisson()),
        (steps(0, [40, 40], [0, 5]) * 1e-6, models.KnownVariance()),
        (np.stack([steps(0, [40, 40], [0, 5]) * 1e6, steps(1, [80], [7])]), models.Channels()),
        (bend, models.Regression(trend=True, kappa0=0.01)),
    ):
        (change,) = locations(jaxcp.changepoint_posterior(x, model=model, hazard=0.01).is_change)
        assert abs(change - 40) <= 1


def test_wrong_arguments():
    assert not jaxcp.bocd([1, 2.5, 3], model=models.Poisson()).valid
    for options, cause in (
        ({"model": models.Poisson}, "model must be an instance"),
        ({"model": models.Poisson(), "mu0": 1.0}, "mu0 must not be given"),
        ({"kappa0": 0}, "kappa0 must be"),
        ({"max_run_length": 2}, "max_run_length must be"),
        ({"covariates": np.ones((1, N))}, "covariates must go with"),
        ({"hazard": lambda length: length}, "hazard must give"),
    ):
        with pytest.raises(ValueError, match=cause):
            jaxcp.bocd(Y, **options)
    with pytest.raises(ValueError, match="max_run_length"):
        jaxcp.bocd(np.zeros(2_000_000))
