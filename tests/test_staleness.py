"""A second call sees what a user's function computes now, and draws depend on no setting of the run."""

import types
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcp
from jaxcp import noise, online
from tests.helpers import KEY, mesh_of, no_compiling

GAUSSIAN = noise.gaussian()
settings = types.SimpleNamespace(factor=1.0, table=np.ones(3))


@jax.jit
def jitted(x):
    return x * settings.factor


def loop_body(total, _):
    return total * settings.factor, None


class ScaledSquares(jaxcp.costs.Mean):
    def score(self, stats, count):
        return settings.factor * super().score(stats, count)


WAYS_TO_READ = {
    "an attribute": lambda x: x * settings.factor,
    "an array": lambda x: x * jnp.asarray(settings.table).mean(),
    "a jitted helper": jitted,
    "a loop's body": lambda x: jax.lax.scan(loop_body, x, length=1)[0],
    "a cost": lambda x: jaxcp.split_gains(jnp.repeat(x * jnp.arange(2), 3), cost=ScaledSquares())[3],
}


def before_and_after(call):
    """The results of a call at a factor of 1, and then of 2."""
    results = []
    for factor in (1.0, 2.0):
        settings.factor = settings.table[:] = factor
        results.append(float(call()))
    return results


@pytest.mark.parametrize("way", WAYS_TO_READ)
def test_a_sweep_sees_a_changed_global(way):
    def trial(key):
        return {"x": WAYS_TO_READ[way](jax.random.uniform(key))}

    first, second = before_and_after(lambda: jaxcp.sweep(KEY, trial, {}, num_reps=50).rows[0]["mean"])
    assert second == pytest.approx(2 * first)


def scaled_noise(key, shape):
    return settings.factor * GAUSSIAN(key, shape)


def scaled_max(y):
    return settings.factor * y.max()


def compared(detector, source):
    return jaxcp.compare(KEY, {"d": detector}, {"n": source}, [20], num_reps=100).rows[0]["threshold"]


CALLS = {
    "calibrate's statistic": lambda: jaxcp.calibrate(KEY, scaled_max, GAUSSIAN, 5, num_samples=100).threshold,
    "calibrate's noise": lambda: jaxcp.calibrate(KEY, jnp.max, scaled_noise, 5, num_samples=100).threshold,
    "compare's detector": lambda: compared(scaled_max, GAUSSIAN),
    "compare's innovations": lambda: compared(jnp.max, noise.ar1(0.5, scaled_noise)),
    "ar1": lambda: noise.ar1(0.5, scaled_noise)(KEY, 3)[2],
    "permutation_test": lambda: (
        jaxcp.permutation_test(KEY, np.arange(9), statistic=scaled_max, num_permutations=9).statistic
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_other_calls_see_a_changed_global(name):
    first, second = before_and_after(CALLS[name])
    assert second == pytest.approx(2 * first)


def test_a_stream_s_calibration_sees_a_changed_global():
    calibrate = partial(online.calibrate, KEY, online.cusum(), 100, noise=scaled_noise, num_alarms=512)
    first, second = before_and_after(lambda: calibrate().threshold)
    assert second > 2 * first


def test_an_unchanged_function_does_not_compile_again():
    settings.factor = 3.0
    for call in (CALLS["calibrate's noise"], CALLS["compare's detector"], CALLS["permutation_test"]):
        call()
        with no_compiling():
            call()


def own_generator(key):
    return {"x": jax.random.normal(jax.random.key(jax.random.bits(key), impl="rbg"))}


@pytest.mark.parametrize(
    ("impl", "partitionable", "trial"),
    [
        *((impl, True, lambda key: {"x": jax.random.normal(key)}) for impl in ("rbg", "unsafe_rbg")),
        ("threefry2x32", False, lambda key: {"x": jax.random.normal(key, (3,))[1]}),
        ("threefry2x32", True, own_generator),
    ],
)
def test_no_generator_makes_draws_depend_on_the_chunks(impl, partitionable, trial):
    sweep = partial(
        jaxcp.sweep, jax.random.key(0, impl=impl), trial, {}, num_reps=100, keep=True, mesh=mesh_of(1)
    )
    with jax.threefry_partitionable(partitionable):
        small, whole = (sweep(chunk_size=size).samples["x"] for size in (7, 100))
    np.testing.assert_array_equal(small, whole)
    assert len(set(whole)) == 100


def test_calibrate_maps_over_a_value_that_its_statistic_closes_over():
    def threshold(window):
        return jaxcp.calibrate(
            KEY, partial(jaxcp.bic, window=window), GAUSSIAN, 40, num_samples=500
        ).threshold

    np.testing.assert_allclose(
        jax.vmap(threshold)(jnp.array([10, 30])), [threshold(10), threshold(30)], rtol=1e-5
    )
    factor = jax.grad(lambda c: jaxcp.calibrate(KEY, lambda y: c * y[0], GAUSSIAN, 1).threshold)(2.0)
    assert factor == pytest.approx(1.645, abs=0.06)
