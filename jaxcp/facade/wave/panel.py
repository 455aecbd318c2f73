"""Read a wave dict or a long table into one geo-by-period array."""

import operator
import re
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from jaxcp.base.tables import Cell
from jaxcp.facade import frames
from jaxcp.facade.frames import Column, TableLike

WAVE_KEYS = ("spend", "geo_idx", "y", "period_idx", "cell_idx")
SPEND_NAME = re.compile(r"(spend|cost)(\b|_)", re.I)
_CONTROL_NAME = re.compile(r"control|hold-?out", re.I)
_ALL_PERIODS = "All periods were taken as test periods. If the test covers only some, give its start and end."


class Layout(NamedTuple):
    """The keywords that describe a long table."""

    geo: Hashable = None
    period: Hashable = None
    outcome: Hashable = None
    cell: Hashable = None
    assignment: TableLike = None
    control: Cell = None
    start: Cell = None
    end: Cell = None
    spend: Cell = None


class Panel(NamedTuple):
    """All periods of a wave."""

    y: np.ndarray  # [geos, periods]; NaN where a row is absent
    cell: np.ndarray  # each geo's index into `cells`
    geos: list[Cell]
    periods: list[Cell]
    cells: list[Cell]
    control: int
    is_test: np.ndarray
    window_note: str = ""


class _Rows(NamedTuple):
    """Either kind of input, with one entry a row."""

    geos: list[Cell]
    periods: list[Cell]
    y: np.ndarray
    cell_of: dict[Cell, Cell]  # by geo
    spend: np.ndarray | None
    guessed_spend: list[Hashable] | None = None  # the columns taken for spend, if the user named none


def read_panel(data: TableLike, layout: Layout) -> Panel:
    """Check the rows, and lay them out."""
    if isinstance(data, Mapping) and layout.geo is layout.period is layout.outcome is None:
        given = _from_wave_dict(data)
    else:
        given = _from_long_table(frames.columns_of(data, "wave_data"), layout)
    geos, periods, y, cell_of, spend, spend_names = given
    if not len(y):
        raise ValueError("wave_data has no rows")
    geo_labels, period_labels = _sorted(geos), frames.in_time_order(periods)
    if unassigned := [geo for geo in geo_labels if cell_of.get(geo) is None]:
        raise ValueError(f"these geos have no cell: {frames.listed(unassigned, 10)}")
    rows, columns = _positions(geos, geo_labels), _positions(periods, period_labels)
    slots, first, counts = np.unique(
        rows * len(period_labels) + columns, return_index=True, return_counts=True
    )
    if len(slots) < len(y):
        twice = [f"geo {geos[row]} in period {_text(periods[row])}" for row in first[counts > 1]]
        raise ValueError(
            f"there are duplicate rows for {frames.listed(twice, quoted=False)}; keep one, or sum them"
        )
    outcome = np.full((len(geo_labels), len(period_labels)), np.nan)
    outcome[rows, columns] = y

    cells = _sorted(cell for cell in cell_of.values() if cell is not None)
    cell = _positions([cell_of[geo] for geo in geo_labels], cells)
    varies = _spend_varies(spend, columns, cell[rows], len(period_labels))
    is_test, note = _test_window(period_labels, layout, varies, spend_names)
    return Panel(
        outcome, cell, geo_labels, period_labels, cells, _control(cells, layout.control), is_test, note
    )


def _text(value: Cell) -> str:
    return str(value).removesuffix(" 00:00:00")


def _sorted(labels: Cell) -> list[Cell]:
    return sorted(set(labels), key=lambda label: (isinstance(label, str), label))


def _positions(values: list[Cell], labels: list[Cell]) -> np.ndarray:
    position = {label: index for index, label in enumerate(labels)}
    return np.array([position[value] for value in values])


def _labels(column: Column, name: Hashable) -> list[Cell]:
    values = frames.as_list(column)
    if None in values:
        raise ValueError(f"{name!r} is missing at row {values.index(None)}")
    return values


def _numbers(column: Column, name: Hashable) -> np.ndarray:
    values = frames.as_numbers(column)
    if values is None:
        raise ValueError(f"{name!r} must hold numbers")
    return values


def _from_wave_dict(wave: Mapping[str, Column]) -> _Rows:
    if missing := [key for key in WAVE_KEYS if wave.get(key) is None]:
        raise ValueError(
            f"wave_data lacks the keys {missing}; for a long table, name its geo, period, outcome and cell"
        )
    for key in WAVE_KEYS[:4]:
        if np.shape(wave[key])[:1] != np.shape(wave["y"]):
            raise ValueError(
                f"wave_data[{key!r}] must have one entry for each of y's rows, {np.shape(wave['y'])}; "
                f"got {np.shape(wave[key])}"
            )
    geos, periods = (_labels(np.asarray(wave[key]), key) for key in ("geo_idx", "period_idx"))
    cell_of = {
        geo: cell if cell is None else int(cell)
        for geo, cell in enumerate(frames.as_list(np.asarray(wave["cell_idx"])))
    }
    return _Rows(geos, periods, _numbers(wave["y"], "y"), cell_of, _numbers(wave["spend"], "spend"))


