"""Check the arguments that the Bayesian functions share."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, PyTree

from jaxcp.backend.batching import on_flat_batch, sharded_like
from jaxcp.backend.compiling import program
from jaxcp.backend.shapes import Work, in_rounded_shape
from jaxcp.backend.vectors import whole_vectors
from jaxcp.base import checks, limits, precision
from jaxcp.base.arrays import merge_leading_axes
from jaxcp.base.types import Numbers, Shape
from jaxcp.models import Model, Normal
from jaxcp.models.normal import PUBLISHED_KAPPA0

Result = TypeVar("Result")
Hazard = ArrayLike | Callable[[Array], ArrayLike]  # probabilities, or a function from run lengths to them

_LEAST_HAZARD = 1e-30
_UNUSED_HAZARD = 0.5  # beside one that varies with time


class Inputs(NamedTuple):
    """The arrays of a request. Inside the compiled call, every leaf has one entry a series on axis 0."""

    x: Array
    covariates: PyTree  # None until the compiled call
    model: Model
    hazard: ArrayLike  # a number, or a table by run length
    options: PyTree  # the function's own, each a number
    key_words: Array | None = None  # for a draw
    weights: Array | None = None
    hazard_by_time: Array | None = None

    @property
    def batch_shape(self) -> Shape:
        return self.x.shape[: -2 if self.model.has_channels else -1]


class Request(NamedTuple):
    """Checked arguments, whose series may have had a level taken off."""

    inputs: Inputs
    level: Numbers | None
    is_hazard_a_table: bool
    is_pooled: bool
    cap: int | None
    passes: float = 1  # of the filter, or their like in time

    def within_limits(self, passes: float, remedy: str) -> "Request":
        """Refuse too many passes of the filter."""
        x, n = self.inputs.x, self.inputs.x.shape[-1]
        num_channels = x.shape[-2] if self.inputs.model.has_channels else 1
        steps = passes * num_channels * n * min(n, self.cap or n)
        limits.check_work("x", (*self.inputs.batch_shape, n), steps, remedy)
        return self._replace(passes=passes)

    def run(
        self,
        function: Callable[..., Result],
        *traced: PyTree,
        timed: tuple[str, ...],
        **static: object,
    ) -> Result:
        """`function(inputs, *traced, **static)` as one compiled call. `timed` names its fields that end in time."""
        inputs, fixed = self.inputs, (function, self.is_hazard_a_table, self.is_pooled, tuple(static.items()))

        def call(series: tuple[Array, Array | None, Array | None, Array | None]) -> Result:
            x, covariates, weights, by_time = series
            rounded = inputs._replace(x=x, covariates=covariates, weights=weights, hazard_by_time=by_time)
            if self.is_hazard_a_table and x.shape != inputs.x.shape:  # no observed run is so long
                spare = num_slots(x.shape[-1], self.cap) - np.size(inputs.hazard)
                rounded = rounded._replace(hazard=np.pad(inputs.hazard, (0, spare), "edge"))
            return _run(*fixed, rounded, traced)

        def steps_a_point(n: int) -> float:
            return self.passes * min(n, self.cap or n)

        work = Work(
            (fixed, type(inputs.model)), steps_a_point, timed, inputs.model, ("run_length_posterior",)
        )
        batch_shape = inputs.batch_shape if self._has_only_shared_options() and not self.is_pooled else None
        series = inputs.x, inputs.covariates, inputs.weights, inputs.hazard_by_time
        return in_rounded_shape(work, call, series, batch_shape)

    def _has_only_shared_options(self) -> bool:
        inputs = self.inputs
        hazard = None if self.is_hazard_a_table else inputs.hazard
        numbers = jax.tree.leaves((inputs.model, hazard, inputs.options, inputs.key_words))
        by_time = jax.tree.leaves((inputs.weights, inputs.hazard_by_time))
        has_one_of_each = np.ndim(inputs.covariates) <= 2 and all(values.ndim == 1 for values in by_time)
        return has_one_of_each and not any(map(np.ndim, numbers))


def check_request(
    x: ArrayLike,
    hazard: Hazard,
    model: Model,
    covariates: ArrayLike | None,
    weights: ArrayLike | None,
    *,
    cap: int | None = None,
    pooled: bool = False,
    **options: ArrayLike | None,
) -> Request:
    """Check the arguments. The series of a pooled batch keep their distance from each other.

    Each of the function's own `options` is one number, or one for each series.
    """
    given = checks.series_of_numbers(x, "x")
    if model.has_channels and given.ndim < 2:
        raise ValueError(f"x must have shape [..., channels, n] for this model, got {given.shape}")
    batch_shape, n = given.shape[: -2 if model.has_channels else -1], given.shape[-1]
    series, level, model = centred_for(model, given, "x", shared_axes=len(batch_shape) if pooled else 0)
    checks.check_per_series(batch_shape, **options)
    regressors = _checked_covariates(covariates, model, batch_shape, n)
    by_time = _hazard_by_time(hazard, batch_shape, n)
    table = hazard_table(hazard, num_slots(n, cap)) if by_time is None else _UNUSED_HAZARD
    inputs = Inputs(series, regressors, model, table, options, hazard_by_time=by_time)
    if weights is not None:
        check_takes_weights(model)
        inputs = inputs._replace(weights=checks.as_weights(weights, (*batch_shape, n)))
    return Request(inputs, level, callable(hazard), pooled, cap)


def check_takes_weights(model: Model) -> None:
    """Refuse a model that would ignore them."""
    if not model.of_one_channel.takes_weights:
        raise ValueError(
            f"weights must go with a model that heeds them. In class {type(model.of_one_channel).__name__}, use "
            "context.weight in `add`, and set `takes_weights = True`"
        )


def centred_for(
    model: Model, x: Numbers, name: str, shared_axes: int = 0
) -> tuple[Array, Numbers | None, Model]:
    """The series in the working precision, any level that was taken off them, and the model for what is left."""
    own = model.of_one_channel
    if own.level is None:
        return precision.uncentred(x, name), None, model
    checks.check_per_series(x.shape[:-1], **{own.level: getattr(own, own.level)})
    series, level = precision.centred(x, name, shared_axes=shared_axes)
    return series, level, model if level is None else model.shifted(-level)


def choose_model(model: Model | None, *, is_filtering: bool = True, **priors: PyTree) -> Model:
    """The given model, or the default one with the given priors."""
    if model is None:
        model = Normal(**priors)
    elif not isinstance(model, Model):
        raise ValueError(
            f"model must be an instance of jaxcp.models.Model, such as models.Poisson(); got {model!r}"
        )
    else:
        for name, given in priors.items():
            default = PUBLISHED_KAPPA0 if name == "kappa0" and is_filtering else getattr(Normal, name)
            is_default = given is None or (type(given) in (int, float) and given == default)
            if not is_default:
                raise ValueError(f"{name} must not be given beside model; set the model's own priors")
    model.check()
    return model.for_filtering() if is_filtering else model


def num_slots(n: int, cap: int | None) -> int:
    """How many run lengths are tracked. Without a cap, a few spare ones stay empty."""
    return whole_vectors(n + 1) if cap is None else cap + 1


def hazard_table(hazard: Hazard, width: int) -> ArrayLike:
    """A checked hazard: as it is, or a function's values at run lengths 1 to `width`."""
    if not callable(hazard):
        checks.PROBABILITY.check(hazard=hazard)
        return hazard
    table = jnp.broadcast_to(checks.as_floats(hazard(jnp.arange(1, width + 1)), "hazard"), (width,))
    if not isinstance(table, jax.core.Tracer) and not checks.SHARE.holds(table).all():
        raise ValueError("hazard must give a probability from 0 to 1 at every run length")
    return strictly_between(table)


