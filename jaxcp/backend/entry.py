"""The JAX settings under which jaxcp's own code is traced, whatever the caller's are."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import jax

from jaxcp.base.pytrees import Pytree

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# JAX keys every cache of traced code on this, so under a new value users' functions are read again.
reading = jax.make_user_context(None)


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Broadcast ranks and promote types by JAX's default rules."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def entry_point(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Mark a function that users call. It works under strict promotion, and `reading` does not retrace it."""

    @functools.wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if reading.value is None and _is_promotion_standard():
            return function(*args, **kwargs)
        must_retrace = reading.value is not None and holds_users_code((args, kwargs))
        with standard_promotion(), reading(reading.value if must_retrace else None):
            return function(*args, **kwargs)

    return wrapped


def _is_promotion_standard() -> bool:
    rank, dtype = jax.config.jax_numpy_rank_promotion, jax.config.jax_numpy_dtype_promotion  # type: ignore[attr-defined]
    return rank == "allow" and dtype == "standard"


def holds_users_code(tree: object) -> bool:
    """Whether a pytree holds a function, cost or model from outside jaxcp."""

    def is_users(node: object) -> bool:
        is_code = callable(node) or isinstance(node, Pytree)
        return is_code and not str(getattr(node, "__module__", None)).startswith("jaxcp.")

    return any(map(is_users, jax.tree.leaves(tree, is_leaf=is_users)))
