"""Find the cells of a wave that a shock has hit."""

import math
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import gammaln
from jaxtyping import ArrayLike, Float, Integer

from jaxcp.backend.arithmetic import share_of
from jaxcp.backend.batching import map_series, on_flat_batch, sharded_like
from jaxcp.backend.shuffles import permutations
from jaxcp.base import checks
from jaxcp.waves import nulls
from jaxcp.waves.residuals import residuals
from jaxcp.waves.shocks import describe_shocks

FEWEST_PERIODS = 4
MOST_PERIODS = 1000
_WAVES_PER_GPU_STEP = 256


class WaveTest(NamedTuple):
    """The verdict on each wave. Fields with a cell's entries end in `[cells]` or `[cells, periods]`."""

    p_value: Array
    """For the whole wave."""
    detected: Array
    is_shocked: Array
    """The cells that broke away, each tested among those not yet named."""
    is_contrast: Array
    """Whether the last break lies between the only two cells left. The later of the two is marked."""
    cell_p_value: Array
    """NaN for a cell that is not shocked, as `size` is."""
    onset: Array
    """The first shocked period; -1 for a cell that is not shocked, as `end` is."""
    end: Array
    """The first period after the shock; the number of periods if it lasts."""
    size: Array
    """The step in the cell's mean outcome, against the unshocked cells."""
    is_contaminated: Array
    """`[periods]`: those that any shock plausibly covers."""
    deviation: Array
    """`[cells, periods]`: each cell's mean outcome, less its level and what the unshocked cells share."""
    by_relabelling: Array
    """False where the design has too few geos for that, and periods were shuffled."""
    valid: Array


def wave_test(
    key: Array,
    y: Float[ArrayLike, "*batch geos periods"],
    cell: Integer[ArrayLike, "*#batch geos"],
    *,
    num_cells: int | None = None,
    alpha: ArrayLike = 0.05,
    num_permutations: int = 999,
    null: Literal["auto", "relabel", "time"] = "auto",
    max_breaks: int | None = None,
) -> WaveTest:
    """Test whether any cell's outcome steps away from the others', at a false-alarm rate of `alpha` a wave.

    Args:
        key: A random key. The waves of a batch share their permutations.
        y: The outcome in the test periods; NaN where a row is absent.
        cell: Each geo's cell, from 0. Geos must have been assigned at random.
        num_cells: Needed only if `cell` is traced.
        alpha: The chance of any alarm in a clean wave.
        num_permutations: The smallest p-value is `1 / (num_permutations + 1)`.
        null: `"relabel"` is exact whatever the geos' sizes, seasons and autocorrelation. `"time"` shuffles
            periods, for designs in which relabelling could not reach `alpha` for some cell. `"auto"` chooses.
        max_breaks: Stop after naming this many cells.
    """
    y, labels = checks.as_series(y), cell if isinstance(cell, Array) else np.asarray(cell)
    if y.ndim < 2 or labels.dtype.kind not in "iu" or labels.shape[-1:] != y.shape[-2:-1]:
        raise ValueError(
            "y must be [..., geos, periods] and cell integers [..., geos]; "
            f"got {y.shape} and {labels.dtype}{list(labels.shape)}"
        )
    if y.shape[-1] > MOST_PERIODS:
        raise ValueError(
            f"y must have at most {MOST_PERIODS:,} periods, got {y.shape[-1]:,}; sum them into longer ones"
        )
    checks.check_per_series(y.shape[:-2], cell=jax.ShapeDtypeStruct(labels.shape[:-1], float))
    if not isinstance(labels, jax.core.Tracer):
        num_cells = int(labels.max(initial=0)) + 1 if num_cells is None else num_cells
        checks.Rule(f"from 0 to {num_cells - 1}", lambda c: (c >= 0) & (c < num_cells)).check(
            cell=np.unique(labels)
        )
    checks.check_static_count(
        num_cells=num_cells, num_permutations=num_permutations, max_breaks=max_breaks or 1
    )
    checks.PROBABILITY.check_scalar(alpha=alpha)
    checks.check_choice(("auto", "relabel", "time"), null=null)
    if null == "auto" and not any(isinstance(value, jax.core.Tracer) for value in (labels, alpha, y)):
        null = _known_choice(np.asarray(y), np.asarray(labels), num_cells or 0, float(alpha))  # type: ignore[arg-type]
    return _wave_test(
        checks.as_key(key), y, labels, alpha, max_breaks or num_cells, num_cells, num_permutations, null
    )


