"""`compare` on every kind of detector and alternative."""

import json
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxcp
from jaxcp import metrics, noise, online, signals
from tests.helpers import KEY, mesh_of, no_compiling

GAUSSIAN = {"gaussian": noise.gaussian()}
compare = partial(jaxcp.compare, KEY, mesh=mesh_of(1), progress=False)


class Marks(NamedTuple):
    is_change: jax.Array


def jumps(y, penalty):
    """A detector of many changes that compiles quickly."""
    return Marks(abs(jnp.diff(y, prepend=y[0])) > penalty)


def last_mean(y):
    return y[..., -4:].mean()


def louder(y):
    time = jnp.arange(y.shape[-1])
    return y * jnp.where(time >= 6, 3, 1), time == 6


def assert_near(row, name, expected):
    assert abs(row[name] - expected) < 4 * row[f"{name}_se"], (row, name, expected)


def test_a_list_of_shifts_gives_what_each_gives_alone():
    run = partial(compare, {"mean": last_mean}, GAUSSIAN, [10], from_end=4, num_reps=4000)
    rows = run(shift=np.array([0.5, 1])).rows
    for row, shift in zip(rows, (0.5, 1.0), strict=True):
        assert_near(row, "power_anywhere", stats.norm.sf(1.645 - 2 * shift))
        with no_compiling():
            assert row == pytest.approx(run(shift=shift).rows[0] | {"shift": shift}, nan_ok=True)


def test_channels_and_a_change_of_variance_match_theory():
    def energy(y):
        assert y.shape == (3, 10)
        return (y[:, 6:] ** 2).sum()

    result = compare(
        {"energy": energy}, GAUSSIAN, [10], num_channels=3, shift=0.5, from_end=4, alternatives={"sd": louder}
    )
    (shifted, scaled), threshold = result.rows, stats.chi2.isf(0.05, 12)
    assert [(row["alternative"], row["shift"]) for row in result.rows] == [("shift", 0.5), ("sd", None)]
    assert_near(shifted, "threshold", threshold)
    assert_near(shifted, "power_anywhere", stats.ncx2.sf(threshold, 12, 3))
    assert_near(scaled, "power_anywhere", stats.chi2.sf(threshold / 9, 12))
    calibrated = jaxcp.calibrate(KEY, energy, noise.gaussian(), 10, num_channels=3, mesh=mesh_of(1))
    assert abs(calibrated.threshold - threshold) < 4 * calibrated.std_error
    json.dumps(result.to_dict(), allow_nan=False)


@pytest.mark.slow
def test_a_penalty_is_matched_and_scored_as_a_loop_would():
    signal = signals.steps(KEY, 30, 3, min_jump=3.0, max_jump=5.0)
    detectors = {"by penalty": jumps, "by statistic": lambda y: jnp.nanmax(abs(jnp.diff(y)))}
    result = compare(detectors, GAUSSIAN, [30], alternatives={"steps": signal}, tolerance=1, pad_to=[40])
    row, exact = result.rows
    assert row["threshold"] == pytest.approx(exact["threshold"], rel=2e-3)
    assert result.differences[0]["fpr"] == pytest.approx(0, abs=1e-3)
    assert np.isnan(exact["f1"])

    y = np.asarray(signal.mean) + np.random.default_rng(0).standard_normal((10_000, 30))
    found = metrics.locations(abs(np.diff(y, prepend=y[:, :1])) > row["threshold"])
    true = metrics.locations(signal.is_change)
    is_near = [[any(abs(guess - change) <= 1 for guess in own) for change in true] for own in found]
    assert_near(row, "power", np.mean(is_near))
    assert_near(row, "f1", np.mean([metrics.f1_score(true, own, margin=1) for own in found]))
    assert_near(row, "covering", np.mean([metrics.covering(true, own, 30) for own in found]))


@pytest.mark.slow
def test_errors_of_a_matched_penalty_match_the_scatter_over_keys():
    def random_step(key, y):
        time, onset = jnp.arange(len(y)), jax.random.randint(key, (), 2, 10)
        return y + 3 * (time >= onset), time == onset

    detectors = {"raw": jumps, "clipped": lambda y, penalty: jumps(y.clip(-1.5, 4), penalty)}
    options = {"alternatives": {"step": random_step}, "num_nulls": 500, "num_reps": 1000, "tolerance": 0}
    results = [
        jaxcp.compare(jax.random.key(seed), detectors, GAUSSIAN, [12], mesh=mesh_of(1), **options)
        for seed in range(80)
    ]
    assert np.mean([result.rows[0]["fpr"] for result in results]) == pytest.approx(0.05, abs=0.005)
    for table in ("rows", "differences"):
        for name in ("fpr", "power", "f1", "covering"):
            rows = [getattr(result, table)[0] for result in results]
            scatter = np.std([row[name] for row in rows])
            assert np.mean([row[f"{name}_se"] for row in rows]) == pytest.approx(scatter, rel=0.25), (
                table,
                name,
            )


def fires_at(function, option):
    return lambda y, threshold: function(y, **{option: threshold}).is_change.any(-1)


def alarms_at(detector):
    return lambda y, threshold: online.run(detector.with_threshold(threshold), y)[1].alarm.any(-1)


