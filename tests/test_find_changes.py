import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
import scipy.stats

import jaxcp
from jaxcp.detection.smoother import Kind, Points, smooth
from tests.detect_cases import CASES, find_all, has_moved, share_right
from tests.helpers import KEY
from tests.null_series import NOISES


@pytest.mark.parametrize(("phi", "white"), [(0.0, 1.0), (0.6, 0.0), (0.8, 0.5), (1.0, 2.0)])
def test_the_smoother_equals_generalised_least_squares(phi, white):
    rng, n = np.random.default_rng(0), 30
    elapsed, y, variance = rng.integers(1, 4, n), rng.normal(size=n), rng.uniform(0.5, 2, n)
    time, index, decay = elapsed.cumsum(), np.arange(n), phi**elapsed
    echoes = np.tril(phi ** abs(time[:, None] - time))
    whiten = np.linalg.inv(np.linalg.cholesky(echoes * variance @ echoes.T + white * np.diag(variance)))

    def step(at):
        return index >= at

    def bend(at):
        return (time - time[at - 1]).clip(0)

    def squares(*more):
        design = whiten @ np.column_stack([np.ones(n), time, step(8), bend(15), step(22), bend(23), *more])
        return np.sum((whiten @ y - design @ np.linalg.lstsq(design, whiten @ y)[0]) ** 2)

    kinds = np.zeros(n, "int32")
    kinds[[8, 15, 22]] = Kind.STEP, Kind.BEND, Kind.BREAK
    fields = y, index >= 0, 1.0 * elapsed, decay, variance, white * variance, 0 * y
    fit = jax.jit(smooth)(Points(*(jnp.asarray(field)[:, None] for field in fields)), kinds[:, None], True)
    assert fit.squares[0] == pytest.approx(squares(), rel=1e-4)
    for at in (4, 12, 19, 26):
        added = [step(at)], [bend(at)], [step(at), bend(at + 1)], [echoes[:, at]]
        gains = fit.step_gain, fit.bend_gain, fit.break_gain, fit.pulse_gain
        expected = [squares() - squares(*more) for more in added]
        np.testing.assert_allclose([gain[at, 0] for gain in gains], expected, rtol=5e-3, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_misleading_series(name):
    count, least = 60, CASES[name].least
    assert share_right(CASES[name], count, seed=0) >= least - 2 * np.sqrt(least * (1 - least) / count)


@pytest.mark.slow
@pytest.mark.parametrize("n", [30, 100])
def test_false_alarms(n):
    """benchmarks/detection.py measures more series, and longer ones."""
    for name, (promise, draw) in NOISES.items():
        if promise:
            assert has_moved(find_all(draw(np.random.default_rng(0), (200, n)))).mean() <= promise + 0.025, (
                name
            )


@pytest.mark.slow
def test_a_short_dip_is_no_surer_than_as_many_outliers():
    rng, dip = np.random.default_rng(0), 20 * (abs(np.arange(200) - 100) <= 1)
    assert np.median(find_all(rng.standard_t(3, (20, 200)) - dip).p_value) > 1e-3
    assert (find_all(rng.normal(size=(20, 200)) - dip).verdict == jaxcp.Verdict.CHANGE).all()


@pytest.mark.slow
def test_shocks_that_die_away_lend_no_evidence_to_a_change():
    shocks = np.random.default_rng(0).normal(size=(2, 100, 200))
    shocks[1] = shocks[0]
    shocks[1, :, 20::30] += 8 * (-1) ** np.arange(6)
    y = scipy.signal.lfilter([1], [1, -0.8], shocks) + 5 * (np.arange(200) >= 125)
    plain, shocked = find_all(y.reshape(200, 200)).p_value.reshape(2, 100)
    assert np.median(plain) < 0.01
    assert np.mean(shocked < plain / 100) <= 0.05


@pytest.mark.slow
def test_a_large_late_step_stands_out_among_a_million_series():
    y = np.random.default_rng(0).normal(size=(20, 200)) - 10 * (np.arange(200) >= 190)
    assert np.median(find_all(y).p_value) < 0.05 / 10**6


def test_detect_refuses_a_period_that_does_not_fit_twice():
    with pytest.raises(ValueError, match="12 points do not fit twice into 20"):
        jaxcp.detect(np.random.default_rng(0).normal(size=20), period=12)


def test_adjusted_p_values():
    p = np.random.default_rng(0).random((3, 9)) ** 4
    holm = [[min(1, max((row >= q).sum() * q for q in row if q <= own)) for own in row] for row in p]
    gapped = np.insert(p, 2, np.nan, 1)
    for control, expected in (
        ("family-wise", holm),
        ("false-discovery", scipy.stats.false_discovery_control(p, axis=1)),
    ):
        got = jaxcp.adjust_p_values(gapped, control=control)
        np.testing.assert_allclose(got, np.insert(expected, 2, np.nan, 1), rtol=1e-5)
    assert jaxcp.adjust_p_values([0.01, 0.01, 0.5], counts_as=[0.5, 0.5, 1])[0] == pytest.approx(0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"period": 1}, "period must be at least 2"),
        ({"period": [4, 11]}, "11 points do not fit twice into 20"),
        ({"period": 11, "time": 3600 * np.arange(20)}, "at least twice"),
        ({"period": "weekly"}, "period"),
        ({"time": np.arange(20)[::-1]}, "time must not decrease"),
        ({"time": np.arange(19)}, "one value for each point"),
        ({"noise": "white"}, "noise"),
        ({"channels": True}, "channels"),
        ({"weights": -np.ones(20)}, "weights"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        jaxcp.find_changes(KEY, np.arange(20.0), **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lognormal", "weekly"])
def test_very_unequal_weights_make_no_change_and_hide_none(kind):
    rng, shape = np.random.default_rng(1), (100, 200)
    weekly = np.resize([1, 1, 1, 1, 1, 1, 400], shape)
    weights = np.exp(3 * rng.standard_normal(shape)) if kind == "lognormal" else weekly
    y = rng.standard_normal(shape) / np.sqrt(weights)
    assert np.mean(jaxcp.find_changes(KEY, y, weights=weights).p_value <= 0.05) <= 0.1
    y[:, 100:] += 8 * np.sqrt(1 / weights[:, :100].sum(1) + 1 / weights[:, 100:].sum(1))[:, None]
    assert np.mean(jaxcp.find_changes(KEY, y, weights=weights).is_change.sum(1) == 1) >= 0.85
