"""Put off tracing a GPU's program until it is compiled, so that a CPU's user never waits for it."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array
from jax.custom_batching import custom_vmap
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxtyping import PyTree

from jaxcp.backend.entry import standard_promotion
from jaxcp.backend.platforms import by_platform, known_platform

Result = TypeVar("Result")


def by_platform_lazily(
    rows: PyTree, *, cpu: Callable[[PyTree], Result], gpu: Callable[[PyTree], Result]
) -> Result:
    """`by_platform` for a `gpu` that is slow to trace. It must get every traced value through `rows`."""
    if known_platform.value is not None:
        return by_platform(rows, cpu=cpu, gpu=gpu)
    on_cpu, on_gpu = jax.jit(cpu), standard_promotion()(gpu)

    @custom_vmap
    def placeholder(rows: PyTree) -> Result:
        leaves, structure = jax.tree.flatten(rows)
        traced = on_cpu.trace(rows)

        def on_leaves(*leaves: Array) -> list[Array]:
            return jax.tree.leaves(on_gpu(jax.tree.unflatten(structure, leaves)))

        results = _deferred.bind(*leaves, function=on_leaves, types=tuple(traced.jaxpr.out_avals))
        return jax.tree.unflatten(jax.tree.structure(traced.out_info), results)

    # A transformation needs the program itself.
    @placeholder.def_vmap
    def mapped(size: int, is_mapped: PyTree, rows: PyTree) -> tuple[Result, PyTree]:
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_mapped))
        results = jax.vmap(on_gpu, axes, axis_size=size)(rows)
        return results, jax.tree.map(lambda _: True, results)

    differentiable = jax.custom_jvp(lambda rows: placeholder(rows))
    differentiable.defjvp(lambda primals, tangents: jax.jvp(on_gpu, primals, tangents))
    return by_platform(rows, cpu=on_cpu, gpu=differentiable)


def _lower(
    context: mlir.LoweringRuleContext, *values: PyTree, function: Callable[..., PyTree], **_: object
) -> PyTree:
    return mlir.lower_fun(function, multiple_results=True)(context, *values)


_deferred = Primitive("jaxcp_deferred")
_deferred.multiple_results = True
_deferred.def_impl(lambda *leaves, function, types: function(*leaves))
_deferred.def_abstract_eval(lambda *leaves, function, types: list(types))
mlir.register_lowering(_deferred, _lower)
