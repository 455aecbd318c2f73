"""The interface of an online detector."""

import abc
import dataclasses
from functools import partial
from typing import ClassVar, NamedTuple, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, PyTree

from jaxcp.backend.entry import entry_point
from jaxcp.backend.shapes import Work, in_rounded_shape
from jaxcp.base import checks
from jaxcp.base.pytrees import Pytree
from jaxcp.base.types import Number, Numbers, Shape
from jaxcp.online import stream
from jaxcp.online.origins import less_origin
from jaxcp.online.stream import Point, State

InfoType = TypeVar("InfoType")

_STEPS_A_POINT = 200
_LEVEL_TOLERANCE = 1e-3  # in noise sds
_FLOAT32_SPACING = float(np.finfo(np.float32).eps)


def with_blanks(info: type[InfoType]) -> type[InfoType]:
    """Let the fields of other built-in detectors read as None, so that one piece of code can log any info."""
    for name in ("cp_prob", "run_length_map", "log_predictive", "overflowed"):
        if not hasattr(info, name):
            setattr(info, name, None)
    return info


@with_blanks
class Info(NamedTuple):
    """What a detector made of one point. One with more to say returns a NamedTuple with these fields and its own."""

    alarm: Array
    onset: Array
    """With an alarm, the estimated index of the first changed point; else -1."""
    statistic: Array
    """What is held against the threshold; 0 at a missing point, NaN if not valid."""
    valid: Array | bool = True
    """False for an infinite or impossible point, which is skipped, for one whose float is too coarse to show
    the noise, and for a wrong traced option."""


class Setting(NamedTuple):
    """Something that a saved state depends on, and by how much a number may differ when the state is loaded."""

    value: str | np.ndarray
    tolerance: np.ndarray | float = 0.0


class Detector(Pytree):
    """An online detector. A subclass is a frozen dataclass and a pytree: declare its options as annotated fields.

    Write `start` and `advance` for one stream and one point. jaxcp adds batches and blocks, skips missing
    points, calibrates the threshold and saves the state. `accepts` and `expected_noise` are optional.
    """

    threshold: Number
    origin: Numbers | None = dataclasses.field(default=None, kw_only=True)
    """A level far from zero, which is taken off each point before it is rounded. The detector sees the rest."""

    may_change: ClassVar[tuple[str, ...]] = ("threshold",)
    """The fields that may differ between saving a state and loading it."""
    optional_memory: ClassVar[tuple[str, ...]] = ()
    """The fields of the memory that only some options need. `load` drops them, or starts them afresh."""

    @abc.abstractmethod
    def start(self) -> PyTree:
        """The memory of an empty stream: a pytree of numbers or arrays, whose shapes never change."""

    @abc.abstractmethod
    def advance(self, memory: PyTree, point: Point) -> tuple[PyTree, PyTree]:
        """The memory after one finite point, and an `Info`."""

    def accepts(self, memory: PyTree, x: Array) -> Array | bool:
        """Whether the options are in range, and a finite point is possible. If not, the point is skipped."""
        return True

    def expected_noise(self) -> tuple[Number, Number] | None:
        """The mean and sd with no change, if the data is about Gaussian.

        `online.calibrate` puts its noise on them, and a point too coarse to show that sd is not valid.
        """
        return None

    @property
    def point_shape(self) -> Shape:
        """The shape of one point."""
        return ()

    @property
    def num_covariates(self) -> int:
        """How many covariates come with each point."""
        return 0

    @property
    def takes_weights(self) -> bool:
        """Whether each point comes with a weight, which is 1 where none is given."""
        return False

    @property
    def learns_level(self) -> bool:
        """Whether it learns from the stream what no change looks like, and so can't see one at the first point."""
        return False

    def settings(self) -> dict[str, Setting]:
        """What gives a state its meaning: by default, each field that is not in `may_change`."""
        return settings_of(self, _FLOAT32_SPACING, leave_out=("origin", *self.may_change))

    def level_setting(self) -> Setting:
        """The mean with no change, in the data's own units."""
        mean, sd = (np.asarray(value, np.float64) for value in self.expected_noise() or (0, 1))
        return Setting(mean + (0 if self.origin is None else np.asarray(self.origin)), _LEVEL_TOLERANCE * sd)

    def shifted_memory(self, memory: PyTree, by: np.ndarray) -> PyTree:
        """The memory for an origin that is lower by `by`. Only what is in the data's own units moves."""
        return memory

    @entry_point
    def init(self, batch_shape: int | tuple[int, ...] = ()) -> State:
        """The state of one empty stream, or of a batch of them."""
        shape = tuple(batch_shape) if isinstance(batch_shape, tuple | list) else (batch_shape,)
        for size in shape:
            checks.check_static_count(minimum=0, batch_shape=size)
        return stream.fresh_state(self, shape)

    @entry_point
    def step(
        self,
        state: State,
        x: ArrayLike,
        covariates: ArrayLike | None = None,
        *,
        weights: ArrayLike | None = None,
    ) -> tuple[State, PyTree]:
        """Take in one point of each stream, and give the new state and an `Info`. NaN is skipped."""
        if type(x) is not float or self.origin is not None:
            x = _as_points(self, checks.as_numbers(x, "x"), has_time=False)
        covariates = None if covariates is None else checks.as_floats(covariates, "covariates")
        if weights is not None:
            as_block = checks.as_numbers(weights, "weights")[..., None]
            weights = _checked_weights(self, as_block, (*state.time.shape, 1))[..., 0]
        return stream.run_point(self, state, stream.Block(x, covariates, weights))  # type: ignore[arg-type]

    def with_threshold(self, threshold: Number) -> Self:
        """The same detector with another threshold. It can go on from the same state."""
        checks.NUMBER.check_scalar(threshold=threshold)
        return dataclasses.replace(self, threshold=threshold)  # type: ignore[type-var]


