"""Write the study's tables, claims and report."""

import base64
import csv
import io
import json
import math
from pathlib import Path

import jinja2
import numpy as np
from matplotlib.figure import Figure

from jaxcp.base.tables import Row, format_cell
from jaxcp.study import published
from jaxcp.study.experiments import Tables, select
from jaxcp.study.figures import draw_figures

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_SHARES = {"fpr", "power", "power_anywhere", "as_published", "fires", "fires_by_published_rule"}


def main_table(tables: Tables) -> list[Row]:
    """Power in % at a matched false-positive rate, beside the published values."""
    rows = []
    for (noise, n), printed in published.POWER.items():
        row: Row = {"noise": noise, "n": n}
        for detector, value in zip(("bic", "robin"), printed):
            (found,) = select(tables["matched_power"], noise=noise, n=n, detector=detector)
            row |= {
                detector.upper(): _with_error(found, "power"),
                f"published {detector.upper()}": f"{100 * value:.1f}",
            }
        (gap,) = select(tables["matched_power_gaps"], noise=noise, n=n)
        rows.append(row | {"BIC − ROBIN": _with_error(gap, "power")})
    return rows


def write_report(
    folder: Path, tables: Tables, claims: list[Row], assays: dict[str, np.ndarray], *, seed: int, quick: bool
) -> None:
    """Write `report.html`, `claims.json` and a CSV for each table."""
    for name, rows in tables.items():
        with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            if rows:
                header = rows[0].keys()
                writer.writerow(map(_for_spreadsheet, header))
            writer.writerows(map(_for_spreadsheet, row.values()) for row in rows)
    (folder / "claims.json").write_text(json.dumps(claims, indent=1), encoding="utf-8")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxcp.study", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    shown = dict(tables)
    if "assays" in tables:  # too wide for one table on a page
        for name, wants_snr in (("assay_snr", True), ("assays", False)):
            shown[name] = [
                {k: v for k, v in row.items() if k == "assay" or ("snr" in k) == wants_snr}
                for row in tables["assays"]
            ]
    page = environment.get_template("report.html.jinja").render(
        tables={"main": main_table(tables)} | {name: _for_reading(rows) for name, rows in shown.items()},
        figures={name: _as_uri(figure) for name, figure in draw_figures(tables, assays).items()},
        claims=claims,
        seed=seed,
        quick=quick,
    )
    (folder / "report.html").write_text(page, encoding="utf-8")


def _for_spreadsheet(value: object) -> object:
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return "'" + value  # or it would run as a formula
    return "" if isinstance(value, float) and math.isnan(value) else value


def _with_error(row: Row, name: str) -> str:
    value, error = row[name], row.get(f"{name}_se")
    if not isinstance(value, float) or math.isnan(value):
        return format_cell(value)
    if name in _SHARES:
        return f"{100 * value:.1f}" + ("" if error is None else f" ± {100 * error:.1f}")
    return format_cell(value) + ("" if error is None else f" ± {error:.2g}")


def _for_reading(rows: list[Row]) -> list[Row]:
    """Shares in %, errors beside their values, and no column that says nothing."""
    names = [name for name in (rows[0] if rows else ()) if not name.endswith("_se")]
    headings = {}
    for name in names:
        values = [row[name] for row in rows if row[name] == row[name]]
        is_informative = any(values) if name == "num_invalid" else bool(values)
        if is_informative:
            words = name.replace("_", " ")
            headings[name] = f"{words} (%)" if name in _SHARES else words
    return [{heading: _with_error(row, name) for name, heading in headings.items()} for row in rows]


def _as_uri(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
