"""Round a call's length and batch up with missing values, so that many shapes share a few compiled programs.

The first shapes that a function meets get programs of their own, which spares the usual caller, who keeps to one
shape, any copying.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxcp.backend import tuning
from jaxcp.backend.compiling import is_outermost
from jaxcp.base.types import Shape

Result = TypeVar("Result")

_WHOLE_SERIES_METHODS = "prepared", "prepared_with", "with_defaults", "with_weighted_defaults"
# A size is rounded up to a power of the first of these bases that keeps the call within its share of
# `STEPS_TO_SPARE`. Failing that, it keeps its leading bits, and so grows by at most a quarter.
_BASES_AND_SHARES = (32, 0.25), (4, 1), (2, 8)
_LEADING_BITS = 3


class Work(NamedTuple):
    """What rounding must know of a function."""

    name: object  # hashable
    steps_a_point: Callable[[int], float] = lambda n: 1  # in a series of n points, at about 1 ns a step
    timed: tuple[str, ...] | bool = ()  # the result's fields that end in time, or True for a bare array
    extension: PyTree = None  # its cost or model
    by_run_length: tuple[str, ...] = ()  # the fields whose axis before time runs from 0 to n


class _Batch(NamedTuple):
    """A batch as a flat one, with spare copies of its last series."""

    shape: Shape
    rows: int

    def padded(self, values: PyTree, own_ndim: int) -> PyTree:
        """What the whole batch shares is left as it is."""
        if np.ndim(values) <= own_ndim:
            return values
        count, own_shape = math.prod(self.shape), np.shape(values)[np.ndim(values) - own_ndim :]
        flat = np.broadcast_to(values, self.shape + own_shape).reshape(count, *own_shape)
        return flat[np.minimum(np.arange(self.rows), count - 1)]

    def trimmed(self, values: Array | np.ndarray) -> np.ndarray:
        return np.asarray(values)[: math.prod(self.shape)].reshape(self.shape + values.shape[1:])


_own_shapes: defaultdict[object, set[Shape]] = defaultdict(set)


def in_rounded_shape(
    work: Work,
    function: Callable[..., Result],
    series: PyTree,
    batch_shape: Shape | None,
    *options: PyTree,
) -> Result:
    """`function(series, *options)`, which missing points and spare series must leave as it is.

    Args:
        work: Describes the function.
        function: It is compiled.
        series: Arrays with time last. The first has the batch's axes.
        batch_shape: None to round only the length. Otherwise the batch shares all but the first array.
        options: Each is one number, or one for each series.
    """
    leaves, structure = jax.tree.flatten(series)
    y, n = leaves[0], leaves[0].shape[-1]
    if not _is_to_be_rounded(work, y):
        return function(series, *options)

    length = _rounded(n, lambda length: y.size // n * length * work.steps_a_point(length))
    padded = [_with_missing_points(np.asarray(leaf), length) for leaf in leaves]
    batch = _rounded_batch(work, padded[0].shape, batch_shape) if batch_shape else None
    if batch is not None:
        padded[0] = batch.padded(padded[0], y.ndim - len(batch.shape))
        options = jax.tree.map(partial(batch.padded, own_ndim=0), options)
    result = function(jax.tree.unflatten(structure, _beside(y, padded)), *options)
    result = jax.tree.map(np.asarray if batch is None else batch.trimmed, result)
    return _beside(y, jax.tree.map_with_path(partial(_first_points, work, n), result))


def in_rounded_batch(
    work: Work, function: Callable[[PyTree], Result], arrays: PyTree, own_ndims: PyTree
) -> Result:
    """`function(arrays)`, where only the batch may grow. Each array's last `own_ndims` axes are not the batch's."""
    first, own_ndim = jax.tree.leaves(arrays)[0], jax.tree.leaves(own_ndims)[0]
    if first.ndim == own_ndim or not _is_to_be_rounded(work, first):
        return function(arrays)
    batch = _rounded_batch(work, first.shape, first.shape[:-own_ndim])
    result = function(_beside(first, jax.tree.map(batch.padded, arrays, own_ndims)))
    return _beside(first, jax.tree.map(batch.trimmed, result))


def from_rounded_count(work: Work, function: Callable[[Shape], Array], shape: Shape) -> Array:
    """`function(shape)`, whose values in order are the first of those of any larger flat shape."""
    if has_own_program(work, shape):
        return function(shape)
    count = math.prod(shape)
    values = function((_rounded(count, lambda count: count * work.steps_a_point(count)),))
    return _beside(values, np.asarray(values)[:count].reshape(shape))


def _may_mind_padding(extension: PyTree) -> bool:
    """Whether a user's own method sees the whole series. It may never have met a missing value."""
    own = getattr(extension, "of_one_channel", None)
    methods = (getattr(own, name) for name in _WHOLE_SERIES_METHODS if hasattr(own, name))
    return any(not method.__module__.startswith("jaxcp.") for method in methods)


def has_own_program(work: Work, shape: Shape) -> bool:
    """Whether this shape is compiled as it is, as all are inside a transformation."""
    if not is_outermost() or not shape or not math.prod(shape):
        return True
    is_large = math.prod(shape) * work.steps_a_point(shape[-1]) > tuning.STEPS_TO_SPARE
    shapes = _own_shapes[work.name, is_large]
    if len(shapes) < (tuning.OWN_LARGE_SHAPES if is_large else tuning.OWN_SMALL_SHAPES):
        shapes.add(shape)
    return shape in shapes


def _is_to_be_rounded(work: Work, y: Array) -> bool:
    return not (has_own_program(work, y.shape) or len(y.devices()) > 1 or _may_mind_padding(work.extension))


def _rounded(size: int, steps: Callable[[int], float]) -> int:
    """`steps` gives the call's work at any size."""
    for base, share in _BASES_AND_SHARES:
        power = next(base**exponent for exponent in itertools.count() if base**exponent >= size)
        if steps(power) <= share * tuning.STEPS_TO_SPARE:
            return power
    quantum = 2 ** max((size - 1).bit_length() - _LEADING_BITS, 0)
    return math.ceil(size / quantum) * quantum


def _rounded_batch(work: Work, shape: Shape, batch_shape: Shape) -> _Batch:
    steps_a_series = math.prod(shape[len(batch_shape) :]) * work.steps_a_point(shape[-1])
    return _Batch(batch_shape, _rounded(math.prod(batch_shape), lambda rows: rows * steps_a_series))


def _first_points(work: Work, n: int, path: tuple[object, ...], values: np.ndarray) -> np.ndarray:
    names = {getattr(key, "name", None) for key in path}
    if names.intersection(work.by_run_length):
        return values[..., : n + 1, :n]
    is_timed = work.timed if isinstance(work.timed, bool) else names.intersection(work.timed)
    return values[..., :n] if is_timed else values


def _beside(array: Array, values: PyTree) -> PyTree:
    """On the device that `array` is tied to, if any."""
    return jax.device_put(values, next(iter(array.devices())) if array.committed else None)


def _with_missing_points(values: np.ndarray, length: int) -> np.ndarray:
    padded = np.full((*values.shape[:-1], length), np.nan if values.dtype.kind == "f" else 0, values.dtype)
    padded[..., : values.shape[-1]] = values
    return padded
