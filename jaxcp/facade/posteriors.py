"""A picture of the posterior over changes."""

import os
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from jaxcp.base import checks
from jaxcp.bayes.counting import NumChangesPosterior
from jaxcp.bayes.forecasting import Forecast
from jaxcp.bayes.locating import LocationIntervals
from jaxcp.bayes.smoothing import ChangepointPosterior

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_posterior(
    x: ArrayLike,
    result: ChangepointPosterior,
    path: str | os.PathLike[str] | None = None,
    *,
    intervals: LocationIntervals | None = None,
    num_changes: NumChangesPosterior | None = None,
    forecast: Forecast | None = None,
) -> "Figure":
    """Draw one series with its posterior mean and changes, save it to `path` if given, and return the figure.

    Args:
        x: The series, or `[channels, n]`. Divide counts by their exposure or trials, since the mean is a rate.
        result: From `changepoint_posterior`.
        path: A `.png`, `.svg` or `.pdf` file.
        intervals: From `location_intervals`, to shade each change's interval.
        num_changes: From `num_changes_posterior`, for a panel of its own.
        forecast: From `forecast`, to draw after the last observed point.
    """
    from jaxcp.facade.plots.canvas import render
    from jaxcp.facade.plots.posteriors import draw_posterior

    series = np.asarray(checks.series_of_numbers(x, "x"), float)
    _check_source("result", result, ChangepointPosterior, "changepoint_posterior")
    for name, given, kind, function in (
        ("intervals", intervals, LocationIntervals, "location_intervals"),
        ("num_changes", num_changes, NumChangesPosterior, "num_changes_posterior"),
        ("forecast", forecast, Forecast, "forecast"),
    ):
        if given is not None:
            _check_source(name, given, kind, function)
    shape = (*series.shape[:-1][:1], len(result.change_prob)) if result.mean is None else result.mean.shape
    if series.shape != shape:
        raise ValueError(f"x must be the series behind result, of shape {shape}; got {series.shape}")
    if intervals is not None and len(intervals.first) != shape[-1]:
        raise ValueError(f"intervals must be of the same {shape[-1]} points, got {len(intervals.first)}")
    channels = np.atleast_2d(series)
    return render(
        lambda figure: draw_posterior(figure, channels, result, intervals, num_changes, forecast), path
    )


def _check_source(name: str, given: object, kind: type, function: str) -> None:
    valid = getattr(given, "valid", False)
    if not isinstance(given, kind) or np.ndim(valid) or not valid:
        raise ValueError(f"{name} must come from {function} on one valid series")
