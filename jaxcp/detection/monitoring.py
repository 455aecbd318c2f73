"""Have one series' latest points left its reference?"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcp.base.gaps import Gaps
from jaxcp.detection.deciding import SMALLEST_P_VALUE, Verdict
from jaxcp.detection.fitting import Channel, fit_channel
from jaxcp.detection.medians import mean_where
from jaxcp.detection.preparing import Prepared, Series, read
from jaxcp.detection.references import Reference, reference_of, with_earlier_spread
from jaxcp.detection.seasons import Periods
from jaxcp.detection.shifts import Shifts, shifts_of
from jaxcp.detection.stretches import earlier, running

_EARLIER_ALPHA = 0.05  # for the changes before the recent points
_FINEST_SHARE = 0.01  # of its level; the resolution of a reference that has never moved
_AS_GOOD_AS_ZERO = 1e-3  # a level, in noise sds
_LEAST_SHARE_AWAY = 0.5  # of a step; if less of it leads away from the reference, it is a return


class Request(NamedTuple):
    """The options of `recent_change`, as floats."""

    recent: Array
    reference: Array
    is_since_change: Array
    sign: Array  # of the shifts that count, or 0 for both
    min_change: Array
    alpha: Array


class RecentChange(NamedTuple):
    """What `recent_change` decided. The shift is the likeliest one that counts, whatever the verdict."""

    verdict: Array
    """`Verdict.CHANGE` or `NO_CHANGE`; or `INCONCLUSIVE` if nothing shows, but the reference is too short."""
    p_value: Array
    """It is at least 1e-12, and 1 if no shift has the direction and size that count."""
    valid: Array
    location: Array
    """The first point of the shift; -1 if no point is left to judge."""
    size: Array
    """The mean from there on, less `level`."""
    relative_size: Array
    """`size` over the magnitude of `level`; NaN where that is zero."""
    size_in_sds: Array
    reference_start: Array
    recent_start: Array
    """The reference is `y[reference_start:recent_start]`."""
    level: Array
    """The reference's mean, without the season. For a trend or a drift, where that would have led."""
    sd: Array
    """Of the reference's noise."""
    season: Array
    """`[..., n]`, in the data's units."""
    periods: Array
    """`[..., k]`, the seasons' periods, followed by zeros."""


def judge(given: Series, periods: Periods | None, request: Request) -> RecentChange:
    """The model of `find_changes` gives the seasons, the noise's size and the earlier changes."""
    readings = read(given, periods)
    channel = fit_channel(
        readings, periods, jnp.full_like(request.alpha, _EARLIER_ALPHA), is_independent=False
    )
    gaps, valid = readings.gaps, readings.valid
    # A held value counts each time that it is given, though it is one reading.
    rows = Gaps.of(jnp.where((given.weights == 0) | readings.is_fill, jnp.nan, given.values))

    def place_of_last(count: Array) -> Array:
        return gaps.rank[rows.index_of((rows.size - count.clip(max=len(rows.rank)).astype("int32")).clip(0))]

    first, first_recent = place_of_last(request.recent + request.reference), place_of_last(request.recent)
    series = with_earlier_spread(channel, first_recent)
    reference = reference_of(channel, series, first, first_recent, request.is_since_change > 0)
    values = _with_last_spikes(series)
    shifts = shifts_of(series, values, reference, _resolution(channel, reference))

    # Levels are measured from the centre until the end, so that sizes keep their digits.
    centre, scale = series.scale.centre, series.scale._replace(centre=jnp.zeros_like(series.scale.centre))
    series = series._replace(scale=scale)
    level, size = _levels_and_sizes(series, values, readings.weights, reference, shifts)
    magnitude = abs(level + centre + readings.offset)
    is_away = (scale.apply(level + size) - scale.apply(level)) / shifts.size >= _LEAST_SHARE_AWAY
    is_recent = shifts.chance < jnp.inf
    counts = is_recent & is_away & (request.sign * size >= 0) & (abs(size) >= request.min_change * magnitude)

    num_sides = jnp.where(request.sign == 0, 2, 1).astype(size.dtype)
    p_value = -jnp.expm1(-num_sides * jnp.where(counts, shifts.chance, jnp.inf).min())
    start = jnp.where(jnp.where(counts.any(), counts, is_recent), shifts.gain, -1).argmax()
    size, level = jnp.where(is_recent.any(), size[start], 0), level[start]
    usual = scale.apply(level)
    sd = shifts.sd * scale.slope(usual)
    season = scale.undo(values + series.seasons.values) - scale.undo(values)
    verdict = jnp.select(
        [~valid, p_value <= request.alpha, reference.is_short],
        [Verdict.INVALID, Verdict.CHANGE, Verdict.INCONCLUSIVE],
        Verdict.NO_CHANGE,
    )

    def number(value: Array) -> Array:
        return jnp.where(valid, value, jnp.nan)

    def row(place: Array) -> Array:
        return jnp.where(valid, jnp.minimum(gaps.index_of(place), rows.index_of(rows.size - 1) + 1), -1)

    return RecentChange(
        verdict=verdict.astype("int32"),
        p_value=number(p_value.clip(SMALLEST_P_VALUE)),
        valid=valid,
        location=jnp.where(is_recent.any(), row(start), -1),
        size=number(size),
        relative_size=number(
            jnp.where(magnitude[start] > _AS_GOOD_AS_ZERO * sd, size / magnitude[start], jnp.nan)
        ),
        size_in_sds=number(size / sd),
        reference_start=row(reference.start),
        recent_start=row(reference.stop),
        level=number(level + centre),
        sd=number(sd),
        season=number(jnp.where(rows.observed, gaps.unpack_holding(season, jnp.nan), jnp.nan)),
        periods=number(series.seasons.periods),
    )


