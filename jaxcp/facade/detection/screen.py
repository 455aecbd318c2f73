"""Which of many columns changed?"""

import collections
import dataclasses
import math
import re
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING

import numpy as np
from tqdm.auto import tqdm

from jaxcp.base import checks
from jaxcp.base.columns import standardise
from jaxcp.base.tables import Row, format_cell, format_table
from jaxcp.detection import columns
from jaxcp.detection.adjustment import CONTROLS, Control, adjust_p_values
from jaxcp.detection.columns import HostChanges, Noise, Period
from jaxcp.detection.deciding import Verdict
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
    "relative_size",
    "changepoints",
]
_NEAR_COPY = 0.95  # the correlation of two columns' differences
_LABEL_NAME = re.compile(r"(?<![a-z])(fault|flag|label|class|status|phase|mode|regime|id|ref)(?![a-z])", re.I)
_MOST_SHOWN = 25
_CLOSEST_SHOWN = 5  # if nothing moved
_ROWS_A_LABEL = 10  # a column of labels has at least this many rows for each distinct value
_CAP_QUANTILE, _CAP_FACTOR = 0.9, 3  # steps are capped at this multiple of this quantile of their sizes
_CHANCE_OF_FALSE_COPY = 1e-3
_TINY_NORM = 1e-300
_COLUMNS_A_BLOCK = 512
_SECONDS_BEFORE_A_BAR = 2
_LEAST_SHOWN = 0.001
_NOTHING: Row = {"verdict": "no change", "location": None, "label": None, "size": None, "relative_size": None}


@dataclasses.dataclass(frozen=True, repr=False)
class ScreenReport(Report):
    """What `screen` found."""

    rows: list[Row]
    """In the table's order: `column`, `verdict`, `p_value`, `adjusted_p_value`, `group` (shared by near-copies)
    and `label_like`; all `changepoints`; and the `location`, `label`, `size` and `relative_size` of the surest."""
    excluded: dict[Hashable, str]
    """The columns that were set aside, with the reason."""
    num_moved: int
    """How many independent channels moved: groups with a change, trend or drift, not counting label-like columns."""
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
                "p": _rounded(row["p_value"]),
                "adjusted p": _rounded(row["adjusted_p_value"]),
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
    control: Control = "family-wise",
    period: Period = "auto",
    weights: Hashable | Column = None,
    noise: Noise = "auto",
    progress: bool | None = None,
) -> ScreenReport:
    """Test each column alone for a change, trend or drift, as `detect` does, with error control over all of them.

    Args:
        table: A data frame, a dict of columns or a 2-D array, whose rows are in time order.
        alpha: The chance of any false alarm to aim for; or with `control="false-discovery"`, their expected
            share. The limits of `detect`'s promise apply.
        exclude: Columns to leave out.
        seed: As for `detect`.
        time: As for `detect`.
        control: Which error rate `alpha` holds.
        period: As for `detect`.
        weights: As for `detect`; all columns share them.
        noise: As for `detect`.
        progress: Whether to show a bar during a long run. By default, only on a terminal.
    """
    checks.check_choice(CONTROLS, control=control)
    data = inputs.read(table, time, exclude, weights, name="table")
    columns.check_options(alpha, seed, noise, data.num_rows)
    names, rows = list(data.columns), []
    is_hidden = None if progress is None else not progress
    with tqdm(
        total=len(names), unit="column", disable=is_hidden, delay=_SECONDS_BEFORE_A_BAR, leave=False
    ) as bar:

        def read(index: int, found: HostChanges) -> None:
            bar.update()
            if found.valid:
                rows.append({"column": names[index]} | _findings(found, data))
            else:
                del data.columns[names[index]]
                data.exclusions[names[index]] = inputs.TOO_FEW_READINGS

        if names:
            columns.find_in_each(data.values, data.question(period, noise, alpha), read)
    if not rows:
        return ScreenReport([], data.excluded, 0, 0, alpha, control, data)

    values = data.values
    groups = _near_copies(values)
    group_sizes = np.bincount(groups)[groups]
    counts_as = (1 + np.log(group_sizes)) / group_sizes  # near-copies are not quite one test
    adjusted = adjust_p_values(
        np.array([row["p_value"] for row in rows]), control=control, counts_as=counts_as
    )
    for row, column, group, adjusted_p_value in zip(rows, values, groups.tolist(), adjusted.tolist()):
        if adjusted_p_value > alpha:
            row |= _NOTHING | {"changepoints": []}
        is_label_like = _is_label_like(row["column"], column[column == column])
        row |= {"adjusted_p_value": adjusted_p_value, "group": group, "label_like": is_label_like}
    moved = {row["group"] for row in rows if row["verdict"] != "no change" and not row["label_like"]}
    return ScreenReport(rows, data.excluded, len(moved), int(groups.max()) + 1, alpha, control, data)


def _rounded(p_value: float) -> str:
    return f"≤ {_LEAST_SHOWN}" if p_value <= _LEAST_SHOWN else f"{p_value:.3f}"


def _findings(found: HostChanges, data: inputs.Table) -> Row:
    changepoints = np.flatnonzero(found.is_change)
    row = _NOTHING | {"p_value": float(found.p_value), "changepoints": changepoints.tolist()}
    if found.verdict in (Verdict.CHANGE, Verdict.TREND, Verdict.DRIFT):
        row["verdict"] = Verdict(int(found.verdict)).name.lower()
    if not len(changepoints):
        return row
    sizes, widths = found.size[changepoints], (found.size_high - found.size_low)[changepoints]
    location = int(changepoints[np.argmax(abs(sizes) / np.where(widths > 0, widths, np.inf))])
    size = found.size[location]
    relative_size = inputs.relative(size, found.fitted[location] - size, found.sd)
    return row | {
        "location": location,
        "label": data.label(location),
        "size": float(size),
        "relative_size": float(relative_size),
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
    blocks = np.array_split(unit, math.ceil(len(unit) / _COLUMNS_A_BLOCK))
    has_copy = np.concatenate([(np.abs(block @ unit.T) >= threshold).sum(1) > 1 for block in blocks])
    groups, count = np.full(len(unit), -1), 0
    for first in range(len(unit)):
        if groups[first] >= 0:
            continue
        reached = np.array([first])
        count += 1
        while len(reached):  # a chain of neighbours, as in a spectrum, is one group
            groups[reached] = count - 1
            if not has_copy[first]:
                break
            reached = np.flatnonzero((np.abs(unit[reached] @ unit.T) >= threshold).any(0) & (groups < 0))
    return groups
