"""Thresholds with a chosen false-positive rate."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, get_abstract_mesh
from jaxtyping import ArrayLike

from jaxcp.core import checks, devices
from jaxcp.core.callables import HostKey, Traceable, apply_statistic
from jaxcp.core.schedules import LANES
from jaxcp.noise import Noise, draw

BRACKET_SDS = 2  # how far on each side of a threshold its slope is measured


class Calibration(NamedTuple):
    """A threshold, and how well the simulation fixes it."""

    threshold: Array
    """Detect when the statistic is above it."""
    std_error: Array
    num_invalid: Array
    """Null series whose statistic was NaN. They are left out."""
    valid: Array
    """Whether enough null series remained."""


def block_size(n: int) -> int:
    """How many series of length `n` are drawn from one key. Changing it changes every seeded result."""
    if n > 2**14:
        return max(1, 2**20 // n)
    return LANES * min(max(2**18 // (n * LANES), 1), 16)


def tail_ranks(alpha: Any, count: Any) -> tuple[Any, Any, Any]:
    """Ranks from the top, 1 first: the threshold's between two that bracket it. Also the host's formula.

    A fresh null exceeds the value of rank r with probability `r / (count + 1)`.
    """
    rank = alpha * (count + 1) * (1 + 2e-7) // 1
    reach = -(-BRACKET_SDS * rank_sd(alpha, count) // 1)
    return rank - reach, rank, rank + reach


def rank_sd(alpha: Any, count: Any) -> Any:
    """The standard deviation of the number of nulls above the true threshold."""
    return (count * alpha * (1 - alpha)) ** 0.5


def check_enough_nulls(alpha: Any, **options: int) -> None:
    """Refuse a simulation too small to have a `1 - alpha` quantile."""
    for name, count in options.items():
        checks.check_static_count(minimum=2, **{name: count})
        if not isinstance(alpha, jax.core.Tracer) and tail_ranks(float(alpha), count)[1] < 1:
            needed = math.ceil(1 / alpha) - 1
            raise ValueError(f"{name} must be at least {needed} for alpha={alpha}, got {count}")


def calibrate(
    key: Array,
    statistic: Callable[[Array], Any],
    noise: Noise,
    n: int,
    *,
    alpha: ArrayLike = 0.05,
    num_samples: int = 20_000,
    mesh: Mesh | None = None,
) -> Calibration:
    """Find the threshold that a statistic exceeds on a share `alpha` of series with no change.

    Args:
        key: A random key.
        statistic: A function of a series. It returns a number, or a result with a `.statistic`.
        noise: A function `(key, shape)`, such as `noise.gaussian()`.
        n: The length of the series.
        alpha: The false-positive rate.
        num_samples: How many null series to simulate. Only one block of them is in memory at a time.
        mesh: The devices to use. By default all, or the current one inside `jit` and the like.
    """
    checks.check_callable("of a series", statistic=statistic)
    checks.check_noise(noise=noise)
    checks.check_static_count(n=n)
    checks.PROBABILITY.check_scalar(alpha=alpha)
    check_enough_nulls(alpha, num_samples=num_samples)
    key, source = checks.as_key(key), Traceable.of((statistic, noise, min(block_size(n), num_samples), n))
    if mesh is None and (jax.device_count() == 1 or _is_transformed(key, source, alpha)):
        return _calibrate(key, source, alpha, num_samples, None)
    if _is_transformed(key, source, alpha):
        return _calibrate(key, source, alpha, num_samples, devices.flat_mesh(mesh))
    spread = _calibrate(HostKey.of(key), source, alpha, num_samples, devices.flat_mesh(mesh))
    # Results tied to the mesh could not meet arrays on other devices.
    return jax.tree.map(lambda leaf: jnp.asarray(np.asarray(leaf)), spread)


def _is_transformed(*arguments: Any) -> bool:
    leaves = [jnp.zeros(()) + 0, *jax.tree.leaves(arguments)]
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves) or not get_abstract_mesh().empty


def _null_block(shared: tuple[Array, Traceable], index: Array) -> Array:
    key, (statistic, noise, size, n) = shared[0], shared[1].value
    return apply_statistic(statistic, draw(noise, jax.random.fold_in(key, index), (size, n)))


@partial(jax.jit, static_argnames=("num_samples", "mesh"))
def _calibrate(
    key: Array | HostKey, source: Traceable, alpha: Array, num_samples: int, mesh: Mesh | None
) -> Calibration:
    shared = key.key if isinstance(key, HostKey) else key, source
    num_devices = 1 if mesh is None else mesh.size
    blocks = jnp.arange(math.ceil(num_samples / source.value[2] / num_devices) * num_devices)
    values = devices.map_blocks(_null_block, mesh, shared, blocks).ravel()[:num_samples]
    count = jnp.sum(values == values, dtype="int32")
    ranks = jnp.stack(tail_ranks(alpha, count)).astype("int32")
    valid = checks.PROBABILITY.holds(alpha) & (ranks[1] >= 1)
    ranks = jnp.clip(ranks, 1, count)
    high, threshold, low = jnp.sort(values)[count - ranks]  # NaN sorts last
    std_error = (high - low) / (ranks[2] - ranks[0]) * rank_sd(alpha, count)
    blank = jnp.where(valid, 1, jnp.nan).astype(values.dtype)
    return Calibration(threshold * blank, std_error.astype(values.dtype) * blank, num_samples - count, valid)
