"""The GPU targets, on inputs large enough to fill one: `python -m benchmarks gpu`."""

from functools import partial

import jax
import numpy as np

import jaxcp
from benchmarks.functions import FUNCTIONS, noise
from benchmarks.timing import duration, timed

# Without a GPU, small inputs only show that this file runs.
SCALE = 1 if jax.default_backend() == "cpu" else 256


def seconds(function, *inputs, device=None):
    with jax.default_device(device):
        return timed(partial(jax.jit(function), *jax.device_put(inputs, device)), 0.3).seconds


def print_table():
    y = np.tile(noise(2048, 1000), (SCALE, 1))
    trees = np.tile(np.random.default_rng(0).integers(0, 3, (2, 2**16, 32), np.uint8), (1, SCALE, 1))
    bandwidth = 2 * y.nbytes / seconds(lambda y: y + 1, y)
    print(f"\n| work | result | target |\n| --- | --- | --- |\n| a copy | {bandwidth / 1e9:,.0f} GB/s | |")
    for name, function, inputs in (
        ("`best_split`", jaxcp.best_split, [y]),
        ("`topology_hash_lanes`", jaxcp.topology_hash_lanes, list(trees)),
    ):
        share = sum(part.nbytes for part in inputs) / seconds(function, *inputs) / bandwidth
        print(f"| {name} | {share:.0%} of that | 50% |", flush=True)
    x = y[: 64 * SCALE]
    print(f"| `bocd`, n = 1,000 | {x.size * 500 / seconds(jaxcp.bocd, x):.2g} cells/s | 1e+11 |")
    for name, (function, (rows, n, _)) in FUNCTIONS.items():
        on_cpu = seconds(function, noise(rows, n), device=jax.devices("cpu")[0]) / rows
        each = seconds(function, noise(rows * SCALE, n)) / (rows * SCALE)
        print(f"| {name} | {duration(each / n)} a point, {on_cpu / each:.3g}× the CPU | 100× |", flush=True)
        jax.clear_caches()
