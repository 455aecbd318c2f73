"""The whole analysis of one series, or of one table's channels together."""

import enum
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxcp.backend.batching import map_series
from jaxcp.base.arrays import num_rows
from jaxcp.detection.describing import describe
from jaxcp.detection.fitting import EVEN, ODD, Channel, fit_channel, parity_of, refit
from jaxcp.detection.joint import Pooling, shared_changes
from jaxcp.detection.preparing import Series, read
from jaxcp.detection.prices import p_value_of, step_price
from jaxcp.detection.rows import onto_points, onto_rows
from jaxcp.detection.seasons import Periods
from jaxcp.detection.stretches import over_stretch, running

Rows = TypeVar("Rows")
Result = TypeVar("Result")

SMALLEST_P_VALUE = 1e-12
_LOCATION_DROP = 8.5  # 7.35 gives 95% for a known noise (Siegmund, 1988); the rest allows for estimating it
_JUST_ABOVE = 1.001
_CHANCE_OF_NAMING_FALSELY = 0.05


class Verdict(enum.IntEnum):
    """The codes in `Changes.verdict`."""

    INVALID = -1
    NO_CHANGE = 0
    CHANGE = 1
    TREND = 2
    DRIFT = 3
    INCONCLUSIVE = 4


class Changes(NamedTuple):
    """What `find_changes` decided. With `channels=True`, the fields from `fitted` on have a channel axis."""

    verdict: Array
    """A `Verdict`."""
    p_value: Array
    """For no change, trend or drift. It is at least 1e-12."""
    valid: Array
    is_change: Array
    """`[..., n]`, the first point after each abrupt change of level or slope."""
    earliest: Array
    latest: Array
    """`[..., n]`: at each change, the ends of a 95% interval for its index; elsewhere -1."""
    fitted: Array
    """`[..., n]`, the level with its slopes and drift, but without the season."""
    season: Array
    """`[..., n]`, in the data's units even if it is multiplied, so that `y - fitted - season` is the noise."""
    size: Array
    size_low: Array
    size_high: Array
    """`[..., n]`: at each change, the jump of the level and its 95% interval; elsewhere 0."""
    moved: Array
    """`[..., n]`: at each change, whether this channel took part."""
    incident: Array
    """`[..., n]`: within an incident, the distance from the level that it left; elsewhere NaN."""
    is_spread_change: Array
    is_outlier: Array
    """`[..., n]`, lone spikes and fill values."""
    is_too_early: Array
    """Whether the last point stands out, so that a change may have just begun."""
    periods: Array
    """`[..., k]`, the seasons' periods, followed by zeros."""
    is_multiplied: Array
    """Whether the noise and any season grow with the level."""
    has_slope: Array
    has_drift: Array
    phi: Array
    sd: Array
    """The lag-one correlation and the sd of the noise."""
    missable_size: Array
    """A step of this size in the middle would be found four times in five."""


CHANNEL_FIELDS = Changes._fields[Changes._fields.index("fitted") :]


class _Shared(NamedTuple):
    """What the channels have in common, by row."""

    is_change: Array
    parity: Array
    evidence: Array  # [channels, n, 2]
    p_value: Array


def decide(series: Series, periods: Periods | None, alpha: Array, is_independent: bool) -> Changes:
    """The leaves of `series` start with the channels' axis."""
    num_channels = num_rows(series)
    own_alpha = alpha if num_channels == 1 else alpha / (2 * num_channels)
    channels = _each(lambda own: fit_channel(read(own, periods), periods, own_alpha, is_independent), series)
    valid = channels.readings.valid
    has_drift = valid & channels.wanders
    has_slope = valid & channels.choice.has_slope
    if num_channels == 1:
        shared = _alone(channels)
    else:
        channels, shared = _together(channels, alpha, own_alpha, is_independent)

    price = step_price(channels.series.size.max(), own_alpha, is_independent)
    is_given = series.values == series.values
    found, are_blind = _each(lambda own: describe(*own, shared.is_change, price), (channels, is_given))
    found = jax.tree.map(lambda field: _blanked(field, valid), found)

    # Slight bends and a slope are a curve, which is no steady trend.
    is_trend = has_slope & ~channels.has_slight_changes
    is_blind = (~valid | are_blind).all()
    verdict = jnp.select(
        [
            ~valid.any(),
            shared.is_change.any(),
            is_trend.any(),
            has_drift.any(),
            is_blind | found.is_too_early.any(),
        ],
        [Verdict.INVALID, Verdict.CHANGE, Verdict.TREND, Verdict.DRIFT, Verdict.INCONCLUSIVE],
        Verdict.NO_CHANGE,
    )
    # A joint p-value is approximate, and must not contradict the verdict.
    has_moved = shared.is_change.any() | (has_slope | has_drift).any()
    p_value = jnp.where(has_moved, shared.p_value.clip(max=alpha), shared.p_value.clip(_JUST_ABOVE * alpha))
    earliest, latest = _intervals(shared)
    return Changes(
        verdict=verdict.astype("int32"),
        p_value=jnp.where(valid.any(), p_value.clip(SMALLEST_P_VALUE, 1), jnp.nan),
        valid=valid.any(),
        is_change=shared.is_change,
        earliest=earliest,
        latest=latest,
        moved=_moved(shared),
        has_slope=has_slope,
        has_drift=has_drift,
        **found._asdict(),
    )


