import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxcp
from tests.helpers import brute_gains, reference, steps


def mad(y):
    return 1.4826 * np.median(np.abs(y - np.median(y, -1, keepdims=True)), -1)


@pytest.mark.parametrize("shape", [(70, 51), (1, 2000)], ids=["sequential", "parallel"])
def test_detectors_match_brute_force(shape):
    y = (np.random.default_rng(0).standard_t(3, shape) + 1000).astype("float32").astype(float)
    n, gains = shape[1], np.array([brute_gains(row) for row in y])
    np.testing.assert_allclose(jaxcp.split_gains(y), gains, rtol=1e-3, atol=1e-4)
    for window in (None, 20):
        size = window or n
        allowed = np.where(np.arange(n) >= n - size + 3, gains, -np.inf)
        for found, scale, threshold in (
            (jaxcp.bic(y, window=window), y.std(-1, ddof=1), 2 * np.log(size)),
            (jaxcp.robin(y, window=window), mad(y), np.log(size) + np.sqrt(size)),
        ):
            np.testing.assert_array_equal(found.location, allowed.argmax(-1))
            np.testing.assert_allclose(found.statistic, allowed.max(-1) / scale**2, rtol=1e-4)
            np.testing.assert_allclose(found.threshold, threshold, rtol=1e-6)
            np.testing.assert_array_equal(found.detected, allowed.max(-1) / scale**2 > threshold)


@given(
    st.lists(
        st.one_of(st.integers(-2, 2), st.floats(-1e6, 1e6, width=32, allow_subnormal=False)),
        min_size=1,
        max_size=24,
    )
)
def test_mad_is_exact_with_ties_and_outliers(values):
    padded = np.pad(np.array(values, float), (0, 24 - len(values)), constant_values=np.nan)
    assert jaxcp.mad(padded) == pytest.approx(mad(np.array(values, float)), rel=1e-5, abs=1e-30)


def test_direction_and_known_scale():
    y = steps(0, [20, 30, 10], [0, 5, 0])
    gains, rises = brute_gains(y), np.array([t > 0 and y[t:].mean() > y[:t].mean() for t in range(60)])
    for direction, allowed in (("up", rises), ("down", ~rises)):
        found = jaxcp.best_split(y, direction=direction, scale=2.0)
        assert found.location == np.where(allowed, gains, 0).argmax()
        assert found.statistic == pytest.approx(gains[allowed].max() / 4, rel=1e-4)


def test_clean_steps_and_ties():
    assert jaxcp.best_split([0] * 14 + [1] * 16).location == 14
    units = np.linspace(0.1, 9.7, 50)[:, None]
    assert (jaxcp.best_split(units * ([0] * 10 + [1] * 10 + [0] * 10)).location == 10).all()
    assert jaxcp.best_split(np.arange(10**6) >= 654_321).location == 654_321


def test_a_window_stays_accurate_after_a_huge_step():
    y = np.tile(steps(0, [4000, 4000], [0, 1000]) + 1e4, (4, 1)).astype("float32")
    np.testing.assert_allclose(jaxcp.best_split(y, window=20).gain, brute_gains(y[0])[-17:].max(), rtol=1e-3)


def test_extreme_units_keep_the_statistic():
    y = steps(0, [30, 20], [0, 2])
    for detector in (jaxcp.bic, jaxcp.robin):
        np.testing.assert_allclose(
            detector(y * [[1e-30], [1e30]]).statistic, detector(y).statistic, rtol=1e-4
        )


def test_a_zero_mad_or_too_few_points_is_not_no_change():
    assert not jaxcp.robin([0] * 30 + [5] * 10).valid
    assert jaxcp.bic([0] * 30 + [5] * 10).detected
    assert not jaxcp.bic([1, 2, 3, 4, 5]).valid


def test_thresholds_replace_the_formula_and_windows_can_be_mapped():
    y = np.stack([steps(0, [30, 20], [0, 2])] * 2)
    assert jaxcp.bic(y, threshold=np.array([1.0, 1e3])).detected.tolist() == [True, False]
    with pytest.raises(ValueError, match="threshold must broadcast"):
        jaxcp.bic(y, threshold=np.ones(3))
    mapped = jax.vmap(lambda window: jaxcp.bic(y, window=window).location)(np.array([10, 50]))
    np.testing.assert_array_equal(mapped, [jaxcp.bic(y, window=window).location for window in (10, 50)])


def test_the_six_assays(data):
    table = np.genfromtxt(data / "indpensim/batch_end.csv", delimiter=",", names=True)
    for row in reference("indpensim.csv"):
        y = table[row["column"]]
        for prefix, window in (("", None), ("windowed_", 20)):
            for name in ("bic", "robin"):
                found = getattr(jaxcp, name)(y, window=window)
                assert found.location == int(row[prefix + "location"])
                assert found.statistic == pytest.approx(float(row[prefix + name]), rel=1e-4)
        p_value, expected = jaxcp.permutation_test(jax.random.key(0), y).p_value, float(row["p_value"])
        assert abs(p_value - expected) < 4 * np.sqrt(expected / 9999)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3, 1025), (40, 1024), (2, 70_001)])
def test_long_series_and_clashing_strides(shape):
    y = 1000 + np.random.default_rng(0).standard_normal(shape).astype("float32")
    y[:, 300:340] = np.nan
    seen, size = np.flatnonzero(y[0] == y[0]), shape[1] - 40
    centred = y[:, seen] - y[:, seen].mean(-1, dtype=float, keepdims=True)
    before = np.arange(3, size - 2)
    gains = centred.cumsum(-1)[:, before - 1] ** 2 * size / (before * (size - before))
    np.testing.assert_allclose(jaxcp.split_gains(y)[:, seen[before]], gains, atol=2e-3)
    np.testing.assert_array_equal(jaxcp.best_split(y).location, seen[before[gains.argmax(-1)]])
    deviations = abs(centred - np.median(centred, -1, keepdims=True))
    np.testing.assert_allclose(jaxcp.mad(y), 1.4826 * np.median(deviations, -1), rtol=1e-4)
