"""The conventions that every array function keeps. Add a new function to contract_cases.py."""

import inspect
import subprocess
import sys
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, PartitionSpec

import jaxcp
from jaxcp.backend import tuning
from tests.contract_cases import CASES, NOT_OF_A_SERIES, skip_if_costly
from tests.helpers import (
    KEY,
    compiler_optimising,
    gpu_schedule,
    mesh_of,
    no_compiling,
    older_emitters,
    quick_and_slow,
    steps,
)

N = 48
# Multiples of 1/256, so that adding a large offset rounds nothing.
BATCH = np.stack([np.round(steps(seed, [30, 18], [0, 3]) * 256) / 256 for seed in range(8)]).astype("float32")
LOCATIONS = ("location", "onset", "first", "last")


@pytest.fixture(params=quick_and_slow(CASES, "bic", "noise_sd", "online.focus"), scope="module")
def case(request):
    # These tests compile hundreds of programs and run each once.
    with compiler_optimising(False), older_emitters():
        yield CASES[request.param]


@pytest.fixture(scope="module")
def series_case(case):
    if case.is_panel:
        pytest.skip("test_a_wave_skips_what_is_missing covers it")
    return case


@pytest.fixture
def affordable(case, request):
    skip_if_costly(case, request)


# For the tests that compile further programs, of which all cases would take too long for CI
unless_costly = pytest.mark.usefixtures("affordable")


def fields(result):
    named = result._asdict() if hasattr(result, "_asdict") else {"value": result}
    return {name: np.asarray(value) for name, value in named.items() if value is not None}


def assert_same(got, expected, skip=(), tolerance=2e-4):
    assert got.keys() == expected.keys()
    for name in got.keys() - set(skip):
        assert got[name].shape == expected[name].shape, name
        np.testing.assert_allclose(got[name], expected[name], rtol=tolerance, atol=tolerance, err_msg=name)


def rows(result, index):
    return {name: value[index] for name, value in result.items()}


def assert_invalid(result):
    assert not result.get("valid", np.False_).any()
    for name, value in result.items():
        if value.dtype.kind == "f":
            assert np.isnan(value).all(), name
        elif value.dtype == bool:
            assert not value.any(), name
        elif name in LOCATIONS:
            assert (value == -1).all(), name


def test_every_public_function_is_covered():
    public = {name for name in jaxcp.__all__ if inspect.isfunction(getattr(jaxcp, name))}
    assert public - NOT_OF_A_SERIES == {name.split()[0] for name in CASES if "." not in name}


@unless_costly
def test_batch_equals_vmap_scan_and_shard_map(case):
    expected = fields(case.function(BATCH))
    assert expected.get("valid", np.True_).all()

    @jax.jit
    def transformed(y):
        nested = jax.vmap(case.function)(y.reshape(2, 4, N))
        in_turn = jax.lax.map(case.function, y)
        split = PartitionSpec("x")
        sharded = jax.shard_map(case.function, mesh=mesh_of(2), in_specs=split, out_specs=split)(y)
        return jax.tree.map(lambda a: a.reshape(8, *a.shape[2:]), nested), in_turn, sharded

    for result in transformed(BATCH):
        assert_same(fields(result), expected, skip=case.by_row)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@unless_costly
def test_sharded_input(case, axis_type):
    mesh = jax.make_mesh((2,), ("x",), axis_types=(axis_type,), devices=jax.devices("cpu")[:2])
    sharded = jax.device_put(BATCH, jax.NamedSharding(mesh, PartitionSpec("x")))
    assert_same(fields(case.function(sharded)), fields(case.function(BATCH)))


@unless_costly
def test_a_batch_larger_than_a_chunk(case):
    index = np.arange(150) % 8
    assert_same(
        fields(case.function(BATCH[index])), rows(fields(case.function(BATCH)), index), skip=case.by_row
    )


def test_new_data_and_options_do_not_recompile(case):
    first, second = ({case.option[0]: value} for value in case.option[1:3]) if case.option else ({}, {})
    case.function(BATCH, **first)
    with no_compiling():
        case.function(BATCH + 1, **second)


