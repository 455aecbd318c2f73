import json
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxcp
from jaxcp import noise
from tests.helpers import KEY, mesh_of, no_compiling, reference

ONE = mesh_of(1)
GAUSSIAN = {"gaussian": noise.gaussian()}


def mean_of_draws(key, n, shift):
    return {"mean": jax.random.normal(key, (n,)).mean() + shift}


def block_of_draws(key, size, shift):
    return {"draw": jax.random.normal(key, (size,)) + shift}


def test_means_and_errors_match_theory_and_the_samples():
    result = jaxcp.sweep(KEY, mean_of_draws, {"n": [4, 16], "shift": [0.0, 1e4]}, num_reps=10_000, keep=True)
    assert [(row["n"], row["shift"]) for row in result.rows] == [(4, 0), (4, 1e4), (16, 0), (16, 1e4)]
    for row, samples in zip(result.rows, result.samples["mean"].reshape(4, -1)):
        assert row["std_error"] == pytest.approx(row["n"] ** -0.5 / 100, rel=0.03)
        assert abs(row["mean"] - row["shift"]) < 4 * row["std_error"]
        assert (row["mean"], row["std_error"]) == pytest.approx((samples.mean(), stats.sem(samples)))
    json.dumps(result.to_dict(), allow_nan=False)
    assert result.to_frame().shape == (4, 7)


@pytest.mark.parametrize("batched", [False, True])
def test_draws_depend_on_neither_chunks_nor_devices(batched):
    trial = block_of_draws if batched else partial(mean_of_draws, n=1)
    run = partial(jaxcp.sweep, KEY, trial, {"shift": [0.0]}, num_reps=1001, batched=batched, keep=True)
    (expected,) = run(mesh=ONE).samples.values()
    assert len(np.unique(expected)) > 995
    for options in ({"chunk_size": 7, "mesh": ONE}, {"chunk_size": 600, "mesh": mesh_of(3)}, {}):
        np.testing.assert_array_equal(*run(**options).samples.values(), expected)


def test_floats_and_noise_parameters_are_traced():
    def trial(key, source, shift):
        return {"draw": source(key, ()) + shift}

    jaxcp.sweep(KEY, trial, {"source": [noise.student_t(3)], "shift": [0.0]}, num_reps=10)
    with no_compiling():
        jaxcp.sweep(KEY, trial, {"source": [noise.student_t(4)], "shift": np.linspace(1, 2, 3)}, num_reps=10)


def test_invalid_series_are_not_counted_as_no_change():
    def trial(key):
        return jaxcp.bic((jnp.arange(20) > 9) * jax.random.bernoulli(key))

    rows = {row["metric"]: row for row in jaxcp.sweep(KEY, trial, {}, num_reps=1000, mesh=ONE).rows}
    assert rows["detected"]["mean"] == 1
    assert rows["detected"]["num_invalid"] == pytest.approx(1000 * (1 - rows["valid"]["mean"]))
    assert 440 < rows["detected"]["num_invalid"] < 560


@pytest.mark.parametrize(
    ("trial", "grid", "cause"),
    [
        (lambda key: {"x": 1j}, {}, "metric 'x' must hold real numbers"),
        (lambda key, index: {"x": jnp.zeros(3)}, {"index": [1]}, "must not use the name index"),
        (mean_of_draws, [1], "or a list of at least one dict"),
        (lambda key: 1.0, {}, "trial must return a dict"),
        (mean_of_draws, {"n": 3}, "must be a list"),
        (mean_of_draws, {"n": []}, "at least one value"),
        (mean_of_draws, {"mean": [1]}, "names must be text other than"),
    ],
)
def test_wrong_sweeps(trial, grid, cause):
    with pytest.raises(ValueError, match=cause):
        jaxcp.sweep(KEY, trial, grid, num_reps=10)


def test_long_runs_show_progress(capsys, monkeypatch):
    monkeypatch.setattr("jaxcp.simulation.runner._QUIET_SECONDS", 0)
    jaxcp.sweep(KEY, mean_of_draws, {"n": [4], "shift": [0.0]}, num_reps=10_000)
    printed = capsys.readouterr()
    assert "/10.0k" in printed.err
    assert not printed.out


