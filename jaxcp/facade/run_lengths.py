"""A picture of BOCD's beliefs."""

import os
from typing import Any

import numpy as np

from jaxcp.bayes.filtering import Bocd


def plot_run_lengths(x: Any, result: Bocd, path: str | os.PathLike[str] | None = None) -> Any:
    """Draw one series above its run-length posterior, save it to `path` if given, and return the figure.

    `result` comes from `bocd(x, return_posterior=True)`.
    """
    from jaxcp.facade.plots.canvas import render
    from jaxcp.facade.plots.series import draw_run_lengths

    if np.ndim(getattr(result, "run_length_posterior", None)) != 2 or not result.valid:  # type: ignore[arg-type]
        raise ValueError("result must come from bocd(x, return_posterior=True) on one valid series")
    return render(lambda figure: draw_run_lengths(figure, np.asarray(x, float), result), path)
