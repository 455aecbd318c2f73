"""Defaults that hold under any cost, model or layout, and what is refused in their place."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import ruptures.metrics

import jaxcp
from jaxcp import costs, locations, models, online
from tests.helpers import KEY, steps


@pytest.mark.parametrize(
    ("cost", "channels"),
    [("linear", ()), ("meanvar", ()), (costs.Channels(), (20,)), (costs.Channels("meanvar"), (4,))],
    ids=["linear", "meanvar", "20 channels", "4 channels of meanvar"],
)
@pytest.mark.slow
def test_bic_alarms_about_as_rarely_under_any_cost(cost, channels):
    rng = np.random.default_rng(1)
    y = rng.standard_normal((2000, *channels, 100)) * 10 ** rng.uniform(-3, 3, (2000, *channels, 1))
    assert 0.025 < jaxcp.bic(y, cost=cost).detected.mean() < 0.065


def test_a_step_in_a_channel_with_a_small_unit_is_found():
    y = np.stack([1e6 * steps(0, [100], [0]), 1e-3 * steps(1, [60, 40], [0, 3]), np.ones(100)])
    for detector in (jaxcp.bic, jaxcp.robin):
        found = detector(y, cost=costs.Channels())
        assert (found.detected, found.location) == (True, 60)


class Squares(costs.Cost):
    def empty(self):
        return 0.0, 0.0

    def add(self, stats, x, count):
        return stats[0] + x, stats[1] + x * x

    def score(self, stats, count):
        return stats[1] - stats[0] ** 2 / count


class DeclaredSquares(Squares):
    in_squared_units = True


def test_only_a_statistic_needs_a_cost_s_unit():
    y = 10 * steps(0, [20, 20], [0, 2])
    for function in (jaxcp.best_split, jaxcp.bic, jaxcp.robin):
        for cost, series in ((Squares(), y), (costs.Channels(Squares()), y[None])):
            with pytest.raises(ValueError, match="class Squares, set `in_squared_units = True`"):
                function(series, cost=cost)
    assert jaxcp.bic(y, cost=DeclaredSquares()).statistic == pytest.approx(
        float(jaxcp.bic(y).statistic), rel=1e-4
    )
    assert jaxcp.permutation_test(KEY, y, cost=Squares(), num_permutations=19).detected


class Exponential(models.Model):
    scale: float = 1.0

    def empty(self, num_covariates):
        return self.scale

    def add(self, total, x, context):
        shape = 1 + context.count
        return total + x, jnp.log(shape / total) - (shape + 1) * jnp.log1p(x / total)


class DeclaredExponential(Exponential):
    positive = ("scale",)


def test_a_fit_needs_to_know_a_model_s_priors():
    waits = np.random.default_rng(0).exponential(20, 60)
    with pytest.raises(ValueError, match=r"positive = \('scale',\)"):
        jaxcp.fit_bocd(waits, model=Exponential())
    assert jaxcp.fit_bocd(waits, model=Exponential(), fixed=("scale",), num_steps=2).model.scale == 1
    assert 10 < jaxcp.fit_bocd(waits, model=DeclaredExponential()).model.scale < 30
    assert not jaxcp.sample_segmentation(KEY, -waits, model=Exponential()).valid


@pytest.mark.slow
def test_the_posterior_s_prior_covers_the_levels():
    stairs = np.stack([steps(seed, [10] * 15, 3.3 * np.arange(15)) for seed in range(20)])
    spiked = np.where(np.arange(150) == 75, 1e5, stairs)
    for x, model, expected in (
        (stairs, None, 14),
        (stairs, models.KnownVariance(), 14),
        (stairs[:, None], models.Channels(), 14),
        (spiked, None, 16),
    ):
        found = jaxcp.changepoint_posterior(x, model=model)
        assert found.is_change.sum(-1).mean() == pytest.approx(expected, abs=1)
    assert jaxcp.sample_segmentation(KEY, stairs).is_change.sum(-1).mean() == pytest.approx(14, abs=1)


@pytest.mark.slow
def test_a_batch_draws_as_a_map_over_split_keys():
    y = steps(0, [10, 10], [0, 2])
    draw = partial(jaxcp.sample_segmentation, hazard=0.3, kappa0=1.0)
    assert locations(draw(KEY, y).is_change) == [5, 6, 8, 10, 18]  # as in release 0.1.0
    batch = np.tile(y, (20, 25, 1))
    draws = draw(KEY, batch).is_change
    np.testing.assert_array_equal(
        draws, jax.vmap(jax.vmap(draw))(jax.random.split(KEY, (20, 25)), batch).is_change
    )
    expected = jaxcp.changepoint_posterior(y, hazard=0.3, kappa0=1.0).change_prob
    np.testing.assert_allclose(draws.mean((0, 1)), expected, atol=0.08)


def test_noise_sd_ignores_changes_trends_outliers_and_ties():
    rng = np.random.default_rng(0)
    noise, time = rng.standard_normal(4000), np.arange(4000)
    series_and_sds = [
        (noise + 30 * (time // 100), 1),
        (2 * noise + 5 * time, 2),
        (np.where(time % 200 == 0, 1e9, noise), 1),
        (np.where(time % 3 == 0, np.nan, 1e-30 * noise), 1e-30),
        (rng.poisson(2, 4000) + 50 * (time // 1000), 2**0.5),
        (rng.random(4000) < 0.1, 0.3),
        (np.ones(4000), 0),
    ]
    series, sds = zip(*series_and_sds)
    np.testing.assert_allclose(jaxcp.noise_sd(np.stack(series)), sds, rtol=0.07)


@pytest.mark.slow
def test_the_suggested_penalty_finds_a_staircase():
    stairs = np.stack([steps(seed, [10] * 15, 3.3 * np.arange(15)) for seed in range(20)])
    found = jaxcp.segment(stairs, penalty=2 * np.log(150) * jaxcp.noise_sd(stairs) ** 2)
    assert found.num_changes.mean() == pytest.approx(14, abs=0.5)
    stairs[0, 9] = np.inf
    found = jaxcp.segment(stairs, penalty=2 * np.log(150) * jaxcp.noise_sd(stairs) ** 2)
    assert found.valid.tolist() == [False] + [True] * 19


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_table_has_time_first(make):
    y = steps(0, [30, 20], [0, 5])
    assert jaxcp.bic(make({"y": y})).location == 30
    table = make({"a": y, "b": y})
    for call in (
        partial(jaxcp.segment, penalty=1.0, cost=costs.Channels()),
        partial(online.run, online.cusum()),
        lambda table: online.bocd(model=models.Channels(), warm_up=table),
        lambda table: jaxcp.bocd(y, model=models.Regression(), covariates=table),
    ):
        with pytest.raises(ValueError, match=r"50 rows and 2 columns.*np.asarray\(table\).T"):
            call(table)
    assert jaxcp.bic(np.asarray(table).T).location.tolist() == [30, 30]


@pytest.mark.parametrize(
    ("call", "shape", "remedy"),
    [
        (jaxcp.bocd, 10**6, "max_run_length"),
        (partial(jaxcp.bocd, max_run_length=900_000), 10**6, "max_run_length such as 500"),
        (jaxcp.bocd, (100, 200_000), "split the batch"),
        (jaxcp.changepoint_posterior, 300_000, "use segment"),
        (partial(jaxcp.sample_segmentation, KEY), 300_000, "use segment"),
        (jaxcp.fit_bocd, 20_000, "max_run_length"),
        (partial(jaxcp.segment, cost=Squares(), num_changes=50), 100_000, "seeded_segment"),
        (partial(jaxcp.segment, cost="rbf", num_changes=5), 10**6, "give a penalty"),
        (partial(jaxcp.bic, cost="rbf"), 10**6, "segment with a penalty"),
        (
            partial(jaxcp.segment, cost=costs.Channels(Squares()), penalty=1.0),
            (50, 100_000),
            "seeded_segment",
        ),
        (partial(jaxcp.segment_path, max_changes=5000), 10**6, "seeded_segment"),
        (partial(jaxcp.permutation_test, KEY, num_permutations=10**7), 10**5, "num_permutations"),
        (partial(jaxcp.change_test, KEY, num_resamples=10**5), 10**6, "num_resamples"),
    ],
)
def test_hours_of_work_are_refused(call, shape, remedy):
    with pytest.raises(ValueError, match=remedy):
        call(np.zeros(shape, "float32"))


def test_hausdorff_equals_ruptures_on_lists_without_their_end():
    true, found = [50, 100], [50, 95, 100]
    assert jaxcp.metrics.hausdorff(true[:-1], found[:-1]) == ruptures.metrics.hausdorff(true, found) == 45
