"""`anomalies`, `segment_means` and `pad`."""

import numpy as np
import pytest

import jaxcp
from jaxcp import anomalies, locations
from tests.helpers import steps


def least_total(z, penalty, point_penalty, min_size, max_size):
    totals = [0.0]
    for stop in range(1, len(z) + 1):
        stretches = (
            totals[start] + penalty + (stop - start) * z[start:stop].var()
            for start in range(max(stop - max_size, 0), stop - min_size + 1)
        )
        totals.append(min([totals[-1] + min(z[stop - 1] ** 2, point_penalty), *stretches]))
    return totals[-1]


@pytest.mark.parametrize(("min_size", "max_size"), [(2, None), pytest.param(5, 40, marks=pytest.mark.slow)])
def test_anomalies_are_the_exhaustive_optimum(min_size, max_size):
    batch = np.stack([steps(seed, [20, 70, 5, 30, 3, 22], [0, 2, -3, 0, 5, 0]) for seed in range(8)])
    batch[:, 110], batch[::2, 40:47] = 9, np.nan
    options = {"penalty": 7.0, "point_penalty": 6.0, "min_size": min_size, "max_size": max_size}
    found = anomalies(3 * batch + 10, baseline=10, scale=3, **options)
    for y, in_stretch, is_point, is_start in zip(
        batch, *map(np.asarray, (found[0], found[1], found.is_start))
    ):
        stretch = np.where(in_stretch, np.cumsum(is_start), 0)
        total = 6 * is_point.sum() + np.nansum(y[~in_stretch & ~is_point] ** 2)
        total += sum(7 + np.sum(stretch == k) * y[stretch == k].var() for k in range(1, stretch.max() + 1))
        assert total == pytest.approx(least_total(y[y == y], 7, 6, min_size, max_size or 150), abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("n", [20, 150, 3000])
def test_the_defaults_hold_their_false_alarms(n):
    found = anomalies(7 + np.random.default_rng(n).standard_normal((1500, n)) / 100)
    assert found.valid.all()
    assert 0.02 < (found.in_stretch | found.is_point).any(-1).mean() < 0.07


@pytest.mark.slow
def test_a_long_anomaly_does_not_move_the_baseline():
    y = steps(0, [4000, 3000, 2000, 10, 990], [0, 3, 0, -2.5, 0])
    y[500] = 1e4
    found = anomalies(y)
    assert locations(found.is_point) == [500]
    np.testing.assert_allclose(
        np.flatnonzero(np.diff(found.in_stretch)) + 1, [4000, 7000, 9000, 9010], atol=3
    )
    assert found.scale == pytest.approx(1, abs=0.03)


def test_segment_means():
    y, is_change = np.array([1, 3, np.nan, 10, 20, np.nan]), np.array([0, 0, 0, 1, 0, 1], bool)
    np.testing.assert_allclose(jaxcp.segment_means(y, is_change), [2, 2, 2, 15, 15, np.nan])
    both = jaxcp.segment_means([y, np.where(y == 3, np.inf, y)], is_change, weights=[3, 1, 1, 0, 2, 1])
    np.testing.assert_allclose(both, [[1.5, 1.5, 1.5, 20, 20, np.nan], [np.nan] * 6])
    long = steps(0, [10**6], [1000]).astype("float32")
    assert jaxcp.segment_means(long, np.zeros(10**6, bool))[0] == pytest.approx(
        long.mean(dtype=float), abs=2e-4
    )
    with pytest.raises(ValueError, match="is_change must be a boolean mask"):
        jaxcp.segment_means(y, [3, 5])


def test_pad():
    np.testing.assert_array_equal(
        jaxcp.pad([[1e9 + 1], (), range(2)]), [[1e9 + 1, np.nan], [np.nan] * 2, [0, 1]]
    )
    assert jaxcp.pad(np.ones((2, n), "float32") for n in (3, 5)).shape == (2, 2, 5)
    with pytest.raises(ValueError, match=r"series\[1\] has \(3, 2\)"):
        jaxcp.pad([np.ones((2, 2)), np.ones((3, 2))])
