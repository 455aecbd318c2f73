"""Is there a change, and where? No tuning."""

from collections.abc import Hashable

import numpy as np

from jaxcp.base.columns import standardise
from jaxcp.base.tables import Row, format_cell
from jaxcp.detection import gate
from jaxcp.detection.change_test import FEWEST_POINTS
from jaxcp.detection.describing import describe
from jaxcp.facade.detection import inputs
from jaxcp.facade.detection.inputs import Exclusion, ExclusionKind
from jaxcp.facade.detection.report import DetectReport
from jaxcp.facade.frames import Column, TableLike, listed

_FEWEST_INDEPENDENT = 1.5  # how many independent points the rows must be worth


def detect(
    data: TableLike | Column, *, alpha: float = 0.05, seed: int = 0, time: Hashable | Column = None
) -> DetectReport:
    """Find the changes in the level or slope of a series, or of a table's columns jointly.

    At `alpha=0.05`, at most 7% of series with no change get a false alarm, also under heavy tails, counts and
    AR(1) noise up to φ = 0.6. It is at most 10% for the rest of the table in docs/accuracy.md: AR(1) at φ = 0.8,
    AR(2), and very skewed values or sparse counts. There is no promise for a random walk or a changing variance.

    Args:
        data: A list, array, Series or table whose rows are in time order. NaN is skipped; in a table, so is
            the rest of its row.
        alpha: The false-alarm rate to aim for.
        seed: For the bootstrap.
        time: The column that labels the rows, or the labels themselves. By default a pandas index, or the
            table's only column of dates.
    """
    table = inputs.read(data, time, name="data")
    common: Row = {"columns": list(table.columns), "excluded": table.excluded, "alpha": alpha, "_data": table}
    gate.check_options(alpha, seed, table.num_rows)
    if not table.columns:
        return _without_columns(table.exclusions, common)
    values = np.column_stack(list(table.columns.values())).astype(np.float64)
    rows = np.flatnonzero(~np.isnan(values).any(1))
    values = values[rows]
    if len(rows) < FEWEST_POINTS or not np.ptp(values, axis=0).all():
        return DetectReport(
            verdict="inconclusive", reason=f"Only {len(rows)} rows have a value in every column.", **common
        )

    p_value = gate.joint_p_value(gate.run_gate(values.T, alpha, seed))
    found = describe(values, like=None if p_value <= alpha else ([], False))

    def by_column(row: Row) -> Row:
        arrays = {field: value.tolist() for field, value in row.items() if isinstance(value, np.ndarray)}
        return row | {
            field: v[0] if len(v) == 1 else dict(zip(table.columns, v)) for field, v in arrays.items()
        }

    places = [
        [int(rows[change[field]]) for field in ("location", "earliest", "latest")] for change in found.changes
    ]
    edges = [0, *(place[0] for place in places), table.num_rows]
    fitted = np.full((edges[-1], values.shape[1]), np.nan)
    fitted[rows] = found.fitted
    verdict = "change" if places else "trend" if found.lines else "no change"
    if verdict == "no change" and (doubt := _doubt(values, table.exclusions)):
        return DetectReport(verdict="inconclusive", reason=doubt, **common)
    return DetectReport(
        verdict=verdict,
        p_value=p_value,
        changepoints=edges[1:-1],
        labels=[table.label(row) for row in edges[1:-1]],
        intervals=[(earliest, latest) for _, earliest, latest in places],
        changes=[
            by_column(change)
            | {"location": place[0]}
            | dict(zip(("label", "earliest", "latest"), map(table.label, place)))
            for change, place in zip(found.changes, places)
        ],
        segments=[
            by_column(segment) | {"start": edges[i], "stop": edges[i + 1]}
            for i, segment in enumerate(found.segments)
        ],
        model={"change": "lines" if found.lines else "levels", "trend": "trend"}.get(verdict, "constant"),
        noise={"model": "AR(1) with spikes", **by_column(found.noise)},
        outliers=rows[found.outliers].tolist(),
        _fitted=fitted,
        **common,
    )


def _doubt(values: np.ndarray, excluded: dict[Hashable, Exclusion]) -> str | None:
    """Why a test that found nothing does not show that nothing changed."""
    if broken := [name for name, why in excluded.items() if why.kind is ExclusionKind.INFINITE]:
        return f"The other columns show no change, but {listed(broken)} could not be judged."
    z = standardise(values, axis=0)[0]
    z -= z.mean(0)
    phi = (z[1:] * z[:-1]).sum(0) / (z * z).sum(0)
    if (len(z) * (1 - phi) < _FEWEST_INDEPENDENT * (1 + phi)).any():
        return f"{len(z)} rows are too few to tell a change from a drift in a series as smooth as this."
    return None


def _without_columns(excluded: dict[Hashable, Exclusion], common: Row) -> DetectReport:
    numeric = {name: why for name, why in excluded.items() if why.kind is not ExclusionKind.NOT_NUMBERS}
    if not numeric:
        raise ValueError(
            f"data must hold numbers, but has only text or dates in {listed(list(excluded))}"
            if excluded
            else "data has no columns"
        )
    reason = "; ".join(f"{format_cell(name)}: {why.text}" for name, why in numeric.items()) + "."
    if all(why.kind is ExclusionKind.CONSTANT for why in numeric.values()):
        return DetectReport(verdict="no change", reason=reason, p_value=1.0, model="constant", **common)
    return DetectReport(verdict="inconclusive", reason=reason, **common)
