"""How tables and files are read. Most tests stop before the analysis, which they would wait for."""

import datetime
import itertools

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest

import jaxcp
from jaxcp.cli.reading.options import ReadOptions
from jaxcp.cli.reading.table import Selection, open_files, read_series
from jaxcp.facade.tables.table import read_table
from jaxcp.facade.wave.panel import Layout, read_panel
from tests.helpers import steps

N = 120
DAYS = pd.date_range("2024-01-01", periods=N)
RISE = np.round(steps(0, [70, 50], [10, 14]), 2)
SHUFFLED = np.random.default_rng(0).permutation(N)
WEEKS = [*range(27, 53), *range(1, 25)]


@pytest.fixture
def read_file(tmp_path):
    """Save a frame, text or workbook, and read it as the command does."""

    def read(content, suffix=".csv", chosen=Selection(), **options):  # noqa: B008
        path = tmp_path / f"table{suffix}"
        if isinstance(content, str):
            path.write_text(content, "utf-8")
        elif suffix == ".xlsx":
            content.save(path)
        else:
            content.to_parquet(path) if suffix == ".parquet" else content.to_csv(path, index=False)
        return read_series([str(path)], ReadOptions(**options), chosen)

    return read


@pytest.fixture(params=["pandas", "polars", "dict", "file"])
def read(request, read_file):
    """Each way into `Table` must agree."""
    return {
        "pandas": lambda columns: read_table(pd.DataFrame(columns)),
        "polars": lambda columns: read_table(pl.from_pandas(pd.DataFrame(columns))),
        "dict": lambda columns: read_table({name: list(column) for name, column in columns.items()}),
        "file": lambda columns: read_file(pd.DataFrame(columns)),
    }[request.param]


def assert_holds(table, **columns):
    assert {name: values.tolist() for name, values in table.columns.items()} == {
        name: list(values) for name, values in columns.items()
    }


def opening(table):
    return " ".join(" ".join(table.opening()).split())


@pytest.mark.parametrize(
    ("rows", "was"), [(slice(None, None, -1), "newest first"), (SHUFFLED, "not in order")]
)
@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d/%m/%Y", "%b %d, %Y", "%Y%m%d", "%c +0100", None])
def test_rows_are_sorted_by_plain_times_and_the_report_says_so(read, form, rows, was):
    table = read({"date": (DAYS.strftime(form) if form else DAYS)[rows], "y": RISE[rows]})
    assert_holds(table, y=RISE)
    assert f"The rows were {was}, and have been sorted" in opening(table)


def test_a_report_opens_with_how_the_table_was_read():
    table = {"when": DAYS.strftime("%d.%m.%Y")[::-1], "y": RISE[::-1], "note": ["x"] * N}
    report = jaxcp.detect(table, time="when")
    assert (report.changepoints, report.labels, report.changes[0]["size"] > 0) == ([70], ["11.03.2024"], True)
    assert str(report).startswith("Time: when, 120 rows from 01.01.2024 to 29.04.2024. The rows were newest")
    assert "\nValues: y.\nLeft out: note (text).\n" in str(report)
    assert (report.to_dict()["time"], len(report.to_dict()["notes"])) == (["when"], 1)
    wide = opening(read_table(np.random.default_rng(0).normal(size=(20, N))))
    assert wide.startswith("Time: 20 rows in the order given. Values: 120 columns")


@pytest.mark.parametrize("second_store", [slice(None), slice(100, None)])
@pytest.mark.parametrize("first_by", ["store", "time"])
@pytest.mark.parametrize(("name", "times"), [("date", DAYS), ("week", np.arange(N))])
@pytest.mark.parametrize("stores", ["ab", (7, 9)])
def test_several_series_in_one_table_are_refused(read, stores, name, times, first_by, second_store):
    one = pd.DataFrame({name: times, "y": RISE})
    both = pd.concat([one.assign(store=stores[0]), one[second_store].assign(store=stores[1])])
    both = both.sort_values(name, kind="stable") if first_by == "time" else both
    with pytest.raises(ValueError, match=r"screen\(table, by='store'\), or jaxcp screen --by 'store'"):
        read(both)


