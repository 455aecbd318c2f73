"""What `detect` found."""

import dataclasses
import textwrap
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

import numpy as np

from jaxcp.base.tables import Cell, Row, format_cell
from jaxcp.facade.detection.inputs import Table
from jaxcp.facade.frames import listed
from jaxcp.facade.report import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_SHOWN = 20
_MOST_COLUMNS_SHOWN = 6
_LINE_WIDTH = 100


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
    labels: list[Cell] = dataclasses.field(default_factory=list)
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
    columns: list[Hashable]
    excluded: dict[Hashable, str]
    alpha: float

    _data: Table = dataclasses.field(compare=False)
    _fitted: np.ndarray | None = dataclasses.field(default=None, compare=False)

    def _summary(self) -> str:
        count = len(self.changes)
        if self.verdict == "change":
            title = f"{count} changes" if count > 1 else f"{count} change"
        elif self.verdict == "trend":
            title = "a steady trend"
        else:
            title = self.verdict
        evidence = "" if self.p_value is None or self.reason else f" (p = {self.p_value:.2g})"
        subject = (
            format_cell(self.columns[0]) if len(self.columns) == 1 else f"{len(self.columns)} columns jointly"
        )
        lines = [f"{subject}: {title}{evidence}." if self.columns else f"{title.capitalize()}."]
        if self.reason:
            lines.append(self.reason)
        for change, before, after in list(zip(self.changes, self.segments, self.segments[1:]))[:_MOST_SHOWN]:
            when, earliest, latest = (format_cell(change[field]) for field in ("label", "earliest", "latest"))
            lines.append(
                f"  At {when}" + (f" (95% interval: {earliest} to {latest}):" if earliest != latest else ":")
            )
            lines += self._by_column(self._move, change, before, after)
        if count > _MOST_SHOWN:
            lines.append(f"  … and {count - _MOST_SHOWN:,} more.")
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
            spikes = [format_cell(self._data.label(row)) for row in self.outliers]
            lines.append(f"Lone spikes, not counted as changes: {listed(spikes, quoted=False)}.")
        if self.excluded and self.columns:
            reasons = "; ".join(f"{format_cell(name)} ({why})" for name, why in self.excluded.items())
            lines += textwrap.wrap(f"Left out: {reasons}.", _LINE_WIDTH)
        return "\n".join(lines)

    def _move(self, change: Row, before: Row, after: Row) -> str:
        low, high = sorted(np.sign(change["size"]) * change[bound] for bound in ("size_low", "size_high"))
        verb, size = "rose" if change["size"] > 0 else "fell", format_cell(abs(change["size"]))
        moved = f"{verb} by {size} (95% interval: {format_cell(low)} to {format_cell(high)})"
        has_surely_moved = low > 0
        if self.model == "levels":
            if not has_surely_moved and len(self.columns) != 1:
                return ""
            return f"the level {moved}, from {format_cell(before['mean'])} to {format_cell(after['mean'])}"
        bend = f"the slope went from {format_cell(before['slope'])} to {format_cell(after['slope'])} a row"
        return f"{bend}, and the level {moved}" if has_surely_moved else bend

    def _by_column(self, phrase: Callable[..., str], *rows: Row) -> list[str]:
        if len(self.columns) == 1:
            return [f"    {phrase(*rows)}"]
        phrases = {
            name: phrase(
                *({field: v[name] if isinstance(v, dict) else v for field, v in row.items()} for row in rows)
            )
            for name in self.columns
        }
        lines = [f"    {format_cell(name)}: {text}" for name, text in phrases.items() if text]
        shown, hidden = lines[:_MOST_COLUMNS_SHOWN], lines[_MOST_COLUMNS_SHOWN:]
        if hidden:
            shown.append(f"    … and {len(hidden)} more columns")
        return shown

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

    def _draw(self, figure: "Figure") -> None:
        from jaxcp.facade.plots.series import draw_detection

        draw_detection(figure, self, self._data, self._fitted)
