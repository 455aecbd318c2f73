"""Whether whole cells break away: name the worst, set it aside, and test the rest."""

import math
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import gammaln
from jaxtyping import Bool, Float, Int

from jaxcp.backend.arithmetic import quotient
from jaxcp.backend.mapped import either_branch, where_needed
from jaxcp.waves.over_time import over_time
from jaxcp.waves.relabelling import by_relabelling, memberships, relabellings
from jaxcp.waves.residuals import Residuals
from jaxcp.waves.windows import windows


class Draws(NamedTuple):
    """The random numbers that the waves of a batch share."""

    geo_orders: Int[Array, "draws geos"]
    uniforms: Float[Array, "draws cells periods"]
    first_relabelled: Float[Array, "geos cells draws"] | None  # of all geos, where waves share a design


class CellTest(NamedTuple):
    """How one wave's cells are tested."""

    null: str
    relabels: Array
    valid: Array
    alpha: Array
    share: Array  # of `alpha`; p-values are divided by it
    max_breaks: Array


class CellSearch(NamedTuple):
    """The state of the step-down."""

    rounds: Array
    goes_on: Array
    first_p_value: Array
    cell_p_value: Array  # NaN for a cell that has not been named
    is_contrast: Array


def time_can_reach(alpha: Array, num_periods: Array) -> Array:
    """Whether few enough orders of the periods put a shocked half together again, at either end."""
    half = jnp.floor(num_periods / 2)
    log_orders = gammaln(num_periods + 1) - gammaln(half + 1) - gammaln(num_periods - half + 1)
    return math.log(2) - log_orders < jnp.log(alpha)


class _Round(NamedTuple):
    """One wave, with the geos that are still compared."""

    wave: Residuals
    history: Residuals | None
    cell: Int[Array, " geos"]
    is_active: Bool[Array, " geos"]
    relabels: Array


def _against_null(null: str, compared: _Round, draws: Draws) -> tuple[Array, Array]:
    """Each cell's statistic, and how many draws reach the largest."""
    wave, history, cell, is_active, relabels = compared
    dtype, num_cells = wave.values.dtype, draws.uniforms.shape[1]
    members = memberships(cell, is_active, num_cells, dtype)

    def relabel_afresh() -> tuple[Array, Array]:
        dealt = memberships(relabellings(draws.geo_orders, cell, is_active), is_active, num_cells, dtype)
        return by_relabelling(wave, is_active, members, dealt.T)

    def relabel() -> tuple[Array, Array]:
        if draws.first_relabelled is None:
            return relabel_afresh()
        as_at_first = partial(by_relabelling, wave, is_active, members, draws.first_relabelled)
        return either_branch(is_active.all(), as_at_first, relabel_afresh)

    resample = partial(over_time, wave, history, is_active, members, draws.uniforms)
    if null == "auto":
        return either_branch(relabels, relabel, resample)
    return relabel() if null == "relabel" else resample()


def search_cells(
    wave: Residuals,
    history: Residuals | None,
    cell: Int[Array, " geos"],
    is_included: Bool[Array, " geos"],
    draws: Draws,
    test: CellTest,
) -> CellSearch:
    """Name cells until the rest agree."""
    dtype, (num_draws, num_cells, num_periods) = wave.values.dtype, draws.uniforms.shape
    points_each = num_draws * num_cells * max(len(cell), len(windows(num_periods).discount))

    def name_one(search: CellSearch) -> CellSearch:
        is_active = is_included & jnp.isnan(search.cell_p_value)[cell]
        compared = _Round(wave, history, cell, is_active, test.relabels)
        statistics, reached = where_needed(
            partial(_against_null, test.null), compared, draws, search.goes_on, points_each
        )
        p_value = jnp.minimum(quotient((reached + 1).astype(dtype), (num_draws + 1) * test.share), 1)
        is_left = ((cell[None] == jnp.arange(num_cells)[:, None]) & is_active[None]).any(1)
        is_break, is_last = p_value <= test.alpha, is_left.sum() <= 2
        last_left = jnp.where(is_left, jnp.arange(num_cells), 0).max()
        worst = jnp.where(is_last, last_left, statistics.argmax())
        return CellSearch(
            rounds=search.rounds + 1,
            goes_on=is_break & ~is_last & (search.rounds + 1 < test.max_breaks),
            first_p_value=jnp.where(search.rounds == 0, p_value, search.first_p_value),
            cell_p_value=jnp.where(is_break & (jnp.arange(num_cells) == worst), p_value, search.cell_p_value),
            is_contrast=is_break & is_last,
        )

    unknown = jnp.full_like(wave.values, jnp.nan, shape=num_cells)
    start = CellSearch(jnp.zeros_like(cell[0]), test.valid, unknown[0], unknown, test.valid & False)
    return lax.while_loop(lambda search: search.goes_on, name_one, start)
