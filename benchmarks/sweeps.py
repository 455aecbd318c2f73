"""The host's share of a sweep on a GPU: `python -m benchmarks.sweeps`.

It is the processor time of the calling thread, while XLA's own threads or the GPU do the rest. Two lengths of
run are compared, which leaves out the tracing. Without a GPU, the CPU stands in for one, on short series.
"""

import contextlib
import time
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp

import jaxcp
from benchmarks.timing import duration
from jaxcp import noise

KEY = jax.random.key(0)
HAS_GPU = jax.default_backend() != "cpu"
N = 200 if HAS_GPU else 4
FEW, MANY = (2**24, 2**27) if HAS_GPU else (2**22, 2**24)
CHUNK = 2**21  # about what an H100 takes of series of 200 points
REPEATS = 3
STATISTICS = jnp.max, jnp.mean, jnp.std, jnp.min


def trial(key):
    y = noise.gaussian()(key, (N,))
    return {"largest": y.max(), "detected": y.max() > 2, "valid": y.min() > -3}


def sweep(count):
    jaxcp.sweep(KEY, trial, {}, num_reps=count, progress=False)


def compare(num_detectors, num_reps, num_nulls):
    detectors = {statistic.__name__: statistic for statistic in STATISTICS[:num_detectors]}
    noises = {"gaussian": noise.gaussian()}
    jaxcp.compare(
        KEY, detectors, noises, [N], from_end=2, num_reps=num_reps, num_nulls=num_nulls, progress=False
    )


def calibrate(count):
    jaxcp.calibrate(KEY, jnp.max, noise.gaussian(), N, num_samples=count).threshold.block_until_ready()


RUNS = {
    "`sweep`, three metrics": sweep,
    "`calibrate`": calibrate,
    "`compare`, scoring four detectors": partial(compare, 4, num_nulls=1000),
    "`compare`, the nulls of one detector": partial(compare, 1, 1),
    "`compare`, the nulls of four": partial(compare, 4, 1),
}


def host_seconds(run, count):
    def once():
        start = time.thread_time()
        run(count)
        return time.thread_time() - start

    once()  # compiles
    return min(once() for _ in range(REPEATS))


@contextlib.contextmanager
def cpu_as_a_gpu():
    with (
        mock.patch("jaxcp.backend.devices._is_cpu", return_value=False),
        mock.patch("jaxcp.backend.tuning.GPU_MOST_REPS", CHUNK),
    ):
        yield


def print_table():
    print("\n| work | the host's time a replication | target |\n| --- | --- | --- |")
    with contextlib.nullcontext() if HAS_GPU else cpu_as_a_gpu():
        for name, run in RUNS.items():
            extra = host_seconds(run, MANY) - host_seconds(run, FEW)
            print(f"| {name} | {duration(max(extra, 0) / (MANY - FEW))} | 1 ns |", flush=True)


if __name__ == "__main__":
    print_table()
