"""Choose between two programs by the platform that JAX is compiling for."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from jax import lax
from jaxtyping import PyTree

Result = TypeVar("Result")


class Choose(Protocol):
    """`by_platform`, or the answer to it inside one of its branches."""

    def __call__(self, *args: PyTree, cpu: Callable[..., Result], gpu: Callable[..., Result]) -> Result: ...


def by_platform(*args: PyTree, cpu: Callable[..., Result], gpu: Callable[..., Result]) -> Result:
    """`cpu(*args)` or `gpu(*args)`. Both are traced and one is compiled. Other accelerators count as GPUs."""
    return lax.platform_dependent(*args, cpu=cpu, default=gpu)


def known_cpu(*args: PyTree, cpu: Callable[..., Result], gpu: Callable[..., Result]) -> Result:
    """Inside a CPU's branch, this spares the tracing of the GPU's."""
    return cpu(*args)


def known_gpu(*args: PyTree, cpu: Callable[..., Result], gpu: Callable[..., Result]) -> Result:
    """The reverse."""
    return gpu(*args)
