import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import jaxcp
from jaxcp.backend.arithmetic import share_of
from jaxcp.backend.shuffles import permutations
from tests.helpers import KEY, brute_gains


def null_series(kind, shape):
    rng = np.random.default_rng(0)
    return {"gaussian": rng.standard_normal, "cauchy": rng.standard_cauchy}.get(
        kind, lambda s: rng.random(s) < 0.3
    )(shape)


@jax.jit
def p_values(y):
    keys = jax.random.split(KEY, len(y))
    return jax.vmap(lambda key, rows: jaxcp.permutation_test(key, rows, num_permutations=99))(keys, y)


@pytest.mark.parametrize("kind", ["gaussian", "cauchy", "binary"])
@pytest.mark.parametrize("n", [8, 1000])
@pytest.mark.slow
def test_holds_its_level(n, kind):
    found = p_values(null_series(kind, (1000, 8, n)).astype("float32"))
    rate = found.detected.sum() / found.valid.sum()
    assert rate < 0.058
    if n == 1000 and kind != "binary":  # elsewhere ties make the test conservative
        assert rate > 0.042


@pytest.mark.parametrize("y", [[0, 0, 1, 0, 1, 1, 1], [0.3, -1.2, 0.1, 0.9, 2.2, 0.7, 1.4]])
def test_p_values_scatter_around_enumeration_like_independent_draws(y):
    observed = brute_gains(y).max()
    exact = np.mean([brute_gains(order).max() >= observed - 1e-9 for order in itertools.permutations(y)])
    for series in (np.array(y) * 0.1 + 3, np.insert(np.array(y, float), [0, 3, 7], np.nan)):
        reached = np.asarray(p_values(np.tile(series, (3000, 1)).astype("float32")).p_value) * 100 - 1
        assert reached.mean() == pytest.approx(99 * exact, abs=0.35)
        assert reached.var() == pytest.approx(99 * exact * (1 - exact), rel=0.15)


def test_shuffles_are_uniform():
    _, counts = np.unique(permutations(KEY, 24_000, 4), axis=0, return_counts=True)
    assert len(counts) == 24
    assert scipy.stats.chisquare(counts).pvalue > 0.001


def test_a_p_value_of_exactly_alpha_rejects():
    assert jaxcp.permutation_test(KEY, np.arange(50) > 20, num_permutations=19).detected
    shares = jax.jit(lambda count: share_of(count, 1000, "float32"))(np.arange(1000))
    np.testing.assert_array_equal(shares, (np.arange(1000) / 1000).astype("float32"))


@pytest.mark.slow
def test_own_statistic_agrees_with_the_built_in_one():
    y = np.random.default_rng(1).integers(0, 3, (20, 30))
    for options in ({}, {"window": 12, "direction": "up"}):
        built_in = jaxcp.permutation_test(KEY, y, num_permutations=199, **options)
        own = jaxcp.permutation_test(
            KEY, y, num_permutations=199, statistic=lambda y: jaxcp.bic(y, **options)
        )
        assert (own.location == -1).all()
        np.testing.assert_array_equal(
            own.p_value[built_in.statistic > 1e-6], built_in.p_value[built_in.statistic > 1e-6]
        )


def test_own_statistic_sees_gaps_where_they_were():
    y = np.array([1, 2, 3, 4, 5, 6, 7, 8, np.nan, np.nan])
    found = jaxcp.permutation_test(KEY, y, statistic=lambda y: y[..., 7] + jnp.isfinite(y[..., 9]))
    assert found.p_value == pytest.approx(1 / 8, abs=0.015)


def test_wrong_arguments():
    y = np.arange(10.0)
    with pytest.raises(ValueError, match="key must be"):
        jaxcp.permutation_test(0, y)
    with pytest.raises(ValueError, match="num_permutations must be"):
        jaxcp.permutation_test(KEY, y, num_permutations=0)
    with pytest.raises(ValueError, match="statistic must map"):
        jaxcp.permutation_test(KEY, y, statistic=jnp.cumsum)
