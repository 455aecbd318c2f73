"""When each shock began and ended, and how large it was."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxcp.waves.residuals import Residuals, masked_mean, without_common_movement

_PLAUSIBLE = 6.0  # windows whose fit is within this much chi-squared of the best may hold the shock
_COST_OF_PASSING = 4.0


def describe_shocks(wave: Residuals, cell: Array, is_shocked: Array) -> tuple[Array, ...]:
    """Each cell's series against the unshocked cells, and the onset, end, size and extent of its likeliest shock."""
    left = without_common_movement(wave.scaled, wave.observed, wave.weight**2 * ~is_shocked[cell])
    members = (cell == jnp.arange(len(is_shocked))[:, None]).astype(left.dtype)
    product = partial(jnp.matmul, members, precision="highest")
    counts, num_periods = product(wave.observed.astype(left.dtype)), left.shape[1]
    # A cell's mean size stands in for its geos', so that an absent large geo does not move the series.
    precision = wave.observed * wave.weight[:, None] ** 2
    sized = product(wave.observed * wave.size[:, None])
    typical_size = sized.sum(1, keepdims=True) / jnp.maximum(counts.sum(1, keepdims=True), 1)
    moved = product(left * wave.size[:, None])
    reference = (moved * ~is_shocked[:, None]).sum(0) / jnp.maximum(
        (sized * ~is_shocked[:, None]).sum(0), 1e-30
    )
    deviation = (moved / sized - reference) * typical_size

    def fit(sums: Array, weights: Array, outcome: Array) -> tuple[Array, ...]:
        time = jnp.arange(num_periods + 1)
        inside, weight = (
            (c[None] - c[:, None]) for c in (jnp.pad(jnp.cumsum(a), (1, 0)) for a in (sums, weights))
        )
        total = jnp.maximum(weights.sum(), 1e-30)
        is_seen = jnp.pad(weights > 0, (0, 1), constant_values=True)
        is_lasting = time == num_periods
        allowed = (time[:, None] < time) & (time[:, None] > jnp.argmax(is_seen)) & is_seen[:, None] & is_seen
        gain = (inside - weight * sums.sum() / total) ** 2 / jnp.maximum(
            weight * (1 - weight / total), 1e-6 * total
        )
        squares = (sums**2 / jnp.maximum(weights, 1e-30)).sum() - sums.sum() ** 2 / total
        noise = jnp.maximum(squares - jnp.where(allowed, gain, 0).max(), 1e-6 * squares) / jnp.maximum(
            is_seen.sum() - 4, 1
        )
        # A shock is taken to last unless its end is plain.
        score = jnp.where(allowed, gain / noise - ~is_lasting * _COST_OF_PASSING, -jnp.inf)
        onset, end = jnp.unravel_index(jnp.argmax(score), score.shape)
        is_plausible = score >= score.max() - _PLAUSIBLE
        first, last = jnp.argmax(is_plausible.any(1)), num_periods - jnp.argmax(is_plausible.any(0)[::-1])
        during, has_outcome = (time[:-1] >= onset) & (time[:-1] < end), outcome == outcome
        size = masked_mean(outcome, during & has_outcome, 0) - masked_mean(outcome, ~during & has_outcome, 0)
        return onset.astype("int32"), end.astype("int32"), size[0], (time[:-1] >= first) & (time[:-1] < last)

    return deviation, *jax.vmap(fit)(product(left * precision), product(precision), deviation)
