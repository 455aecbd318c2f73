"""A GPU's way through `sweep`, `compare` and `calibrate`, run on the CPU."""

import contextlib
from functools import partial
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcp
from jaxcp import noise
from jaxcp.backend import devices, sizing, tuning
from jaxcp.simulation import checkpoint, moments, tallies
from tests.helpers import KEY, gpu_schedule, mesh_of, no_compiling

ONE = mesh_of(1)


def as_on_a_gpu():
    """The trials here have one schedule, so only the runner need take the device for a GPU."""
    return mock.patch.object(devices, "is_gpu", return_value=True)


def assert_same_tables(got, expected, rel=1e-9):
    def close(value):
        return pytest.approx(value, rel=rel, nan_ok=True) if isinstance(value, float) else value

    for table in ("rows", "differences"):
        assert getattr(got, table, []) == jax.tree.map(close, getattr(expected, table, []))


def awkward_metrics(key):
    x = jax.random.normal(key)
    return {
        "far": x + 1e6,
        "flag": x > 0,
        "gapped": jnp.where(x > 1, jnp.nan, x),
        "infinite": jnp.where(x > 2, jnp.inf, x),
        "never": x * jnp.nan,
        "valid": x > -1,
        "pair": jnp.stack([x, jnp.where(x > 0, jnp.nan, -x)]),
    }


class Found(NamedTuple):
    statistic: jax.Array
    location: jax.Array
    detected: jax.Array
    valid: jax.Array


def peak(y, lowest=-9.0):
    return Found(y.max(), y.argmax(), y.max() > 2, y[0] > lowest)


DETECTORS = {
    "peak": peak,
    "often invalid": partial(peak, lowest=0.0),
    "never valid": partial(peak, lowest=9.0),
    "own": jaxcp.uncalibrated(peak),
    "no location": lambda y: y[-1],
}
sweep = partial(jaxcp.sweep, KEY, awkward_metrics, {}, num_reps=5003, mesh=ONE)
compare = partial(
    jaxcp.compare,
    KEY,
    DETECTORS,
    {"g": noise.gaussian()},
    [6],
    from_end=2,
    tolerance=0,
    num_reps=9001,
    mesh=ONE,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "options"),
    [
        (sweep, {}),
        (sweep, {"keep": True}),
        (sweep, {"quantiles": [0, 0.4, 0.99], "num_reps": 20_001}),
        (compare, {}),
        (compare, {"alpha": 0.4, "shift": None}),
    ],
)
def test_totals_on_the_device_are_those_on_the_host(run, options):
    expected = run(**options)
    with as_on_a_gpu():
        for chunking in ({"chunk_size": 1024}, {"mesh": mesh_of(3)}):
            assert_same_tables(run(**options, **chunking), expected)


@pytest.mark.slow
def test_scores_of_an_alternative_on_the_device():
    spike = {"spike": lambda y: (y.at[3].add(2), jnp.arange(6) == 3)}
    run = partial(
        jaxcp.compare, KEY, {"peak": peak}, {"g": noise.gaussian()}, [6], alternatives=spike, mesh=ONE
    )
    expected = run()
    with as_on_a_gpu():  # a score is a float32, which another program may round otherwise
        assert_same_tables(run(mesh=mesh_of(2)), expected, rel=1e-6)


@pytest.mark.slow
def test_calibrate_on_the_device(monkeypatch):
    calibrate = partial(jaxcp.calibrate, KEY, jnp.max, noise.gaussian(), 6, num_samples=9001)
    expected = calibrate(mesh=ONE)
    monkeypatch.setattr(sizing, "_memory_of", lambda mesh: 2**20)  # for several chunks
    with as_on_a_gpu():
        found = calibrate(mesh=mesh_of(2))
    assert found == expected
    assert not found.threshold.committed


