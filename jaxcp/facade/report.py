"""What every report can do."""

import abc
import dataclasses
import os
from collections.abc import Hashable
from typing import TYPE_CHECKING

from jaxcp.base.tables import Tabular
from jaxcp.facade.tables.frames import listed
from jaxcp.facade.tables.table import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Report(Tabular):
    """A result that can also be drawn."""

    @abc.abstractmethod
    def _draw(self, figure: "Figure") -> None: ...

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw the report, save it to `path` if given, and return the Matplotlib figure."""
        from jaxcp.facade.plots.canvas import render

        return render(self._draw, path)


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class TableReport(Report):
    """A report that opens with how its table was read."""

    time: list[Hashable]
    """The columns that were taken for time."""
    excluded: dict[Hashable, str]
    """The columns or series that were left out, with the reason."""
    notes: list[str]
    """What was done to the rows, such as sorting them."""
    _data: Table = dataclasses.field(compare=False)

    @abc.abstractmethod
    def _headline(self) -> str: ...

    @abc.abstractmethod
    def _details(self) -> list[str]: ...

    @abc.abstractmethod
    def _label_like(self) -> list[Hashable]: ...

    def _summary(self) -> str:
        opening = self._data.opening()
        if labels := self._label_like():
            opening.append(
                f"These look like labels, which record an event and may need excluding: {listed(labels)}."
            )
        return "\n".join([*opening, "", self._headline(), *self._details()])