def anomalous_at(y, threshold):
    found = jaxcp.anomalies(y, penalty=threshold, point_penalty=threshold, baseline=0, scale=1)
    return (found.in_stretch | found.is_point).any(-1)


# Each detector, and how a user would run it at the threshold that `compare` reports.
BUILT_IN = {
    "segment": (jaxcp.segment, fires_at(jaxcp.segment, "penalty")),
    "segment, one change": (partial(jaxcp.segment, num_changes=1), None),
    "segment_path": (partial(jaxcp.segment_path, max_changes=2), None),
    "seeded_segment": (partial(jaxcp.seeded_segment, penalty=1.0), None),
    "anomalies": (partial(jaxcp.anomalies, baseline=0, scale=1), anomalous_at),
    "bocd": (jaxcp.bocd, fires_at(jaxcp.bocd, "threshold")),
    "online.cusum": (online.cusum(), alarms_at(online.cusum())),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_detectors_need_no_adapter(name):
    detector, fires = BUILT_IN[name]
    (row,) = compare({name: detector}, GAUSSIAN, [24], shift=5.0, from_end=8, tolerance=2, num_reps=2000).rows
    assert_near(row, "fpr", 0.05)
    assert row["power"] > 0.8
    assert row["num_invalid"] == 0
    if fires is not None:
        nulls = np.random.default_rng(0).standard_normal((2000, 24))
        assert_near(row, "fpr", np.mean(fires(nulls, row["threshold"])))


@pytest.mark.slow
def test_a_posterior_is_about_as_powerful_as_the_likelihood_ratio():
    detectors = {"posterior": jaxcp.changepoint_posterior, "bic": jaxcp.bic}
    result = compare(detectors, GAUSSIAN, [60], num_reps=2000)
    assert_near(result.rows[0], "fpr", 0.05)
    assert result.differences[0]["power"] > -0.15


def test_a_hidden_penalty_keeps_its_own_rate_and_says_so():
    hidden = {"hidden": lambda y: jumps(y, 2.0)}
    with pytest.warns(UserWarning, match="keeps its own false-positive rate") as caught:
        (row,) = compare(hidden, GAUSSIAN, [2], from_end=1, num_reps=2000).rows
    assert caught[0].filename == __file__
    assert np.isnan(row["threshold"])
    assert_near(row, "fpr", 2 * stats.norm.sf(2**0.5))


@pytest.mark.slow
def test_a_comparison_of_alternatives_resumes_and_notices_an_edit(tmp_path):
    run = partial(compare, {"jumps": jumps}, GAUSSIAN, [10], num_nulls=500, alternatives={"sd": louder})
    path = tmp_path / "run.npz"
    run(num_reps=700, checkpoint=path)
    assert run(num_reps=1500, checkpoint=path).rows == [pytest.approx(run(num_reps=1500).rows[0])]
    assert "f1" in {row["metric"] for row in jaxcp.read_checkpoint(path).rows}
    with pytest.raises(ValueError, match="different function"):
        run(num_reps=1500, checkpoint=path, alternatives={"sd": lambda y: louder(2 * y)})
    with pytest.raises(ValueError, match="different alternatives"):
        run(num_reps=1500, checkpoint=path, alternatives=None, shift=None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shift": []}, "at least one"),
        ({"shift": [1, np.inf]}, "finite"),
        ({"alternatives": [louder]}, "alternatives must be a dict"),
        ({"alternatives": {"a": lambda y: y}}, "must return a pair"),
        ({"alternatives": {"a": lambda y: (y[1:], y > 0)}}, "keep the series' shape"),
        ({"alternatives": {"a": lambda y: (y, 5)}}, "boolean mask of 20 points"),
        ({"alternatives": {"a": signals.teeth()}}, "of a length in lengths"),
        ({"alternatives": {"a": signals.teeth}}, "such as signals.teeth"),
        ({"num_channels": 0}, "num_channels"),
        ({"num_channels": 2, "detectors": {"a": lambda y: y.max(-1)}}, "one statistic a series"),
        ({"num_channels": 2, "detectors": {"a": online.cusum()}}, r"shape \(2, 20\) as one"),
        ({"num_channels": 2, "detectors": {"a": jaxcp.bic}}, r"shape \(2, 20\) as one"),
        ({"detectors": {"a": online.cusum}}, "got the function itself"),
        ({"detectors": {"a": jaxcp.detect}}, "such as find_changes"),
        ({"detectors": {"a": lambda y: (y, y)}}, "must return a number"),
    ],
)
def test_wrong_calls(options, cause):
    with pytest.raises(ValueError, match=cause):
        compare(**{"detectors": {"a": last_mean}, "noises": GAUSSIAN, "lengths": [20]} | options)


def test_a_plot_shows_each_detector_s_power(tmp_path):
    detectors = {"$mean$": last_mean, "_last": lambda y: y[-1]}
    result = compare(detectors, GAUSSIAN, [10], shift=[1, 0.5], from_end=4, num_reps=500)
    figure = result.plot(tmp_path / "power.pdf")
    (axes,) = figure.axes
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("shift", "power_anywhere")
    assert [text.get_text() for text in figure.legends[0].texts] == list(detectors)
    assert axes.lines[0].get_ydata().tolist() == [result.rows[i]["power_anywhere"] for i in (2, 0)]
    with pytest.raises(ValueError, match="metrics must be"):
        result.plot(metrics="speed")
