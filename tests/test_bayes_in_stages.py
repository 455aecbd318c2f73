"""A large batch's GPU schedule for BOCD and the posterior, run on the CPU."""

import jax
import numpy as np
import pytest

import jaxcp
from jaxcp.backend import tuning
from tests.helpers import compiler_optimising, gpu_schedule


@pytest.mark.slow
def test_stages_give_the_cpu_s_answers_wherever_a_series_ends(monkeypatch):
    monkeypatch.setattr(tuning, "GPU_WIDE_BLOCK", 4)
    monkeypatch.setattr(tuning, "GPU_NARROW_BLOCK", 4)
    monkeypatch.setattr(tuning, "GPU_CELLS_WORTH_STAGING", 0)
    monkeypatch.setattr(tuning, "GPU_STAGES", 2)
    time = np.arange(26)
    y = np.random.default_rng(0).standard_normal((27, 26)) + 4 * (time >= 9) - 6 * (time >= 16)
    y[time >= np.arange(27)[:, None]] = np.nan  # every length from none to all
    y[20, 3], y[21, 5] = np.nan, np.inf

    def both(y):
        options = {"hazard": lambda length: 1 / (length + 3), "mu0": 0.0, "beta0": 3.0, "kappa0": 0.1}
        return jaxcp.bocd(y, **options), jaxcp.changepoint_posterior(y, **options)

    with compiler_optimising(False):
        expected = both(y)
        with gpu_schedule():
            found = jax.jit(both)(y)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