def _from_long_table(columns: dict[Hashable, Column], layout: Layout) -> _Rows:
    is_mapping = isinstance(layout.assignment, Mapping) and layout.geo not in layout.assignment
    for role in ("geo", "period", "outcome", *(() if is_mapping else ("cell",))):
        if getattr(layout, role) is None:
            raise ValueError(
                f"{role} must name a column of the long table: one of {frames.listed(list(columns), 60)}"
            )
    spend_names: list[Hashable] = (
        [layout.spend] if isinstance(layout.spend, str) else list(layout.spend or ())
    )
    frames.check_names([layout.geo, layout.period, layout.outcome, *spend_names], columns)
    if len({len(columns[name]) for name in (layout.geo, layout.period, layout.outcome)}) > 1:
        raise ValueError("wave_data's columns must have the same length")
    geos, periods = (_labels(columns[name], name) for name in (layout.geo, layout.period))

    if is_mapping:
        pairs = list(layout.assignment.items())
    else:
        source = columns if layout.assignment is None else frames.columns_of(layout.assignment, "assignment")
        frames.check_names([layout.geo, layout.cell], source)
        pairs = list(
            dict.fromkeys(zip(frames.as_list(source[layout.geo]), frames.as_list(source[layout.cell])))
        )
    # Two files often disagree on whether a geo is 7 or "7".
    known = {str(geo): geo for geo in set(geos)}
    cell_of: dict[Cell, Cell] = {}
    for geo, cell in ((known.get(str(geo), geo), cell) for geo, cell in pairs if cell is not None):
        if cell_of.setdefault(geo, cell) != cell:
            raise ValueError(f"geo {geo} is in more than one cell: {cell_of[geo]} and {cell}")

    guessed = None
    if not spend_names:
        named = (name for name in columns if SPEND_NAME.match(str(name)) and name != layout.outcome)
        spend_names = guessed = [name for name in named if frames.as_numbers(columns[name]) is not None]
    spend = np.stack([_numbers(columns[name], name) for name in spend_names], 1) if spend_names else None
    return _Rows(geos, periods, _numbers(columns[layout.outcome], layout.outcome), cell_of, spend, guessed)


def _test_window(
    periods: list[Cell], layout: Layout, varies: np.ndarray, guessed: list[Cell] | None
) -> tuple[np.ndarray, str]:
    """The test periods, and a note on how they were found. Spend settles what `start` and `end` leave open."""
    is_inside = _within_bounds(periods, layout)
    if layout.start is not None and layout.end is not None:
        return is_inside, ""
    varies = varies & is_inside
    spend_name = frames.listed(guessed) if guessed else "spend"
    by_spend = f"those in which {spend_name} differs between geos"
    if layout.start is None and layout.end is None:
        if guessed is None:
            return varies, ""
        if varies.any() and not varies.all():
            return varies, f"The test periods are {by_spend}."
        return is_inside, _ALL_PERIODS
    if not varies.any():
        return is_inside, ""

    first, last = np.flatnonzero(varies)[[0, -1]]
    time = np.arange(len(periods))
    if layout.end is None:
        is_test = varies | (is_inside & (time < first))
        note = f"No end was given, so the test ends with the spend, on {_text(periods[last])}"
    else:
        is_test = varies | (is_inside & (time > last))
        note = f"No start was given, so the test starts with the spend, on {_text(periods[first])}"
    return is_test, "" if (is_test == is_inside).all() else f"{note}; its periods are {by_spend}."


def _within_bounds(periods: list[Cell], layout: Layout) -> np.ndarray:
    is_inside = np.ones(len(periods), bool)
    for name, bound, holds in (("start", layout.start, operator.ge), ("end", layout.end, operator.le)):
        if bound is None:
            continue
        try:
            is_inside &= [holds(frames.time_key(period), frames.time_key(bound)) for period in periods]
        except TypeError:
            raise ValueError(f"{name} must be a period such as {_text(periods[0])}, got {bound!r}") from None
    if not is_inside.any():
        raise ValueError(
            f"no period lies from start to end; the data runs from {_text(periods[0])} to {_text(periods[-1])}"
        )
    return is_inside


def _spend_varies(
    spend: np.ndarray | None, row_periods: np.ndarray, row_cells: np.ndarray, num_periods: int
) -> np.ndarray:
    """Whether spend differs between geos, in each period."""
    if spend is None:
        return np.zeros(num_periods, bool)
    spend = spend.reshape(len(spend), -1)
    low, high = np.full((2, num_periods, spend.shape[1]), np.nan)
    np.fmin.at(low, row_periods, spend)
    np.fmax.at(high, row_periods, spend)
    varies = (high > low).any(1)
    # Where only one cell has rows, equal spend does not show that the test is over.
    num_cells = np.bincount(np.unique(np.stack([row_periods, row_cells]), axis=1)[0])
    for period in np.flatnonzero(num_cells[1:] < 2) + 1:
        varies[period] |= varies[period - 1]
    return varies


def _control(cells: list[Cell], control: Cell) -> int:
    names = [str(cell) for cell in cells]
    if control is None:
        return next((index for index, name in enumerate(names) if _CONTROL_NAME.fullmatch(name)), 0)
    if control not in cells and str(control) not in names:
        raise ValueError(f"control must be one of the cells {frames.listed(cells, 30)}; got {control!r}")
    return cells.index(control) if control in cells else names.index(str(control))