def _each(function: Callable[[Rows], Result], channels: Rows) -> Result:
    if num_rows(channels) > 1:
        return map_series(function, channels, has_own_loops=True)
    return jax.tree.map(lambda leaf: leaf[None], function(jax.tree.map(lambda leaf: leaf[0], channels)))


def _blanked(field: Array, valid: Array) -> Array:
    blank = False if field.dtype == bool else jnp.nan
    return jnp.where(valid.reshape(-1, *[1] * (field.ndim - 1)), field, blank)


def _evidence_by_row(channels: Channel) -> Array:
    evidence = jax.vmap(onto_rows)(channels.readings.gaps, channels.fit.evidence)
    return jnp.where(channels.readings.valid[:, None, None], evidence, 0)


def _alone(channels: Channel) -> _Shared:
    only = jax.tree.map(lambda leaf: leaf[0], channels)
    unpack = only.readings.gaps.unpack
    is_change, parity = unpack(only.is_visible, False), unpack(only.fit.parity, 0)
    return _Shared(is_change, parity, _evidence_by_row(channels), only.choice.p_value)


def _together(
    channels: Channel, alpha: Array, own_alpha: Array, is_independent: bool
) -> tuple[Channel, _Shared]:
    """Search for shared steps, and fit each channel again with them."""
    pooling = Pooling.of(channels, alpha, is_independent)
    kinds, is_change = shared_changes(channels, pooling)
    parity = parity_of(is_change)

    def refitted(own: Channel) -> Channel:
        return own._replace(fit=refit(own.series, own.choice, onto_points(own.readings.gaps, parity)))

    channels = _each(refitted, channels._replace(choice=channels.choice._replace(kinds=kinds)))
    evidence = _evidence_by_row(channels)
    of_any_one = jnp.where(channels.readings.valid, channels.choice.p_value, 1).min() * alpha / own_alpha
    of_shared_step = p_value_of(pooling.worth(evidence).max(), alpha)
    return channels, _Shared(is_change, parity, evidence, jnp.minimum(of_any_one, of_shared_step))


def _moved(shared: _Shared) -> Array:
    """At each change, the channels whose own evidence is clear, and at least the one with most."""
    evidence = jnp.where(shared.parity == ODD, shared.evidence[..., 0], shared.evidence[..., 1])
    is_clear = evidence > 2 * jnp.log(len(evidence) / _CHANCE_OF_NAMING_FALSELY)
    is_leading = jnp.arange(len(evidence))[:, None] == evidence.argmax(0)
    return shared.is_change & (is_clear | is_leading)


def _intervals(shared: _Shared) -> tuple[Array, Array]:
    """The first and last row between a change's neighbours where its profile likelihood is near its own."""
    evidence, parity = shared.evidence.sum(0), shared.parity[:, None]
    row = jnp.arange(len(parity), dtype="int32")[:, None]
    is_dropped = parity == jnp.array([ODD, EVEN])
    starts = (parity > 0) & ~is_dropped
    peak = over_stretch(jnp.maximum, jnp.where(is_dropped, evidence, 0), starts)
    is_plausible = is_dropped | ((evidence >= peak - _LOCATION_DROP) & (evidence > 0) & ~starts)
    earliest = running(jnp.minimum, jnp.where(is_plausible, row, len(row)), starts)
    latest = running(jnp.maximum, jnp.where(is_plausible, row, 0), starts, reverse=True)

    def at_changes(rows: Array) -> Array:
        return jnp.where(shared.is_change, jnp.where(shared.parity == ODD, rows[:, 0], rows[:, 1]), -1)

    return at_changes(earliest), at_changes(latest)
