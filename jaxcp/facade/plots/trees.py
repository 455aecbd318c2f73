"""The verdict, stuck trees and the chains' overlap."""

import textwrap
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxcp.base.tables import Row
from jaxcp.facade.plots.canvas import GREY, ORANGE

if TYPE_CHECKING:
    from jaxcp.facade.trees.report import TopologyReport

_MOST_CHAINS_LABELLED = 8  # with more, the figures would not fit their squares
_DARK_FROM = 0.6  # the overlap whose colour needs white text
_MARKERS = {"mu": "x", "tau": "+"}
_TITLE_WIDTH = 105  # characters


def draw_mixing(figure: Figure, report: "TopologyReport", headline: str) -> None:
    """Each tree's longest stay in one structure, beside the overlap of each pair of chains."""
    title = textwrap.fill(f"{headline}. {report.reason}", _TITLE_WIDTH)
    figure.suptitle(title, x=0.01, ha="left", fontsize=11)
    overlap = np.array(report.chain_overlap)
    if len(overlap) > 1:
        stays, shared = figure.subplots(1, 2, width_ratios=(5, 2))
    else:
        stays, shared = figure.subplots(), None
    shares = np.reshape(
        [100 * row["longest_run"] / report.num_iterations for row in report.trees], (len(overlap), -1)
    )
    image = stays.imshow(shares, aspect="auto", cmap="Blues", vmin=0, vmax=100, interpolation="nearest")
    figure.colorbar(image, ax=stays, label="% of iterations")
    _mark_forests(stays, report.trees)
    stays.set(
        title=f"Longest stay in one structure; {len(report.stuck)} stuck", xlabel="tree", ylabel="chain"
    )
    if shared is not None:
        _draw_overlap(shared, overlap)
    for axes in filter(None, (stays, shared)):
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _draw_overlap(axes: Axes, overlap: np.ndarray) -> None:
    axes.imshow(overlap, cmap="Greens", vmin=0, vmax=1)
    axes.set(title="Structures in common", xlabel="chain")
    if len(overlap) > _MOST_CHAINS_LABELLED:
        return
    for (row, column), share in np.ndenumerate(overlap):
        colour = "white" if share > _DARK_FROM else "black"
        axes.text(column, row, f"{100 * share:.3g}%", ha="center", va="center", color=colour, fontsize=8)


def _mark_forests(axes: Axes, rows: list[Row]) -> None:
    """Mark each stuck tree by its forest, and show where tau begins."""
    for forest, marker in _MARKERS.items():
        if stuck := [(row["tree"], row["chain"]) for row in rows if row["stuck"] and row["forest"] == forest]:
            label = f"stuck in {forest}: {len(stuck)}"
            axes.plot(*zip(*stuck), marker, color=ORANGE, markeredgewidth=2, label=label)
    if axes.lines:
        axes.figure.legend(loc="outside lower left", ncols=2)
    first_of_tau = min((row["tree"] for row in rows if row["forest"] == "tau"), default=0)
    if first_of_tau:
        border = first_of_tau - 0.5
        axes.axvline(border, color="black", linewidth=1)
        backing = {"facecolor": "white", "edgecolor": GREY, "pad": 2}
        for name, side, offset in (("mu", "right", -6), ("tau", "left", 6)):
            axes.annotate(
                name,
                (border, -0.5),
                (offset, -6),
                textcoords="offset points",
                ha=side,
                va="top",
                bbox=backing,
            )
