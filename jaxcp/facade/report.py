"""What every report can do."""

import abc
import os
from typing import TYPE_CHECKING

from jaxcp.base.tables import Tabular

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
