"""The wave guard's verdict, and how its two checks combine in it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcp.waves.cells import CellSearch, CellTest
from jaxcp.waves.geo_shocks import Cells, GeoShocks
from jaxcp.waves.shocks import Shocks

_LEAST_P_VALUE = 1e-6  # a smaller one would rest only on the assumed shape of the noise's tails


class WaveTest(NamedTuple):
    """The verdict on each wave. Fields end in `[cells]`, or in `[geos]` if they begin with `geo_`."""

    p_value: Array
    """For the whole wave."""
    detected: Array
    is_shocked: Array
    """The cells that broke away, each tested among those not yet named, or that hold a shocked geo."""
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
    """`[cells, periods]`: each cell's mean outcome, less its level and what the unshocked cells share.
    Shocked geos are left out."""
    by_relabelling: Array
    """False where the design has too few geos for that, and periods were resampled."""
    valid: Array
    is_cell_wide: Array
    """The shocked cells that moved as a whole. For the others, the fields above sum up their shocked geos."""
    geo_is_shocked: Array
    """The geos that broke from their own past, by enough between them to move their cell's total by 3%."""
    geo_is_absent: Array
    """Whether a shocked geo stopped reporting; only with `absent="shock"`."""
    geo_p_value: Array
    """NaN for a geo that is not shocked, as `geo_size` is."""
    geo_onset: Array
    """-1 for a geo that is not shocked, as `geo_end` is."""
    geo_end: Array
    geo_size: Array
    """The step in the geo's outcome."""
    geo_deviation: Array
    """`[geos, periods]`: each geo's outcome, less its level and its share of the common movement."""


def verdict(
    test: CellTest, search: CellSearch, shocks: Shocks, geos: GeoShocks, is_absent: Array, cells: Cells
) -> WaveTest:
    """Report the cells that the search named, and those that hold a shocked geo."""
    is_cell_wide, named = ~jnp.isnan(search.cell_p_value), cells & geos.is_shocked[None]
    is_shocked, num_periods = is_cell_wide | named.any(1), geos.covered.shape[1]
    # Rounding must not lift a geo's p-value, which passed its share of alpha, above alpha.
    geo_p_value = jnp.clip(geos.p_value / (1 - test.share), _LEAST_P_VALUE, test.alpha)
    geo_p_value = jnp.where(geos.is_shocked, geo_p_value, jnp.nan)

    def of_cells(cell_wide: Array, from_geos: Array, blank: float) -> Array:
        return jnp.where(is_cell_wide, cell_wide, jnp.where(is_shocked, from_geos, blank))

    least_p_value = jnp.where(named, geo_p_value[None], 1).min(1)
    first_onset = jnp.where(named, geos.onset[None], num_periods).min(1)
    last_end = jnp.where(named, geos.end[None], 0).max(1)
    mean_size = jnp.where(named, geos.size[None], 0).sum(1) / cells.sum(1).astype(geos.size.dtype)
    covered = (shocks.covered & is_cell_wide[:, None]).any(0) | (geos.covered & geos.is_shocked[:, None]).any(
        0
    )
    return WaveTest(
        p_value=jnp.minimum(search.first_p_value, least_p_value.min()),
        detected=is_shocked.any(),
        is_shocked=is_shocked,
        is_contrast=search.is_contrast,
        cell_p_value=of_cells(search.cell_p_value, least_p_value, jnp.nan),
        onset=of_cells(shocks.onset, first_onset, -1),
        end=of_cells(shocks.end, last_end, -1),
        size=of_cells(shocks.size, mean_size, jnp.nan),
        is_contaminated=covered,
        deviation=jnp.where(test.valid, shocks.deviation, jnp.nan),
        by_relabelling=test.relabels & test.valid,
        valid=test.valid,
        is_cell_wide=is_cell_wide,
        geo_is_shocked=geos.is_shocked,
        geo_is_absent=geos.is_shocked & is_absent,
        geo_p_value=geo_p_value,
        geo_onset=jnp.where(geos.is_shocked, geos.onset, -1),
        geo_end=jnp.where(geos.is_shocked, geos.end, -1),
        geo_size=jnp.where(geos.is_shocked, geos.size, jnp.nan),
        geo_deviation=jnp.where(test.valid, geos.deviation, jnp.nan),
    )
