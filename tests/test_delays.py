"""Delays, and BOCD's alarm with a lag."""

from pathlib import Path

import jax
import numpy as np
import pytest

import jaxcp
from jaxcp import models, online
from tests import enumeration as exact
from tests.helpers import KEY, no_compiling, steps

STORED = Path(__file__).parent / "stored"
PRIOR = {"mu0": 0.0, "beta0": 3.0, "kappa0": 0.1}


def test_cusum_s_delays_match_the_textbook():
    # Two-sided, k = 0.5 and h = 5 have these average run lengths, which count the alarm's own point.
    found = online.delay(KEY, online.cusum(drift=0.5, threshold=5.0), shift=[0, 0.5, 1, 2])
    assert (abs(found.mean + 1 - np.array([465, 38.0, 10.4, 4.01])) < 3 * found.std_error + 0.03).all()
    assert found.std_error[2] < 0.07
    with no_compiling():
        hopeless = online.delay(KEY, online.cusum(threshold=1e6), shift=[0, 0.1, 0.2, 0.3], max_delay=50)
    assert not hopeless.valid.any() and np.isnan(hopeless.mean).all()


@pytest.mark.slow
def test_a_later_change_of_rate_matches_a_direct_simulation():
    detector = online.bocd(model=models.Poisson(2.0, 0.5), lag=30, max_run_length=63)
    before, after = (lambda key, shape, rate=rate: jax.random.poisson(key, rate, shape) for rate in (3, 7))
    found = online.delay(KEY, detector, noise=before, after=after, change_at=40, num_streams=1024)
    counts = np.random.default_rng(0).poisson(np.repeat([3, 7], [40, 60]), (1024, 100))
    delays = np.argmax(online.run(detector, counts)[1].alarm, 1) - 40
    assert abs(found.mean - delays[delays >= 0].mean()) < 4.5 * found.std_error


@pytest.mark.slow
def test_with_a_lag_bocd_is_about_as_quick_as_focus():
    options = {"shift": [0.5, 1, 2, 3], "num_alarms": 512, "num_streams": 512}
    bocd, focus = (
        online.delay_curve(KEY, detector, [500], **options)
        for detector in (online.bocd(mu0=0.0, beta0=3.0, lag=200), online.focus())
    )
    assert (bocd.mean < 2 * focus.mean).all()
    with no_compiling():
        stricter = online.delay_curve(KEY, online.focus(), [2000], **options)
    assert stricter.threshold > focus.threshold and (stricter.mean > focus.mean).all()


def test_the_lag_s_probability_matches_enumeration():
    x, hazard, lag = steps(0, [5, 3], [0, 2]), 0.1, 3
    masks, prob, _ = exact.enumerate_posterior(
        lambda a, b: exact.normal(x[a:b], alpha0=3.0, **PRIOR), len(x), lambda length: hazard
    )
    # The run may also have ended with the last point.
    expected = hazard + (1 - hazard) * prob[masks[:, -lag:].any(1)].sum()
    assert jaxcp.bocd(x, hazard=hazard, lag=lag, **PRIOR).cp_prob[-1] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_each_change_alarms_once_with_its_onset_whole_or_streamed():
    x = steps(1, [100, 100, 100], [0, 2, 0])
    x[[101, 102, 150]] = np.nan
    whole = jaxcp.bocd(x, lag=40, max_run_length=63, **PRIOR)
    info = online.run(online.bocd(lag=40, max_run_length=63, **PRIOR), x)[1]
    np.testing.assert_array_equal(info.alarm, whole.is_alarm)
    assert info.onset[info.alarm].tolist() == jaxcp.locations(whole.is_change)
    np.testing.assert_allclose(info.onset[info.alarm], [100, 200], atol=3)


def test_a_state_resumes_with_a_lag_or_without(tmp_path):
    x = steps(0, [60, 40], [0, 6])
    published, waiting = (online.bocd(hazard=0.01, lag=lag, max_run_length=31, **PRIOR) for lag in (None, 20))
    state, _ = online.run(waiting, x[:50])
    online.save(tmp_path / "state", waiting, state)
    expected = online.run(waiting, x[50:], state)[1]
    resumed, released = (
        online.run(waiting, x[50:], online.load(path, waiting))[1]
        for path in (tmp_path / "state", STORED / "bocd_state_v1.npz")
    )
    np.testing.assert_array_equal(resumed.statistic, expected.statistic)
    np.testing.assert_allclose(released.cp_prob, expected.cp_prob, atol=1e-4)  # it knows of no earlier alarm
    assert released.alarm[10] and released.onset[10] == 60
    without = online.load(tmp_path / "state", published)
    np.testing.assert_array_equal(without.memory.runs.log_mass, state.memory.runs.log_mass)


def test_wrong_arguments():
    with pytest.raises(ValueError, match="shift must be given"):
        online.delay(KEY, online.cusum())
    with pytest.raises(ValueError, match="mean_times must"):
        online.delay_curve(KEY, online.cusum(), [100, 1], shift=1.0)
    with pytest.raises(ValueError, match="below max_run_length"):
        online.bocd(lag=300, **PRIOR)
    with pytest.raises(ValueError, match="lag must"):
        jaxcp.bocd(np.arange(9.0), lag=0)
