"""What the wave guard found."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from jaxcp.base.tables import Cell, Row, format_cell, plain
from jaxcp.facade.report import Report
from jaxcp.facade.tables.times import Times

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LINES = 25
_COLUMNS = "cell", "versus", "onset", "until", "size", "p_value", "geo", "absent"


def shock_row(**known: Cell) -> Row:
    """One of a report's `breaks`."""
    return dict.fromkeys(_COLUMNS) | {"absent": False} | known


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
    period, or None if it lasts), `size` in the outcome's unit a geo, and `p_value`. A shock to one geo has
    its `geo`, which is otherwise None, and `absent` says whether that geo stopped reporting."""
    geo_breaks: dict[Cell, list[Cell]] = dataclasses.field(default_factory=dict)
    """Each shocked geo's onsets. Their cells are in `cell_breaks`."""
    contaminated_periods: list[Cell] = dataclasses.field(default_factory=list)
    """Pass these to `censor_periods`."""
    test_periods: list[Cell]
    control_cell: Cell

    flagged: bool = False
    break_periods: list[Cell] = dataclasses.field(default_factory=list)
    """The onsets; with `method="bocd"`, the alarms, which come one period later."""
    cell_breaks: dict[Cell, list[Cell]] = dataclasses.field(default_factory=dict)
    control: str = "none"
    """`"holdout"`, `"center-cell"`, or `"none"` if the check was skipped."""
    n_test_periods: int
    n_series: int = 0
    threshold: float
    note: str = ""
    _opening: list[str] = dataclasses.field(compare=False)
    _times: Times = dataclasses.field(compare=False)  # of the test periods
    _traces: Callable[[], dict[Cell, list[float]]] = dataclasses.field(default=dict, compare=False)
    _series: dict[Cell, np.ndarray] = dataclasses.field(default_factory=dict, compare=False)
    _geo_series: dict[Cell, np.ndarray] = dataclasses.field(default_factory=dict, compare=False)

    @functools.cached_property
    def cp_prob(self) -> dict[Cell, list[float]]:
        """The published rule's trace for each cell. The default method needs none, so it runs on first use."""
        return self._traces()

    @property
    def max_cp_prob(self) -> float:
        """The largest `cp_prob` that could raise an alarm."""
        return max((p for trace in self.cp_prob.values() for p in trace[2:]), default=0.0)

    def to_dict(self) -> Row:
        return super().to_dict() | plain({"max_cp_prob": self.max_cp_prob, "cp_prob": self.cp_prob})

    def _headline(self) -> str:
        evidence = "" if self.p_value is None else f" (p = {self.p_value:.3g})"
        return f"{self.verdict.capitalize()}{evidence}: {self.n_test_periods} test periods{_span(self.test_periods)}."

    def _summary(self) -> str:
        lines = [*self._opening, "", self._headline()]
        lines += [f"  {_sentence(shock)}" for shock in self.breaks[:_MOST_LINES]]
        if len(self.breaks) > _MOST_LINES:
            lines.append(f"  And {len(self.breaks) - _MOST_LINES:,} more, which `breaks` lists.")
        if self.contaminated_periods:
            lines.append(
                f"Censor {len(self.contaminated_periods)} periods{_span(self.contaminated_periods)}."
            )
        return "\n".join([*lines, format_cell(self.note)] if self.note else lines)

    def _table(self) -> tuple[list[Row], list[str]]:
        return self.breaks, list(_COLUMNS)

    def _draw(self, figure: "Figure") -> None:
        from jaxcp.facade.plots.waves import draw_wave

        draw_wave(figure, self._headline(), self, self._times, self._series, self._geo_series)


def _sentence(shock: Row) -> str:
    cell, is_geo = format_cell(shock["cell"]), shock["geo"] is not None
    if is_geo:
        who = f"Geo {format_cell(shock['geo'])}, in cell {cell},"
    elif shock["versus"] is not None:
        who = f"Cell {cell}, against cell {format_cell(shock['versus'])},"
    else:
        who = f"Cell {cell}"
    if shock["size"] is None:
        moved = "broke"
    elif shock["absent"]:
        moved = f"reported nothing, instead of about {format_cell(-shock['size'])} a period,"
    else:
        direction = "rose" if shock["size"] > 0 else "fell"
        moved = f"{direction} by {format_cell(abs(shock['size']))} a {'period' if is_geo else 'geo'}"
    until = "on" if shock["until"] is None else f"to {format_cell(shock['until'])}"
    return f"{who} {moved} from {format_cell(shock['onset'])} {until}."


def _span(periods: list[Cell]) -> str:
    return f", between {format_cell(periods[0])} and {format_cell(periods[-1])}" if periods else ""
