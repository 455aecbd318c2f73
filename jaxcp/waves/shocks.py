"""When each shock began and ended, and how large it was."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcp.waves.residuals import Residuals, masked_mean, shrunk_scales, without_common_movement

PLAUSIBLE = 6.0  # windows whose fit is within this much chi-squared of the best may hold the shock
COST_OF_PASSING = 4.0


class Shocks(NamedTuple):
    """Each cell's likeliest shock."""

    deviation: Array  # the cell's series against the unshocked cells
    onset: Array
    end: Array
    size: Array
    covered: Array  # the periods that it plausibly covers


def describe_shocks(wave: Residuals, cell: Array, is_shocked: Array) -> Shocks:
    """Measure every cell against those that are not shocked."""
    members = (cell == jnp.arange(len(is_shocked))[:, None]).astype(wave.size.dtype)
    product = partial(jnp.matmul, members, precision="highest")
    reference, precision = wave.weight**2 * ~is_shocked[cell], wave.observed * wave.weight[:, None] ** 2
    left = without_common_movement(wave.scaled, wave.observed, reference)
    onset, end, covered = jax.vmap(_likeliest_window)(product(left * precision), product(precision))
    time = jnp.arange(left.shape[1])
    during = (time >= onset[:, None]) & (time < end[:, None])

    # A step inflates the sizes of the geos that take it, so they are measured again without it.
    is_calm = ~(is_shocked[:, None] & (during[:, 1:] != during[:, :-1])).any(0)
    unit = wave.size.max()
    centred = wave.scaled * (wave.size / unit)[:, None]
    sizes = shrunk_scales(centred, wave.observed, is_calm)[:, None]
    moved = product(without_common_movement(centred / sizes, wave.observed, reference) * sizes)
    # A cell's mean size stands in for its geos', so that an absent large geo does not move the series.
    sized, counts = product(wave.observed * sizes), product(wave.observed.astype(left.dtype))
    typical_size = unit * sized.sum(1, keepdims=True) / jnp.maximum(counts.sum(1, keepdims=True), 1)
    common_moved, common_sized = ((sums * ~is_shocked[:, None]).sum(0) for sums in (moved, sized))
    deviation = (moved / sized - common_moved / jnp.maximum(common_sized, 1e-30)) * typical_size
    is_seen = deviation == deviation
    size = masked_mean(deviation, during & is_seen, 1) - masked_mean(deviation, ~during & is_seen, 1)
    return Shocks(deviation, onset, end, size[:, 0], covered)


def _likeliest_window(sums: Array, weights: Array) -> tuple[Array, Array, Array]:
    """From one cell's weighted sum in each period: the onset, the end, and the periods plausibly covered."""
    num_periods, total = len(sums), jnp.maximum(weights.sum(), 1e-30)
    time = jnp.arange(num_periods + 1)
    inside, weight = (c[None] - c[:, None] for c in (jnp.pad(jnp.cumsum(a), (1, 0)) for a in (sums, weights)))
    is_seen = jnp.pad(weights > 0, (0, 1), constant_values=True)
    allowed = (time[:, None] < time) & (time[:, None] > jnp.argmax(is_seen)) & is_seen[:, None] & is_seen
    variance = jnp.maximum(weight * (1 - weight / total), 1e-6 * total)
    gain = (inside - weight * sums.sum() / total) ** 2 / variance
    squares = (sums**2 / jnp.maximum(weights, 1e-30)).sum() - sums.sum() ** 2 / total
    unexplained = jnp.maximum(squares - jnp.where(allowed, gain, 0).max(), 1e-6 * squares)
    noise = unexplained / jnp.maximum(is_seen.sum() - 4, 1)
    # A shock is taken to last unless its end is plain.
    score = jnp.where(allowed, gain / noise - (time < num_periods) * COST_OF_PASSING, -jnp.inf)
    onset, end = jnp.unravel_index(jnp.argmax(score), score.shape)
    is_plausible = score >= score.max() - PLAUSIBLE
    first, last = jnp.argmax(is_plausible.any(1)), num_periods - jnp.argmax(is_plausible.any(0)[::-1])
    return onset.astype("int32"), end.astype("int32"), (time[:-1] >= first) & (time[:-1] < last)
