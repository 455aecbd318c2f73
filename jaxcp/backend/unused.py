"""Pay for optional results only where the caller's program uses them.

JAX drops unused work, but can't look for it inside `on_flat_batch` or `fused`. It can drop such a call whole.
"""

from collections.abc import Callable
from typing import TypeVar

import jax

Basics = TypeVar("Basics")
Extras = TypeVar("Extras")

# The choice leans on JAX's internals, so its code is not loaded on later releases. Only the speed differs there.
_NEWEST_TESTED_RELEASE = (0, 12, 2)


def can_skip_extras() -> bool:
    """Whether `leanest` saves anything."""
    return jax.__version_info__ <= _NEWEST_TESTED_RELEASE


def leanest(lean: Callable[[], Basics], full: Callable[[], tuple[Basics, Extras]]) -> tuple[Basics, Extras]:
    """`full()`; but a compiled program that uses none of its extras runs `lean()` in its place."""
    if not can_skip_extras():
        return full()
    from jaxcp.backend.spares import with_spare

    return with_spare(full(), spare=lean())
