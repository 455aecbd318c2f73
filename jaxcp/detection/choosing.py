"""Search for one series' changes under each of many noises, and keep the best penalised likelihood.

Costs and prices are in -2 log likelihood. Simulation chose the constants.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcp.detection.noises import Noise, degrees_of_freedom, noise_table, points_of
from jaxcp.detection.preparing import Prepared
from jaxcp.detection.prices import for_alpha, p_value_of, step_price, with_light_tail
from jaxcp.detection.search import Found, Offers, is_inner, search
from jaxcp.detection.smoother import Kind, Points, Smoothed, is_change, smooth
from jaxcp.detection.stretches import running, running_sums

_DISCOUNT_ONCE_MOVING = 2.0  # on each change of a series that has shown that it is not constant
_BEND_DISCOUNT = 1.0  # bends at neighbouring times are even more alike than steps
_STEEP = 0.75  # a trend that rises by 3 sd explains this many times the noise's variance
_STEEP_SHARE = 0.5  # of its price; a gentler trend can't be told from a step, and gets no discount
_DRIFT_EVIDENCE, _TREND_EVIDENCE = 9.5, 11.0  # against no change at all
_HEAVINESS_WEIGHT, _ECHOES_WEIGHT = 0.2, 1.5
_MOST_GAIN_A_POINT = 6.0  # about what it would cost as an outlier
_FEWEST_SHOCKS_A_POINT = 0.4
_LEAST_SHARE_LEFT = 1 / 8  # of the squares, by one step; this keeps rounding from leaving none
_NEAR_MISS = 0.01
# In noise that is known to be independent
_KNOWN_NOISE_CAUTION = 0.45
_LONGEST_STAIR = 25  # the mean length of segments that count as close
_FEW_STEPS, _STAIR_PRICE = 3, 5.5  # what each further close step must gain over other fits


class Choice(NamedTuple):
    """The best fit of one series."""

    noise: Noise
    has_slope: Array
    kinds: Array
    p_value: Array


class _Contest(NamedTuple):
    """Every noise twice: without a slope, and with one."""

    noise: Noise
    has_slope: Array
    points: Points
    unchanged: Smoothed
    base_cost: Array
    price: Array  # of a step
    slope_price: Array
    discount: float  # by which those prices fall short of what beats no change at all
    is_independent: bool


def choose(series: Prepared, alpha: Array, is_independent: bool) -> Choice:
    """The best fit, unless it beats no change at all by too little."""
    contest = _contest(series, alpha, is_independent)
    none = jnp.zeros_like(contest.points.decay, "int32")
    # The roughness tells the noise's size even where many changes are yet to be found.
    variance = jnp.minimum(
        contest.unchanged.squares / degrees_of_freedom(series), 1 / contest.noise.roughness
    )
    caution = _KNOWN_NOISE_CAUTION if is_independent else 1
    found = search(partial(_offers, series, contest), none, variance, series.size, series.min_size, caution)

    is_null = (contest.noise.phi < 1) & ~contest.has_slope
    num_changes = is_change(found.kinds).sum(0)
    cost_without_changes = jnp.where(
        num_changes > 0, _cost_of_pulses(series, contest, found.kinds), found.cost
    )
    null_costs = jnp.where(is_null, cost_without_changes, jnp.inf)
    margin = _margins(series, contest, found, null_costs.min(), alpha).max()
    best = jnp.argmin(jnp.where(margin > 0, found.cost, null_costs))
    kinds = jnp.where((margin > 0) | (num_changes[best] == 0), found.kinds[:, best], Kind.NONE)
    noise = Noise(*(field[best] for field in contest.noise))
    # A few large shocks in a row, with their echoes, can pass for a stretch at another level.
    tail = 1 + _ECHOES_WEIGHT * jnp.where(noise.phi < 1, noise.phi, 0) * series.heaviness.clip(max=1)
    return Choice(
        noise, contest.has_slope[best], kinds, p_value_of(jnp.minimum(margin, margin / tail), alpha)
    )


def _cost_of_pulses(series: Prepared, contest: _Contest, kinds: Array) -> Array:
    """Of each fit without its changes. It keeps its pulses, whose gain is no evidence of a change."""
    unchanged = contest.unchanged
    # Only without white noise do separate pulses' gains add up.
    is_kept = (kinds == Kind.PULSE) & contest.points.is_observed & (contest.noise.white_variance == 0)
    squares = unchanged.squares - jnp.where(is_kept, unchanged.pulse_gain, 0).sum(0)
    paid = is_kept.sum(0, squares.dtype) * (contest.price + contest.discount)
    with_pulses = _cost(series, contest, squares.clip(_LEAST_SHARE_LEFT * unchanged.squares)) + paid
    return jnp.minimum(with_pulses, _cost(series, contest, unchanged.squares))


def _most_gain(series: Prepared, kinds: Array) -> Array:
    """However far out a few points lie, they may be outliers. This is what they would cost as such, in each fit."""
    size, starts = series.size, is_change(kinds)
    is_inside = jnp.zeros_like(kinds) + (jnp.arange(len(kinds)) < size)[:, None]
    outside_longest = size - running(jnp.add, is_inside, starts).max(0)
    # Changes that come in pairs may return to one level.
    num_away = (is_inside * (running_sums(starts.astype("int32")) % 2)).sum(0)
    outlier_rate = ((series.calm != series.adjusted).sum(dtype=series.calm.dtype) + 1) / size
    price_of_an_outlier = (-2 * jnp.log(outlier_rate)).clip(_MOST_GAIN_A_POINT)
    return jnp.minimum(_MOST_GAIN_A_POINT * outside_longest, price_of_an_outlier * num_away)


def _contest(series: Prepared, alpha: Array, is_independent: bool) -> _Contest:
    table = noise_table(is_independent)
    noise = Noise(*jnp.asarray(np.tile(table, (2, 1)), series.calm.dtype).T)
    has_slope = jnp.arange(2 * len(table)) >= len(table)
    points = points_of(series, noise)
    unchanged = smooth(points, jnp.zeros_like(points.decay, "int32"), has_slope)

    discount = 0 if is_independent else _DISCOUNT_ONCE_MOVING
    price = step_price(series.size, alpha, is_independent) - discount
    is_steep = unchanged.squares[0] > (1 + _STEEP) * unchanged.squares[len(table)]
    slope_price = jnp.where(is_steep, _STEEP_SHARE, 1) * price
    # Both halves share the first one's determinants, so that a slope pays only its price.
    log_determinant = jnp.tile(unchanged.log_determinant[: len(table)], 2)
    share_of_points = degrees_of_freedom(series) / (series.size - 1)
    base_cost = share_of_points * log_determinant + noise.price + has_slope * slope_price
    return _Contest(
        noise, has_slope, points, unchanged, base_cost, price, slope_price, discount, is_independent
    )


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
        Kind.PULSE: price + contest.discount,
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
        Kind.BEND: jnp.where(contest.has_slope, fit.bend_gain - tail * least[Kind.BEND], 0),
        Kind.BREAK: jnp.where(contest.has_slope, fit.break_gain - tail * least[Kind.BREAK], 0),
    }
    worth, chosen = jnp.zeros_like(fit.step_gain), jnp.zeros_like(kinds)
    for kind, own_worth in worths.items():
        chosen = jnp.where(own_worth > worth, kind, chosen)
        worth = jnp.maximum(own_worth, worth)
    cost = _cost(series, contest, fit.squares) + jnp.sum(paid, 0)
    # A step makes any series look steep, so a slope beside changes gets no discount.
    cost += (contest.has_slope & is_change(kinds).any(0)) * (price - contest.slope_price)
    if contest.is_independent:  # many close steps can then be told from a line, and from more noise
        are_many = ~contest.has_slope & (num_changes * _LONGEST_STAIR >= series.size)
        cost -= are_many * (price - _STAIR_PRICE) * (num_changes - _FEW_STEPS).clip(0)
    pulse_worth = jnp.where(dies_away, fit.pulse_gain - least[Kind.PULSE], 0)
    return Offers(cost, fit.squares / freedom, worth, chosen, pulse_worth)


def _margins(
    series: Prepared,
    contest: _Contest,
    found: Found,
    null_cost: Array,
    alpha: Array,
) -> Array:
    """By how much each fit beats no change. One that found nothing is judged by its best step."""
    # Changes, a trend or a drift may win cheaply among the alternatives, but must pay in full here.
    noise, num_changes = contest.noise, is_change(found.kinds).sum(0)
    has_change = num_changes > 0
    drift_shortfall = _DRIFT_EVIDENCE + for_alpha(alpha) - noise.price
    trend_shortfall = _TREND_EVIDENCE + for_alpha(alpha) - contest.slope_price
    shortfall = jnp.where(contest.has_slope, trend_shortfall, drift_shortfall).clip(0)
    margins = null_cost - found.cost - jnp.where(has_change, contest.discount * num_changes, shortfall)
    # In correlated noise one shock moves several points.
    most_gain = _most_gain(series, found.kinds) * (1 - noise.phi).clip(_FEWEST_SHOCKS_A_POINT)
    most_margin = with_light_tail(most_gain - contest.price, alpha)
    margins = jnp.where(has_change, jnp.minimum(margins, most_margin.clip(_NEAR_MISS)), margins)
    unchanged_margins = null_cost - _cost(series, contest, contest.unchanged.squares) - shortfall
    is_moving = contest.has_slope | (noise.phi == 1)
    margins = jnp.where(is_moving, jnp.maximum(margins, unchanged_margins), margins)

    squares = contest.unchanged.squares
    is_allowed = is_inner(len(series.calm), series.size, series.min_size)
    best_gain = jnp.where(is_allowed, contest.unchanged.step_gain, 0).max(0)
    with_step = (
        _cost(series, contest, (squares - best_gain).clip(_LEAST_SHARE_LEFT * squares)) + contest.price
    )
    near_miss = (null_cost - with_step - contest.discount).clip(max=-_NEAR_MISS)
    return jnp.where(is_moving | has_change, margins, near_miss)
