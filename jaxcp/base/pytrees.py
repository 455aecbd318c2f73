"""A base for the objects that users configure and pass through `jit`."""

import abc
import dataclasses
import inspect
from typing import TypeVar, dataclass_transform

import jax

Value = TypeVar("Value")


def static(default: Value) -> Value:
    """A field that fixes a shape or picks an algorithm, and so is not traced."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Pytree(abc.ABC):  # noqa: B024
    """Every subclass is a frozen dataclass and a pytree of its fields."""

    def __init_subclass__(cls) -> None:
        # JAX takes two dataclasses with like fields for one structure, so `jit` could run another's program.
        cls.__annotations__ = {**inspect.get_annotations(cls), "_class": type}
        cls._class = dataclasses.field(  # type: ignore[attr-defined]
            default=cls, kw_only=True, repr=False, metadata={"static": True}
        )
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def withdraw_inherited(cls: type, promise: str, methods: tuple[str, ...], default: object) -> None:
    """Reset a class variable that describes `methods`, if `cls` redefines one of them without renewing it."""
    if promise not in vars(cls) and any(method in vars(cls) for method in methods):
        setattr(cls, promise, default)
