import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxcp
from jaxcp import noise
from jaxcp.base.random import threefry
from tests.helpers import KEY, mesh_of, no_compiling

LOGNORMAL = stats.lognorm(0.5)
LAWS = [
    (noise.gaussian(), stats.norm.cdf),
    (noise.student_t(3), stats.t(3, scale=3**-0.5).cdf),
    (noise.student_t(5), stats.t(5, scale=0.6**0.5).cdf),
    (noise.lognormal(0.5), lambda x: LOGNORMAL.cdf(x * LOGNORMAL.std() + LOGNORMAL.mean())),
    (
        noise.contaminated(),
        lambda x: 0.95 * stats.norm.cdf(x * 1.4**0.5) + 0.05 * stats.norm.cdf(x * 1.4**0.5 / 3),
    ),
]


@pytest.mark.parametrize(("sampler", "cdf"), LAWS, ids=[repr(sampler) for sampler, _ in LAWS])
def test_noises_follow_their_laws(sampler, cdf):
    uniform = cdf(np.asarray(sampler(KEY, (500_000,)), float))
    assert stats.kstest(uniform, "uniform").pvalue > 0.001
    assert np.mean(abs(uniform - 0.5) > 0.4995) == pytest.approx(0.001, rel=0.2)
    assert abs(np.corrcoef(uniform[1:], uniform[:-1])[0, 1]) < 0.005


def test_ar1_is_stationary_from_its_first_point():
    covariance = np.cov(noise.ar1(0.6)(KEY, (100_000, 4)).T)
    np.testing.assert_allclose(covariance, 0.6 ** abs(np.arange(4) - np.arange(4)[:, None]), atol=0.02)


def test_the_generator_is_jax_s_threefry():
    key = jax.random.key(123)
    first, second = threefry(jax.random.key_data(key), 0, np.arange(100))
    np.testing.assert_array_equal(first ^ second, jax.random.bits(key, (100,)))


def test_wrong_noise_parameters():
    for make, wrong in (
        (noise.student_t, 2.0),
        (noise.ar1, 1.0),
        (noise.lognormal, 0.0),
        (noise.contaminated, 2.0),
    ):
        with pytest.raises(ValueError, match="must be"):
            make(wrong)
        assert np.isnan(jax.jit(lambda value, make=make: make(value)(KEY, (3,)))(wrong)).all()


def largest(y):
    return jnp.max(y, -1)


@pytest.mark.slow
def test_threshold_and_its_error_match_a_closed_form():
    keys = jax.random.split(KEY, 300)
    found = jax.vmap(lambda key: jaxcp.calibrate(key, largest, jax.random.normal, 10, num_samples=2000))(keys)
    assert found.threshold.mean() == pytest.approx(stats.norm.ppf(0.95**0.1), abs=0.008)
    assert found.std_error.mean() == pytest.approx(float(found.threshold.std()), rel=0.15)


def test_any_number_of_devices_gives_one_threshold_and_parameters_are_traced():
    found = [
        jaxcp.calibrate(KEY, jaxcp.bic, noise.student_t(3), 50, mesh=mesh) for mesh in (mesh_of(1), None)
    ]
    assert found[0] == found[1]
    assert abs(found[0].threshold - 8.805) < 4 * found[0].std_error
    with no_compiling():
        jaxcp.calibrate(KEY, jaxcp.bic, noise.student_t(5), 50, alpha=0.01)


def test_invalid_nulls_are_counted_apart():
    found = jaxcp.calibrate(KEY, lambda y: jnp.where(y[1] > 0, y[0], jnp.nan), noise.gaussian(), 2)
    assert found.num_invalid == pytest.approx(10_000, abs=300)
    assert found.threshold == pytest.approx(1.645, abs=0.08)
    assert not jaxcp.calibrate(KEY, lambda y: jnp.nan, noise.gaussian(), 2).valid


def test_impossible_requests():
    with pytest.raises(ValueError, match="num_samples must be at least 999"):
        jaxcp.calibrate(KEY, largest, noise.gaussian(), 10, alpha=0.001, num_samples=100)
    with pytest.raises(ValueError, match="noise must return the shape"):
        jaxcp.calibrate(KEY, largest, lambda key, shape: jnp.zeros(3), 10)
    with pytest.raises(ValueError, match="noise must be"):
        jaxcp.calibrate(KEY, largest, noise.gaussian, 10)
