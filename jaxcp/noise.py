"""Noises of mean 0 and variance 1.

A noise is any function `(key, shape) -> array`, with time as the last axis. These are also pytrees, so a
new parameter does not recompile. A wrong traced parameter gives NaN, which detectors report as not valid.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import ArrayLike, PyTree

from jaxcp.backend.compiling import program
from jaxcp.backend.entry import entry_point, holds_users_code
from jaxcp.backend.loops import decaying_sums
from jaxcp.backend.shapes import Work, from_rounded_count, has_own_program, in_rounded_shape
from jaxcp.base import checks
from jaxcp.base.random import random_words, unit_interval
from jaxcp.base.special import polynomial

Noise = Callable[[Array, tuple[int, ...]], Array]

_DEGREES = checks.Rule("a finite number above 2, for the variance to exist", lambda x: (x > 2) & (x < np.inf))
_STATIONARY = checks.Rule("between -1 and 1, exclusive", lambda x: abs(x) < 1)
_STEPS_A_DRAW = 3
_SINE_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(7))]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _Noise:
    """An elementwise noise: its draws, in order, are the first of those of any larger shape."""

    sampler: Callable[..., Array] = dataclasses.field(metadata={"static": True})
    parameters: dict[str, PyTree]

    @entry_point
    def __call__(self, key: Array, shape: int | Sequence[int]) -> Array:
        key, shape = checks.as_key(key), tuple(np.atleast_1d(shape).astype(int).tolist())
        if holds_users_code(self.parameters):  # which `jit` would remember as it first was
            return self.sampler(key, shape, **self.parameters)
        return self._in_shared_program(Work(self.sampler, lambda n: _STEPS_A_DRAW, timed=True), key, shape)

    def _in_shared_program(self, work: Work, key: Array, shape: tuple[int, ...]) -> Array:
        return from_rounded_count(work, partial(_sample, self, key), shape)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value}" for name, value in self.parameters.items())
        return f"{self.sampler.__name__.lstrip('_')}({arguments})"


@jax.tree_util.register_dataclass
class _Autoregressive(_Noise):
    """Not elementwise: each point depends on those before it, so only whole series can be padded."""

    def _in_shared_program(self, work: Work, key: Array, shape: tuple[int, ...]) -> Array:
        if has_own_program(work, shape):
            return _sample(self, key, shape)
        phi, innovations = self.parameters["phi"], self.parameters["innovations"]
        return in_rounded_shape(work, partial(_autoregression, phi), innovations(key, shape), shape[:-1])


@partial(program, static=("shape",))
def _sample(noise: _Noise, key: Array, shape: tuple[int, ...]) -> Array:
    return noise.sampler(key, shape, **noise.parameters)


def draw(noise: Noise, key: Array, shape: tuple[int, ...]) -> Array:
    """Call any noise, and check what it gives."""
    values = checks.as_floats(noise(key, shape), "noise")
    if values.shape != shape:
        raise ValueError(f"noise must return the shape it is given: asked for {shape}, got {values.shape}")
    return values


def gaussian() -> Noise:
    """Standard normal noise."""
    return _Noise(_gaussian, {})


def student_t(df: ArrayLike) -> Noise:
    """Student's t with `df > 2` degrees of freedom."""
    _DEGREES.check_scalar(df=df)
    return _Noise(_student_t, {"df": df * 1.0})


def lognormal(shape: ArrayLike = 0.5) -> Noise:
    """Skewed noise, whose logarithm has standard deviation `shape` before centring."""
    checks.POSITIVE.check_scalar(shape=shape)
    return _Noise(_lognormal, {"sigma": shape * 1.0})


def contaminated(weight: ArrayLike = 0.05, scale: ArrayLike = 3.0) -> Noise:
    """Gaussian noise in which a share `weight` of the points is `scale` times as wide."""
    checks.SHARE.check_scalar(weight=weight)
    checks.POSITIVE.check_scalar(scale=scale)
    return _Noise(_contaminated, {"weight": weight * 1.0, "scale": scale * 1.0})


def ar1(phi: ArrayLike, innovations: Noise | None = None) -> Noise:
    """Stationary AR(1) noise with lag-one correlation `phi`, driven by `innovations` (Gaussian by default)."""
    _STATIONARY.check_scalar(phi=phi)
    innovations = gaussian() if innovations is None else innovations
    checks.check_noise(innovations=innovations)
    if not isinstance(innovations, _Noise):
        innovations = jax.tree_util.Partial(innovations)
    return _Autoregressive(_ar1, {"phi": phi * 1.0, "innovations": innovations})


def _polar(key: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """A chi-squared draw with two degrees of freedom, and the sine of a uniform angle."""
    radial, angular = map(unit_interval, random_words(key, shape))
    angle = (angular - 0.5) * np.pi
    # The series is good to 1e-9 here, and cheaper than a sine for all angles.
    sine = angle * polynomial(_SINE_SERIES, angle * angle)
    return -2 * jnp.log(radial), sine


def _gaussian(key: Array, shape: tuple[int, ...]) -> Array:
    chi_squared, sine = _polar(key, shape)  # Box and Muller (1958)
    return jnp.sqrt(chi_squared) * sine


def _student_t(key: Array, shape: tuple[int, ...], df: Array) -> Array:
    chi_squared, sine = _polar(key, shape)  # Bailey's (1994) form needs no rejection loop
    return jnp.sqrt((df - 2) * jnp.expm1(chi_squared / df)) * sine * _one_or_nan(_DEGREES.holds(df))


def _lognormal(key: Array, shape: tuple[int, ...], sigma: Array) -> Array:
    deviation = jnp.expm1(sigma * _gaussian(key, shape) - sigma**2 / 2)
    return deviation * (lax.rsqrt(jnp.expm1(sigma**2)) * _one_or_nan(checks.POSITIVE.holds(sigma)))


def _contaminated(key: Array, shape: tuple[int, ...], weight: Array, scale: Array) -> Array:
    width = jnp.where(unit_interval(random_words(key, shape, stream=1)[0]) <= weight, scale, 1)
    unit = lax.rsqrt(1 - weight + weight * scale**2)
    unit *= _one_or_nan(checks.SHARE.holds(weight) & checks.POSITIVE.holds(scale))
    return _gaussian(key, shape) * width * unit


def _ar1(key: Array, shape: tuple[int, ...], phi: Array, innovations: Noise) -> Array:
    return _autoregression(phi, draw(innovations, key, shape))


@program
def _autoregression(phi: Array, innovations: Array) -> Array:
    shocks = jnp.moveaxis(innovations, -1, 0)
    if not shocks.size:
        return innovations
    is_first = jnp.arange(len(shocks)) == 0  # it stands for the whole past, so the series starts stationary
    weights = jnp.where(is_first, 1, jnp.sqrt(1 - phi**2)) * _one_or_nan(_STATIONARY.holds(phi))
    terms = (shocks.T * weights.astype(shocks.dtype)).T
    return jnp.moveaxis(decaying_sums(jnp.asarray(phi, shocks.dtype), terms), 0, -1)


def _one_or_nan(holds: Array) -> Array:
    return jnp.where(holds, 1.0, jnp.nan)
