"""Check the arguments that the Bayesian functions share, and lay each series out for the recursion."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcp.backend.batching import like_batch, over_rows
from jaxcp.base import checks, limits, precision
from jaxcp.base.arrays import at_least
from jaxcp.base.gaps import Gaps
from jaxcp.models import Model, Normal
from jaxcp.models.normal import PUBLISHED_KAPPA0

Hazard = Any  # a probability, or a function from run lengths to probabilities


class Request(NamedTuple):
    """Checked arguments. Inside the compiled call, every leaf has one entry a series on axis 0."""

    x: Array
    covariates: Any
    model: Model
    hazard: Array  # a number, or a table by run length
    threshold: Any
    key_words: Array | None = None  # for a draw


class Problem(NamedTuple):
    """One series with its observed points first and its priors set. If it is not valid, it is harmless."""

    x: Array
    covariates: Array
    model: Model
    hazard: Array
    gaps: Gaps
    valid: Array


def choose_model(model: Model | None, *, is_filtering: bool = True, **priors: Any) -> Model:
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
            if given is not None and not (type(given) in (int, float) and given == default):
                raise ValueError(f"{name} must not be given beside model; set the model's own priors")
    model.check()
    return model.for_filtering() if is_filtering else model


def hazard_table(hazard: Hazard, width: int) -> Any:
    """A checked hazard: as it is, or a function's values at run lengths 1 to `width`."""
    if not callable(hazard):
        checks.PROBABILITY.check(hazard=hazard)
        return hazard
    table = jnp.broadcast_to(checks.as_floats(hazard(jnp.arange(1, width + 1)), "hazard"), (width,))
    if not isinstance(table, jax.core.Tracer) and not checks.SHARE.holds(table).all():
        raise ValueError("hazard must give a probability from 0 to 1 at every run length")
    # A function may forbid or force a change; logarithms need that to be only nearly so.
    return jnp.where(
        checks.SHARE.holds(table), jnp.clip(table, 1e-30, 1 - jnp.finfo(table.dtype).epsneg), jnp.nan
    )


def as_covariates(covariates: Any, model: Model, batch_shape: tuple[int, ...], n: int) -> Array | None:
    """Check covariates against a batch of series."""
    if covariates is None:
        return None
    if not model.of_one_channel.takes_covariates:
        raise ValueError("covariates must go with a model that uses them, such as models.Regression()")
    covariates = checks.as_covariates(covariates)
    if covariates.ndim < 2 or covariates.shape[-1] != n:
        raise ValueError(f"covariates must have shape [..., p, {n}], got {covariates.shape}")
    checks.check_per_series(batch_shape, covariates=jax.ShapeDtypeStruct(covariates.shape[:-2], float))
    return covariates


class Posed(NamedTuple):
    """A checked request, whose series may have had a level taken off."""

    request: Request
    level: Any
    is_hazard_a_table: bool

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.request.x.shape[: -1 - self.request.model.has_channels]

    def check_work(self, cap: int | None, passes: float, remedy: str) -> None:
        """Refuse too many passes of the filter."""
        x, n = self.request.x, self.request.x.shape[-1]
        num_channels = x.shape[-2] if self.request.model.has_channels else 1
        steps = passes * num_channels * n * min(n, cap or n)
        limits.check_work("x", (*self.batch_shape, n), steps, remedy)

    def run(self, function: Callable[..., Any], *args: Any, **static: Any) -> Any:
        """`function(request, *args, **static)` as one compiled call."""
        return _call(function, self.is_hazard_a_table, tuple(static.items()), self.request, args)


def pose(
    x: Any,
    hazard: Hazard,
    model: Model,
    covariates: Any,
    *,
    cap: int | None = None,
    threshold: Any = 0.5,
    pooled: bool = False,
) -> Posed:
    """Check the arguments. The series of a pooled batch keep their distance from each other."""
    x, level = checks.series_of_numbers(x, "x"), None
    if model.has_channels and x.ndim < 2:
        raise ValueError(f"x must have shape [..., channels, n] for this model, got {x.shape}")
    batch_shape, n = x.shape[: -1 - model.has_channels], x.shape[-1]
    if (name := model.of_one_channel.level) is None:
        x = precision.uncentred(x, "x")
    else:
        checks.check_per_series(x.shape[:-1], **{name: getattr(model.of_one_channel, name)})
        x, level = precision.centred(x, "x", shared_axes=len(batch_shape) if pooled else 0)
        model = model if level is None else model.shifted(-level)
    checks.check_per_series(batch_shape, hazard=None if callable(hazard) else hazard, threshold=threshold)
    covariates = as_covariates(covariates, model, batch_shape, n)
    table = hazard_table(hazard, num_slots(n, cap))
    return Posed(Request(x, covariates, model, table, threshold), level, callable(hazard))


def num_slots(n: int, cap: int | None) -> int:
    """How many run lengths are tracked. Exact inference rounds up to whole vectors."""
    return cap + 1 if cap is not None else 32 * math.ceil((n + 1) / 32)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _call(function: Callable[..., Any], is_table: bool, static: Any, request: Request, args: Any) -> Any:
    x, covariates, model, hazard, threshold, key_words = request
    batch_shape = x.shape[: -1 - model.has_channels]
    covariates = jnp.zeros((0, x.shape[-1])) if covariates is None else covariates
    per_series = (
        jnp.broadcast_to(covariates, batch_shape + covariates.shape[-2:]),
        model.broadcast(x.shape[:-1]),
        jnp.broadcast_to(hazard, batch_shape + (hazard.shape if is_table else ())),
        jnp.broadcast_to(threshold, batch_shape),
    )
    per_series = jax.tree.map(lambda leaf: leaf.astype(x.dtype), per_series)
    per_series = jax.tree.map(partial(like_batch, x, len(batch_shape)), (*per_series, key_words))
    request, options = Request(x, *per_series), dict(static)
    if options.get("pooled"):
        return function(
            jax.tree.map(lambda a: a.reshape(math.prod(batch_shape), *a.shape[len(batch_shape) :]), request),
            *args,
            **options,
        )
    return over_rows(lambda rows, args: function(rows, *args, **options), batch_shape, request, args)


def prepare(request: Request) -> Problem:
    """Lay out one series. A point is missing if any of its channels or covariates is."""
    x, covariates, model, hazard, *_ = request
    x, covariates = at_least(1, x), at_least(1, covariates)
    values = jnp.concatenate([jnp.atleast_2d(x), covariates])
    gaps = Gaps.of(values)
    x, covariates = gaps.pack(x, jnp.nan), gaps.pack(covariates, jnp.nan)
    is_sound = ~jnp.isinf(values).any() & jnp.all(model.supports(x) | (x != x)) & (gaps.size > 0)
    is_sound &= jnp.all(checks.PROBABILITY.holds(hazard))
    with_defaults = model.with_defaults(jnp.where(is_sound, x, jnp.nan), jnp.where(is_sound, covariates, 0))
    valid = is_sound & with_defaults.is_proper() & with_defaults.resolves(x)
    model = jax.tree.map(lambda leaf: jnp.where(valid, leaf, 1).astype(x.dtype), with_defaults)
    x, covariates = (jnp.where(valid & (a == a), a, 0) for a in (x, covariates))
    return Problem(x, covariates, model, jnp.where(valid, hazard, 0.5), gaps, valid)