def _known_choice(y: np.ndarray, cell: np.ndarray, num_cells: int, alpha: float) -> Any:
    """With nothing missing the choice is known before compiling, which halves that time."""
    if cell.ndim > 1 or not y.size or not np.isfinite(y).all() or not np.ptp(y, axis=-1).all():
        return "auto"
    return "relabel" if _can_relabel(np.bincount(cell, minlength=num_cells), alpha) else "time"


@jax.jit
def _can_relabel(sizes: Array, alpha: Array) -> Array:
    """Whether, for every cell, few enough relabellings keep its geos together in a cell of the same size."""
    sizes, total = sizes.astype(float), sizes.sum().astype(float)
    log_choices = gammaln(total + 1) - gammaln(sizes + 1) - gammaln(total - sizes + 1)
    alike = (sizes[:, None] == sizes).sum(1)
    return jnp.all((sizes == 0) | (jnp.log(alike) - log_choices < jnp.log(0.9 * alpha)))


@partial(jax.jit, static_argnames=("num_cells", "num_permutations", "null"))
def _wave_test(
    key: Array,
    y: Array,
    cell: Array,
    alpha: Array,
    max_breaks: Array,
    num_cells: int,
    num_permutations: int,
    null: str,
) -> WaveTest:
    batch_shape, num_periods = y.shape[:-2], y.shape[-1]
    y = jnp.pad(
        y,
        [(0, 0)] * len(batch_shape)
        + [(0, max(2 - y.shape[-2], 0)), (0, max(FEWEST_PERIODS - num_periods, 0))],
        constant_values=jnp.nan,
    )
    cell = jnp.pad(cell.astype("int32"), [(0, 0)] * (cell.ndim - 1) + [(0, y.shape[-2] - cell.shape[-1])])
    is_shared = cell.ndim == 1

    def run(rows: tuple[Array, Array], shared: Any) -> WaveTest:
        key, design, alpha, max_breaks = shared
        geo_orders, time_orders = (permutations(key, num_permutations, size) for size in y.shape[-2:])
        everyone = jnp.ones(y.shape[-2], bool)
        # Waves of one design share their first relabellings, which cost more than testing a wave.
        first = nulls.memberships(design[geo_orders], everyone, num_cells, y.dtype) if is_shared else None
        setup = _Setup(alpha, max_breaks, geo_orders, time_orders, first)

        def one(row: tuple[Array, Array]) -> WaveTest:
            return _one_wave(*row, setup, num_cells, null)

        return map_series(one, rows, points_each=2**18, has_own_loops=True)

    rows = y, sharded_like(y, len(batch_shape), jnp.broadcast_to(cell, y.shape[:-1]))
    found = on_flat_batch(run, batch_shape, rows, (key, cell if is_shared else None, alpha, max_breaks))
    return found._replace(
        is_contaminated=found.is_contaminated[..., :num_periods], deviation=found.deviation[..., :num_periods]
    )


class _Setup(NamedTuple):
    alpha: Array
    max_breaks: Array
    geo_orders: Array
    time_orders: Array
    first_relabelled: Array | None


class _Search(NamedTuple):
    """The step-down: name the worst cell, set it aside, and test the rest."""

    rounds: Array
    goes_on: Array
    first_p_value: Array
    cell_p_value: Array
    is_contrast: Array