def _with_last_spikes(series: Prepared) -> Array:
    """A spike that the series has not come back from may be the start of a shift."""
    index, last = jnp.arange(len(series.calm), dtype="int32"), series.size - 1
    side = jnp.sign(series.adjusted - series.calm)
    last_other = jnp.where((index <= last) & (side != side[last]), index, -1).max()
    return jnp.where(index > last_other, series.adjusted, series.calm)


def _resolution(channel: Channel, reference: Reference) -> Array:
    """The least move that the series can make, on the scale on which it is fitted.

    It is the least that it has made. But if the reference never moved, that is the very move being judged.
    """
    readings, scale = channel.readings, channel.series.scale
    index = jnp.arange(len(readings.values), dtype="int32")
    is_inside = index < readings.gaps.size
    moves = jnp.where(is_inside & (index > 0), abs(readings.values - earlier(readings.values)), 0)
    least_move = jnp.where(moves > 0, moves, jnp.inf).min()

    has_moved = ((moves > 0) & (index > reference.start) & (index < reference.stop)).any()
    last = readings.values[reference.stop - 1]
    are_counts = jnp.where(is_inside, readings.values + readings.offset % 1, 0) % 1 == 0
    finest = jnp.maximum(are_counts.all().astype(last.dtype), _FINEST_SHARE * abs(last + readings.offset))
    resolution = jnp.where(has_moved | (finest == 0), least_move, jnp.minimum(least_move, finest))
    return resolution / scale.slope(scale.apply(last))


def _levels_and_sizes(
    series: Prepared, values: Array, weights: Array, reference: Reference, shifts: Shifts
) -> tuple[Array, Array]:
    """For each start, the level that is left and the mean distance from it, in the data's units."""
    index, undo = jnp.arange(len(values), dtype="int32"), series.scale.undo
    plain = jnp.where(series.is_outlier, values, series.adjusted)
    terms = jnp.stack([jnp.ones_like(plain), plain, undo(plain)], 1) * weights[:, None]
    terms = jnp.where((index < series.size)[:, None], terms, 0)
    weight, total, total_undone = running(jnp.add, terms, jnp.zeros(len(index), bool), reverse=True).T

    reference_weight, _, reference_total = mean_where(
        terms, ((index >= reference.start) & (index < reference.stop))[:, None]
    )
    level = jnp.where(
        shifts.is_moving, undo(total / weight - shifts.size), reference_total / reference_weight
    )
    return level, total_undone / weight - level
