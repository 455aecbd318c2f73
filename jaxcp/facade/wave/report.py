"""What the wave guard found."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxcp.base.tables import Row, format_cell, plain
from jaxcp.facade.report import Report


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class WaveReport(Report):
    """The verdict on a wave. The fields from `flagged` on are mmm-framework's."""

    verdict: str
    """`"stable"`, `"break"` or `"inconclusive"`; `note` then gives the reason."""
    p_value: float | None = None
    """For the whole wave; None with `method="bocd"`."""
    method: str
    breaks: list[Row] = dataclasses.field(default_factory=list)
    """Each shock's `cell`, `versus` (the other cell where only two remain), `onset`, `until` (its last
    period, or None if it lasts), `size` in the outcome's unit a geo, and `p_value`."""
    contaminated_periods: list[Any] = dataclasses.field(default_factory=list)
    """Pass these to `censor_periods`."""
    test_periods: list[Any]
    control_cell: Any

    flagged: bool = False
    break_periods: list[Any] = dataclasses.field(default_factory=list)
    """The onsets; with `method="bocd"`, the alarms, which come one period later."""
    cell_breaks: dict[Any, list[Any]] = dataclasses.field(default_factory=dict)
    control: str = "none"
    """`"holdout"`, `"center-cell"`, or `"none"` if the check was skipped."""
    n_test_periods: int
    n_series: int = 0
    threshold: float
    note: str = ""
    _traces: Callable[[], dict[Any, list[float]]] = dataclasses.field(default=dict, compare=False)
    _series: dict[Any, np.ndarray] = dataclasses.field(default_factory=dict, compare=False)

    @functools.cached_property
    def cp_prob(self) -> dict[Any, list[float]]:
        """The published rule's trace for each cell. The default method needs none, so it runs on first use."""
        return self._traces()

    @property
    def max_cp_prob(self) -> float:
        """The largest `cp_prob` that could raise an alarm."""
        return max((p for trace in self.cp_prob.values() for p in trace[2:]), default=0.0)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | plain({"max_cp_prob": self.max_cp_prob, "cp_prob": self.cp_prob})

    def _summary(self) -> str:
        evidence = "" if self.p_value is None else f" (p = {self.p_value:.3g})"
        lines = [
            f"{self.verdict.capitalize()}{evidence}: {self.n_test_periods} test periods{_span(self.test_periods)}."
        ]
        for shock in self.breaks:
            who = f"Cell {format_cell(shock['cell'])}"
            who += "" if shock["versus"] is None else f", against cell {format_cell(shock['versus'])},"
            moved = (
                "broke"
                if shock["size"] is None
                else f"{'rose' if shock['size'] > 0 else 'fell'} by {format_cell(abs(shock['size']))} a geo"
            )
            until = "on" if shock["until"] is None else f"to {format_cell(shock['until'])}"
            lines.append(f"  {who} {moved} from {format_cell(shock['onset'])} {until}.")
        if self.contaminated_periods:
            lines.append(
                f"Censor {len(self.contaminated_periods)} periods{_span(self.contaminated_periods)}."
            )
        return "\n".join([*lines, format_cell(self.note)] if self.note else lines)

    def _table(self) -> tuple[list[Row], list[str]]:
        return self.breaks, ["cell", "versus", "onset", "until", "size", "p_value"]

    def _draw(self, figure: Any) -> None:
        from jaxcp.facade.plots.waves import draw_wave

        draw_wave(figure, self, self._series)


def _span(periods: list[Any]) -> str:
    return f", between {format_cell(periods[0])} and {format_cell(periods[-1])}" if periods else ""
