import datetime
import io
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from jaxcp.cli import main
from jaxcp.cli.reading import layout, sources
from jaxcp.cli.reading.options import ReadOptions
from jaxcp.cli.reading.table import Selection, read_series
from tests.helpers import run_command, steps

DAYS = [datetime.date(2024, 1, 1) + datetime.timedelta(day) for day in range(60)]
VALUES = np.round(steps(0, [35, 25], [1200, 1206]), 2)


def written(separator=",", date="{:%Y-%m-%d}", number="{}", header=("day", "level"), order=1):
    number = number.format if isinstance(number, str) else number
    rows = [(date.format(day), number(value)) for day, value in zip(DAYS, VALUES)][::order]
    return "".join(separator.join(row) + "\n" for row in [header, *rows])


CLEAN = written()
SAVED_FORMS = {
    "semicolons and decimal commas": written(
        ";", number=lambda v: f"{v:,.2f}".translate(str.maketrans(",.", ".,"))
    ),
    "tabs": written("\t"),
    "byte-order mark and Windows line ends": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title": "Levels, by day\nExported 2024-03-01\n\n" + CLEAN,
    "padded title": "Levels,\n,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,\n"),
    "newest first": written(order=-1),
    "day first": written(date="{:%d/%m/%Y}"),
    "month first": written(date="{0.month}/{0.day}/{0:%y}"),
    "month names": written(date='"{:%B %d, %Y}"'),
    "midnight": written(date="{:%Y-%m-%dT00:00:00Z}"),
    "currency": written(number='"${:,.2f}"'),
    "units": CLEAN.replace("level\n", "level\n-,-\n"),
    "spaces": written(", "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
}


@pytest.fixture
def jaxcp(capsys, monkeypatch):
    """Run the command in this process: its status, output and errors."""
    monkeypatch.setattr("jaxcp.cli.analyses.use_compilation_cache", lambda: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["jaxcp", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code or 0, *capsys.readouterr()

    return run


def assert_reads_clean(path):
    table = read_series([str(path)], ReadOptions(), Selection())
    assert (table.time_names, table.columns["level"].tolist()) == (["day"], VALUES.tolist())
    assert [table.label(row) for row in range(60)] == DAYS


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_files_as_people_save_them(form, tmp_path):
    (tmp_path / "a.csv").write_bytes(SAVED_FORMS[form].encode())
    assert_reads_clean(tmp_path / "a.csv")


def test_parquet_excel_and_standard_input(tmp_path, monkeypatch):
    table = pd.DataFrame({"day": DAYS, "level": VALUES})
    table.to_parquet(tmp_path / "a.parquet")
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"Notes": ["Levels by day", "Exported in 2024"]}).to_excel(
            book, sheet_name="Read me", index=False
        )
        table.to_excel(book, sheet_name="Levels", index=False, startrow=2)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(CLEAN.encode()))))
    for path in (tmp_path / "a.parquet", tmp_path / "a.xlsx", "-"):
        assert_reads_clean(path)


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (b"", (), "empty"),
        (bytes(range(256)) * 9, (), "not utf-8 text"),
        (b"PAR1" + b"\1" * 99, (), "cut short"),
        (b"PK\3\4" + b"\1" * 99, (), "cut short"),
        (CLEAN[:-14], (), "line 61 has 1 values"),
        (None, (), "No such file"),
        (CLEAN.replace(str(VALUES[9]), "pending"), (), "row 11 has 'pending'"),
        (CLEAN, ("--column", "Level"), "the columns are 'day', 'level'"),
        (written(header=("day", "level", "in m")), (), "3 names but the rows have 2 values"),
        (
            "day,level\n" + "".join(f"01/{m:02}/2024,{m}.5\n" for m in range(1, 13)),
            (),
            "--date-format %d/%m/%Y",
        ),
        (written(";", number=lambda v: f"{v / 1000:.3f}"), (), "--decimal"),
        (CLEAN + "Total,72000\n", (), "summary"),
        ("y\n" + "".join(f"{value}\n" for value in [*range(20, 60, 3), *[41] * 9, 922]), (), "total"),
        (CLEAN, ("--plot", "a.txt"), "must end in"),
        (CLEAN, ("--nonsense",), "--nonsense"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_bad_input_gives_one_line(jaxcp, tmp_path, content, options, cause):
    if content is not None:
        (tmp_path / "a.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    status, printed, errors = jaxcp("detect", tmp_path / "a.csv", *options)
    assert (status, printed, errors.count("\n")) == (2, "", 1)
    assert cause in errors


@pytest.mark.parametrize("command", ["detect", "screen"])
def test_names_stay_text(jaxcp, tmp_path, command):
    name = '=$x^$ "<script>" [red]'
    pd.DataFrame({"day": DAYS, name: VALUES}).to_csv(tmp_path / "a.csv", index=False)
    status, printed, _ = jaxcp(command, tmp_path / "a.csv", "--plot", tmp_path / "a.svg")
    assert (status, name in printed, "2024-02-05" in printed) == (0, True, True)
    assert "<script>" not in (tmp_path / "a.svg").read_text()
    report = json.loads(jaxcp(command, tmp_path / "a.csv", "--json")[1])
    assert (report["columns"][0] if command == "detect" else report["rows"][0]["column"]) == name


@pytest.mark.parametrize("how", ["last", "mean", "max"])
def test_reducing_across_blocks(tmp_path, monkeypatch, how):
    monkeypatch.setattr(sources, "_BLOCK_CHARACTERS", 900)
    monkeypatch.setattr(layout, "SAMPLE_LINES", 20)
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "lot": np.repeat(np.arange(1, 13), 17),
            "hour": np.tile(np.arange(17), 12),
            "x": rng.normal(size=204),
        }
    )
    table.loc[rng.random(204) < 0.5, "x"] = np.nan
    table.to_csv(tmp_path / "a.csv", index=False)
    for time, batch in ((None, "lot"), ("hour", None)):
        chosen = Selection(time=time, reduce=how, batch=batch)
        reduced = read_series([str(tmp_path / "a.csv")], ReadOptions(), chosen)
        np.testing.assert_allclose(reduced.columns["x"], table.groupby("lot").x.agg(how))
        assert "204 rows formed 12 batches" in reduced.opening()[0]


