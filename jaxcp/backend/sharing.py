"""Let several detectors on the same series do their common work once. XLA would compile and run each copy."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state
from jaxtyping import PyTree

from jaxcp.backend.compiling import program

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclasses.dataclass
class _Done:
    """The work done so far in one trace."""

    trace: object
    results: dict[object, tuple[PyTree, PyTree]] = dataclasses.field(default_factory=dict)

    def once(self, function: Callable[..., Result], *args: PyTree) -> Result:
        leaves, structure = jax.tree.flatten(args)
        key = function, structure, *map(_identity, leaves)
        if key not in self.results:
            self.results[key] = leaves, function(*args)  # while the leaves live, their ids stay theirs
        return self.results[key][1]


def _identity(leaf: object) -> object:
    return repr(leaf) if type(leaf) in (bool, int, float) else id(leaf)


_done: contextvars.ContextVar[_Done | None] = contextvars.ContextVar("done", default=None)


def _done_here() -> _Done | None:
    """None inside a further transformation too, whose values must not outlive it."""
    done = _done.get()
    return done if done is not None and done.trace == get_opaque_trace_state() else None


@contextlib.contextmanager
def sharing_work() -> Iterator[None]:
    """Inside, a `shared_step` that meets the very same arguments again gives its earlier result."""
    token = _done.set(_Done(get_opaque_trace_state()))
    try:
        yield
    finally:
        _done.reset(token)


def shared_step(function: Callable[..., Result]) -> Callable[..., Result]:
    """`program` for a costly step that several detectors take."""
    compiled = program(function)

    def call(*args: PyTree) -> Result:
        done = _done_here()
        return compiled(*args) if done is None else done.once(compiled, *args)

    return call


def program_of_shared_steps(
    function: Callable[Arguments, Result], *, static: tuple[str, ...] = ()
) -> Callable[Arguments, Result]:
    """`program` for a thin layer over such steps, from which `jit` would hide what their arguments are.

    Static arguments must be passed by name.
    """
    compiled = program(function, static=static)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if (done := _done_here()) is None:
            return compiled(*args, **kwargs)

        def as_array(leaf: PyTree) -> jax.Array:
            return leaf if isinstance(leaf, jax.Array) else done.once(jnp.asarray, leaf)

        fixed = {name: kwargs.pop(name) for name in static if name in kwargs}
        args, kwargs = jax.tree.map(as_array, (args, kwargs))
        return function(*args, **kwargs, **fixed)  # type: ignore[arg-type]

    return call
