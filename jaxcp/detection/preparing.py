"""From a raw series to one whose noise is of a known shape, with no seasons or spikes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp import scales
from jaxcp.base.gaps import Gaps
from jaxcp.detection import usable
from jaxcp.detection.medians import mean_where, typical_size
from jaxcp.detection.scaling import LOG_EVIDENCE, Scale
from jaxcp.detection.seasons import Periods, Seasons, fit_seasons, has_cycles
from jaxcp.detection.spread import find_spread, roughness
from jaxcp.detection.stretches import earlier, running_sums
from jaxcp.detection.taming import REACH, tame
from jaxcp.single.ar1 import inside

FEWEST_POINTS = 10
_ROUNDING_SD = 1 / 6  # of the smallest move
_SMOOTHER_ROUND_OFF, _INPUT_ROUND_OFF = 1e-6, 1e-7  # of the largest level
_LEAST_RATIO_FOR_LOGS = 1.02  # of the largest value to the smallest; below it, logarithms change nothing


class Series(NamedTuple):
    """One channel as it was given."""

    values: Array
    time: Array  # its usual step is 1
    weights: Array
    offset: Array  # was taken off the values, to keep their digits


class Readings(NamedTuple):
    """The points that are used. Arrays are packed: those `gaps.size` come first."""

    gaps: Gaps
    values: Array
    time: Array  # from 0
    weights: Array
    offset: Array
    is_fill: Array  # not packed
    valid: Array


class Hindsight(NamedTuple):
    """What a first fit tells a second."""

    steps: Array  # [2, n]: the levels before and after each large step, which would leak into a season
    clock: Array  # the time against which the series is straight


class Prepared(NamedTuple):
    """A packed series on the scale on which it is fitted."""

    size: Array
    time: Array
    clock: Array
    scale: Scale
    seasons: Seasons
    adjusted: Array  # less its seasons
    calm: Array  # with spikes pulled in too
    roughness: Array
    sd: Array
    least_sd: Array  # what rounding alone would give
    heaviness: Array
    min_size: Array
    is_outlier: Array
    is_spread_change: Array


def read(series: Series, periods: Periods | None) -> Readings:
    """A series needs ten readings that are not all alike, two cycles of any given period, and no infinity."""
    is_given = (series.values == series.values) & (series.weights != 0)
    is_fill = usable.is_fill(series.values, is_given)
    is_sound = jnp.isfinite(series.values) & jnp.isfinite(series.time + series.weights) & (series.weights > 0)
    gaps = usable.without_held_values(series.values, is_given & is_sound & ~is_fill)
    is_inside = inside(gaps.size, is_given)
    values, time, weights = gaps.pack(jnp.stack(series[:3]), 0)
    time = jnp.where(is_inside, time - time[0], 0)
    weights = jnp.where(is_inside, weights / typical_size(weights, is_inside), 1)

    has_moved = is_inside.at[0].set(False)
    varies = scales.exceeds_round_off(jnp.where(has_moved, abs(values - earlier(values)), 0).max(), values[0])
    is_in_order = ~(has_moved & (time < earlier(time))).any() & (time.max() > 0)
    valid = (is_sound | ~is_given).all() & is_in_order & varies & (gaps.size >= FEWEST_POINTS)
    if periods is not None and periods.given is not None:
        valid &= has_cycles(periods.given.max(), time)
    return Readings(gaps, values, time, weights, series.offset, is_fill, valid)


def prepare(readings: Readings, periods: Periods | None, hindsight: Hindsight) -> Prepared:
    """Take off the seasons, measure the noise, and tame the spikes."""
    size, time, weights = readings.gaps.size, readings.time, readings.weights
    is_inside = inside(size, time)
    scale, seasons = _scale_and_seasons(readings, periods, hindsight.steps)
    z = jnp.where(is_inside, scale.apply(readings.values), 0)

    moves = jnp.where(is_inside.at[0].set(False), abs(z - earlier(z)), 0)
    resolution = jnp.where(readings.valid, jnp.where(moves > 0, moves, jnp.inf).min(), 1)
    largest_level = jnp.where(is_inside, abs(scales.nearest_medians(z, size)), 0).max()
    round_off = _SMOOTHER_ROUND_OFF * largest_level + _INPUT_ROUND_OFF * abs(scale.centre) / scale.unit
    least_sd = jnp.maximum(_ROUNDING_SD * resolution, round_off)

    adjusted = z - seasons.values
    sizes = roughness(adjusted, time, weights, size, resolution)
    spread = find_spread(sizes, size, least_sd)
    sd = jnp.maximum(spread.sd / jnp.sqrt(weights), least_sd)
    tamed = tame(adjusted, jnp.maximum(REACH * sd, resolution), size)
    return Prepared(
        size=size,
        time=time,
        clock=hindsight.clock,
        scale=scale,
        seasons=seasons,
        adjusted=adjusted,
        roughness=sizes,
        sd=sd,
        least_sd=least_sd,
        is_spread_change=spread.is_change,
        **tamed._asdict(),
    )


def _scale_and_seasons(readings: Readings, periods: Periods | None, steps: Array) -> tuple[Scale, Seasons]:
    """Fit the seasons as added, then as multiplied if the series is positive, and keep the likelier."""
    values, size = readings.values, readings.gaps.size
    is_inside = inside(size, values)
    plain = Scale.plain(values, size)
    levels = jnp.where(is_inside, values, values[0]) + readings.offset
    may_take_logs = (
        readings.valid & (levels.min() > 0) & (levels.max() > _LEAST_RATIO_FOR_LOGS * levels.min())
    )

    def attempt(takes_logs: Array, best: tuple[Array, Scale, Seasons]) -> tuple[Array, Scale, Seasons]:
        scale = plain._replace(ratio_base=takes_logs * (plain.centre + readings.offset))
        z = jnp.where(is_inside, scale.apply(values), 0)
        seasons = best[2]
        if periods is not None:
            seasons = fit_seasons(z - _in_steps_of(scale, steps), readings.time, size, periods)
        deviance = scale.deviance(z - seasons.values, seasons.values, size)
        deviance += takes_logs * LOG_EVIDENCE + 2 * seasons.num_parameters
        is_better = (takes_logs == 0) | (deviance < best[0])
        return jax.tree.map(lambda new, old: jnp.where(is_better, new, old), (deviance, scale, seasons), best)

    start = jnp.zeros_like(plain.unit), plain, Seasons.none(values, periods)
    _, scale, seasons = lax.fori_loop(0, 1 + may_take_logs.astype("int32"), attempt, start)
    # A multiplied season's factors must average 1, so that the level is the series' mean.
    log_mean = jnp.log(mean_where(jnp.exp(scale.log_ratio(seasons.values)), is_inside))
    return scale, seasons._replace(
        values=seasons.values - log_mean * scale.ratio_base / scale.unit * is_inside
    )


def _in_steps_of(scale: Scale, steps: Array) -> Array:
    before, after = scale.apply(steps)
    return running_sums(after - before)
