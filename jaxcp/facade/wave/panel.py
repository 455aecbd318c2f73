"""Read a wave dict or a long table into one geo-by-period array."""

import operator
import re
import unicodedata
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from jaxcp.base.tables import Cell, format_cell
from jaxcp.facade.tables import frames
from jaxcp.facade.tables.frames import Column, TableLike
from jaxcp.facade.tables.times import Neighbours, Times, key_of, read_times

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
    window_note: str
    times: Times  # of the periods
    opening: list[str]  # how the table was read


class _Rows(NamedTuple):
    """Either kind of input, with one entry a row."""

    geos: Column
    periods: Column
    y: np.ndarray
    cell_of: dict[Cell, Cell]  # by geo
    spend: np.ndarray | None
    guessed_spend: list[Hashable] | None = None  # the columns taken for spend, if the user named none


def read_panel(data: TableLike, layout: Layout, *, has_cells: bool = True) -> Panel:
    """Check the rows, and lay them out. Without `has_cells`, a long table's geos all form one cell."""
    columns = frames.columns_of(data, "wave_data")
    if isinstance(data, Mapping) and layout.geo is layout.period is layout.outcome is None:
        given, layout = (
            _from_wave_dict(data),
            layout._replace(geo="geo_idx", period="period_idx", outcome="y"),
        )
    else:
        given = _from_long_table(columns, layout, has_cells)
    if not len(given.y):
        raise ValueError("wave_data has no rows")
    geo, geos = _in_order(given.geos, layout.geo)
    period, periods, times = _periods(given.periods, layout.period, geo)
    if unassigned := [name for name in geos if given.cell_of.get(name) is None]:
        raise ValueError(f"these geos have no cell: {frames.listed(unassigned, 10)}")
    slots, first, counts = np.unique(geo * len(periods) + period, return_index=True, return_counts=True)
    if len(slots) < len(geo):
        twice = [f"geo {geos[geo[row]]} in period {_text(periods[period[row]])}" for row in first[counts > 1]]
        raise ValueError(
            f"there are duplicate rows for {frames.listed(twice, quoted=False)}; keep one, or sum them"
        )
    outcome = np.full((len(geos), len(periods)), np.nan)
    outcome[geo, period] = given.y

    cells = _sorted({cell for cell in given.cell_of.values() if cell is not None})
    _check_spellings(geos, "geos")
    _check_spellings(cells, "cells")
    cell = np.array([cells.index(given.cell_of[name]) for name in geos])
    varies = _spend_varies(given.spend, period, cell[geo], len(periods))
    is_test, note = _test_window(periods, times, layout, varies, given.guessed_spend)
    used = layout.geo, layout.period, layout.outcome, layout.cell, *WAVE_KEYS, *frames.as_names(layout.spend)
    unused = [format_cell(name) for name in columns if name not in (*used, *(given.guessed_spend or ()))]
    opening = [
        f"Time: {format_cell(layout.period)}, {len(periods):,} periods in order from "
        f"{format_cell(periods[0])} to {format_cell(periods[-1])}.",
        f"Values: {format_cell(layout.outcome)}, of {len(geos):,} geos{f' in {len(cells):,} cells' * has_cells}.",
        *[f"Left out: {frames.listed(unused, quoted=False)}."] * bool(unused),
    ]
    return Panel(
        outcome, cell, geos, periods, cells, _control(cells, layout.control), is_test, note, times, opening
    )


def _periods(column: Column, name: Hashable, geo: np.ndarray) -> tuple[np.ndarray, list[Cell], Times]:
    """Each row's place among the periods; and those in order, as labels and as times."""
    codes, labels = _labels(column, name)
    times = read_times(column, name, Neighbours(geo))
    if times is None:
        raise ValueError(
            f"periods such as {frames.listed(labels, 2)} have no plain order; use dates or numbers"
        )
    keys, first_rows, places = np.unique(times.keys, return_index=True, return_inverse=True)
    if len(keys) > len(labels):
        raise ValueError(f"the periods in {name!r} start again, so their order is not plain; use dates")
    return places, [labels[code] for code in codes[first_rows]], times._replace(keys=keys)


def _check_spellings(labels: list[Cell], noun: str) -> None:
    """A stray spelling would make a geo or a cell of its own."""
    firsts: dict[str, str] = {}
    for label in (label for label in labels if isinstance(label, str)):
        bare = unicodedata.normalize("NFKC", label).casefold().strip(" .")
        if (first := firsts.setdefault(bare, label)) != label:
            raise ValueError(
                f"the {noun} {first!r} and {label!r} differ only in spelling; write them alike or rename one"
            )


