"""Shocks to a few large geos, the test window, and designs with too few geos to relabel."""

import datetime
import json

import jax
import numpy as np
import polars as pl
import pytest

from jaxcp import wave_stationarity_check, wave_test
from tests.helpers import KEY
from tests.simulated_waves import clean_waves, random_splits, real_pre_period, with_largest_shocked

LARGEST_TREATED, LARGEST_CONTROLS = [1, 4, 6, 7, 9], [2, 3, 5, 8, 10]
SPEND = [datetime.date(2015, 2, 16) + datetime.timedelta(day) for day in range(28)]
ONSET = SPEND[14]


@pytest.fixture
def experiment(data):
    table = pl.read_csv(data / "geo/salesandcost.csv", try_parse_dates=True, infer_schema_length=None)
    return table.join(pl.read_csv(data / "geo/geoassignment.csv"), on="geo")


def check(table, **options):
    return wave_stationarity_check(
        table, geo="geo", period="date", outcome="sales", cell="geo.group", **options
    )


def scaled(table, geos, factor, first=ONSET, last=datetime.date.max):
    """A factor of None drops the rows."""
    is_hit = pl.col("geo").is_in(geos) & pl.col("date").is_between(first, last)
    if factor is None:
        return table.filter(~is_hit)
    return table.with_columns(sales=pl.when(is_hit).then(pl.col("sales") * factor).otherwise("sales"))


@pytest.mark.parametrize("factor", [0.5, 0, None, 1.5])
@pytest.mark.parametrize(("cell", "geos"), [(2, LARGEST_TREATED), (1, LARGEST_CONTROLS), (2, [1])])
def test_a_shock_to_large_geos_is_named_and_dated(experiment, cell, geos, factor):
    report = check(scaled(experiment, geos, factor))
    assert (report.verdict, report.cell_breaks) == ("break", {cell: [ONSET]})
    assert report.geo_breaks == {geo: [ONSET] for geo in geos}
    assert report.contaminated_periods == SPEND[14:]
    largest = report.breaks[0]
    level = experiment.filter(pl.col("date").is_in(SPEND[14:]), geo=geos[0])["sales"].mean()
    assert (largest["geo"], largest["until"], largest["absent"]) == (geos[0], None, factor is None)
    assert largest["size"] == pytest.approx(((factor or 0) - 1) * level, rel=0.35)


def test_passing_shocks_in_both_cells_are_reported_everywhere(experiment, tmp_path):
    table = scaled(scaled(experiment, [2, 3], 2, SPEND[3], SPEND[7]), [1], None, SPEND[20], SPEND[24])
    report = check(table)
    assert report.contaminated_periods == SPEND[3:8] + SPEND[20:25]
    assert "Geo 3, in cell 1, rose by" in str(report)
    assert "Geo 1, in cell 2, reported nothing" in str(report)
    assert sorted(report.to_frame()["geo"]) == [1, 2, 3]
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["geo_breaks"]["1"] == ["2015-03-08"]
    legend = report.plot(tmp_path / "wave.png").legends[0]
    assert "geo 3, cell 1" in [text.get_text() for text in legend.get_texts()]


def test_what_is_no_shock_to_large_geos(experiment):
    treated = experiment.filter(pl.col("geo.group") == 2)["geo"].unique().to_list()
    for table in (experiment, scaled(experiment, list(range(101)), 0.5), scaled(experiment, [61, 72, 90], 0)):
        assert check(table).verdict == "stable"
    for factor in (0.9, 0.5):
        report = check(scaled(experiment, treated, factor))
        assert (list(report.cell_breaks), report.geo_breaks) == ([2], {})


def test_a_cell_whose_rows_vanish_does_not_end_the_test(experiment):
    table = experiment.filter(
        pl.col("date") <= SPEND[-1], (pl.col("geo.group") == 1) | (pl.col("date") < ONSET)
    )
    assert check(table).contaminated_periods == SPEND[14:]


@pytest.mark.parametrize(
    ("bound", "note"),
    [({"start": "2015-02-16"}, "ends with the spend"), ({"end": "2015-03-15"}, "starts with the spend")],
)
def test_spend_settles_the_bound_that_is_left_open(experiment, bound, note):
    report = check(experiment, **bound)
    assert (report.verdict, report.test_periods) == ("stable", SPEND)
    assert note in report.note


@pytest.mark.slow
def test_real_splits_without_history(data):
    clean, halves = random_splits(real_pre_period(data), 500)[..., 21:], np.arange(100) // 50
    waves = np.stack([with_largest_shocked(clean, halves == 1, share, 10) for share in (0, -0.1, 0.1)])
    false_alarms, *caught = wave_test(KEY, waves, halves).detected.mean(1)
    assert false_alarms <= 0.07
    assert min(caught) >= 0.9


@pytest.mark.slow
def test_offsets_and_absent_rows_in_the_array_function():
    cell, y = np.arange(24) // 8, np.round(100 * clean_waves("independent", 200, 24, 12))
    y[0, 8:16, 6:] += 300
    y[1, 3, 6:] /= 2

    def run(y):
        return jax.device_get(wave_test(KEY, y, cell, absent="shock", num_permutations=199))

    found = run(y)
    assert (found.is_cell_wide[0].tolist(), found.geo_is_shocked[0].any()) == ([False, True, False], False)
    assert (np.flatnonzero(found.geo_is_shocked[1]).tolist(), found.geo_onset[1, 3]) == ([3], 6)
    assert (found.is_shocked[1].tolist(), found.onset[1, 0]) == ([True, False, False], 6)
    for far in (run(y + 1e12), run(y.astype("int64") + 10**12)):
        np.testing.assert_array_equal(far.is_cell_wide[2:], found.is_cell_wide[2:])
        assert far.size[0, 1] == pytest.approx(found.size[0, 1], rel=1e-4)
        assert not far.geo_is_shocked.any()  # no geo's move is now any share of the total

    y[np.random.default_rng(0).random(y.shape) < 0.05] = np.nan
    y[2, 20, 5:] = np.nan
    found = run(y)
    assert np.argwhere(found.geo_is_absent).tolist() == [[2, 20]]
    with pytest.raises(ValueError, match="history must be"):
        wave_test(KEY, y, cell, history=y[:, :5])


@pytest.mark.slow
def test_four_single_geos_hold_their_level_under_autocorrelation():
    def alarms(y):
        return wave_test(KEY, y, np.arange(4)).detected.mean()

    for kind in ("φ = 0.6", "φ = 0.8"):
        assert alarms(clean_waves(kind, 2000, 4, 12)) <= 0.07
    stepped = clean_waves("independent", 2000, 4, 12)
    stepped[:, 1, 6:] += 3 * 2**0.5
    assert alarms(stepped) > 0.85
