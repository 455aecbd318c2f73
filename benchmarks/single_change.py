"""`best_split`, `robin` and `permutation_test` beside their peers."""

import jax
import numba
import numpy as np
import scipy.stats
from skchange.interval_scorers import CUSUM

import jaxcp
from benchmarks.numpy_study import gains
from benchmarks.timing import Row, timed

POINTS = 2_000_000


def batch(n, count):
    y = np.random.default_rng(n).standard_normal((count, n)).astype(np.float32)
    return y, jax.device_put(y)


def assert_mostly_equal(ours, theirs):
    """float32 may swap two splits whose gains agree to six digits."""
    assert np.mean(np.asarray(ours) == theirs) > 0.999


@numba.njit(fastmath=True)
def numba_locations(y):
    count, n = y.shape
    locations, statistics = np.empty(count, np.int32), np.empty(count, np.float32)
    weights = np.array([n / max(t * (n - t), 1) for t in range(n)], np.float32)
    for row in range(count):
        mean = y[row].sum() / np.float32(n)
        total, squares, best = np.float32(0), np.float32(0), np.float32(-1)
        for t in range(n):
            gain = total * total * weights[t]
            if 3 <= t <= n - 3 and gain > best:
                best, locations[row] = gain, t
            total += y[row, t] - mean
            squares += (y[row, t] - mean) ** 2
        statistics[row] = best / squares * (n - 1)
    return locations, statistics


def best_split(n):
    y, on_device = batch(n, POINTS // n)
    specs = np.array([(0, t, n) for t in range(3, n - 2)])

    def skchange(groups):
        scorers = ((CUSUM().fit(columns), columns) for columns in groups)
        return np.concatenate(
            [s.evaluate(s.precompute(columns), specs).argmax(0) + 3 for s, columns in scorers]
        )

    def in_groups(size):
        """skchange is fastest on as many series at a time as its arrays leave in the cache."""
        groups = [np.ascontiguousarray(y[at : at + size].T, np.float64) for at in range(0, len(y), size)]
        return timed(lambda: skchange(groups), 0.5)

    ours = timed(lambda: jaxcp.best_split(on_device))
    theirs = min(
        map(in_groups, (32, 64, 128, 256, 512, 1024, 2048, len(y))), key=lambda timing: timing.seconds
    )
    loop = timed(lambda: numba_locations(y))
    assert_mostly_equal(ours.result.location, theirs.result)
    assert_mostly_equal(ours.result.location, loop.result[0])
    yield Row(f"`best_split`, batch, n = {n:,}", "skchange `CUSUM`", ours, theirs, y.size, "point")
    yield Row("the same", "a Numba loop", ours, loop, y.size, "point")


def robin(n):
    y, on_device = batch(n, POINTS // n)

    def numpy():
        mad = 1.4826 * np.median(np.abs(y - np.median(y, -1, keepdims=True)), -1)
        return gains(y).max(-1) / mad**2

    ours, theirs = timed(lambda: jaxcp.robin(on_device)), timed(numpy)
    np.testing.assert_allclose(ours.result.statistic, theirs.result, rtol=1e-3)
    yield Row(f"`robin`, batch, n = {n:,}", "vectorised NumPy", ours, theirs, y.size, "point")


def permutation_test():
    y, on_device = batch(100, 256)
    key, first = jax.random.key(0), on_device[0]

    def scipy_p_value(series):
        return scipy.stats.permutation_test(
            (series,),
            lambda x, axis: gains(np.moveaxis(x, axis, -1)).max(-1),
            permutation_type="pairings",
            vectorized=True,
            n_resamples=9999,
            alternative="greater",
            rng=0,
        ).pvalue

    theirs = timed(lambda: scipy_p_value(y[0]))
    many, one = (timed(lambda x=x: jaxcp.permutation_test(key, x)) for x in (on_device, first))
    np.testing.assert_allclose(many.result.p_value[:20], [scipy_p_value(row) for row in y[:20]], atol=0.03)
    np.testing.assert_allclose(one.result.p_value, theirs.result, atol=0.03)
    scaled = theirs._replace(seconds=theirs.seconds * len(y))
    yield Row("`permutation_test`, batch, n = 100, B = 9,999", "SciPy", many, scaled, len(y), "series")
    yield Row("the same, one series", "SciPy", one, theirs, 1, "series")


def rows(options):
    for n in (50, 1024, 20_000):
        yield from best_split(n)
    for n in (50, 1000):
        yield from robin(n)
    yield from permutation_test()
