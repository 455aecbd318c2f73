"""Choose between two programs by the platform that JAX is compiling for."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import lax
from jaxtyping import PyTree

Result = TypeVar("Result")

known_platform = jax.make_user_context(None)
"""`"cpu"` or `"gpu"` where the choice has been made, so that the other's program need not be traced."""


def by_platform(*args: PyTree, cpu: Callable[..., Result], gpu: Callable[..., Result]) -> Result:
    """`cpu(*args)` or `gpu(*args)`. Both are traced and one is compiled. Other accelerators count as GPUs."""
    if known_platform.value is not None:
        return (cpu if known_platform.value == "cpu" else gpu)(*args)
    return lax.platform_dependent(*args, cpu=cpu, default=gpu)


def by_platform_throughout(*args: PyTree, cpu: Callable[..., Result], gpu: Callable[..., Result]) -> Result:
    """The same for branches that hold further choices. They then share no trace of a `jit`."""
    return by_platform(*args, cpu=knowing("cpu", cpu), gpu=knowing("gpu", gpu))


def knowing(platform: str, branch: Callable[..., Result]) -> Callable[..., Result]:
    """`branch`, with every choice inside it made for `platform`."""

    def chosen(*args: PyTree) -> Result:
        with known_platform(platform):
            return branch(*args)

    return chosen
