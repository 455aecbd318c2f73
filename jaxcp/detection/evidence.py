"""How much better than a constant a change explains centred columns, under AR(1) noise."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxcp.backend.loops import elementwise_scan, loop_nest, sums_down_rows
from jaxcp.segmentation.resamples import best_changes
from jaxcp.single.ar1 import TINY, best_step, centred, gain_under_ar1, inside
from jaxcp.single.search import Search

CHANGE_PENALTY = 2.5  # times log(n)
HIGHEST_PHI = 0.9  # anything more persistent counts as structure, not noise
_NORMAL_KURTOSIS = 3
_MOST_EXCESS, _EXCESS_POWER = 3, 0.9  # how the penalty grows with the kurtosis; chosen by simulation
_MIN_SIZE = 3


def _segment_means(z: Array, is_change: Array, size: Array) -> Array:
    def forwards(carry: tuple[Array, Array], point: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        (total, count), (value, starts_segment) = carry, point
        total = jnp.where(starts_segment, 0, total) + value
        count = jnp.where(starts_segment, 0, count) + 1
        return (total, count), total / count

    def backwards(mean: Array, point: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        running_mean, precedes_change, time = point
        mean = jnp.where(precedes_change | (time == size - 1), running_mean, mean)
        return mean, mean

    zeros = jnp.zeros_like(z[0])
    _, running_means = elementwise_scan(forwards, (zeros, zeros), (z, is_change))
    points = running_means, jnp.roll(is_change, -1, 0), jnp.arange(len(z))
    _, means = elementwise_scan(backwards, zeros, points, reverse=True)
    return means


def _segmented(z: Array, size: Array, penalties: Array) -> tuple[Array, Array]:
    """For each penalty, the number of each column's best changes and its means between them."""

    def fit(penalty: Array) -> tuple[Array, Array]:
        is_change = best_changes(z, size, penalty, _MIN_SIZE)
        count = sums_down_rows(is_change.astype(z.dtype))[-1]  # a plain sum would break up the `loop_nest`
        return count, _segment_means(z, is_change, size)

    def step(nothing: None, penalty: Array) -> tuple[None, tuple[Array, Array]]:
        return nothing, fit(penalty)

    _, counts_and_means = loop_nest(partial(lax.scan, step))(None, penalties)
    return counts_and_means


def _projection(z: Array, shape: Array) -> Array:
    return shape * (shape * z).sum(0) / jnp.maximum((shape * shape).sum(), TINY)


def any_change(z: Array, size: Array) -> Array:
    """The evidence for the best of a split, a line, a parabola and two segmentations."""
    count = jnp.maximum(size, 2).astype(z.dtype)
    # Heavy tails make chance clusters, which short segments would fit.
    kurtosis = count * (z**4).sum(0) / jnp.maximum((z * z).sum(0) ** 2, TINY)
    penalty = (
        CHANGE_PENALTY
        * jnp.log(count)
        * jnp.clip(kurtosis / _NORMAL_KURTOSIS, 1, _MOST_EXCESS) ** _EXCESS_POWER
    )
    time = centred(jnp.arange(len(z), dtype=z.dtype)[:, None] / count, size)
    trend = _projection(z, time)
    arch = trend + _projection(z, centred(time * time, size))  # a rise and fall, which counts as two changes
    # Segmentations for the least and the most that the noise could be.
    moves = jnp.where(inside(size - 1, z[1:]), jnp.diff(z, axis=0), 0)
    variances = jnp.stack([(moves * moves).sum(0) / 2, (z * z).sum(0)]) / count

    counts, fits = _segmented(z, size, penalty * variances)
    shapes = [best_step(z, size, Search.checked(_MIN_SIZE)), trend, arch]
    fits = jnp.concatenate([fits, jnp.stack(shapes)])
    # The step and the trend pay for no further change, and the arch, which comes last, for one.
    extra_changes = jnp.pad(jnp.maximum(counts - 1, 0), ((0, len(shapes)), (0, 0))).at[-1].set(1)
    gains = lax.map(lambda fit: gain_under_ar1(fit, z, size, HIGHEST_PHI), fits)
    return (gains - penalty * extra_changes).max(0)