@pytest.mark.parametrize(("unit", "offset"), [(1, 1000), (1, -30_000), (2.0**-30, 0), (2.0**30, 0)])
def test_unit_and_offset_do_not_matter(case, unit, offset):
    if case.is_stream:
        pytest.skip("a stream's units are options")
    options = {"penalty": 9.1 * unit**2} if case.option[:1] == ("penalty",) and "cost" in case.units else {}
    moved = fields(case.function(BATCH * np.float32(unit) + np.float32(offset), **options))
    restored = {
        name: value / unit ** case.units[name] if name in case.units else value
        for name, value in moved.items()
    }
    rounding = abs(np.spacing(np.float32(offset))) if case.is_level or case.allows_for_rounding else 0
    assert_same(restored, fields(case.function(BATCH)), skip=case.depends_on_unit, tolerance=2e-4 + rounding)


@given(gaps=st.sets(st.integers(0, N - 1), max_size=12))
def test_missing_values_are_skipped(series_case, gaps):
    case = series_case
    if case.counts_time:
        pytest.skip("test_costs.py holds it to the times of its points")
    kept = np.array([t for t in range(N) if t not in gaps])
    with_gaps, padded = np.full((2, 8, N), np.nan, "float32")
    with_gaps[:, kept] = padded[:, : len(kept)] = BATCH[:, kept]
    got, expected = fields(case.function(with_gaps)), fields(case.function(padded))
    for name, value in expected.items():
        if name in LOCATIONS:
            expected[name] = np.where(value >= 0, kept[np.clip(value, 0, len(kept) - 1)], -1)
        if expected[name].shape[-1] == N:
            assert value.dtype != bool or name == "valid" or not got[name][..., list(gaps)].any()
            got[name], expected[name] = got[name][..., kept], expected[name][..., : len(kept)]
    assert_same(got, expected, skip=case.random)


@unless_costly
def test_padding_equals_a_shorter_series(series_case):
    case = series_case
    padded = fields(case.function(np.where(np.arange(N) < 41, BATCH, np.nan).astype("float32")))
    trimmed = {
        name: value[..., :41] if value.shape[-1:] == (N,) else value
        for name, value in rows(padded, 0).items()
    }
    assert_same(trimmed, fields(case.function(BATCH[0, :41])), skip=case.random + case.by_row)


@pytest.mark.slow
def test_a_wave_skips_what_is_missing():
    wave, cell = BATCH[:, :12] + 100, np.arange(8) % 2
    padded = np.pad(wave, ((0, 2), (0, 3)), constant_values=np.nan)
    expected, got = jaxcp.wave_test(KEY, wave, cell), jaxcp.wave_test(KEY, padded, np.arange(10) % 2)
    np.testing.assert_allclose(got.deviation[:, :12], expected.deviation, atol=1e-3)
    assert got.valid and abs(got.p_value - expected.p_value) < 0.15


@unless_costly
def test_the_optimiser_changes_no_answer(case):
    expected = fields(case.function(spoiled()))
    with compiler_optimising(True):
        assert_same(fields(case.function(spoiled())), expected)


def spoiled():
    y = BATCH.copy()
    y[0, 7], y[1, 0], y[2], y[3] = np.inf, -np.inf, np.nan, 0.1
    y[4] = np.where(np.arange(N) % 3, np.nextafter(np.float32(0.1), np.float32(1)), 0.1)
    return y


def test_invalid_series_are_marked_and_leave_the_rest_alone(case):
    got = fields(case.function(spoiled()))
    assert_invalid(rows(got, ([0, 1], [7, 0]) if case.is_stream else slice(0, 5 if case.needs_spread else 2)))
    assert_same(rows(got, slice(5, None)), rows(fields(case.function(BATCH)), slice(5, None)))


@unless_costly
def test_gradients_match_differences_and_survive_invalid_neighbours(case):
    if case.smooth is None:
        pytest.skip("nothing in its result is smooth")

    def total(y):
        result = case.function(y)
        value = getattr(result, case.smooth, result)
        return jnp.sum(jnp.where(jnp.isfinite(value), value, 0))

    gradient = jax.jit(jax.grad(total))
    clean, beside_invalid = gradient(BATCH), gradient(spoiled())
    chex.assert_tree_all_finite(beside_invalid)
    chex.assert_trees_all_close(beside_invalid[5:], clean[5:], rtol=1e-4, atol=1e-5)
    with jax.enable_x64():
        rng = np.random.default_rng(0)
        y, step = BATCH + 1e-3 * rng.standard_normal(BATCH.shape), 1e-7 * rng.standard_normal(BATCH.shape)
        difference = float(total(y + step) - total(y - step)) / 2
    assert np.sum(np.asarray(gradient(y)) * step) == pytest.approx(difference, rel=5e-3)


