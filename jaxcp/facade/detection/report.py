"""What `detect` found."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

import numpy as np

from jaxcp.base.tables import Cell, Row, format_cell
from jaxcp.detection.columns import HostChanges
from jaxcp.facade.detection.findings import format_p_value
from jaxcp.facade.report import TableReport
from jaxcp.facade.tables.frames import counted, listed
from jaxcp.facade.tables.roles import is_label_like

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TOO_EARLY = "The last value stands out, but it is too early to tell a change from a spike."
_MOST_SHOWN = 20
_MOST_COLUMNS_SHOWN = 6
_SAME_SLOPE = 0.05  # a smaller relative change of slope is not worth a mention
_TITLES = {"trend": "a trend", "drift": "a drift with no abrupt change"}


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class DetectReport(TableReport):
    """What `detect` found. With several columns, each level, size and the like is a dict by column."""

    verdict: str
    """`"change"`, `"trend"`, `"drift"`, `"no change"` or `"inconclusive"`."""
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
    `size_low` to `size_high`, `relative_size` as a share of the level before, `slope_change`, and the columns
    that `moved`, largest first."""
    segments: list[Row] = dataclasses.field(default_factory=list)
    """Each one's `start` and `stop` rows, `mean` without the season, and `slope` for each usual step of time."""
    incidents: list[Row] = dataclasses.field(default_factory=list)
    """Stretches that leave the level and return: `start` and `stop` rows, `label` and `last` label, `size` (the
    mean depth if it is flat, else the peak) and `relative_size`. An abrupt one's edges are also changes."""
    spread_changes: list[int] = dataclasses.field(default_factory=list)
    """The rows at which the size of the noise changes."""
    periods: list[float] = dataclasses.field(default_factory=list)
    """The seasons' periods, in rows."""
    season: str | None = None
    """Whether they are `"added"` or `"multiplied"`."""
    drifting: list[Hashable] = dataclasses.field(default_factory=list)
    """The columns whose level wanders between changes."""
    missable_size: Cell = None
    """A step of this size in the middle would be found four times in five."""
    is_too_early: bool = False
    """Whether the last value stands out, so that a change may have just begun."""
    model: str | None = None
    """`"constant"`, `"drift"`, `"levels"`, `"trend"` or `"lines"`."""
    noise: Row = dataclasses.field(default_factory=dict)
    """The noise that the intervals assume: its `model`, `phi` and `sd`."""
    outliers: list[int] = dataclasses.field(default_factory=list)
    """Rows with a lone spike."""
    columns: list[Hashable]
    alpha: float

    _found: HostChanges | None = dataclasses.field(default=None, compare=False)

    def _details(self) -> list[str]:
        lines = [self.reason] if self.reason else []
        return lines if self._found is None else lines + self._events() + self._background()

    def _label_like(self) -> list[Hashable]:
        columns = self._data.columns
        return [name for name in columns if len(columns) > 1 and is_label_like(name, columns[name])]

    def _headline(self) -> str:
        counts = {"change": len(self._lasting_changes()), "incident": len(self.incidents)}
        parts = [counted(count, noun) for noun, count in counts.items() if count]
        if self.verdict != "change":
            parts.insert(0, _TITLES.get(self.verdict, self.verdict))
        title = ", and ".join(parts)
        if not self.columns:
            return f"{title.capitalize()}."
        subject = (
            format_cell(self.columns[0]) if len(self.columns) == 1 else f"{len(self.columns)} columns jointly"
        )
        evidence = "" if self.p_value is None or self.reason else f" (p {format_p_value(self.p_value)})"
        return f"{subject}: {title}{evidence}."

    def _lasting_changes(self) -> list[int]:
        """The numbers of those that are not part of an incident. With several columns, any may last."""
        is_in_incident = np.zeros(self._data.num_rows + 1, bool)
        for incident in self.incidents if len(self.columns) == 1 else ():
            if incident["start"] in self.changepoints and incident["stop"] in self.changepoints:
                is_in_incident[incident["start"] : incident["stop"] + 1] = True
        return np.flatnonzero(~is_in_incident[self.changepoints]).tolist()

    def _events(self) -> list[str]:
        lines, lasting = [], self._lasting_changes()
        by_name = {name: name in self.drifting for name in self.columns}
        drifts = {"drifts": by_name if len(by_name) > 1 else bool(self.drifting)}
        for number in lasting[:_MOST_SHOWN]:
            change = self.changes[number]
            when, earliest, latest = (format_cell(change[field]) for field in ("label", "earliest", "latest"))
            interval = f" (95% interval: {earliest} to {latest})" if earliest != latest else ""
            lines.append(f"  At {when}{interval}:")
            lines += self._by_column(
                _move, change | drifts, *self.segments[number : number + 2], names=change["moved"]
            )
        if len(lasting) > _MOST_SHOWN:
            lines.append(f"  … and {len(lasting) - _MOST_SHOWN:,} more changes.")
        for incident in sorted(self.incidents, key=self._weight, reverse=True)[:_MOST_SHOWN]:
            lines.append(f"  From {format_cell(incident['label'])} to {format_cell(incident['last'])}:")
            lines += self._by_column(_departure, incident)
        if len(self.incidents) > _MOST_SHOWN:
            lines.append(f"  … and {len(self.incidents) - _MOST_SHOWN:,} smaller incidents.")
        if self.verdict == "trend":
            lines += self._by_column(_rate, self.segments[0])
        if self.verdict == "no change":
            lines += self._by_column(_blind_spot, {"size": self.missable_size})
        if self.is_too_early and not self.reason:
            lines.append(TOO_EARLY)
        return lines

    def _weight(self, incident: Row) -> float:
        """Its depth in noise sds, over its length."""
        assert self._found is not None
        away = self._found.incident[:, incident["start"] : incident["stop"]]
        return float(np.nansum(abs(away) / self._found.sd[:, None]))

    def _background(self) -> list[str]:
        lines = []
        if self.periods:
            lines.append(f"A season of {' and '.join(map(format_cell, self.periods))} rows, {self.season}.")
        if self.drifting and len(self.columns) > 1:
            lines.append(f"These drift: {listed(self.drifting)}.")
        elif self.drifting and self.verdict != "drift":
            lines.append("The level also drifts.")
        lines.append("Noise:")
        lines += self._by_column(
            lambda row: f"sd {format_cell(row['sd'])}, autocorrelation {row['phi']:.2f}", self.noise
        )
        if self.spread_changes:
            lines.append(f"The size of the noise changes at {self._listed_rows(self.spread_changes)}.")
        if skipped := int(np.isnan(self._data.values()).any(0).sum()):
            lines.append(
                f"{skipped:,} of {self._data.num_rows:,} rows have a missing value, which was skipped."
            )
        if self.outliers:
            lines.append(f"Lone spikes, not counted as changes: {self._listed_rows(self.outliers)}.")
        return lines

    def _listed_rows(self, rows: list[int]) -> str:
        return listed([format_cell(self._data.label(row)) for row in rows], quoted=False)

    def _by_column(
        self, phrase: Callable[..., str], *rows: Row, names: list[Hashable] | None = None
    ) -> list[str]:
        if len(self.columns) == 1:
            return [f"    {phrase(*rows)}"]
        phrases = {
            name: phrase(
                *({field: v[name] if isinstance(v, dict) else v for field, v in row.items()} for row in rows)
            )
            for name in names or self.columns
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
            "relative_size",
        ]

    def _draw(self, figure: "Figure") -> None:
        from jaxcp.facade.plots.series import draw_detection

        draw_detection(figure, f"{self._headline()} {self.reason}", self, self._data, self._found)


