"""Drop periods from a wave."""

from collections.abc import Hashable, Iterable, Mapping

import numpy as np

from jaxcp.base.tables import Cell
from jaxcp.facade import frames
from jaxcp.facade.frames import TableLike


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
    rows = frames.as_list(columns[name])
    unwanted = {frames.time_key(value) for value in frames.as_list(periods)}
    is_kept = {value: value is None or frames.time_key(value) not in unwanted for value in set(rows)}
    keep = np.array([is_kept[value] for value in rows], bool)
    if not isinstance(wave_data, Mapping):
        return frames.take_rows(wave_data, keep)

    def is_per_row(key: Hashable, value: Cell) -> bool:
        shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", ())
        return shape[:1] == keep.shape and key != "cell_idx"

    return {
        key: frames.take_rows(value, keep) if is_per_row(key, value) else value
        for key, value in columns.items()
    }
