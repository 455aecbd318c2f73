"""Test a shift that starts at each recent point of a packed series, and lasts to its end.

Under a known noise, the score of a step is a weighted sum of the surprises from its start on, and independent of
the points before. So those points can weigh the noises, and the p-values are averaged by their weights. Surprises
are capped, so that heavy tails can't fake a shift. That hides one huge jump, which has a test of its own.
Simulation chose the constants.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcp.detection.medians import mean_where
from jaxcp.detection.noises import Noise, degrees_of_freedom, noise_table, points_of, unit_of
from jaxcp.detection.preparing import Prepared
from jaxcp.detection.references import Reference
from jaxcp.detection.smoother import Filtered, Kind, Points, bends, filter_forwards, smooth_back
from jaxcp.detection.stretches import earlier, running_sums
from jaxcp.detection.tails import Sample, Shape, capped_shape, far_tail, skewed_deviance, student_tail

_CAP = 3.0  # on a surprise, in sds
_SLOPE_PRICE = 2.0  # over log n, in -2 log likelihood
_MOST_TELLING_POINTS = 150  # more would single out one noise of the table, though the truth lies between them
_STARTS_POWER = 0.8  # neighbouring starts are alike, so n of them count as n to this power
_LASTING_FACTOR, _JUMP_FACTOR = 1.4, 1.25  # on the chances of the two tests, for trying both
_KURTOSIS_OF_T = 6  # over its degrees of freedom, if they are many
_JUMPS_INDEX = 3  # of the tail by which jumps at different times are counted


class Shifts(NamedTuple):
    """For each start. Sizes are on the scale on which the series is fitted."""

    chance: Array  # of so clear a shift in that direction, at any of the starts
    size: Array
    gain: Array  # in squares, without the cap
    sd: Array  # of the reference's noise
    is_moving: Array  # whether the reference has a trend or a drift


class _Past(NamedTuple):
    """What the points before each time say of each noise: `[n, noises]`."""

    variance: Array
    freedom: Array
    posterior: Array


def shifts_of(series: Prepared, values: Array, reference: Reference, resolution: Array) -> Shifts:
    """`values` are the calm ones, but for any spikes at the end. `resolution` is the least move they can make."""
    table = noise_table(is_independent=False)
    noise = Noise(*jnp.asarray(np.tile(table, (2, 1)), values.dtype).T)
    has_slope = jnp.arange(2 * len(table)) >= len(table)
    index, unit = jnp.arange(len(values), dtype="int32"), unit_of(series)
    is_recent = (index >= reference.stop) & (index < series.size)
    # A slope from before the points that measure the noise is no part of the reference.
    is_cut = (index == reference.noise_start)[:, None] & has_slope
    kinds = jnp.where(is_cut, Kind.BREAK, reference.kinds[:, None])
    points, filtered = filter_forwards(points_of(series._replace(calm=values), noise), kinds, has_slope)
    least_move = resolution / series.sd[reference.stop - 1]
    past = _past(series, filtered, reference, noise.price, has_slope, least_move)
    sds = jnp.sqrt(past.variance[reference.stop])

    # The likeliest noise gives the sizes, and a sample of the surprises with their spikes.
    best = past.posterior[reference.stop].argmax()
    own_points, own = jax.tree.map(
        lambda field: jnp.broadcast_to(field, kinds.shape)[:, best, None], (points, filtered)
    )
    fit = smooth_back(own_points, own)
    information, surprise, precision = fit.step_information[:, 0], own.surprise[:, 0], own.precision[:, 0]
    size, in_sds = fit.step_score[:, 0] / information, jnp.sqrt(precision) / sds[best]
    # The fit makes light of an outsize shock, which is just what tells of the tails.
    usual_in_sds = jnp.where(reference.kinds == Kind.PULSE, earlier(in_sds), in_sds)
    sample = Sample(
        values=(surprise + (series.adjusted - values) / unit) * usual_in_sds,
        is_counted=reference.measures_noise() & (precision > 0),
        grain=least_move / sds[best],
    )

    side = jnp.sign(size)
    lasting = _lasting(
        points, filtered, past, _CAP * sds + least_move, side, capped_shape(sample, side, _CAP)
    )
    num_starts = is_recent.sum(dtype=values.dtype) ** _STARTS_POWER
    # All the points before a jump show how far the noise goes.
    likeliest = jnp.where(is_recent, fit.step_gain[:, 0], -1).argmax()
    sample = sample._replace(is_counted=sample.is_counted | (is_recent & (index < likeliest)))
    # A jump counts as far as the series has stayed there. In a drift any jump stays, so each start is a test.
    sudden = far_tail(surprise.clip(size.clip(max=0), size.clip(0)) * in_sds, sample)
    num_jumps = jnp.where(is_recent, (precision / information).clip(max=1) ** _JUMPS_INDEX, 0).sum().clip(1)
    chance = jnp.minimum(_LASTING_FACTOR * num_starts * lasting, _JUMP_FACTOR * num_jumps * sudden)

    is_drift = noise.phi[best] == 1
    slow_variance = noise.shock_variance[best] / jnp.where(is_drift, 1, 1 - noise.phi[best] ** 2)
    typical_sd = mean_where(series.sd, reference.measures_noise())
    return Shifts(
        chance=jnp.where(is_recent, chance, jnp.inf),
        size=size * unit,
        gain=fit.step_gain[:, 0],
        sd=sds[best] * typical_sd * jnp.sqrt(noise.white_variance[best] + slow_variance),
        is_moving=is_drift | has_slope[best] | bends(reference.kinds).any(),
    )


def _past(
    series: Prepared,
    filtered: Filtered,
    reference: Reference,
    price: Array,
    has_slope: Array,
    least_move: Array,
) -> _Past:
    is_counted = (jnp.arange(len(series.sd)) >= reference.noise_start)[:, None] & (filtered.precision > 0)
    terms = [
        filtered.surprise**2 * filtered.precision,
        -jnp.log(filtered.precision),
        jnp.ones_like(filtered.precision),
    ]
    sums = earlier(running_sums(jnp.concatenate([jnp.where(is_counted, term, 0) for term in terms], 1)))
    squares, log_determinant, count = jnp.split(sums, len(terms), 1)
    # As if one more point had moved by as little as it can, so that a constant reference has some noise.
    squares += least_move**2
    share_left = degrees_of_freedom(series) / (series.size - 1)
    freedom = (share_left * count).clip(1)

    # A noise has the same determinant with a slope as without, so that the slope pays only its price.
    plain_count, plain_determinant = count[:, :1].clip(1), jnp.tile(log_determinant[:, : len(price) // 2], 2)
    deviance = share_left * (plain_count * jnp.log(squares / squares[:, :1]) + plain_determinant)
    deviance *= (_MOST_TELLING_POINTS / plain_count).clip(max=1)
    cost = deviance + price + jnp.where(has_slope, jnp.log(plain_count) + _SLOPE_PRICE, 0)
    return _Past(squares / freedom, freedom, jax.nn.softmax(-cost / 2, 1))


def _lasting(points: Points, filtered: Filtered, past: _Past, cap: Array, side: Array, shape: Shape) -> Array:
    """The chance of so large a sum of capped surprises, at one start and on one side."""
    most = cap * lax.rsqrt(jnp.where(filtered.precision > 0, filtered.precision, 1))
    fit = smooth_back(points, filtered._replace(surprise=filtered.surprise.clip(-most, most)))
    z = side[:, None] * fit.step_score * lax.rsqrt(fit.step_information * past.variance * shape.variance)
    num_points = (fit.step_information / filtered.precision).clip(1)
    deviance = skewed_deviance(z, shape.skewness[:, None] * lax.rsqrt(num_points))
    freedom = 1 / (1 / past.freedom + shape.kurtosis / num_points / _KURTOSIS_OF_T)
    chance = student_tail(deviance, freedom)
    return (past.posterior * jnp.where(z > 0, chance, 1 / 2)).sum(1)
