"""An operation that leaves the choice between two calls to JAX's pruning. Only `unused.leanest` imports this."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval
from jaxtyping import PyTree


def with_spare(full: PyTree, *, spare: PyTree) -> PyTree:
    """`full`. Where only its first leaves are used, those of `spare`, which equal them, stand in."""
    spares, (results, structure) = jax.tree.leaves(spare), jax.tree.flatten(full)
    return jax.tree.unflatten(structure, _choice.bind(*spares, *results, num_spare=len(spares)))


def _full_results(*values: PyTree, num_spare: int) -> list[PyTree]:
    return list(values[num_spare:])


def _differentiate(primals: Sequence[Array], tangents: PyTree, *, num_spare: int) -> PyTree:
    """A derivative's program is open to JAX, so it needs no spare."""
    return primals[num_spare:], tangents[num_spare:]


def _map(axis: PyTree, values: Sequence[Array], axes: Sequence[int | None], *, num_spare: int) -> PyTree:
    if all(index is None for index in axes):
        return _choice.bind(*values, num_spare=num_spare), axes[num_spare:]
    mapped = [
        lax.broadcast(value, (axis.size,)) if index is None else jnp.moveaxis(value, index, 0)
        for value, index in zip(values, axes)
    ]
    return _choice.bind(*mapped, num_spare=num_spare), [0] * (len(values) - num_spare)


def _prune(is_used: list[bool], *rest: PyTree) -> tuple[list[bool], JaxprEqn | None]:
    """Keep one of the two calls."""
    equation = rest[-1]  # later releases of JAX pass more before it
    num_spare = equation.params["num_spare"]
    if not any(is_used):
        return [False] * len(equation.invars), None
    if any(is_used[num_spare:]):
        on_full = equation.replace(invars=equation.invars[num_spare:], params={"num_spare": 0})
        return [False] * num_spare + [True] * len(is_used), on_full
    on_spare = equation.replace(
        invars=equation.invars[:num_spare], outvars=equation.outvars[:num_spare], params={"num_spare": 0}
    )
    return [True] * num_spare + [False] * len(is_used), on_spare


# Takes the spare results and then the full ones, and gives the full ones.
_choice = Primitive("jaxcp_leanest")
_choice.multiple_results = True
_choice.def_impl(_full_results)
_choice.def_abstract_eval(_full_results)
ad.primitive_jvps[_choice] = _differentiate
batching.fancy_primitive_batchers[_choice] = _map
partial_eval.dce_rules[_choice] = _prune
mlir.register_lowering(_choice, lambda _, *values, num_spare: values[num_spare:])
