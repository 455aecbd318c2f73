"""Whether whole cells break away: name the worst, set it aside, and test the rest."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import gammaln
from jaxtyping import Bool, Float, Int

from jaxcp.backend.mapped import either_branch
from jaxcp.waves.over_time import over_time
from jaxcp.waves.relabelling import by_relabelling, memberships, relabellings
from jaxcp.waves.residuals import Residuals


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


def search_cells(
    wave: Residuals,
    history: Residuals | None,
    cell: Int[Array, " geos"],
    is_included: Bool[Array, " geos"],
    draws: Draws,
    test: CellTest,
) -> CellSearch:
    """Name cells until the rest agree."""
    dtype, (num_draws, num_cells, _) = wave.values.dtype, draws.uniforms.shape

    def relabel(is_active: Array, members: Array) -> tuple[Array, Array]:
        def afresh() -> tuple[Array, Array]:
            dealt = memberships(relabellings(draws.geo_orders, cell, is_active), is_active, num_cells, dtype)
            return by_relabelling(wave, is_active, members, dealt.T)

        if draws.first_relabelled is None:
            return afresh()
        as_at_first = partial(by_relabelling, wave, is_active, members, draws.first_relabelled)
        return either_branch(is_active.all(), as_at_first, afresh)

    resample = partial(over_time, wave, history, uniforms=draws.uniforms)

    def either(*args: Array) -> tuple[Array, Array]:
        return either_branch(test.relabels, partial(relabel, *args), partial(resample, *args))

    nulls: dict[str, Callable[[Array, Array], tuple[Array, Array]]]
    nulls = {"relabel": relabel, "time": resample, "auto": either}

    def name_one(search: CellSearch) -> CellSearch:
        is_active = is_included & jnp.isnan(search.cell_p_value)[cell]
        members = memberships(cell, is_active, num_cells, dtype)
        statistics, reached = nulls[test.null](is_active, members)
        p_value = jnp.minimum((reached + 1).astype(dtype) / ((num_draws + 1) * test.share), 1)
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
