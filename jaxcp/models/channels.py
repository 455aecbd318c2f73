"""Several channels that change together."""

import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxcp.base.types import Number, Numbers
from jaxcp.models.base import Context, Model, Moments
from jaxcp.models.normal import Normal


class Channels(Model):
    """Independent channels with the same changepoints. Series are `[..., channels, n]`.

    A time at which any channel is missing is skipped, and the channels share their weights.

    Attributes:
        model: Each channel's model. Its priors are numbers, or arrays with one entry a channel.
    """

    model: Model = dataclasses.field(default_factory=Normal)

    has_channels: ClassVar = True

    def broadcast(self, shape: tuple[int, ...]) -> Self:
        return dataclasses.replace(self, model=self.model.broadcast(shape))

    def _each(self, method: str, in_axes: PyTree, *args: PyTree) -> PyTree:
        """A method of each channel's model. `in_axes` says which axis of each argument runs over channels."""
        return jax.vmap(lambda model, *args: getattr(model, method)(*args), (0, *in_axes))(self.model, *args)

    def empty(self, num_covariates: int) -> PyTree:
        return jax.vmap(lambda model: model.empty(num_covariates))(self.model)

    def add(self, stats: PyTree, x: Array, context: Context) -> tuple[PyTree, Array]:
        stats, log_densities = self._each("add", [0, 0, _CONTEXT_AXES], stats, x, context)
        return stats, jnp.asarray(sum(log_densities))

    def segment_moments(self, stats: PyTree, count: Array, total_weight: Array) -> Moments:
        return self._each("segment_moments", [0, None, None], stats, count, total_weight)

    def next_moments(self, stats: PyTree, context: Context) -> Moments:
        return self._each("next_moments", [0, _CONTEXT_AXES], stats, context)

    def segment_regressors(self, context: Context) -> Array | None:
        return self._each("segment_regressors", [_CONTEXT_AXES], context)

    def moments_origin(self) -> Number:
        return self._each("moments_origin", [])

    def tabulate(self, count: Array) -> PyTree:
        return self._each("tabulate", [None], count)

    def supports(self, x: Array) -> Array:
        return self._each("supports", [0], x)

    def with_defaults(self, x: Array, covariates: Array) -> Self:
        return dataclasses.replace(self, model=self._each("with_defaults", [0, None], x, covariates))

    def supports_weighted(self, x: Array, weights: Array) -> Array:
        return self._each("supports_weighted", [0, None], x, weights)

    def with_weighted_defaults(self, x: Array, covariates: Array, weights: Array) -> Self:
        each = self._each("with_weighted_defaults", [0, None, None], x, covariates, weights)
        return dataclasses.replace(self, model=each)

    def resolves(self, x: Array) -> Array:
        return self._each("resolves", [0], x).all()

    def for_filtering(self) -> Self:
        return dataclasses.replace(self, model=self.model.for_filtering())

    def shifted(self, by: Numbers) -> Self:
        return dataclasses.replace(self, model=self.model.shifted(by))

    @property
    def of_one_channel(self) -> Model:
        return self.model

    def moved(self, steps: dict[str, Array]) -> Self:
        return dataclasses.replace(self, model=self.model.moved(steps))

    @property
    def fitted_fields(self) -> dict[str, Number]:
        return self.model.fitted_fields

    @property
    def num_lags(self) -> int:
        return self.model.num_lags

    @property
    def counts_time(self) -> bool:
        return self.model.counts_time

    def unset(self) -> list[str]:
        return self.model.unset()

    def check(self) -> None:
        if not isinstance(self.model, Model) or self.model.has_channels:
            raise ValueError(f"model must describe one channel, such as models.Normal(); got {self.model!r}")
        self.model.check()

    def is_proper(self) -> Array:
        return self.model.is_proper()


_CONTEXT_AXES = Context(count=None, table=0, previous=1, covariates=None)  # type: ignore[arg-type]
