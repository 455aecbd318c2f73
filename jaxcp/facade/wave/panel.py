"""Read a wave dict or a long table into one geo-by-period array."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxcp.facade import frames

WAVE_KEYS = ("spend", "geo_idx", "y", "period_idx", "cell_idx")
SPEND_NAME = re.compile(r"(spend|cost)(\b|_)", re.I)
_CONTROL_NAME = re.compile(r"control|hold-?out", re.I)


class Layout(NamedTuple):
    """The keywords that describe a long table."""

    geo: Any = None
    period: Any = None
    outcome: Any = None
    cell: Any = None
    assignment: Any = None
    control: Any = None
    start: Any = None
    end: Any = None
    spend: Any = None


class Panel(NamedTuple):
    """All periods of a wave."""

    y: np.ndarray  # [geos, periods]; NaN where a row is absent
    cell: np.ndarray  # each geo's index into `cells`
    geos: list[Any]
    periods: list[Any]
    cells: list[Any]
    control: int
    is_test: np.ndarray
    window_note: str = ""


def read_panel(data: Any, layout: Layout) -> Panel:
    """Check the rows, and lay them out."""
    if isinstance(data, Mapping) and layout.geo is layout.period is layout.outcome is None:
        geos, periods, y, cell_of, spend = _from_wave_dict(data)
        spend_names = None
    else:
        geos, periods, y, cell_of, spend, spend_names = _from_long_table(
            frames.columns_of(data, "wave_data"), layout
        )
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
    is_test, note = _test_window(period_labels, layout, spend, columns, spend_names)
    cell = _positions([cell_of[geo] for geo in geo_labels], cells)
    return Panel(
        outcome, cell, geo_labels, period_labels, cells, _control(cells, layout.control), is_test, note
    )


def _text(value: Any) -> str:
    return str(value).removesuffix(" 00:00:00")


def _sorted(labels: Any) -> list[Any]:
    return sorted(set(labels), key=lambda label: (isinstance(label, str), label))


def _positions(values: list[Any], labels: list[Any]) -> np.ndarray:
    position = {label: index for index, label in enumerate(labels)}
    return np.array([position[value] for value in values])


def _labels(column: Any, name: Any) -> list[Any]:
    values = frames.as_list(column)
    if None in values:
        raise ValueError(f"{name!r} is missing at row {values.index(None)}")
    return values


def _numbers(column: Any, name: Any) -> np.ndarray:
    values = frames.as_numbers(column)
    if values is None:
        raise ValueError(f"{name!r} must hold numbers")
    return values


def _from_wave_dict(wave: Mapping[str, Any]) -> tuple[Any, ...]:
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
    return geos, periods, _numbers(wave["y"], "y"), cell_of, _numbers(wave["spend"], "spend")


def _from_long_table(columns: dict[Any, Any], layout: Layout) -> tuple[Any, ...]:
    is_mapping = isinstance(layout.assignment, Mapping) and layout.geo not in layout.assignment
    for role in ("geo", "period", "outcome", *(() if is_mapping else ("cell",))):
        if getattr(layout, role) is None:
            raise ValueError(
                f"{role} must name a column of the long table: one of {frames.listed(list(columns), 60)}"
            )
    spend_names = [layout.spend] if isinstance(layout.spend, str) else list(layout.spend or ())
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
    cell_of: dict[Any, Any] = {}
    for geo, cell in ((known.get(str(geo), geo), cell) for geo, cell in pairs if cell is not None):
        if cell_of.setdefault(geo, cell) != cell:
            raise ValueError(f"geo {geo} is in more than one cell: {cell_of[geo]} and {cell}")

    guessed = None
    if not spend_names:
        named = (name for name in columns if SPEND_NAME.match(str(name)) and name != layout.outcome)
        spend_names = guessed = [name for name in named if frames.as_numbers(columns[name]) is not None]
    spend = np.stack([_numbers(columns[name], name) for name in spend_names], 1) if spend_names else None
    return geos, periods, _numbers(columns[layout.outcome], layout.outcome), cell_of, spend, guessed


def _test_window(
    periods: list[Any], layout: Layout, spend: Any, row_periods: np.ndarray, guessed: list[Any] | None
) -> tuple[np.ndarray, str]:
    is_test = np.ones(len(periods), bool)
    if layout.start is not None or layout.end is not None:
        keys = [frames.time_key(period) for period in periods]
        for name, bound, sign in (("start", layout.start, 1), ("end", layout.end, -1)):
            try:
                limit = None if bound is None else frames.time_key(bound)
                is_test &= [limit is None or (key >= limit if sign > 0 else key <= limit) for key in keys]
            except TypeError:
                raise ValueError(
                    f"{name} must be a period such as {_text(periods[0])}, got {bound!r}"
                ) from None
        if not is_test.any():
            raise ValueError(
                f"no period lies from start to end; the data runs from {_text(periods[0])} to {_text(periods[-1])}"
            )
        return is_test, ""
    varies = ~is_test
    if spend is not None:
        spend = spend.reshape(len(spend), -1)
        low, high = np.full((2, len(periods), spend.shape[1]), np.nan)
        np.fmin.at(low, row_periods, spend)
        np.fmax.at(high, row_periods, spend)
        varies = (high > low).any(1)
    if guessed is None:
        return varies, ""
    if varies.any() and not varies.all():
        return varies, f"The test periods are those in which {frames.listed(guessed)} differs between geos."
    return (
        is_test,
        "All periods were taken as test periods. If the test covers only some, give its start and end.",
    )


def _control(cells: list[Any], control: Any) -> int:
    names = [str(cell) for cell in cells]
    if control is None:
        return next((index for index, name in enumerate(names) if _CONTROL_NAME.fullmatch(name)), 0)
    if control not in cells and str(control) not in names:
        raise ValueError(f"control must be one of the cells {frames.listed(cells, 30)}; got {control!r}")
    return cells.index(control) if control in cells else names.index(str(control))
