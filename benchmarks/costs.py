"""`segment` under each cost, as the series grows: `python -m benchmarks costs`."""

from functools import partial

import jax
import numpy as np

import jaxcp
from benchmarks.timing import duration, timed
from jaxcp import costs

# name -> the cost, its channels, and its penalty over log n
COSTS = {
    "mean": ("mean", (), 2),
    "linear": ("linear", (), 3),
    "meanvar": ("meanvar", (), 4),
    "poisson": ("poisson", (), 2),
    "bernoulli": ("bernoulli", (), 2),
    "l1": ("l1", (), 1.5),
    "rbf": ("rbf", (), 0.7),
    "`Regression(lags=2)`": (costs.Regression(2), (), 4),
    "covariance, 3 channels": ("covariance", (3,), 10),
    "10 channels": (costs.Channels(), (10,), 11),
    "the same, sparse": (costs.Channels(sparse=True), (10,), 4),
}
# a column -> the batch's shape, n, and the lengths of segments. Those of one shape share a program.
SIZES = (((64,), 1024, (170,)), ((), 2**15, (170, 2**13)), ((), 10**6, (170,)))


def series(name, shape, length):
    rng, n = np.random.default_rng(0), shape[-1]
    signs = np.repeat((-1) ** np.arange(n // length + 1), length)[:n]
    if name == "poisson":
        return rng.poisson(6 + 2 * signs, shape)
    return (
        rng.random(shape) < 0.5 + 0.3 * signs if name == "bernoulli" else signs + rng.standard_normal(shape)
    )


def print_table():
    columns = [
        f"{' × '.join(f'{size:,}' for size in (*batch, n))}, segments of {length:,}"
        for batch, n, lengths in SIZES
        for length in lengths
    ]
    print("\n| cost |", " | ".join(columns), "| compile |\n" + "| --- " * (len(columns) + 2) + "|")
    for name, (cost, channels, factor) in COSTS.items():
        cells, waits = [], []
        for batch, n, lengths in SIZES:
            search = jax.jit(partial(jaxcp.segment, cost=cost, penalty=factor * np.log(n)))
            for length in lengths:
                y = jax.device_put(series(name, (*batch, *channels, n), length).astype("float32"))
                timing = timed(partial(search, y), 0.1, repeats=1)
                assert timing.result.valid.all() and timing.result.is_change.any()
                cells.append(duration(timing.seconds / (n * np.prod(batch))))
                waits.append(timing.first - timing.seconds)
        print(f"| {name} |", " | ".join(cells), f"| {waits[0]:.1f} s |", flush=True)
        jax.clear_caches()