@pytest.mark.slow
def test_thresholds_and_power_match_the_reference():
    detectors = {"bic": jaxcp.bic, "robin": jaxcp.robin}
    detectors |= {f"windowed_{name}": partial(detector, window=20) for name, detector in detectors.items()}
    noises = GAUSSIAN | {"t3": noise.student_t(3), "t5": noise.student_t(5)}
    noises |= {"lognormal": noise.lognormal(0.5), "contaminated": noise.contaminated(0.05, 3)}
    run = partial(jaxcp.compare, KEY, detectors, noises, [50, 200, 1000], pad_to=[200], mesh=ONE)
    matched = run(num_nulls=20_000, num_reps=5000)
    crossed = run(null_noise=noise.gaussian(), shift=None, num_reps=5000)
    expected = {(row["noise"], int(row["n"]), row["detector"]): row for row in reference("matched_power.csv")}
    assert len(matched.rows) == len(expected)
    for row, other in zip(matched.rows, crossed.rows):
        cell = expected[row["noise"], row["n"], row["detector"]]
        for name in ("threshold", "power", "power_anywhere"):
            assert abs(row[name] - float(cell[name])) < 4 * row[f"{name}_se"], (row, name)
        assert abs(row["fpr"] - 0.05) < 4 * row["fpr_se"]
        assert abs(other["fpr"] - float(cell["fpr_at_gaussian_threshold"])) < 4 * other["fpr_se"]


class Found(NamedTuple):
    statistic: jax.Array
    location: int = 2


TAIL_MEANS = {"two": lambda y: Found(y[-2:].mean()), "three": lambda y: Found(y[-3:].mean())}


@pytest.mark.slow
def test_errors_match_the_scatter_over_keys_when_the_threshold_dominates():
    run = partial(jaxcp.compare, from_end=3, num_nulls=500, num_reps=2000, mesh=ONE)
    results = [run(jax.random.key(seed), TAIL_MEANS, GAUSSIAN, [5]) for seed in range(300)]
    powers = [result.rows[0]["power"] for result in results]
    assert np.mean(powers) == pytest.approx(stats.norm.sf(1.645 - 2**0.5), abs=0.01)
    for table, name in (("rows", "power"), ("rows", "fpr"), ("rows", "threshold"), ("differences", "power")):
        rows = [getattr(result, table)[0] for result in results]
        scatter = np.std([row[name] for row in rows])
        assert np.mean([row[f"{name}_se"] for row in rows]) == pytest.approx(scatter, rel=0.15), (table, name)


def test_comparisons_share_draws_on_any_chunks_and_devices():
    twins = {"a": TAIL_MEANS["two"], "b": TAIL_MEANS["two"]}
    run = partial(jaxcp.compare, KEY, twins, GAUSSIAN, [5], from_end=3, num_reps=5000)
    result = run(mesh=ONE)
    assert (result.differences[0]["power"], result.differences[0]["power_se"]) == pytest.approx(
        (0, 0), abs=1e-8
    )
    assert result == run(chunk_size=3000, mesh=ONE) == run()


def test_detectors_with_a_key_and_their_own_decision():
    shuffled = partial(jaxcp.permutation_test, num_permutations=19, alpha=0.2)
    detectors = {"own": jaxcp.uncalibrated(shuffled), "never valid": partial(jaxcp.bic, min_size=40)}
    own, invalid = jaxcp.compare(KEY, detectors, GAUSSIAN, [50], num_reps=4000, mesh=ONE).rows
    assert own["fpr"] == pytest.approx(0.2, abs=0.03)
    assert np.isnan([own["threshold"], invalid["fpr"], invalid["power"]]).all()
    assert invalid["num_invalid"] == 8000


@pytest.mark.slow
def test_simulations_run_under_strict_promotion():
    source = noise.ar1(0.3, noise.contaminated())

    def results():
        swept = jaxcp.sweep(
            KEY, lambda key: jaxcp.bic(source(key, 20)), {}, num_reps=100, chunk_size=10, mesh=ONE
        )
        compared = jaxcp.compare(KEY, {"bic": jaxcp.bic}, {"ar1": source}, [20], num_reps=100, mesh=ONE)
        offline = jaxcp.calibrate(KEY, jaxcp.bic, source, 20, mesh=ONE)
        online = jaxcp.online.calibrate(KEY, jaxcp.online.cusum(), 20, num_alarms=512)
        return swept.rows, compared.rows, offline.threshold, online.threshold

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        strict = results()
    assert strict == results()


def test_wrong_comparisons():
    with pytest.raises(ValueError, match="from_end must be less"):
        jaxcp.compare(KEY, TAIL_MEANS, GAUSSIAN, [10])
    with pytest.raises(ValueError, match=r"must have \.detected"):
        jaxcp.compare(KEY, {"a": jaxcp.uncalibrated(TAIL_MEANS["two"])}, GAUSSIAN, [20])
    with pytest.raises(ValueError, match="detectors must be a dict"):
        jaxcp.compare(KEY, [jaxcp.bic], GAUSSIAN, [20])
