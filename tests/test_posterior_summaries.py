"""The mean signal, the number of changes, intervals and forecasts, against enumeration."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcp
from jaxcp import models
from jaxcp.backend import tuning, unused
from tests import segment_posteriors as exact
from tests.helpers import KEY, compiler_optimising, gpu_schedule, quick_and_slow, steps

N = 9
Y, OTHER = steps(0, [3, 3, 3], [0, 4, -1]), steps(1, [4, 6], [2, -1])
COUNTS, FLIPS = np.array([0, 2, 1, 9, 14, 8, 3, 1, 0.0]), np.array([0, 0, 0, 1, 1, 1, 1, 0, 1.0])
WEIGHTS = np.array([1, 4, 2, 3, 1, 9, 2, 5, 1, 3.0])  # the last is the next point's
SUCCESSES = np.array([0, 1, 0, 3, 1, 8, 0, 1, 0.0])
PRIOR = {"mu0": 0.5, "alpha0": 2.0, "beta0": 1.5}
KAPPA0, LEVEL = 0.25, 0.8
GAPS = [0, 4, 4, 9]  # where missing points are put in
BY_TIME = np.array([0.5, 0.1, 0.02, 0.6, 0.3, 0.05, 0.7, 0.1, 0.25])


class Waits(models.Model):
    """A user's own model. Its density is NaN at zero, which fills a series that has gaps."""

    def empty(self, num_covariates):
        return 2.0

    def add(self, total, x, context):
        shape = 3 + context.count
        return total + x, jnp.log(shape / total) - (shape + 1) * jnp.log1p(x / total) + 0 * jnp.log(x)


class DescribedWaits(Waits):
    def segment_moments(self, total, count, total_weight):
        mean = total / (count + 2)
        return mean, mean**2 / (count + 1)

    def next_moments(self, total, context):
        mean, variance = self.segment_moments(total, context.count, context.total_weight)
        return mean, 2 * variance + mean**2


class RootedWaits(Waits):
    """Its moments stand out in a program's text."""

    def segment_moments(self, total, count, total_weight):
        return jnp.cbrt(total), total


def constant(y, a, b, w, **prior):
    return exact.gaussian(y[a:b], w[a : b + 1], np.full((b - a + 1, 1), KAPPA0**-0.5), **prior)


def regression(y, a, b, w, time):
    lagged = (np.r_[y[0], y] - 0.5) / np.sqrt(1.5 / 2)
    design = np.c_[np.full(N + 1, KAPPA0**-0.5), time - time[a], 0.5 * lagged, 2 * OTHER]
    return exact.gaussian(y[a:b], w[a : b + 1], design[a : b + 1], **PRIOR)


REGRESSION = models.Regression(**PRIOR, kappa0=KAPPA0, trend=True, lags=1, covariate_scale=2.0)
TWO = np.stack([Y, OTHER[:N]])
# name -> the model, the series, and the segment from a up to b, given the series, its weights and its times
MODELS = {
    "normal": (models.Normal(**PRIOR, kappa0=KAPPA0), Y, lambda y, a, b, w, _: constant(y, a, b, w, **PRIOR)),
    "known variance": (
        models.KnownVariance(1, 2, KAPPA0),
        Y,
        lambda y, a, b, w, _: constant(y, a, b, w, mu0=1, variance=2),
    ),
    "poisson": (
        models.Poisson(0.7, 0.2),
        COUNTS,
        lambda y, a, b, w, _: exact.poisson(y[a:b], w[a : b + 1], 0.7, 0.2),
    ),
    "bernoulli": (
        models.Bernoulli(0.5, 0.8),
        FLIPS,
        lambda y, a, b, w, _: exact.binomial(y[a:b], w[a : b + 1], 0.5, 0.8),
    ),
    "regression": (REGRESSION, Y, regression),
    "channels": (
        models.Channels(REGRESSION),
        TWO,
        lambda y, *rest: exact.channels(*(regression(channel, *rest) for channel in y)),
    ),
    "own": (DescribedWaits(), COUNTS + 0.5, lambda y, a, b, w, _: exact.waits(y[a:b], 3, 2)),
}


def rising_hazard(length):
    return 0.6 * length / (length + 4)


def with_gaps(values):
    return np.insert(values, GAPS, np.nan, -1)


def summaries(x, coming, **options):
    return (
        jaxcp.changepoint_posterior(x, **options),
        jaxcp.num_changes_posterior(x, max_changes=4, **options),
        jaxcp.location_intervals(x, level=LEVEL, **options),
        jaxcp.forecast(x, **coming, **options),
    )


