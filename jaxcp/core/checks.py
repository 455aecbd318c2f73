"""Turn arguments into arrays, and refuse wrong ones by name."""

import numbers
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def as_floats(values: Any, name: str) -> Array:
    """Convert real numbers of any type to floats of at least 32 bits. Masked entries become NaN."""
    if isinstance(values, list | tuple) and any(isinstance(v, jax.core.Tracer) for v in values):
        values = jnp.asarray(values)
    if isinstance(values, Array):
        if values.dtype in (np.float32, np.float64):
            return values
        if jnp.iscomplexobj(values) or jnp.issubdtype(values.dtype, jax.dtypes.prng_key):
            raise ValueError(f"{name} must hold real numbers, got {values.dtype}")
        return values.astype(jnp.float32 if jnp.issubdtype(values.dtype, jnp.floating) else float)
    try:
        host = np.asanyarray(values)
        if host.dtype.kind in "cUSMm":
            raise TypeError(f"got {host.dtype}")
        # Converting on the host keeps int64 from wrapping to int32.
        floats = host if host.dtype == np.float32 else host.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers: {error}") from None
    return jnp.asarray(np.ma.filled(floats, np.nan))


def as_series(values: Any, name: str = "y") -> Array:
    """Convert to floats with time as the last axis."""
    series = as_floats(values, name)
    if series.ndim == 0:
        raise ValueError(f"{name} must have shape [..., n] with time last, got a scalar")
    return series


def as_key(key: Any) -> Array:
    """Accept one JAX key, typed or raw."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape == ():
        return key
    if dtype == np.uint32 and shape == (2,):
        return jax.random.wrap_key_data(key)
    got = type(key).__name__ if shape is None else f"an array of shape {shape}"
    raise ValueError(f"key must be one JAX random key, such as jax.random.key(0), got {got}")


class Rule(NamedTuple):
    """What a numeric option must satisfy. `holds` works on host numbers and on traced arrays."""

    expected: str
    holds: Callable[[Any], Any]

    def check(self, **options: Any) -> None:
        """Raise for a known wrong value. A traced one is left to `holds`, which feeds `valid`."""
        for name, value in options.items():
            if isinstance(value, jax.core.Tracer):
                continue
            if type(value) in (int, float):
                right = self.holds(value)
            else:
                host = np.asarray(value)
                right = host.dtype.kind in "iuf" and np.all(self.holds(host))
            if not right:
                raise ValueError(f"{name} must be {self.expected}, got {value!r}")

    def check_scalar(self, **options: Any) -> None:
        """As `check`, for options that the whole batch shares."""
        self.check(**options)
        for name, value in options.items():
            if type(value) not in (int, float) and np.ndim(value):
                raise ValueError(f"{name} must be one number, got shape {np.shape(value)}; use vmap for many")


NUMBER = Rule("a number", lambda x: x == x)
FINITE = Rule("a finite number", lambda x: abs(x) < np.inf)
POSITIVE = Rule("a positive finite number", lambda x: (x > 0) & (x < np.inf))
NON_NEGATIVE = Rule("a finite number of at least 0", lambda x: (x >= 0) & (x < np.inf))
PROBABILITY = Rule("between 0 and 1, exclusive", lambda x: (x > 0) & (x < 1))
SHARE = Rule("between 0 and 1", lambda x: (x >= 0) & (x <= 1))
COUNT = Rule("a whole number from 1 to 2**30", lambda x: (x >= 1) & (x <= 2**30) & (x % 1 == 0))


def check_static_count(minimum: int = 1, **options: Any) -> None:
    """Check options that fix a shape, and so must be plain integers."""
    for name, value in options.items():
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
            raise ValueError(f"{name} must be a static integer of at least {minimum}, got {value!r}")


def check_choice(choices: Collection[str], **options: Any) -> None:
    """Check options that pick an algorithm."""
    for name, value in options.items():
        if not isinstance(value, str) or value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_per_series(batch_shape: tuple[int, ...], **options: Any) -> None:
    """Check options that are one number, or one number for each series."""
    for name, value in options.items():
        shape = () if type(value) in (int, float) else np.shape(value)
        fits = all(size in (1, full) for size, full in zip(shape[::-1], batch_shape[::-1]))
        if len(shape) > len(batch_shape) or not fits:
            raise ValueError(f"{name} must broadcast to the batch's shape {batch_shape}, got shape {shape}")


def check_noise(**options: Any) -> None:
    """Check noises. Passing `noise.gaussian` for `noise.gaussian()` is an easy slip."""
    for name, value in options.items():
        if not callable(value) or (
            getattr(value, "__module__", "") == "jaxcp.noise" and hasattr(value, "__code__")
        ):
            raise ValueError(
                f"{name} must be a function (key, shape), such as noise.gaussian(); got {value!r}"
            )


def check_callable(signature: str, **options: Any) -> None:
    """Check options that are the user's own functions."""
    for name, value in options.items():
        if not callable(value):
            raise ValueError(f"{name} must be a function {signature}, got {value!r}")
