"""Which of many columns changed?"""

import collections
import dataclasses
import re
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Literal

import numpy as np

from jaxcp.base import checks
from jaxcp.base.columns import standardise
from jaxcp.base.tables import Row, format_cell, format_table
from jaxcp.detection import gate
from jaxcp.detection.describing import Description, describe
from jaxcp.facade.detection import inputs
from jaxcp.facade.frames import Column, TableLike, listed
from jaxcp.facade.report import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS = [
    "column",
    "verdict",
    "location",
    "label",
    "size",
    "p_value",
    "adjusted_p_value",
    "group",
    "label_like",
]
_NEAR_COPY = 0.95  # the correlation of two columns' differences
_LABEL_NAME = re.compile(r"(?<![a-z])(fault|flag|label|class|status|phase|mode|regime|id|ref)(?![a-z])", re.I)
_MOST_SHOWN = 25
_CLOSEST_SHOWN = 5  # if nothing moved
_ROWS_A_LABEL = 10  # a column of labels has at least this many rows for each distinct value
_CAP_QUANTILE, _CAP_FACTOR = 0.9, 3  # steps are capped at this multiple of this quantile of their sizes
_CHANCE_OF_FALSE_COPY = 1e-3
_TINY_NORM = 1e-300


@dataclasses.dataclass(frozen=True, repr=False)
class ScreenReport(Report):
    """What `screen` found."""

    rows: list[Row]
    """In the table's order: `column`, `verdict`, `p_value`, `adjusted_p_value`, `group` (shared by near-copies)
    and `label_like`; and for a change, the `location`, `label` and `size` of the largest."""
    excluded: dict[Hashable, str]
    """The columns that were set aside, with the reason."""
    num_moved: int
    """How many independent channels moved: groups with a change or trend, not counting label-like columns."""
    num_groups: int
    alpha: float
    control: str
    _data: inputs.Table = dataclasses.field(compare=False)

    def leading(self) -> list[Row]:
        """One row for each group that moved, the surest first."""
        moved = sorted(
            (row for row in self.rows if row["verdict"] != "no change"),
            key=lambda row: row["adjusted_p_value"],
        )
        firsts: dict[int, Row] = {}
        return [row for row in moved if firsts.setdefault(row["group"], row) is row]

    def _summary(self) -> str:
        count = sum(row["verdict"] != "no change" for row in self.rows)
        sizes = collections.Counter(r["group"] for r in self.rows)
        error = "family-wise error" if self.control == "family-wise" else "false discoveries"
        lines = [
            f"{count:,} of {len(self.rows):,} columns moved, making {self.num_moved:,} independent "
            f"channel(s), with {error} held at {self.alpha:.3g}."
        ]
        lines = lines if self.rows else ["No column could be tested."]
        by_p_value = sorted(self.rows, key=lambda row: (row["adjusted_p_value"], row["p_value"]))
        shown = self.leading() or by_p_value[:_CLOSEST_SHOWN]
        table = [
            {"column": str(row["column"]), "verdict": row["verdict"], "at": row["label"], "size": row["size"]}
            | {
                "p": round(row["p_value"], 3),
                "adjusted p": round(row["adjusted_p_value"], 3),
                "near-copies": sizes[row["group"]] - 1,
            }
            for row in shown[:_MOST_SHOWN]
        ]
        if table:
            if not count:
                lines.append("The closest:")
            lines.append(format_table(table))
        if len(shown) > _MOST_SHOWN:
            lines.append(f"… and {len(shown) - _MOST_SHOWN:,} more groups.")
        if labels := [row["column"] for row in self.rows if row["label_like"]]:
            lines.append(
                f"These look like labels, which record an event rather than show it: {listed(labels)}."
            )
        for reason in dict.fromkeys(self.excluded.values()):
            lines.append(
                f"Set aside ({reason}): {listed([name for name, why in self.excluded.items() if why == reason])}."
            )
        return "\n".join(lines)

    def _table(self) -> tuple[list[Row], list[str]]:
        return self.rows, _COLUMNS

    def _draw(self, figure: "Figure") -> None:
        from jaxcp.facade.plots.series import draw_screen

        draw_screen(figure, self, self._data)


