from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxcp
from jaxcp import models, noise, online
from tests.helpers import KEY, brute_gains, steps

DETECTORS = {
    "bocd": online.bocd(hazard=0.01, mu0=0.0, beta0=3.0, kappa0=0.1, max_run_length=31),
    "cusum": online.cusum(threshold=8.0),
    "focus": online.focus(),
}
STORED = Path(__file__).parent / "stored"
STREAM = steps(0, [60, 40], [0, 6]).astype("float32")
each_detector = pytest.mark.parametrize("name", DETECTORS)


def assert_same(got, expected):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)


def joined(infos):
    return jax.tree.map(lambda *parts: np.hstack(parts), *infos)


@each_detector
def test_any_split_gives_the_same_result_and_the_onset(name):
    detector, infos = DETECTORS[name], []
    whole = online.run(detector, STREAM)[1]
    state = detector.init()
    for x in STREAM[:50]:
        state, info = detector.step(state, x)
        infos.append(info)
    for block in np.split(STREAM[50:], [11, 11]):
        state, info = online.run(detector, block, state)
        infos.append(info)
    assert_same(joined(infos), whole)
    assert_same(jax.lax.scan(detector.step, detector.init(), STREAM)[1], whole)
    first = np.argmax(whole.alarm)
    assert 60 <= first <= 61
    assert 58 <= whole.onset[first] <= 60


@each_detector
def test_nan_and_infinity_leave_the_state_alone(name):
    spoiled = np.insert(STREAM, [10, 10, 10], [np.nan, np.inf, -np.inf])
    clean, info = (online.run(DETECTORS[name], x)[1] for x in (STREAM, spoiled))
    assert np.flatnonzero(~info.valid).tolist() == [11, 12]
    np.testing.assert_allclose(np.delete(info.statistic, [10, 11, 12]), clean.statistic, rtol=1e-5, atol=1e-6)
    np.testing.assert_array_equal(info.onset[info.alarm], clean.onset[clean.alarm] + 3)


@each_detector
def test_a_saved_state_resumes(name, tmp_path):
    detector = DETECTORS[name]
    state = online.run(detector, STREAM[:50])[0]
    online.save(tmp_path / "state", detector, state)
    expected = online.run(detector, STREAM[50:], state)[1]
    for path in (tmp_path / "state", STORED / f"{name}_state_v1.npz"):
        assert_same(online.run(detector, STREAM[50:], online.load(path, detector))[1], expected)


def test_a_foreign_or_damaged_state_is_refused(tmp_path):
    path, detector = tmp_path / "state", online.focus()
    online.save(path, detector, detector.init(3))
    assert online.load(path, detector.with_threshold(3.0)).time.shape == (3,)
    for other, cause in (
        (online.cusum(), "kind"),
        (online.focus(sd=2), "sd"),
        (online.focus(capacity=8), "capacity"),
    ):
        with pytest.raises(ValueError, match=cause):
            online.load(path, other)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ValueError, match="damaged"):
        online.load(path, detector)


def channels_of(model):
    return online.bocd(model=models.Channels(model), num_channels=2, max_run_length=7)


def test_a_state_is_refused_by_a_detector_that_only_looks_alike(tmp_path):
    regression = partial(models.Regression, mu0=0.0, beta0=3.0)
    for own, other, released in (
        (channels_of(models.Poisson(1.0, 1.0)), channels_of(models.Bernoulli()), "channels"),
        (online.cusum(mean=5e6), online.cusum(mean=5e6 + 4), "far"),
        (online.bocd(mu0=1e9, beta0=3.0), online.bocd(mu0=1e9 + 0.1, beta0=3.0), None),
        (online.cusum(), online.cusum(drift=1.0), None),
        (online.bocd(model=regression(trend=True)), online.bocd(model=regression(), num_covariates=1), None),
    ):
        online.save(tmp_path / "state", own, own.init())
        for path in (tmp_path / "state", *([STORED / f"{released}_state_v1.npz"] if released else [])):
            online.load(path, own)
            with pytest.raises(ValueError, match="was saved from a detector"):
                online.load(path, other)


def test_a_released_state_far_from_zero_resumes(tmp_path):
    x = steps(0, [60], [5000])
    detector = online.bocd(model=models.Regression(lags=1), warm_up=x[:30], max_run_length=7)
    online.save(tmp_path / "state", detector, online.load(STORED / "lags_state_v1.npz", detector))
    resumed = online.run(detector, x[30:], online.load(tmp_path / "state", detector))[1]
    np.testing.assert_allclose(
        resumed.log_predictive, online.run(detector, x)[1].log_predictive[30:], atol=5e-3
    )