@pytest.mark.slow
@pytest.mark.parametrize("run", [sweep, compare])
def test_an_interrupted_run_resumes_with_either_kind_of_totals(run, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_SHORTEST_INTERVAL", 0)
    monkeypatch.setattr(checkpoint, "_TIME_PER_SAVE_TIME", 0)
    unbroken, scatter = run(), devices.scatter
    resume = partial(run, chunk_size=1024, checkpoint=tmp_path / "c")

    def for_two_more_chunks():
        calls = iter(range(3))  # the first checks the file's sample

        def scatter_or_stop(*args):
            if next(calls, None) is None:
                raise KeyboardInterrupt
            return scatter(*args)

        with mock.patch.object(devices, "scatter", scatter_or_stop), contextlib.suppress(KeyboardInterrupt):
            resume()
        return sum(stage.done for stage in checkpoint.read(tmp_path / "c").stages)

    with as_on_a_gpu():
        first = for_two_more_chunks()
    second = for_two_more_chunks()
    with as_on_a_gpu():
        assert 0 < first < second
        assert_same_tables(resume(), unbroken)


@pytest.mark.slow
def test_an_oversized_block_is_taken_in_pieces(monkeypatch):
    def widest_gap(y):
        return abs(y[:, None] - y).max()

    def results():
        compared = jaxcp.compare(
            KEY, {"gap": widest_gap}, {"g": noise.gaussian()}, [20], num_reps=999, mesh=ONE
        )
        return compared.rows[0]["fpr"], jaxcp.calibrate(KEY, widest_gap, noise.gaussian(), 20, mesh=ONE)

    expected = results()
    monkeypatch.setattr(tuning, "GPU_CHUNK_POINTS", 50_000)
    with gpu_schedule(), mock.patch.object(sizing, "in_chunks", wraps=sizing.in_chunks) as in_chunks:
        assert results() == expected
    assert {jax.tree.leaves(call.args[1])[0].shape for call in in_chunks.call_args_list} == {(1024, 20)}
    assert {call.kwargs["size"] for call in in_chunks.call_args_list} == {64}


def draw(key):
    return {"x": jax.random.normal(key)}


def test_a_chunk_is_read_only_as_totals_and_after_the_next_has_started():
    events, scatter, merge = [], devices.scatter, moments.merge
    with (
        as_on_a_gpu(),
        mock.patch.object(tallies.Chunk, "read", side_effect=AssertionError),
        mock.patch.object(devices, "scatter", lambda *args: (events.append("start"), scatter(*args))[1]),
        mock.patch("jaxcp.simulation.moments.merge", lambda *args: (events.append("read"), merge(*args))),
    ):
        jaxcp.sweep(KEY, draw, {}, num_reps=30, chunk_size=10, mesh=ONE)
    assert events == ["start", "start", "read", "start", "read", "read"]


def passed_on(_, index):
    return index


def summed_table(_, index):
    """It holds many arrays at once, so its largest understates its scratch."""
    tables = jax.lax.optimization_barrier([jnp.arange(1000.0) * (index + k) for k in range(20)])
    return jax.lax.fori_loop(0, 2, lambda _, tables: tables[::-1], tables)[0].sum()


@pytest.mark.slow
@pytest.mark.parametrize("num_devices", [1, 2])
def test_a_chunk_fits_the_card_and_sizing_it_compiles_the_program_that_runs(num_devices, monkeypatch):
    mesh = devices.flat_mesh(mesh_of(num_devices))

    def simulate(map_blocks, indices):
        kept = map_blocks(passed_on, (), indices, gather=False)
        return map_blocks(summed_table, (), kept)

    monkeypatch.setattr("jaxcp.backend.devices._is_cpu", lambda mesh: False)
    monkeypatch.setattr(sizing, "_memory_of", lambda mesh: 2**23)
    count = sizing.blocks_per_chunk(mesh, simulate, 10**6, 1)
    used = sizing.bytes_used(mesh, simulate, count)
    assert 2**19 < used <= 2**21
    with no_compiling():
        simulate(devices.mapper(mesh), devices.scatter(mesh, np.arange(count, dtype=devices.INDEX)))


def test_only_light_blocks_are_taken_in_several_rounds(monkeypatch):
    def count(num_steps):
        def steps(_, index):
            return jax.lax.fori_loop(0, num_steps, lambda _, x: jnp.sin(x), jnp.ones(100) * index)

        return sizing.blocks_per_chunk(ONE, lambda mapped, indices: mapped(steps, (), indices), 2**20, 4096)

    monkeypatch.setattr(sizing, "bytes_used", lambda *args: 0)
    with as_on_a_gpu():
        assert count(10) * 4096 == 2**24
        assert count(10**9) == tuning.BLOCKS_PER_GPU


@pytest.mark.slow
def test_a_cpu_s_checkpoint_resumes_whether_or_not_its_process_had_a_gpu(tmp_path):
    def trial(key):
        return {"sd": jaxcp.sd(jax.random.normal(key, (9,)))}

    run = partial(jaxcp.sweep, KEY, trial, {}, mesh=ONE, checkpoint=tmp_path / "c")
    with mock.patch("jaxcp.backend.compiling._has_only_cpus", return_value=False):
        run(num_reps=100)
    assert run(num_reps=200).rows[0]["num_valid"] == 200
