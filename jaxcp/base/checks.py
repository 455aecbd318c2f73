"""Turn arguments into arrays, and refuse wrong ones by name."""

import numbers
from collections.abc import Callable, Collection
from typing import NamedTuple, Protocol, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxcp.base.types import Numbers


def as_numbers(values: object, name: str) -> Numbers:
    """Real numbers as an array, in their own precision. Masked entries become NaN."""
    if isinstance(values, list | tuple) and any(isinstance(v, jax.core.Tracer) for v in values):
        values = jnp.asarray(values)
    if isinstance(values, Array):
        if jnp.issubdtype(values.dtype, jax.dtypes.prng_key) or jnp.iscomplexobj(values):
            raise ValueError(f"{name} must hold real numbers, got {values.dtype}")
        return values
    try:
        host = np.asanyarray(values)
        if host.dtype.kind in "cUSMm":
            raise TypeError(f"got {host.dtype}")
        is_masked = isinstance(host, np.ma.MaskedArray)
        if host.dtype not in (np.float32, np.float64) and (is_masked or host.dtype.kind not in "iub"):
            host = host.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers: {error}") from None
    return np.asarray(host.filled(np.nan) if is_masked else host)  # type: ignore[attr-defined]


def as_floats(values: object, name: str) -> Array:
    """Convert real numbers of any type to floats of at least 32 bits."""
    numbers = as_numbers(values, name)
    if not isinstance(numbers, Array):
        # Converting on the host keeps int64 from wrapping to int32, and JAX from remembering an edited array.
        with np.errstate(over="ignore"):
            floats = numbers.astype(
                np.float32 if numbers.dtype == np.float32 else jnp.result_type(float), order="C"
            )
        return jax.device_put(floats)  # `jnp.asarray` would compile for each shape
    if numbers.dtype in (np.float32, np.float64):
        return numbers
    return numbers.astype(jnp.float32 if jnp.issubdtype(numbers.dtype, jnp.floating) else float)


class _Table(Protocol):
    shape: tuple[int, int]


def is_table(values: object) -> TypeGuard[_Table]:
    """Whether this is a table of pandas, Polars or Arrow, which has time first."""
    return hasattr(values, "columns") and hasattr(values, "shape")


def series_of_numbers(values: object, name: str) -> Numbers:
    """`as_numbers`, with time as the last axis. A table of one column is that one series."""
    if is_table(values):
        num_rows, num_columns = values.shape
        if num_columns != 1:
            raise ValueError(
                f"{name} must have time last, but a table has it first: this one has {num_rows:,} rows and "
                f"{num_columns:,} columns. Pass one column, or np.asarray(table).T to take each column as a "
                "series (np.asarray(table) for each row). jaxcp.detect and jaxcp.screen take whole tables"
            )
        return as_numbers(values, name)[:, 0]
    series = as_numbers(values, name)
    if series.ndim == 0:
        raise ValueError(f"{name} must have shape [..., n] with time last, got a scalar")
    return series


def as_series(values: object, name: str = "y") -> Array:
    """Convert to floats with time as the last axis."""
    return as_floats(series_of_numbers(values, name), name)


def as_covariates(values: object) -> Numbers:
    """As `[..., p, n]`, in their own precision. A table of one column is one covariate."""
    covariates = series_of_numbers(values, "covariates")
    return covariates[None] if is_table(values) else covariates


def covariates_for(values: object, shape: tuple[int, ...]) -> Numbers:
    """`as_covariates`, checked against series of shape `[..., n]`."""
    covariates = as_covariates(values)
    if covariates.ndim < 2 or covariates.shape[-1] != shape[-1]:
        raise ValueError(f"covariates must have shape [..., p, {shape[-1]}], got {covariates.shape}")
    check_per_series(shape[:-1], covariates=jax.ShapeDtypeStruct(covariates.shape[:-2], float))
    return covariates


def as_weights(values: object, shape: tuple[int, ...]) -> Array | None:
    """A weight for each point of series of shape `[..., n]`, which they may share. 0 and NaN mean missing."""
    if values is None:
        return None
    weights = series_of_numbers(values, "weights") if is_table(values) else as_numbers(values, "weights")
    if not weights.ndim:
        weights = (jnp if isinstance(weights, Array) else np).broadcast_to(weights, shape[-1:])
    if weights.shape[-1] != shape[-1]:
        raise ValueError(
            f"weights must have shape [..., {shape[-1]}], one for each time, got {weights.shape}"
        )
    check_per_series(shape[:-1], weights=jax.ShapeDtypeStruct(weights.shape[:-1], float))
    if not isinstance(weights, jax.core.Tracer):
        known = np.asarray(weights)
        if (wrong := known[(known < 0) | np.isinf(known)]).size:
            raise ValueError(f"weights must be finite and at least 0, or NaN where missing; got {wrong[0]}")
    return as_floats(weights, "weights")


def marked_weights(weights: Array) -> Array:
    """NaN where a point is missing, and infinite where its weight is wrong."""
    return jnp.where(weights == 0, jnp.nan, jnp.where(weights < 0, jnp.inf, weights))


def as_key(key: PyTree) -> Array:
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
    holds: Callable[[PyTree], PyTree]

    def check(self, **options: object) -> None:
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

    def check_known(self, **options: PyTree) -> None:
        """As `check`, for an option that may come from the data: NaN for a series makes just that one not valid."""
        for name, value in options.items():
            is_per_series = not isinstance(value, jax.core.Tracer) and np.ndim(value) > 0
            rule = self._replace(holds=lambda x: self.holds(x) | (x != x)) if is_per_series else self
            rule.check(**{name: value})

    def check_scalar(self, **options: PyTree) -> None:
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


def check_static_count(minimum: int = 1, **options: object) -> None:
    """Check options that fix a shape, and so must be plain integers."""
    for name, value in options.items():
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
            raise ValueError(f"{name} must be a static integer of at least {minimum}, got {value!r}")


def check_choice(choices: Collection[str], **options: object) -> None:
    """Check options that pick an algorithm."""
    for name, value in options.items():
        if not isinstance(value, str) or value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_per_series(batch_shape: tuple[int, ...], **options: PyTree) -> None:
    """Check options that are one number, or one number for each series."""
    for name, value in options.items():
        shape = () if type(value) in (int, float) else np.shape(value)
        fits = all(size in (1, full) for size, full in zip(shape[::-1], batch_shape[::-1]))
        if len(shape) > len(batch_shape) or not fits:
            raise ValueError(f"{name} must broadcast to the batch's shape {batch_shape}, got shape {shape}")


def check_noise(**options: object) -> None:
    """Check noises. Passing `noise.gaussian` for `noise.gaussian()` is an easy slip."""
    for name, value in options.items():
        if not callable(value) or (
            getattr(value, "__module__", "") == "jaxcp.noise" and hasattr(value, "__code__")
        ):
            raise ValueError(
                f"{name} must be a function (key, shape), such as noise.gaussian(); got {value!r}"
            )


def check_callable(signature: str, **options: object) -> None:
    """Check options that are the user's own functions."""
    for name, value in options.items():
        if not callable(value):
            raise ValueError(f"{name} must be a function {signature}, got {value!r}")
