import csv
import json
import os
import re

import numpy as np
import pytest
import scipy.signal

from jaxcp.study import published
from jaxcp.study.claims import judge_claims
from jaxcp.study.indpensim import DETECTORS, Plant, case_study
from jaxcp.study.report import write_report
from tests.helpers import KEY, reference, run_command

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("study"), os.environ.get("JAXCP_DATA")
    case = ["--indpensim", f"{data}/indpensim/batch_end_all_channels.csv"] if data else []
    done = run_command("study", "--quick", "--out", folder, *case)
    assert done.returncode == 0, done.stderr
    return folder, done.stdout


def read_tables(folder):
    def parse(text):
        try:
            return json.loads(text.lower() or "NaN")
        except ValueError:
            return text

    tables = {
        path.stem: csv.DictReader(path.read_text(encoding="utf-8").splitlines())
        for path in folder.glob("*.csv")
    }
    return {name: [{k: parse(v) for k, v in row.items()} for row in rows] for name, rows in tables.items()}


def test_the_report_is_whole_and_self_contained(study):
    folder, printed = study
    claims = json.loads((folder / "claims.json").read_text())
    page = (folder / "report.html").read_text("utf-8")
    has_case = bool(os.environ.get("JAXCP_DATA"))
    assert [claim["holds"] for claim in claims] == [True] * 12 + [has_case or None] * 6
    assert all(claim["claim"] in printed for claim in claims)
    assert len(re.findall('src="data:', page)) == len(re.findall("src=|href=", page)) == 4 + has_case
    assert all(f"{path.name}<" in page for path in folder.glob("*.csv"))


def test_matched_power_agrees_with_the_reference(study):
    expected = {
        (r["noise"], int(r["n"]), r["detector"]): float(r["power"]) for r in reference("matched_power.csv")
    }
    rows = read_tables(study[0])["matched_power"]
    assert len(rows) == 36
    assert all(
        abs(r["power"] - expected[r["noise"], r["n"], r["detector"]]) < 4 * r["power_se"] for r in rows
    )


def test_autocorrelation_agrees_with_numpy(study):
    y = scipy.signal.lfilter([1], [1, -0.6], np.random.default_rng(0).standard_normal((4000, 300)))[:, 100:]
    t = np.arange(3, 198)
    gains = np.cumsum(y - y.mean(1, keepdims=True), 1)[:, t - 1] ** 2 * 200 / (t * (200 - t))
    rows = read_tables(study[0])["autocorrelation"]
    (row,) = (row for row in rows if (row["phi"], row["n"], row["detector"]) == (0.6, 200, "bic"))
    assert row["fpr"] == pytest.approx(np.mean(gains.max(1) / y.var(1, ddof=1) > 9.538), abs=0.04)


def made_up_plant():
    rng = np.random.default_rng(0)
    columns = {name: rng.standard_normal(100) for name in [*published.SNR, "=<script>"]}
    shared = rng.standard_normal(100)
    columns |= {str(wavenumber): shared + 0.01 * rng.standard_normal(100) for wavenumber in range(200, 230)}
    columns |= {
        "flat": 0.3 + 1e-16 * rng.integers(0, 3, 100),
        "row": np.arange(100.0),
        "valve": 1.0 * (np.arange(100) > 90),
    }
    return Plant.from_columns(columns)


def test_failing_claims_traps_and_hostile_names(study, tmp_path):
    plant = made_up_plant()
    assert plant.set_aside.keys() == {"flat", "row"}
    tables = read_tables(study[0]) | case_study(KEY, plant, dict.fromkeys(DETECTORS, 9.0))
    assert tables["spectra"][0]["participation_ratio"] == pytest.approx(1, abs=0.01)
    (valve,) = (row for row in tables["screen_channels"] if row["channel"] == "valve")
    assert (valve["bic"], valve["robin"]) == (True, None)
    tables["matched_power_gaps"][0]["power"] = -0.02
    claims = judge_claims(tables)
    assert claims[2]["holds"] is claims[12]["holds"] is False
    write_report(tmp_path, tables, claims, plant.assays, seed=0, quick=True)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "FAILS" in page
    assert "<script>" not in page
    assert ",'=<script>," in (tmp_path / "screen_channels.csv").read_text()


def test_a_wrong_file_is_refused_before_any_work(tmp_path):
    (tmp_path / "other.csv").write_text("a,b\n1,2\n3,4\n")
    done = run_command("study", "--indpensim", tmp_path / "other.csv", "--out", tmp_path / "out")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "100 batches" in done.stderr
    assert not (tmp_path / "out").exists()
