"""Find the cells and geos of a wave that a shock has hit."""

import math
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Float, Int, Integer, PyTree

from jaxcp.backend.batching import map_series, on_flat_batch, sharded_like
from jaxcp.backend.compiling import is_outermost, program, run_sprawling
from jaxcp.backend.entry import entry_point
from jaxcp.backend.shapes import Work, in_rounded_batch
from jaxcp.backend.shuffles import permutations
from jaxcp.backend.snapshots import revised
from jaxcp.base import checks, precision
from jaxcp.base.arrays import at_least, varying_like
from jaxcp.base.random import random_words, unit_interval
from jaxcp.base.types import Shape
from jaxcp.waves.absences import absences
from jaxcp.waves.cells import CellTest, Draws, search_cells, time_can_reach
from jaxcp.waves.geo_shocks import Cells
from jaxcp.waves.geos import geo_shocks
from jaxcp.waves.regression import product
from jaxcp.waves.relabelling import memberships, smallest_p_value
from jaxcp.waves.residuals import FEWEST_OBSERVED, Residuals, masked_mean, residuals
from jaxcp.waves.result import WaveTest, verdict
from jaxcp.waves.shocks import describe_shocks
from jaxcp.waves.windows import windows

Null = Literal["auto", "relabel", "time"]

FEWEST_PERIODS = 4
MOST_PERIODS = 1000
_FEWEST_GEOS = 2
_CELLS_SHARE = 0.9  # of alpha; single geos need little, since a shock that moves a total is far out
_HEADROOM = 0.9  # a test's smallest p-value must be under this share of its level, or it would seldom reject
_ABSENCES_SHARE = 0.25  # of the geos' level, where absences are tested


@entry_point
def wave_test(
    key: Array,
    y: Float[ArrayLike, "*batch geos periods"],
    cell: Integer[ArrayLike, "*#batch geos"],
    *,
    history: Float[ArrayLike, "*#batch geos earlier"] | None = None,
    absent: Literal["skip", "shock"] = "skip",
    num_cells: int | None = None,
    alpha: ArrayLike = 0.05,
    num_permutations: int = 999,
    null: Null = "auto",
    max_breaks: int | None = None,
) -> WaveTest:
    """Test whether any cell, or a few large geos, step away from the rest, with `alpha` false alarms a wave.

    Args:
        key: A random key. The waves of a batch share their permutations.
        y: The outcome in the test periods; NaN where a row is absent. Don't centre it: a geo's level says how
            much of its cell's total it is.
        cell: Each geo's cell, from 0. Geos must have been assigned at random.
        history: The outcome before the test. It tells of each geo's noise, and its level may differ.
        absent: `"skip"` ignores NaN. With `"shock"`, a large geo that stops reporting is a shock too, as it
            is to a readout that sums the rows.
        num_cells: Needed only if `cell` is traced.
        alpha: The chance of any alarm in a clean wave. Cells get 90% of it, and geos the rest.
        num_permutations: A cell's smallest p-value is about `1.1 / (num_permutations + 1)`.
        null: `"relabel"` is exact whatever the geos' sizes, seasons and autocorrelation. `"time"` resamples
            periods, for designs in which relabelling could not reach `alpha` for some cell. `"auto"` chooses.
        max_breaks: Stop after naming this many cells that moved as a whole.
    """
    (y, origin), labels = _from_origins(y, "y"), cell if isinstance(cell, Array) else np.asarray(cell)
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
    checks.check_choice(("skip", "shock"), absent=absent)
    if null == "auto" and not any(isinstance(value, jax.core.Tracer) for value in (labels, alpha, y)):
        null = _known_choice(np.asarray(y), np.asarray(labels), num_cells or 0, float(alpha))  # type: ignore[arg-type]
    waves = _Wave(y, origin, *_checked_history(history, y.shape), labels)  # type: ignore[arg-type]
    key, draws = checks.as_key(key), None
    if is_outermost():  # apart from the rest, which may be compiled for a quick start
        draws = _draws(
            key, _shared_design(labels), (num_permutations, num_cells or 0, *y.shape[-2:]), y.dtype
        )
    static = {"num_cells": num_cells, "num_permutations": num_permutations, "null": null, "absent": absent}

    def test(waves: _Wave) -> WaveTest:
        arguments = key, draws, waves, alpha, max_breaks or num_cells
        return run_sprawling(
            _wave_test, *arguments, num_points=waves.y.size, longest_sum=math.prod(y.shape[-2:]), **static
        )

    own_ndims = jax.tree.map(lambda _: 2, waves)._replace(cell=1)
    return in_rounded_batch(Work("wave_test", lambda n: num_permutations), test, waves, own_ndims)


