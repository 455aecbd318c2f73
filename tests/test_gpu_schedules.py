"""What a GPU would run, run on a CPU, beyond the contract suite's small batches."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcp
from jaxcp import noise, online
from jaxcp.backend import arithmetic, tuning
from jaxcp.backend.reductions import MAX, MIN
from jaxcp.backend.vectors import extreme_with, first_argmax
from jaxcp.segmentation.resamples import best_changes
from tests.helpers import KEY, compiler_optimising, gpu_schedule, mesh_of, steps


def assert_as_on_a_cpu(function, *inputs, tolerance=3e-4):
    with compiler_optimising(False):
        expected = jax.jit(function)(*inputs)
        with gpu_schedule():
            got = jax.jit(function)(*inputs)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def three_levels():
    y = np.stack([steps(seed, [30, 18, 27], [0, 3, -2]) for seed in range(3)]).astype("float32")
    y[1, [3, 20, 74]] = np.nan
    return y


@pytest.mark.parametrize("n", [1, 2, 7, 32, 33, 200])
def test_a_gpu_s_scan_and_mad_on_ties_and_gaps(n):
    rng = np.random.default_rng(n)
    y = np.where(rng.random((40, n)) < rng.random((40, 1)), np.nan, rng.integers(0, 4, (40, n)))
    assert_as_on_a_cpu(lambda y: (jaxcp.best_split(y, min_size=1), jaxcp.mad(y)), y)


def test_a_gpu_s_mad_has_the_same_gradient():
    y = three_levels()
    y[0, 5], y[2] = np.inf, np.nan
    assert_as_on_a_cpu(jax.grad(lambda y: jnp.nansum(jaxcp.mad(y))), y)


@pytest.mark.parametrize("total", [20, 1000, 900 - 1e-4, 10_000, 999_983])
def test_a_share_is_rounded_correctly_though_the_division_is_not(total):
    counts, total = np.arange(1, min(total, 5000), dtype="float32"), np.float32(total)
    exact = counts / total
    rough = (exact.view("int32") + np.arange(-2, 3, dtype="int32")[:, None]).view("float32")
    assert (jax.jit(arithmetic._corrected)(rough, counts, total) == exact).all()


def test_one_reduction_finds_an_extreme_and_what_goes_with_it():
    rng = np.random.default_rng(0)
    keys, values = rng.integers(0, 9, (2, 70, 6)).astype("float32")
    keys[:, 0], keys[::2, 1] = np.inf, -np.inf

    def extremes(keys, values):
        return [
            extreme_with(MIN, keys, MAX, values, -np.inf),
            extreme_with(MAX, keys, MIN, values, 9.0),
            jax.vmap(first_argmax, 1)(keys),
        ]

    assert_as_on_a_cpu(extremes, keys, values, tolerance=0)


BAYESIAN_OPTIONS = {
    "a hazard function": {"hazard": lambda length: 1 / (length + 3)},
    "a regression": {"model": jaxcp.models.Regression(trend=True, lags=1)},
    "weights": {"weights": np.linspace(0.5, 2, 75)},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BAYESIAN_OPTIONS)
def test_bayesian_recursions_in_blocks(name, monkeypatch):
    monkeypatch.setattr(tuning, "GPU_WIDE_BLOCK", 8)
    monkeypatch.setattr(tuning, "GPU_NARROW_BLOCK", 4)
    options = BAYESIAN_OPTIONS[name]
    gradient = jax.grad(lambda y: jaxcp.bocd(y, **options).log_evidence.sum())

    def everything(y):
        return jaxcp.bocd(y, **options), jaxcp.changepoint_posterior(y, **options), gradient(y)

    assert_as_on_a_cpu(everything, three_levels())


@pytest.mark.slow
def test_blocks_lose_no_digits_to_an_outlier(monkeypatch):
    monkeypatch.setattr(tuning, "GPU_WIDE_BLOCK", 16)
    y, model = three_levels(), jaxcp.models.KnownVariance(mu0=0.0, variance=1.0)
    y[0, 17] = 1e5
    assert_as_on_a_cpu(lambda y: jaxcp.bocd(y, model=model).cp_prob, y)


def awkward_segments():
    """With gaps, an outlier, a huge step, changes a few points apart, too few points, and an infinity."""
    y = np.stack([steps(seed, [21, 3, 4, 30, 17], [0, 5, -4, 1, -2]) for seed in range(7)]).astype("float32")
    y[1, [0, 3, 20, 74]], y[2, 31], y[3, 40:], y[4, 2:], y[5, 9] = (
        np.nan,
        3e4,
        y[3, 40:] + 3e3,
        np.nan,
        np.inf,
    )
    return y


def with_own_penalties(y):
    return jax.vmap(lambda y, penalty: jaxcp.segment(y, penalty=penalty))(y, jnp.linspace(0.5, 9, len(y)))


def in_two_channels(y):
    search, split = partial(jaxcp.segment, cost=jaxcp.costs.Channels(), penalty=9.0, min_size=1), jax.P("x")
    sharded = jax.shard_map(search, mesh=mesh_of(len(y)), in_specs=split, out_specs=split)
    return sharded(jnp.stack([y, y[:, ::-1]], 1))


WEIGHTS = np.linspace(0, 2, 75)
PATH = partial(jaxcp.segment_path, max_changes=4, min_size=3)
LONG = {"GPU_LONGEST_EXHAUSTIVE": 8, "GPU_LONG_SEARCH_BLOCK": 8}
SEGMENTATIONS = {
    "two stages": (with_own_penalties, {"GPU_WIDE_BLOCK": 16}),
    "sharded channels": (in_two_channels, {"GPU_WIDE_BLOCK": 32}),
    "variances": (
        partial(jaxcp.segment, cost="meanvar", penalty=12.0, min_size=11, weights=WEIGHTS),
        {"GPU_WIDE_BLOCK": 32, "GPU_SEARCH_POINTS": 4 * 75},
    ),
    "path": (PATH, {"GPU_WIDE_BLOCK": 32}),
    "long": (partial(jaxcp.segment, penalty=5.0, min_size=11, weights=WEIGHTS), LONG),
    "long path": (PATH, LONG),
    "seeded": (partial(jaxcp.seeded_segment, penalty=8.0), {"GPU_LONGEST_WALKED": 8}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SEGMENTATIONS)
def test_segmentation_in_blocks(name, monkeypatch):
    search, sizes = SEGMENTATIONS[name]
    for size, value in {"GPU_UNROLL_OF_LONG_STEPS": 2, **sizes}.items():
        monkeypatch.setattr(tuning, size, value)
    assert_as_on_a_cpu(search, awkward_segments())


def with_own_keys(test):
    return jax.vmap(lambda seed, y: test(jax.random.key(seed), y))


@pytest.mark.slow
@pytest.mark.parametrize(
    "test",
    [
        partial(jaxcp.permutation_test, num_permutations=99),
        partial(jaxcp.permutation_test, num_permutations=99, cost="linear"),
        partial(jaxcp.permutation_test, num_permutations=99, statistic=lambda y: jnp.nanmean(y[:9])),
        partial(jaxcp.bootstrap_test, num_resamples=99),
        lambda key, y: jaxcp.wave_test(
            key, y[:72].reshape(12, 6) + 9, np.arange(12) % 3, num_permutations=99
        ),
    ],
    ids=["mean", "linear", "own statistic", "bootstrap", "wave"],
)
def test_resampling_in_chunks_agrees_given_the_same_draws(test, monkeypatch):
    monkeypatch.setattr("jaxcp.backend.shuffles.by_platform", lambda *args, cpu, gpu: cpu(*args))
    monkeypatch.setattr(tuning, "GPU_CHUNK_POINTS", 40_000)
    y = np.random.default_rng(0).standard_normal((7, 75)).astype("float32")
    y[1, [3, 20]], y[2], y[3, 3::18], y[4, 40:] = np.nan, np.nan, y[3, 3::18] + 9, y[4, 40:] + 1
    assert_as_on_a_cpu(lambda y: (test(KEY, y[0]), with_own_keys(test)(jnp.arange(7), y)), y, tolerance=2e-3)


@pytest.mark.slow
def test_shuffles_of_series_without_gaps_agree_given_the_same_draws(monkeypatch):
    monkeypatch.setattr("jaxcp.backend.shuffles.by_platform", lambda *args, cpu, gpu: cpu(*args))
    monkeypatch.setattr(tuning, "GPU_UNROLL_OF_LONG_STEPS", 2)
    y = np.random.default_rng(0).poisson(5, (5, 2, 21)).astype("float32")
    y[1, 0, 4], y[2, 1, 4] = np.inf, -1
    options = {"cost": jaxcp.costs.Channels("poisson"), "weights": np.linspace(1, 1.2, 21), "window": 12}
    assert_as_on_a_cpu(partial(jaxcp.permutation_test, KEY, num_permutations=99, min_size=4, **options), y)


@pytest.mark.slow
def test_only_the_waves_with_a_break_are_tested_again(monkeypatch):
    monkeypatch.setattr("jaxcp.backend.shuffles.by_platform", lambda *args, cpu, gpu: cpu(*args))
    monkeypatch.setattr(tuning, "GPU_CHUNK_POINTS", 200_000)
    y, cell = np.random.default_rng(0).normal(50, 1, (9, 32, 8)).astype("float32"), np.arange(32) % 4
    y[[2, 7], 0::4, 4:] += 9
    y[7, 1::4, 2:] -= 5
    guard = partial(jaxcp.wave_test, KEY, cell=cell, num_permutations=199)
    assert np.sum(np.asarray(guard(y).is_shocked)[[2, 7]], -1).tolist() == [1, 2]
    assert_as_on_a_cpu(guard, y, tolerance=2e-3)


def large_batches_and_simulations():
    """What has a GPU schedule that the contract suite's small batches do not reach."""
    y = np.random.default_rng(0).standard_normal((150, 300))
    calibrate = partial(jaxcp.calibrate, KEY, jnp.max, noise.ar1(0.6), 30, num_samples=3000)
    swept = jaxcp.sweep(KEY, lambda key: {"x": jax.random.normal(key)}, {}, num_reps=20_000, mesh=mesh_of(1))
    return {
        "segment": jaxcp.segment(y, penalty=6.0),
        "cusum": online.run(online.cusum(), y),
        "calibrate": (calibrate(mesh=mesh_of(1)), jax.jit(calibrate)()),
        "sweep": swept.rows[0]["mean"],
    }


