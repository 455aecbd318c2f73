"""Is there a change, and where? No tuning."""

import dataclasses
import textwrap
from typing import Any

import numpy as np

from jaxcp.host.detection import gate, inputs
from jaxcp.host.detection.describing import describe
from jaxcp.host.frames import listed
from jaxcp.host.report import Report
from jaxcp.resampling.bootstrap import FEWEST_POINTS
from jaxcp.tables import Row, format_cell

_MOST_SHOWN = 20


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class DetectReport(Report):
    """What `detect` found. With several columns, each level, size and the like is a dict by column."""

    verdict: str
    """`"change"`, `"trend"`, `"no change"` or `"inconclusive"`."""
    reason: str = ""
    """Why it is inconclusive, or why no test was needed."""
    p_value: float | None = None
    changepoints: list[int] = dataclasses.field(default_factory=list)
    """The row at which each new segment starts."""
    labels: list[Any] = dataclasses.field(default_factory=list)
    """Their dates or index values."""
    intervals: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    """For each, the first and last row of a 95% interval for its location."""
    changes: list[Row] = dataclasses.field(default_factory=list)
    """Each one's `location`, `label`, `earliest` and `latest` labels, `size` with a 95% interval from
    `size_low` to `size_high`, and `slope_change`."""
    segments: list[Row] = dataclasses.field(default_factory=list)
    """Each one's `start` and `stop` rows, `mean`, and `slope` for each observed row."""
    model: str | None = None
    """`"constant"`, `"levels"`, `"trend"` or `"lines"`."""
    noise: Row = dataclasses.field(default_factory=dict)
    """The noise that the intervals assume: its `model`, `phi` and `sd`."""
    outliers: list[int] = dataclasses.field(default_factory=list)
    """Rows with a lone spike."""
    columns: list[Any]
    excluded: dict[Any, str]
    alpha: float

    _data: Any = dataclasses.field(compare=False)
    _fitted: Any = dataclasses.field(default=None, compare=False)

    def _summary(self) -> str:
        count = len(self.changes)
        title = {"change": f"{count} change{'s' * (count > 1)}", "trend": "a steady trend"}.get(
            self.verdict, self.verdict
        )
        evidence = "" if self.p_value is None or self.reason else f" (p = {self.p_value:.2g})"
        subject = (
            format_cell(self.columns[0]) if len(self.columns) == 1 else f"{len(self.columns)} columns jointly"
        )
        lines = [f"{subject}: {title}{evidence}." if self.columns else f"{title.capitalize()}."]
        lines += [self.reason] if self.reason else []
        for change, before, after in list(zip(self.changes, self.segments, self.segments[1:]))[:_MOST_SHOWN]:
            when, earliest, latest = (format_cell(change[field]) for field in ("label", "earliest", "latest"))
            lines.append(
                f"  At {when}" + (f" (95% interval: {earliest} to {latest}):" if earliest != latest else ":")
            )
            lines += self._by_column(self._move, change, before, after)
        lines += [f"  … and {count - _MOST_SHOWN:,} more."] * (count > _MOST_SHOWN)
        if self.verdict == "trend":
            lines += self._by_column(
                lambda row: f"it moves by {format_cell(row['slope'])} a row", self.segments[0]
            )
        if self.noise:
            lines.append("Noise, taken as AR(1):")
            lines += self._by_column(
                lambda row: f"sd {format_cell(row['sd'])}, φ = {row['phi']:.2f}", self.noise
            )
        if self._fitted is not None and (skipped := int(np.isnan(self._fitted[:, 0]).sum())):
            lines.append(f"{skipped:,} of {len(self._fitted):,} rows have a missing value, and were skipped.")
        if self.outliers:
            lines.append(
                f"Lone spikes, not counted as changes: {listed([format_cell(self._data.label(row)) for row in self.outliers])}.".replace(
                    "'", ""
                )
            )
        if self.excluded and self.columns:
            lines += textwrap.wrap(
                "Left out: "
                + "; ".join(f"{format_cell(name)} ({why})" for name, why in self.excluded.items())
                + ".",
                100,
            )
        return "\n".join(lines)

    def _move(self, change: Row, before: Row, after: Row) -> str:
        low, high = sorted(np.sign(change["size"]) * change[bound] for bound in ("size_low", "size_high"))
        moved = f"{'rose' if change['size'] > 0 else 'fell'} by {format_cell(abs(change['size']))} (95% interval: {format_cell(low)} to {format_cell(high)})"
        if self.model == "levels":
            return (
                f"the level {moved}, from {format_cell(before['mean'])} to {format_cell(after['mean'])}"
                if low > 0 or len(self.columns) == 1
                else ""
            )
        return (
            f"the slope went from {format_cell(before['slope'])} to {format_cell(after['slope'])} a row"
            + f", and the level {moved}" * bool(low > 0)
        )

    def _by_column(self, phrase: Any, *rows: Row) -> list[str]:
        if len(self.columns) == 1:
            return [f"    {phrase(*rows)}"]
        phrases = {
            name: phrase(
                *({field: v[name] if isinstance(v, dict) else v for field, v in row.items()} for row in rows)
            )
            for name in self.columns
        }
        lines = [f"    {format_cell(name)}: {text}" for name, text in phrases.items() if text]
        return lines[:6] + [f"    … and {len(lines) - 6} more columns"] * (len(lines) > 6)

    def _table(self) -> tuple[list[Row], list[str]]:
        return self.changes, [
            "location",
            "label",
            "earliest",
            "latest",
            "size",
            "size_low",
            "size_high",
            "slope_change",
        ]

    def _draw(self, figure: Any) -> None:
        from jaxcp.host.plots.series import draw_detection

        draw_detection(figure, self, self._data, self._fitted)


