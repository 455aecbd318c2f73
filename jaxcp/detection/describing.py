"""One channel's fit in the data's own units, by row."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcp.detection import incidents
from jaxcp.detection.fitting import Channel
from jaxcp.detection.medians import mean_where
from jaxcp.detection.noises import degrees_of_freedom, unit_of
from jaxcp.detection.rows import onto_points, onto_rows
from jaxcp.detection.stretches import earlier, moving_means, over_stretch, running_sums
from jaxcp.single.ar1 import inside

_NORMAL_95, _NORMAL_80 = 1.96, 0.84  # two-sided, and one-sided
_SMALL_SAMPLE_WIDENING = 3  # over the root of the degrees of freedom, since the noise is estimated too
_HIGHEST_WIDENING_PHI = 0.9
_SD_OF_MEAN_SIZE = 1.25
_MOST_MISSABLE_SHARE = 0.95  # of a series' range
_FEWEST_INDEPENDENT = 1.5  # points that the series must be worth
_LEAST_SD = 1e-9  # in typical moves, so that sizes can be divided by the sd of a perfect fit
_STANDS_OUT = 4  # sds from the level
_BASELINE_WINDOWS = 6  # in a series; an incident is a departure from a drift's mean over one of them


class Description(NamedTuple):
    """`Changes` explains these fields."""

    fitted: Array
    season: Array
    size: Array
    size_low: Array
    size_high: Array
    incident: Array
    is_spread_change: Array
    is_outlier: Array
    is_too_early: Array
    periods: Array
    is_multiplied: Array
    phi: Array
    sd: Array
    missable_size: Array


def describe(channel: Channel, is_given: Array, is_change: Array, price: Array) -> tuple[Description, Array]:
    """The description, and whether the series is too short or too smooth to show that nothing changed.

    `is_change` marks the rows of the changes that are reported, each of which had to gain `price`.
    """
    # Levels are measured from the centre until the end, so that sizes keep their digits.
    centre = channel.series.scale.centre
    series = channel.series._replace(scale=channel.series.scale._replace(centre=0 * centre))
    channel = channel._replace(series=series)
    readings, fit = channel.readings, channel.fit
    gaps, scale, level = readings.gaps, series.scale, fit.level.level
    is_inside = inside(series.size, level)
    is_plain = is_inside & ~series.is_outlier
    adjusted = scale.undo(series.adjusted)
    fitted = _fitted(channel, adjusted, is_plain)
    season = scale.undo(level + series.seasons.values) - scale.undo(level)

    residual, residual_sd = _standardised(channel, level)
    phi = (residual * earlier(residual)).sum() / (residual**2).sum().clip(1)
    jump = jnp.where(onto_points(gaps, is_change), fit.level.jump, 0)
    size, margin = _sizes(channel, fitted, jump, phi)

    freedom = degrees_of_freedom(series)
    least_z_score = jnp.sqrt(freedom * jnp.expm1(price / freedom)) + _NORMAL_80
    missable = least_z_score * _standard_error(channel, jnp.where(is_inside, fit.information, 0).max())
    incident = _incident(channel, fitted, jump)
    # A drift may follow every point, and leave no residuals to measure.
    noise = jnp.where(channel.choice.noise.phi == 1, series.sd * scale.slope(level), adjusted - fitted)
    last = series.size - 1
    stands_out = abs(series.adjusted - level)[last] > _STANDS_OUT * residual_sd[last]

    def by_row(values: Array) -> Array:
        """A held value shares its first reading's entry."""
        return jnp.where(is_given & ~readings.is_fill, gaps.unpack_holding(values, jnp.nan), jnp.nan)

    def at_changes(values: Array) -> Array:
        return jnp.where(is_change, onto_rows(gaps, values), 0)

    description = Description(
        fitted=by_row(centre + fitted),
        season=by_row(jnp.where(series.seasons.values != 0, season, 0)),
        size=at_changes(size),
        size_low=at_changes(size - margin),
        size_high=at_changes(size + margin),
        incident=by_row(incident),
        is_spread_change=gaps.unpack(series.is_spread_change, False),
        is_outlier=gaps.unpack(series.is_outlier & jnp.isnan(incident), False) | readings.is_fill,
        is_too_early=series.is_outlier[last] | (stands_out & (channel.choice.noise.phi < 1)),
        periods=series.seasons.periods,
        is_multiplied=scale.ratio_base > 0,
        phi=phi,
        sd=scale.unit * jnp.sqrt(mean_where((noise / scale.unit) ** 2, is_plain)).clip(_LEAST_SD),
        missable_size=missable * mean_where(scale.slope(level), is_inside),
    )
    extent = jnp.ptp(jnp.where(is_inside, series.calm, series.calm[0]))
    num_independent = series.size * (1 - phi) / (1 + phi)
    return description, (missable > _MOST_MISSABLE_SHARE * extent) | (num_independent < _FEWEST_INDEPENDENT)


