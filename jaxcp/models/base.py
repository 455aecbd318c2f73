"""The interface of a conjugate model."""

import abc
import dataclasses
import functools
import inspect
from typing import ClassVar, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxcp import scales
from jaxcp.base import checks, precision
from jaxcp.base.pytrees import Pytree, withdraw_inherited
from jaxcp.base.types import Number, Numbers, Shape


class Context(NamedTuple):
    """What a model may need besides a run's statistics and the new point."""

    count: Array  # type: ignore[assignment]
    """How many points the run holds, as a float."""
    table: PyTree
    """`model.tabulate(count)`."""
    previous: Array
    """The last `model.num_lags` observed points, newest first. The first point stands in for earlier ones."""
    covariates: Array
    """The new point's covariates, `[p]`."""
    weight: Array | None = None
    """The new point's weight; None if the call has no `weights`."""
    total_weight: Array | None = None
    """That of the run's points; `count` if the call has no `weights`."""
    elapsed: Array | None = None
    """The time since the run's first point. Missing points count only if `model.counts_time`."""

    @property
    def weights(self) -> tuple[Number, Array]:
        """The new point's weight and the run's, with 1 for each point if the call has no `weights`."""
        return 1.0 if self.weight is None else self.weight, cast(Array, self.total_weight)


class Moments(NamedTuple):
    """A mean and a variance. For a vector, that is its covariance matrix."""

    mean: Array
    variance: Array