def _one_wave(y: Array, cell: Array, setup: _Setup, num_cells: int, null: str) -> WaveTest:
    total = len(setup.geo_orders) + 1

    def sizes(is_active: Array) -> Array:
        return ((cell == jnp.arange(num_cells)[:, None]) & is_active).sum(1)

    wave = residuals(y)
    has_data = wave.observed.any(1)
    relabels = _can_relabel(sizes(has_data), setup.alpha) if null == "auto" else jnp.bool_(null == "relabel")

    def by_relabelling(is_active: Array, members: Array) -> tuple[Array, Array]:
        def afresh() -> tuple[Array, Array]:
            dealt = nulls.memberships(
                nulls.relabellings(setup.geo_orders, cell, is_active), is_active, num_cells, y.dtype
            )
            return nulls.by_relabelling(wave, is_active, members, dealt)

        if setup.first_relabelled is None:
            return afresh()
        return lax.cond(
            is_active.all(),
            partial(nulls.by_relabelling, wave, is_active, members, setup.first_relabelled),
            afresh,
        )

    def over_time(is_active: Array, members: Array) -> tuple[Array, Array]:
        return nulls.over_time(wave, is_active, members, setup.time_orders)

    test = {"relabel": by_relabelling, "time": over_time}.get(
        null, partial(lax.cond, relabels, by_relabelling, over_time)
    )

    def name_one(search: _Search) -> _Search:
        is_active = has_data & jnp.isnan(search.cell_p_value)[cell]
        statistics, reached = test(is_active, nulls.memberships(cell, is_active, num_cells, y.dtype))
        p_value, is_left = share_of(reached + 1, total, y.dtype), sizes(is_active) > 0
        is_break, is_last = p_value <= jnp.asarray(setup.alpha, y.dtype), is_left.sum() <= 2
        worst = jnp.argmax(jnp.where(is_last, is_left * jnp.arange(1, num_cells + 1), statistics))
        return _Search(
            rounds=search.rounds + 1,
            goes_on=is_break & ~is_last & (search.rounds + 1 < setup.max_breaks),
            first_p_value=jnp.where(search.rounds == 0, p_value, search.first_p_value),
            cell_p_value=jnp.where(is_break & (jnp.arange(num_cells) == worst), p_value, search.cell_p_value),
            is_contrast=is_break & is_last,
        )

    num_periods = wave.observed.any(0).sum().astype(y.dtype)
    # Shuffling time puts the shocked periods together again, at either end, with this probability at best.
    log_floor = (
        math.log(2)
        - gammaln(num_periods + 1)
        + gammaln(num_periods // 2 + 1)
        + gammaln(-(-num_periods // 2) + 1)
    )
    valid = ((sizes(has_data) > 0).sum() >= 2) & (num_periods >= FEWEST_PERIODS) & ~jnp.isinf(y).any()
    valid &= (
        checks.PROBABILITY.holds(setup.alpha)
        & (setup.alpha * total >= 1)
        & jnp.all((cell >= 0) & (cell < num_cells))
    )
    valid &= (relabels | (log_floor < jnp.log(setup.alpha))) & wave.has_noise
    unknown = jnp.full_like(y, jnp.nan, shape=num_cells)
    start = _Search(jnp.zeros_like(cell[0]), valid, unknown[0], unknown, valid & False)
    search = lax.while_loop(lambda search: search.goes_on, name_one, start)

    is_shocked = ~jnp.isnan(search.cell_p_value)
    deviation, onset, end, size, covered = describe_shocks(wave, cell, is_shocked)
    return WaveTest(
        p_value=search.first_p_value,
        detected=is_shocked.any(),
        is_shocked=is_shocked,
        is_contrast=search.is_contrast,
        cell_p_value=search.cell_p_value,
        onset=jnp.where(is_shocked, onset, -1),
        end=jnp.where(is_shocked, end, -1),
        size=jnp.where(is_shocked, size, jnp.nan),
        is_contaminated=(covered & is_shocked[:, None]).any(0),
        deviation=jnp.where(valid, deviation, jnp.nan),
        by_relabelling=relabels & valid,
        valid=valid,
    )
