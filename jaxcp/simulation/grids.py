"""The cells of a sweep."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jaxcp.base.tables import Row

Grid = Mapping[str, Iterable[object]] | Sequence[Mapping[str, object]]
_Axis = list[object] | dict[object, object]


class Cells(NamedTuple):
    """A checked grid."""

    values: list[Row]  # what the trial is given
    labels: list[Row]  # what the rows show
    shape: tuple[int, ...]
    given: dict[str, _Axis] | list[Row]

    @classmethod
    def of(cls, grid: object, reserved: Sequence[str]) -> "Cells":
        """`reserved` are the names of the rows' own columns."""
        if isinstance(grid, Mapping):
            _check_names(grid, reserved)
            return cls._crossed({name: _axis(name, values) for name, values in grid.items()})
        if (
            not isinstance(grid, list | tuple)
            or not grid
            or not all(isinstance(cell, Mapping) for cell in grid)
        ):
            raise ValueError(
                f"grid must be a dict of lists, or a list of at least one dict; got {grid!r:.80}"
            )
        cells = [dict(cell) for cell in grid]
        blank = dict.fromkeys(name for cell in cells for name in cell)
        _check_names(blank, reserved)
        return cls(cells, [blank | cell for cell in cells], (len(cells),), cells)

    @classmethod
    def _crossed(cls, axes: dict[str, _Axis]) -> "Cells":
        def crossed(lists: Iterable[Iterable[object]]) -> list[Row]:
            return [dict(zip(axes, entries)) for entries in itertools.product(*lists)]

        values = (axis.values() if isinstance(axis, dict) else axis for axis in axes.values())
        return cls(crossed(values), crossed(axes.values()), tuple(map(len, axes.values())), axes)


def _check_names(names: Iterable[object], reserved: Sequence[str]) -> None:
    for name in names:
        if not isinstance(name, str) or name in reserved:
            raise ValueError(f"grid's names must be text other than {', '.join(reserved)}; got {name!r}")


def _axis(name: str, values: object) -> _Axis:
    if getattr(values, "ndim", None) in (0, 1):
        values = values.tolist()  # type: ignore[attr-defined]
    if isinstance(values, str | set) or not isinstance(values, Iterable):
        raise ValueError(f"grid[{name!r}] must be a list of values, or a dict of named ones; got {values!r}")
    axis = dict(values) if isinstance(values, Mapping) else list(values)
    if not axis:
        raise ValueError(f"grid[{name!r}] must hold at least one value")
    return axis