def assert_matches_enumeration(name, is_plain):
    """If it is not plain, the series has gaps, weights, and a hazard that varies with time."""
    model, y, segment = MODELS[name]
    spread, hazard = (np.asarray, rising_hazard) if is_plain else (with_gaps, BY_TIME)
    options, coming = {"model": model, "hazard": hazard if is_plain else with_gaps(hazard)}, {}
    weights = np.ones(N + 1)
    if not is_plain and name != "own":
        weights, y = WEIGHTS, SUCCESSES if name == "bernoulli" else y
        options["weights"], coming["next_weight"] = with_gaps(weights[:N]), weights[N]
    if model.of_one_channel.takes_covariates:
        options["covariates"], coming["next_covariates"] = spread(OTHER[None, :N]), OTHER[N:]
    seen = np.flatnonzero(~np.isnan(spread(Y)))
    truth = exact.Enumerated(lambda a, b: segment(y, a, b, weights, np.r_[seen, seen[-1] + 1]), N, hazard)

    with compiler_optimising(False):
        posterior, count, intervals, coming = summaries(spread(y), coming, **options)
    assert_close = partial(np.testing.assert_allclose, rtol=3e-4, atol=1e-5)
    assert_close(posterior.change_prob[seen], truth.prob @ truth.masks)
    assert_close([posterior.mean[..., seen], posterior.sd[..., seen]], truth.level(), atol=5e-5)
    assert_close([coming.mean, coming.sd], truth.forecast())
    assert_close(count.prob, truth.num_changes()[:5])
    assert_close(count.prob_more, truth.num_changes()[5:].sum())
    assert_close([count.log_evidence, posterior.log_evidence], [truth.log_evidence] * 2)
    assert_close(count.log_evidence_no_change, truth.segments[0, N].log_evidence)
    assert_close(count.log_bayes_factor, truth.log_bayes_factor(), atol=1e-4)
    assert jaxcp.locations(intervals.is_change) == seen[truth.is_change].tolist()
    bounds = np.stack([intervals.first, intervals.last], 1)
    np.testing.assert_array_equal(bounds[intervals.is_change], seen[truth.intervals(LEVEL)])
    assert (bounds[~intervals.is_change] == -1).all()


@pytest.mark.parametrize("name", quick_and_slow(MODELS, "poisson"))
def test_with_gaps_weights_and_a_hazard_by_time(name):
    assert_matches_enumeration(name, is_plain=False)


@pytest.mark.slow
def test_with_a_hazard_by_run_length():
    assert_matches_enumeration("normal", is_plain=True)


@pytest.mark.slow
def test_the_filter_and_draws_heed_a_hazard_by_time():
    model, y, segment = MODELS["known variance"]
    truth = exact.Enumerated(lambda a, b: segment(y, a, b, np.ones(N + 1), None), N, BY_TIME)
    evidence = jaxcp.bocd(np.stack([y, y]), model=model, hazard=[BY_TIME, np.zeros(N)]).log_evidence
    np.testing.assert_allclose(evidence, [truth.log_evidence, truth.segments[0, N].log_evidence], rtol=1e-5)
    draws = jaxcp.sample_segmentation(KEY, np.tile(y, (4000, 1)), model=model, hazard=BY_TIME)
    np.testing.assert_allclose(draws.is_change.mean(0), truth.prob @ truth.masks, atol=0.03)


@pytest.mark.slow
def test_a_gpu_s_blocks(monkeypatch):
    monkeypatch.setattr(tuning, "GPU_NARROW_BLOCK", 4)
    monkeypatch.setattr(tuning, "GPU_CELLS_WORTH_STAGING", 0)
    monkeypatch.setattr(tuning, "GPU_STAGES", 2)
    with gpu_schedule():
        assert_matches_enumeration("known variance", is_plain=False)


@pytest.mark.slow
def test_a_long_series_stages_give_what_one_pass_gives(monkeypatch):
    y = steps(2, [30, 25, 35], [0, 3, 1])
    ragged = np.where(np.arange(90) < np.array([[90], [51], [12]]), y, np.nan)
    with compiler_optimising(False):
        expected = jaxcp.changepoint_posterior(ragged, hazard=rising_hazard)
    monkeypatch.setattr("jaxcp.bayes.smoothing._MOST_CELLS_KEPT", 0)
    monkeypatch.setattr("jaxcp.bayes.passes._CELLS_WORTH_STAGING", 0)
    with compiler_optimising(False):
        found = jaxcp.changepoint_posterior(ragged, hazard=rising_hazard)
    for ours, theirs in zip(found, expected):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_a_long_series_keeps_its_digits_far_from_zero_and_across_a_huge_step():
    """The step is certain, so each side is one segment, and has a closed form."""
    x = steps(0, [700, 700], [0, 10_000]) + 1e10
    model = models.KnownVariance(1e10, 1.0, 1e-8)
    posterior = jaxcp.changepoint_posterior(x, model=model, hazard=1e-9)
    sides = (x - 1e10).reshape(2, -1).mean(1)
    np.testing.assert_allclose(posterior.mean - 1e10, np.repeat(sides, 700), atol=0.01)
    np.testing.assert_allclose(posterior.sd, 700**-0.5, rtol=0.01)
    assert jaxcp.forecast(x, model=model, hazard=1e-9).mean - 1e10 == pytest.approx(sides[1], abs=0.01)