@pytest.mark.slow
def test_the_gpu_schedules_of_large_batches_and_simulations(monkeypatch):
    monkeypatch.setattr(tuning, "GPU_UNROLL_OF_LONG_STEPS", 2)  # soon compiled
    expected = large_batches_and_simulations()
    with gpu_schedule():
        chex.assert_trees_all_close(large_batches_and_simulations(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_deferred_program_can_be_sharded_mapped_and_differentiated_twice(monkeypatch):
    monkeypatch.setattr(tuning, "GPU_WIDE_BLOCK", 4)
    monkeypatch.setattr(tuning, "GPU_NARROW_BLOCK", 4)
    split = jax.sharding.PartitionSpec("x")

    def evidence(hazard, y):
        return jaxcp.bocd(y, hazard=hazard).log_evidence

    def transformed(y):
        sharded = jax.shard_map(partial(evidence, 0.1), mesh=mesh_of(3), in_specs=split, out_specs=split)
        return sharded(y), jax.vmap(jax.hessian(evidence), (None, 0))(0.1, y)

    assert_as_on_a_cpu(transformed, three_levels(), tolerance=2e-3)


@pytest.mark.parametrize(("n", "size"), [(8, 8), (50, 41)])
def test_a_gpu_segments_resamples_as_a_cpu_does(n, size, monkeypatch):
    monkeypatch.setattr(tuning, "GPU_NARROW_BLOCK", 8)
    rng = np.random.default_rng(n)
    z = rng.standard_normal((size, 64)) + 2 * np.cumsum(rng.random((size, 64)) < 0.1, 0)
    z = np.pad(z - z.mean(0), ((0, n - size), (0, 0))).astype("float32")
    assert_as_on_a_cpu(partial(best_changes, min_size=3), z, size, np.full(64, 6, "float32"), tolerance=0)
