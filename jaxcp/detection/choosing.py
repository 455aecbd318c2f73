"""Search for one series' changes under each of many noises, and keep the best penalised likelihood.

The prices were chosen by simulation, on the noises of docs/accuracy.md.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcp.detection.medians import mean_where
from jaxcp.detection.preparing import Prepared
from jaxcp.detection.search import Offers, has_room, search
from jaxcp.detection.smoother import Kind, Points, Smoothed, is_change, smooth
from jaxcp.detection.stretches import earlier


class Noise(NamedTuple):
    """An AR(1) term and white noise. At φ = 1 the first is a drift."""

    phi: Array
    shock_variance: Array
    white_variance: Array
    price: Array  # in -2 log likelihood


# fmt: off
_NOISES = np.array([
    (0.0, 0.0, 1.0, 0.0),
    (0.2, 1.0, 0.0, 0.0), (0.4, 1.0, 0.0, 0.0), (0.55, 1.0, 0.0, 0.0), (0.68, 1.0, 0.0, 0.0),
    (0.8, 1.0, 0.0, 0.0), (0.9, 1.0, 0.0, 0.0),
    (0.7, 0.3, 0.7, 1.0), (0.85, 0.5, 0.4, 0.0), (0.85, 0.2, 0.6, 1.0), (0.85, 0.05, 0.9, 3.0),
    (1.0, 1.0, 0.0, 0.0), (1.0, 0.4, 0.4, 1.0), (1.0, 0.1, 0.7, 3.0), (1.0, 0.015, 0.9, 7.0), (1.0, 0.001, 1.0, 9.0),
])
# fmt: on

_LEAST_ELAPSED = 1e-3
_USUAL_ALPHA = 0.05
_STEP_DISCOUNT = 2.5  # from 2 log(n / alpha), as neighbouring times are not separate tests
_KNOWN_NOISE_DISCOUNT = 3.0  # where the user knows that the noise is independent
_KNOWN_NOISE_CAUTION = 0.45
_SHORT, _MOST_SHORT_SURCHARGE = 57, 3.6  # a series of n points pays (57 / n)² more, as its φ is uncertain
_BEND_DISCOUNT = 1.0  # bends at neighbouring times are more alike still
_PULSE_DISCOUNT = 3.0  # a pulse is not reported, and in doubt it is the safer reading
_SLOW_DECAY, _SLOW_PULSE_SURCHARGE = 0.75, 6.0  # but one that hardly decays would hide a step
_LEAST_SHARE_LEFT = 1 / 8
_NEAR_MISS = 0.01
_STEEP = 0.75  # a trend that rises by 3 sd explains this many times the noise's variance
_STEEP_SHARE = 0.5  # of its price; a gentler trend can't be told from a step, and gets no discount
_DRIFT_EVIDENCE = 8.0
_FEW_STEPS, _STAIR_PRICE = 3, 2.0  # in independent noise, what each further step must gain over other fits
_HEAVINESS_WEIGHT = 0.25
_TAIL_SCALE = 2.4  # the p-value falls by e for each such gain


class Choice(NamedTuple):
    """The best fit of one series."""

    noise: Noise
    has_slope: Array
    kinds: Array
    p_value: Array


def step_price(size: Array, alpha: Array, is_independent: bool = False) -> Array:
    """What a step must gain, in -2 log likelihood."""
    usual = 2 * jnp.log(size / _USUAL_ALPHA) - _STEP_DISCOUNT - is_independent * _KNOWN_NOISE_DISCOUNT
    return usual + ((_SHORT / size) ** 2).clip(max=_MOST_SHORT_SURCHARGE) + _for_alpha(alpha)


def _for_alpha(alpha: Array) -> Array:
    return _TAIL_SCALE * jnp.log(_USUAL_ALPHA / alpha)


def p_value_of(margin: Array, alpha: Array) -> Array:
    """Gumbel's law for the best of many gains, which is at `alpha` where that one just pays its price."""
    return -jnp.expm1(jnp.log1p(-alpha) * jnp.exp(-margin / _TAIL_SCALE))