def strictly_between(hazards: Array) -> Array:
    """Hazards may forbid or force a change, but logarithms need that to be only nearly so. NaN if out of range."""
    nearly = jnp.clip(hazards, _LEAST_HAZARD, 1 - jnp.finfo(hazards.dtype).epsneg)
    return jnp.where(checks.SHARE.holds(hazards), nearly, jnp.nan)


def _hazard_by_time(hazard: Hazard, batch_shape: Shape, n: int) -> Array | None:
    """The hazard as `[..., n]`, unless it is a function, or one number for each series."""
    shape = () if callable(hazard) else np.shape(hazard)
    is_per_series = _broadcasts(shape, batch_shape)
    is_by_time = bool(shape) and _broadcasts(shape, (*batch_shape, n))
    if is_per_series:
        if is_by_time and shape[-1] > 1:
            warnings.warn(
                f"hazard of shape {shape} fits both the batch and time, and is taken as one for each series. "
                "Say which with an axis more: hazard[..., None] for each series, or hazard[None] for each time",
                stacklevel=2,
            )
        return None
    if not is_by_time:
        raise ValueError(
            f"hazard must broadcast to the batch's shape {batch_shape}, or to {(*batch_shape, n)} to vary "
            f"with time; got shape {shape}"
        )
    chances = checks.as_numbers(hazard, "hazard")
    checks.SHARE.check_known(hazard=chances)
    xp = jnp if isinstance(chances, Array) else np
    return checks.as_floats(xp.broadcast_to(chances, (*shape[:-1], n)), "hazard")


