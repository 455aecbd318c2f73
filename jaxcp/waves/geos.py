"""Whether a few geos step away from their own past, by enough to move their cell's total.

Relabelling can't reject on a handful of geos. So each geo gets a t test in each window, as does each cell's
total, in which shocks to several large geos add up. A weighted Bonferroni bound shares out the level.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxcp.waves.geo_noise import GeoNoise, Panel, PerGeo
from jaxcp.waves.geo_shocks import (
    Cells,
    GeoShocks,
    bonferroni_weights,
    cell_total,
    is_material,
    share_of_cell,
)
from jaxcp.waves.geo_steps import geo_steps
from jaxcp.waves.regression import TINY, product, regression
from jaxcp.waves.residuals import Residuals, masked_mean
from jaxcp.waves.shocks import COST_OF_PASSING, PLAUSIBLE
from jaxcp.waves.windows import Windows, windows

_TOTALS_SHARE = 0.6  # of the level; single geos get the rest
_LASTING, _PASSING, _SPIKE = 0.6, 0.25, 0.15  # each shape's share of it
_SLACK = 4.0  # overlapping windows and a cautious φ make Bonferroni's bound about this much too large
_CLEAR = 3.0  # the t statistic from which a geo takes part in a shock that is known to exist
_CELL_MOVED = 2.5  # standard errors, from which the rest of a geo's cell moved with it
_ALIKE = 1 / 3  # or this share of the geo's own t statistic, where they are too few to tell
_SAME_SHOCK = 0.7  # the least share of its own best squared t that a geo has in its cell's window


def geo_shocks(
    wave: Residuals, history: Residuals | None, level: PerGeo, cells: Cells, alpha: Array
) -> tuple[GeoShocks, Bool[Array, " geos"]]:
    """Each geo's shock, and whether it stands apart from the rest of its cell."""
    shapes = windows(wave.values.shape[1])
    steps = geo_steps(wave, history, level, shapes)
    members, cell = cells.astype(level.dtype), cells.argmax(0)

    share = share_of_cell(steps.sd**2, cells)
    total_t = product(members, jnp.sqrt(share)[:, None] * steps.t)
    total_freedom = 1 / (product(members, share**2 / (steps.freedom + TINY)) + TINY)  # Satterthwaite's
    p_values, best = _best_windows(
        jnp.concatenate([steps.t, total_t]),
        jnp.concatenate([steps.freedom, total_freedom]),
        steps.tails,
        shapes,
    )
    num_geos = len(level)
    own_p = p_values[:num_geos] / bonferroni_weights(share) / (1 - _TOTALS_SHARE)
    total_p = p_values[num_geos:][cell] * len(cells) / _TOTALS_SHARE
    own_window, total_window = best[:num_geos], best[num_geos:][cell]

    geo = jnp.arange(num_geos)
    t_with_total = steps.t[geo, total_window] * jnp.sign(total_t[cell, total_window])
    fits_as_well = t_with_total**2 >= _SAME_SHOCK * steps.t[geo, own_window] ** 2
    joins_total = (total_p <= alpha) & (t_with_total >= _CLEAR) & (fits_as_well | (own_p > alpha))
    p_value = jnp.where(joins_total, jnp.minimum(own_p, total_p), own_p)
    window = jnp.where(joins_total, total_window, own_window)
    has_data = steps.sd > 0
    has_mates = cell_total(has_data.astype(level.dtype), cells) > 1  # else the geo is its cell
    is_significant = (p_value <= alpha) & has_data & has_mates

    during = jnp.asarray(shapes.inside.T)[window] & is_significant[:, None]
    size, deviation, evidence = _fitted_steps(steps.noise, during)
    shared_evidence = cell_total(jnp.where(joins_total[:, None], evidence, 0), cells)
    evidence = jnp.where(joins_total[:, None], shared_evidence, evidence)
    onset, end, covered = _edges(evidence, during, steps.noise.seen)
    size *= wave.size
    deviation = jnp.where(steps.noise.seen, deviation * wave.size[:, None], jnp.nan)
    is_shocked = is_material(is_significant, size, jnp.asarray(shapes.shorter_side)[window], level, cells)

    stands_apart = _stands_apart(steps.t, window, cells & (has_data & ~is_significant)[None], cell)
    return GeoShocks(is_shocked, p_value, onset, end, size, covered, deviation), stands_apart


