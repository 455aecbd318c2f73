"""Every other array function, on five shapes of input: `python -m benchmarks functions`."""

import time
from functools import partial

import jax
import numpy as np

import jaxcp
from benchmarks.timing import duration, timed
from jaxcp import online

KEY = jax.random.key(0)
LINEAR, QUADRATIC, HEAVY = (2048, 200, 10**6), (256, 200, 4000), (16, 200, 4000)

# name -> (the function, and the batch's rows and length and the long series' length)
FUNCTIONS = {
    "sd": (jaxcp.sd, LINEAR),
    "mad": (jaxcp.mad, LINEAR),
    "noise_sd": (jaxcp.noise_sd, LINEAR),
    "best_split": (jaxcp.best_split, LINEAR),
    "best_split, linear": (partial(jaxcp.best_split, cost="linear"), LINEAR),
    "split_gains": (jaxcp.split_gains, LINEAR),
    "bic": (jaxcp.bic, LINEAR),
    "robin": (jaxcp.robin, LINEAR),
    "permutation_test, B = 999": (partial(jaxcp.permutation_test, KEY, num_permutations=999), QUADRATIC),
    "bootstrap_test, B = 255": (partial(jaxcp.bootstrap_test, KEY, num_resamples=255), HEAVY),
    "change_test": (partial(jaxcp.change_test, KEY), HEAVY),
    "find_changes": (partial(jaxcp.find_changes, KEY, period="auto"), HEAVY),
    "segment": (partial(jaxcp.segment, penalty=20.0), LINEAR),
    "segment_path, to 10": (jaxcp.segment_path, (256, 200, 10**5)),
    "segment, 3 changes": (partial(jaxcp.segment, num_changes=3), (256, 200, 10**5)),
    "segment, meanvar": (partial(jaxcp.segment, cost="meanvar", penalty=20.0), (256, 200, 10**5)),
    "anomalies": (jaxcp.anomalies, (256, 200, 10**5)),
    "seeded_segment": (partial(jaxcp.seeded_segment, penalty=40.0), (256, 200, 10**5)),
    "bocd": (jaxcp.bocd, QUADRATIC),
    "grad of bocd's evidence": (jax.grad(lambda x: jaxcp.bocd(x).log_evidence.sum()), QUADRATIC),
    "changepoint_posterior": (jaxcp.changepoint_posterior, QUADRATIC),
    "num_changes_posterior": (jaxcp.num_changes_posterior, QUADRATIC),
    "location_intervals": (jaxcp.location_intervals, QUADRATIC),
    "forecast": (jaxcp.forecast, QUADRATIC),
    "sample_segmentation": (partial(jaxcp.sample_segmentation, KEY), QUADRATIC),
    "fit_bocd": (jaxcp.fit_bocd, (4, 200, 500)),
    "online.cusum": (partial(online.run, online.cusum()), LINEAR),
    "online.focus": (partial(online.run, online.focus()), (256, 200, 10**5)),
    "online.bocd": (partial(online.run, online.bocd(mu0=0, beta0=3)), (256, 200, 10**5)),
}
NOISES = (
    *(jaxcp.noise.gaussian(), jaxcp.noise.student_t(3), jaxcp.noise.lognormal()),
    *(jaxcp.noise.contaminated(), jaxcp.noise.ar1(0.6)),
)


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype("float32")


def measure(function, *inputs):
    """The time per point on each input, which share a shape; the compile time; and the memory in MB."""
    start = time.perf_counter()
    compiled = jax.jit(function).lower(inputs[0]).compile()
    compiling, memory = time.perf_counter() - start, compiled.memory_analysis()
    peak = (memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes) / 1e6
    return (
        [timed(partial(compiled, jax.device_put(x)), 0.1).seconds / x.size for x in inputs],
        compiling,
        peak,
    )


def print_table():
    columns = (
        "function",
        "batch",
        "a point",
        "with gaps",
        "`vmap`",
        "one of 100",
        "long",
        "a point",
        "compile",
    )
    print("\n|", " | ".join(columns), "| MB: batch, long |\n" + "| --- " * 10 + "|")
    for name, (function, (rows, n, long)) in FUNCTIONS.items():
        batch = noise(rows, n)
        (plain, gapped), compiling, memory = measure(function, batch, np.where(batch > 1.6, np.nan, batch))
        (mapped,), (short,) = measure(jax.vmap(function), batch)[0], measure(function, noise(100))[0]
        (lengthy,), _, long_memory = measure(function, noise(long))
        cells = [
            f"{rows:,} × {n}",
            *map(duration, (plain, gapped, mapped, 100 * short)),
            f"{long:,}",
            duration(lengthy),
        ]
        print(
            f"| {name} |",
            " | ".join(cells),
            f"| {compiling:.1f} s | {memory:.2g}, {long_memory:.2g} |",
            flush=True,
        )
        jax.clear_caches()
    print("\n| noise | 2,048 × 200 | `vmap` over keys | one of 10⁶ |\n" + "| --- " * 4 + "|")
    for draw in NOISES:
        by_key = partial(jax.jit(jax.vmap(partial(draw, shape=200))), jax.random.split(KEY, 2048))
        timings = (
            timed(call, 0.1) for call in (partial(draw, KEY, (2048, 200)), by_key, partial(draw, KEY, 10**6))
        )
        cells = (duration(timing.seconds / timing.result.size) for timing in timings)
        print(f"| {repr(draw).split('(')[0]} |", " | ".join(cells), "|", flush=True)
