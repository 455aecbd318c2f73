"""From a fit to changes with intervals, segments and a noise model, in the data's own units."""

import math
from typing import NamedTuple

import numpy as np

from jaxcp.base.columns import standardise
from jaxcp.base.tables import Row
from jaxcp.detection.fitting import Sums, best_fit, fit_like, segments_of
from jaxcp.detection.spikes import REACH, clip_spikes, spike_reach

_LOCATION_DROP = 8.5  # 7.35 gives 95% for a known noise (Siegmund, 1988); the rest allows for estimating it
_OUTLIER_SDS = 5  # from the median of its neighbours
_SMALLEST_UNIT = 1e-12  # for a series with no noise
_HIGHEST_CORRECTED_PHI = 0.95
_NORMAL_95 = 1.96
_SMALL_SAMPLE_WIDENING = 3  # over the root of the degrees of freedom, since the noise is estimated too
_LINE_END_VARIANCE = 4  # a line's variance at its end, over that in its middle


class Description(NamedTuple):
    """Indices count observed rows. Levels, sizes and the like have one entry a channel."""

    changes: list[Row]
    segments: list[Row]
    noise: Row
    outliers: np.ndarray
    fitted: np.ndarray
    lines: bool


def describe(values: np.ndarray, like: tuple[list[int], bool] | None = None) -> Description:
    """Describe `values[n, channels]`, which has no gaps; from the changes and kind of fit in `like`, if given."""
    n = len(values)
    z, centre, scale = standardise(values, axis=0)
    # A steep trend must not pass for noise, nor its ends for spikes.
    drift = np.median(np.diff(z, axis=0), 0) * np.arange(n)[:, None]
    unit = np.maximum([spike_reach(column, n) / REACH for column in (z - drift).T], _SMALLEST_UNIT)
    z, drift, scale = z / unit, drift / unit, scale * unit
    is_outlier = z - drift != clip_spikes(z - drift, n, _OUTLIER_SDS)
    calm = clip_spikes(z - drift, n, REACH) + drift
    chosen, sums = best_fit(calm) if like is None else fit_like(calm, *like)
    # Levels come from the data as it is, but for outliers, so that they are the means that a user would compute.
    plain = Sums(np.where(is_outlier, chosen.fitted, z), chosen.lines)
    fit, spans = plain.fit(chosen.changes), segments_of(chosen)

    parameters = len(spans) * (1 + chosen.lines)
    # Fitting hides some of the correlation: about (1 + 3φ) / n for a mean (Marriott and Pope, 1954).
    hidden = np.where(fit.phi > 0, (1 + 3 * fit.phi) * parameters / n, 0)
    phi = np.minimum(fit.phi + hidden, _HIGHEST_CORRECTED_PHI)
    long_run = fit.sd**2 * (1 + phi) / (1 - phi)
    reach_of_interval = _NORMAL_95 + _SMALL_SAMPLE_WIDENING * np.sqrt(1 / max(n - parameters, 1)) / (1 - phi)
    mean, slope, _ = plain.coefficients(*np.array(spans).T)
    segments = [
        {"start": start, "stop": stop, "mean": mean[i] * scale[0] + centre[0], "slope": slope[i] * scale[0]}
        for i, (start, stop) in enumerate(spans)
    ]
    changes = []
    for i, ((start, at), (_, stop)) in enumerate(zip(spans, spans[1:])):  # noqa: RUF007
        splits, gains = sums.profile(start, stop)
        evidence = (gains / long_run).sum(1)
        plausible = [at, *splits[evidence >= evidence.max() - _LOCATION_DROP].tolist()]
        before, after = at - start, stop - at
        size = mean[i + 1] - slope[i + 1] * after / 2 - mean[i] - slope[i] * before / 2
        at_ends = _LINE_END_VARIANCE if chosen.lines else 1
        error = reach_of_interval * np.sqrt(long_run * (1 / before + 1 / after) * at_ends)
        bounds = np.array([size, size - error, size + error]) * scale[0]
        change = {"location": at, "earliest": min(plausible), "latest": max(plausible)}
        changes.append(
            change
            | dict(zip(("size", "size_low", "size_high"), bounds))
            | {"slope_change": (slope[i + 1] - slope[i]) * scale[0]}
        )
    noise = {"phi": np.where(fit.phi > 1 / math.sqrt(n), phi, fit.phi), "sd": fit.sd * scale[0]}
    return Description(
        changes, segments, noise, np.flatnonzero(is_outlier.any(1)), fit.fitted * scale + centre, chosen.lines
    )