def points_of(series: Prepared, noise: Noise) -> Points:
    """The series under each noise, in units of its typical sd."""
    index = jnp.arange(len(series.calm))[:, None]
    is_inside = index < series.size
    sd = series.sd[:, None]

    def steps_of(time: Array) -> Array:
        return jnp.where(is_inside & (index > 0), (time - earlier(time))[:, None].clip(_LEAST_ELAPSED), 1)

    # Points that are closer than usual are taken to be no more alike.
    lag = steps_of(series.time)
    lag = jnp.maximum(lag * mean_where(1 / lag.clip(1), is_inside), 1)
    elapsed = steps_of(series.clock)
    is_drift = noise.phi == 1
    decay = jnp.where(index > 0, noise.phi**lag, 0)
    num_shocks = jnp.where(is_drift, lag, (1 - decay**2) / (1 - noise.phi**2))
    unit = unit_of(series)
    variance = jnp.where(is_inside, sd / unit, 1) ** 2
    return Points(
        value=series.calm[:, None] / unit,
        is_observed=is_inside,
        elapsed=elapsed,
        decay=decay,
        shock_variance=noise.shock_variance * num_shocks * variance,
        white_variance=noise.white_variance * variance,
        rounding_variance=jnp.full_like(elapsed, (series.least_sd / unit) ** 2),
    )


def unit_of(series: Prepared) -> Array:
    """The typical sd of the noise."""
    return jnp.exp(mean_where(jnp.log(series.sd), jnp.arange(len(series.sd)) < series.size))


def degrees_of_freedom(series: Prepared) -> Array:
    """What the mean and the seasons leave."""
    return jnp.maximum(series.size - 1 - series.seasons.num_parameters, 4)


class _Contest(NamedTuple):
    """Every noise twice: without a slope, and with one."""

    noise: Noise
    has_slope: Array
    points: Points
    unchanged: Smoothed
    base_cost: Array
    price: Array  # of a step
    slope_price: Array


def choose(series: Prepared, alpha: Array, is_independent: bool) -> Choice:
    """The best fit, unless it beats no change at all by too little."""
    contest = _contest(series, alpha, is_independent)
    none = jnp.zeros_like(contest.points.decay, "int32")
    # The roughness tells the noise's size even where many changes are yet to be found.
    variance = jnp.minimum(
        contest.unchanged.squares / degrees_of_freedom(series), 1 / _roughness(contest.noise)
    )
    caution = _KNOWN_NOISE_CAUTION if is_independent else 1
    found = search(partial(_offers, series, contest), none, variance, series.size, caution)

    is_null = (contest.noise.phi < 1) & ~contest.has_slope
    num_changes = is_change(found.kinds).sum(0)
    unchanged_cost = _cost(series, contest, contest.unchanged.squares)
    null_costs = jnp.where(is_null, jnp.where(num_changes > 0, unchanged_cost, found.cost), jnp.inf)
    cost = found.cost
    if is_independent:  # many steps can then be told from a line, and from more noise
        cost -= (contest.price - _STAIR_PRICE) * (num_changes - _FEW_STEPS).clip(0) * ~contest.has_slope
    margin = _margins(series, contest, cost, num_changes > 0, null_costs.min(), alpha).max()
    best = jnp.argmin(jnp.where(margin > 0, cost, null_costs))
    kinds = jnp.where((margin > 0) | (num_changes[best] == 0), found.kinds[:, best], Kind.NONE)
    noise = Noise(*(field[best] for field in contest.noise))
    return Choice(noise, contest.has_slope[best], kinds, p_value_of(margin, alpha))


def _contest(series: Prepared, alpha: Array, is_independent: bool) -> _Contest:
    table = _NOISES[:1] if is_independent else _NOISES
    noise = Noise(*jnp.asarray(np.tile(table, (2, 1)), series.calm.dtype).T)
    has_slope = jnp.arange(2 * len(table)) >= len(table)
    points = points_of(series, noise)
    unchanged = smooth(points, jnp.zeros_like(points.decay, "int32"), has_slope)

    price = step_price(series.size, alpha, is_independent)
    is_steep = unchanged.squares[0] > (1 + _STEEP) * unchanged.squares[len(table)]
    slope_price = jnp.where(is_steep, _STEEP_SHARE, 1) * price
    # Both halves share the first one's determinants, so that a slope pays only its price.
    log_determinant = jnp.tile(unchanged.log_determinant[: len(table)], 2)
    share_of_points = degrees_of_freedom(series) / (series.size - 1)
    base_cost = share_of_points * log_determinant + noise.price + has_slope * slope_price
    return _Contest(noise, has_slope, points, unchanged, base_cost, price, slope_price)


