"""Quantiles from streams of outcomes, in bounded memory.

Values that agree in their leading bits share a bin, which keeps its size, its least value and its greatest. A
sketch uses as many bits as leave it within its number of bins. So it does not depend on the order or the chunks
that the values came in, and it is exact while few of them differ.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcp.base.types import AnyArray
from jaxcp.simulation.checkpoint import Totals

# These shape the estimates, and a checkpoint's arrays.
_MOST_BINS, _FEWEST_BINS, _BINS_A_METRIC = 2**13, 2**9, 2**20


class Sketch(NamedTuple):
    """Bins in rising order and then empty ones, for one entry of a metric or for each."""

    low: Array | np.ndarray
    high: Array | np.ndarray
    size: Array | np.ndarray
    blur: Array | np.ndarray  # its highest bit is the highest that bins ignore


def _num_bins(shape: tuple[int, ...]) -> int:
    """For each entry of a metric of this shape."""
    return min(max(_BINS_A_METRIC // math.prod(shape), _FEWEST_BINS), _MOST_BINS)


def _opens_bin(rising: AnyArray, blur: AnyArray, num_bins: int) -> tuple[AnyArray, AnyArray]:
    """Which values are the first of a bin, and the blur that this took. Any NaNs come last, and open none."""
    xp = rising.__array_namespace__()
    bits = xp.where(rising == 0, 0.0, rising).view(np.uint64)  # minus zero is zero
    differing = xp.where(rising[1:] == rising[1:], bits[1:] ^ bits[:-1], np.uint64(0))
    if len(differing) >= num_bins:
        blur = xp.maximum(blur, xp.sort(differing)[-num_bins])
    has_higher_bit = (differing > blur) & (differing ^ blur > blur)
    return xp.concatenate([rising[:1] == rising[:1], has_higher_bit]), blur


def reduce(values: Array) -> Sketch:
    """Of `values[reps, ...]` in float64, on a device. NaN is left out."""

    def of_entry(num_bins: int, values: Array) -> Sketch:
        rising, size = jnp.sort(values, stable=False), (values == values).sum()
        opens_bin, blur = _opens_bin(rising, jnp.uint64(0), num_bins)
        edges = jnp.searchsorted(opens_bin.cumsum(dtype="int32"), jnp.arange(1, num_bins + 2)).clip(max=size)
        return Sketch(rising[edges[:-1]], rising[edges[1:] - 1], jnp.diff(edges), blur)

    return jax.vmap(partial(of_entry, _num_bins(values.shape[1:])))(values.reshape(len(values), -1).T)


def merge(totals: Totals, metric: str, fresh: Sketch) -> None:
    """Add a sketch of any number of bins."""
    num_entries = len(fresh.blur)
    for field, dtype in zip(Sketch._fields, (float, float, np.int64, np.uint64)):
        shape = (num_entries,) if field == "blur" else (num_entries, _num_bins((num_entries,)))
        totals.setdefault(f"{field}/{metric}", np.zeros(shape, dtype))
    sketch = _sketch_of(totals, metric)
    for entry in range(num_entries):
        _merge_entry(sketch, fresh, entry)


def _merge_entry(sketch: Sketch, fresh: Sketch, entry: int) -> None:
    low, high, count = (np.concatenate([old[entry], new[entry]]) for old, new in zip(sketch[:-1], fresh[:-1]))
    (used,) = np.nonzero(count)
    if not len(used):
        return
    order = used[np.argsort(low[used])]
    blur = np.maximum(sketch.blur[entry], fresh.blur[entry])
    opens_bin, sketch.blur[entry] = _opens_bin(low[order], blur, sketch.low.shape[1])
    (starts,) = np.nonzero(opens_bin)
    sketch.size[entry] = 0
    sketch.low[entry, : len(starts)] = low[order[starts]]
    sketch.high[entry, : len(starts)] = np.maximum.reduceat(high[order], starts)
    sketch.size[entry, : len(starts)] = np.add.reduceat(count[order], starts)


def absorb(totals: Totals, metric: str, values: np.ndarray) -> None:
    """Add `values[reps, ...]` on the host. A CPU's chunks are small, so they wait until a merge is worth it."""
    values = values.reshape(len(values), -1).T
    name = f"waiting/{metric}"
    waiting = totals[name] = np.concatenate([totals[name], values], 1) if name in totals else values
    if waiting.shape[1] >= _num_bins(values.shape[:1]) // 2:
        _merge_waiting(totals, metric)


def _merge_waiting(totals: Totals, metric: str) -> None:
    if (waiting := totals.pop(f"waiting/{metric}", None)) is not None:
        merge(totals, metric, Sketch(waiting, waiting, waiting == waiting, np.zeros(len(waiting), np.uint64)))


def _sketch_of(totals: Totals, metric: str) -> Sketch:
    return Sketch(*(totals[f"{field}/{metric}"] for field in Sketch._fields))


def estimates(totals: Totals, metric: str, levels: Sequence[float]) -> np.ndarray:
    """`[entries, levels]`, as `np.quantile` would give them if each bin's values were evenly spaced."""
    _merge_waiting(totals, metric)
    bins = zip(*_sketch_of(totals, metric)[:-1])
    return np.array([_of_entry(low, high, count, np.array(levels)) for low, high, count in bins])


def _of_entry(low: np.ndarray, high: np.ndarray, count: np.ndarray, levels: np.ndarray) -> np.ndarray:
    stops = count.cumsum()
    if not stops[-1]:
        return np.full(len(levels), np.nan)

    def value_at(rank: np.ndarray) -> np.ndarray:
        bin = np.searchsorted(stops, rank, side="right")
        return _between(low[bin], high[bin], (rank - stops[bin] + count[bin]) / np.maximum(count[bin] - 1, 1))

    rank = levels * (stops[-1] - 1)
    return _between(value_at(np.floor(rank)), value_at(np.ceil(rank)), rank % 1)


def _between(low: np.ndarray, high: np.ndarray, share: np.ndarray) -> np.ndarray:
    """Either end may be infinite."""
    with np.errstate(invalid="ignore"):
        return np.where((share == 0) | (low == high), low, (1 - share) * low + share * high)
