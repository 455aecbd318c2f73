"""What all online detectors share: the clock, missing and infinite points, batches and blocks."""

import abc
import dataclasses
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import ArrayLike

from jaxcp import scales
from jaxcp.backend.batching import in_chunks, like_batch, on_flat_batch
from jaxcp.backend.cpu.fusion import fused
from jaxcp.backend.entry import entry_point
from jaxcp.backend.loops import long_scan, spare_steps
from jaxcp.backend.schedules import LANES
from jaxcp.base import checks, precision
from jaxcp.base.arrays import at_least
from jaxcp.base.pytrees import Pytree

_LAST_TIME = 2**31 - 1
_FAR_LEVEL = 1024  # in noise sds


class State(NamedTuple):
    """All that a detector remembers of a stream. Its size never changes."""

    time: Array
    """How many points have arrived, missing ones included."""
    memory: Any


class Info(NamedTuple):
    """What a detector made of one point."""

    alarm: Array
    onset: Array
    """With an alarm, the estimated index of the first changed point; else -1."""
    statistic: Array
    """What is held against the threshold; 0 at a missing point, NaN if not valid."""
    valid: Array
    """False for an infinite or impossible point, which is skipped, for one whose float is too coarse to show
    the noise, and for a wrong traced option."""
    cp_prob: Array | None = None
    """BOCD's probability of a change at the point before."""
    run_length_map: Array | None = None
    """BOCD's most probable run length; -1 at a skipped point."""
    log_predictive: Array | None = None
    """BOCD's log density of the point. These sum to the log evidence."""
    overflowed: Array | None = None
    """Whether FOCuS has dropped a candidate since it last started, so that its statistic may be too low."""


class Detector(Pytree):
    """An online detector. It is a pytree, so a new threshold or prior does not recompile."""

    threshold: Any
    # A level far from zero, which is taken off each point before it is rounded. The detector works on the rest.
    origin: Any = dataclasses.field(default=None, kw_only=True)

    side_by_side: ClassVar[bool] = False  # whether a CPU should step many streams at once

    @abc.abstractmethod
    def _start(self) -> Any:
        """The memory of an empty stream."""

    @abc.abstractmethod
    def _advance(self, memory: Any, x: Array, covariates: Array, time: Array) -> tuple[Any, Info]:
        """Take in a usable point."""

    @abc.abstractmethod
    def _accepts(self, memory: Any, x: Array) -> Array:
        """Whether the options are in range, and a finite point is possible and fine enough."""

    @abc.abstractmethod
    def _null(self) -> tuple[Any, Any] | None:
        """The mean and sd that the detector expects with no change, if it expects Gaussian data.

        The mean is measured from `origin`.
        """

    @property
    def _point_shapes(self) -> tuple[tuple[int, ...], int]:
        """The shape of one point, and the number of covariates."""
        return (), 0

    @entry_point
    def init(self, batch_shape: int | tuple[int, ...] = ()) -> State:
        """The state of one empty stream, or of a batch of them."""
        shape = tuple(batch_shape) if isinstance(batch_shape, tuple | list) else (batch_shape,)
        for size in shape:
            checks.check_static_count(minimum=0, batch_shape=size)
        return _init(self, shape)

    @entry_point
    def step(self, state: State, x: ArrayLike, covariates: ArrayLike | None = None) -> tuple[State, Info]:
        """Take in one point of each stream. NaN is skipped."""
        if type(x) is not float or self.origin is not None:
            x = _from_origin(self, checks.as_numbers(x, "x"), time_axes=0)
        return _step(
            self, state, x, None if covariates is None else checks.as_floats(covariates, "covariates")
        )

    def with_threshold(self, threshold: ArrayLike) -> Self:
        """The same detector with another threshold. It can go on from the same state."""
        checks.NUMBER.check_scalar(threshold=threshold)
        return dataclasses.replace(self, threshold=threshold)  # type: ignore[type-var]


@entry_point
def run(
    detector: Detector, xs: ArrayLike, state: State | None = None, *, covariates: ArrayLike | None = None
) -> tuple[State, Info]:
    """Feed a block of points, with time last. Any split of a stream into blocks gives the same result.

    Args:
        detector: From `online.bocd`, `online.cusum` or `online.focus`.
        xs: `[..., n]`, or `[..., channels, n]`.
        state: Where an earlier block left off; None starts afresh.
        covariates: `[..., p, n]`, for BOCD with `models.Regression`.

    Returns:
        The new state, and an `Info` whose fields are `[..., n]`.
    """
    if not isinstance(detector, Detector):
        raise ValueError(f"detector must be an online detector, such as online.cusum(); got {detector!r}")
    xs = _from_origin(detector, checks.series_of_numbers(xs, "xs"), time_axes=1)
    return _run(detector, xs, state, None if covariates is None else checks.as_covariates(covariates))


def origin_for(level: Any, sd: Any) -> np.ndarray | None:
    """A float32 near a known level, if that is so far from zero that points would lose their noise."""
    if level is None or any(isinstance(value, jax.core.Tracer) for value in (level, sd)):
        return None
    is_far = np.abs(np.asarray(level, np.float64)) > _FAR_LEVEL * np.asarray(sd)
    return np.asarray(level, np.float32) if is_far.any() else None


