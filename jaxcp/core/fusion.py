"""Compile a whole loop nest into one CPU kernel.

XLA otherwise dispatches each operation of each loop step by itself, at about 50 ns apiece. It makes an
exception for tiny loops, by wrapping them in a call with a tag. `fused` puts that tag on larger ones.
"""

import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir

# What XLA can emit inside such a call. Sorts, scatters, matrix products and callbacks need its runtime.
_EMITTABLE = frozenset(
    """
    abs add add_any and bitcast_convert_type broadcast_in_dim ceil clamp clz concatenate cond
    convert_element_type copy custom_jvp_call div dynamic_slice dynamic_update_slice eq exp exp2 expm1 floor
    gather ge gt integer_pow iota is_finite jit le lgamma log log1p logistic lt max min mul ne neg not or pad
    population_count pow pvary reduce reduce_and reduce_or rem reshape rev round rsqrt scan select_n
    shift_left shift_right_arithmetic shift_right_logical sign slice split sqrt square squeeze stack
    stop_gradient sub tile transpose unstack while xor
    """.split()  # noqa: SIM905
)
_REDUCTIONS = frozenset({"reduce_sum", "reduce_max", "reduce_min", "argmax", "argmin"})
_LARGEST_REDUCTION = 4095  # XLA hands larger ones to a library


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every operation of a traced function, those inside its loops and calls too."""
    for equation in jaxpr.eqns:
        yield equation
        for parameter in equation.params.values():
            for inner in parameter if isinstance(parameter, tuple | list) else (parameter,):
                if hasattr(inner, "eqns"):
                    yield from equations(inner)


def _is_emittable(equation: JaxprEqn) -> bool:
    if equation.primitive.name in _REDUCTIONS:
        return equation.invars[0].aval.size <= _LARGEST_REDUCTION  # type: ignore[attr-defined]
    return equation.primitive.name in _EMITTABLE


def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Have `function` run as one native routine wherever XLA can emit it so; only its speed changes.

    The tag is left out on other hardware, under `vmap` or `grad`, and with `JAXCP_FUSE_LOOPS=0`.
    """

    def tagged(*args: Any) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)

        def body(constants: list[Any], leaves: list[Any]) -> list[Any]:
            return jaxpr_as_fun(ClosedJaxpr(traced.jaxpr, constants))(*leaves)

        inputs = list(traced.consts), jax.tree.leaves(args)
        if os.environ.get("JAXCP_FUSE_LOOPS") == "0" or not all(map(_is_emittable, equations(traced.jaxpr))):
            return jax.tree.unflatten(jax.tree.structure(shapes), body(*inputs))
        # XLA aborts on a tagged call that has an unused parameter, so each is handed back as a result.
        # The barriers keep JAX from pruning those results.
        results, echo = jax.jit(lambda *inputs: lax.optimization_barrier((body(*inputs), inputs)))(*inputs)
        results, _ = lax.optimization_barrier(([_tag.bind(results[0]), *results[1:]], echo))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return tagged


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