def _text(value: Cell) -> str:
    return str(value).removesuffix(" 00:00:00")


def _sorted(labels: Iterable[Cell]) -> list[Cell]:
    return sorted(labels, key=lambda label: (isinstance(label, str), label))


def _in_order(column: Column, name: Hashable) -> tuple[np.ndarray, list[Cell]]:
    """Each row's place among the sorted labels, and those."""
    codes, labels = _labels(column, name)
    place = {label: index for index, label in enumerate(_sorted(labels))}
    return np.array([place[label] for label in labels])[codes], list(place)


def _labels(column: Column, name: Hashable) -> tuple[np.ndarray, list[Cell]]:
    codes, labels = frames.factorize(column)
    if None in labels:
        raise ValueError(f"{name!r} is missing at row {np.argmax(codes == labels.index(None))}")
    return codes, labels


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
    geos, periods = (np.asarray(wave[key]) for key in ("geo_idx", "period_idx"))
    cell_of = {
        geo: cell if cell is None else int(cell)
        for geo, cell in enumerate(frames.as_list(np.asarray(wave["cell_idx"])))
    }
    return _Rows(geos, periods, _numbers(wave["y"], "y"), cell_of, _numbers(wave["spend"], "spend"))


def _from_long_table(columns: dict[Hashable, Column], layout: Layout, has_cells: bool) -> _Rows:
    is_mapping = isinstance(layout.assignment, Mapping) and layout.geo not in layout.assignment
    for role in ("geo", "period", "outcome", *(["cell"] if has_cells and not is_mapping else [])):
        if getattr(layout, role) is None:
            raise ValueError(
                f"{role} must name a column of the long table: one of {frames.listed(list(columns), 60)}"
            )
    spend_names = frames.as_names(layout.spend)
    frames.check_names([layout.geo, layout.period, layout.outcome, *spend_names], columns)
    if len({len(columns[name]) for name in (layout.geo, layout.period, layout.outcome)}) > 1:
        raise ValueError("wave_data's columns must have the same length")
    geos, periods = columns[layout.geo], columns[layout.period]
    # Two files often disagree on whether a geo is 7 or "7".
    known = {str(geo): geo for geo in frames.factorize(geos)[1]}

    if not has_cells:
        pairs: list[tuple[Cell, ...]] = [(geo, 0) for geo in known]
    elif is_mapping:
        pairs = list(layout.assignment.items())
    else:
        source = columns if layout.assignment is None else frames.columns_of(layout.assignment, "assignment")
        frames.check_names([layout.geo, layout.cell], source)
        pairs = frames.combinations([source[layout.geo], source[layout.cell]])[1]
    cell_of: dict[Cell, Cell] = {}
    for geo, cell in ((known.get(str(geo), geo), cell) for geo, cell in pairs if None not in (geo, cell)):
        if cell_of.setdefault(geo, cell) != cell:
            raise ValueError(f"geo {geo} is in more than one cell: {cell_of[geo]} and {cell}")

    guessed = None
    if not spend_names:
        named = (name for name in columns if SPEND_NAME.match(str(name)) and name != layout.outcome)
        spend_names = guessed = [name for name in named if frames.as_numbers(columns[name]) is not None]
    spend = np.stack([_numbers(columns[name], name) for name in spend_names], 1) if spend_names else None
    return _Rows(geos, periods, _numbers(columns[layout.outcome], layout.outcome), cell_of, spend, guessed)


def _test_window(
    periods: list[Cell], times: Times, layout: Layout, varies: np.ndarray, guessed: list[Cell] | None
) -> tuple[np.ndarray, str]:
    """The test periods, and a note on how they were found. Spend settles what `start` and `end` leave open."""
    is_inside = _within_bounds(periods, times, layout)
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


def _within_bounds(periods: list[Cell], times: Times, layout: Layout) -> np.ndarray:
    is_inside = np.ones(len(periods), bool)
    for name, bound, holds in (("start", layout.start, operator.ge), ("end", layout.end, operator.le)):
        if bound is None:
            continue
        if (key := key_of(bound, times, dict(zip(periods, times.keys)))) is None:
            raise ValueError(f"{name} must be a period such as {_text(periods[0])}, got {bound!r}")
        is_inside &= holds(times.keys, key)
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
