"""Every cost against its definition, through every search."""

import jax
import numpy as np
import pytest
import ruptures

import jaxcp
from jaxcp import costs, locations, segment
from jaxcp.backend import tuning
from tests.definitions import COSTS, Exhaustive, Range
from tests.helpers import KEY, compiler_optimising, older_emitters, quick_and_slow, steps

N, ROWS = 75, 6


@pytest.fixture
def small_blocks(monkeypatch):
    """So that a short series has many tiles, in several groups."""
    monkeypatch.setattr(tuning, "SEARCH_BLOCK", 4)
    monkeypatch.setattr(tuning, "TILES_A_GROUP", 4)
    with compiler_optimising(False), older_emitters():
        yield


def hard_series(name, is_weighted):
    """Rows with many changes, none, ties, gaps, an outlier and a large step."""
    rng = np.random.default_rng(len(name))
    shape = (ROWS, 2, N) if name.startswith("channels") else (ROWS, N)
    weights = rng.integers(0, 9, (ROWS, N)).astype(float) if is_weighted else np.ones((ROWS, N))
    levels = rng.normal(0, 2, (*shape[:-1], 9)).repeat([3, 20, 2, 9, 1, 25, 4, 6, 5], -1)
    levels[1] = 0
    noise = rng.standard_normal((ROWS, 2, N))
    covariates = np.stack([noise[:, 0], noise[:, 0] * 2, np.ones((ROWS, N)), noise[:, 1] > 1], 1)
    if name == "bernoulli":
        y = rng.binomial(weights.astype(int), 1 / (1 + np.exp(levels))).astype(float)
    elif name == "poisson":
        y = rng.poisson(weights * np.exp(levels)).astype(float)
    else:
        y = levels + rng.standard_normal(shape)
        y[2] = np.round(y[2])
        y[4, ..., 31] += 60
        y[5, ..., 47:] += 100
    y[3][..., rng.random(N) < 0.2] = np.nan
    return y.astype("float32"), weights, covariates.astype("float32")


