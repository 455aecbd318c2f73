"""Checkpoints, and sweeps over processes."""

import json
import shutil
import socket
import subprocess
import sys
import time
from functools import partial

import jax
import numpy as np
import pytest

import jaxcp
from jaxcp import noise
from jaxcp.base import archive
from jaxcp.simulation import moments
from tests import released_runs
from tests.helpers import KEY, REFERENCE, mesh_of

PROGRAM = """
import json, sys, jax
if len(sys.argv) > 2:
    address, rank = sys.argv[2], int(sys.argv[3])
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
import jaxcp
key, noises = jax.random.key(0), {"t3": jaxcp.noise.student_t(3)}
trial = lambda key, n: {"fired": jaxcp.bic(jax.random.normal(key, (n,))).detected}
swept = jaxcp.sweep(key, trial, {"n": [30]}, num_reps=100_000, checkpoint=sys.argv[1])
(compared,) = jaxcp.compare(key, {"bic": jaxcp.bic}, noises, [30], num_reps=5000).rows
threshold = float(jaxcp.calibrate(key, jaxcp.bic, noises["t3"], 30).threshold)
print(json.dumps([swept.rows[0]["mean"], compared["threshold"], compared["power"], threshold]))
"""
SLOW_SWEEP = """
import sys, jax, jaxcp
from tests.test_checkpoints import draw
grid = {"shift": [0.0, 1.0]}
jaxcp.sweep(jax.random.key(0), draw, grid, num_reps=20_000, chunk_size=2, keep=True, checkpoint=sys.argv[1])
"""


def draw(key, shift):
    return {"x": jax.random.normal(key) + shift}


run = partial(
    jaxcp.sweep, trial=draw, grid={"shift": [0.0, 1.0]}, num_reps=20_000, keep=True, mesh=mesh_of(1)
)


