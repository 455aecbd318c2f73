"""Round a call's length and batch up with missing values, so that many shapes share a few compiled programs.

The first shapes that a function meets get programs of their own, which spares the usual caller, who keeps to one
shape, any copying.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxcp.backend import tuning
from jaxcp.base.types import Shape

Result = TypeVar("Result")

_WHOLE_SERIES_METHODS = "prepared", "prepared_with", "with_defaults", "with_weighted_defaults"


class Program(NamedTuple):
    """What rounding must know of a function."""

    name: object  # hashable
    steps_a_point: Callable[[int], float] = lambda n: 1  # in a series of n points, at about 1 ns a step
    timed: (
        tuple[str, ...] | bool
    ) = ()  # the result's fields that end in time; True for a bare array that does
    extension: PyTree = None  # its cost or model


_own_shapes: defaultdict[object, set[Shape]] = defaultdict(set)


def in_rounded_shape(
    program: Program,
    function: Callable[..., Result],
    series: PyTree,
    batch_shape: Shape | None,
    *options: PyTree,
) -> Result:
    """`function(series, *options)`, which missing points and spare series must leave as it is.

    Args:
        program: Describes the function.
        function: It is compiled.
        series: Arrays with time last. The first has the batch's axes.
        batch_shape: None to round only the length. Otherwise the batch shares all but the first array.
        options: Each is one number, or one for each series.
    """
    leaves, structure = jax.tree.flatten(series)
    y, n = leaves[0], leaves[0].shape[-1]
    if isinstance(y, jax.core.Tracer) or not y.size or _has_own_program(program, y.shape):
        return function(series, *options)
    if is_traced((series, options)) or len(y.devices()) > 1 or _may_mind_padding(program.extension):
        return function(series, *options)

    count = math.prod(batch_shape or ())
    point_size = y.size // (count * n)

    def steps(rows: int, length: int) -> float:
        return rows * point_size * length * program.steps_a_point(length)

    length = _rounded(n, lambda length: steps(count, length))
    rows = _rounded(count, lambda rows: steps(rows, length)) if batch_shape else None

    def with_rows(values: np.ndarray, own_shape: Shape) -> np.ndarray:
        flat = np.broadcast_to(values, (*(batch_shape or ()), *own_shape)).reshape(count, *own_shape)
        return flat[np.minimum(np.arange(rows or count), count - 1)]

    padded = [_with_missing_points(np.asarray(leaf), length) for leaf in leaves]
    if rows and batch_shape:
        padded[0] = with_rows(padded[0], padded[0].shape[len(batch_shape) :])
        options = jax.tree.map(lambda option: with_rows(option, ()) if np.ndim(option) else option, options)
    device = next(iter(y.devices())) if y.committed else None
    result = function(jax.tree.unflatten(structure, jax.device_put(padded, device)), *options)

    def trimmed(path: tuple[object, ...], leaf: Array) -> np.ndarray:
        values = np.asarray(leaf)
        if rows and batch_shape:
            values = values[:count].reshape(*batch_shape, *values.shape[1:])
        names = [getattr(key, "name", None) for key in path]
        is_timed = (
            program.timed if isinstance(program.timed, bool) else any(name in program.timed for name in names)
        )
        return values[..., :n] if is_timed else values

    if is_traced(result):  # the series is a constant inside a transformation
        return function(series, *options)
    return jax.device_put(jax.tree.map_with_path(trimmed, result), device)


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf's value is unknown as yet."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _may_mind_padding(extension: PyTree) -> bool:
    """Whether a user's own method sees the whole series. It may never have met a missing value."""
    own = getattr(extension, "of_one_channel", None)
    methods = (getattr(own, name) for name in _WHOLE_SERIES_METHODS if hasattr(own, name))
    return any(not method.__module__.startswith("jaxcp.") for method in methods)


def _has_own_program(program: Program, shape: Shape) -> bool:
    is_large = math.prod(shape) * program.steps_a_point(shape[-1]) > tuning.STEPS_TO_SPARE
    shapes = _own_shapes[program.name, is_large]
    if len(shapes) < (tuning.OWN_LARGE_SHAPES if is_large else tuning.OWN_SMALL_SHAPES):
        shapes.add(shape)
    return shape in shapes


def _rounded(size: int, steps: Callable[[int], float]) -> int:
    """Up to a power of 32, 4 or 2, if that wastes little time; else by at most a quarter."""
    bits, spare = (size - 1).bit_length(), tuning.STEPS_TO_SPARE
    for stride, most_steps in ((5, spare / 4), (2, spare), (1, 8 * spare)):
        coarse = 1 << stride * math.ceil(bits / stride)
        if steps(coarse) <= most_steps:
            return coarse
    quantum = 1 << max(bits - 3, 0)
    return -(-size // quantum) * quantum


def _with_missing_points(values: np.ndarray, length: int) -> np.ndarray:
    padded = np.full((*values.shape[:-1], length), np.nan if values.dtype.kind == "f" else 0, values.dtype)
    padded[..., : values.shape[-1]] = values
    return padded
