"""Stuck trees and the chains' overlap."""

from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from jaxcp.facade.plots.canvas import ORANGE


def draw_mixing(figure: Any, report: Any) -> None:
    """Each tree's longest stay in one structure, beside the overlap of each pair of chains."""
    overlap = np.array(report.chain_overlap)
    stays, shared = (
        figure.subplots(1, 2, width_ratios=(5, 2)) if len(overlap) > 1 else (figure.subplots(), None)
    )
    shares = np.reshape(
        [100 * row["longest_run"] / report.num_iterations for row in report.trees], (len(overlap), -1)
    )
    image = stays.imshow(shares, aspect="auto", cmap="Blues", vmin=0, vmax=100, interpolation="nearest")
    figure.colorbar(image, ax=stays, label="% of iterations")
    if report.stuck:
        chains, trees = zip(*report.stuck)
        stays.plot(trees, chains, "x", color=ORANGE, markeredgewidth=2)
    stays.set(
        title=f"Longest stay in one structure; {len(report.stuck)} stuck (×)", xlabel="tree", ylabel="chain"
    )
    if shared is not None:
        shared.imshow(overlap, cmap="Greens", vmin=0, vmax=1)
        shared.set(title="Structures in common", xlabel="chain")
        for (row, column), value in np.ndenumerate(overlap) if len(overlap) <= 8 else ():
            shared.text(
                column,
                row,
                f"{100 * value:.3g}%",
                ha="center",
                va="center",
                color="white" if value > 0.6 else "black",
                fontsize=8,
            )
    for axes in filter(None, (stays, shared)):
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