@pytest.mark.parametrize(
    ("times", "form", "label"),
    [
        (DAYS, "%b %d", "Mar 11"),
        (DAYS - pd.Timedelta(days=31), "%d-%b", "09-Feb"),
        (DAYS, "%y-%m-%d", "2024-03-11"),
        (DAYS, "%d/%m/%y", "2024-03-11"),
        (pd.date_range("1960-01", periods=N, freq="2MS"), "%b-%y", "1971-09-01"),
        (pd.date_range("1995-01", periods=N, freq="MS"), "%b-%y", "2000-11-01"),
        (pd.date_range("2015-01", periods=N, freq="MS"), "%m/%y", "11/20"),
        (pd.date_range("2024-01-01 23:00", periods=N, freq="min"), "%H:%M", "00:10"),
        (pd.date_range("2023-01-02", periods=N, freq="7D"), "%G-W%V", "2024-W19"),
        (pd.period_range("1990Q1", periods=N, freq="Q"), "Q%q %y", "Q3 07"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("way", [1, -1])
def test_short_dates_are_read_by_the_order_that_they_are_in(read_file, times, form, label, way):
    table = read_file(pd.DataFrame({"date": times.strftime(form), "y": RISE})[::way])
    assert_holds(table, y=RISE)
    assert str(table.label(70)) == label


@pytest.mark.parametrize("form", ["%d/%m/%y", "%b %d"])
def test_short_dates_never_reorder_rows(read, form):
    table = pd.DataFrame({"date": DAYS.strftime(form), "y": RISE})
    for mixed in (table.iloc[SHUFFLED], table.sort_values("date")):
        with pytest.raises(ValueError, match="no plain order"):
            read(mixed)


@pytest.mark.parametrize(
    "months",
    ["01/05 02/05 03/05 04/05 05/05 06/05 07/05 08/05 09/05 10/05 11/05 12/04",
     "01/08 11/07 02/08 08/07 09/07 10/07 04/08 12/07 03/08 05/08"],
)  # fmt: skip
def test_mixed_months_that_are_in_order_as_days_are_refused(read, months):
    with pytest.raises(ValueError, match="no plain order"):
        read({"date": months.split(), "y": RISE[: len(months.split())]})


@pytest.mark.parametrize("name", ["week", "period"])
@pytest.mark.parametrize("form", [int, "W{:02}".format])
def test_week_numbers_that_start_again_keep_their_order(read, name, form):
    table = read({name: list(map(form, WEEKS)), "y": RISE[:50]})
    assert_holds(table, y=RISE[:50])
    assert "start again" in opening(table)
    assert_holds(read({name: list(map(form, WEEKS))[::-1], "y": RISE[49::-1]}), y=RISE[:50])


_QUARTER_HOURS = pd.date_range("2024-01-01 08:00", periods=40, freq="15min")
MISLEADING = {
    "day first, with no marks": DAYS.strftime("%d%m%Y"),
    "day and month as a decimal": DAYS.strftime("%d.%m"),
    "month and year as a decimal": pd.date_range("2020", periods=40, freq="MS").strftime("%m.%Y"),
    "hours and minutes past midnight": (_QUARTER_HOURS + pd.Timedelta(hours=12)).strftime("%H%M"),
    "short years": [f"FY{year % 100:02}" for year in range(85, 125)],
    "no am or pm": _QUARTER_HOURS.strftime("%Y-%m-%d %I:%M"),
    "swapped by a spreadsheet": [day.strftime("%Y-%m-%d" if day.day > 12 else "%Y-%d-%m") for day in DAYS],
}


@pytest.mark.parametrize("times", MISLEADING)
def test_times_that_only_seem_out_of_order_are_refused(read, times):
    with pytest.raises(ValueError, match="no plain order"):
        read({"time": MISLEADING[times], "y": RISE[: len(MISLEADING[times])]})


@pytest.mark.parametrize("way", [1, -1])
def test_a_row_in_the_wrong_year_is_refused(read, way):
    weeks = pd.date_range("2024-01-01", periods=N, freq="7D")
    tables = [
        {"date": [day.replace(year=year) if day == DAYS[row] else day for day in DAYS], "y": RISE}
        for row, year in [(30, 2042), (0, 2025), (-1, 2014)]
    ]
    iso_weeks = {"year": weeks.year, "week": weeks.isocalendar().week.to_numpy(int), "y": RISE}
    tables += [iso_weeks, {name: column[:53] for name, column in iso_weeks.items()}]  # it ends on 30 December
    for table in tables:
        with pytest.raises(ValueError, match="from the top, whose year may be wrong"):
            read({name: column[::way] for name, column in table.items()})
    swapped, added_late = np.r_[:10, 100, 11:100, 10, 101:N], np.r_[:10, 11:N, 10]
    for order in (swapped[::way], added_late[::way]):
        assert_holds(read({"date": weeks[order], "y": RISE[order]}), y=RISE)


def test_the_right_column_gives_the_order(read):
    others = {"exported": DAYS[[0] * N], "born": DAYS[SHUFFLED]}
    assert_holds(read(others | {"seen": DAYS[::-1], "y": RISE[::-1]}), y=RISE)
    assert_holds(read({"days_ago": np.arange(N)[::-1], "y": RISE}), y=RISE)
    assert_holds(read({"t": np.roll(np.arange(N), 50), "y": np.roll(RISE, 50)}), y=RISE)


def test_an_index_may_hold_the_times_and_the_series():
    long = pd.DataFrame({"store": np.repeat([7, 9], 60), "date": np.tile(DAYS[:60], 2), "y": RISE}).iloc[
        SHUFFLED
    ]
    indexed = [long.set_index(names) for names in ("store", "date", ["store", "date"])]
    for data in (*indexed, indexed[-1].y, pl.from_pandas(long).lazy(), pl.from_pandas(long).to_arrow()):
        table = read_table(data, by="store")
        assert (table.time_names, list(table.columns)) == (["date"], ["y"])
        np.testing.assert_array_equal(
            table.columns["y"].reshape(2, 60)[np.argsort(table.series)].ravel(), RISE
        )
        with pytest.raises(ValueError, match="by='store'"):
            read_table(data)
    assert_holds(read_table(pd.Series(RISE, range(1900, 2020))[::-1]), value=RISE)
    with pytest.raises(ValueError, match="different columns"):
        read_table(long, by="store", time="store")


def test_a_wave_reads_its_periods_in_the_same_way():
    geo, at = np.divmod(np.arange(200), 50)
    days = DAYS[:50].strftime("%d/%m/%Y")
    for periods, start in ((np.array(WEEKS), 1), (days, "27/01/2024"), (days, datetime.date(2024, 1, 27))):
        table = {"geo": geo, "period": periods[at], "outcome": at * 1.0, "cell": geo % 2}
        panel = read_panel(table, Layout("geo", "period", "outcome", "cell", start=start))
        assert (panel.periods, panel.y[0].tolist()) == (list(periods), list(range(50)))
        assert panel.is_test.argmax() == 26


_GAPS = np.random.default_rng(1).integers(1, 9, N)
INDEXES = {
    "year and month": {"year": 2010 + np.arange(N) // 12, "month": np.arange(N) % 12 + 1},
    "year and month's name": {
        "Month": pd.date_range("2010", periods=N, freq="MS").strftime("%B"),
        "Year": 2010 + np.arange(N) // 12,
    },
    "year and quarter": {"year": 1990 + np.arange(N) // 4, "quarter": np.arange(N) % 4 + 1},
    "year, month and day": {"year": DAYS.year, "month": DAYS.month, "day": DAYS.day},
    "a date and its parts": {"date": DAYS, "month": DAYS.month, "day_of_week": DAYS.day_of_week},
    "jittered epoch": {"recorded": 1_700_000_000 + 60 * np.arange(N) + _GAPS},
    "epoch in milliseconds, not first": {"host": ["a"] * N, "at": 1_700_000_000_000 + 1000 * _GAPS.cumsum()},
    "rising id": {"order_id": 1000 + _GAPS.cumsum()},
    "rising number": {"date": DAYS, "Invoice No.": 1000 + _GAPS.cumsum(), "buildId": _GAPS.cumsum()},
    "pandas' index": {"Unnamed: 0": _GAPS.cumsum()},
}


@pytest.mark.parametrize("index", INDEXES)
def test_only_the_values_are_analysed(read, index):
    assert_holds(read(INDEXES[index] | {"y": RISE}), y=RISE)


def test_values_are_not_taken_for_an_index(read):
    for start in (60, 100, 112):
        meter = np.cumsum(np.where(np.arange(N) < start, 5, 15))
        assert_holds(read({"meter": meter, "y": RISE}), meter=meter, y=RISE)
    like_indexes = {"time": np.round(1e9 + 1e7 * RISE), "price index": np.round(RISE), "paid": _GAPS.cumsum()}
    assert_holds(read(like_indexes), **like_indexes)


@pytest.mark.slow
def test_a_meter_s_bend_is_found():
    meter = np.cumsum(np.where(np.arange(N) < 100, 5, 15))
    (change,) = jaxcp.detect({"meter": meter, "y": steps(0, [N], [0])}).changes
    assert (change["moved"], change["location"]) == (["meter"], pytest.approx(100, abs=1))


def test_a_time_of_day_joins_its_date(read):
    hours = pd.date_range("2024-01-01", periods=N, freq="h")[SHUFFLED]
    for name, time_of_day in (
        ("time", hours.strftime("%I:%M %p")),
        ("time", hours.time),
        ("hour", hours.hour),
    ):
        table = read({"date": hours.strftime("%Y-%m-%d"), name: time_of_day, "y": RISE[SHUFFLED]})
        assert_holds(table, y=RISE)
        assert (table.time_names, table.label(70)) == (["date", name], datetime.datetime(2024, 1, 3, 22))


@pytest.mark.parametrize("step", ["h", "30min", "5min"])
def test_the_hour_that_autumn_repeats_keeps_its_order(read, step):
    times = pd.date_range("2024-10-26 20:00", periods=N, freq=step, tz="Europe/Berlin")
    assert_holds(read({"time": times.tz_localize(None), "y": RISE}), y=RISE)
    assert_holds(read({"time": times[SHUFFLED], "y": RISE[SHUFFLED]}), y=RISE)


def test_real_files(data):
    def read(name):
        return read_series([str(data / name)], ReadOptions(), Selection())

    machine = "nab/machine_temperature.csv"
    np.testing.assert_allclose(read(machine).columns["value"], pd.read_csv(data / machine).value)
    assert list(read("geo/geoassignment.csv").columns) == []
    assert read("perf/sample-semicolons.csv").label(0) == datetime.datetime(2021, 1, 1, 2)
    assert "anomaly, changepoint" in opening(read("skab/valve1_0.csv"))


def test_a_full_stop_that_may_group_thousands_is_refused(read_file):
    def text(date, low):
        rows = (f"{day:{date}}\t{low if day < DAYS[70] else '1.100'}\n" for day in DAYS)
        return "day\ty\n" + "".join(rows)

    for date, low in (("%d.%m.%Y", "950"), ("%Y-%m-%d", "950"), ("%d.%m.%Y", "1.050")):
        with pytest.raises(ValueError, match=r"could be 1\.\d+ or 1\d+\. Give the decimal mark"):
            read_file(text(date, low))
        assert read_file(text(date, low), decimal=",").columns["y"][-1] == 1100
    assert read_file(text("%Y-%m-%d", "0.950")).columns["y"][-1] == 1.1


@pytest.mark.parametrize("unit", ["Y", "Q", "M", "W", "D", "h"])
def test_parquet_s_other_kinds_of_column(read_file, unit):
    periods = pd.period_range("1990-01-01", periods=N, freq=unit)
    others = {
        "kind": pd.Categorical(["a"] * N),
        "lists": [[1, 2]] * N,
        "bytes": [b"\xff"] * N,
        "record": [{"a": 1}] * N,
    }
    frame = pd.DataFrame(others | {"when": periods, "y": RISE}, index=np.cumsum(_GAPS))
    table = read_file(frame, ".parquet")
    assert_holds(table, y=RISE)
    assert pd.Timestamp(table.label(70)) == periods[70].start_time
    assert list(table.exclusions) == [*others, "__index_level_0__"]
    assert_holds(read_table(frame), y=RISE)


def workbook(*columns):
    book = openpyxl.Workbook()
    for row in [("date", "y"), *zip(*columns)]:
        book.active.append(row)
    return book


def test_excel_s_errors_serial_dates_and_own_numbers(read_file):
    serials = range(45292, 45292 + N)
    table = read_file(workbook(serials, [*RISE[:-1], "#N/A"]), ".xlsx", decimal=",")
    assert (table.label(70), table.columns["y"][:-1].tolist()) == (DAYS[70].date(), RISE[:-1].tolist())
    with pytest.raises(ValueError, match="row 121 has '#DIV/0!'"):
        read_file(workbook(serials, [*RISE[:-1], "#DIV/0!"]), ".xlsx")
    assert_holds(read_file(workbook(serials, [950, 1.125] * 60), ".xlsx"), y=[950, 1.125] * 60)


DATES = (
    *(
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%Y.%m.%d",
        "%Y%m%d",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%Y",
        "%d-%m-%Y",
        "%m-%d-%Y",
    ),
    *(
        "%d/%m/%y",
        "%m/%d/%y",
        "%y-%m-%d",
        "%y/%m/%d",
        "%d.%m.%y",
        "%d-%b-%y",
        "%d %B %Y",
        "%b %d, %Y",
        "%b %d %y",
    ),
    *("%a %d %b %Y", "%Y-%m-%dT%H:%M:%SZ", "%m/%d/%Y %I:%M %p", "%b %d", "%d-%b", "%d/%m", "%m/%d"),
)
MONTHS = "%Y-%m", "%m/%Y", "%b-%y", "%B %Y", "%y-%b", "%Y%m", "%m/%y", "%YM%m"
MARKS = "_.", ",.", ".,", " ,", "_,", "'.", "\u202f,"  # for thousands, where _ is none; and for decimals
AROUND = "{}", "{}", "${}", "{} €", "{}%", " {} "


def random_table(rng):
    """Its text; and the times and values that it stands for."""
    form, step = (
        (rng.choice(MONTHS), "MS")
        if rng.random() < 0.3
        else (rng.choice(DATES), rng.choice(["D", "B", "7D", "MS"]))
    )
    count = rng.integers(10, 40 if "y" in form.lower() else 12, endpoint=True) * (
        1 if step == "MS" else rng.integers(1, 5)
    )
    times = pd.date_range(
        pd.Timestamp("1955") + pd.Timedelta(days=rng.integers(25_000)), periods=count, freq=step
    )
    places, marks, around = rng.integers(4), rng.choice(MARKS), rng.choice(AROUND)
    values = np.round(10.0 ** rng.integers(7) * rng.normal(1, rng.choice([0.1, 1]), count), places)
    # So that no column is constant, or the same text as one of decimals to three places
    values[0] = 7
    spelled = (
        f"{value:,.{places}f}".translate(str.maketrans(",.", marks)).replace("_", "") for value in values
    )
    frame = pd.DataFrame({"date": times.strftime(str(form)), "y": list(map(around.format, spelled))})
    orders = frame, frame, frame[::-1], frame.sample(frac=1, random_state=rng), frame.sort_values("date")
    text = orders[rng.integers(5)].to_csv(
        sep=rng.choice(list(",;\t|")), index=False, quoting=int(rng.integers(2))
    )
    return text, times, values


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 500), marks=pytest.mark.slow)])
def test_random_spellings_are_read_right_or_refused(read_file, seeds):
    refusals = []
    for seed in seeds:
        text, times, values = random_table(np.random.default_rng(seed))
        try:
            table = read_file(text)
        except ValueError as error:
            refusals.append(str(error))
            continue
        assert table.columns["y"].tolist() == values.tolist(), text
        labels = [table.label(row) for row in range(len(values))]
        assert not isinstance(labels[0], datetime.date) or labels == list(times.date), text
    assert len(refusals) < 0.3 * len(seeds)
    assert all("no plain order" in refusal or "--decimal" in refusal for refusal in refusals)


def test_a_table_of_text_may_have_a_title(tmp_path):
    (tmp_path / "a.csv").write_text("Cells,\ngeo,cell\nBonn,test\nUlm,control\n")
    assert open_files([str(tmp_path / "a.csv")], ReadOptions(), ["geo"])[0] == ["geo", "cell"]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_odd_names_and_values(read_file):
    rows = "".join(f"inf,{value}%,{value}\n" for value in RISE)
    assert_holds(read_file("t,^y$,*\n" + rows), **{"^y$ ": RISE, "* ": RISE})


def test_accountants_numbers(read_file):
    assert_holds(read_file("y\n" + '"1,20,000"\n"95,000"\n' * 5), y=[120_000, 95_000] * 5)
    with pytest.raises(ValueError, match=r"holds percentages, but row 3 has '0\.45'"):
        read_file("y\n" + "44%\n0.45\n" * 5)
    assert_holds(read_file("y\n" + "1.5-\n(2.5)\n−3.5\n4.5\n" * 3), y=[-1.5, -2.5, -3.5, 4.5] * 3)


def test_several_files_make_one_table(tmp_path):
    whole, paths = pd.DataFrame({"day": DAYS, "y": RISE}), [str(tmp_path / f"{name}.csv") for name in "ab"]
    whole[50:].to_csv(paths[0], index=False)
    whole[:50].iloc[:, ::-1].to_csv(paths[1], index=False, sep=";", decimal=",")
    assert_holds(read_series(paths, ReadOptions(), Selection()), y=RISE)
    assert read_series(paths, ReadOptions(), Selection(by=["file"])).series == paths
    whole.assign(z=1).to_csv(paths[1], index=False)
    with pytest.raises(ValueError, match=r"b\.csv: its columns differ from those of .*a\.csv, in 'z'"):
        read_series(paths, ReadOptions(), Selection())


def test_reducing_keeps_series_apart(read_file):
    rows = itertools.product("ab", range(12), range(3))
    frame = pd.DataFrame(rows, columns=["line", "lot", "hour"]).assign(y=RISE[:72])
    table = read_file(frame, chosen=Selection(by=["line"], reduce="mean", batch="lot"))
    np.testing.assert_allclose(table.columns["y"], RISE[:72].reshape(24, 3).mean(1))
    unit, step = np.divmod(np.arange(N * 2), 12)
    for table, is_advised in (
        ({"date": DAYS[:60].repeat(2), "y": RISE}, False),
        ({"t": step, "store": unit, "y": RISE.repeat(2)}, False),
        ({"t": step, "lot": unit, "y": RISE.repeat(2)}, True),
    ):
        with pytest.raises(ValueError, match="several series") as refusal:
            read_file(pd.DataFrame(table))
        assert ("--reduce" in str(refusal.value)) == is_advised
