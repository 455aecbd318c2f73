"""Where a packed series' reference and its recent points begin."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcp.detection.fitting import Channel
from jaxcp.detection.preparing import FEWEST_POINTS, Prepared
from jaxcp.detection.smoother import Kind, is_change
from jaxcp.detection.spread import find_spread

FEWEST_BEFORE = 5  # points before a shift; a shorter reference takes in the first recent ones
_LOCATION_DROP = 6.0  # in -2 log likelihood; a time that fits within this could be the change's


class Reference(NamedTuple):
    """Places among the packed points."""

    start: Array
    noise_start: Array  # the noise is measured from here, which may be before earlier changes of level
    stop: Array  # the first point at which a shift may start
    kinds: Array  # the changes before it
    is_short: Array

    def measures_noise(self) -> Array:
        """Which points do."""
        index = jnp.arange(len(self.kinds))
        return (index >= self.noise_start) & (index < self.stop)


def with_earlier_spread(channel: Channel, first_recent: Array) -> Prepared:
    """The series with its noise measured before the recent points, since a shift among them looks like noise.

    It is larger from then on only if it has been so for more points than a spike or two could account for.
    """
    series = channel.series
    index, size = jnp.arange(len(series.sd), dtype="int32"), first_recent.clip(FEWEST_BEFORE)
    spread = find_spread(series.roughness, size, series.least_sd)
    sd = spread.sd[jnp.minimum(index, size - 1)] / jnp.sqrt(channel.readings.weights)
    is_late = (index > size - FEWEST_POINTS) & (index <= series.size - FEWEST_POINTS)
    late_start = jnp.where(series.is_spread_change & is_late, index, len(index)).min()
    sd = jnp.maximum(sd, jnp.where(index >= late_start, series.sd, series.least_sd))
    return series._replace(sd=sd, is_spread_change=spread.is_change & (index <= size - FEWEST_POINTS))


def reference_of(
    channel: Channel, series: Prepared, first: Array, first_recent: Array, is_since_change: Array
) -> Reference:
    """The points from `first` to `first_recent`; or with `is_since_change`, from the last earlier change."""
    index = jnp.arange(len(channel.is_visible), dtype="int32")

    def last_of(is_marked: Array) -> Array:
        return jnp.where(is_marked, index, 0).max()

    is_earlier = index < first_recent
    latest = last_of(is_change(channel.choice.kinds) & is_earlier)
    evidence = channel.fit.evidence[:, (channel.fit.parity[latest] - 1).clip(0)]
    may_be_recent = evidence[first_recent] > evidence[latest] - _LOCATION_DROP
    is_earlier &= ~(may_be_recent & (index == latest))

    spread_start = last_of(series.is_spread_change)
    last_change = jnp.maximum(last_of(channel.is_visible & is_earlier), spread_start)
    start = jnp.where(is_since_change, last_change, first)
    noise_start = jnp.where(is_since_change, spread_start, jnp.maximum(first, spread_start))

    kinds = jnp.where(is_earlier & is_since_change, channel.choice.kinds, Kind.NONE)
    kinds = jnp.where((index == start) & ~is_change(kinds), Kind.STEP, kinds)
    is_short = (first_recent - noise_start < FEWEST_POINTS) | (first_recent - start < FEWEST_BEFORE)
    return Reference(
        start, noise_start, jnp.maximum(first_recent, noise_start + FEWEST_BEFORE), kinds, is_short
    )
