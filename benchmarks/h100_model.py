"""Compile for an H100 on a machine that has none, and model what the compiled program would do.

Kernels and scratch are exact. Each kernel is taken to last a launch, or its bytes at full bandwidth with no cache,
or its arithmetic at full rate, whichever is longest.
"""

import contextlib
import math
import re
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

from benchmarks.h100_trips import SCOPE, mean_runs, naming_control_flow

H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84929347584
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 }
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 20 } runtime_version { major: 13 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
LAUNCH_SECONDS, BYTES_A_SECOND, OPERATIONS_A_SECOND = 3e-6, 3.0e12, 3.3e13
WAIT_SECONDS = 1e-5  # for the host to read a flag; added only where trips are counted
NOT_KERNELS = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "opt-barrier",
    "add-dependency",
}
FUSIONS = "fusion", "fusion-start"
NO_ARITHMETIC = NOT_KERNELS | {
    "broadcast",
    "reshape",
    "transpose",
    "slice",
    "pad",
    "dynamic-update-slice",
    "copy",
}
SLOW = {
    "exponential",
    "exponential-minus-one",
    "log",
    "log-plus-one",
    "divide",
    "sqrt",
    "rsqrt",
    "power",
    "sine",
    "cosine",
}
INSTRUCTION = re.compile(r"\s*(ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(?:, (.*))?$")
ARRAY = re.compile(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]")


class Op(NamedTuple):
    is_root: bool
    dims: list[int]
    size: int  # in bytes
    code: str
    operands: list[str]
    attributes: str

    def called(self, field):
        return re.search(field + r"=%([\w.-]+)", self.attributes)[1]


class Budget(NamedTuple):
    kernels: int = 0
    bytes: int = 0
    seconds: float = 0
    branches: int = 0  # the host waits at each; the cheapest side is counted
    open_loops: int = 0  # the host waits at each trip; unless trips are counted, the time is too low

    def plus(self, other, times=1):
        return Budget(*(ours + times * theirs for ours, theirs in zip(self, other)))


