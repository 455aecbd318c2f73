"""Time each array function on a real GPU: `python -m benchmarks.gpu [CASE...]`."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp

from benchmarks.gpu_cases import EXAMPLES, KEY, chosen, described
from benchmarks.timing import timed

SECONDS_A_CASE = 0.3


def inputs_for(name, types):
    """Unit noise, random trees or seeds, unless the case has an example of its own."""
    if name in EXAMPLES:
        return [jnp.asarray(EXAMPLES[name](types[0][0]))]

    return [draw(key, *each) for key, each in zip(jax.random.split(KEY), types)]


@partial(jax.jit, static_argnames=("shape", "dtype"))
def draw(key, shape, dtype):
    if dtype == "float32":
        return jax.random.normal(key, shape)
    bits = jax.random.bits(key, shape, dtype)
    return bits if dtype == "uint32" else bits % 3  # seeds, or the nodes of trees


def lowered(function, types):
    return jax.jit(function).lower(*(jax.ShapeDtypeStruct(*each) for each in types))


def print_table(names=()):
    if jax.default_backend() == "cpu":
        sys.exit("this needs a GPU; python -m benchmarks.h100_budget models one")
    cases = chosen(names)
    with ThreadPoolExecutor() as pool:  # all compiling ends before any timing starts
        programs = {name: pool.submit(lowered(*case).compile) for name, case in cases.items()}
    print("\n| case | input | scratch, GB | ms |\n" + "| --- " * 4 + "|")
    for name, (_, types) in cases.items():
        program = programs[name].result()
        seconds = timed(partial(program, *inputs_for(name, types)), SECONDS_A_CASE).seconds
        scratch = program.memory_analysis().temp_size_in_bytes
        print(f"| `{name}` | {described(types)} | {scratch / 1e9:.2f} | {seconds * 1e3:,.1f} |", flush=True)


if __name__ == "__main__":
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    print_table(sys.argv[1:])
