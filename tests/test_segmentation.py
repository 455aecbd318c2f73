import itertools

import jax
import numpy as np
import pytest
import ruptures

import jaxcp
from jaxcp import costs, locations, metrics, segment
from jaxcp.backend import tuning
from tests.definitions import Range
from tests.helpers import KEY, gpu_schedule, steps


def squares(x):
    return np.sum((x - x.mean()) ** 2)


@pytest.mark.parametrize("min_size", [1, 2, 7])
@pytest.mark.slow
def test_the_mean_cost_equals_ruptures_after_a_huge_step(min_size):
    batch = np.stack(
        [steps(seed, [100, 80, 120, 5, 95], [0, 1000, 1001, 1004, 1000]) for seed in range(20)]
    ).astype("float32")
    batch[0] = np.arange(400) ** 2 / 1e4  # smooth, so that the slots run out
    for options, count in (({"penalty": 8.0}, 20), ({"num_changes": 3}, 2)):
        found = locations(segment(batch[:count], min_size=min_size, **options).is_change)
        for y, changes in zip(batch.astype(float), found):
            peer = ruptures.KernelCPD("linear", min_size=min_size).fit(y)
            expected = peer.predict(pen=8.0) if count == 20 else peer.predict(n_bkps=3)
            ours, theirs = (sum(map(squares, np.split(y, c))) + 8 * len(c) for c in (changes, expected[:-1]))
            assert min(np.diff([0, *changes, 400])) >= min_size
            assert ours <= theirs + 1e-3


@pytest.mark.parametrize("options", [{"penalty": 6.0}, {"num_changes": 4}])
@pytest.mark.slow
def test_prefix_sums_pruning_and_a_gpu_agree_on_hard_series(options, monkeypatch):
    """Steps run from 1 to 10⁴ sd."""
    rng = np.random.default_rng(0)
    levels = rng.standard_normal((600, 5)) * 10 ** rng.uniform(0, 4, (600, 1))
    batch = levels.repeat(40, 1) + rng.standard_normal((600, 200))
    batch[:100] = rng.poisson(1, (100, 200))
    batch[100:110] = np.arange(200) ** 2 / 1e3 * rng.uniform(1, 2, (10, 1))
    batch[110:200, 70] += 3000
    batch[::7, 150:] = np.nan
    expected = segment(batch, **options).is_change
    monkeypatch.setattr(tuning, "GPU_UNROLL_OF_LONG_STEPS", 2)  # soon compiled
    with gpu_schedule():
        np.testing.assert_array_equal(segment(batch, **options).is_change, expected)
    monkeypatch.setattr(tuning, "LONGEST_BY_PREFIX_SUMS", 0)
    np.testing.assert_array_equal(segment(batch, **options).is_change, expected)
    jax.clear_caches()


@pytest.mark.slow
def test_pruning_equals_ruptures_on_series_too_long_for_prefix_sums():
    y = steps(0, [900, 800, 5, 800], [0, 1000, 1004, 1000]).astype("float32")
    peer = ruptures.KernelCPD("linear", min_size=3).fit(y.astype(float))
    assert locations(segment(y, penalty=6.0, min_size=3).is_change) == peer.predict(pen=6.0)[:-1]
    assert locations(segment(y, num_changes=5, min_size=3).is_change) == peer.predict(n_bkps=5)[:-1]


@pytest.mark.slow
@pytest.mark.parametrize("min_size", [1, 150])
def test_prefix_sums_drop_only_starts_that_cannot_win(min_size):
    """With 150, a segment is longer than a block of stops."""
    rng = np.random.default_rng(0)
    levels = np.cumsum((rng.random((30, 900)) < 0.01) * rng.normal(0, 1.5, (30, 900)), 1)
    batch = (levels + rng.normal(size=levels.shape)).astype("float32")
    by_penalty = segment(batch, penalty=8.0, min_size=min_size).is_change
    by_count = segment(batch, num_changes=3, min_size=min_size).is_change
    for y, *found in zip(batch.astype(float), by_penalty, by_count):
        peer = ruptures.KernelCPD("linear", min_size=min_size).fit(y)
        for mask, expected in zip(found, (peer.predict(pen=8.0), peer.predict(n_bkps=3))):
            ours, theirs = (
                sum(map(squares, np.split(y, c))) + 8 * len(c) for c in (locations(mask), expected[:-1])
            )
            assert min(np.diff([0, *locations(mask), 900])) >= min_size
            assert ours <= theirs + 1e-3


