"""Sweeps over processes, and checkpoints."""

import json
import socket
import subprocess
import sys
import time
from functools import partial

import jax
import numpy as np
import pytest

import jaxcp
from jaxcp.core import archive
from jaxcp.sweeps import grid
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
from tests.test_distributed import draw
grid = {"shift": [0.0, 1.0]}
jaxcp.sweep(jax.random.key(0), draw, grid, num_reps=20_000, chunk_size=2, keep=True, checkpoint=sys.argv[1])
"""


def draw(key, shift):
    return {"x": jax.random.normal(key) + shift}


run = partial(
    jaxcp.sweep, trial=draw, grid={"shift": [0.0, 1.0]}, num_reps=20_000, keep=True, mesh=mesh_of(1)
)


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


def test_a_killed_sweep_resumes_to_the_same_result(tmp_path, monkeypatch):
    path = tmp_path / "sweep.npz"
    with subprocess.Popen([sys.executable, "-c", SLOW_SWEEP, path], cwd=REFERENCE.parent.parent) as process:
        while not path.exists() and process.poll() is None:
            time.sleep(0.01)
        time.sleep(1.2)
        process.kill()
    done = sum(json.loads(np.load(path)["__header__"].item())["done"].values())
    assert 0 < done < 40_000
    unbroken, absorbed, absorb = run(KEY), [], grid._absorb
    monkeypatch.setattr(grid, "_absorb", lambda *args: (absorbed.append(len(args[2]["x"])), absorb(*args)))
    resumed = run(KEY, checkpoint=path)
    assert sum(absorbed) == 40_000 - done
    np.testing.assert_array_equal(resumed.samples["x"], unbroken.samples["x"])
    assert resumed.rows == [pytest.approx(row) for row in unbroken.rows]


def test_an_interrupted_comparison_resumes(tmp_path, monkeypatch):
    from jaxcp.sweeps import checkpoint, rates

    compare = partial(
        jaxcp.compare,
        KEY,
        {"max": lambda y: y.max()},
        {"g": jaxcp.noise.gaussian()},
        [20, 30],
        mesh=mesh_of(1),
    )
    unbroken, calls, absorb = compare(), iter(range(13)), rates.absorb_tail
    with monkeypatch.context() as patched, pytest.raises(StopIteration):
        patched.setattr(checkpoint, "_SHORTEST_INTERVAL", 0)
        patched.setattr(checkpoint, "_TIME_PER_SAVE_TIME", 0)
        patched.setattr(rates, "absorb_tail", lambda *args: (next(calls), absorb(*args)))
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


def test_a_stored_checkpoint_still_opens(tmp_path):
    (tmp_path / "c").write_bytes((REFERENCE.parent / "stored/checkpoint_v1.npz").read_bytes())
    assert run(KEY, num_reps=100, checkpoint=tmp_path / "c").rows == [
        pytest.approx(row) for row in run(KEY, num_reps=100).rows
    ]
