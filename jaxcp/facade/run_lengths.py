"""A picture of BOCD's beliefs."""

import os
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from jaxcp.bayes.filtering import Bocd

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_run_lengths(x: ArrayLike, result: Bocd, path: str | os.PathLike[str] | None = None) -> "Figure":
    """Draw one series above its run-length posterior, save it to `path` if given, and return the figure.

    `result` comes from `bocd(x, return_posterior=True)`.
    """
    from jaxcp.facade.plots.canvas import render
    from jaxcp.facade.plots.series import draw_run_lengths

    posterior = getattr(result, "run_length_posterior", None)
    if posterior is None or np.ndim(posterior) != 2 or not result.valid:
        raise ValueError("result must come from bocd(x, return_posterior=True) on one valid series")
    return render(lambda figure: draw_run_lengths(figure, np.asarray(x, float), result), path)