@pytest.mark.slow
def test_two_processes_give_the_result_of_one(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    jobs = [[tmp_path / "alone"], [tmp_path / "shared", address, "0"], [tmp_path / "shared", address, "1"]]
    processes = [
        subprocess.Popen([sys.executable, "-c", PROGRAM, *job], stdout=subprocess.PIPE, text=True)
        for job in jobs
    ]
    try:
        alone, first, second = (json.loads(p.communicate(timeout=300)[0].splitlines()[-1]) for p in processes)
    finally:
        for process in processes:
            process.kill()
    assert alone == first == second


def test_a_running_sweep_owns_its_file_and_a_killed_one_resumes(tmp_path, monkeypatch):
    path = tmp_path / "sweep.npz"
    with subprocess.Popen([sys.executable, "-c", SLOW_SWEEP, path], cwd=REFERENCE.parent.parent) as process:
        while not path.exists() and process.poll() is None:
            time.sleep(0.01)
        with pytest.raises(ValueError, match="in use by another run"):
            run(KEY, checkpoint=path)
        time.sleep(1.2)
        process.kill()
    done = sum(json.loads(np.load(path)["__header__"].item())["done"].values())
    assert 0 < done < 40_000
    unbroken, absorbed, absorb = run(KEY), [], moments.absorb
    monkeypatch.setattr(moments, "absorb", lambda *args: (absorbed.append(len(args[2]["x"])), absorb(*args)))
    resumed = run(KEY, checkpoint=path)
    assert sum(absorbed) == 40_000 - done
    np.testing.assert_array_equal(resumed.samples["x"], unbroken.samples["x"])
    assert resumed.rows == [pytest.approx(row) for row in unbroken.rows]


def test_an_interrupted_comparison_resumes(tmp_path, monkeypatch):
    from jaxcp.simulation import checkpoint, rates

    compare = partial(
        jaxcp.compare,
        KEY,
        {"max": lambda y: y.max()},
        {"g": jaxcp.noise.gaussian()},
        [20, 30],
        mesh=mesh_of(1),
    )
    unbroken, calls, absorb = compare(), iter(range(13)), rates.absorb_tail

    def absorb_or_interrupt(*args):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        absorb(*args)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(checkpoint, "_SHORTEST_INTERVAL", 0)
        patched.setattr(checkpoint, "_TIME_PER_SAVE_TIME", 0)
        patched.setattr(rates, "absorb_tail", absorb_or_interrupt)
        compare(checkpoint=tmp_path / "c")
    assert compare(checkpoint=tmp_path / "c").to_dict() == unbroken.to_dict()


def test_foreign_and_damaged_checkpoints_are_refused_and_left(tmp_path):
    path = tmp_path / "sweep.npz"
    run(KEY, checkpoint=path)
    saved = path.read_bytes()
    for options, cause in (
        ({"key": jax.random.key(1)}, "different key"),
        ({"key": KEY, "grid": {"shift": [0.0, 2.0]}}, "different grid"),
        ({"key": KEY, "trial": lambda key, shift: draw(key, shift + 1)}, "different function"),
    ):
        with pytest.raises(ValueError, match=cause):
            run(checkpoint=path, **options)
        assert path.read_bytes() == saved
    for damaged in (saved[:1000], saved[:9000] + bytes([saved[9000] ^ 1]) + saved[9001:], b""):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            run(KEY, checkpoint=path)
        assert path.read_bytes() == damaged
    archive.write(path, archive.Format("jaxcp checkpoint", 99), {}, {})
    with pytest.raises(ValueError, match="version 99"):
        run(KEY, checkpoint=path)


def assert_refused(call, path, cause):
    before = path.read_bytes()
    with pytest.raises(ValueError, match=cause):
        call(checkpoint=path)
    assert path.read_bytes() == before


def assert_same_rows(got, expected, tolerance=1e-6):
    def close(value):
        return pytest.approx(value, rel=tolerance) if isinstance(value, float) else value

    rows = expected.to_dict()["rows"]
    assert got.to_dict()["rows"] == [{name: close(value) for name, value in row.items()} for row in rows]


def rare_event(key, shift, limit=3.5, weights=(1.0, 1.0)):
    return {"x": jax.random.normal(key, (2,)) @ np.array(weights) * shift > limit}


@pytest.mark.parametrize(
    "edited",
    [
        lambda key, shift: rare_event(key, 2 * shift),  # which leaves the first cell as it was
        partial(rare_event, limit=3.501),  # and these, all of the first replications
        jax.tree_util.Partial(rare_event, limit=3.501),
        partial(rare_event, weights=(1.0, 1.001)),
    ],
)
def test_any_edit_is_refused_before_an_extension_writes(edited, tmp_path):
    run(KEY, trial=rare_event, num_reps=500, checkpoint=tmp_path / "c")
    assert_refused(partial(run, KEY, trial=edited), tmp_path / "c", "different function")


def test_a_renamed_trial_resumes_but_another_generator_does_not(tmp_path):
    saved = run(KEY, checkpoint=tmp_path / "c")
    assert_same_rows(run(KEY, trial=lambda key, shift: draw(key, shift), checkpoint=tmp_path / "c"), saved)
    with jax.threefry_partitionable(False):
        assert_refused(partial(run, KEY), tmp_path / "c", "results differ")


@pytest.mark.slow
def test_an_edit_to_a_later_noise_is_refused(tmp_path):
    def heavy_tails(key, shape):
        return noise.student_t(3.01)(key, shape)

    released_runs.comparison(checkpoint=tmp_path / "c")
    assert_refused(partial(released_runs.comparison, heavy_tails), tmp_path / "c", "function.*heavy")


@pytest.mark.parametrize("batched", [False, True])
def test_an_extended_sweep_equals_an_unbroken_one(batched, tmp_path):
    trial = (lambda key, size, shift: {"x": jax.random.normal(key, (size,)) + shift}) if batched else draw
    sweep = partial(run, KEY, trial=trial, batched=batched)
    sweep(num_reps=301, checkpoint=tmp_path / "c")
    extended, unbroken = sweep(num_reps=1000, checkpoint=tmp_path / "c"), sweep(num_reps=1000)
    np.testing.assert_array_equal(extended.samples["x"], unbroken.samples["x"])
    assert_same_rows(extended, unbroken)
    assert_refused(partial(sweep, num_reps=999), tmp_path / "c", "can grow, but not fall")


@pytest.mark.slow
def test_an_extended_comparison_equals_an_unbroken_one(tmp_path):
    for counts in ({}, {"num_reps": 2500}, {"num_reps": 3000, "num_nulls": 3000}):
        extended = released_runs.comparison(**counts, checkpoint=tmp_path / "c")
        assert_same_rows(extended, released_runs.comparison(**counts))


@pytest.fixture
def stored(tmp_path):
    return lambda name: shutil.copy(REFERENCE.parent / "stored" / name, tmp_path / name)


@pytest.mark.slow
def test_released_checkpoints_resume_and_extend(stored):
    for name, call, more in (
        ("checkpoint_v1.npz", partial(run, KEY, num_reps=100), 150),
        ("shifts_checkpoint_v1.npz", released_runs.shifts, 21_000),
        ("calibrated_checkpoint_v1.npz", released_runs.comparison, 1500),
    ):
        # The released linear cost rounded otherwise.
        assert_same_rows(call(checkpoint=stored(name)), call(), 1e-4)
        assert_same_rows(call(checkpoint=stored(name), num_reps=more), call(num_reps=more), 1e-4)


@pytest.mark.slow
def test_released_checkpoints_notice_edits_to_later_cells(stored):
    def heavy_tails(key, shape):
        return noise.student_t(4)(key, shape)

    edited = partial(released_runs.shifts, partial(released_runs.detection, scale=1.2))
    assert_refused(edited, stored("shifts_checkpoint_v1.npz"), "'shift': 1.0")
    assert_refused(
        partial(released_runs.comparison, heavy_tails), stored("calibrated_checkpoint_v1.npz"), "heavy"
    )


@pytest.mark.slow
def test_a_corrected_default_is_not_mixed_in_and_the_totals_can_be_read(stored):
    path = stored("costs_checkpoint_v1.npz")
    assert_refused(released_runs.costs, path, "'linear'.*changelog")
    assert [(row["done"], row["value"]) for row in jaxcp.read_checkpoint(path).rows] == [
        (2000, 0.072),
        (2000, 0.269),
    ]

    path = stored("uncalibrated_checkpoint_v1.npz")
    assert_refused(released_runs.RUNS["uncalibrated"], path, "changelog")
    saved = jaxcp.read_checkpoint(path)
    rates = [row["value"] for row in saved.rows if (row["detector"], row["metric"]) == ("linear", "fpr")]
    assert rates == [0.273, 0.382]
    json.dumps(saved.to_dict(), allow_nan=False)
