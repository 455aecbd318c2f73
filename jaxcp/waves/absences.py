"""Whether a geo stopped reporting, for longer than scattered absent rows explain."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxcp.waves.geo_noise import Panel, PerGeo
from jaxcp.waves.geo_shocks import (
    Cells,
    GeoShocks,
    bonferroni_weights,
    cell_total,
    is_material,
    share_of_cell,
)
from jaxcp.waves.regression import TINY, lagged, product
from jaxcp.waves.residuals import masked_mean

_SETS_OF_GEOS = math.e - 1  # bounds the sum, over all sets of geos, of the product of their weights


def absences(y: Panel, history: Panel | None, deviation: Panel, cells: Cells, alpha: Array) -> GeoShocks:
    """Test each geo's longest absence."""
    dtype, time = y.dtype, jnp.arange(y.shape[1])[None]
    # Nothing but zeros leaves no step to find, and is as good as no rows.
    is_present = jnp.isfinite(y) & (jnp.abs(y) > 0).any(1, keepdims=True)
    is_absent = ~is_present & is_present.any(0, keepdims=True)
    count = jnp.cumsum(is_absent, 1)
    last_present = lax.cummax(jnp.where(is_present, time, -1), 1)
    run = count - lax.cummax(jnp.where(is_present, count, 0), 1)
    length, last = run.max(1), run.argmax(1)[:, None]
    in_run = is_absent & (time <= last) & (last_present == jnp.take_along_axis(last_present, last, 1))
    returns = is_present & (time > last)
    onset, end = in_run.argmax(1), jnp.where(returns.any(1), returns.argmax(1), y.shape[1])

    if history is not None:
        was_present = jnp.isfinite(history)
        was_absent = ~was_present & was_present.any(0, keepdims=True)
        y = jnp.concatenate([history, y], 1)
        is_present = jnp.concatenate([was_present, is_present], 1)
        is_absent = jnp.concatenate([was_absent, is_absent], 1)
    level = masked_mean(y, is_present, 1)[:, 0]
    share = share_of_cell(jnp.abs(level), cells)
    rate = _absence_rate(is_present, is_absent, length, share)
    log_chance = jnp.minimum(length.astype(dtype) * jnp.log(rate) - jnp.log(bonferroni_weights(share)), 0)
    # Absences that end together multiply their chances, which lets a day's gap in several geos count.
    ends_at = (time == last).astype(dtype)
    log_joint_chance = product(ends_at, product(log_chance, ends_at))
    p_value = jnp.where(log_chance < 0, _SETS_OF_GEOS * time.size * jnp.exp(log_joint_chance), 1)

    # A cell with no rows at all can't be judged, which is another verdict.
    cell_has_rows = cell_total((last_present[:, -1] >= 0).astype(dtype), cells) > 0
    is_significant = (p_value <= alpha) & (share > 0) & cell_has_rows
    covered = (time >= onset[:, None]) & (time < end[:, None])
    return GeoShocks(
        is_shocked=is_material(is_significant, level, length, level, cells),
        p_value=p_value,
        onset=onset.astype("int32"),
        end=end.astype("int32"),
        size=-level,
        covered=covered,
        deviation=jnp.where(in_run, -level[:, None], deviation),
    )


def _absence_rate(is_present: Array, is_absent: Array, longest: Array, share: PerGeo) -> PerGeo:
    """The chance of an absent row: the geo's own outside its longest absence, or its peers' if higher."""
    dtype = share.dtype
    present = is_present.sum(1).astype(dtype)
    scattered = (is_absent.sum(1) - longest).astype(dtype)
    own = scattered / jnp.maximum(present + scattered, 1)
    # Each absence counts once, however long, so that geos which vanish together do not excuse each other.
    departures = (is_absent & lagged(is_present)).sum(1).astype(dtype)
    pooled = (departures.sum() + 1) / (present.sum() + 1)
    of_large_geos = (share * departures).sum() / ((share * present).sum() + TINY)
    return jnp.maximum(own, jnp.maximum(pooled, of_large_geos))
