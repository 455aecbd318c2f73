"""The arguments that `find_changes` and `recent_change` share."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcp.base import checks, precision
from jaxcp.base.arrays import at_least
from jaxcp.base.types import Numbers
from jaxcp.detection.preparing import FEWEST_POINTS, Series
from jaxcp.detection.seasons import FEWEST_CYCLES, Periods

LONGEST = 2**18
USUAL_PERIODS = 4, 7, 12, 24, 52
STEPS_A_POINT = 1000  # it takes several times as many, but its programs are as much slower to compile
VALUES_A_POINT = 128  # in the largest arrays
_NUM_LIKELY_SLOTS = 8  # lists of up to this many share one program
_PERIOD = checks.Rule("at least 2", lambda period: period >= 2)


class Timed(NamedTuple):
    """The arguments that have time last."""

    values: Array
    time: Array | None
    weights: Array | None

    @classmethod
    def checked(cls, values: Array, time: object, weights: object, periods: Periods | None) -> "Timed":
        """From centred values, and the rest as the user gave them."""
        if values.shape[-1] > LONGEST:
            raise ValueError(
                f"y must have at most {LONGEST:,} points, got {values.shape[-1]:,}; detect takes more"
            )
        steps = in_usual_steps(time, values.shape)
        if steps is None:
            check_cycles(periods, values.shape[-1])
        elif steps.ndim == 1 and not isinstance(steps, jax.core.Tracer):
            check_cycles(periods, span_of(steps))
        return cls(
            values,
            None if steps is None else checks.as_floats(steps, "time"),
            checks.as_weights(weights, values.shape),
        )

    @property
    def are_shared(self) -> bool:
        """Whether all series have the same times and weights."""
        return all(part is None or part.ndim == 1 for part in (self.time, self.weights))

    def as_series(self, offset: Array) -> Series:
        """With a time and a weight for every value, and room for the widest window."""
        zeros = jnp.zeros_like(self.values)
        time = jnp.arange(zeros.shape[-1], dtype=zeros.dtype) if self.time is None else self.time
        weights = 1 if self.weights is None else self.weights
        with_room = partial(at_least, 2 * FEWEST_POINTS)
        return Series(
            with_room(self.values),
            with_room(time + zeros),
            with_room(weights + zeros),
            offset + zeros.sum(-1),
        )


def offset_of(centred: precision.Centred) -> Numbers:
    """What was taken off each series."""
    values, level = centred
    return np.zeros(values.shape[:-1], values.dtype) if level is None else level.astype(values.dtype)


def as_periods(period: object, likely: object, *, may_be_any: bool) -> Periods | None:
    """The seasons to fit, if any."""
    if period is None:
        return None
    is_auto = isinstance(period, str)
    if is_auto:
        checks.check_choice(("auto",), period=period)
    name = "likely_periods" if is_auto else "period"
    numbers = checks.as_numbers(likely if is_auto else period, name)
    if numbers.ndim > 1:
        raise ValueError(f"{name} must be one number or a list of them, got shape {numbers.shape}")
    _PERIOD.check(**{name: numbers})
    xp = jnp if isinstance(numbers, Array) else np
    numbers = xp.sort(numbers.reshape(-1))
    if not is_auto:
        return Periods(numbers.astype(float), None, False) if len(numbers) else None
    slots = xp.pad(numbers, (0, -len(numbers) % _NUM_LIKELY_SLOTS if len(numbers) else _NUM_LIKELY_SLOTS))
    return Periods(None, checks.as_floats(slots, name), may_be_any)


def span_of(steps: Numbers | None) -> float:
    """How many usual steps these times cover."""
    return float(np.fmax.reduce(np.asarray(steps, float), initial=-1)) + 1


def check_cycles(periods: Periods | None, span: float) -> None:
    """Refuse a given period that a series of `span` usual steps does not hold twice."""
    if periods is None or periods.given is None or isinstance(periods.given, jax.core.Tracer):
        return
    if FEWEST_CYCLES * (longest := float(np.max(periods.given))) > span:
        raise ValueError(
            f"period must fit into the series at least twice, but {longest:g} points do not fit twice into "
            f"{span:g}; a season can't be told from changes without two whole cycles"
        )


def in_usual_steps(time: object, shape: tuple[int, ...]) -> Numbers | None:
    """From the first time, over the median step. On the host, this keeps the digits of large times."""
    if time is None:
        return None
    times: Numbers = checks.as_numbers(time, "time")
    if not times.ndim or times.shape != shape[len(shape) - times.ndim :]:
        raise ValueError(f"time must have one value for each point of y, {shape}, got shape {times.shape}")
    if shape[-1] < 2:
        return times
    xp = jnp if isinstance(times, jax.core.Tracer) else np
    times = times if xp is jnp else np.asarray(times, np.float64)
    steps = xp.diff(times)
    if xp is np and (steps < 0).any():
        raise ValueError("time must not decrease; sort the points")
    has_steps = (steps > 0).any(-1, keepdims=True)
    usual = xp.nanmedian(
        xp.where((steps > 0) | ~has_steps, xp.where(has_steps, steps, 1), np.nan), -1, keepdims=True
    )
    first = xp.where(times == times, times, np.inf).min(-1, keepdims=True)
    return (times - first) / usual


def sizes_of(values: Array) -> dict[str, int]:
    """What `run_sprawling` must know of these series."""
    return {"num_points": VALUES_A_POINT * values.size, "longest_sum": values.shape[-1]}
