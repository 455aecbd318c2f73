import json

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxcp
from jaxcp import detect, metrics, screen
from tests.detect_cases import skab_f1, tcpd_scores
from tests.helpers import KEY, no_compiling, steps
from tests.null_series import NOISES, NOT_STATIONARY

STEP = steps(0, [100, 100], [0, 5])


def share(batch, holds):
    return np.mean([holds(detect(y, seed=seed)) for seed, y in enumerate(batch)])


@pytest.mark.parametrize("n", [30, 100])
@pytest.mark.slow
def test_false_alarms_of_change_test(n):
    for name, (promise, draw) in NOISES.items():
        if promise and name not in NOT_STATIONARY:
            y = draw(np.random.default_rng(0), (200, n)).astype("float32")
            rate = jaxcp.change_test(KEY, y, num_resamples=59).detected.mean()
            assert rate <= promise + 0.025, name


@pytest.mark.slow
def test_bootstrap_test_holds_its_level_and_has_power():
    test = jax.jit(jax.vmap(lambda key, y: jaxcp.bootstrap_test(key, y, num_resamples=39).detected))
    keys, rng = jax.random.split(KEY, 1000), np.random.default_rng(0)
    for name in ("Gaussian", "t3", "AR(1), φ = 0.6", "AR(1), φ = 0.8"):
        assert 0.02 < test(keys, NOISES[name][1](rng, (1000, 200))).mean() < 0.075, name
    assert test(keys, rng.standard_normal((1000, 200)) + (np.arange(200) >= 100)).mean() > 0.95


def test_unit_offset_and_missing_values():
    gapped = STEP.copy()
    gapped[[10, 50, 150]] = np.nan
    for data in (
        STEP,
        STEP * 0.01,
        STEP * 100,
        STEP + 1e9,
        STEP * 1e-50,
        STEP * 1e50,
        np.where(np.arange(200) == 20, 1e300, STEP),
        gapped,
        pd.DataFrame({"y": gapped}),
        pl.Series(gapped),
        list(STEP),
    ):
        assert detect(data).changepoints == [100]
    assert detect(STEP * 1e50).changes[0]["size"] == pytest.approx(5e50, rel=0.1)
    with no_compiling():
        assert [detect(STEP[:n]).changepoints for n in (150, 177, 199)] == [[100]] * 3


@pytest.mark.slow
def test_a_very_long_series():
    np.testing.assert_allclose(
        detect(steps(0, [90_000, 40, 50_001], [0, 4, 0])).changepoints, [90_000, 90_040], atol=2
    )


@pytest.mark.slow
def test_power_and_intervals():
    reports = [detect(steps(seed, [50, 50], [0, 1]), seed=seed) for seed in range(400)]
    found = [report for report in reports if report.verdict == "change"]
    assert len(found) >= 0.75 * 400
    assert np.mean([any(a <= 50 <= b for a, b in report.intervals) for report in found]) >= 0.9
    assert (
        np.mean([report.changes[0]["size_low"] <= 1 <= report.changes[0]["size_high"] for report in found])
        >= 0.9
    )


@pytest.mark.slow
def test_five_steps_are_all_placed():
    batch = [
        steps(seed, [60] * 6, [0, 3, 0, 3, 0, 3] if seed % 2 else [0, 3, 6, 9, 12, 15]) for seed in range(100)
    ]
    assert share(batch, lambda report: metrics.hausdorff(range(60, 360, 60), report.changepoints) <= 5) >= 0.9


@pytest.mark.parametrize(("n", "rise"), [(30, 5), (100, 5), (100, 50), (500, 5)])
@pytest.mark.slow
def test_a_trend_is_not_a_staircase(n, rise):
    verdicts = [
        detect(steps(seed, [n], [0]) + np.linspace(0, rise, n), seed=seed).verdict for seed in range(100)
    ]
    assert verdicts.count("change") <= 6
    assert n == 30 or verdicts.count("trend") >= 90