def _from_origin(detector: Detector, x: Array | np.ndarray, time_axes: int) -> Array:
    """The points less the detector's origin. Those that were rounded too coarsely before become infinite."""
    if detector.origin is None:
        return checks.as_floats(x, "x")
    over_time = (..., *[None] * time_axes)
    origin = detector.origin[over_time]
    if isinstance(x, np.ndarray) and x.dtype != np.float32 and not isinstance(origin, jax.core.Tracer):
        return checks.as_floats(precision.added(x, -origin), "x")
    if isinstance(x, Array) and x.dtype.kind in "iu":
        high, low = precision.as_two_floats(x)
        return (high - origin) + low
    x, (_, sd) = checks.as_floats(x, "x"), detector._null() or (0, 1)
    is_coarse = ~scales.resolves(jnp.minimum(abs(x), abs(origin)), jnp.asarray(sd)[over_time]) & (x == x)
    return jnp.where(is_coarse, jnp.inf, x - origin)


@partial(jax.jit, static_argnames="batch_shape")
def _init(detector: Detector, batch_shape: tuple[int, ...]) -> State:
    def spread(leaf: Any) -> Array:
        return lax.broadcast(jnp.asarray(leaf, jnp.result_type(leaf)), batch_shape)

    return jax.tree.map(spread, State(jnp.int32(0), detector._start()))


@jax.jit
def _step(detector: Detector, state: State, x: Array, covariates: Array | None) -> tuple[State, Info]:
    state, infos = _run(
        detector, jnp.asarray(x)[..., None], state, None if covariates is None else covariates[..., None]
    )
    return state, jax.tree.map(lambda leaf: leaf[..., 0], infos)


@jax.jit
def _run(detector: Detector, xs: Array, state: State | None, covariates: Array | None) -> tuple[State, Info]:
    point_shape, num_covariates = detector._point_shapes
    batch_shape, n = xs.shape[: -1 - len(point_shape)], xs.shape[-1]
    if xs.shape[len(batch_shape) : -1] != point_shape:
        raise ValueError(
            f"x must have {point_shape[0]} channels for this detector, got points of shape {xs.shape[:-1]}"
        )
    covariates = jnp.zeros((0, n)) if covariates is None else covariates
    if covariates.shape[-2:] != (num_covariates, n):
        raise ValueError(
            f"covariates must have num_covariates = {num_covariates} entries a point, got {covariates.shape[:-1]}"
        )
    fresh = _init(detector, batch_shape)
    if state is not None and jax.tree.map(jnp.shape, state) != jax.tree.map(jnp.shape, fresh):
        raise ValueError(
            f"state must come from this detector's init({batch_shape}), to match the points' shape"
        )
    state = fresh if state is None else state
    dtype = next(leaf.dtype for leaf in jax.tree.leaves(state) if jnp.issubdtype(leaf.dtype, jnp.floating))
    detector = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), detector)
    covariates = jnp.broadcast_to(covariates, (*batch_shape, num_covariates, n)).astype(dtype)
    rows = xs.astype(dtype), *jax.tree.map(partial(like_batch, xs, len(batch_shape)), (covariates, state))
    return on_flat_batch(_run_rows, batch_shape, rows, detector, differentiable=_side_by_side)


def _run_rows(rows: Any, detector: Detector) -> tuple[State, Info]:
    def on_cpu(rows: Any, detector: Detector) -> tuple[State, Info]:
        if detector.side_by_side and len(rows[0]) >= LANES // 2:
            return in_chunks(lambda chunk: _side_by_side(chunk, detector), rows, LANES)
        return lax.map(partial(_one_stream, detector), rows)

    return lax.platform_dependent(rows, detector, cpu=fused(on_cpu), default=_side_by_side)


def _side_by_side(rows: Any, detector: Detector) -> tuple[State, Info]:
    return jax.vmap(partial(_one_stream, detector))(rows)


def _one_stream(detector: Detector, row: Any) -> tuple[State, Info]:
    def step(state: State, point: tuple[Array, Array]) -> tuple[State, Info]:
        values = jnp.concatenate([point[0].ravel(), point[1]]) if point[0].ndim or len(point[1]) else point[0]
        is_finite = jnp.isfinite(values).all()
        x, covariates = (jnp.where(is_finite, part, 0) for part in point)
        valid = detector._accepts(state.memory, x) & ~jnp.isinf(values).any() & (state.time < _LAST_TIME)
        valid &= detector.threshold == detector.threshold
        memory, info = detector._advance(state.memory, x, covariates, state.time)
        # A finite point can still overflow a statistic.
        valid &= ~is_finite | jnp.isfinite(info.statistic)
        is_used = valid & is_finite

        def unless_skipped(value: Array) -> Array:
            blank = {"b": False, "i": -1}.get(value.dtype.kind, jnp.where(valid, 0, jnp.nan))
            return jnp.where(is_used, value, blank).astype(value.dtype)

        memory = jax.tree.map(
            lambda new, old: jnp.where(is_used, new, old).astype(old.dtype), memory, state.memory
        )
        info = jax.tree.map(unless_skipped, info._replace(onset=jnp.where(info.alarm, info.onset, -1)))
        return State(state.time + (state.time < _LAST_TIME), memory), info._replace(valid=valid)

    xs, covariates, state = row
    n = xs.shape[-1]
    # Missing points fill the last block. They move only the clock.
    points = tuple(at_least(n + spare_steps(n), part).T for part in (xs, covariates))
    after, infos = long_scan(step, state, points)
    time = state.time + jnp.minimum(n, _LAST_TIME - state.time)
    return State(time, after.memory), jax.tree.map(lambda leaf: leaf[:n], infos)
