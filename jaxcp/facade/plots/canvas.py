"""The look that all figures share."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jaxcp.base.tables import format_cell

try:
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
except ImportError:
    raise ImportError("plots need Matplotlib: pip install matplotlib") from None

BLUE, ORANGE, GREEN, GREY = "#0072B2", "#D55E00", "#009E73", "#8a8a8a"  # safe for colour-blind readers
PINK = "#CC79A7"
_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".eps", ".webp")
_INCHES = (9, 4)
_DOTS_AN_INCH = 130
_MOST_TEXT_TICKS = 6
_TICK_WIDTH = 16  # characters

_Settings = Any  # Matplotlib's type for their names differs between its releases
_STYLE: _Settings = {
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
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise ValueError(f"the plot's file must end in .png, .svg, .pdf or .jpg, got {str(path)!r}")
    if not Path(path).parent.is_dir():
        raise ValueError(f"the plot's folder {str(Path(path).parent)!r} does not exist")


def render(draw: Callable[[Figure], None], path: str | os.PathLike[str] | None) -> Figure:
    """Draw on a new figure. One that is not saved belongs to pyplot, so that `show()` and notebooks see it."""
    with matplotlib.rc_context(_STYLE):
        if path is None:
            from matplotlib import pyplot

            figure = pyplot.figure(figsize=_INCHES, layout="constrained")
        else:
            check_path(path)
            figure = Figure(figsize=_INCHES, layout="constrained")
        draw(figure)
        if path is not None:
            figure.savefig(path, dpi=_DOTS_AN_INCH)
    return figure


def label(name: object, longest: int = 60) -> str:
    """A user's text, cut to fit."""
    text = format_cell(name)
    return text if len(text) <= longest else text[: longest - 1] + "…"


def labelled_axis(axes: Axes, count: int, label_of: Callable[[int], object]) -> np.ndarray:
    """Positions for times that have only an order. A few of their labels become ticks."""
    ticks = np.unique(np.linspace(0, count - 1, _MOST_TEXT_TICKS).astype(int)).tolist() if count else []
    axes.set_xticks(ticks, [label(label_of(tick), _TICK_WIDTH) for tick in ticks])
    return np.arange(count)