def test_edge_cases():
    spiked = steps(0, [100], [0])
    spiked[40] = 1e6
    assert (detect(spiked).verdict, detect(spiked).outliers) == ("no change", [40])
    assert detect(spiked + 4 * (np.arange(100) >= 70)).changepoints == [70]
    assert detect(np.r_[1e12, steps(0, [15, 15], [0, 8])]).changepoints == [16]
    assert detect([0] * 14 + [1] * 16).changepoints == [14]
    assert detect([0] * 14 + [1] + [0] * 15).verdict == detect([3.0] * 50).verdict == "no change"
    assert detect(np.arange(50)).verdict == "trend"
    assert (
        share(
            np.random.default_rng(0).uniform(50, 60, (100, 24)), lambda report: report.verdict == "no change"
        )
        >= 0.93
    )
    for data, reason in (
        ([1, 5, 2], "only 3"),
        ([np.inf, *STEP], "infinity"),
        ([np.nan] * 20, "no values"),
        ([], "no values"),
        ([3, 4, 6, 5, 7, 6, 4, 3, 4, 5], "too few"),
        ([*STEP[:100], 9], "too early to tell"),
        (np.repeat([0.3, 1.2, -0.5, 0.8, 0.1], 4), "separate readings"),
    ):
        assert (detect(data).verdict, reason in detect(data).reason) == ("inconclusive", True)
    with pytest.raises(ValueError, match="only text"):
        detect(["a"] * 20)


def test_a_smooth_rise_and_fall_is_a_change():
    report = detect(steps(0, [54], [0]) + 100 * np.sin(np.linspace(0, 3, 54)))
    assert (report.verdict, report.segments[0]["slope"] > 0 > report.segments[-1]["slope"]) == (
        "change",
        True,
    )


@pytest.mark.slow
def test_dates_and_several_columns(tmp_path):
    days = pd.date_range("2024-01-01", periods=200)
    table = pd.DataFrame({"$a$": STEP, "b": steps(1, [100, 100], [0, -1e-3]) * 1e6, "note": "x"}, days)
    report = detect(table)
    assert (report.labels, report.excluded) == ([days[100]], {"note": "text"})
    assert report.changes[0]["size"]["$a$"] == pytest.approx(STEP[100:].mean() - STEP[:100].mean())
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["labels"] == ["2024-04-10"]
    assert detect(table.reset_index()).labels == [days[100]]
    report.plot(tmp_path / "plot.svg")
    assert "$a$" in (tmp_path / "plot.svg").read_text()
    assert detect(table[::-1]).labels == [days[100]]


def test_a_bend_is_described_by_its_slopes():
    report = detect(np.r_[np.zeros(60), np.arange(60.0)] + steps(0, [120], [0]))
    assert (report.model, abs(report.changepoints[0] - 60) <= 2) == ("lines", True)
    assert report.changes[0]["slope_change"] == pytest.approx(1, abs=0.05)
    assert "the slope went from" in str(report)


@pytest.mark.slow
def test_real_series(data, nile):
    assert detect(pd.Series(nile, range(1871, 1971))).labels == [1899]
    assert detect(pd.read_csv(data / "indpensim/batch_end.csv").X_offline).changepoints == [90]
    assert (tcpd_scores(data) > (0.70, 0.76)).all()
    assert skab_f1(data) >= 0.5
    alert = detect(pd.read_csv(data / "perf/mozilla_runs4.csv"), time="time")
    assert 1364922838 in alert.labels
    assert min(np.diff(alert.changepoints)) > 20


@pytest.mark.slow
def test_real_seasons_and_incidents(data):
    cycle, taxi = (
        pd.read_csv(data / f"nab/{name}.csv", index_col=0, parse_dates=True).value
        for name in ("art_daily_small_noise", "nyc_taxi")
    )
    assert (detect(cycle).verdict, detect(cycle).periods) == ("no change", [288])
    hours = taxi["2014-09-08":"2014-11-23"].resample("h").sum()
    for factor in (0.7, 0.6):
        report = detect(hours * np.where(hours.index >= "2014-10-20", factor, 1))
        assert (report.periods, report.season) == ([24, 168], "multiplied")
        assert len(report.labels) <= 3
        assert any(
            abs(label - pd.Timestamp("2014-10-20")) <= pd.Timedelta(hours=6) for label in report.labels
        )
    largest = sorted(detect(taxi).incidents, key=lambda incident: -abs(incident["size"]))[:10]
    slack = pd.Timedelta(days=1)
    known = pd.to_datetime(["2014-11-02", "2014-11-27", "2014-12-25", "2015-01-01", "2015-01-27"])
    assert (
        sum(any(each["label"] - slack <= day <= each["last"] + slack for each in largest) for day in known)
        >= 4
    )


