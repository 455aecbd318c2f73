"""Have a loop nest compiled into one CPU kernel, on the releases of JAX that do not do so themselves."""

import os
from collections.abc import Callable
from typing import TypeVar

import jax
import jaxlib
import numpy as np
from jax import Array, lax

Result = TypeVar("Result")

# The tag is undocumented, and XLA aborts on a call that it can't emit. So it is used only on the releases that
# need it and were tested with it, and its code, which leans on JAX's internals, is loaded only there.
_RELEASES_THAT_NEED_IT = frozenset({"0.10.2", "0.11.0", "0.11.1", "0.11.2"})


def is_fusing() -> bool:
    """Whether `fused` does anything."""
    is_needed = {jax.__version__, jaxlib.__version__} <= _RELEASES_THAT_NEED_IT
    return is_needed and os.environ.get("JAXCP_FUSE_LOOPS") != "0"


def fused(function: Callable[..., Result]) -> Callable[..., Result]:
    """Have `function` run as one native routine wherever XLA can emit it so; only its speed changes."""
    if not is_fusing():
        return function
    from jaxcp.backend.cpu.small_calls import as_small_call

    return as_small_call(function)


def recomputed(values: Array) -> Array:
    """The same floats, behind an addition that LLVM can't remove.

    In a loop it makes `state = where(mask, new, state)` a masked store, which on AMD is several times as slow.
    """
    return values + lax.optimization_barrier(np.zeros((), values.dtype))
