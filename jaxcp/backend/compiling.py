"""Spend less time in the compiler on a large program that has little work to do."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jaxlib
from jaxtyping import PyTree

from jaxcp.backend import tuning
from jaxcp.backend.devices import is_inside_a_transformation

Result = TypeVar("Result")

_RELEASES_WITH_OLDER_EMITTERS = frozenset({"0.10.2", "0.11.0"})  # which compile faster, and run as fast


def run_large_program(
    function: Callable[..., Result], *args: PyTree, num_points: int, **static: object
) -> Result:
    """`jit(function)(*args, **static)`, compiled with an effort that suits `num_points` of data.

    Only an outermost call can choose its compiler options.
    """
    options: tuple[tuple[str, object], ...] = ()
    if not is_inside_a_transformation(args) and _is_on_a_cpu(args):
        if jaxlib.__version__ in _RELEASES_WITH_OLDER_EMITTERS:
            options += (("xla_cpu_use_fusion_emitters", False),)
        if num_points <= tuning.MOST_POINTS_UNOPTIMISED:
            options += (("xla_backend_optimization_level", 0),)
    return _jitted(function, tuple(static), options)(*args, **static)


def _is_on_a_cpu(args: PyTree) -> bool:
    arrays = (leaf for leaf in jax.tree.leaves(args) if isinstance(leaf, jax.Array))
    return all(device.platform == "cpu" for array in arrays for device in array.devices())


@functools.cache
def _jitted(
    function: Callable[..., Result], static_names: tuple[str, ...], options: tuple[tuple[str, object], ...]
) -> Callable[..., Result]:
    return jax.jit(function, static_argnames=static_names, compiler_options=dict(options) or None)