@pytest.mark.slow
def test_the_real_tables(jaxcp, data):
    assert "At 1899 (95% interval" in (
        printed := jaxcp("detect", data / "tcpd/nile.csv", "--time", "time")[1]
    )
    assert "fell by 247.8" in printed
    columns = "--geo", "geo", "--period", "date", "--outcome", "sales", "--cell", "geo.group"
    wave = (
        "wave",
        data / "geo/salesandcost.csv",
        *columns,
        "--assignment",
        data / "geo/geoassignment.csv",
        "--json",
    )
    report = json.loads(jaxcp(*wave, "--start", "2015-02-02", "--end", "2015-03-01")[1])
    assert (report["verdict"], report["n_test_periods"]) == ("break", 28)
    assert "2015-02-15" <= report["break_periods"][0] <= "2015-02-18"  # the spend began on the 16th
    status, _, errors = jaxcp("screen", data / "indpensim/raman_header_10_rows_reconstructed.csv")
    assert (status, "2,239 names but the rows have 2,237" in errors) == (2, True)


@pytest.mark.slow
def test_only_a_change_fails_the_gate(jaxcp, tmp_path, monkeypatch):
    runs = pd.DataFrame({"run": range(40), "throughput": steps(0, [40], [100])})
    runs.to_csv(tmp_path / "a.csv", index=False)
    (tmp_path / "b.csv").write_text("run,throughput\n40,50\n")
    history, halved = ("monitor", tmp_path / "a.csv"), tmp_path / "b.csv"
    gate = "--min-change", 0.05, "--fail-on-change", "--direction"
    assert jaxcp(*history, *gate, "down")[0] == jaxcp(*history, halved, *gate, "up")[0] == 0
    assert jaxcp(*history, halved)[0] == jaxcp("monitor", halved, *gate, "down")[0] == 0
    status, printed, _ = jaxcp(*history, halved, *gate, "down")
    assert (status, "A fall of 5% or more" in printed, "-50.0%" in printed) == (1, True, True)
    assert jaxcp(*history, tmp_path / "absent.csv", *gate, "down")[0] == 2
    monkeypatch.setattr("jaxcp.cli.analyses.read_series", lambda *_: 1 / 0)
    assert jaxcp(*history, *gate, "down")[0] == 3


@pytest.mark.slow
def test_a_wave_is_planned_from_cell_sizes(jaxcp, tmp_path):
    geo, week = np.indices((20, 12)).reshape(2, -1)
    past = pd.DataFrame({"geo": geo, "week": week, "sales": steps(0, [240], [100])})
    past.to_csv(tmp_path / "a.csv", index=False)
    wave = "wave", tmp_path / "a.csv", "--geo", "geo", "--period", "week", "--outcome", "sales", "--plan", 8
    # The contrast between two cells of ten geos and two halves of four weeks has an sd of 0.32%.
    assert 0.009 < json.loads(jaxcp(*wave, "--cell-sizes", "10,10", "--json")[1])["detectable_shock"] < 0.02
    assert "only 20 have data" in jaxcp(*wave, "--cell-sizes", "15,15")[2]


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="it needs signals and named pipes")
def test_a_closed_pipe_and_ctrl_c(tmp_path):
    os.mkfifo(tmp_path / "a.csv")
    command = [sys.executable, "-m", "jaxcp", "detect", tmp_path / "a.csv", "--plot", tmp_path / "a.png"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        (tmp_path / "a.csv").write_text(CLEAN[: CLEAN.index("2024-01-05")])
        assert (process.stderr.read(), process.wait(), (tmp_path / "a.png").exists()) == (b"", 0, True)
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process, open(tmp_path / "a.csv", "w"):
        process.send_signal(signal.SIGINT)
        assert (process.wait(60), process.stderr.read()) == (-signal.SIGINT, b"")


@pytest.mark.slow
def test_a_truncated_cache_entry_heals(tmp_path):
    def run():
        program = "import jax, jaxcp.cli.cache as c; c.use_compilation_cache(); jax.jit(abs)(1.0)"
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
        return subprocess.run(
            [sys.executable, "-c", program], env=environment, capture_output=True, check=True
        )

    run()
    (entry,) = tmp_path.glob("*abs*-cache")
    entry.write_bytes(entry.read_bytes()[:50])
    assert b"Warning" not in run().stderr
    assert len(entry.read_bytes()) > 50


def test_help_needs_no_jax_and_a_missing_extra_is_named():
    program = "import sys; sys.modules[{!r}] = None; from jaxcp.cli import main; main()"
    helped, bare = (
        subprocess.run([sys.executable, "-c", program.format(name), "--help"], capture_output=True, text=True)
        for name in ("jax", "typer")
    )
    assert (helped.returncode, "Examples" in helped.stdout) == (0, True)
    assert (bare.returncode, "[cli]" in bare.stderr) == (2, True)
    assert run_command("--version").stdout.startswith("jaxcp 0.")
