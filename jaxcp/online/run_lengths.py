"""BOCD (Adams and MacKay, 2007) on a stream."""

from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike

from jaxcp.backend.entry import entry_point
from jaxcp.backend.vectors import shifted_in
from jaxcp.base import checks
from jaxcp.base.arrays import at
from jaxcp.base.gaps import Gaps
from jaxcp.base.pytrees import static
from jaxcp.base.types import Number, Numbers, Shape
from jaxcp.bayes.alarms import hazard_for, lag_rule, recent_change
from jaxcp.bayes.recursion import ALARM_RUN_LENGTH, Filter, Known, Runs, advance, summarise
from jaxcp.bayes.request import Hazard, centred_for, check_takes_weights, choose_model, hazard_table
from jaxcp.models import Model
from jaxcp.models.normal import GaussianModel
from jaxcp.online.detector import Detector, Setting, settings_of, with_blanks
from jaxcp.online.origins import origin_for
from jaxcp.online.stream import Point

_PRIOR_TOLERANCE = 1e-6  # a warm-up rounds otherwise on other hardware


class Waiting(NamedTuple):
    """What an alarm with a lag remembers. Zeros suit a state that was saved without it."""

    seen_at_alarm: Array  # the points observed before the last one
    num_skipped: Array  # by run length, the missing points since the run began

    def after(self, num_skipped: Array, seen: Array, *, is_alarm: Array) -> "Waiting":
        """After a point that followed `seen` observed ones, and then `num_skipped` missing ones."""
        had_begun = jnp.arange(len(self.num_skipped)) > 0
        grown = jnp.where(had_begun, self.num_skipped + num_skipped, 0)
        return Waiting(jnp.where(is_alarm, seen, self.seen_at_alarm), shifted_in(self.num_skipped, grown))


class BocdMemory(NamedTuple):
    """The run-length posterior."""

    runs: Runs
    seen: Array  # how many points were observed
    last_time: Array  # of the last of them
    waiting: Waiting | None = None


@with_blanks
class BocdInfo(NamedTuple):
    """The fields of `Info`, and BOCD's own."""

    alarm: Array
    onset: Array
    statistic: Array
    valid: Array | bool
    cp_prob: Array
    """The probability of a change at the point before; with `lag`, within that many points."""
    run_length_map: Array
    """The most probable run length; -1 at a skipped point."""
    log_predictive: Array
    """The log density of the point. These sum to the log evidence."""


class StreamingBocd(Detector):
    """See `bocd`."""

    prior: Filter
    width: int = static(0)
    channel_shape: Shape = static(())
    covariate_count: int = static(0)
    is_weighted: bool = static(False)
    lag: Number | None = None

    optional_memory: ClassVar = ("waiting",)

    @property
    def takes_weights(self) -> bool:
        return self.is_weighted

    @property
    def point_shape(self) -> Shape:
        return self.channel_shape

    @property
    def num_covariates(self) -> int:
        return self.covariate_count

    def start(self) -> BocdMemory:
        runs = self.prior.start(
            self.width, jnp.zeros(self.point_shape), self.num_covariates, is_weighted=self.is_weighted
        )
        waiting = None if self.lag is None else Waiting(jnp.int32(0), jnp.zeros(self.width, "int32"))
        return BocdMemory(runs, seen=jnp.int32(0), last_time=jnp.int32(-1), waiting=waiting)

    def advance(self, memory: BocdMemory, point: Point) -> tuple[BocdMemory, BocdInfo]:
        # The first point stands in for the lags before it.
        runs = memory.runs._replace(previous=jnp.where(memory.seen == 0, point.x, memory.runs.previous))
        model, num_skipped = self.prior.model, point.time - memory.last_time - 1
        known = Known(point.covariates, point.weight, num_skipped.astype(point.x.dtype))
        runs, step = advance(self.prior, runs, point.x, known, capped=True)
        cp_prob, run_length = summarise(runs, capped=True)
        if (waiting := memory.waiting) is None:
            statistic, onset = cp_prob * (memory.seen >= ALARM_RUN_LENGTH), memory.last_time
        else:
            since_alarm = memory.seen - waiting.seen_at_alarm
            cp_prob, statistic, length = recent_change(runs, jnp.asarray(self.lag), memory.seen, since_alarm)
            waiting = waiting.after(num_skipped, memory.seen, is_alarm=statistic > self.threshold)
            onset = point.time + 1 - length - at(waiting.num_skipped, length)
        nan_if_impossible = 0 * step.log_predictive
        statistic += nan_if_impossible
        info = BocdInfo(
            alarm=statistic > self.threshold,
            onset=onset,
            statistic=statistic,
            valid=True if point.weight is None else model.supports_weighted(point.x, point.weight).all(),
            cp_prob=cp_prob,
            run_length_map=run_length,
            log_predictive=step.log_predictive,
        )
        return BocdMemory(runs, memory.seen + 1, point.time, waiting), info

    def accepts(self, memory: BocdMemory, x: Array) -> Array:
        model, hazard = self.prior.model, self.prior.hazard
        return (
            model.is_proper()
            & checks.PROBABILITY.holds(hazard).all()
            & (self.lag is None or lag_rule(self.width - 1).holds(self.lag))
            & (self.is_weighted or model.supports(x).all())
        )

    @property
    def learns_level(self) -> bool:
        return True

    def expected_noise(self) -> tuple[Number, Number] | None:
        model = self.prior.model.of_one_channel
        return (model.mu0, model.sd) if isinstance(model, GaussianModel) else None

    def shifted_memory(self, memory: BocdMemory, by: np.ndarray) -> BocdMemory:
        lags = memory.runs.previous
        return memory._replace(runs=memory.runs._replace(previous=lags + by.astype(lags.dtype)))

    def settings(self) -> dict[str, Setting]:
        model = self.prior.model.of_one_channel
        priors = settings_of(model, _PRIOR_TOLERANCE)
        if isinstance(model, GaussianModel):
            priors["mu0"] = self.level_setting()
        return {"model": Setting(type(model).__name__), **priors}


