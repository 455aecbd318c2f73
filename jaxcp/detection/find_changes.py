"""`find_changes`: its options, and its batches."""

from functools import partial
from typing import Literal, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float, PyTree

from jaxcp.backend.batching import map_series, on_flat_batch
from jaxcp.backend.compiling import run_sprawling
from jaxcp.backend.entry import entry_point
from jaxcp.backend.shapes import Work, in_rounded_shape
from jaxcp.base import checks, precision
from jaxcp.base.arrays import at_least
from jaxcp.base.types import Numbers
from jaxcp.detection.deciding import CHANNEL_FIELDS, Changes, decide
from jaxcp.detection.preparing import FEWEST_POINTS, Series
from jaxcp.detection.seasons import Periods

LONGEST = 2**18
USUAL_PERIODS = 4, 7, 12, 24, 52
_NUM_LIKELY_SLOTS = 8  # lists of up to this many share one program
_STEPS_A_POINT = 1000  # it takes several times as many, but its programs are as much slower to compile
_VALUES_A_POINT = 128  # in its largest arrays
TIMED_FIELDS = (
    *("is_change", "earliest", "latest", "fitted", "season", "size", "size_low", "size_high"),
    *("moved", "incident", "is_spread_change", "is_outlier"),
)
_PERIOD = checks.Rule("at least 2", lambda period: period >= 2)


@entry_point
def find_changes(
    key: Array,
    y: Float[ArrayLike, "*batch n"],
    *,
    period: ArrayLike | Literal["auto"] | None = None,
    time: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    noise: Literal["auto", "independent"] = "auto",
    alpha: ArrayLike = 0.05,
    channels: bool = False,
    likely_periods: ArrayLike = USUAL_PERIODS,  # type: ignore[assignment]
) -> Changes:
    """All that `detect` decides: changes of level and slope, seasons, drift, changes of spread and incidents.

    A series needs ten points, and may have up to 262,144. A missing point takes up its index.

    Args:
        key: A random key, as other tests take. The method draws nothing, so the result does not depend on it.
        y: The series.
        period: The seasons' periods in points: one or several, None for no season, or "auto" to find them.
        time: When each point was taken, if not at even steps. A period then counts the median step.
        weights: Each point's precision, such as the number of trials behind a rate.
        noise: "independent" is for noise that is known to be so. It finds more, and seeks only likely periods.
        alpha: The chance of a false alarm to aim for. Each further change is held to it too.
        channels: Whether the axis before time holds channels, whose changes are found jointly.
        likely_periods: With `period="auto"`, these need less evidence, and only two cycles.
    """
    checks.as_key(key)
    values, level = precision.centred(y)
    checks.check_choice(("auto", "independent"), noise=noise)
    if channels and (values.ndim < 2 or not values.shape[-2]):
        raise ValueError(f"with channels=True, y must have shape [..., channels, n], got {values.shape}")
    if values.shape[-1] > LONGEST:
        raise ValueError(
            f"y must have at most {LONGEST:,} points, got {values.shape[-1]:,}; detect takes more"
        )
    batch_shape = values.shape[: -2 if channels else -1]
    checks.PROBABILITY.check(alpha=alpha)
    checks.check_per_series(batch_shape, alpha=alpha)

    is_independent = noise == "independent"
    periods = _as_periods(period, likely_periods, may_be_any=not is_independent)
    arrays = values, _in_usual_steps(time, values.shape), checks.as_weights(weights, values.shape)
    offset = np.zeros(values.shape[:-1], values.dtype) if level is None else level.astype(values.dtype)

    def find(*arguments: PyTree) -> Changes:
        static = {"is_independent": is_independent, "has_channels": channels}
        return run_sprawling(
            _find_changes, *arguments, periods, num_points=_VALUES_A_POINT * values.size, **static
        )

    work = Work(
        ("find_changes", noise, channels, jax.tree.structure(periods)), lambda n: _STEPS_A_POINT, TIMED_FIELDS
    )
    is_shared = not channels and all(part is None or part.ndim == 1 for part in arrays[1:])
    found = in_rounded_shape(work, find, arrays, batch_shape if is_shared else None, offset, alpha)
    if level is None:
        return found
    return found._replace(fitted=cast(Array, precision.added(found.fitted, level[..., None])))


def _as_periods(period: object, likely: object, *, may_be_any: bool) -> Periods | None:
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
        return Periods(checks.as_floats(numbers, name), None, False) if len(numbers) else None
    slots = xp.pad(numbers, (0, -len(numbers) % _NUM_LIKELY_SLOTS if len(numbers) else _NUM_LIKELY_SLOTS))
    return Periods(None, checks.as_floats(slots, name), may_be_any)


def _in_usual_steps(time: object, shape: tuple[int, ...]) -> Array | None:
    """From the first time, over the median step. On the host, this keeps the digits of large times."""
    if time is None:
        return None
    times: Numbers = checks.as_numbers(time, "time")
    if not times.ndim or times.shape != shape[len(shape) - times.ndim :]:
        raise ValueError(f"time must have one value for each point of y, {shape}, got shape {times.shape}")
    if shape[-1] < 2:
        return checks.as_floats(times, "time")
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
    return checks.as_floats((times - first) / usual, "time")


def _find_changes(
    arrays: tuple[Array, Array | None, Array | None],
    offset: Array,
    alpha: Array,
    periods: Periods | None,
    is_independent: bool,
    has_channels: bool,
) -> Changes:
    values, time, weights = arrays
    n = values.shape[-1]
    time = jnp.arange(n, dtype=values.dtype) if time is None else time
    zeros = jnp.zeros_like(values)
    weights = zeros + (1 if weights is None else weights)
    with_room = partial(at_least, 2 * FEWEST_POINTS)
    series = Series(with_room(values), with_room(time + zeros), with_room(weights), offset + zeros.sum(-1))
    batch_shape = values.shape[: -2 if has_channels else -1]

    def of_one(row: tuple[Series, Array], periods: Periods | None) -> Changes:
        own, alpha = row
        own = own if has_channels else jax.tree.map(lambda leaf: leaf[None], own)
        own = own._replace(values=jnp.where(checks.PROBABILITY.holds(alpha), own.values, jnp.nan))
        fields = decide(own, periods, alpha, is_independent)._asdict()
        for name in fields:
            if not has_channels and name in CHANNEL_FIELDS:
                fields[name] = fields[name][0]
            if name in TIMED_FIELDS:
                fields[name] = fields[name][..., :n]
        return Changes(**fields)

    def of_rows(rows: tuple[Series, Array], periods: Periods | None) -> Changes:
        points_each = _VALUES_A_POINT * n * (values.shape[-2] if has_channels else 1)
        return map_series(partial(of_one, periods=periods), rows, points_each=points_each, has_own_loops=True)

    alphas = alpha + zeros.sum((-2, -1) if has_channels else -1)
    return on_flat_batch(of_rows, batch_shape, (series, alphas), periods)