@pytest.mark.parametrize("name", quick_and_slow(COSTS, "meanvar", "own pruned"))
def test_every_cost_gives_the_exhaustive_optimum(name, small_blocks):
    cost = COSTS[name][0]
    for is_weighted, min_size, penalty in ((False, 1, 3.0), ("own" not in name, 6, 8.0)):
        y, weights, covariates = hard_series(name, is_weighted)
        options = {"cost": cost, "min_size": min_size, "weights": weights if is_weighted else None}
        options |= {"covariates": covariates} if name == "regression" else {}
        penalised = segment(y, penalty=penalty, **options)
        path, gains = jaxcp.segment_path(y, max_changes=3, **options), jaxcp.split_gains(y, **options)
        for row in range(ROWS):
            fewest = max(min_size, 3 if "covariance" in name else 1)
            every = Exhaustive(name, y[row], weights[row], covariates[row], fewest)
            close = {"rel": 2e-5, "abs": 5e-3}
            found = every.cost_of(penalised.is_change[row])
            assert found + penalty * int(penalised.num_changes[row]) == pytest.approx(
                every.least(penalty), **close
            )
            assert float(penalised.cost[row]) == pytest.approx(found, **close)
            by_count = every.least_by_count(3)
            assert list(map(every.cost_of, path.is_change[row])) == pytest.approx(by_count, **close)
            assert np.asarray(path.cost[row]) == pytest.approx(by_count, **close)
            expected = every.costs[0, -1] - every.costs[0, :-1] - every.costs[:-1, -1]
            np.testing.assert_allclose(gains[row, every.time], expected, atol=5e-3 + 2e-5 * abs(by_count[0]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mean", "meanvar", "linear", "l1", "rbf", "autoregression"])
def test_a_long_series_keeps_its_digits(name):
    """Its running costs are merged in blocks, and its levels are far apart."""
    y = steps(0, [1500, 1500, 1000], [0, 3000, 3002]).astype("float32")
    weights, (cost, define) = np.random.default_rng(0).uniform(0.5, 2, 4000), COSTS[name]
    found = segment(y, cost=cost, weights=weights, penalty=40.0)
    changes = locations(found.is_change)
    assert changes[0] == 1500 and abs(changes[-1] - 3000) < 5
    arrays = y.astype(float), weights, np.arange(4000.0), None
    expected = sum(define(*arrays, slice(a, b)) for a, b in zip([0, *changes], [*changes, 4000]))
    assert float(found.cost) == pytest.approx(expected, rel=2e-4, abs=0.05)
    seeded = locations(jaxcp.seeded_segment(y, cost=cost, weights=weights, penalty=60.0).is_change)
    assert seeded[0] == 1500 and abs(seeded[-1] - 3000) < 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cost", "peer", "channels", "penalty"),
    [
        ("l1", "l1", (), 8.0),
        ("rbf", "rbf", (), 2.0),
        (costs.Channels("rbf"), "rbf", (3,), 2.0),
        ("covariance", "normal", (3,), 60.0),
        (costs.Channels(), "l2", (20,), 100.0),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore:New behaviour")
def test_the_changes_are_those_of_ruptures(cost, peer, channels, penalty):
    rng = np.random.default_rng(0)
    y = rng.normal(0, 2, (*channels, 5)).repeat(40, -1) + rng.standard_normal((*channels, 200))
    expected = ruptures.Pelt(peer, min_size=8, jump=1).fit(y.T).predict(pen=penalty)[:-1]
    assert expected and locations(segment(y, cost=cost, penalty=penalty, min_size=8).is_change) == expected


@pytest.mark.slow
def test_the_sparse_cost_sees_one_channel_of_twenty():
    null, fresh = np.random.default_rng(5).standard_normal((2, 4000, 20, 100), "float32")
    fresh[:, 7, 50:] += 0.8
    power = {}
    for sparse in (False, True):
        calm, moved = (jaxcp.bic(y, cost=costs.Channels(sparse=sparse)) for y in (null, fresh))
        assert 0.025 < calm.detected.mean() < 0.065
        power[sparse] = np.mean(moved.statistic > np.quantile(calm.statistic, 0.95))
    assert power[True] >= 1.4 * power[False]


@pytest.mark.slow
def test_weights_in_the_single_change_functions():
    rng = np.random.default_rng(0)
    weights = np.repeat([1.0, 50.0], [30, 70])
    null = rng.standard_normal((400, 100)) / np.sqrt(weights)
    moved = null[0] + 0.3 * (np.arange(100) >= 70)
    for test in (
        jaxcp.bic,
        jaxcp.robin,
        lambda y, **options: jaxcp.permutation_test(KEY, y, num_permutations=99, **options),
        lambda y, **options: jaxcp.bootstrap_test(KEY, y, num_resamples=99, **options),
    ):
        assert test(null, weights=weights).detected.mean() < 0.085
        found = test(moved, weights=1000 * weights)
        assert found.detected and abs(found.location - 70) <= 2
    for direction in ("up", "down"):
        plain, weighted = (
            jaxcp.best_split(null, direction=direction, weights=w) for w in (None, np.full(100, 4))
        )
        np.testing.assert_allclose(weighted.statistic, plain.statistic, rtol=1e-3, atol=1e-3)


def test_a_cost_can_be_built_on_another_s_add():
    class Doubled(costs.Cost):
        def empty(self):
            return costs.Linear().empty()

        def add(self, stats, x, count):
            return costs.Linear().add(stats, x, count)

        def score(self, stats, count):
            return 2 * costs.Linear().score(stats, count)

    y = steps(0, [20, 20], [0, 3])
    np.testing.assert_allclose(
        jaxcp.split_gains(y, cost=Doubled()), 2 * jaxcp.split_gains(y, cost="linear"), atol=1e-3
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": np.ones(9)}, r"weights must have shape \[..., 10\]"),
        ({"weights": -np.ones(10)}, "weights must be finite and at least 0"),
        ({"weights": np.ones((3, 10))}, "weights must broadcast"),
        ({"weights": np.ones(10), "cost": Range()}, "costs.Mergeable"),
        ({"covariates": np.ones((1, 10))}, "costs.Regression"),
        ({"covariates": np.ones((10, 1)), "cost": costs.Regression()}, r"\[..., p, 10\]"),
        ({"cost": "covariance"}, "channels"),
    ],
)
def test_wrong_weights_and_covariates_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        segment(np.arange(10.0), penalty=1.0, **options)


@pytest.mark.slow
def test_what_a_cost_can_not_take_is_not_valid():
    y, trials = (
        np.array([[1, 2, 0, 3, 1, 2], [1, 2, 9, 3, 1, 2], [0.1, 0.2, 0, 0.3, 0.1, 0.2]]),
        np.full(6, 5),
    )
    assert segment(y, cost="bernoulli", weights=trials, penalty=1.0).valid.tolist() == [True, False, False]
    assert not jax.jit(lambda w: segment(y[0], weights=w, penalty=1.0))(-trials).valid
    for wrong in ({"cost": "meanvar", "sparse": True}, {"cost": "covariance"}):
        with pytest.raises(ValueError, match="must"):
            costs.Channels(**wrong)
