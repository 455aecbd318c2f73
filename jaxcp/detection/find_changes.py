"""`find_changes`: its options, and its batches."""

from functools import partial
from typing import Literal, cast

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float, PyTree

from jaxcp.backend.batching import map_series, on_flat_batch
from jaxcp.backend.compiling import run_sprawling
from jaxcp.backend.entry import entry_point
from jaxcp.backend.shapes import Work, in_rounded_shape
from jaxcp.base import checks, precision
from jaxcp.detection.arguments import (
    STEPS_A_POINT,
    USUAL_PERIODS,
    VALUES_A_POINT,
    Timed,
    as_periods,
    offset_of,
    sizes_of,
)
from jaxcp.detection.deciding import CHANNEL_FIELDS, Changes, decide
from jaxcp.detection.preparing import Series
from jaxcp.detection.seasons import Periods

TIMED_FIELDS = (
    *("is_change", "earliest", "latest", "fitted", "season", "size", "size_low", "size_high"),
    *("moved", "incident", "is_spread_change", "is_outlier"),
)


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
            A given one needs two cycles. A series of a batch that lacks them is not valid.
        time: When each point was taken, if not at even steps. A period then counts the median step.
        weights: Each point's precision, such as the number of trials behind a rate.
        noise: "independent" is for noise that is known to be so. It finds more, and seeks only likely periods.
        alpha: The chance of a false alarm to aim for. Each further change is held to it too.
        channels: Whether the axis before time holds channels, whose changes are found jointly.
        likely_periods: With `period="auto"`, these need less evidence, and only two cycles.
    """
    checks.as_key(key)
    values, level = centred = precision.centred(y)
    checks.check_choice(("auto", "independent"), noise=noise)
    if channels and (values.ndim < 2 or not values.shape[-2]):
        raise ValueError(f"with channels=True, y must have shape [..., channels, n], got {values.shape}")
    batch_shape = values.shape[: -2 if channels else -1]
    checks.PROBABILITY.check(alpha=alpha)
    checks.check_per_series(batch_shape, alpha=alpha)

    is_independent = noise == "independent"
    periods = as_periods(period, likely_periods, may_be_any=not is_independent)
    timed = Timed.checked(values, time, weights, periods)

    def find(*arguments: PyTree) -> Changes:
        static = {"is_independent": is_independent, "has_channels": channels}
        return run_sprawling(_find_changes, *arguments, periods, **sizes_of(values), **static)

    work = Work(
        ("find_changes", noise, channels, jax.tree.structure(periods)), lambda n: STEPS_A_POINT, TIMED_FIELDS
    )
    shared_shape = batch_shape if timed.are_shared and not channels else None
    found = in_rounded_shape(work, find, timed, shared_shape, offset_of(centred), alpha)
    if level is None:
        return found
    return found._replace(fitted=cast(Array, precision.added(found.fitted, level[..., None])))


def _find_changes(
    timed: Timed,
    offset: Array,
    alpha: Array,
    periods: Periods | None,
    is_independent: bool,
    has_channels: bool,
) -> Changes:
    values, n = timed.values, timed.values.shape[-1]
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
        points_each = VALUES_A_POINT * n * (values.shape[-2] if has_channels else 1)
        return map_series(partial(of_one, periods=periods), rows, points_each=points_each, has_own_loops=True)

    alphas = alpha + jnp.zeros_like(values).sum((-2, -1) if has_channels else -1)
    return on_flat_batch(of_rows, batch_shape, (timed.as_series(offset), alphas), periods)
