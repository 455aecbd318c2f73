"""What all online detectors share: the clock, missing and infinite points, batches and blocks."""

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from jaxcp import scales
from jaxcp.backend.batching import map_streams, on_flat_batch, sharded_like
from jaxcp.backend.compiling import program
from jaxcp.backend.loops import elementwise_scan, long_scan, spare_steps
from jaxcp.base import checks
from jaxcp.base.arrays import at, at_least
from jaxcp.base.types import Shape

if TYPE_CHECKING:
    from jaxcp.online.detector import Detector

_LAST_TIME = 2**31 - 1
_INFO_FIELDS = ("alarm", "onset", "statistic", "valid")


class State(NamedTuple):
    """All that a detector remembers of a stream. Its size never changes."""

    time: Array
    """How many points have arrived, missing ones included."""
    memory: PyTree
    """The detector's own."""


class Point(NamedTuple):
    """One point of one stream."""

    x: Array
    time: Array
    """Its index in the stream, in which missing points count."""
    covariates: Array
    weight: Array | None = None
    """For a detector that `takes_weights`."""


class _Stream(NamedTuple):
    """A block of points, with time last, and the state before it."""

    xs: Array
    covariates: Array
    state: State


@partial(jax.jit, static_argnames="batch_shape")
def fresh_state(detector: "Detector", batch_shape: Shape) -> State:
    """The state of empty streams."""

    def for_each_stream(leaf: Array) -> Array:
        return lax.broadcast(jnp.asarray(leaf, jnp.result_type(leaf)), batch_shape)

    return jax.tree.map(for_each_stream, State(jnp.int32(0), detector.start()))


class Block(NamedTuple):
    """Points, with time last."""

    xs: Array
    covariates: Array | None
    weights: Array | None


class Ran(NamedTuple):
    """The state after a block, and what each point showed."""

    state: State
    infos: PyTree


@jax.jit
def run_point(detector: "Detector", state: State, point: Block) -> tuple[State, PyTree]:
    """A block of one point."""
    block = jax.tree.map(lambda leaf: jnp.asarray(leaf)[..., None], point)
    state, infos = run_block(block, 1, detector, state)
    return state, jax.tree.map(lambda leaf: leaf[..., 0], infos)


@program
def run_block(block: Block, num_points: Array | int, detector: "Detector", state: State | None) -> Ran:
    """Check the shapes, and run each stream. The clock counts only the first `num_points`; the rest are missing."""
    xs, covariates, weights = block
    point_shape, num_covariates = detector.point_shape, detector.num_covariates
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
    fresh = fresh_state(detector, batch_shape)
    if state is not None and jax.tree.map(jnp.shape, state) != jax.tree.map(jnp.shape, fresh):
        raise ValueError(
            f"state must come from this detector's init({batch_shape}), to match the points' shape"
        )
    state = fresh if state is None else state

    # The state's precision holds for the whole stream.
    dtype = next((leaf.dtype for leaf in jax.tree.leaves(state) if leaf.dtype.kind == "f"), xs.dtype)
    detector = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), detector)
    covariates = jnp.broadcast_to(covariates, (*batch_shape, num_covariates, n)).astype(dtype)
    if detector.takes_weights:  # they travel as one more covariate
        weights = jnp.broadcast_to(1 if weights is None else weights, (*batch_shape, n)).astype(dtype)
        covariates = jnp.concatenate([covariates, checks.marked_weights(weights)[..., None, :]], -2)
    covariates, state = jax.tree.map(partial(sharded_like, xs, len(batch_shape)), (covariates, state))

    def of_rows(streams: _Stream, detector: "Detector") -> tuple[State, PyTree]:
        return map_streams(partial(_run_stream, detector), streams, has_scalar_state=_is_scalar(state))

    def differentiable(streams: _Stream, detector: "Detector") -> tuple[State, PyTree]:
        return jax.vmap(partial(_run_stream, detector))(streams)

    streams = _Stream(xs.astype(dtype), covariates, state)
    after, infos = on_flat_batch(of_rows, batch_shape, streams, detector, differentiable=differentiable)
    time = state.time + jnp.minimum(jnp.asarray(num_points, "int32"), _LAST_TIME - state.time)
    return Ran(State(time, after.memory), infos)