def test_seasons_incidents_and_weights_are_reported(tmp_path):
    days = pd.date_range("2024-01-01", periods=200)
    sales = pd.Series(100 - 15 * (days.day_of_week > 4) + steps(3, [60, 10, 70, 60], [0, -20, 0, 10]), days)
    report = detect(sales)
    assert (report.periods, report.season, report.changepoints) == ([7], "added", [60, 70, 140])
    (dip,) = report.incidents
    assert (dip["start"], dip["stop"], dip["size"]) == (60, 70, pytest.approx(-20, abs=1))
    assert report.changes[-1]["relative_size"] == pytest.approx(10 / (100 - 30 / 7), abs=0.005)
    assert "1 change, and 1 incident (p ≤ 1e-12)" in str(report)
    legend = [text.get_text() for text in report.plot(tmp_path / "plot.png").legends[0].get_texts()]
    assert {"with its season", "incident", "change"} <= set(legend)

    weights = np.resize([1, 100], 200)
    table = {"y": steps(0, [200], [0]) / np.sqrt(weights) + 0.3 * (np.arange(200) >= 100), "trials": weights}
    assert abs(detect(table, weights="trials").changepoints[0] - 100) <= 4
    quiet = detect(STEP[:100])
    assert 0.7 < quiet.missable_size < 1.3
    assert "could have been missed" in str(quiet)


@pytest.mark.slow
def test_columns_keep_their_own_holes_and_one_that_is_not_valid_is_left_out():
    short = np.where(np.arange(200) < 60, steps(1, [200], [0]), np.nan)
    assert detect({"short": short, "y": STEP}).changes[0]["moved"] == ["y"]
    few = np.where(np.arange(131_100) < 12, steps(1, [131_100], [0]), np.nan)
    report = detect({"y": steps(0, [70_001, 61_099], [0, 5]), "few": few})
    assert (report.changepoints, list(report.excluded)) == ([70_001], ["few"])
    assert detect({"y": steps(0, [131_100], [0]), "odd": np.arange(131_100) % 2}).verdict == "no change"


def test_screen_sorts_groups_and_finds(tmp_path):
    rng, moved = np.random.default_rng(0), steps(1, [60, 40], [0, 4])
    table = {f"noise {i}": rng.standard_normal(100) for i in range(60)}
    table |= {
        "a": moved,
        "copy": 5 - 2 * moved + 0.01 * rng.standard_normal(100),
        "b": steps(2, [60, 40], [0, 4]),
    }
    table |= {
        "fault": np.arange(100) >= 90,
        "flat": np.ones(100),
        "dust": 0.3 + 1e-16 * rng.integers(0, 3, 100),
    }
    table |= {"row": np.arange(100), "who": ["x"] * 100, "skip": moved}
    for control in ("family-wise", "false-discovery"):
        report = screen(table, exclude=["skip"], control=control)
        rows = {row["column"]: row for row in report.rows if row["verdict"] != "no change"}
        assert {name: row["location"] for name, row in rows.items()} == {
            "a": 60,
            "copy": 60,
            "b": 60,
            "fault": 90,
        }
    assert rows["a"]["group"] == rows["copy"]["group"] != rows["b"]["group"]
    assert (report.num_moved, rows["fault"]["label_like"]) == (2, True)
    assert list(report.excluded.values()) == [
        "constant",
        "constant but for round-off",
        "a counter",
        "text",
        "excluded on request",
    ]
    json.dumps(report.to_dict(), allow_nan=False)
    assert len(report.plot(tmp_path / "screen.png").axes) == 3


@pytest.mark.slow
def test_screen_holds_its_family_wise_rate():
    rng = np.random.default_rng(0)
    tables = (NOISES["AR(1), φ = 0.6"][1](rng, (20, 100)).T for _ in range(60))
    assert np.mean([screen(table, seed=seed).num_moved > 0 for seed, table in enumerate(tables)]) <= 0.1


@pytest.mark.slow
def test_every_change_is_plotted(tmp_path):
    report = detect(steps(0, [20] * 130, [0, 20] * 65), period=None)  # or it would be a season
    (marks,) = [
        each for each in report.plot(tmp_path / "a.png").axes[0].collections if each.get_label() == "change"
    ]
    assert [line[0, 0] for line in marks.get_segments()] == list(range(20, 2600, 20))


def test_the_run_length_plot(tmp_path):
    figure = jaxcp.plot_run_lengths(STEP, jaxcp.bocd(STEP, return_posterior=True), tmp_path / "runs.png")
    assert figure.axes[1].images[0].get_array().shape[1] == 200
