"""`monitor` and `screen(by=)`, from tables to reports. The error rates of one series are tested with the arrays."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest

from jaxcp import detect, monitor, screen
from tests.helpers import steps

DAYS = pd.date_range("2024-01-01", periods=200)


def long_table(series):
    """Shuffled, and with every series ending on the same day."""
    parts = [pd.DataFrame({"store": name, "date": DAYS[-len(y) :], "y": y}) for name, y in series.items()]
    return pd.concat(parts).sample(frac=1, random_state=0)


def changed(report, field="series"):
    return [row[field] for row in report.rows if row["verdict"] == "change"]


def test_a_long_table_s_series_are_judged_as_they_would_be_alone(tmp_path):
    series = {
        "small": steps(0, [100, 100], [50, 47]),
        "twice": steps(1, [30, 40, 30], [50, 56, 36]),
        "quiet": steps(2, [75], [50]),
        "new": steps(3, [4], [50]),
    }
    table = long_table(series)
    report = screen(table, by="store")
    assert (changed(report), list(report.excluded)) == (["twice", "small"], ["new"])
    for row in report.rows:
        alone = detect(pd.Series(series[row["series"]], DAYS[-len(series[row["series"]]) :]))
        assert (row["changepoints"], row["p_value"]) == (alone.changepoints, pytest.approx(alone.p_value))
        assert [change["label"] for change in row["changes"]] == alone.labels
    assert (report.rows[0]["location"], report.rows[0]["relative_size"]) == (
        70,
        pytest.approx(-20 / 56, 0.05),
    )
    assert screen(pl.from_pandas(table), by="store").to_dict()["rows"] == report.to_dict()["rows"]
    assert [axes.get_title("left")[:5] for axes in report.plot(tmp_path / "a.png").axes] == ["twice", "small"]

    wider = screen(table.assign(region=1, z=-table.y), by=["region", "store"])
    assert set(zip(changed(wider), changed(wider, "column"))) == {
        ((1, store), column) for store in ("twice", "small") for column in "yz"
    }


def test_a_bend_is_ranked_by_how_far_the_level_goes():
    bent = steps(0, [120], [100]) - np.r_[np.zeros(80), np.arange(40)]
    first, second = screen({"step": steps(1, [60, 60], [100, 95]), "bend": bent}).rows
    assert (first["column"], first["size"], second["column"]) == ("bend", pytest.approx(-39, abs=2), "step")


@pytest.mark.slow
def test_the_largest_of_many_drops_come_first():
    rng, drops = np.random.default_rng(0), np.r_[np.arange(5, 45), np.zeros(260)]
    lengths = rng.integers(150, 200, 300)
    report = screen(
        long_table({at: steps(at, [n - 70, 70], [100, 100 - drops[at]]) for at, n in enumerate(lengths)}),
        by="store",
    )
    assert sorted(changed(report)) == list(range(40))
    sizes = [abs(row["size_in_sds"]) for row in report.rows[:40]]
    assert sizes == sorted(sizes, reverse=True)
    assert all(f"store {store} " in str(report) for store in range(40))


@pytest.mark.slow
def test_monitor_s_report(tmp_path):
    series = {"fell": steps(0, [96, 4], [100, 90]), "rose": steps(1, [57, 3], [100, 130])}
    table = long_table(series | {"quiet": steps(2, [80], [100]), "young": steps(3, [12], [100])})
    report = monitor(table, by="store")
    assert (report.verdict, changed(report)) == ("change", ["rose", "fell"])
    assert report.p_value == pytest.approx(4 * min(row["p_value"] for row in report.rows))
    fell = report.rows[1]
    assert (fell["changepoints"], fell["label"], fell["recent"]) == ([96], DAYS[-4], (85, 100))
    assert fell["size"] == pytest.approx(series["fell"][96:].mean() - series["fell"][:85].mean(), abs=0.1)
    assert "A change in the last 15 rows of 2 of 4 series" in str(report)
    assert report.reason.endswith(": young.")
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["rows"][1]["label"] == "2024-07-15"
    assert list(report.to_frame().series[:2]) == ["rose", "fell"]
    assert len(report.plot(tmp_path / "a.png").axes) == 2

    assert changed(monitor(table, by="store", direction="down")) == ["fell"]
    assert changed(monitor(table, by="store", min_change=0.2)) == ["rose"]
    assert monitor(table, by="store", direction="down", min_change=0.2).verdict == "no change"
    assert monitor(series["fell"], recent=5, reference=30).rows[0]["reference"] == (65, 95)
    assert monitor(steps(0, [60, 40], [100, 90])).verdict == "no change"


def test_what_monitor_can_not_judge():
    assert (monitor([5.0] * 30).verdict, monitor([5.0] * 30).p_value) == ("no change", 1)
    for data in ([], [1, 2, 3], {"flat": [5.0] * 30, "broken": [1.0] * 29 + [np.inf]}):
        assert (monitor(data).verdict, monitor(data).p_value) == ("inconclusive", None)
    with pytest.raises(ValueError, match="only text"):
        monitor({"commit": ["a"] * 30})
    for name, wrong in {"recent": 0, "reference": 2.5, "direction": "lower", "min_change": -1}.items():
        with pytest.raises(ValueError, match=name):
            monitor([5.0] * 30, **{name: wrong})


@pytest.mark.slow
def test_penicillin_is_flagged_as_the_batches_arrive(data):
    batches = pd.read_csv(data / "indpensim/batch_end.csv")[["batch", "P"]]
    flagged = [count for count in range(25, 101) if monitor(batches[:count]).verdict == "change"]
    assert 91 <= flagged[0] <= 93
    assert monitor(batches).rows[0]["label"] == 91