@entry_point
def bocd(
    *,
    hazard: Hazard | None = None,
    mu0: ArrayLike | None = None,
    kappa0: ArrayLike = 1.0,
    alpha0: ArrayLike = 3.0,
    beta0: ArrayLike | None = None,
    threshold: Number = 0.5,
    lag: Number | None = None,
    model: Model | None = None,
    max_run_length: int = 255,
    warm_up: ArrayLike | None = None,
    num_channels: int | None = None,
    num_covariates: int = 0,
    weighted: bool = False,
) -> Detector:
    """`jaxcp.bocd` for a stream. It can't look ahead for its priors, so give them, or give `warm_up`.

    Args:
        lag: Alarm on the chance that the run is at most this long. None is the published rule.
        max_run_length: Longer runs are merged into one. A step takes time in proportion to it.
        warm_up: Earlier data, `[n]` or `[channels, n]`, from which to set the priors that you leave out.
        num_channels: For `models.Channels`, unless `warm_up` or the priors show it.
        num_covariates: How many covariates come with each point, for `models.Regression`.
        weighted: Whether `run` and `step` will be given `weights`. The points of `warm_up` count as of weight 1.
    """
    model = choose_model(model, mu0=mu0, kappa0=kappa0, alpha0=alpha0, beta0=beta0)
    checks.check_static_count(minimum=ALARM_RUN_LENGTH + 1, max_run_length=max_run_length)
    if weighted:
        check_takes_weights(model)
    checks.check_static_count(minimum=0, num_covariates=num_covariates)
    checks.SHARE.check_scalar(threshold=threshold)
    if lag is not None:
        lag_rule(max_run_length).check_scalar(lag=lag)
    hazard = hazard_for(lag, hazard)
    if not callable(hazard) and np.ndim(hazard):
        raise ValueError(
            f"hazard must be one number or a function for a stream, got shape {np.shape(hazard)}. To vary it "
            "with time, go on from the same state with a detector of another hazard"
        )
    history = None if warm_up is None else checks.series_of_numbers(warm_up, "warm_up")
    if history is not None and history.ndim != 1 + model.has_channels:
        expected = "[channels, n]" if model.has_channels else "[n]"
        raise ValueError(f"warm_up must have shape {expected}, got {history.shape}")
    point_shape = (_count_channels(num_channels, history, model),) if model.has_channels else ()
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
    return StreamingBocd(
        threshold, prior, width, point_shape, num_covariates, bool(weighted), lag, origin=origin
    )


def _count_channels(given: int | None, history: Numbers | None, model: Model) -> int:
    shown = (len(leaf) for leaf in jax.tree.leaves((history, model)) if np.ndim(leaf))
    count = given or next(shown, None)
    checks.check_static_count(num_channels=count)
    return count or 0


def _origin_of(model: Model, point_shape: Shape) -> np.ndarray | None:
    own = model.of_one_channel
    if not isinstance(own, GaussianModel) or own.level is None:
        return None
    with jax.ensure_compile_time_eval():  # a detector must be the same whether or not it is made inside `jit`
        return origin_for(own.mu0, own.broadcast(point_shape).sd)


def _warmed_up(model: Model, history: Numbers, num_covariates: int) -> Model:
    """The model with the priors that were left out set from earlier data."""
    series, level, model = centred_for(model, history, "warm_up")
    gaps = Gaps.of(series)
    covariates = gaps.pack(jnp.ones((num_covariates, series.shape[-1])), 0)
    model = model.broadcast(series.shape[:-1]).with_defaults(gaps.pack(series, jnp.nan), covariates)
    is_proper = model.is_proper()
    if not isinstance(is_proper, jax.core.Tracer) and not is_proper:
        raise ValueError(
            "warm_up must hold at least two finite points that differ by more than round-off, and no infinity"
        )
    return model if level is None else model.shifted(level)


@partial(jax.jit, static_argnames="width")
def _filter(model: Model, hazard: Array, width: int) -> Filter:
    model, hazard = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), (model, hazard))
    return Filter.of(model, hazard, width, hazard.dtype)
