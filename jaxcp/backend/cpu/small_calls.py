"""XLA's `xla_cpu_small_call` tag. Only `fusion.fused` imports this, and only on tested releases of JAX.

XLA dispatches each operation of each loop step by itself, at about 50 ns apiece. It makes an exception for tiny
loops, by wrapping them in a call with a tag. This puts that tag on larger ones.
"""

from collections.abc import Callable, Iterator
from itertools import compress
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir, partial_eval
from jaxtyping import PyTree

Result = TypeVar("Result")

# What XLA can emit inside such a call. Sorts, scatters, matrix products and callbacks need its runtime.
_EMITTABLE = frozenset(
    """
    abs add add_any and bitcast_convert_type broadcast_in_dim ceil checkpoint clamp closed_call clz
    concatenate cond convert_element_type copy custom_jvp_call div dynamic_slice dynamic_update_slice eq exp
    exp2 expm1 floor gather ge gt integer_pow iota is_finite jit le lgamma log log1p logistic lt max min mul
    name ne neg not optimization_barrier or pad platform_index population_count pow pvary reduce_and reduce_or
    reduce_precision rem remat2 reshape rev round rsqrt scan select_n shift_left shift_right_arithmetic
    shift_right_logical sign slice split sqrt square squeeze stack stop_gradient sub tile transpose unstack
    while xor
    """.split()  # noqa: SIM905
)
_REDUCTIONS = frozenset({"reduce", "reduce_sum", "reduce_max", "reduce_min", "argmax", "argmin"})
_LARGEST_REDUCTION = 4095  # XLA hands larger ones to a library


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every operation that a traced function runs on a CPU, those inside its loops and calls too."""
    for equation in jaxpr.eqns:
        yield equation
        parameters = list(equation.params.values())
        if platforms := equation.params.get("branches_platforms"):
            on_cpu = next(index for index, names in enumerate(platforms) if names is None or "cpu" in names)
            parameters = [equation.params["branches"][on_cpu]]
        for parameter in parameters:
            for inner in parameter if isinstance(parameter, tuple | list) else (parameter,):
                if hasattr(inner, "eqns"):
                    yield from _equations(inner)


def _is_emittable(equation: JaxprEqn) -> bool:
    if equation.primitive.name in _REDUCTIONS:
        return equation.invars[0].aval.size <= _LARGEST_REDUCTION  # type: ignore[attr-defined]
    return equation.primitive.name in _EMITTABLE


def as_small_call(function: Callable[..., Result]) -> Callable[..., Result]:
    """Tag `function` if XLA can emit all of it. The tag is left out on other hardware, and under `vmap` or `grad`."""

    def tagged(*args: PyTree) -> Result:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        # XLA can't look into the call, so it would work out even the inputs that nothing uses.
        every_result = [True] * len(traced.out_avals)
        jaxpr, uses_constant, uses_argument = partial_eval.dce_jaxpr_consts(traced.jaxpr, every_result)
        constants = list(compress(traced.consts, uses_constant))

        def body(inputs: list[Array]) -> list[Array]:
            return jaxpr_as_fun(ClosedJaxpr(jaxpr, inputs[: len(constants)]))(*inputs[len(constants) :])

        inputs = [*constants, *compress(jax.tree.leaves(args), uses_argument)]
        is_emittable = all(map(_is_emittable, _equations(jaxpr)))
        results = _tagged_call(body, inputs) if is_emittable else body(inputs)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return tagged


def _tagged_call(body: Callable[[list[Array]], list[Array]], inputs: list[Array]) -> list[Array]:
    """XLA aborts the process on a tagged call with an unused parameter, so no parameter may lose its uses.

    Each is handed back as a result, behind barriers that keep JAX from pruning it. A barrier before the call
    keeps XLA from replacing one with a constant, and empty arrays, which it always replaces, stay out.
    """
    passed = {index: leaf for index, leaf in enumerate(inputs) if np.size(leaf)}

    def call(passed: dict[int, Array]) -> PyTree:
        leaves = [passed[i] if i in passed else lax.full_like(a, 0) for i, a in enumerate(inputs)]
        return lax.optimization_barrier((body(leaves), passed))

    results, echo = jax.jit(call)(jax.tree.map(lax.optimization_barrier, passed))
    return lax.optimization_barrier(([_tag.bind(results[0]), *results[1:]], echo))[0]


def _lower_tag(context: mlir.LoweringRuleContext, result: ir.Value) -> list[ir.Value]:
    axes: Any = context.module_context.axis_context
    # The partitioner would put collectives inside the call; `shard_map` has done its own splitting.
    is_local = (
        set(axes.manual_axes) == set(axes.mesh.axis_names) if hasattr(axes, "mesh") else axes.num_devices == 1
    )
    call: Any = result.owner
    if (
        is_local
        and tuple(context.module_context.platforms) == ("cpu",)
        and not isinstance(call, ir.Block)
        and call.operation.name == "func.call"
    ):
        tags: dict[str, Any] = {
            "xla_cpu_small_call": ir.StringAttr.get("true"),
            "inlineable": ir.StringAttr.get("false"),
        }
        call.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(tags)
    return [result]


# An identity that tags the call that made its operand. Transformations drop it, since they rewrite that call.
_tag = Primitive("jaxcp_fuse")
_tag.def_impl(lambda result: result)
_tag.def_abstract_eval(lambda result: result)
ad.primitive_jvps[_tag] = lambda primals, tangents: (primals[0], tangents[0])
batching.fancy_primitive_batchers[_tag] = lambda _, results, axes: (results[0], axes[0])
mlir.register_lowering(_tag, _lower_tag, cacheable=False)
