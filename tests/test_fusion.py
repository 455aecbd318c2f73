"""Inputs that would leave a tagged call with an unused parameter, on which XLA aborts."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcp
from jaxcp.backend.cpu.fusion import fused
from jaxcp.backend.loops import long_scan


def power(x, *ignored):
    return jax.lax.fori_loop(0, 3, lambda _, total: total * x, x)


@pytest.mark.parametrize("extra", [jnp.ones(4), jnp.zeros((0, 4)), 1.0], ids=["unused", "empty", "scalar"])
def test_unused_and_constant_arguments(extra):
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
    steps = np.arange(10_001, dtype="int32")
    _, sums = long_scan(lambda total, x: (total + x, total + x), np.int32(0), steps, reverse=reverse)
    np.testing.assert_array_equal(sums, steps[::-1].cumsum()[::-1] if reverse else steps.cumsum())


def test_a_long_block_leaves_a_stream_as_short_ones_do():
    detector, x = jaxcp.online.cusum(), np.random.default_rng(0).standard_normal(10_001)
    in_two, _ = jaxcp.online.run(detector, x[5000:], jaxcp.online.run(detector, x[:5000])[0])
    chex.assert_trees_all_close(jaxcp.online.run(detector, x)[0], in_two)
