"""Calls of many shapes share programs, and get the answers of their own shapes."""

import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import jaxcp
from jaxcp import noise, online
from jaxcp.backend import shapes, tuning
from tests.contract_cases import CASES, skip_if_costly
from tests.helpers import KEY, compiler_optimising, no_compiling, quick_and_slow, steps

ROUNDED = [name for name in CASES if name not in ("wave_test", "permutation_test own")]


@pytest.fixture
def always_rounding(monkeypatch):
    monkeypatch.setattr(tuning, "OWN_SMALL_SHAPES", 0)
    monkeypatch.setattr(tuning, "OWN_LARGE_SHAPES", 0)
    monkeypatch.setattr(shapes, "_own_shapes", defaultdict(set))
    with compiler_optimising(False):
        yield


@pytest.mark.parametrize("name", quick_and_slow(ROUNDED, "bic", "permutation_test", "online.cusum"))
def test_rounding_changes_no_answer_and_shares_a_program(name, always_rounding, request):
    skip_if_costly(CASES[name], request)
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


@pytest.mark.parametrize("draw", [noise.student_t(3), noise.contaminated(), noise.ar1(0.6)], ids=repr)
def test_noises_share_a_program_and_keep_their_draws(draw, always_rounding):
    np.testing.assert_array_equal(draw(KEY, (3, 41)), jax.jit(lambda draw: draw(KEY, (3, 41)))(draw))
    with no_compiling():
        assert draw(KEY, (2, 37)).shape == (2, 37)


@pytest.mark.slow
@pytest.mark.parametrize("cap", [None, 20])
def test_a_whole_posterior_and_a_hazard_function_are_rounded(cap, always_rounding):
    follow = partial(jaxcp.bocd, hazard=lambda r: 1 / (r + 9), max_run_length=cap, return_posterior=True)
    y = steps(0, [25, 16], [0, 2]).astype("float32")
    chex.assert_trees_all_close(follow(y), jax.jit(follow)(y), atol=1e-4)
    with no_compiling():
        follow(y[:37])


@pytest.mark.slow
def test_a_batch_of_waves_is_rounded(always_rounding):
    rng = np.random.default_rng(0)
    y, history = rng.normal(9, 1, (3, 3, 8, 6)).astype("float32"), rng.normal(9, 1, (8, 5)).astype("float32")
    cell = rng.permuted(np.tile(np.arange(8) % 2, (3, 1)), axis=1)
    guard = partial(jaxcp.wave_test, KEY, history=history, num_cells=2, num_permutations=99, null="relabel")
    chex.assert_trees_all_close(guard(y, cell), jax.jit(guard)(y, cell), atol=1e-3)
    with no_compiling():
        assert guard(y[:2], cell).p_value.shape == (2, 3)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits memory maps")
def test_programs_that_can_not_be_shared_are_dropped_in_time(monkeypatch):
    def num_maps():
        return len(Path("/proc/self/maps").read_text().splitlines())

    def maps_after(n):
        jaxcp.permutation_test(KEY, steps(0, [n], [0]), num_permutations=9, statistic=lambda y: y[-1])
        return num_maps()

    first, second = maps_after(20), maps_after(21)
    each = second - first
    monkeypatch.setattr(tuning, "MOST_MEMORY_MAPS", second + each)
    assert each > 0
    assert max(maps_after(n) for n in range(22, 32)) < second + 4 * each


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
