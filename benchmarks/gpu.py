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

    def draw(key, shape, dtype):
        if dtype == "float32":
            return jax.random.normal(key, shape)
        return (
            jax.random.bits(key, shape, dtype)
            if dtype == "uint32"
            else jax.random.bits(key, shape, dtype) % 3
        )

    return [
        jax.jit(draw, static_argnums=(1, 2))(key, *each) for key, each in zip(jax.random.split(KEY), types)
    ]


def lowered(function, types):
    return jax.jit(function).lower(*(jax.ShapeDtypeStruct(*each) for each in types))


def print_table(names=()):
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
