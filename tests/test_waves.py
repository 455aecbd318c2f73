import copy
import datetime
import json

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxcp
from jaxcp import censor_periods, wave_stationarity_check, wave_test
from tests.helpers import KEY, reference
from tests.simulated_waves import KINDS, clean_waves, random_splits, real_pre_period

CELLS = np.arange(70) // 5
CONTRAST_SD = (2 / 5) ** 0.5
COLUMNS = {"geo": "market", "period": "day", "outcome": "sales", "cell": "arm"}
DAYS = [datetime.date(2024, 1, 1) + datetime.timedelta(7 * week) for week in range(10)]


def load(data, name):
    return dict(np.load(data / f"waves/{name}.npz"))


def shock(cell, start, end=10):
    return (cell == CELLS)[:, None] * ((np.arange(10) >= start) & (np.arange(10) < end))


def as_wave(y, cells=CELLS):
    geo, period = np.indices(y.shape).reshape(2, -1)
    return {
        "y": y.ravel(),
        "geo_idx": geo,
        "period_idx": period,
        "spend": cells[geo, None] * 1.0,
        "cell_idx": cells,
    }


def as_table(y):
    rows = [(f"m{g}", DAYS[t], y[g, t], f"arm {CELLS[g]:02}") for g, t in np.ndindex(y.shape)]
    return pd.DataFrame(rows, columns=list(COLUMNS.values())).sample(frac=1, random_state=0)


@pytest.mark.parametrize("name", reference("wave_bocd_rule.json"))
def test_the_published_rule_and_the_default_on_the_four_waves(data, name):
    expected = reference("wave_bocd_rule.json")[name]
    got = wave_stationarity_check(load(data, name), method="bocd").to_dict()
    assert got["cp_prob"].keys() == expected["cp_prob"].keys()
    np.testing.assert_allclose(
        list(got["cp_prob"].values()), list(expected.pop("cp_prob").values()), atol=1e-4
    )
    assert got["max_cp_prob"] == pytest.approx(expected.pop("max_cp_prob"), abs=1e-4)
    assert {field: got[field] for field in expected} == expected

    report = wave_stationarity_check(load(data, name))
    assert (report.control, report.n_series) == (expected["control"], expected["n_series"])
    if name == "cell_shock":
        assert (report.verdict, report.cell_breaks, report.break_periods) == ("break", {2: [10]}, [10])
        assert report.contaminated_periods == list(range(10, 16))
        assert report.breaks[0]["size"] == pytest.approx(3, abs=0.5)
    else:
        assert (report.verdict, report.flagged, report.contaminated_periods) == ("stable", False, [])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_false_alarms(kind):
    assert 0.035 < wave_test(KEY, clean_waves(kind, 2000, 70, 10), CELLS).detected.mean() < 0.065
    alone = wave_test(KEY, clean_waves(kind, 2000, 14, 10), np.arange(14))
    assert alone.valid.all()
    assert not alone.by_relabelling.any()
    assert alone.detected.mean() < 0.065


@pytest.mark.slow
def test_real_splits(data):
    waves, halves = random_splits(real_pre_period(data), 2000), np.arange(100) // 50
    assert wave_test(KEY, waves, halves).detected.mean() < 0.065
    waves[:, 50:, 21:] *= 1.1
    assert wave_test(KEY, waves, halves).detected.mean() > 0.95


@pytest.mark.slow
def test_power_naming_and_censoring():
    waves = clean_waves("independent", 500, 70, 10)
    for size, least in ((2, 0.7), (3, 0.95)):
        assert wave_test(KEY, waves + size * CONTRAST_SD * shock(3, 5), CELLS).detected.mean() > least
    found = wave_test(KEY, waves + 4 * shock(0, 6) - 4 * shock(9, 2, 4), CELLS)
    assert found.is_shocked[:, [0, 9]].all(1).mean() > 0.98
    assert np.mean(found.is_shocked.sum(1) > 2) < 0.08
    assert found.is_contaminated[:, [2, 3, 6, 7, 8, 9]].all(1).mean() > 0.98
    np.testing.assert_array_equal(np.median([found.onset, found.end], 1)[:, [0, 9]], [[6, 2], [10, 4]])
    np.testing.assert_allclose(np.nanmedian(found.size[:, [0, 9]], 0), [4, -4], rtol=0.1)


