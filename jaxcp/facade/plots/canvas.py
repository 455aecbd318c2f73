"""The look that all figures share."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jaxcp.base.tables import format_cell

try:
    import matplotlib
    from matplotlib.figure import Figure
except ImportError:
    raise ImportError("plots need Matplotlib: pip install matplotlib") from None

BLUE, ORANGE, GREEN, GREY = "#0072B2", "#D55E00", "#009E73", "#8a8a8a"  # safe for colour-blind readers
_STYLE: Any = {
    "text.parse_math": False,  # a column named "$ in, $ out" is not a formula
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "date.converter": "concise",
    "legend.frameon": False,
}


def check_path(path: str | os.PathLike[str]) -> None:
    """Refuse a file that could not be written, before any work is done."""
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".eps", ".webp"):
        raise ValueError(f"the plot's file must end in .png, .svg, .pdf or .jpg, got {str(path)!r}")
    if not Path(path).parent.is_dir():
        raise ValueError(f"the plot's folder {str(Path(path).parent)!r} does not exist")


def render(draw: Callable[[Any], None], path: str | os.PathLike[str] | None) -> Any:
    """Draw on a new figure. One that is not saved belongs to pyplot, so that `show()` and notebooks see it."""
    with matplotlib.rc_context(_STYLE):
        if path is None:
            from matplotlib import pyplot

            figure = pyplot.figure(figsize=(9, 4), layout="constrained")
        else:
            check_path(path)
            figure = Figure(figsize=(9, 4), layout="constrained")
        draw(figure)
        if path is not None:
            figure.savefig(path, dpi=130)
    return figure


def label(name: Any, longest: int = 60) -> str:
    """A user's text, cut to fit."""
    text = format_cell(name)
    return text if len(text) <= longest else text[: longest - 1] + "…"


def time_axis(axes: Any, times: np.ndarray) -> np.ndarray:
    """Positions for the given times. Text labels become ticks at their row numbers."""
    if times.dtype.kind in "iufM":
        return times
    ticks = np.unique(np.linspace(0, len(times) - 1, 6).astype(int))
    axes.set_xticks(ticks, [label(times[tick], 16) for tick in ticks])
    return np.arange(len(times))