def test_bocd_equals_the_whole_series_function():
    info = online.run(online.bocd(warm_up=STREAM, max_run_length=31), STREAM)[1]
    whole = jaxcp.bocd(STREAM, max_run_length=31)
    assert_same(
        (info.cp_prob, info.run_length_map, info.alarm), (whole.cp_prob, whole.run_length_map, whole.is_alarm)
    )


@pytest.mark.parametrize("direction", ["both", "up", "down"])
def test_cusum_and_focus_match_brute_force(direction):
    x = steps(1, [40, 30, 30], [5, 7, 2])
    z, signs = (x - 5) / 2, {"both": [1, -1], "up": [1], "down": [-1]}[direction]
    known, unknown, cusum = [], [], []
    for end in range(1, len(z) + 1):
        sums, lengths = np.cumsum(z[:end][::-1])[::-1], np.arange(end, 0, -1)
        cusum.append(max(0, *(max(sign * sums - 0.5 * lengths) for sign in signs)))
        known.append(max(max(np.maximum(sign * sums, 0) ** 2 / (2 * lengths)) for sign in signs))
        counts = np.isin(np.sign(sums / lengths - z[:end].mean()), signs)
        unknown.append(max(0, *np.where(counts, brute_gains(z[:end], 1) / 2, 0)))
    options = {"sd": 2, "direction": direction, "restart": False}
    for detector, expected in (
        (online.cusum(mean=5, **options), cusum),
        (online.focus(mean=5, **options), known),
        (online.focus(**options), unknown),
    ):
        np.testing.assert_allclose(online.run(detector, x)[1].statistic, expected, rtol=1e-4, atol=1e-5)


def test_focus_says_when_it_is_full():
    detector = online.focus(capacity=8, threshold=np.inf)
    assert np.argmax(online.run(detector, np.arange(20.0))[1].overflowed) == 8


@pytest.mark.slow
def test_ten_million_points_stay_accurate():
    """After 10⁷ points around 1,000, each statistic is what float64 gives from the data."""
    x = (1000 + np.random.default_rng(0).standard_normal(10**7)).astype("float32")
    prior = {"hazard": 1e-9, "mu0": 999.0, "beta0": 3.0}
    last = {}
    for name, detector in (
        ("focus", online.focus(threshold=30.0)),
        ("bocd", online.bocd(max_run_length=15, **prior)),
    ):
        state = detector.init()
        for block in x.reshape(10, -1):
            state, last[name] = online.run(detector, block, state)
            assert last[name].valid.all()
            assert not last[name].alarm.any()
    centred, t = x - x.mean(dtype=float), np.arange(1, 10**7)
    gains = np.cumsum(centred)[:-1] ** 2 * 1e7 / (t * (1e7 - t))
    assert last["focus"].statistic[-1] == pytest.approx(gains.max() / 2, rel=0.01)
    assert not last["focus"].overflowed.any()
    assert last["bocd"].run_length_map[-1] == 10**7
    ideal = -0.5 * (centred[-(10**6) :] ** 2 + np.log(2 * np.pi))
    assert np.mean(last["bocd"].log_predictive - ideal, dtype=float) == pytest.approx(0, abs=5e-4)


@pytest.mark.parametrize(
    ("detector", "source", "fresh"),
    [
        (DETECTORS["bocd"], None, lambda rng, shape: rng.standard_normal(shape)),
        (
            online.cusum(mean=5, sd=2),
            noise.student_t(5),
            lambda rng, shape: 5 + 2 * 0.6**0.5 * rng.standard_t(5, shape),
        ),
        (online.focus(), None, lambda rng, shape: rng.standard_normal(shape)),
        (
            online.bocd(model=models.Poisson(2.0, 0.1), max_run_length=15),
            lambda key, shape: jax.random.poisson(key, 20, shape),
            lambda rng, shape: rng.poisson(20, shape),
        ),
    ],
    ids=["bocd", "cusum", "focus", "poisson"],
)
@pytest.mark.slow
def test_the_calibrated_time_between_false_alarms(detector, source, fresh):
    found = online.calibrate(KEY, detector, 200, noise=source)
    alarms = online.run(
        detector.with_threshold(found.threshold), fresh(np.random.default_rng(0), (8, 80_000))
    )[1].alarm
    assert 1 / np.mean(alarms) == pytest.approx(200, rel=0.1)


def test_cusum_s_threshold_matches_the_textbook():
    # Two-sided, k = 0.5 and h = 5 have an average run length of 465.
    assert online.calibrate(KEY, online.cusum(), 465).threshold == pytest.approx(5, abs=0.06)


def test_wrong_arguments():
    with pytest.raises(ValueError, match="mu0 and beta0 must be given"):
        online.bocd()
    with pytest.raises(ValueError, match="warm_up must hold"):
        online.bocd(warm_up=[1, 1, 1])
    with pytest.raises(ValueError, match="state must come from"):
        online.cusum().step(online.cusum().init(3), 0.0)
