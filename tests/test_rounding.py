"""No answer is about float32's rounding: large offsets, huge outliers and very unequal variances."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcp
from jaxcp import costs, locations, models, online, segment
from tests.helpers import KEY, steps

Y = steps(0, [60, 40], [0, 3])
PENALTY = 2 * np.log(100)


class Squares(costs.Mean):
    """It redefines a method, so nothing says that it ignores the level."""

    def score(self, stats, count):
        return stats.squares


@pytest.mark.slow
def test_each_series_is_centred_by_itself_whatever_its_type():
    whole = np.round(100 * Y).astype("int64")
    spiked = np.where(np.arange(100) % 40 == 0, np.nan, Y + 1e12)
    for y, unit in (
        (np.stack([Y, Y + 1e8, Y - 1e12, spiked]), 1),
        (1 + 1e-9 * Y, 1e-9),
        (whole + 1_700_000_000 * 10**9, 100),
        (whole.astype("uint64") + np.uint64(2**63 + 1000), 100),
        (jnp.asarray(whole + 2 * 10**9, "int32"), 100),
    ):
        found = segment(y, penalty=PENALTY * unit**2)
        assert np.all(found.num_changes == 1) and np.all(found.is_change[..., 60])
        np.testing.assert_allclose(jaxcp.noise_sd(y), unit * jaxcp.noise_sd(Y), rtol=0.05)


@pytest.mark.parametrize("offset", [3e7, 1e8, 1e10])
@pytest.mark.slow
def test_a_series_that_came_rounded_is_not_valid(offset):
    rounded = np.stack([Y + offset, Y + offset + 100 * (np.arange(100) > 80)]).astype("float32")
    for search in (
        partial(segment, penalty=PENALTY),
        partial(segment, num_changes=2),
        partial(jaxcp.seeded_segment, penalty=PENALTY, cost="linear"),
        partial(jaxcp.bocd, beta0=3.0),
    ):
        assert not search(rounded).valid.any()
    assert not jaxcp.best_split(rounded[0], scale=1.0).valid
    assert np.isnan(
        [jaxcp.sd(rounded[0]), jaxcp.noise_sd(rounded[0]), jaxcp.split_gains(rounded[0])[50]]
    ).all()


def test_what_can_not_be_centred_is_not_valid():
    assert not segment(Y + 1e9 * (np.arange(100) >= 70), penalty=PENALTY).valid
    assert not segment(1e-25 * Y, num_changes=1).valid
    found = segment(np.stack([Y, Y + 1e9, 1 + 1e-9 * Y]), cost=Squares(), num_changes=1)
    assert found.valid.tolist() == [True, False, False]
    assert not jaxcp.bic(np.where(np.arange(100) < 60, 0.1 + 0.2, 0.3)).valid  # float64's own round-off


@pytest.mark.slow
def test_clean_and_smooth_series_stay_valid():
    time = np.linspace(-20, 20, 100)
    batch = np.stack([np.full(100, 5.0), np.full(100, 1e9), np.tanh(time), 1e6 + time, (time > 0) * 1e4])
    assert segment(batch, penalty=PENALTY).valid.all()
    assert segment(batch, num_changes=2).valid.all()


@pytest.mark.slow
def test_priors_move_with_the_centring():
    expected = float(jaxcp.bocd(Y, mu0=0.5).log_evidence)
    assert jaxcp.bocd(Y + 1e9, mu0=1e9 + 0.5).log_evidence == pytest.approx(expected, abs=1e-3)
    slope = jax.grad(lambda hazard, y: jaxcp.bocd(y, hazard=hazard).log_evidence)
    assert slope(0.1, Y + 1e9) == pytest.approx(float(slope(0.1, Y)), rel=1e-3)
    pair = np.stack([Y, Y[::-1] + 1])
    for pooled in (False, True):
        near, far = (jaxcp.fit_bocd(pair + offset, pooled=pooled, num_steps=5) for offset in (0, 1e9))
        np.testing.assert_allclose(far.model.mu0 - 1e9, near.model.mu0, atol=1e-3)
        again = jaxcp.bocd(pair + 1e9, hazard=far.hazard, model=far.model).log_evidence
        assert again.sum() == pytest.approx(float(near.log_evidence.sum()), abs=0.01)


STREAMS = {
    "cusum": lambda level: online.cusum(mean=level + 0.25),
    "focus": lambda level: online.focus(mean=level + 0.25),
    "bocd": lambda level: online.bocd(mu0=level + 0.25, beta0=3.0, max_run_length=15),
    "lags": lambda level: online.bocd(
        model=models.Regression(lags=1), warm_up=Y[:30] + level, max_run_length=15
    ),
}


@pytest.mark.parametrize("name", STREAMS)
@pytest.mark.slow
def test_a_stream_at_a_known_level_is_right_or_not_valid(name):
    expected, detector = online.run(STREAMS[name](0.0), Y)[1], STREAMS[name](1e9 + 7)
    stream = Y + 1e9 + 7
    state, info = online.run(detector, stream[:-1])
    np.testing.assert_allclose(info.statistic, expected.statistic[:-1], atol=2e-3, rtol=1e-3)
    last = detector.step(state, float(stream[-1]))[1]
    assert last.statistic == pytest.approx(float(expected.statistic[-1]), abs=2e-3, rel=1e-3)
    for rounded in (online.run(detector, stream.astype("float32")), jax.jit(online.run)(detector, stream)):
        assert not (rounded[1].valid | rounded[1].alarm).any()


def test_a_stream_far_from_an_unknown_level_is_not_valid_but_a_huge_jump_alarms():
    info = online.run(online.focus(), 1e9 + np.random.default_rng(0).standard_normal(500))[1]
    assert not (info.valid | info.alarm).any()
    for detector in (online.cusum(), online.focus()):
        assert online.run(detector, [0.0, 1.0, 1e9])[1].alarm.tolist() == [False, False, True]
    far, near = (online.calibrate(KEY, online.cusum(mean=mean), 50, num_alarms=512) for mean in (1e9, 0.0))
    assert far.threshold == near.threshold


def optimum(y, min_size, penalty=None, num_changes=None):
    """Optimal partitioning under the mean cost, in float64."""
    n, costs = len(y), np.full((len(y) + 1,) * 2, np.inf)
    for start in range(n - min_size + 1):
        z = y[start:].astype(float) - float(y[start])
        squares = np.cumsum(z * z) - np.cumsum(z) ** 2 / np.arange(1, len(z) + 1)
        costs[start, start + min_size :] = squares[min_size - 1 :]
    if num_changes is None:
        best, starts = np.zeros(n + 1), np.zeros(n + 1, int)
        for stop in range(1, n + 1):
            totals = best[:stop] + costs[:stop, stop] + penalty
            best[stop], starts[stop] = totals.min(), totals.argmin()
        levels = itertools.repeat(starts)
    else:
        best, levels = costs[0], [np.zeros(n + 1, int)]
        for _ in range(num_changes):
            totals = best[:, None] + costs
            best, levels = totals.min(0), [totals.argmin(0), *levels]
    changes = [n]
    for starts in levels:
        if not starts[changes[0]]:
            return changes[:-1]
        changes.insert(0, int(starts[changes[0]]))


def with_outliers(size):
    batch = np.stack([steps(seed, [100, 100, 100], [0, 1.5, 0]) for seed in range(20)])
    batch[np.arange(20), 13 * np.arange(20) + 5] = size
    batch[::4, 280] = -3 * size
    return batch.astype("float32")


@pytest.mark.parametrize(
    "options", [{"penalty": 11.4, "min_size": 2}, {"num_changes": 7, "min_size": 5}], ids=str
)
@pytest.mark.parametrize("cost", ["mean", Squares()], ids=["pruned", "quadratic"])
@pytest.mark.slow
def test_huge_outliers_leave_the_optimum(cost, options):
    search = partial(segment, cost=cost, **options)
    for call, size in ((jax.jit(search), -99_999), (search, -99_999), (search, 1e7)):
        batch = with_outliers(size)
        assert locations(call(batch).is_change) == [optimum(y, **options) for y in batch]


@pytest.mark.slow
def test_an_outlier_too_large_for_the_arithmetic_is_not_valid():
    batch = with_outliers(1e9)
    assert not jax.jit(partial(segment, penalty=11.4))(batch).valid.any()
    assert segment(batch, penalty=11.4).valid.all()


@pytest.mark.slow
def test_the_path_s_penalties_survive_a_huge_outlier():
    y = with_outliers(-99_999)[1]
    path = jax.jit(partial(jaxcp.segment_path, max_changes=5))(y)
    for factor, count in ((0.99, 4), (1.01, 2)):
        assert len(optimum(y, 2, penalty=factor * float(path.max_penalty[4]))) == count


def test_a_step_in_a_quiet_stretch_is_found_beside_a_loud_one():
    rng = np.random.default_rng(0)
    loud = 10 ** rng.uniform(2, 5, (50, 1)) * rng.standard_normal((50, 40))
    batch = np.hstack([loud, np.repeat([0, 20], [12, 13]) + rng.standard_normal((50, 25))])
    found = segment(batch, cost="meanvar", penalty=4 * np.log(65))
    assert found.is_change[:, 52].all()
    assert np.median(found.num_changes) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"penalty": 5.0, "min_size": 5}, {"num_changes": 6, "min_size": 4}], ids=str
)
def test_an_outlier_anywhere_in_a_block_leaves_the_optimum(options):
    batch = np.stack([steps(seed, [70, 70], [0, 1.5]) for seed in range(70)]).astype("float32")
    batch[np.arange(35), 30 + np.arange(35)] = 30_000
    batch[35:] += 10_000 * (np.arange(140) >= 30 + np.arange(35)[:, None])
    found = jax.jit(partial(segment, weights=np.ones(140), **options))(batch)
    assert locations(found.is_change) == [optimum(y, **options) for y in batch]