def screen(
    table: TableLike,
    *,
    alpha: float = 0.05,
    exclude: Iterable[Hashable] = (),
    seed: int = 0,
    time: Hashable | Column = None,
    control: Literal["family-wise", "false-discovery"] = "family-wise",
) -> ScreenReport:
    """Test each column alone for a change or trend, as `detect` does, with error control over all of them.

    Args:
        table: A data frame, a dict of columns or a 2-D array, whose rows are in time order.
        alpha: The chance of any false alarm to aim for; or with `control="false-discovery"`, their expected
            share. The limits of `detect`'s promise apply.
        exclude: Columns to leave out.
        seed: For the bootstrap.
        time: The column that labels the rows, as for `detect`.
        control: Which error rate `alpha` holds.
    """
    checks.check_choice(("family-wise", "false-discovery"), control=control)
    data = inputs.read(table, time, exclude, name="table")
    gate.check_options(alpha, seed, data.num_rows)
    if not data.columns:
        return ScreenReport([], data.excluded, 0, 0, alpha, control, data)
    values = np.stack(list(data.columns.values())).astype(np.float64)
    tested = gate.run_gate(values, alpha, seed)
    adjusted = gate.family_wise(tested) if control == "family-wise" else gate.false_discovery(tested)
    groups, rows = _near_copies(values), []
    # One search serves the near-copies in a group that have the same gaps.
    searched: dict[tuple[int, bytes], tuple[list[int], bool]] = {}
    for index, (name, column) in enumerate(zip(data.columns, values)):
        seen = np.flatnonzero(column == column)
        row: Row = {"column": name, "verdict": "no change", "location": None, "label": None, "size": None}
        if adjusted[index] <= alpha:
            kind = groups[index], seen.tobytes()
            found = describe(column[seen, None], searched.get(kind))
            searched.setdefault(kind, ([change["location"] for change in found.changes], found.lines))
            row |= _largest_change(found, seen, data)
        row |= {"p_value": float(tested.p_values[index]), "adjusted_p_value": float(adjusted[index])}
        rows.append(row | {"group": int(groups[index]), "label_like": _is_label_like(name, column[seen])})
    moved = {row["group"] for row in rows if row["verdict"] != "no change" and not row["label_like"]}
    return ScreenReport(rows, data.excluded, len(moved), int(groups.max()) + 1, alpha, control, data)


def _largest_change(found: Description, seen: np.ndarray, data: inputs.Table) -> Row:
    if not found.changes:
        return {"verdict": "trend"}
    change = max(
        found.changes,
        key=lambda change: abs(change["size"][0]) / (change["size_high"][0] - change["size_low"][0]),
    )
    location = int(seen[change["location"]])
    return {
        "verdict": "change",
        "location": location,
        "label": data.label(location),
        "size": float(change["size"][0]),
    }


def _is_label_like(name: Hashable, values: np.ndarray) -> bool:
    """A few whole numbers that switch once each, or rarely and under a label's name."""
    switches, levels = np.count_nonzero(np.diff(values)), len(np.unique(values))
    is_discrete = levels <= max(2, len(values) // _ROWS_A_LABEL) and not (values % 1).any()
    return bool(is_discrete and (switches < levels or _LABEL_NAME.search(format_cell(name))))


def _near_copies(values: np.ndarray) -> np.ndarray:
    """Each column's group. Differences show shared noise; levels would join any two that step together."""
    steps = np.diff(standardise(values)[0])
    steps = np.nan_to_num(steps)
    # Without the cap, one large step would make copies of unrelated columns.
    cap = _CAP_FACTOR * np.quantile(np.abs(steps), _CAP_QUANTILE, axis=1, keepdims=True)
    steps = np.where(cap > 0, np.clip(steps, -cap, cap), steps)
    steps -= steps.mean(1, keepdims=True)
    unit = (steps / np.maximum(np.linalg.norm(steps, axis=1, keepdims=True), _TINY_NORM)).astype(np.float32)
    degrees_of_freedom = max(unit.shape[1] - 2, 1)
    # The correlation that unrelated columns can reach. It is near 1 if there are few rows.
    by_chance = 1 - (_CHANCE_OF_FALSE_COPY / len(unit)) ** (2 / degrees_of_freedom)
    threshold = max(_NEAR_COPY, by_chance)
    groups, count = np.full(len(unit), -1), 0
    for first in range(len(unit)):
        if groups[first] >= 0:
            continue
        reached = np.array([first])
        count += 1
        while len(reached):  # a chain of neighbours, as in a spectrum, is one group
            groups[reached] = count - 1
            reached = np.flatnonzero((np.abs(unit[reached] @ unit.T) >= threshold).any(0) & (groups < 0))
    return groups
