"""`jax.jit` with the compiler's options that suit jaxcp. Only an outermost call can choose any."""

import functools
import gc
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import ParamSpec, TypeVar

import jax
import jaxlib
from jax.extend.backend import backends
from jax.extend.core import get_opaque_trace_state
from jaxtyping import PyTree

from jaxcp.backend import tuning
from jaxcp.backend.platforms import known_platform

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_Options = tuple[tuple[str, int | str], ...]

# XLA keeps to 256 bits even where there is AVX-512, which is up to twice as fast. Other devices ignore this.
_WIDE_VECTORS = (("xla_cpu_prefer_vector_width", 512),)
_RELEASES_WITH_OLDER_EMITTERS = frozenset({"0.10.2", "0.11.0"})
_MAPS = Path("/proc/self/maps")

with jax.core.eval_context():
    _OUTSIDE_ALL_TRACES = get_opaque_trace_state()


def is_outermost() -> bool:
    """Whether JAX runs operations as they come: outside `jit`, `vmap`, `grad` and the like."""
    return get_opaque_trace_state() == _OUTSIDE_ALL_TRACES


def program(
    function: Callable[Arguments, Result], *, static: tuple[str, ...] = ()
) -> Callable[Arguments, Result]:
    """`jit` for the whole work of a public function. `static` names its static arguments."""
    nested = jax.jit(function, static_argnames=static)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        compiled = _outermost(function, static, _WIDE_VECTORS) if is_outermost() else nested
        return compiled(*args, **kwargs)

    return call


def run_sprawling(
    function: Callable[..., Result], *args: PyTree, num_points: int, longest_sum: int, **static: object
) -> Result:
    """`jit(function)(*args, **static)` for hundreds of small steps, optimised as far as `num_points` repay.

    `longest_sum` is how many values any one of its sums may have.
    """
    if not is_outermost():
        return jax.jit(function, static_argnames=tuple(static))(*args, **static)
    level = 0 if num_points <= tuning.MOST_POINTS_UNOPTIMISED else 1
    options = ("xla_backend_optimization_level", level), *quick_compiling(longest_sum)
    return _outermost(function, tuple(static), options)(*args, **static)


def quick_compiling(longest_sum: int) -> _Options:
    """On some releases of JAX, these shorten the compiling and leave the speed as it is."""
    if jaxlib.__version__ not in _RELEASES_WITH_OLDER_EMITTERS:
        return ()
    skipped = ["while-loop-invariant-code-motion", "simplify-while-loops"]
    if longest_sum <= tuning.LONGEST_PLAIN_SUM:
        # It saves a long sum's digits, with a kernel for each level.
        skipped.append("tree_reduction_rewriter")
    return ("xla_cpu_use_fusion_emitters", False), ("xla_disable_hlo_passes", ",".join(skipped))


def num_cores() -> int:
    """How many this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _outermost(
    function: Callable[..., Result], static: tuple[str, ...], options: _Options
) -> Callable[..., Result]:
    @functools.wraps(function)
    def traced(*args: PyTree, **kwargs: PyTree) -> Result:
        _make_room()
        with running_at_once():
            return function(*args, **kwargs)

    return jax.jit(traced, static_argnames=static, compiler_options=_accepted(options))


def running_at_once() -> AbstractContextManager[None]:
    """For tracing what this process is about to run. If it has only CPUs, the platform is known."""
    return known_platform("cpu" if _has_only_cpus() else None)


def _has_only_cpus() -> bool:
    return set(backends()) == {"cpu"}


def _make_room() -> None:
    """Each compiled kernel holds memory maps, and Linux ends a process that has too many."""
    if _MAPS.exists() and _MAPS.read_bytes().count(b"\n") > tuning.MOST_MEMORY_MAPS:
        _outermost.cache_clear()
        gc.collect()


@functools.cache
def _accepted(options: _Options) -> dict[str, int | str]:
    """The options, unless a later XLA has dropped one."""
    wanted = dict(options, xla_cpu_parallel_codegen_split_count=num_cores())
    try:
        jax.jit(lambda: None, compiler_options=wanted).lower().compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return wanted
