"""Tell what a user's function computes now, which its identity can't.

JAX remembers a function by identity, so it misses a change to a global, a closure or an attribute that the
function reads. A snapshot traces the function again, and carries a digest of the trace into `jit`'s cache key.
"""

import contextlib
import dataclasses
import hashlib
import re
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import sequential_vmap
from jaxtyping import PyTree

from jaxcp.backend.compiling import is_outermost, running_at_once
from jaxcp.backend.entry import reading
from jaxcp.base.callables import Traceable, hashable

if TYPE_CHECKING:
    from jax.extend.core import JaxprEqn

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_REVISED = "jaxcp revised: "
# Parameters of an operation that only label it. Renaming a function must not change a digest.
_LABELS = frozenset({"name", "in_tree", "out_tree"})


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """What a trace computes."""

    digest: str  # the same in any process, for one build of JAX and jaxcp
    unreadable: tuple[object, ...]  # host callbacks and closed-over tracers, which count by identity
    revisions: frozenset[str]  # see `revised`
    largest_array: int
    has_constants: bool
    draws_depend_on_batch: bool


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A function as it was when `Reader.snapshot` saw it. Call it as you would the function."""

    function: Callable[..., PyTree]
    fingerprint: Fingerprint = dataclasses.field(metadata={"static": True})

    def __call__(self, *args: PyTree) -> PyTree:
        def call(*mapped: PyTree) -> PyTree:
            with reading(object()):
                if self.fingerprint.has_constants:
                    return _call_on_copies(self.function, mapped)
                return self.function(*mapped)

        if not self.fingerprint.draws_depend_on_batch:
            return call(*args)
        arguments = Traceable.of(args)
        return sequential_vmap(lambda arguments: call(*arguments.value))(arguments)

    def digest(self) -> str:
        """The fingerprint's digest, with the numbers that the function takes as a pytree's leaves."""
        numbers = map(_array_text, Traceable.of(self.function).traced)
        return _digest([self.fingerprint.digest, *numbers])


def _call_on_copies(function: Callable[..., PyTree], args: PyTree) -> PyTree:
    """`function(*args)`, in a trace that holds only copies of the NumPy arrays that it closes over.

    JAX remembers a float64 array's float32 form for as long as any trace holds that, and so would miss an edit
    in place.
    """
    arguments = Traceable.of(args)
    traced, shapes = jax.make_jaxpr(lambda arguments: function(*arguments.value), return_shape=True)(
        arguments
    )
    copies = [value if isinstance(value, Array) else np.array(value) for value in traced.consts]
    results = jax.core.eval_jaxpr(traced.jaxpr, copies, *jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


class Reader:
    """Takes snapshots at one moment. Functions that differ only in traced numbers share one trace."""

    def __init__(self) -> None:
        self._moment = object()
        self._call = jax.jit(lambda call: call.value[0](*call.value[1:]))

    def snapshot(self, function: Callable[..., PyTree], *args: PyTree) -> Snapshot:
        """Trace `function(*args)`. Of floats and arrays among `args`, only the types matter."""
        call = Traceable.of((function, *args))
        with reading(self._moment), running_at_once() if is_outermost() else contextlib.nullcontext():
            traced = self._call.trace(call)
        fingerprint = fingerprint_of(traced.jaxpr)
        if len(traced.jaxpr.in_avals) > len(jax.tree.leaves(call)):  # JAX passes closed-over tracers first
            fingerprint = dataclasses.replace(fingerprint, unreadable=(self._moment,))
        return Snapshot(function, fingerprint)


def revised(value: Array, name: str) -> Array:
    """Mark a value that an earlier release computed in another way, for its checkpoints to be checked in full."""
    return checkpoint_name(value, _REVISED + name)


_known: "weakref.WeakKeyDictionary[object, Fingerprint]" = weakref.WeakKeyDictionary()


def fingerprint_of(jaxpr: Any) -> Fingerprint:
    """Of a traced function."""
    if jaxpr not in _known:
        _known[jaxpr] = _Transcript().of(jaxpr)
    return _known[jaxpr]


class _Transcript:
    """Spells a trace out, constants included, which JAX's own printing leaves out."""

    def __init__(self) -> None:
        self._numbers: dict[object, int] = {}
        self._inner: list[Fingerprint] = []
        self._callbacks: list[object] = []

    def of(self, jaxpr: Any) -> Fingerprint:
        constants = getattr(jaxpr, "consts", ())
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        lines = [self._text([*jaxpr.constvars, *jaxpr.invars]), *map(_array_text, constants)]
        lines += [*map(self._operation, jaxpr.eqns), self._text(jaxpr.outvars)]
        results = [result.aval for equation in jaxpr.eqns for result in equation.outvars]
        names = (equation.params["name"] for equation in jaxpr.eqns if equation.primitive.name == "name")
        revisions = frozenset(name.removeprefix(_REVISED) for name in names if name.startswith(_REVISED))
        sizes = [getattr(result, "size", 1) for result in results]
        return Fingerprint(
            digest=_digest(lines),
            unreadable=sum((inner.unreadable for inner in self._inner), tuple(self._callbacks)),
            revisions=revisions.union(*(inner.revisions for inner in self._inner)),
            largest_array=max([1, *sizes, *(inner.largest_array for inner in self._inner)]),
            has_constants=len(constants) > 0,
            draws_depend_on_batch=any(map(_draws_depend_on_batch, jaxpr.eqns))
            or any(inner.draws_depend_on_batch for inner in self._inner),
        )

    def _operation(self, equation: "JaxprEqn") -> str:
        if "callback" in equation.params:
            self._callbacks.append(hashable(equation.params["callback"]))
        parameters = sorted(item for item in equation.params.items() if item[0] not in _LABELS)
        return self._text([equation.primitive.name, parameters, equation.invars, equation.outvars])

    def _text(self, value: Any) -> str:
        if hasattr(value, "val"):  # a literal
            return f"{value.aval}={_array_text(value.val)}"
        if isinstance(value, np.ndarray | Array):
            return _array_text(value)
        if hasattr(value, "aval"):
            return f"{value.aval}#{self._numbers.setdefault(value, len(self._numbers))}"
        if hasattr(value, "eqns"):
            self._inner.append(fingerprint_of(value))
            return self._inner[-1].digest
        if isinstance(value, list | tuple):
            return f"({','.join(map(self._text, value))})"
        if isinstance(value, set | frozenset):
            return str(sorted(map(self._text, value)))
        return _ADDRESS.sub("", repr(value))


def _draws_depend_on_batch(equation: "JaxprEqn") -> bool:
    """Under `vmap`, JAX's `rbg` generators draw the whole batch from its first key."""
    if equation.primitive.name not in ("random_bits", "random_split", "random_fold_in"):
        return False
    return "rbg" in str(equation.invars[0].aval.dtype)  # type: ignore[attr-defined]


def _array_text(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"


def _digest(lines: list[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()