class _Wave(NamedTuple):
    """One wave or a batch. Outcomes are measured from each geo's origin."""

    y: Float[Array, "*batch geos periods"]
    origin: Float[Array, "*batch geos 1"]
    history: Float[Array, "*batch geos earlier"] | None
    history_origin: Float[Array, "*batch geos 1"] | None
    cell: Int[Array, "*batch geos"]


def _from_origins(outcome: ArrayLike, name: str) -> tuple[Array, Array]:
    """Each geo's outcome less an origin, taken off before any rounding; and that origin."""
    series, level = precision.centred(outcome, name)
    origin = np.zeros(series.shape[:-1]) if level is None else level
    return series, checks.as_floats(origin[..., None], name)


def _checked_history(history: ArrayLike | None, shape: tuple[int, ...]) -> tuple[Array | None, Array | None]:
    if history is None:
        return None, None
    earlier, origin = _from_origins(history, "history")
    if earlier.shape[-2:-1] != shape[-2:-1]:
        raise ValueError(
            f"history must be [..., geos, periods] with y's {shape[-2]} geos; got {earlier.shape}"
        )
    checks.check_per_series(shape[:-2], history=jax.ShapeDtypeStruct(earlier.shape[:-2], float))
    return (earlier, origin) if earlier.shape[-1] else (None, None)


def _known_choice(y: np.ndarray, cell: np.ndarray, num_cells: int, alpha: float) -> Null:
    """If all waves have data for the same geos, the choice is known, and only one null need be compiled."""
    if cell.ndim > 1 or not y.size:
        return "auto"
    is_seen = np.isfinite(y)
    first = np.take_along_axis(y, is_seen.argmax(-1, keepdims=True), -1)
    has_data = (is_seen.sum(-1) >= FEWEST_OBSERVED) & (is_seen & (y != first)).any(-1)
    has_data = has_data.reshape(-1, len(cell))
    if (has_data != has_data[0]).any():
        return "auto"
    floor = float(smallest_p_value(np.bincount(cell[has_data[0]], minlength=num_cells)))
    return "relabel" if floor < _HEADROOM * alpha else "time"


@partial(program, static=("shape", "dtype"))
def _draws(key: Array, cell: Array | None, shape: Shape, dtype: DTypeLike) -> Draws:
    """`shape` is (permutations, cells, geos, periods), and `cell` the design if all waves share it."""
    count, num_cells = shape[:2]
    num_geos, num_periods = max(shape[2], _FEWEST_GEOS), max(shape[3], FEWEST_PERIODS)
    geo_orders = permutations(key, count, num_geos)
    bits, _ = random_words(key, (count, num_cells, num_periods), stream=1)
    first = None
    if cell is not None:  # the first relabellings cost more than testing a wave
        relabelled = jnp.pad(cell.astype("int32"), (0, num_geos - len(cell)))[geo_orders]
        first = memberships(relabelled, jnp.ones(num_geos, bool), num_cells, dtype).T
    return Draws(geo_orders, unit_interval(bits).astype(dtype), first)


def _wave_test(
    key: Array,
    draws: Draws | None,
    waves: _Wave,
    alpha: Array,
    max_breaks: Array,
    num_cells: int,
    num_permutations: int,
    null: str,
    absent: str,
) -> WaveTest:
    batch_shape, (num_geos, num_periods) = waves.y.shape[:-2], waves.y.shape[-2:]
    rows, dtype = _padded_rows(waves), waves.y.dtype

    def run(rows: _Wave, shared: PyTree) -> WaveTest:
        key, draws, design, alpha, max_breaks = shared
        if draws is None:
            draws = _draws(key, design, (num_permutations, num_cells, num_geos, num_periods), dtype)
        draws = varying_like(rows.y, draws)
        one = partial(_one_wave, draws=draws, alpha=alpha, max_breaks=max_breaks, null=null, absent=absent)
        points_each = rows.y.shape[-2] * len(windows(rows.y.shape[-1]).discount)
        return map_series(one, rows, points_each=points_each, has_own_loops=True)

    level = revised(jnp.asarray(alpha, dtype), "the wave guard's two checks")
    found = on_flat_batch(run, batch_shape, rows, (key, draws, _shared_design(waves.cell), level, max_breaks))
    return found._replace(
        is_contaminated=found.is_contaminated[..., :num_periods],
        deviation=found.deviation[..., :num_periods],
        geo_deviation=found.geo_deviation[..., :num_geos, :num_periods],
        **{
            name: field[..., :num_geos]
            for name, field in found._asdict().items()
            if name.startswith("geo_") and name != "geo_deviation"
        },
    )


def _shared_design(cell: PyTree) -> Array | None:
    return cell if cell.ndim == 1 else None