def _stands_apart(t: Array, window: Array, is_quiet: Cells, cell: Array) -> Bool[Array, " geos"]:
    """Whether, in a geo's window, the quiet geos of its cell stay with those of the other cells."""
    quiet = is_quiet.astype(t.dtype)
    sums, counts = product(quiet, t), quiet.sum(1)
    mates_sum, num_mates = sums[cell, window], counts[cell]
    others_sum, num_others = sums.sum(0)[window] - mates_sum, jnp.maximum(counts.sum() - num_mates, 1)
    own_t = t[jnp.arange(len(t)), window]
    lead = (mates_sum / (num_mates + TINY) - others_sum / num_others) * jnp.sign(own_t)
    standard_error = jnp.sqrt(1 / (num_mates + TINY) + 1 / num_others)
    return (num_mates > 0) & (lead < _CELL_MOVED * standard_error) & (lead < _ALIKE * jnp.abs(own_t))


def _best_windows(
    t: Float[Array, "series windows"], freedom: Float[Array, " series"], tails: Array, shapes: Windows
) -> tuple[Float[Array, " series"], Int[Array, " series"]]:
    """Each series' smallest p-value, allowing for all windows, and its likeliest window."""
    is_spike = shapes.isolates_a_period
    is_lasting, is_passing = shapes.inside[-1] & ~is_spike, ~shapes.inside[-1] & ~is_spike
    num_tests = np.select(
        [is_spike, is_lasting],
        [is_spike.sum() / _SPIKE, is_lasting.sum() / _LASTING / _SLACK],
        is_passing.sum() / _PASSING / _SLACK,
    )
    # One period has the noise's own tails, and a mean of several soon loses them.
    heaviness = (1 / shapes.shorter_side**2).astype(t.dtype)[None] / tails
    scale = jnp.sqrt(1 - 1.5 * heaviness)  # of Student's t, whose sample sd is mostly below its true one
    joint_freedom = 1 / (1 / (freedom[:, None] + TINY) + heaviness)
    log_tests = np.log(num_tests).astype(t.dtype)[None]
    log_p = _log_student_tail(t / scale, joint_freedom) + log_tests
    # Far out, a p-value favours a long window over one that fits better, so the fit chooses.
    return jnp.exp(log_p.min(1)), (t**2 / 2 - log_tests).argmax(1)


def _log_student_tail(t: Array, freedom: Array) -> Array:
    """A bound on Student's two-sided tail by Mills' ratio, which is tight where the tail is small."""
    explained = t**2 / (t**2 + freedom)
    return -(freedom * jnp.log(1 + t**2 / freedom) + jnp.log(jnp.pi / 2 * freedom * explained + TINY)) / 2


def _fitted_steps(noise: GeoNoise, during: Bool[Array, "geos periods"]) -> tuple[PerGeo, Panel, Panel]:
    """Each step's size, the series that holds it, and each period's chi-squared in favour of being inside."""
    inside = during.astype(noise.left.dtype)
    step = regression(noise.seen, covariates=[noise.common]).residuals(inside)
    size = (step * noise.left).sum(1, keepdims=True) / ((step**2).sum(1, keepdims=True) + TINY)
    errors = noise.left - size * step
    deviation = errors + size * inside
    variance = masked_mean(errors**2, noise.seen, 1) + 1e-6 * size**2 + TINY
    return size[:, 0], deviation, jnp.where(noise.seen, size * (2 * deviation - size) / variance, 0)


def _edges(evidence: Panel, during: Array, seen: Array) -> tuple[Array, Array, Array]:
    """Move the edges of a window from the coarse grid to the best periods, and cover all plausible ones."""
    num_periods = evidence.shape[1]
    edge = jnp.arange(num_periods + 1)[None]
    middle = (during.argmax(1) + (during.sum(1) - 1) // 2)[:, None]
    before = jnp.pad(jnp.cumsum(evidence, 1), ((0, 0), (1, 0)))
    is_seen = jnp.pad(seen, ((0, 0), (0, 1)), constant_values=True)
    as_onset = jnp.where((edge <= middle) & (is_seen | (edge == middle)), -before, -jnp.inf)
    as_end = jnp.where(edge < num_periods, before - COST_OF_PASSING, before)
    as_end = jnp.where((edge > middle) & is_seen, as_end, -jnp.inf)

    def is_plausible(score: Array) -> Array:
        return score >= score.max(1, keepdims=True) - PLAUSIBLE

    first = jnp.where(is_plausible(as_onset), edge, num_periods).min(1, keepdims=True)
    last = jnp.where(is_plausible(as_end), edge, 0).max(1, keepdims=True)
    covered = (edge[:, :-1] >= first) & (edge[:, :-1] < last)
    return as_onset.argmax(1).astype("int32"), as_end.argmax(1).astype("int32"), covered
