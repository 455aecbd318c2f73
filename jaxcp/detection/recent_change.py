"""`recent_change`: its options, and its batches."""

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
from jaxcp.detection.monitoring import RecentChange, Request, judge
from jaxcp.detection.preparing import Series
from jaxcp.detection.seasons import Periods

Direction = Literal["both", "up", "down"]
SIGNS = {"both": 0, "up": 1, "down": -1}


@entry_point
def recent_change(
    y: Float[ArrayLike, "*batch n"],
    *,
    recent: ArrayLike = 15,
    reference: ArrayLike | None = None,
    direction: Direction = "both",
    min_change: ArrayLike = 0.0,
    alpha: ArrayLike = 0.05,
    period: ArrayLike | Literal["auto"] | None = "auto",
    time: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    likely_periods: ArrayLike = USUAL_PERIODS,  # type: ignore[assignment]
) -> RecentChange:
    """All that `monitor` decides: have the last `recent` points left the reference before them?

    The shift may start at any of them, even the last. Seasons, autocorrelation, heavy tails and any trend or
    drift of the reference are allowed for. A series needs ten points that are not all alike.

    Args:
        y: The series.
        recent: How many points are judged. Missing ones do not count, here or in `reference`.
        reference: How many points before those are the reference. By default, those since the last earlier
            change of level, slope or spread.
        direction: Which shifts count.
        min_change: The least shift that counts, as a share of the reference's level.
        alpha: The chance of a false alarm to aim for. The p-value does not depend on it.
        period: As for `find_changes`. Seasons are fitted to the whole series.
        time: As for `find_changes`.
        weights: As for `find_changes`.
        likely_periods: As for `find_changes`.
    """
    values, level = centred = precision.centred(y)
    counts = {"recent": recent} | ({} if reference is None else {"reference": reference})
    checks.check_choice(SIGNS, direction=direction)
    checks.COUNT.check(**counts)
    checks.NON_NEGATIVE.check(min_change=min_change)
    checks.PROBABILITY.check(alpha=alpha)
    checks.check_per_series(values.shape[:-1], **counts, min_change=min_change, alpha=alpha)
    periods = as_periods(period, likely_periods, may_be_any=True)
    timed = Timed.checked(values, time, weights, periods)
    options = (
        recent,
        1 if reference is None else reference,
        reference is None,
        SIGNS[direction],
        min_change,
        alpha,
    )
    request = Request(*(checks.as_floats(option, name) for name, option in zip(Request._fields, options)))

    def find(*arguments: PyTree) -> RecentChange:
        return run_sprawling(_recent_change, *arguments, periods, **sizes_of(values))

    work = Work(("recent_change", jax.tree.structure(periods)), lambda n: STEPS_A_POINT, ("season",))
    shared_shape = values.shape[:-1] if timed.are_shared else None
    found = in_rounded_shape(work, find, timed, shared_shape, offset_of(centred), request)
    if level is None:
        return found
    return found._replace(level=cast(Array, precision.added(found.level, level)))


def _recent_change(timed: Timed, offset: Array, request: Request, periods: Periods | None) -> RecentChange:
    n = timed.values.shape[-1]

    def of_one(row: tuple[Series, Request], periods: Periods | None) -> RecentChange:
        series, own = row
        is_sound = (
            checks.COUNT.holds(own.recent)
            & checks.COUNT.holds(own.reference)
            & checks.NON_NEGATIVE.holds(own.min_change)
            & checks.PROBABILITY.holds(own.alpha)
        )
        found = judge(series._replace(values=jnp.where(is_sound, series.values, jnp.nan)), periods, own)
        return found._replace(season=found.season[:n])

    def of_rows(rows: tuple[Series, Request], periods: Periods | None) -> RecentChange:
        of_row = partial(of_one, periods=periods)
        return map_series(of_row, rows, points_each=VALUES_A_POINT * n, has_own_loops=True)

    zeros = jnp.zeros_like(timed.values).sum(-1)
    requests = jax.tree.map(lambda option: option.astype(zeros.dtype) + zeros, request)
    return on_flat_batch(of_rows, zeros.shape, (timed.as_series(offset), requests), periods)
