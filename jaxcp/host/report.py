"""What every report can do."""

import abc
import os
from typing import Any

from jaxcp import tables


class Report(abc.ABC):
    """A dataclass that prints readably, and converts to JSON, a data frame or a figure."""

    @abc.abstractmethod
    def _summary(self) -> str: ...

    @abc.abstractmethod
    def _table(self) -> tuple[list[tables.Row], list[str] | None]:
        """The rows for `to_frame`, and their columns if there may be no rows."""

    @abc.abstractmethod
    def _draw(self, figure: Any) -> None: ...

    def __repr__(self) -> str:
        return self._summary()

    def to_dict(self) -> dict[str, Any]:
        """The fields as strict JSON: NaN becomes None, and dates ISO text."""
        return tables.public_fields(self)

    def to_frame(self) -> Any:
        """The main table as a pandas DataFrame, or a Polars one where only Polars is installed."""
        return tables.to_frame(*self._table())

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draw the report, save it to `path` if given, and return the Matplotlib figure."""
        from jaxcp.host.plots.canvas import render

        return render(self._draw, path)