def _fitted(channel: Channel, adjusted: Array, is_plain: Array) -> Array:
    """Spikes were pulled in for the search. This moves each segment to the mean that a user would compute."""
    scale, (level, jump) = channel.series.scale, channel.fit.level
    fitted, units = scale.undo(level), scale.slope(level)
    terms = jnp.stack([adjusted - fitted, units], 1) * channel.readings.weights[:, None]
    total_miss, total_units = over_stretch(jnp.add, jnp.where(is_plain[:, None], terms, 0), jump != 0).T
    return fitted + units * jnp.where(total_units > 0, total_miss / total_units, 0)


def _standardised(channel: Channel, level: Array) -> tuple[Array, Array]:
    """The residuals about `level` in their own sds, and those sds."""
    series = channel.series
    is_inside = inside(series.size, level)
    residual = jnp.where(is_inside, series.calm - level, 0)
    sd = series.sd * _SD_OF_MEAN_SIZE * mean_where(abs(residual) / series.sd, is_inside) + 2 * series.least_sd
    return residual / sd, sd


def _standard_error(channel: Channel, information: Array) -> Array:
    return unit_of(channel.series) * jnp.sqrt(channel.fit.variance / information)


def _sizes(channel: Channel, fitted: Array, jump: Array, phi: Array) -> tuple[Array, Array]:
    """Each step's size, and half the width of its 95% interval."""
    series, level = channel.series, channel.fit.level.level
    move_without_step = series.scale.undo(level - jump) - earlier(series.scale.undo(level))
    size = fitted - earlier(fitted) - move_without_step
    widening = _SMALL_SAMPLE_WIDENING / jnp.sqrt(degrees_of_freedom(series))
    z_score = _NORMAL_95 + widening / (1 - phi.clip(0, _HIGHEST_WIDENING_PHI))
    units = jnp.maximum(series.scale.slope(level), series.scale.slope(level - jump))
    margin = z_score * _standard_error(channel, channel.fit.information) * units
    return jnp.where(jump != 0, size, 0), jnp.where(jump != 0, margin, 0)


def _incident(channel: Channel, fitted: Array, jump: Array) -> Array:
    """Within an incident, the distance from the level that it left; elsewhere NaN."""
    series, level = channel.series, channel.fit.level.level
    steps = running_sums(jump)
    wandering = steps + moving_means(level - steps, series.size // _BASELINE_WINDOWS, series.size)
    baseline = jnp.where(channel.wanders, wandering, level)
    away = incidents.between_steps(jump, series.size)
    is_away = (away != 0) | incidents.in_excursion(_standardised(channel, baseline)[0], series.size)
    undo, season = series.scale.undo, series.seasons.values
    expected = undo(baseline - away + season) + fitted - undo(level)
    return jnp.where(is_away, undo(series.calm + season) - expected, jnp.nan)
