"""Steps that several channels share. Each channel keeps its own noise, seasons, drift and holes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcp.detection.fitting import Channel, as_deviance
from jaxcp.detection.noises import degrees_of_freedom, points_of
from jaxcp.detection.prices import step_price
from jaxcp.detection.rows import onto_points, onto_rows
from jaxcp.detection.search import Offers, search
from jaxcp.detection.smoother import Kind, smooth
from jaxcp.detection.stretches import earlier

_MOST_MOVE = 4  # in noise sds, so that one shared step does not make channels look alike
_LIKENESS_BY_CHANCE = 1.5  # over the number of points, for each pair; the moves of noise are correlated
_SAME_BEND = 0.02  # of the rows; channels that bend within it bend together


class Pooling(NamedTuple):
    """How the channels' gains add up to one verdict."""

    sparse_price: Array
    dense_price: Array
    likeness: Array  # how many channels count as one

    @classmethod
    def of(cls, channels: Channel, alpha: Array, is_independent: bool) -> "Pooling":
        """Half of `alpha` goes to a large step in any one channel, and half to small ones in many."""
        count, size = channels.readings.valid.sum(dtype=alpha.dtype).clip(1), channels.series.size.max()
        price = step_price(size, alpha / 2, is_independent)
        sparse_price = step_price(size, alpha / 2 / count, is_independent)
        return cls(sparse_price, _as_likelihood_ratio(price), _likeness(channels))

    def worth(self, gains: Array) -> Array:
        """From gains `[channels, ...]`, which are chi-squared on noise and 0 if unknown, to their excess."""
        count = (gains > 0).sum(0, gains.dtype).clip(1)
        dense = (count / self.likeness).clip(1) * _as_likelihood_ratio(gains.sum(0) / count)
        return jnp.maximum(gains.max(0) - self.sparse_price, dense - self.dense_price)


def _as_likelihood_ratio(mean_gain: Array) -> Array:
    """Twice the log likelihood ratio, for each chi-squared variable, that their mean is above 1."""
    return mean_gain.clip(1) - 1 - jnp.log(mean_gain.clip(1))


def _likeness(channels: Channel) -> Array:
    """How many channels move with the one that has most companions, itself included."""

    def moves(channel: Channel) -> Array:
        series, readings = channel.series, channel.readings
        steps = ((series.calm - earlier(series.calm)) / series.sd).at[0].set(0)
        return jnp.where(readings.valid, readings.gaps.unpack(steps.clip(-_MOST_MOVE, _MOST_MOVE), 0), 0)

    steps = jax.vmap(moves)(channels)
    products = jnp.matmul(steps, steps.T, precision="highest")
    squares = jnp.where(jnp.diag(products) > 0, jnp.diag(products), 1)
    squared_correlations = products**2 / squares / squares[:, None]
    by_chance = _LIKENESS_BY_CHANCE * (len(steps) - 1) / channels.series.size.max().clip(1)
    return (squared_correlations.sum(0).max() - by_chance).clip(1)


def shared_changes(channels: Channel, pooling: Pooling) -> tuple[Array, Array]:
    """Each channel's packed kinds, with shared steps for its own; and the rows of all changes to report."""
    gaps, valid, choices = channels.readings.gaps, channels.readings.valid, channels.choice
    is_step = channels.is_visible & (choices.kinds == Kind.STEP)
    own_kinds = jnp.where(is_step, Kind.NONE, choices.kinds)
    is_observed = (gaps.observed & valid[:, None]).any(0)
    points = jax.vmap(points_of)(channels.series, choices.noise)
    freedom = degrees_of_freedom(channels.series)

    def with_steps(steps: Array) -> Array:
        shared = jax.vmap(onto_points, (0, None))(gaps, steps)
        return jnp.where(own_kinds == Kind.NONE, shared, own_kinds)

    def make_offers(steps: Array, last_variances: Array) -> Offers:
        fits = jax.vmap(smooth)(points, with_steps(steps[:, 0])[..., None], choices.has_slope)
        gains = as_deviance(fits.step_gain, last_variances[:, None, None], freedom[:, None, None])
        worth = pooling.worth(jnp.where(valid[:, None, None], jax.vmap(onto_rows)(gaps, gains), 0))
        squares = fits.squares[:, 0]
        price = pooling.sparse_price + valid.sum() - 1  # each further channel gains 1 by chance
        cost = jnp.where(valid, freedom * jnp.log(squares), 0).sum() + price * (steps != Kind.NONE).sum()
        kind = jnp.full_like(steps, Kind.STEP)
        worth = jnp.where(is_observed[:, None], worth, 0)
        return Offers(cost[None], squares / freedom, worth, kind, pulse_worth=jnp.zeros_like(worth))

    size = len(is_observed) - jnp.argmax(is_observed[::-1]).astype("int32")
    min_size = jnp.where(valid, channels.series.min_size, size).min()
    none = jnp.zeros_like(own_kinds[0, :, None])
    steps = search(make_offers, none, channels.fit.variance, size, min_size).kinds[:, 0]
    is_bend = jax.vmap(lambda own, flags: own.unpack(flags, False))(gaps, channels.is_visible & ~is_step)
    is_shared = steps != Kind.NONE
    return with_steps(steps), is_shared | _distinct(is_bend, channels.has_slight_changes, is_shared, size)


def _distinct(is_bend: Array, is_curved: Array, is_step: Array, size: Array) -> Array:
    """The first of each cluster of the channels' bends, unless a step stands for it.

    The bends of a channel that curves throughout only outline its drift, so alone they are no event of the table.
    """
    row = jnp.arange(len(is_step), dtype="int32")
    reach = (_SAME_BEND * size).astype("int32").clip(2)
    low, high = (row - reach).clip(0), (row + reach + 1).clip(max=len(row))

    def count(marks: Array, start: Array, stop: Array) -> Array:
        num_before = jnp.pad(jnp.cumsum(marks, dtype="int32"), (1, 0))
        return num_before[stop] - num_before[start]

    is_alone = count(is_bend.sum(0), low, high) == 1
    is_event = (is_bend & ~(is_curved[:, None] & is_alone)).any(0)
    return is_event & (count(is_event, low, row) == 0) & (count(is_step, low, high) == 0)
