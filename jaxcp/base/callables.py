"""Pass users' functions and pytrees through `jit`, so that a new number does not recompile."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

Statistic = Callable[[Array], PyTree]  # one series -> a number, or a result with a `.statistic`


class _ByIdentity:
    """Lets an unhashable value be a static argument."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Traceable:
    """Any value as a pytree whose floats and arrays are traced, and whose other leaves are static."""

    traced: list[Array | None]
    static: tuple[tuple[type, object] | None, ...] = dataclasses.field(metadata={"static": True})
    structure: PyTreeDef = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, value: object) -> "Traceable":
        leaves, structure = jax.tree.flatten(value)
        traced = [leaf if _is_traced(leaf) else None for leaf in leaves]
        static = tuple(None if _is_traced(leaf) else (type(leaf), hashable(leaf)) for leaf in leaves)
        return cls(traced, static, structure)

    @property
    def value(self) -> PyTree:
        leaves = (traced if fixed is None else fixed[1] for traced, fixed in zip(self.traced, self.static))
        return self.structure.unflatten(a.value if isinstance(a, _ByIdentity) else a for a in leaves)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HostKey:
    """A random key as a NumPy array, which belongs to no device and so can go to any mesh."""

    data: np.ndarray
    impl: PyTree = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, key: Array) -> "HostKey":
        return cls(np.asarray(jax.random.key_data(key)), jax.random.key_impl(key))

    @property
    def key(self) -> Array:
        return jax.random.wrap_key_data(jax.numpy.asarray(self.data), impl=self.impl)


def _is_traced(leaf: object) -> bool:
    is_numeric_array = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf"
    return is_numeric_array or isinstance(leaf, float | np.floating | Array)


def hashable(leaf: object) -> object:
    """`leaf` itself, or a stand-in that compares by its identity."""
    try:
        hash(leaf)
    except TypeError:
        return _ByIdentity(leaf)
    return leaf


def apply_statistic(statistic: Statistic, rows: Array) -> Array:
    """One number for each row. A result with a `.statistic` field, as detectors give, counts as that."""

    def one(series: Array) -> Array:
        result = statistic(series)
        value = jax.numpy.asarray(getattr(result, "statistic", result))
        if value.shape != ():
            raise ValueError(
                f"statistic must map y[..., n] to [...], but one series gave shape {value.shape}"
            )
        return value.astype(rows.dtype)

    return jax.vmap(one)(rows)
