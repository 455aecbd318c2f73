"""What the reports of `screen` and `monitor` share: a row for each series, and one error rate over all."""

import collections
import dataclasses
import math
from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np

from jaxcp.base.tables import Cell, Row, format_cell, format_table
from jaxcp.detection.adjustment import Control, adjust_p_values
from jaxcp.facade.detection.copies import near_copies
from jaxcp.facade.detection.tested import Tested
from jaxcp.facade.report import TableReport
from jaxcp.facade.tables.roles import is_label_like
from jaxcp.facade.tables.table import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOVED = "change", "trend", "drift"
_MOST_SHOWN = 50
_CLOSEST_SHOWN = 5  # if nothing moved
_LEAST_P_SHOWN = 0.001


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class ManyReport(TableReport):
    """A report with a row for each column, or for each series of a long table."""

    rows: list[Row]
    """Largest change first, in units of each series' noise. Each has its `column`, with `by` its `series`, and
    `verdict`, `p_value`, `adjusted_p_value`, `group` (shared by columns that move as one) and `label_like`; the
    `location`, `label`, `size`, `relative_size` (a share of the level) and `size_in_sds` of its largest change;
    and all its `changepoints`, which count its own rows in time order."""
    alpha: float
    _tested: list[Tested] = dataclasses.field(compare=False)  # one for each row

    def leading(self) -> list[Row]:
        """One row for each group that moved, the largest change first."""
        return [self.rows[index] for index in self._leaders()]

    def _leaders(self) -> list[int]:
        firsts: dict[int, int] = {}
        for index, row in enumerate(self.rows):
            if row["verdict"] in MOVED:
                firsts.setdefault(row["group"], index)
        return list(firsts.values())

    def _shown(self) -> list[int]:
        """The rows that moved; or if none did, the closest."""
        return self._leaders() or list(range(min(len(self.rows), _CLOSEST_SHOWN)))

    def _noun(self) -> str:
        return "series" if self._data.by else "columns" if len(self.rows) != 1 else "column"

    def _count_moved(self) -> int:
        return sum(row["verdict"] in MOVED for row in self.rows)

    def _own_cells(self, row: Row) -> Row:
        """What only this kind of report prints for a row."""
        return {}

    def _details(self) -> list[str]:
        shown, group_sizes = self._shown(), collections.Counter(row["group"] for row in self.rows)
        printed = []
        for row in (self.rows[index] for index in shown[:_MOST_SHOWN]):
            names = {"series": format_cell(row["series"])} if self._data.by else {}
            if not self._data.by or len(self._data.columns) > 1:
                names["column"] = str(row["column"])
            share, p_value, others = (
                row["relative_size"],
                row["adjusted_p_value"],
                group_sizes[row["group"]] - 1,
            )
            printed.append(
                names
                | {"verdict": row["verdict"], "at": row["label"], "size": row["size"]}
                | {"of level": None if share is None or math.isnan(share) else f"{share:+.1%}"}
                | {"adjusted p": f"≤ {_LEAST_P_SHOWN}" if p_value <= _LEAST_P_SHOWN else f"{p_value:.3f}"}
                | self._own_cells(row)
                | {"columns like it": others or None}
            )
        lines = [] if self._count_moved() or len(printed) < 2 else ["The closest:"]
        if printed:
            lines.append(
                format_table(
                    printed, [name for name in printed[0] if any(_is_filled(row[name]) for row in printed)]
                )
            )
        if len(shown) > _MOST_SHOWN:
            lines.append(f"… and {len(shown) - _MOST_SHOWN:,} smaller ones.")
        return lines

    def _label_like(self) -> list[Hashable]:
        return list(dict.fromkeys(row["column"] for row in self.rows if row["label_like"]))

    def _table(self) -> tuple[list[Row], list[str] | None]:
        first = ["series"] * bool(self._data.by) + [
            "column",
            "verdict",
            "location",
            "label",
            "size",
            "p_value",
        ]
        rest = [
            "adjusted_p_value",
            "group",
            "label_like",
            "relative_size",
            "changepoints",
            *(self.rows or [{}])[0],
        ]
        return self.rows, list(dict.fromkeys(first + rest))

    def _draw(self, figure: "Figure") -> None:
        from jaxcp.facade.plots.series import draw_many

        shown = [(self.rows[index], self._tested[index]) for index in self._shown()]
        draw_many(figure, self._headline(), self._data, shown)


def _is_filled(cell: Cell) -> bool:
    return cell is not None and cell == cell


def add_adjusted(table: Table, tested: list[Tested], rows: list[Row], control: Control) -> None:
    """Give each row its `adjusted_p_value`, `group` and `label_like`."""
    if not rows:
        return
    groups = (
        np.arange(len(rows)) if table.by else near_copies(np.array([each.values for each in tested], float))
    )
    group_sizes = np.bincount(groups)[groups]
    counts_as = (1 + np.log(group_sizes)) / group_sizes  # near-copies are not quite one test
    adjusted = adjust_p_values(
        np.array([row["p_value"] for row in rows]), control=control, counts_as=counts_as
    )
    may_be_label = len(table.columns) > 1
    for row, each, group, p_value in zip(rows, tested, groups.tolist(), np.asarray(adjusted).tolist()):
        label_like = may_be_label and is_label_like(row["column"], each.values)
        row |= {"adjusted_p_value": p_value, "group": group, "label_like": label_like}


def largest_first(tested: list[Tested], rows: list[Row]) -> Row:
    """A report's `rows` and their series. Labels follow the true series, and the rest go by p-value."""

    def rank(index: int) -> tuple[bool, bool, float, float]:
        row = rows[index]
        has_moved = row["verdict"] in MOVED
        size = abs(row["size_in_sds"] or 0) if has_moved else 0
        return not has_moved, has_moved and row["label_like"], -size, np.nan_to_num(row["p_value"], nan=2)

    order = sorted(range(len(rows)), key=rank)
    return {"rows": [rows[index] for index in order], "_tested": [tested[index] for index in order]}