def _is_scalar(state: State) -> bool:
    return all(leaf.shape == state.time.shape for leaf in jax.tree.leaves(state))


def _run_stream(detector: "Detector", stream: _Stream) -> tuple[State, PyTree]:
    n = stream.xs.shape[-1]
    # Missing points fill the last block. They move only the clock, which `run_block` sets.
    points = tuple(at_least(n + spare_steps(n), part).T for part in (stream.xs, stream.covariates))
    scan = elementwise_scan if _is_scalar(stream.state) else long_scan
    after, infos = scan(lambda state, point: _take_in(detector, state, *point), stream.state, points)
    return after, jax.tree.map(lambda leaf: jnp.moveaxis(leaf[:n], 0, -1), infos)


def run_to_alarm(detector: "Detector", state: State, xs: Array, count: Array) -> tuple[State, Array, Array]:
    """Feed one stream at most `count` of these points, and stop at an alarm.

    Returns its state, whether it alarmed, and whether all those points were valid.
    """
    points, first_time = xs.T, state.time
    weight = jnp.ones(int(detector.takes_weights), xs.dtype)

    def goes_on(carry: tuple[State, Array, Array]) -> Array:
        state, alarm, valid = carry
        return (state.time - first_time < count) & ~alarm & valid

    def step(carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        state, _, _ = carry
        state, info = _take_in(detector, state, at(points, state.time - first_time), weight)
        return state, info.alarm, info.valid

    return lax.while_loop(goes_on, step, (state, jnp.bool_(False), jnp.bool_(True)))


def _take_in(detector: "Detector", state: State, x: Array, covariates: Array) -> tuple[State, PyTree]:
    values = jnp.concatenate([x.ravel(), covariates]) if x.ndim or len(covariates) else x
    is_finite, has_time_left = jnp.isfinite(values).all(), state.time < _LAST_TIME
    point = Point(jnp.where(is_finite, x, 0), state.time, jnp.where(is_finite, covariates, 0))
    if detector.takes_weights:
        point = point._replace(
            covariates=point.covariates[:-1], weight=jnp.where(is_finite, covariates[-1], 1)
        )
    memory, info = detector.advance(state.memory, point)
    _check_advance(detector, state.memory, memory, info)

    valid = ~jnp.isinf(values).any() & has_time_left & (detector.threshold == detector.threshold)
    valid &= jnp.all(detector.accepts(state.memory, point.x))
    if (noise := detector.expected_noise()) is not None:
        level, sd = noise
        valid &= scales.resolves_near(jnp.asarray(level), point.x, sd).all()
    valid &= ~is_finite | (
        jnp.isfinite(info.statistic) & info.valid
    )  # a finite point can overflow a statistic
    is_used = valid & is_finite

    def unless_skipped(value: Array) -> Array:
        value = jnp.asarray(value)
        blank = {"b": False, "i": -1}.get(value.dtype.kind, jnp.where(valid, 0, jnp.nan))
        return jnp.where(is_used, value, blank).astype(value.dtype)

    memory = jax.tree.map(
        lambda new, old: jnp.where(is_used, new, old).astype(old.dtype), memory, state.memory
    )
    info = jax.tree.map(unless_skipped, info._replace(onset=jnp.where(info.alarm, info.onset, -1)))
    return State(state.time + has_time_left, memory), info._replace(valid=valid)


def _check_advance(detector: "Detector", before: PyTree, after: PyTree, info: PyTree) -> None:
    """Name the slips in a user's detector that would otherwise be obscure, or silent."""
    name = type(detector).__name__
    if not set(_INFO_FIELDS) <= set(getattr(info, "_fields", ())):
        raise ValueError(
            f"{name}.advance must return an online.Info, or a NamedTuple with the fields {_INFO_FIELDS}"
        )
    if jax.tree.map(jnp.shape, before) != jax.tree.map(jnp.shape, after):
        raise ValueError(
            f"{name}.advance must return a memory with the structure and shapes that start gives"
        )
    for old, new in zip(*map(jax.tree.leaves, (before, after))):
        if old.dtype.kind != "f" and jnp.result_type(new).kind == "f":
            raise ValueError(
                f"{name}.start must give a float, such as 0.0, wherever advance puts one in the memory"
            )