def _amount(event: Row) -> str:
    share = event["relative_size"]
    return format_cell(abs(event["size"])) + (f", or {abs(share):.1%}" if share == share else "")


def _move(change: Row, before: Row, after: Row) -> str:
    low, high = sorted(np.sign(change["size"]) * change[bound] for bound in ("size_low", "size_high"))
    verb = "rose" if change["size"] > 0 else "fell"
    moved = f"the level {verb} by {_amount(change)} (95% interval: {format_cell(low)} to {format_cell(high)})"
    moved = moved if change["size"] else "the level turned"
    if not (before["slope"] or after["slope"]):
        return f"{moved}; its mean went from {format_cell(before['mean'])} to {format_cell(after['mean'])}"
    slopes = format_cell(before["slope"]), format_cell(after["slope"])
    bend = "the slope went from {} to {} a row".format(*slopes)
    if low <= 0:
        return bend
    is_same_slope = abs(change["slope_change"]) < _SAME_SLOPE * abs(before["slope"])
    return moved if is_same_slope or change["drifts"] else f"{bend}, and {moved}"


def _departure(incident: Row) -> str:
    side = "up" if incident["size"] > 0 else "down"
    return f"it was {side} by {_amount(incident)}, and then returned" if incident["size"] else ""


def _rate(segment: Row) -> str:
    return f"it moves by {format_cell(segment['slope'])} a row" if segment["slope"] else ""


def _blind_spot(missable: Row) -> str:
    return f"a step of less than {format_cell(missable['size'])} could have been missed"
