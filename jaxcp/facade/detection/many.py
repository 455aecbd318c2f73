"""What the reports of `screen` and `monitor` share: a row for each series."""

import abc
import collections
import dataclasses
from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np

from jaxcp.base.tables import Cell, Row, format_table
from jaxcp.facade.detection.tested import Tested
from jaxcp.facade.report import TableReport

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOVED = "change", "trend", "drift"
_COLUMNS = (
    *("column", "verdict", "location", "label", "size", "p_value", "adjusted_p_value"),
    *("group", "label_like", "relative_size", "changepoints"),
)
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

    @abc.abstractmethod
    def _own_cells(self, row: Row, series: Tested) -> Row:
        """What only this kind of report prints for a row."""

    def _details(self) -> list[str]:
        shown, group_sizes = self._shown(), collections.Counter(row["group"] for row in self.rows)
        printed = [self._cells(index, group_sizes) for index in shown[:_MOST_SHOWN]]
        lines = [] if self._count_moved() or len(printed) < 2 else ["The closest:"]
        if printed:
            filled = [name for name in printed[0] if any(_is_filled(cells[name]) for cells in printed)]
            lines.append(format_table(printed, filled))
        if len(shown) > _MOST_SHOWN:
            lines.append(f"… and {len(shown) - _MOST_SHOWN:,} smaller ones.")
        return lines

    def _cells(self, index: int, group_sizes: collections.Counter[int]) -> Row:
        row = self.rows[index]
        share, p_value = row["relative_size"], row["adjusted_p_value"]
        names_column = not self._data.by or len(self._data.columns) > 1
        return {
            "series": self._data.name_of(row["series"]) if self._data.by else None,
            "column": str(row["column"]) if names_column else None,
            "verdict": row["verdict"],
            "at": row["label"],
            "size": row["size"],
            "of level": f"{share:+.1%}" if _is_filled(share) else None,
            "adjusted p": f"≤ {_LEAST_P_SHOWN}" if p_value <= _LEAST_P_SHOWN else f"{p_value:.3f}",
            **self._own_cells(row, self._tested[index]),
            "columns like it": group_sizes[row["group"]] - 1 or None,
        }

    def _label_like(self) -> list[Hashable]:
        return list(dict.fromkeys(row["column"] for row in self.rows if row["label_like"]))

    def _table(self) -> tuple[list[Row], list[str] | None]:
        columns = ["series"] * bool(self._data.by) + [*_COLUMNS, *(self.rows[0] if self.rows else ())]
        return self.rows, list(dict.fromkeys(columns))

    def _draw(self, figure: "Figure") -> None:
        from jaxcp.facade.plots.series import draw_many

        shown = [(self.rows[index], self._tested[index]) for index in self._shown()]
        draw_many(figure, self._headline(), self._data, shown)


def _is_filled(cell: Cell) -> bool:
    return cell is not None and cell == cell


def largest_first(tested: list[Tested], rows: list[Row]) -> Row:
    """A report's `rows` and their series. Labels follow the true series, and the rest go by p-value."""

    def rank(index: int) -> tuple[bool, bool, float, float]:
        row = rows[index]
        has_moved = row["verdict"] in MOVED
        size = abs(row["size_in_sds"] or 0) if has_moved else 0
        return not has_moved, has_moved and row["label_like"], -size, np.nan_to_num(row["p_value"], nan=2)

    order = sorted(range(len(rows)), key=rank)
    return {"rows": [rows[index] for index in order], "_tested": [tested[index] for index in order]}
