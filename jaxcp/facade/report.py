"""What every report can do."""

import abc
import os
from typing import Any

from jaxcp.base.tables import Tabular


class Report(Tabular):
    """A result that can also be drawn."""

    @abc.abstractmethod
    def _draw(self, figure: Any) -> None: ...

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draw the report, save it to `path` if given, and return the Matplotlib figure."""
        from jaxcp.facade.plots.canvas import render

        return render(self._draw, path)
