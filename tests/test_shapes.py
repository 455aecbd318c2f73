"""Calls of many shapes share programs, and get the answers of their own shapes."""

from collections import defaultdict

import jax
import numpy as np
import pytest

import jaxcp
from jaxcp import online
from jaxcp.backend import shapes, tuning
from tests.contract_cases import CASES
from tests.helpers import compiler_optimising, no_compiling, quick_and_slow, steps

ROUNDED = [name for name in CASES if name not in ("wave_test", "permutation_test own")]


@pytest.fixture
def always_rounding(monkeypatch):
    monkeypatch.setattr(tuning, "OWN_SMALL_SHAPES", 0)
    monkeypatch.setattr(tuning, "OWN_LARGE_SHAPES", 0)
    monkeypatch.setattr(shapes, "_own_shapes", defaultdict(set))
    with compiler_optimising(False):
        yield


@pytest.mark.parametrize("name", quick_and_slow(ROUNDED, "bic", "permutation_test", "online.cusum"))
def test_rounding_changes_no_answer_and_shares_a_program(name, always_rounding):
    function = CASES[name].function
    batch = np.stack([steps(seed, [25, 16], [0, 0.8]) for seed in range(3)]).astype("float32")
    batch[1, 5] = np.nan
    got, expected = function(batch), jax.jit(function)(batch)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, rtol=2e-4, atol=2e-4)
    with no_compiling():
        function(batch[:, :37])


def test_a_stream_s_clock_ignores_the_rounding(always_rounding):
    detector, y = online.cusum(), steps(0, [30, 20], [0, 3])
    state, _ = online.run(detector, y[:21])
    state, infos = online.run(detector, y[21:], state)
    whole_state, whole = jax.jit(online.run)(detector, y)
    assert state.time == whole_state.time == 50
    np.testing.assert_array_equal(infos.onset, whole.onset[21:])


def test_options_for_each_series_follow_a_rounded_batch(always_rounding):
    y, thresholds = steps(0, [90], [0]).reshape(3, 1, 30) + np.zeros((2, 1)), np.array([0.0, 1e3])
    assert jaxcp.bic(y, threshold=thresholds).detected.tolist() == [[True, False]] * 3
    with no_compiling():
        jaxcp.bic(np.ones((7, 31)), threshold=np.ones(7))
    assert jax.jit(lambda c: jaxcp.bic(y, c=c).detected)(1e3).shape == (3, 2)


def test_a_user_s_view_of_the_whole_series_is_never_padded(always_rounding):
    class Standardised(jaxcp.costs.Mean):
        def prepared(self, y):
            return self, y / y.std()

    assert np.argmax(jaxcp.split_gains(steps(0, [20, 21], [0, 9]), cost=Standardised())) == 20


@pytest.mark.slow
@pytest.mark.parametrize("n", [41, 300])
def test_ties_and_outliers_do_not_depend_on_the_shape(n, always_rounding):
    batch = np.random.default_rng(0).poisson(1, (6, n)).astype("float32")
    together = jax.jit(lambda y: jaxcp.segment(y, penalty=1.0).is_change)(batch)
    np.testing.assert_array_equal([jaxcp.segment(y, penalty=1.0).is_change for y in batch], together)
    y = steps(0, [n], [0])
    y[[19, 20, 21]] = 0, 1e7, 0.25
    assert jaxcp.locations(jaxcp.segment(y, penalty=30.0).is_change) == [20, 22]
