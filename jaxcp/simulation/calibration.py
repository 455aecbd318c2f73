"""Thresholds with a chosen false-positive rate."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxcp.backend import devices, sizing
from jaxcp.backend.entry import entry_point
from jaxcp.backend.snapshots import Reader, Snapshot
from jaxcp.base import checks
from jaxcp.base.callables import HostKey, Statistic, Traceable, apply_statistic
from jaxcp.base.pytrees import Pytree
from jaxcp.base.results import Calibration
from jaxcp.base.types import Number, Shape
from jaxcp.noise import Noise, draw

BRACKET_SDS = 2  # how far on each side of a threshold its slope is measured
_RANK_SLACK = 1 + 2e-7  # so that rounding can't push a whole rank, such as 0.05 * 100, below itself
# These fix `block_size`, and so every seeded result.
_BLOCK_POINTS, _SERIES_A_GROUP, _MOST_GROUPS = 2**18, 64, 16
_LONG_SERIES, _LONG_BLOCK_POINTS = 2**14, 2**20


def block_size(n: int) -> int:
    """How many series of `n` values are drawn from one key. Changing it changes every seeded result."""
    if n > _LONG_SERIES:
        return max(1, _LONG_BLOCK_POINTS // n)
    num_groups = _BLOCK_POINTS // (n * _SERIES_A_GROUP)
    return _SERIES_A_GROUP * min(max(num_groups, 1), _MOST_GROUPS)


def series_shape(n: int, num_channels: int | None) -> Shape:
    """That of one simulated series."""
    if num_channels is None:
        return (n,)
    checks.check_static_count(num_channels=num_channels)
    return int(num_channels), n


def tail_ranks(alpha: Number, count: Number) -> tuple[Number, Number, Number]:
    """Ranks from the top, 1 first: the threshold's between two that bracket it. Also the host's formula.

    A fresh null exceeds the value of rank r with probability `r / (count + 1)`.
    """
    rank = alpha * (count + 1) * _RANK_SLACK // 1
    reach = -(-BRACKET_SDS * rank_sd(alpha, count) // 1)
    return rank - reach, rank, rank + reach


def rank_sd(alpha: Number, count: Number) -> Number:
    """The standard deviation of the number of nulls above the true threshold."""
    return (count * alpha * (1 - alpha)) ** 0.5


def check_enough_nulls(alpha: Number, **options: int) -> None:
    """Refuse a simulation too small to have a `1 - alpha` quantile."""
    for name, count in options.items():
        checks.check_static_count(minimum=2, **{name: count})
        if not isinstance(alpha, jax.core.Tracer) and tail_ranks(float(alpha), count)[1] < 1:
            needed = math.ceil(1 / alpha) - 1
            raise ValueError(f"{name} must be at least {needed} for alpha={alpha}, got {count}")


@entry_point
def calibrate(
    key: Array,
    statistic: Statistic,
    noise: Noise,
    n: int,
    *,
    alpha: Number = 0.05,
    num_samples: int = 20_000,
    num_channels: int | None = None,
    mesh: Mesh | None = None,
) -> Calibration:
    """Find the threshold that a statistic exceeds on a share `alpha` of series with no change.

    Args:
        key: A random key.
        statistic: A function of a series. It returns a number, or a result with a `.statistic`.
        noise: A function `(key, shape)`, such as `noise.gaussian()`.
        n: The length of the series.
        alpha: The false-positive rate.
        num_samples: How many null series to simulate. Only a chunk of them is in memory at a time.
        num_channels: Draw each series as `[num_channels, n]`.
        mesh: The devices to use. By default all, or the current one inside `jit` and the like.
    """
    checks.check_callable("of a series", statistic=statistic)
    checks.check_noise(noise=noise)
    checks.check_static_count(n=n)
    checks.PROBABILITY.check_scalar(alpha=alpha)
    check_enough_nulls(alpha, num_samples=num_samples)
    shape = series_shape(n, num_channels)
    key, size, reader = checks.as_key(key), min(block_size(math.prod(shape)), num_samples), Reader()

    def read_nulls(points_each: int) -> Snapshot:
        return reader.snapshot(_Nulls(statistic, noise, size, shape, points_each), key, np.zeros((), "int32"))

    nulls = read_nulls(points_each=1)
    if sizing.is_oversized(nulls.fingerprint.largest_array):
        nulls = read_nulls(math.ceil(nulls.fingerprint.largest_array / size))
    source = Traceable.of((nulls, size))
    if devices.is_inside_a_transformation():
        mesh = None if mesh is None else devices.flat_mesh(mesh)
        return _upper_quantile(_nulls_at_once(key, source, num_samples, mesh), alpha)
    return _calibrate_in_chunks(HostKey.of(key), source, num_samples, devices.flat_mesh(mesh), alpha)


class _Nulls(Pytree):
    """The statistics of one block of null series."""

    statistic: Statistic
    noise: Noise
    size: int
    shape: Shape
    points_each: int  # of the statistic's largest array, where that is known to matter

    def __call__(self, key: Array, index: Array) -> Array:
        series = draw(self.noise, jax.random.fold_in(key, index), (self.size, *self.shape))
        return sizing.in_pieces(partial(apply_statistic, self.statistic), series, self.points_each)


def _null_block(shared: tuple[Array | HostKey, Traceable], index: Array) -> Array:
    key = shared[0].key if isinstance(shared[0], HostKey) else shared[0]
    nulls, _ = shared[1].value
    return nulls(key, index)


def _nulls_at_once(key: Array, source: Traceable, count: int, mesh: Mesh | None) -> Array:
    num_devices = 1 if mesh is None else mesh.size
    nulls, size = source.value
    blocks = jnp.arange(math.ceil(count / size / num_devices) * num_devices)
    width = devices.gpu_width(nulls.fingerprint.largest_array)
    return devices.map_blocks(_null_block, mesh, (key, source), blocks, width=width).ravel()[:count]


def _calibrate_in_chunks(
    key: HostKey, source: Traceable, count: int, mesh: Mesh, alpha: Number
) -> Calibration:
    """From the same values, on all cores. The result is tied to no mesh, so that it can meet other arrays."""

    def simulate(map_blocks: devices.MapBlocks, indices: Array) -> Array:
        return map_blocks(_null_block, (key, source), indices)

    _, size = source.value
    num_blocks = math.ceil(count / size)
    offsets = np.arange(sizing.blocks_per_chunk(mesh, simulate, num_blocks, size), dtype=devices.INDEX)
    firsts = range(0, num_blocks, len(offsets))

    def launch(first: int) -> Array:
        return simulate(devices.mapper(mesh), devices.scatter(mesh, offsets + devices.INDEX(first)))

    if devices.is_gpu(mesh):
        started = devices.one_ahead(map(launch, firsts))
        chunks = [devices.local_copy(chunk).block_until_ready() for chunk in started]
        found = _upper_quantile_of_chunks(chunks, count, jax.device_get(alpha))
        return jax.device_put(jax.device_get(found))
    on_host = devices.on_threads(lambda first: np.asarray(launch(first)), firsts, devices.num_threads(mesh))
    return _upper_quantile(np.concatenate(list(on_host)).ravel()[:count], alpha)


@partial(jax.jit, static_argnums=1)
def _upper_quantile_of_chunks(chunks: list[Array], count: int, alpha: Array) -> Calibration:
    return _upper_quantile(jnp.concatenate(chunks).ravel()[:count], alpha)


@jax.jit
def _upper_quantile(values: Array, alpha: Array) -> Calibration:
    count = jnp.sum(values == values, dtype="int32")
    ranks = jnp.stack(tail_ranks(alpha, count)).astype("int32")
    valid = checks.PROBABILITY.holds(alpha) & (ranks[1] >= 1)
    ranks = jnp.clip(ranks, 1, count)
    high, threshold, low = jnp.sort(values, stable=False)[count - ranks]  # NaN sorts last
    std_error = (high - low) / (ranks[2] - ranks[0]) * rank_sd(alpha, count)
    blank = jnp.where(valid, 1, jnp.nan).astype(values.dtype)
    return Calibration(threshold * blank, std_error.astype(values.dtype) * blank, len(values) - count, valid)
