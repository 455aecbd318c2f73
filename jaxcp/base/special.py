"""Special functions that stay accurate in float32, in plain arithmetic that vectorises."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp.base.types import Number

_BITS_OF_ROOT_HALF = 0x3F3504F3
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_LOWEST_EXPONENT = -80
# 2**x to 2e-7, for |x| <= 1/2
_POWER_OF_TWO_SERIES = 0.00132186978, 0.00967174403, 0.0555089347, 0.240222373, 0.693146855, 1
_ATANH_SERIES = 2 / 9, 2 / 7, 2 / 5, 2 / 3, 2  # of 2 atanh(r) / r, in r²
_STIRLING_SERIES = -1 / 1680, 1 / 1260, -1 / 360, 1 / 12
_SHIFT = 6  # Stirling's series is good to 1e-10 from here up


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Horner's rule, highest power first. Unlike `jnp.polyval`, it is no loop."""
    total = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


def _exponent_and_fraction(x: Array) -> tuple[Array, Array]:
    """`x = 2**exponent * (1 + fraction)`, with `1 + fraction` between 1/√2 and √2."""
    bits = lax.bitcast_convert_type(x, "int32")
    exponent = (bits - _BITS_OF_ROOT_HALF) >> _MANTISSA_BITS
    return exponent, lax.bitcast_convert_type(bits - (exponent << _MANTISSA_BITS), x.dtype) - 1


def _log_from(exponent: Array, fraction: Array) -> Array:
    ratio = fraction / (2 + fraction)
    series = polynomial(_ATANH_SERIES, ratio * ratio)
    return exponent.astype(fraction.dtype) * math.log(2) + ratio * series


@jax.custom_jvp
def log1p(u: Array) -> Array:
    """`log(1 + u)` for finite `u > -1`. In float32 it takes a third of the instructions of XLA's."""
    if u.dtype != jnp.float32:
        return jnp.log1p(u)
    exponent, fraction = _exponent_and_fraction(1 + u)
    return _log_from(exponent, jnp.where(exponent == 0, u, fraction))


log1p.defjvps(lambda tangent, _, u: tangent / (1 + u))


@jax.custom_jvp
def log(x: Array) -> Array:
    """The same for `log(x)`, where `x > 0`. It is NaN for an infinity."""
    if x.dtype != jnp.float32:
        return jnp.log(x)
    return _log_from(*_exponent_and_fraction(x)) + 0 * x


log.defjvps(lambda tangent, _, x: tangent / x)


@jax.custom_jvp
def exp_of_negative(x: Array) -> Array:
    """`exp(x)` for `x <= 0`, in fewer instructions than XLA's. A floor keeps out slow denormals."""
    x = jnp.maximum(x, _LOWEST_EXPONENT)
    if x.dtype != jnp.float32:
        return jnp.exp(x)
    twos = x * math.log2(math.e)
    whole = jnp.floor(twos + 0.5)
    # Beside 1.5 * 2**23, a whole number lies in a float's lowest bits.
    bits = (
        lax.bitcast_convert_type(whole + (1.5 * 2**_MANTISSA_BITS + _EXPONENT_BIAS), "int32")
        << _MANTISSA_BITS
    )
    return polynomial(_POWER_OF_TWO_SERIES, twos - whole) * lax.bitcast_convert_type(bits, x.dtype)


exp_of_negative.defjvps(lambda tangent, result, _: tangent * result)


def ordered_bits(bits: Array) -> Array:
    """Make the order of floats' bit patterns, read as integers, that of the floats; or undo that."""
    sign = bits >> (8 * bits.dtype.itemsize - 1)
    return bits ^ (sign & jnp.iinfo(bits.dtype).max)


def stirling_error(z: Array) -> Array:
    """`lgamma(z)` minus Stirling's `(z - 1/2) log z - z + log(2π)/2`, for `z > 0`."""
    small = jnp.minimum(z, _SHIFT)
    large = jnp.where(z < _SHIFT, z + _SHIFT, z)
    series = polynomial(_STIRLING_SERIES, 1 / (large * large)) / large
    # Small arguments climb to the series by the recurrence Γ(z + 1) = z Γ(z).
    rising = math.prod((small + i) / (small + _SHIFT) for i in range(1, _SHIFT))
    climb = (small + 0.5) * jnp.log(1 + _SHIFT / small) - jnp.log(rising) - _SHIFT
    return series + jnp.where(z < _SHIFT, climb, 0)


def log_gamma_half_step(a: Array) -> Array:
    """`lgamma(a + 1/2) - lgamma(a)`, without the cancellation that ruins it for large `a`."""
    return a * jnp.log1p(0.5 / a) - 0.5 + 0.5 * jnp.log(a) + stirling_error(a + 0.5) - stirling_error(a)


def compensated_add(total: Number, lost: Number, term: Array) -> tuple[Array, Array]:
    """Kahan's running sum: the new total, and what rounding has taken from it."""
    term = term + lost
    grown = total + term
    return grown, term - (grown - total)


def exact_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Knuth's two-sum: `a + b` rounded, and all that the rounding lost, whichever term is the larger."""
    total = a + b
    part_of_b = total - a
    return total, (a - (total - part_of_b)) + (b - part_of_b)


class Wide(NamedTuple):
    """A number as the sum of two floats, so that a huge term costs the small ones no digits."""

    high: Array
    low: Array

    def plus(self, term: Array) -> "Wide":
        high, lost = exact_sum(self.high, term)
        return Wide(high, self.low + jnp.where(lost == lost, lost, 0))  # an infinity loses nothing

    def minus(self, near: Array) -> Array:
        """As one float, which is accurate where `near` is close."""
        return (self.high - near) + self.low

    def more(self, other: "Wide") -> "Wide":
        """The sum of two."""
        return Wide(self.high, self.low + other.low).plus(other.high)

    def less(self, other: "Wide") -> "Wide":
        """Their difference."""
        return self.more(Wide(-other.high, -other.low))