@unless_costly
def test_integers_and_x64(case):
    whole = np.round(BATCH * 8).astype("int64")
    expected = fields(case.function(whole.astype("float32")))
    assert_same(fields(case.function(whole)), expected)
    if not case.is_panel:
        assert_same(fields(case.function(whole.tolist())), expected)
    with jax.enable_x64():
        precise = fields(case.function(whole + (0 if case.is_stream else 10**11)))
    assert all(value.dtype == np.float64 for value in precise.values() if value.dtype.kind == "f")
    assert_same(precise, expected, skip=case.random, tolerance=2e-3)


def test_float64_far_from_zero_is_centred_or_not_valid(case):
    if case.is_stream or case.is_level:
        pytest.skip("its level is an option, or its result")
    far = BATCH.astype(float) + 1e10
    if case.can_centre:
        assert_same(fields(case.function(far)), fields(case.function(BATCH)), tolerance=1e-3)
    else:
        assert_invalid(fields(case.function(far)))
    assert_invalid(fields(case.function(far.astype("float32"))))


@unless_costly
def test_strict_promotion(case):

    def total(y):
        result = case.function(y)
        return getattr(result, case.smooth, result).ravel()[-1]

    expected = fields(case.function(BATCH))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        # Through `jit`, the rules for `vmap` and `grad` run after the function has returned.
        assert_same(fields(jax.vmap(jax.jit(case.function))(BATCH)), expected, skip=case.by_row)
        if case.smooth is not None:
            jax.jit(jax.grad(jax.jit(total))).lower(BATCH)


@unless_costly
def test_wrong_input_is_named(case):
    function = partial(jaxcp.wave_test, KEY, cell=[0, 1]) if case.is_panel else case.function
    for wrong in (3.0, [[1, 2], [3]], ["a", "b"], BATCH.astype(complex), pd.DataFrame(BATCH.T)):
        with pytest.raises(ValueError, match=r"^(x|xs|y) must"):
            function(wrong)
    if case.option:
        name, *_, wrong = case.option
        with pytest.raises(ValueError, match=f"^{name} must"):
            case.function(BATCH, **{name: wrong})
        assert_invalid(fields(jax.jit(lambda option: case.function(BATCH, **{name: option}))(wrong)))


@unless_costly
def test_empty_batches_and_series(case):
    assert all(len(value) == 0 for value in fields(case.function(BATCH[:0])).values())
    counts = {"num_changes", "max_changes"} & set(getattr(case.function, "keywords", ()))
    if not counts and not case.is_panel:  # no empty series could hold a change
        assert_invalid(fields(case.function(BATCH[:2, :0])))


def test_the_gpu_schedule_gives_the_same_answers(case, monkeypatch):
    for size in ("GPU_UNROLL", "GPU_WIDE_BLOCK", "GPU_NARROW_BLOCK"):
        monkeypatch.setattr(tuning, size, 8)  # several blocks, and soon compiled
    expected = fields(case.function(spoiled()))
    with gpu_schedule():
        got = fields(case.function(spoiled()))
    assert_same(got, expected, skip=case.random)
    if "p_value" in got:  # a GPU shuffles by sorting, so its draws differ
        np.testing.assert_allclose(got["p_value"], expected["p_value"], atol=0.2 if case.is_panel else 0.05)


@unless_costly
def test_lowers_for_cuda(case):
    text = jax.export.export(jax.jit(lambda y: jax.tree.leaves(case.function(y))), platforms=["cuda"])(
        BATCH
    ).mlir_module()
    assert "xla_cpu_small_call" not in text


def test_importing_changes_no_setting_and_loads_no_extra():
    program = """
import os, sys, jax
before = dict(jax.config.values), dict(os.environ)
import jaxcp
[getattr(jaxcp, name) for name in jaxcp.__all__]
jaxcp.bic([1, 2, 3, 7, 8, 9])
assert all(jax.config.values[name] == value for name, value in before[0].items()) and before[1] == dict(os.environ)
assert not {"matplotlib", "polars", "pandas", "typer", "bartz"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