@entry_point
def run(
    detector: Detector,
    xs: ArrayLike,
    state: State | None = None,
    *,
    covariates: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> tuple[State, PyTree]:
    """Feed a block of points, with time last. Any split of a stream into blocks gives the same result.

    Args:
        detector: From `online.bocd`, `online.cusum` or `online.focus`, or your own.
        xs: `[..., n]`, or `[..., channels, n]`.
        state: Where an earlier block left off; None starts afresh.
        covariates: `[..., p, n]`, for BOCD with `models.Regression`.
        weights: `[..., n]`, for `online.bocd(weighted=True)`.

    Returns:
        The new state, and an `Info` whose fields are `[..., n]`.
    """
    if not isinstance(detector, Detector):
        raise ValueError(f"detector must be an online detector, such as online.cusum(); got {detector!r}")
    points = _as_points(detector, checks.series_of_numbers(xs, "xs"), has_time=True)
    if covariates is not None:
        covariates = checks.as_floats(checks.as_covariates(covariates), "covariates")
    n = points.shape[-1]
    if weights is not None:
        weights = _checked_weights(detector, weights, (*points.shape[: -1 - len(detector.point_shape)], n))
    if covariates is not None and covariates.shape[-1] != n:
        raise ValueError(f"covariates must have shape [..., p, {n}], got {covariates.shape}")
    work = Work(type(detector), lambda n: _STEPS_A_POINT, timed=("infos",))
    run_block = partial(stream.run_block, num_points=n, detector=detector, state=state)
    ran = in_rounded_shape(work, run_block, stream.Block(points, covariates, weights), None)
    return ran.state, ran.infos


def _checked_weights(detector: Detector, weights: ArrayLike, shape: Shape) -> Array:
    if not detector.takes_weights:
        raise ValueError(
            "weights must go with a detector that takes them, such as online.bocd(weighted=True)"
        )
    return cast(Array, checks.as_weights(weights, shape))


def _as_points(detector: Detector, x: Numbers, *, has_time: bool) -> Array:
    if detector.origin is None:
        return checks.as_floats(x, "x")
    _, sd = detector.expected_noise() or (0, 1)
    origin, sd = detector.origin, jnp.asarray(sd)
    return less_origin(x, origin[..., None], sd[..., None]) if has_time else less_origin(x, origin, sd)


def settings_of(options: Pytree, tolerance: float, leave_out: tuple[str, ...] = ()) -> dict[str, Setting]:
    """Each field of a detector or model. Numbers may differ by the share `tolerance`."""
    settings = {}
    for field in dataclasses.fields(options):  # type: ignore[arg-type]
        value = getattr(options, field.name)
        if field.name in leave_out or not field.repr:
            continue
        if field.metadata.get("static"):
            settings[field.name] = Setting(getattr(value, "__name__", None) or str(value))
            continue
        for path, leaf in jax.tree.leaves_with_path(value):
            number = np.asarray(leaf, np.float64)
            settings[field.name + jax.tree_util.keystr(path)] = Setting(number, tolerance * abs(number))
    return settings