@pytest.mark.slow
def test_one_geo_a_cell_catches_a_large_shock():
    waves = clean_waves("independent", 2000, 14, 10)
    waves[:, 4, 5:] += 10
    assert wave_test(KEY, waves, np.arange(14)).is_shocked[:, 4].mean() > 0.95


@pytest.mark.slow
def test_the_array_function_keeps_the_conventions():
    waves = clean_waves("independent", 4, 70, 10) + 3 * shock(1, 5)
    waves[0, 0, 0], waves[1] = np.inf, 1.0
    batch = wave_test(KEY, waves, CELLS)
    assert batch.valid.tolist() == batch.detected.tolist() == [False, False, True, True]
    one = lambda y, cell: wave_test(KEY, y, cell, num_cells=14)  # noqa: E731
    mapped = jax.jit(jax.vmap(one, (0, None)))(waves, CELLS)
    moved = wave_test(KEY, (waves + 100) * 1e-9, CELLS)
    for other, unit in ((mapped, 1), (moved, 1e-9)):
        np.testing.assert_allclose(other.p_value, batch.p_value)
        np.testing.assert_allclose(other.size / unit, batch.size, rtol=1e-3)
    assert jax.export.export(jax.jit(lambda y: one(y, CELLS).p_value), platforms=["cuda"])(
        waves
    ).platforms == ("cuda",)


@pytest.mark.slow
def test_absent_rows_do_not_fake_a_break():
    waves = clean_waves("unequal sizes", 2000, 70, 10)
    waves[np.random.default_rng(1).random(waves.shape) < 0.1] = np.nan
    largest = np.nanmean(waves[:, :5], -1).argmax(1)
    waves[np.arange(2000), largest, 5:] = np.nan  # one cell loses its largest geo halfway
    assert wave_test(KEY, waves, CELLS).detected.mean() < 0.065


def test_long_tables(tmp_path):
    table = as_table(clean_waves("unequal sizes", 1, 70, 10)[0] * (1 + 0.3 * shock(2, 6)))
    assignment = table[["market", "arm"]].drop_duplicates()
    as_text = pl.from_pandas(table.drop(columns="arm")).with_columns(pl.col("day").cast(str))
    for data, options, days in (
        (table, {}, DAYS),
        (table.assign(day=pd.to_datetime(table.day)), {"start": "2024-01-01"}, list(map(pd.Timestamp, DAYS))),
        (as_text, {"assignment": assignment, "end": DAYS[-1]}, list(map(str, DAYS))),
    ):
        report = wave_stationarity_check(data, **COLUMNS, **options)
        assert report.cell_breaks == {"arm 02": [days[6]]}
        assert report.to_dict()["break_periods"] == ["2024-02-12"]
        censored = censor_periods(data, report.contaminated_periods, period="day")
        assert (type(censored), len(censored), len(data)) == (type(data), 70 * 6, 700)
    json.dumps(report.to_dict(), allow_nan=False)
    assert "can't tell" in str(report)
    assert report.plot(tmp_path / "wave.png").axes[0].get_title(loc="left").startswith("Break")
    for data, options, cause in (
        (pd.concat([table, table[table.market == "m3"]]), {}, "duplicate rows for geo m3 in period 2024-"),
        (table, {"assignment": assignment[assignment.market != "m7"]}, "no cell: 'm7'"),
        (table.assign(arm=table.arm.mask(table.market == "m3", "Arm 02.")), {}, "differ only in spelling"),
        (table, {"control": "arm 99"}, "control must be one of"),
        (table.rename(columns={"sales": "Sales"}), {}, "did you mean 'Sales'"),
        (table.assign(day=[f"{day:%d/%m/%y}" for day in table.day]), {}, "no plain order"),
    ):
        with pytest.raises(ValueError, match=cause):
            wave_stationarity_check(data, **COLUMNS, **options)


