"""A series with the posterior over its level and its changes."""

from typing import TYPE_CHECKING

import numpy as np

from jaxcp.facade.plots.canvas import BLUE, GREEN, GREY, ORANGE

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from jaxcp.bayes.counting import NumChangesPosterior
    from jaxcp.bayes.forecasting import Forecast
    from jaxcp.bayes.locating import LocationIntervals
    from jaxcp.bayes.smoothing import ChangepointPosterior

_BAND = 2  # sds to each side
_MOST_CHANNELS = 8
_SERIES_HEIGHT, _CHANNEL_HEIGHT, _CHANCE_HEIGHT, _MARGIN_HEIGHT = 2.8, 1.6, 1.2, 0.8  # inches
_WIDTH_RATIOS = (4, 1)  # of time's panels, and of that for the number of changes
_MOST_BOLD_POINTS = 1000
_WORTH_SHOWING = 1e-3  # numbers of changes that are less probable are cut off


def draw_posterior(
    figure: "Figure",
    channels: np.ndarray,
    result: "ChangepointPosterior",
    intervals: "LocationIntervals | None",
    num_changes: "NumChangesPosterior | None",
    forecast: "Forecast | None",
) -> None:
    """A panel for each channel, above the chance of a change at each point."""
    num_shown = min(len(channels), _MOST_CHANNELS)
    heights = [_SERIES_HEIGHT if num_shown == 1 else _CHANNEL_HEIGHT] * num_shown + [_CHANCE_HEIGHT]
    widths = _WIDTH_RATIOS[: 1 if num_changes is None else 2]
    figure.set_figheight(sum(heights) + _MARGIN_HEIGHT)
    grid = figure.add_gridspec(len(heights), len(widths), height_ratios=heights, width_ratios=widths)
    chances = figure.add_subplot(grid[-1, 0])
    panels = [figure.add_subplot(grid[row, 0], sharex=chances) for row in range(num_shown)]

    next_time = np.flatnonzero(~np.isnan(channels).any(0)).max(initial=-1) + 1
    for index, (axes, values) in enumerate(zip(panels, channels)):
        axes.plot(values, ".", color=GREY, markersize=4 if len(values) <= _MOST_BOLD_POINTS else 1)
        if result.mean is not None and result.sd is not None:
            _draw_level(axes, np.atleast_2d(result.mean)[index], np.atleast_2d(result.sd)[index])
        if forecast is not None:
            mean, sd = np.atleast_1d(forecast.mean)[index], np.atleast_1d(forecast.sd)[index]
            axes.errorbar(next_time, mean, _BAND * sd, fmt="o", color=GREEN, label=f"forecast ± {_BAND} sd")
        axes.set(ylabel="value" if len(channels) == 1 else f"channel {index}")
        axes.tick_params(labelbottom=False)
    if num_shown < len(channels):
        panels[0].set(title=f"The first {num_shown} of {len(channels)} channels")
    _draw_changes(chances, result, intervals)
    if num_changes is not None:
        _draw_num_changes(figure.add_subplot(grid[:, 1]), num_changes)
    handles = [handle for axes in (panels[0], chances) for handle in axes.get_legend_handles_labels()[0]]
    if handles:
        figure.legend(handles=handles, loc="outside upper left", ncols=len(handles))


def _draw_level(axes: "Axes", mean: np.ndarray, sd: np.ndarray) -> None:
    time = np.arange(len(mean))
    axes.fill_between(time, mean - _BAND * sd, mean + _BAND * sd, color=BLUE, alpha=0.25, linewidth=0)
    axes.plot(time, mean, color=BLUE, linewidth=1.5, label=f"posterior mean ± {_BAND} sd")


def _draw_changes(
    axes: "Axes", result: "ChangepointPosterior", intervals: "LocationIntervals | None"
) -> None:
    chance = np.asarray(result.change_prob)
    (likely,) = np.nonzero(chance > _WORTH_SHOWING)
    axes.vlines(likely, 0, chance[likely], color=BLUE, linewidth=1.5)
    if len(changes := np.flatnonzero(result.is_change)):
        axes.plot(changes, chance[changes], "o", color=ORANGE, markersize=4, label="most probable changes")
    if intervals is not None and len(changes := np.flatnonzero(intervals.is_change)):
        first, last = np.asarray(intervals.first)[changes], np.asarray(intervals.last)[changes]
        spans = list(zip(first - 0.5, last - first + 1))
        axes.broken_barh(spans, (0, 1), color=ORANGE, alpha=0.2, linewidth=0.5, label="credible intervals")
    axes.set(xlabel="row", ylabel="P(change)", ylim=(0, 1.08))


def _draw_num_changes(axes: "Axes", num_changes: "NumChangesPosterior") -> None:
    from matplotlib.ticker import MaxNLocator

    prob = np.append(num_changes.prob, num_changes.prob_more)
    (likely,) = np.nonzero(prob >= min(_WORTH_SHOWING, prob.max()))
    counts, more = np.arange(max(likely[0] - 1, 0), min(likely[-1] + 2, len(prob))), len(prob) - 1
    axes.bar(counts, prob[counts], color=BLUE)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter(lambda count, _: f"{count:.0f}" + ("+" if count == more else ""))
    axes.set(xlabel="number of changes", ylabel="probability")
