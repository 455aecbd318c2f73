"""Drop periods from a wave."""

from collections.abc import Hashable, Iterable, Mapping

import numpy as np

from jaxcp.base.tables import Cell
from jaxcp.facade.tables import frames
from jaxcp.facade.tables.frames import TableLike
from jaxcp.facade.tables.times import Neighbours, key_of, read_times


def censor_periods(wave_data: TableLike, periods: Iterable[Cell], *, period: Hashable = None) -> TableLike:
    """A copy of a wave dict or long table without the rows of the given periods.

    Every column with one entry a row is filtered and keeps its type. `period` names a long table's column.
    """
    columns = frames.columns_of(wave_data, "wave_data")
    name = "period_idx" if period is None else period
    if period is None and name not in columns:
        raise ValueError(
            "wave_data lacks the key 'period_idx'; for a long table, name its column with period="
        )
    frames.check_names([name], columns)
    if isinstance(periods, str) or not isinstance(periods, Iterable):
        raise ValueError(f"periods must be a list, such as a report's contaminated_periods; got {periods!r}")
    codes, labels = frames.factorize(columns[name])
    unwanted = frames.as_list(periods)
    is_unwanted = np.array([label in unwanted for label in labels], bool)
    if strangers := [period for period in unwanted if period not in labels]:
        is_unwanted |= _are_among(labels, strangers, name)
    keep = ~is_unwanted[codes]
    if not isinstance(wave_data, Mapping):
        return frames.take_rows(wave_data, keep)

    def is_per_row(key: Hashable, value: Cell) -> bool:
        shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", ())
        return shape[:1] == keep.shape and key != "cell_idx"

    return {
        key: frames.take_rows(value, keep) if is_per_row(key, value) else value
        for key, value in columns.items()
    }


def _are_among(labels: list[Cell], periods: list[Cell], name: Hashable) -> np.ndarray:
    """Which labels stand for one of the periods, though they are written otherwise."""
    known = [label for label in labels if label is not None]
    times = read_times(known, name, Neighbours(np.zeros(len(known)))) if known else None
    keys = dict(zip(known, times.keys)) if times else {}
    unwanted = {key_of(period, times, keys) for period in periods} - {None} if times else set()
    return np.array([keys.get(label) in unwanted for label in labels], bool)