def detect(data: Any, *, alpha: float = 0.05, seed: int = 0, time: Any = None) -> DetectReport:
    """Find the changes in the level or slope of a series, or of a table's columns jointly.

    A series with no change gets one with probability at most `alpha`, also under heavy tails, counts and
    autocorrelation up to about φ = 0.8.

    Args:
        data: A list, array, Series or table whose rows are in time order. NaN is skipped; in a table, so is
            the rest of its row.
        alpha: The false-alarm rate.
        seed: For the bootstrap.
        time: The column that labels the rows, or the labels themselves. By default a pandas index, or the
            table's only column of dates.
    """
    table = inputs.read(data, time, name="data")
    common: Row = {"columns": list(table.columns), "excluded": table.excluded, "alpha": alpha, "_data": table}
    gate.check_options(alpha, seed, max(map(len, table.columns.values()), default=0))
    if not table.columns:
        return _without_columns(table.excluded, common)
    values = np.column_stack(list(table.columns.values())).astype(np.float64)
    rows = np.flatnonzero(~np.isnan(values).any(1))
    values = values[rows]
    if len(rows) < FEWEST_POINTS or not np.ptp(values, axis=0).all():
        return DetectReport(
            verdict="inconclusive", reason=f"Only {len(rows)} rows have a value in every column.", **common
        )

    p_value = gate.joint_p_value(gate.run_gate(values.T, alpha, seed))
    found = describe(values, has_structure=p_value <= alpha)

    def by_column(row: Row) -> Row:
        arrays = {field: value.tolist() for field, value in row.items() if isinstance(value, np.ndarray)}
        return row | {
            field: v[0] if len(v) == 1 else dict(zip(table.columns, v)) for field, v in arrays.items()
        }

    places = [
        [int(rows[change[field]]) for field in ("location", "earliest", "latest")] for change in found.changes
    ]
    edges = [0, *(place[0] for place in places), len(next(iter(table.columns.values())))]
    fitted = np.full((edges[-1], values.shape[1]), np.nan)
    fitted[rows] = found.fitted
    verdict = "change" if places else "trend" if found.lines else "no change"
    if verdict == "no change" and (
        broken := [name for name, why in table.excluded.items() if "infinity" in why]
    ):
        return DetectReport(
            verdict="inconclusive",
            reason=f"The other columns show no change, but {listed(broken)} could not be judged.",
            **common,
        )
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


def _without_columns(excluded: dict[Any, str], common: Row) -> DetectReport:
    numeric = {name: why for name, why in excluded.items() if why not in ("text", "dates")}
    if not numeric:
        raise ValueError(
            f"data must hold numbers, but has only text or dates in {listed(list(excluded))}"
            if excluded
            else "data has no columns"
        )
    reason = "; ".join(f"{format_cell(name)}: {why}" for name, why in numeric.items()) + "."
    if all(why.startswith("constant") for why in numeric.values()):
        return DetectReport(verdict="no change", reason=reason, p_value=1.0, model="constant", **common)
    return DetectReport(verdict="inconclusive", reason=reason, **common)