class Model(Pytree):
    """A prior over a segment's parameters, as the two methods that describe one run of points.

    A subclass becomes a frozen dataclass and a pytree: declare its priors as annotated fields. Write the
    methods for one run and one point; jaxcp maps them over run lengths and series. Only `empty` and `add` are
    needed. `segment_moments`, `next_moments`, `supports`, `with_defaults`, `tabulate` and `num_lags` are
    optional, and the other methods are derived from these and the class variables.
    """

    rules: ClassVar[dict[str, checks.Rule]] = {}
    """What the fields that are not in `positive` must satisfy."""
    positive: ClassVar[tuple[str, ...]] = ()
    """The fields that must be positive. `fit_bocd` fits them on a log scale, and refuses a
    model that does not list them."""
    level: ClassVar[str | None] = None
    """The prior that, moved along with the data, leaves every density as it was. Float64 input can then be
    centred. A subclass that redefines a method must name it again."""
    vectors: ClassVar[tuple[str, ...]] = ()
    """The fields that hold a vector. Any other axes of a prior run over the batch."""
    takes_covariates: ClassVar[bool] = False
    takes_weights: ClassVar[bool] = False
    """Whether `add` heeds `context.weight`. A subclass that redefines `add` must say so again."""
    has_channels: ClassVar[bool] = False
    """Whether a point is a vector, and a series `[..., channels, n]`."""

    def __init_subclass__(cls) -> None:
        withdraw_inherited(cls, "level", ("empty", "add", "supports", "with_defaults"), default=None)
        withdraw_inherited(cls, "takes_weights", ("add",), default=False)
        for method in ("segment_moments", "next_moments", "segment_regressors", "moments_origin"):
            withdraw_inherited(cls, method, ("empty", "add"), default=getattr(Model, method))
        super().__init_subclass__()

    @abc.abstractmethod
    def empty(self, num_covariates: int) -> PyTree:
        """The statistics of a run with no points, as a pytree of floats."""

    @abc.abstractmethod
    def add(self, stats: PyTree, x: Array, context: Context) -> tuple[PyTree, Array]:
        """The statistics after one more point, and the log density with which the run predicted it."""

    def segment_moments(self, stats: PyTree, count: Array, total_weight: Array) -> Moments:
        """The posterior mean and variance of a segment's mean or rate, given the statistics of its points.

        `changepoint_posterior` needs it for `mean` and `sd`. A subclass that redefines `add` must give it again.
        """
        raise NotImplementedError

    def next_moments(self, stats: PyTree, context: Context) -> Moments:
        """The mean and variance of the density with which `add` predicts a point. `forecast` needs it."""
        raise NotImplementedError

    def segment_regressors(self, context: Context) -> Array | None:
        """Where the mean moves within a segment: the vector that weighs `segment_moments` at this point."""
        return None

    def moments_origin(self) -> Number:
        """What both methods measure their means from, so that a level far from zero costs them no digits."""
        return 0.0

    def defines(self, method: str) -> bool:
        """Whether each channel's model has that optional method."""
        return getattr(type(self.of_one_channel), method) is not getattr(Model, method)

    def tabulate(self, count: Array) -> PyTree:
        """Whatever depends on the count alone. It is computed once, and comes back as `context.table`."""
        return ()

    def supports(self, x: Array) -> Array:
        """Whether each finite value is possible under the model."""
        return jnp.ones_like(x, bool)

    def with_defaults(self, x: Array, covariates: Array) -> Self:
        """The model with the priors left as None set from one whole series; NaN where they can't be."""
        return self

    def supports_weighted(self, x: Array, weights: Array) -> Array:
        """`supports`, for a call with weights."""
        return self.supports(x)

    def with_weighted_defaults(self, x: Array, covariates: Array, weights: Array) -> Self:
        """`with_defaults`, for a call with weights."""
        return self.with_defaults(x, covariates)

    def resolves(self, x: Array) -> Array:
        """Whether one whole series shows more than the rounding of its floats."""
        return ~scales.moves_by_round_off(x)

    def for_filtering(self) -> Self:
        """The model with the defaults that `bocd`, `fit_bocd` and streams take in place of the data's."""
        return self

    def shifted(self, by: Numbers) -> Self:
        """The model of the data plus `by`. It needs a `level`."""
        if self.level is None or getattr(self, self.level) is None:
            return self
        level = precision.added(getattr(self, self.level), by)
        return dataclasses.replace(self, **{self.level: level})  # type: ignore[type-var]

    @property
    def of_one_channel(self) -> "Model":
        """The model that each channel gets."""
        return self

    def undeclared(self) -> list[str]:
        """The priors of classes that do not say which of them `fit_bocd` may change."""
        priors = [field.name for field in dataclasses.fields(self) if not field.metadata.get("static")]  # type: ignore[arg-type]
        names: list[str] = []
        for cls in type(self).__mro__:
            if {"positive", "fitted_fields"} & vars(cls).keys():
                break
            names += [name for name in inspect.get_annotations(cls) if name in priors]
        return [name for name in names if name not in self.fitted_fields]

    def moved(self, steps: dict[str, Array]) -> Self:
        """The model after a unit-free step in each of `fitted_fields`. All steps of zero change nothing."""
        return dataclasses.replace(
            self, **{name: getattr(self, name) * jnp.exp(steps[name]) for name in self.positive}
        )  # type: ignore[type-var]

    @property
    def fitted_fields(self) -> dict[str, Number]:
        """The priors that `fit_bocd` may change."""
        return {name: getattr(self, name) for name in self.positive}

    @property
    def num_lags(self) -> int:
        """How many earlier points `context.previous` holds."""
        return 0

    @property
    def counts_time(self) -> bool:
        """Whether `context.elapsed` must count missing points."""
        return False

    def broadcast(self, shape: Shape) -> Self:
        """The model with one value of every prior for each series, or channel, of `shape`."""
        priors = {}
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            if (value := getattr(self, field.name)) is not None and not field.metadata.get("static"):
                own = jnp.shape(value)[-1:] if field.name in self.vectors else ()
                outer = jnp.shape(value)[: jnp.ndim(value) - len(own)]
                checks.check_per_series(shape, **{field.name: jax.ShapeDtypeStruct(outer, float)})
                priors[field.name] = jnp.broadcast_to(value, shape + own)
        return dataclasses.replace(self, **priors)  # type: ignore[type-var]

    def _all_rules(self) -> dict[str, checks.Rule]:
        return self.rules | {name: checks.POSITIVE for name in self.positive if name not in self.rules}

    def unset(self) -> list[str]:
        """The priors that still await `with_defaults`."""
        return [name for name in self._all_rules() if getattr(self, name) is None]

    def check(self) -> None:
        """Raise for a prior that is known to be wrong."""
        for name, rule in self._all_rules().items():
            if getattr(self, name) is not None:
                rule.check(**{name: getattr(self, name)})

    def is_proper(self) -> Array:
        """Whether all priors are in range."""
        holds = (jnp.all(rule.holds(getattr(self, name))) for name, rule in self._all_rules().items())
        return functools.reduce(jnp.logical_and, holds, jnp.bool_(True))
