"""Check the arguments that the Bayesian functions share, and lay each series out for the recursion."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcp.core import checks
from jaxcp.core.batching import at_least, like_batch, over_rows
from jaxcp.core.gaps import Gaps
from jaxcp.models import Model, Normal

LONGEST_EXACT = 1_000_000
Hazard = Any  # a probability, or a function from run lengths to probabilities


class Request(NamedTuple):
    """Checked arguments. Inside the compiled call, every leaf has one entry a series on axis 0."""

    x: Array
    covariates: Any
    model: Model
    hazard: Array  # a number, or a table by run length
    threshold: Any


class Problem(NamedTuple):
    """One series with its observed points first and its priors set. If it is not valid, it is harmless."""

    x: Array
    covariates: Array
    model: Model
    hazard: Array
    gaps: Gaps
    valid: Array


def choose_model(model: Model | None, **priors: Any) -> Model:
    """The given model, or the default one with the given priors."""
    if model is None:
        model = Normal(**priors)
    elif not isinstance(model, Model):
        raise ValueError(
            f"model must be an instance of jaxcp.models.Model, such as models.Poisson(); got {model!r}"
        )
    else:
        for name, given in priors.items():
            default = getattr(Normal, name)
            if given is not default and not (type(given) in (int, float) and given == default):
                raise ValueError(f"{name} must not be given beside model; set the model's own priors")
    model.check()
    return model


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
    if not getattr(model, "model", model).takes_covariates:
        raise ValueError("covariates must go with a model that uses them, such as models.Regression()")
    covariates = checks.as_floats(covariates, "covariates")
    if covariates.ndim < 2 or covariates.shape[-1] != n:
        raise ValueError(f"covariates must have shape [..., p, {n}], got {covariates.shape}")
    checks.check_per_series(batch_shape, covariates=jax.ShapeDtypeStruct(covariates.shape[:-2], float))
    return covariates


def pose(
    function: Callable[..., Any],
    x: Any,
    hazard: Hazard,
    model: Model | None,
    covariates: Any,
    cap: int | None = None,
    threshold: Any = 0.5,
    **priors: Any,
) -> Callable[..., Any]:
    """Check the arguments, and bind them to `function(request, ...)` as one compiled call."""
    x, model = checks.as_series(x, "x"), choose_model(model, **priors)
    if model.has_channels and x.ndim < 2:
        raise ValueError(f"x must have shape [..., channels, n] for this model, got {x.shape}")
    batch_shape, n = x.shape[: -1 - model.has_channels], x.shape[-1]
    if cap is None and n > LONGEST_EXACT:
        raise ValueError(
            f"x must have at most {LONGEST_EXACT:,} points for exact inference, which takes n² steps; "
            "use bocd with max_run_length"
        )
    checks.check_per_series(batch_shape, hazard=None if callable(hazard) else hazard, threshold=threshold)
    covariates = as_covariates(covariates, model, batch_shape, n)
    table = hazard_table(hazard, num_slots(n, cap))
    request = Request(x, covariates, model, table, threshold)
    return lambda *args, **static: _call(function, callable(hazard), tuple(static.items()), request, args)


def num_slots(n: int, cap: int | None) -> int:
    """How many run lengths are tracked. Exact inference rounds up to whole vectors."""
    return cap + 1 if cap is not None else 32 * math.ceil((n + 1) / 32)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _call(function: Callable[..., Any], is_table: bool, static: Any, request: Request, args: Any) -> Any:
    x, covariates, model, hazard, threshold = request
    batch_shape = x.shape[: -1 - model.has_channels]
    covariates = jnp.zeros((0, x.shape[-1])) if covariates is None else covariates
    per_series = (
        jnp.broadcast_to(covariates, batch_shape + covariates.shape[-2:]),
        model.broadcast(x.shape[:-1]),
        jnp.broadcast_to(hazard, batch_shape + (hazard.shape if is_table else ())),
        jnp.broadcast_to(threshold, batch_shape),
    )
    per_series = jax.tree.map(lambda leaf: like_batch(x, len(batch_shape), leaf.astype(x.dtype)), per_series)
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
    x, covariates, model, hazard, _ = request
    x, covariates = at_least(1, x), at_least(1, covariates)
    values = jnp.concatenate([jnp.atleast_2d(x), covariates])
    gaps = Gaps.of(values)
    x, covariates = gaps.pack(x, jnp.nan), gaps.pack(covariates, jnp.nan)
    is_sound = ~jnp.isinf(values).any() & jnp.all(model.supports(x) | (x != x)) & (gaps.size > 0)
    is_sound &= jnp.all(checks.PROBABILITY.holds(hazard))
    with_defaults = model.with_defaults(jnp.where(is_sound, x, jnp.nan), jnp.where(is_sound, covariates, 0))
    valid = is_sound & with_defaults.is_proper()
    model = jax.tree.map(lambda leaf: jnp.where(valid, leaf, 1).astype(x.dtype), with_defaults)
    x, covariates = (jnp.where(valid & (a == a), a, 0) for a in (x, covariates))
    return Problem(x, covariates, model, jnp.where(valid, hazard, 0.5), gaps, valid)