def parse(text):
    """Each computation's operations by name, and the name of the entry."""
    computations, entry = {}, None
    for line in text.splitlines():
        if head := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
            current = computations[head[2]] = {}
            entry = head[2] if head[1] else entry
        elif found := INSTRUCTION.match(line):
            root, name, shape, code, operands, attributes = found.groups()
            arrays = [
                (int(bits or 8), [int(d) for d in dims.split(",") if d])
                for bits, dims in ARRAY.findall(shape)
            ]
            size = sum(bits // 8 * math.prod(dims) for bits, dims in arrays)
            operands = re.findall(r"%([\w.-]+)", operands)
            current[name] = Op(
                bool(root), arrays[0][1] if arrays else [], size, code, operands, attributes or ""
            )
    return computations, entry


def bytes_read(ops, name):
    """Of one input of a fusion. A slice reads only its result, and an update in place reads nothing."""
    total = 0
    for user_name, user in ops.items():
        if name not in user.operands:
            continue
        is_first = user.operands[0] == name
        if user.code == "bitcast":
            total += bytes_read(ops, user_name)
        elif is_first and user.code in ("slice", "dynamic-slice", "gather"):
            total += user.size
        elif not (is_first and user.code in ("dynamic-update-slice", "scatter")):
            total += ops[name].size
    return min(total, ops[name].size)


def bytes_written(ops, op):
    if op.code in ("tuple", "bitcast"):
        return sum(bytes_written(ops, ops[name]) for name in op.operands)
    if op.code in ("dynamic-update-slice", "scatter"):
        return ops[op.operands[1 if op.code == "dynamic-update-slice" else -1]].size
    return op.size


def arithmetic(computations, ops, op):
    if op.code in FUSIONS:
        inner = computations[op.called("calls")]
        return sum(arithmetic(computations, inner, each) for each in inner.values())
    if op.code == "reduce":
        combiner = computations[op.called("to_apply")]
        each = sum(arithmetic(computations, combiner, step) for step in combiner.values())
        return each * math.prod(ops[op.operands[0]].dims)
    if op.code == "sort":  # a bitonic network
        length = op.dims[int(re.search(r"dimensions=\{(\d+)", op.attributes)[1])]
        return 2 * len(op.operands) * math.prod(op.dims) * math.log2(length) ** 2
    return 0 if op.code in NO_ARITHMETIC else math.prod(op.dims) * (8 if op.code in SLOW else 1)


def kernel_budget(computations, ops, op):
    if op.code in FUSIONS:
        inner = computations[op.called("calls")]
        moved = sum(bytes_read(inner, name) for name, each in inner.items() if each.code == "parameter")
        moved += bytes_written(inner, next(each for each in inner.values() if each.is_root))
    else:
        moved = op.size + sum(ops[name].size for name in op.operands)
    work = arithmetic(computations, ops, op)
    return Budget(1, moved, max(LAUNCH_SECONDS, moved / BYTES_A_SECOND, work / OPERATIONS_A_SECOND))


def counted_budget(computations, op, runs):
    """Of an open loop or a branch, from how often each of its sides runs."""
    site = re.findall(SCOPE + r"(\w+)", op.attributes)[-1]
    total = Budget(seconds=WAIT_SECONDS)
    if op.code == "while":
        check = budget_of(computations, op.called("condition"), runs).plus(total)
        trip = budget_of(computations, op.called("body"), runs).plus(check)
        return check.plus(trip, runs[site, 0])
    for index, side in enumerate(sides_of(computations, op)):
        total = total.plus(budget_of(computations, side, runs), runs[site, index])
    return total


def sides_of(computations, op):
    """Of a branch, in the order of their indices."""
    if "true_computation" in op.attributes:
        return [op.called("false_computation"), op.called("true_computation")]
    names = re.findall(r"%([\w.-]+)", op.attributes.split("metadata")[0])
    return [name for name in names if name in computations]


def budget_of(computations, name, runs=None):
    """`runs` comes from `mean_runs`. Without it, an open loop makes one trip and a branch takes its cheapest side."""
    ops, total = computations[name], Budget()
    for op in ops.values():
        trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', op.attributes)
        if runs is not None and op.code in ("while", "conditional") and not trips:
            total = total.plus(counted_budget(computations, op, runs))
        elif op.code == "while":
            body = budget_of(computations, op.called("body"), runs)
            total = total.plus(body, int(trips[1]) if trips else 1).plus(Budget(open_loops=not trips))
        elif op.code == "conditional":
            sides = [budget_of(computations, side) for side in sides_of(computations, op)]
            total = total.plus(min(sides, key=lambda side: side.seconds)).plus(Budget(branches=1))
        elif op.code in ("call", "async-start"):
            total = total.plus(budget_of(computations, op.called("(?:to_apply|calls)"), runs))
        elif op.code not in NOT_KERNELS and not op.code.endswith("-done"):
            total = total.plus(kernel_budget(computations, ops, op))
    return total


def measure(function, *inputs, example=None):
    """The budget of `function` on arrays of these (shape, dtype), and its scratch in bytes.

    With an `example` of its one input, the trips of its open loops and the sides of its branches are counted on that.
    """
    topology = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1")
    place = jax.NamedSharding(jax.sharding.Mesh(np.array(topology.devices), ("gpu",)), jax.P())
    with contextlib.nullcontext() if example is None else naming_control_flow():
        lowered = jax.jit(function).lower(*(jax.ShapeDtypeStruct(*each, sharding=place) for each in inputs))
    compiled = lowered.compile()
    program = parse(compiled.as_text())
    budget = budget_of(*program)
    if example is not None:
        counted = budget_of(*program, mean_runs(function, example))
        budget = counted._replace(open_loops=budget.open_loops, branches=budget.branches)
    return budget, compiled.memory_analysis().temp_size_in_bytes