def test_two_cells_give_a_contrast_and_two_shocks_are_both_censored():
    halves, y = np.arange(70) // 35, clean_waves("independent", 1, 70, 20)[0]
    y[:35, [3, 4, 14, 15]] += 3
    report = wave_stationarity_check(as_wave(y, halves))
    assert {(row["cell"], row["versus"], round(row["size"])) for row in report.breaks} == {(1, 0, -3)}
    assert {3, 4, 14, 15} <= set(report.contaminated_periods)


@pytest.mark.parametrize("method", ["randomization", "bocd"])
def test_what_can_not_be_judged_is_inconclusive(method):
    y = clean_waves("independent", 1, 70, 10)[0]
    cases = [
        (as_wave(y[:, :3]), "fewer than 4"),
        (as_wave(y * np.nan), "absent|vary"),
        (as_wave(y * 0), "constant|vary"),
    ]
    cases += [
        (as_wave(np.where(shock(4, 0), np.nan, y)), "cells 4"),
        (as_wave(np.where(shock(4, 9), np.inf, y)), "geo 20"),
    ]
    cases += [(as_wave(y[:3, :5], np.arange(3)), "too few geos")] * (method == "randomization")
    for wave, reason in cases:
        with pytest.warns(jaxcp.InconclusiveWarning, match=reason):
            report = wave_stationarity_check(wave, method=method)
        assert (report.verdict, report.flagged) == ("inconclusive", False)
    with pytest.raises(ValueError, match="cell_idx"):
        wave_stationarity_check(
            {name: value for name, value in wave.items() if name != "cell_idx"}, method=method
        )


def test_censoring_filters_every_row_column_and_keeps_types():
    wave = as_wave(np.ones((70, 10), "float32")) | {
        "names": ["a"] * 700,
        "weights": np.ones((700, 2), "int8"),
        "id": "w",
    }
    before = copy.deepcopy(wave)
    censored = censor_periods(wave, [0, 9])
    np.testing.assert_equal(wave, before)
    assert (censored["y"].dtype, censored["weights"].shape, censored["names"]) == (
        "float32",
        (560, 2),
        ["a"] * 560,
    )
    assert (len(censored["cell_idx"]), censored["id"], set(censored["period_idx"])) == (
        70,
        "w",
        set(range(1, 9)),
    )


@pytest.mark.slow
def test_the_plan_predicts_the_guard_s_power(tmp_path):
    history = as_wave(clean_waves("independent", 1, 70, 60, seed=1)[0]) | {"spend": np.zeros((4200, 1))}
    plan = jaxcp.plan_wave(history, num_periods=10, relative=False, num_waves=200)
    fresh = clean_waves("independent", 500, 70, 10) + plan.detectable_shock * shock(3, 5)
    assert wave_test(KEY, fresh, CELLS).detected.mean() == pytest.approx(0.8, abs=0.1)
    assert len(plan.plot(tmp_path / "plan.png").axes) == 1


@pytest.mark.parametrize(("hit", "common"), [(0, 0), (1, 0), (1, 150)])
def test_the_size_of_a_break_between_two_cells_is_the_same_whichever_moved(hit, common):
    geo, period = np.divmod(np.arange(120), 10)
    outcome = np.random.default_rng(0).normal(1500, 20, 120) + (common + 200 * (geo // 6 == hit)) * (
        period >= 5
    )
    table = {"geo": geo, "period": period, "outcome": outcome, "cell": geo // 6}
    (shock,) = jaxcp.wave_stationarity_check(table, **{name: name for name in table}).breaks
    assert (shock["cell"], shock["size"]) == (1, pytest.approx(200 if hit else -200, abs=25))
