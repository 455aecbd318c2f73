"""The interface of a conjugate model."""

import abc
import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxcp.core import checks
from jaxcp.core.pytrees import Pytree


class Context(NamedTuple):
    """What a model may need besides a run's statistics and the new point."""

    count: Array  # type: ignore[assignment]
    """How many points the run holds, as a float."""
    table: Any
    """`model.tabulate(count)`."""
    previous: Array
    """The last `model.num_lags` observed points, newest first. The first point stands in for earlier ones."""
    covariates: Array
    """The new point's covariates, `[p]`."""


class Model(Pytree):
    """A prior over a segment's parameters, as the two methods that describe one run of points.

    A subclass becomes a frozen dataclass and a pytree: declare its priors as annotated fields. Write the
    methods for one run and one point; jaxcp maps them over run lengths and series.
    """

    rules: ClassVar[dict[str, checks.Rule]] = {}
    positive: ClassVar[tuple[str, ...]] = ()
    """The fields that `fit_bocd` fits on a log scale."""
    vectors: ClassVar[tuple[str, ...]] = ()
    """The fields that hold a vector. Any other axes of a prior run over the batch."""
    takes_covariates: ClassVar[bool] = False
    has_channels: ClassVar[bool] = False
    """Whether a point is a vector, and a series `[..., channels, n]`."""

    @abc.abstractmethod
    def empty(self, num_covariates: int) -> Any:
        """The statistics of a run with no points, as a pytree of floats."""

    @abc.abstractmethod
    def add(self, stats: Any, x: Array, context: Context) -> tuple[Any, Array]:
        """The statistics after one more point, and the log density with which the run predicted it."""

    def tabulate(self, count: Array) -> Any:
        """Whatever depends on the count alone. It is computed once, and comes back as `context.table`."""
        return ()

    def supports(self, x: Array) -> Array:
        """Whether each finite value is possible under the model."""
        return jnp.ones_like(x, bool)

    def with_defaults(self, x: Array, covariates: Array) -> Self:
        """The model with the priors left as None set from one whole series; NaN where they can't be."""
        return self

    def moved(self, steps: dict[str, Array]) -> Self:
        """The model after a unit-free step in each of `fitted_fields`. All steps of zero change nothing."""
        return dataclasses.replace(
            self, **{name: getattr(self, name) * jnp.exp(steps[name]) for name in self.positive}
        )  # type: ignore[type-var]

    @property
    def fitted_fields(self) -> dict[str, Array]:
        """The priors that `fit_bocd` may change."""
        return {name: getattr(self, name) for name in self.positive}

    @property
    def num_lags(self) -> int:
        """How many earlier points `context.previous` holds."""
        return 0

    def broadcast(self, shape: tuple[int, ...]) -> Self:
        """The model with one value of every prior for each series, or channel, of `shape`."""
        priors = {}
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            if (value := getattr(self, field.name)) is not None and not field.metadata.get("static"):
                own = jnp.shape(value)[-1:] if field.name in self.vectors else ()
                outer = jnp.shape(value)[: jnp.ndim(value) - len(own)]
                checks.check_per_series(shape, **{field.name: jax.ShapeDtypeStruct(outer, float)})
                priors[field.name] = jnp.broadcast_to(value, shape + own)
        return dataclasses.replace(self, **priors)  # type: ignore[type-var]

    def unset(self) -> list[str]:
        """The priors that still await `with_defaults`."""
        return [name for name in self.rules if getattr(self, name) is None]

    def check(self) -> None:
        """Raise for a prior that is known to be wrong."""
        for name, rule in self.rules.items():
            if getattr(self, name) is not None:
                rule.check(**{name: getattr(self, name)})

    def is_proper(self) -> Array:
        """Whether all priors are in range."""
        holds = (jnp.all(rule.holds(getattr(self, name))) for name, rule in self.rules.items())
        return functools.reduce(jnp.logical_and, holds, jnp.bool_(True))