@pytest.mark.slow
def test_gradients_in_a_prior_and_a_hazard_by_time():
    def summed(log_factors):
        beta0, factor = jnp.exp(log_factors)
        options = {"model": models.Poisson(0.7, beta0), "hazard": factor * BY_TIME}
        mean = jaxcp.changepoint_posterior(COUNTS, **options).mean
        count = jaxcp.num_changes_posterior(COUNTS, max_changes=4, **options)
        return jnp.stack([mean[4], count.prob[2], jaxcp.forecast(COUNTS, **options).mean])

    def enumerated(log_factors):
        beta0, factor = np.exp(log_factors)
        truth = exact.Enumerated(
            lambda a, b: exact.poisson(COUNTS[a:b], np.ones(b - a + 1), 0.7, beta0), N, factor * BY_TIME
        )
        return np.array([truth.level()[0][4], truth.num_changes()[2], truth.forecast()[0]])

    at = np.array([-1.5, 0.0])
    differences = [(enumerated(at + step) - enumerated(at - step)) / 2e-5 for step in 1e-5 * np.eye(2)]
    with compiler_optimising(False):
        np.testing.assert_allclose(jax.jit(jax.jacrev(summed))(at).T, differences, rtol=2e-3, atol=1e-4)


@pytest.mark.skipif(not unused.can_skip_extras(), reason="this release of JAX is not tested with it")
def test_a_program_that_uses_no_level_computes_none():
    def roots_in(field):
        one = jax.vmap(lambda x: getattr(jaxcp.changepoint_posterior(x, model=RootedWaits()), field))
        return jax.jit(one).lower(TWO).as_text().count("stablehlo.cbrt")

    assert roots_in("change_prob") == 0 < roots_in("mean")


@pytest.mark.slow
def test_a_model_without_moments_still_works(tmp_path):
    x = COUNTS + 0.5
    plain, described = (jaxcp.changepoint_posterior(x, model=model) for model in (Waits(), DescribedWaits()))
    assert plain.mean is None and plain.sd is None
    np.testing.assert_allclose(plain.change_prob, described.change_prob, atol=1e-6)
    assert len(jaxcp.plot_posterior(x, plain, tmp_path / "plain.png").axes) == 2
    with pytest.raises(ValueError, match="In class Waits, define `next_moments"):
        jaxcp.forecast(x, model=Waits())


def test_the_plot_shows_each_summary(tmp_path):
    is_change, valid = np.arange(N) == 3, np.True_
    posterior = jaxcp.ChangepointPosterior(0.9 * is_change, is_change, 0.0, valid, TWO / 2, np.ones((2, N)))
    figure = jaxcp.plot_posterior(
        TWO,
        posterior,
        tmp_path / "posterior.png",
        intervals=jaxcp.LocationIntervals(is_change, *np.where(is_change, [[2], [4]], -1), valid),
        num_changes=jaxcp.NumChangesPosterior(np.array([0.1, 0.7]), valid, 0.2, 1.0, 0.0, 0.0),
        forecast=jaxcp.Forecast(np.array([1.0, 2.0]), np.ones(2), valid),
    )
    _, _, second_channel, counts = figure.axes
    _, mean, coming = second_channel.lines
    np.testing.assert_allclose(mean.get_ydata(), TWO[1] / 2)
    assert coming.get_xydata().tolist() == [[N, 2]]
    assert [bar.get_height() for bar in counts.patches] == [0.1, 0.7, 0.2]
    assert [text.get_text() for text in figure.legends[0].texts][-1] == "credible intervals"
    with pytest.raises(ValueError, match="x must be the series behind result"):
        jaxcp.plot_posterior(Y, posterior)
    with pytest.raises(ValueError, match="forecast must come from forecast"):
        jaxcp.plot_posterior(TWO, posterior, forecast=posterior)


def test_wrong_arguments():
    for function, options, cause in (
        (jaxcp.bocd, {"hazard": np.full(N + 1, 0.1)}, "to vary with time"),
        (jaxcp.bocd, {"hazard": BY_TIME + 1}, "hazard must"),
        (jaxcp.fit_bocd, {"hazard": BY_TIME}, "hazard must be a number to be fitted"),
        (jaxcp.num_changes_posterior, {"max_changes": -1}, "max_changes must"),
        (jaxcp.forecast, {"next_weight": 0}, "next_weight must"),
        (jaxcp.forecast, {"model": REGRESSION, "covariates": Y[None]}, "next_covariates must"),
    ):
        with pytest.raises(ValueError, match=cause):
            function(Y, **options)
