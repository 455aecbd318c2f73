"""What a change must gain in -2 log likelihood, and the p-value of a gain. Simulation chose the constants."""

import jax.numpy as jnp
from jax import Array

_USUAL_ALPHA = 0.05
_STEP_DISCOUNT = 2.5  # from 2 log(n / alpha), as neighbouring times are not separate tests
_RAMP_SURCHARGE = 1.5  # over it, for the choice of a width
_KNOWN_NOISE_DISCOUNT = 3.0  # where the user knows that the noise is independent
_SHORT, _MOST_SHORT_SURCHARGE = 60, 3.2  # a series of n points pays (60 / n)² more, as its φ is uncertain
# The gain that divides the p-value by e: at first, and how it grows with each further such step.
_TAIL_SCALE, _TAIL_GROWTH = 2.4, 0.3


def step_price(size: Array, alpha: Array, is_independent: bool = False) -> Array:
    """What a step must gain, in -2 log likelihood."""
    usual = 2 * jnp.log(size / _USUAL_ALPHA) - _STEP_DISCOUNT - is_independent * _KNOWN_NOISE_DISCOUNT
    return usual + ((_SHORT / size) ** 2).clip(max=_MOST_SHORT_SURCHARGE) + for_alpha(alpha)


def ramp_price(size: Array, alpha: Array) -> Array:
    """What a ramp must gain. At the usual `alpha`, one random walk in a hundred has one."""
    return 2 * jnp.log(size / _USUAL_ALPHA) + _RAMP_SURCHARGE + for_alpha(alpha)


def for_alpha(alpha: Array) -> Array:
    """How much more than at the usual 5%."""
    return _gain_for(jnp.log(_USUAL_ALPHA / alpha))


def with_light_tail(margin: Array, alpha: Array) -> Array:
    """What `p_value_of` needs for a margin that has already allowed for outliers, and so needs no growing tail."""
    return _gain_for((margin + for_alpha(alpha)) / _TAIL_SCALE) - for_alpha(alpha)


def _gain_for(steps: Array) -> Array:
    """Which divides the p-value by e so many times."""
    return _TAIL_SCALE * steps + _TAIL_GROWTH / 2 * steps.clip(0) ** 2


def p_value_of(margin: Array, alpha: Array) -> Array:
    """The `alpha` at which a fit would just pay, by Gumbel's law for the best of many gains."""
    gain = margin + for_alpha(alpha)
    root = jnp.sqrt(_TAIL_SCALE**2 + 2 * _TAIL_GROWTH * gain.clip(0))
    steps = jnp.where(gain > 0, (root - _TAIL_SCALE) / _TAIL_GROWTH, gain / _TAIL_SCALE)
    return -jnp.expm1(jnp.log1p(-alpha) / alpha * _USUAL_ALPHA * jnp.exp(-steps))