def _roughness(noise: Noise) -> Array:
    """The variance of a point about the mean of its neighbours, relative to that in white noise."""
    return noise.white_variance + noise.shock_variance * (3 - noise.phi) / (3 * (1 + noise.phi))


def _cost(series: Prepared, contest: _Contest, squares: Array) -> Array:
    """-2 log likelihood, with the prices of the noise and the slope."""
    return degrees_of_freedom(series) * jnp.log(squares) + contest.base_cost


def _offers(series: Prepared, contest: _Contest, kinds: Array, last_variance: Array) -> Offers:
    fit = smooth(contest.points, kinds, contest.has_slope)
    is_inside, freedom, price = contest.points.is_observed, degrees_of_freedom(series), contest.price
    prices = {
        Kind.STEP: price,
        Kind.BEND: price - _BEND_DISCOUNT,
        Kind.BREAK: price + jnp.log(series.size),
        Kind.PULSE: price
        + jnp.where(contest.noise.phi > _SLOW_DECAY, _SLOW_PULSE_SURCHARGE, -_PULSE_DISCOUNT),
    }
    paid = sum(jnp.where((kinds == kind) & is_inside, own, 0) for kind, own in prices.items())
    num_changes = ((kinds != Kind.NONE) & is_inside).sum(0, freedom.dtype)

    # The noise is measured as if the best step had been added, or by the last whole fit if that is closer.
    best_gain = jnp.where(is_inside, fit.step_gain, 0).max(0)
    squares_left = (fit.squares - best_gain).clip(_LEAST_SHARE_LEFT * fit.squares)
    variance = jnp.minimum(squares_left / (freedom - num_changes).clip(freedom / 2), last_variance)
    least = {kind: variance * freedom * jnp.expm1(own / freedom) for kind, own in prices.items()}
    # A few points of skewed or heavy-tailed noise have a far longer tail than many, as in Bernstein's inequality.
    tail = 1 + _HEAVINESS_WEIGHT * series.heaviness * jnp.sqrt(price / fit.step_information.clip(1))
    dies_away = (contest.noise.phi > 0) & (contest.noise.phi < 1)
    worths = {
        Kind.STEP: fit.step_gain - tail * least[Kind.STEP],
        Kind.BEND: jnp.where(contest.has_slope, fit.bend_gain - least[Kind.BEND], 0),
        Kind.BREAK: jnp.where(contest.has_slope, fit.break_gain - tail * least[Kind.BREAK], 0),
        Kind.PULSE: jnp.where(dies_away, fit.pulse_gain - least[Kind.PULSE], 0),
    }
    worth, chosen = jnp.zeros_like(fit.step_gain), jnp.zeros_like(kinds)
    for kind, own_worth in worths.items():
        chosen = jnp.where(own_worth > worth, kind, chosen)
        worth = jnp.maximum(own_worth, worth)
    cost = _cost(series, contest, fit.squares) + jnp.sum(paid, 0)
    cost += (contest.has_slope & is_change(kinds).any(0)) * (
        price - contest.slope_price
    )  # a step made it steep
    return Offers(cost, fit.squares / freedom, worth, chosen)


def _margins(
    series: Prepared, contest: _Contest, cost: Array, has_change: Array, null_cost: Array, alpha: Array
) -> Array:
    """By how much each fit beats no change. One that found nothing is judged by its best step."""
    # A trend or a drift may win cheaply among the alternatives, but must pay in full here.
    drift_shortfall = _DRIFT_EVIDENCE + _for_alpha(alpha) - contest.noise.price
    shortfall = jnp.where(contest.has_slope, contest.price - contest.slope_price, drift_shortfall).clip(0)
    margins = null_cost - cost - jnp.where(has_change, 0, shortfall)

    squares = contest.unchanged.squares
    is_allowed = has_room(jnp.zeros_like(contest.points.is_observed), series.size)
    best_gain = jnp.where(is_allowed, contest.unchanged.step_gain, 0).max(0)
    with_step = (
        _cost(series, contest, (squares - best_gain).clip(_LEAST_SHARE_LEFT * squares)) + contest.price
    )
    found_nothing = (contest.noise.phi < 1) & ~contest.has_slope & ~has_change
    return jnp.where(found_nothing, (null_cost - with_step).clip(max=-_NEAR_MISS), margins)