def test_meanvar_equals_ruptures_after_a_huge_step():
    y = (steps(0, [120], [0]) * np.repeat([1, 1, 5], 40) + np.repeat([0, 1000, 1000], 40)).astype("float32")
    peer = ruptures.Dynp("normal", min_size=3, jump=1).fit(y.astype(float))
    assert locations(segment(y, cost="meanvar", num_changes=2, min_size=3).is_change) == peer.predict(2)[:-1]


def test_jit_can_tell_costs_and_models_with_like_fields_apart():
    kinds = costs.Mean(), costs.Rank(), costs.Linear(), costs.Poisson(), Range()
    for a, b in itertools.combinations((*kinds, jaxcp.models.Poisson(1, 1), jaxcp.models.Bernoulli()), 2):
        assert jax.tree.structure(a) != jax.tree.structure(b)


@pytest.mark.slow
def test_long_series():
    y = steps(0, [100_000, 50, 99_950], [1000, 1004, 1000])
    for search in (segment, jaxcp.seeded_segment):
        np.testing.assert_allclose(locations(search(y, penalty=40.0).is_change), [100_000, 100_050], atol=2)
    with pytest.raises(ValueError, match="seeded_segment"):
        segment(np.zeros(300_000), cost=Range(), penalty=1.0)


@pytest.mark.slow
def test_the_path_gives_the_penalised_answers():
    y = steps(0, [20] * 4, [0, 3, 1, 8])
    path = jaxcp.segment_path(y, max_changes=6)
    assert np.isinf(path.max_penalty[0])
    for count in np.flatnonzero(np.isfinite(path.max_penalty[:5])):
        penalty = (path.min_penalty[count] + path.max_penalty[count]) / 2
        np.testing.assert_array_equal(segment(y, penalty=penalty).is_change, path.is_change[count])


@pytest.mark.slow
def test_single_change_functions_take_costs():
    y = steps(0, [80], [0]) * np.repeat([1, 6], 40)
    found = jaxcp.permutation_test(KEY, y, cost="variance", num_permutations=99)
    assert (abs(found.location - 40) <= 2, found.p_value) == (True, pytest.approx(0.01))
    assert jaxcp.bic(y, cost="variance").detected
    assert jaxcp.bootstrap_test(KEY, y, cost="variance", num_resamples=99).detected


@pytest.mark.slow
def test_zero_variance_and_ties():
    rng = np.random.default_rng(0)
    counts = np.r_[rng.poisson(20, 50), np.zeros(40), rng.poisson(20, 50)]
    found = segment(counts, cost="meanvar", penalty=4 * np.log(140))
    assert (locations(found.is_change), np.isfinite(found.cost)) == ([50, 90], True)
    y = rng.standard_normal(100)
    y[41] = y[40]
    assert not segment(y, cost="meanvar", penalty=4 * np.log(100)).is_change.any()


def test_small_cases_that_break_other_libraries():
    assert locations(segment([0] * 14 + [1] * 16, penalty=0.5).is_change) == [14]
    assert locations(segment([0, 1, 0, 0, 1], min_size=2, penalty=0.1).is_change) == []
    assert locations(segment([1, 2, 4], min_size=1, num_changes=1).is_change) == [2]
    with pytest.raises(ValueError, match="num_changes must be at most 2"):
        segment([1, 2, 4], min_size=1, num_changes=3)
    with pytest.raises(ValueError, match="penalty or num_changes"):
        segment([1, 2, 4])


def test_scores():
    assert (metrics.hausdorff([], []), metrics.f1_score([], []), metrics.covering([], [], 10)) == (0, 1, 1)
    assert metrics.hausdorff([], [3]) == metrics.hausdorff([3], []) == np.inf
    assert metrics.f1_score([50], []) == metrics.f1_score([], [50]) == pytest.approx(2 / 3)
    assert metrics.covering([5], [], 10) == metrics.covering([], [5], 10) == 0.5
    assert metrics.f1_score({"a": [20, 22], "b": [80]}, [21]) == pytest.approx(2 * (7 / 12) / (1 + 7 / 12))
    assert metrics.covering([4], [2, 6], 10) == pytest.approx(0.4 * 2 / 4 + 0.6 * 4 / 6)
    assert metrics.hausdorff([10, 50], [12]) == 38
    assert metrics.detection_delay([10, 20, 30], [5, 13, 31]) == [3, np.inf, 1]
