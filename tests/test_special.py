"""The special functions in float32, against SciPy and exact sums in float64."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special as exact

from jaxcp.base import special


def spaced(low, high):
    return np.geomspace(low, high, 4001).astype("float32")


def stirling_error(z):
    direct = exact.gammaln(z) - (z - 0.5) * np.log(z) + z - np.log(2 * np.pi) / 2
    return np.where(z < 1000, direct, 1 / (12 * z))  # beyond that, float64 cancels too


CASES = {
    "log1p": (special.log1p, np.log1p, np.r_[np.float32(0), spaced(1e-30, 1e30)], 5e-7, 0),
    "exp_of_negative": (special.exp_of_negative, np.exp, -spaced(1e-10, 80), 1e-5, 0),
    "stirling_error": (special.stirling_error, stirling_error, spaced(1e-3, 1e9), 1e-5, 2e-6),
    "log_gamma_half_step": (
        special.log_gamma_half_step,
        lambda a: np.log(exact.poch(a, 0.5)),
        spaced(1e-3, 1e9),
        1e-6,
        3e-6,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values(name):
    function, reference, x, relative, absolute = CASES[name]
    np.testing.assert_allclose(jax.jit(function)(x), reference(x.astype(float)), rtol=relative, atol=absolute)
    with jax.enable_x64():
        np.testing.assert_allclose(
            function(jnp.asarray(x, float)), reference(x.astype(float)), rtol=1e-7, atol=1e-8
        )


def test_derivatives():
    x = spaced(0.01, 50)
    for function, at, slope in (
        (special.log1p, x, 1 / (1 + x)),
        (special.exp_of_negative, -x, np.exp(-x)),
        (
            special.log_gamma_half_step,
            x,
            exact.digamma(x.astype(float) + 0.5) - exact.digamma(x.astype(float)),
        ),
    ):
        np.testing.assert_allclose(jax.jit(jax.vmap(jax.grad(function)))(at), slope, rtol=2e-4)


def test_the_exponential_has_a_floor_above_the_denormals():
    assert np.finfo("float32").tiny < special.exp_of_negative(jnp.float32(-1e30)) < 1e-34


def test_a_polynomial_has_its_highest_power_first():
    assert special.polynomial((2, -3, 5), jnp.float32(4)) == 2 * 16 - 3 * 4 + 5


def test_ordered_bits_sort_as_their_floats_and_undo_themselves():
    floats = np.array([-np.inf, -2.5, -1e-30, 0, 1e-30, 1, np.inf], "float32")
    ordered = special.ordered_bits(jnp.asarray(floats.view("int32")))
    assert (np.diff(np.asarray(ordered, "int64")) > 0).all()
    np.testing.assert_array_equal(np.asarray(special.ordered_bits(ordered)).view("float32"), floats)


def test_a_compensated_sum_keeps_what_a_plain_one_loses():
    terms = np.random.default_rng(0).random(10**6, "float32")
    (total, _), _ = jax.lax.scan(
        lambda pair, term: (special.compensated_add(*pair, term), None), (0.0, 0.0), terms
    )
    assert total == np.float32(math.fsum(terms.tolist()))


def test_a_wide_number_keeps_small_terms_beside_a_huge_one():
    @jax.jit
    def through(small, huge):
        return special.Wide(small, 0 * small).plus(huge).plus(small).minus(huge)

    assert through(jnp.float32(0.25), jnp.float32(1e15)) == 0.5
    assert special.Wide(jnp.float32(np.inf), jnp.float32(0)).plus(jnp.float32(1)).minus(0) == np.inf