def _broadcasts(shape: Shape, to: Shape) -> bool:
    return len(shape) <= len(to) and all(size in (1, full) for size, full in zip(shape[::-1], to[::-1]))


def _checked_covariates(
    covariates: ArrayLike | None, model: Model, batch_shape: Shape, n: int
) -> Array | None:
    if covariates is None:
        return None
    if not model.of_one_channel.takes_covariates:
        raise ValueError("covariates must go with a model that uses them, such as models.Regression()")
    return checks.as_floats(checks.covariates_for(covariates, (*batch_shape, n)), "covariates")


@partial(program, static=("function", "is_hazard_a_table", "is_pooled", "static"))
def _run(
    function: Callable[..., Result],
    is_hazard_a_table: bool,
    is_pooled: bool,
    static: tuple[tuple[str, object], ...],
    inputs: Inputs,
    traced: PyTree,
) -> Result:
    x, batch_shape = inputs.x, inputs.batch_shape
    table_shape = jnp.shape(inputs.hazard) if is_hazard_a_table else ()
    covariates = jnp.zeros((0, x.shape[-1])) if inputs.covariates is None else inputs.covariates

    def for_each_series(values: PyTree, own_shape: Shape = ()) -> PyTree:
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, batch_shape + own_shape), values)

    floats = {
        "covariates": for_each_series(covariates, covariates.shape[-2:]),
        "model": inputs.model.broadcast(x.shape[:-1]),
        "hazard": for_each_series(inputs.hazard, table_shape),
        "options": for_each_series(inputs.options),
        "weights": for_each_series(inputs.weights, x.shape[-1:]),
        "hazard_by_time": for_each_series(inputs.hazard_by_time, x.shape[-1:]),
    }
    beside_x = jax.tree.map(lambda leaf: leaf.astype(x.dtype), floats) | {"key_words": inputs.key_words}
    inputs = Inputs(x, **jax.tree.map(partial(sharded_like, x, len(batch_shape)), beside_x))

    def on_rows(rows: Inputs, traced: PyTree) -> Result:
        return function(rows, *traced, **dict(static))

    if is_pooled:  # one result for the whole batch
        return on_rows(jax.tree.map(lambda leaf: merge_leading_axes(leaf, len(batch_shape)), inputs), traced)
    return on_flat_batch(on_rows, batch_shape, inputs, traced, fold_vmap=False)