def _padded_rows(waves: _Wave) -> _Wave:
    """Every array with the batch's axes, and large enough to compute on."""
    batch_shape, spare_geos = waves.y.shape[:-2], max(_FEWEST_GEOS - waves.y.shape[-2], 0)

    def padded(values: Array | None, fewest_periods: int) -> PyTree:
        if values is None:
            return None
        values = jnp.broadcast_to(values.astype(waves.y.dtype), batch_shape + values.shape[-2:])
        values = jnp.pad(values, [(0, 0)] * len(batch_shape) + [(0, spare_geos), (0, 0)])
        return at_least(fewest_periods, sharded_like(waves.y, len(batch_shape), values))

    cell = jnp.pad(waves.cell.astype("int32"), [(0, 0)] * (waves.cell.ndim - 1) + [(0, spare_geos)])
    return _Wave(
        y=padded(waves.y, FEWEST_PERIODS),
        origin=padded(waves.origin, 1),
        history=padded(waves.history, FEWEST_PERIODS),
        history_origin=padded(waves.history_origin, 1),
        cell=sharded_like(waves.y, len(batch_shape), jnp.broadcast_to(cell, batch_shape + cell.shape[-1:])),
    )


def _one_wave(row: _Wave, draws: Draws, alpha: Array, max_breaks: Array, null: str, absent: str) -> WaveTest:
    cells = row.cell[None] == jnp.arange(draws.uniforms.shape[1])[:, None]
    # A period in which only one cell reports holds no comparison.
    is_compared = (product(cells.astype(row.y.dtype), jnp.isfinite(row.y)) > 0).sum(0, keepdims=True) >= 2
    wave = residuals(jnp.where(is_compared, row.y, jnp.nan))
    history = None if row.history is None else residuals(row.history)
    test = _cell_test(row, wave, cells, len(draws.geo_orders), alpha, max_breaks, null)

    geos_alpha = jnp.where(test.valid & (test.share < 1), alpha * (1 - test.share), -1)
    steps_share = 1 - _ABSENCES_SHARE if absent == "shock" else 1
    level = (masked_mean(row.y, jnp.isfinite(row.y), 1) + row.origin)[:, 0]
    geos, stands_apart = geo_shocks(wave, history, level, cells, geos_alpha * steps_share)
    geos = geos._replace(p_value=geos.p_value / steps_share)

    # Left in, a few wild geos could pass for a shock to their whole cell.
    is_included = wave.observed.any(1) & ~(geos.is_shocked & stands_apart)
    search = search_cells(wave, history, row.cell, is_included, draws, test)
    is_cell_wide = ~jnp.isnan(search.cell_p_value)
    without_geos = wave._replace(observed=wave.observed & is_included[:, None])
    shocks = describe_shocks(without_geos, row.cell, is_cell_wide)
    is_explained = (is_cell_wide[row.cell] | search.is_contrast) & ~stands_apart
    geos = geos._replace(is_shocked=geos.is_shocked & ~is_explained)

    is_absent = jnp.zeros_like(geos.is_shocked)
    if absent == "shock":
        outcome = row.y + row.origin  # only its level matters here, so rounding does no harm
        earlier = jax.tree.map(jnp.add, row.history, row.history_origin)
        lost = absences(outcome, earlier, geos.deviation, cells, geos_alpha * _ABSENCES_SHARE)
        is_absent = lost.is_shocked & ~(geos.is_shocked & (geos.onset < lost.onset))
        geos = geos.replaced(is_absent, lost._replace(p_value=lost.p_value / _ABSENCES_SHARE))
    return verdict(test, search, shocks, geos, is_absent, cells)


def _cell_test(
    row: _Wave, wave: Residuals, cells: Cells, num_draws: int, alpha: Array, max_breaks: Array, null: str
) -> CellTest:
    """Choose the cells' null and their share of alpha, and say whether the wave can be judged."""
    sizes = (cells & wave.observed.any(1)[None]).sum(1)
    floor = smallest_p_value(sizes).astype(alpha.dtype)
    relabels = floor < _HEADROOM * alpha if null == "auto" else jnp.bool_(null == "relabel")
    # Where the cells can only just reach alpha, they get more of it.
    needed = jnp.maximum(jnp.where(relabels, floor, 0), 1 / (num_draws + 1)) / (_HEADROOM * alpha)
    share = jnp.clip(needed, _CELLS_SHARE, 1)

    num_periods = wave.observed.any(0).sum().astype(alpha.dtype)
    has_data = ((sizes > 0).sum() >= 2) & (num_periods >= FEWEST_PERIODS) & wave.has_noise
    is_well_formed = checks.PROBABILITY.holds(alpha) & cells.any(0).all() & ~jnp.isinf(row.y).any()
    can_reject = (alpha * (num_draws + 1) >= 1) & (relabels | time_can_reach(alpha, num_periods))
    return CellTest(null, relabels, has_data & is_well_formed & can_reject, alpha, share, max_breaks)
