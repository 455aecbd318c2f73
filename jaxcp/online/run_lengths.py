"""BOCD on a stream."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike

from jaxcp import scales
from jaxcp.backend.entry import entry_point
from jaxcp.base import checks, precision
from jaxcp.base.gaps import Gaps
from jaxcp.base.pytrees import static
from jaxcp.bayes.problem import Hazard, choose_model, hazard_table
from jaxcp.bayes.recursion import ALARM_RUN_LENGTH, Filter, Runs, advance, summarise
from jaxcp.models import Model
from jaxcp.models.normal import GaussianModel
from jaxcp.online.stream import Detector, Info, origin_for


class _Memory(NamedTuple):
    runs: Runs
    seen: Array
    last_time: Array  # of the last observed point


class Bocd(Detector):
    """See `bocd`."""

    prior: Filter
    width: int = static(0)
    point_shape: tuple[int, ...] = static(())
    num_covariates: int = static(0)

    @property
    def _point_shapes(self) -> tuple[tuple[int, ...], int]:
        return self.point_shape, self.num_covariates

    def _start(self) -> Any:
        runs = self.prior.start(self.width, jnp.zeros(self.point_shape), self.num_covariates)
        return _Memory(runs, jnp.int32(0), jnp.int32(-1))

    def _accepts(self, memory: Any, x: Array) -> Array:
        model, hazard = self.prior.model, self.prior.hazard
        is_possible = model.is_proper() & checks.PROBABILITY.holds(hazard).all() & model.supports(x).all()
        if (null := self._null()) is None:
            return is_possible
        level, sd = null
        return is_possible & scales.resolves(jnp.minimum(abs(level), abs(x)), sd).all()

    def _null(self) -> tuple[Any, Any] | None:
        model = self.prior.model.of_one_channel
        return (model.mu0, model.sd) if isinstance(model, GaussianModel) else None

    def _advance(self, memory: Any, x: Array, covariates: Array, time: Array) -> tuple[Any, Info]:
        runs = memory.runs._replace(previous=jnp.where(memory.seen == 0, x, memory.runs.previous))
        runs, step = advance(self.prior, runs, x, covariates, capped=True)
        cp_prob, run_length = summarise(runs, capped=True)
        statistic = cp_prob * (memory.seen >= ALARM_RUN_LENGTH) + 0 * step.log_predictive
        info = Info(
            statistic > self.threshold,
            memory.last_time,
            statistic,
            jnp.bool_(True),
            cp_prob,
            run_length,
            step.log_predictive,
        )
        return _Memory(runs, memory.seen + 1, time), info


@entry_point
def bocd(
    *,
    hazard: Hazard = 0.04,
    mu0: ArrayLike | None = None,
    kappa0: ArrayLike = 1.0,
    alpha0: ArrayLike = 3.0,
    beta0: ArrayLike | None = None,
    threshold: ArrayLike = 0.5,
    model: Model | None = None,
    max_run_length: int = 255,
    warm_up: ArrayLike | None = None,
    num_channels: int | None = None,
    num_covariates: int = 0,
) -> Detector:
    """`jaxcp.bocd` for a stream. It can't look ahead for its priors, so give them, or give `warm_up`.

    Args:
        max_run_length: Longer runs are merged into one. A step takes time in proportion to it.
        warm_up: Earlier data, `[n]` or `[channels, n]`, from which to set the priors that you leave out.
        num_channels: For `models.Channels`, unless `warm_up` or the priors show it.
        num_covariates: How many covariates come with each point, for `models.Regression`.
    """
    model = choose_model(model, mu0=mu0, kappa0=kappa0, alpha0=alpha0, beta0=beta0)
    checks.check_static_count(minimum=ALARM_RUN_LENGTH + 1, max_run_length=max_run_length)
    checks.check_static_count(minimum=0, num_covariates=num_covariates)
    checks.SHARE.check_scalar(threshold=threshold)
    checks.check_per_series((), hazard=None if callable(hazard) else hazard)
    history = None if warm_up is None else checks.series_of_numbers(warm_up, "warm_up")
    if history is not None and history.ndim != 1 + model.has_channels:
        raise ValueError(
            f"warm_up must have shape {'[channels, n]' if model.has_channels else '[n]'}, got {history.shape}"
        )
    point_shape: tuple[int, ...] = ()
    if model.has_channels:
        shown = [len(a) for a in jax.tree.leaves((history, model)) if jnp.ndim(a)]
        num_channels = num_channels or next(iter(shown), None)
        checks.check_static_count(num_channels=num_channels)
        point_shape = (num_channels or 0,)
    if history is not None:
        model = _warmed_up(model, history, num_covariates)
    if unset := model.unset():
        raise ValueError(
            f"{' and '.join(unset)} must be given for a stream, or set from earlier data with warm_up="
        )
    origin = _origin_of(model, point_shape)
    model = model if origin is None else model.shifted(-origin)
    width = max_run_length + 1
    prior = _filter(model.broadcast(point_shape), hazard_table(hazard, width), width)
    return Bocd(threshold, prior, width, point_shape, num_covariates, origin=origin)


def _origin_of(model: Model, point_shape: tuple[int, ...]) -> np.ndarray | None:
    own = model.of_one_channel
    if not isinstance(own, GaussianModel) or own.level is None:
        return None
    with jax.ensure_compile_time_eval():  # a detector must be the same whether or not it is made inside `jit`
        return origin_for(own.mu0, own.broadcast(point_shape).sd)


def _warmed_up(model: Model, history: Any, num_covariates: int) -> Model:
    """The model with the priors that were left out set from earlier data."""
    if model.of_one_channel.level is None:
        history, level = precision.uncentred(history, "warm_up"), None
    else:
        history, level = precision.centred(history, "warm_up")
    model = (model if level is None else model.shifted(-level)).broadcast(history.shape[:-1])
    gaps = Gaps.of(history)
    covariates = gaps.pack(jnp.ones((num_covariates, history.shape[-1])), 0)
    model = model.with_defaults(gaps.pack(history, jnp.nan), covariates)
    if not isinstance(proper := model.is_proper(), jax.core.Tracer) and not proper:
        raise ValueError(
            "warm_up must hold at least two finite points that differ by more than round-off, and no infinity"
        )
    return model if level is None else model.shifted(level)


@partial(jax.jit, static_argnames="width")
def _filter(model: Model, hazard: Array, width: int) -> Filter:
    model, hazard = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), (model, hazard))
    return Filter.of(model, hazard, width, hazard.dtype)
