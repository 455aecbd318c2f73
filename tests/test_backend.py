"""The backend changes the speed, and nothing else."""

import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcp
from jaxcp import noise
from jaxcp.backend import compiling, tuning
from jaxcp.backend.cpu.fusion import fused, is_fusing
from jaxcp.backend.loops import long_scan
from jaxcp.backend.sharing import sharing_work
from tests.helpers import KEY

SOURCE = Path(jaxcp.__file__).parent
when_fusing = pytest.mark.skipif(not is_fusing(), reason="this release of JAX needs no tag")


def power(x, *ignored):
    return jax.lax.fori_loop(0, 3, lambda _, total: total * x, x)


@when_fusing
@pytest.mark.parametrize("extra", [jnp.ones(4), jnp.zeros((0, 4)), 1.0], ids=["unused", "empty", "scalar"])
def test_unused_and_constant_arguments(extra):
    """XLA aborts on a tagged call with an unused parameter."""
    x = jnp.arange(4.0)
    for call in (
        lambda x, extra: fused(power)(x, extra),
        lambda x, _: fused(power)(x, extra, jnp.ones(9, bool)),
    ):
        assert (
            "xla_cpu_small_call" in jax.jit(call).trace(x, extra).lower(lowering_platforms=("cpu",)).as_text()
        )
        np.testing.assert_array_equal(jax.jit(call)(x, extra), x**4)
    np.testing.assert_array_equal(jax.jit(lambda: fused(power)(x, extra))(), x**4)


def test_what_can_not_be_fused_runs_unfused():
    x = jnp.arange(5000.0)[::-1]
    for function in (jnp.sort, jnp.max, lambda x: x @ x):
        np.testing.assert_allclose(jax.jit(fused(function))(x), function(x), rtol=1e-6)
    for transform in (jax.vmap, lambda f: jax.vmap(jax.grad(f))):
        np.testing.assert_allclose(jax.jit(transform(fused(power)))(x), transform(power)(x), rtol=1e-6)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_in_blocks_equals_a_plain_one(reverse):
    terms = np.arange(10_001, dtype="int32")
    _, sums = long_scan(lambda total, x: (total + x, total + x), np.int32(0), terms, reverse=reverse)
    np.testing.assert_array_equal(sums, terms[::-1].cumsum()[::-1] if reverse else terms.cumsum())


def test_a_long_block_leaves_a_stream_as_short_ones_do():
    detector, x = jaxcp.online.cusum(), np.random.default_rng(0).standard_normal(10_001)
    in_two, _ = jaxcp.online.run(detector, x[5000:], jaxcp.online.run(detector, x[:5000])[0])
    chex.assert_trees_all_close(jaxcp.online.run(detector, x)[0], in_two)


@when_fusing
def test_loops_are_fused_and_fusing_changes_no_answer(monkeypatch):
    y = np.random.default_rng(0).standard_normal((100, 50)).astype("float32")
    results = []
    for setting in ("1", "0"):
        monkeypatch.setenv("JAXCP_FUSE_LOOPS", setting)
        jax.clear_caches()
        lowered = jax.jit(jaxcp.robin).trace(y).lower(lowering_platforms=("cpu",))
        assert lowered.as_text().count("xla_cpu_small_call") == (2 if setting == "1" else 0)
        results.append(jaxcp.robin(y).statistic)
    jax.clear_caches()
    np.testing.assert_allclose(*results, rtol=1e-5)


class ReducingCost(jaxcp.costs.Mean):
    def score(self, stats, count):
        grid = jnp.linspace(0, 1, 5000).reshape(-1, *[1] * count.ndim)
        return jax.lax.reduce(grid * stats.squares, -np.inf, jnp.maximum, (0,))


def test_a_user_s_cost_may_hold_a_large_reduction():
    assert jaxcp.locations(
        jaxcp.segment([1, 2, 1, 8, 9, 8], cost=ReducingCost(), num_changes=1).is_change
    ) == [3]


def test_an_untested_jax_loads_none_of_the_tag_s_code():
    program = """
import sys, jax, numpy as np
jax.__version__ = "0.99.0"
import jaxcp
[getattr(jaxcp, name) for name in jaxcp.__all__]
assert "xla_cpu_small_call" not in jax.jit(jaxcp.bic).lower(np.ones((64, 20))).as_text()
assert "jaxcp.backend.cpu.small_calls" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_only_the_backend_knows_the_platform():
    hardware = re.compile(
        r"\b(fused|platform_dependent|optimization_barrier|LANES|jax\.(extend|interpreters))\b"
    )
    files = {path.relative_to(SOURCE): path.read_text("utf-8") for path in SOURCE.rglob("*.py")}
    packages = {path.parts[0] for path, text in files.items() if hardware.search(text)}
    assert packages == {"backend"}
    assert not [path for path, text in files.items() if "default_backend" in text or "jax._src" in text]


def seeded_results():
    y = np.random.default_rng(0).standard_normal((40, 30))
    swept = jaxcp.sweep(KEY, lambda key: {"x": noise.gaussian()(key, 9)[0]}, {}, num_reps=99, keep=True)
    return {
        "calibrate": jaxcp.calibrate(KEY, jaxcp.bic, noise.gaussian(), 30, num_samples=3000).threshold,
        "permutation_test": jaxcp.permutation_test(KEY, y[:3]).p_value,
        "bootstrap_test": jaxcp.bootstrap_test(KEY, y[:3], num_resamples=99).p_value,
        "sample_segmentation": jaxcp.sample_segmentation(KEY, y[:3], hazard=0.3).is_change,
        "sweep": swept.samples["x"],
    }


@pytest.mark.slow
def test_retuning_changes_no_seeded_result(monkeypatch):
    expected = seeded_results()
    for name in filter(str.isupper, vars(tuning)):
        monkeypatch.setattr(tuning, name, getattr(tuning, name) // 2)
    jax.clear_caches()
    chex.assert_trees_all_close(seeded_results(), expected, rtol=1e-5)
    jax.clear_caches()


def test_detectors_of_one_series_share_their_common_steps():
    detectors = jaxcp.bic, jaxcp.robin, partial(jaxcp.robin, window=9), partial(jaxcp.bic, window=9, c=3)

    def each(y):
        return [detector(y) for detector in detectors]

    def together(y):
        with sharing_work():
            return each(y), jax.jit(lambda: jaxcp.bic(y, min_size=4))(), jaxcp.bic(y, min_size=4)

    y = np.random.default_rng(0).standard_normal(30).astype("float32")
    shared, nested, direct = jax.jit(together)(y)
    chex.assert_trees_all_close((shared, nested), (jax.jit(each)(y), direct), rtol=1e-5)
    costly = [step for step in jax.make_jaxpr(together)(y).eqns if step.params.get("name") == "run_kernel"]
    assert len(costly) == 4  # one MAD, and a scan for each of three searches


def test_an_option_that_xla_has_dropped_is_left_out(monkeypatch):
    monkeypatch.setattr(compiling, "_WIDE_VECTORS", (("xla_no_such_option", 1),))
    assert compiling.program(lambda x: x + 1)(1) == 2
