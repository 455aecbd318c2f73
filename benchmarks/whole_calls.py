"""The facade, the command and large sweeps, each in a fresh process: `python -m benchmarks calls`."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.timing import duration

PRELUDE = """
import os, sys, time
if len(sys.argv) > 1:
    os.environ["JAX_PLATFORMS"] = "cpu"
    address, rank = sys.argv[1], int(sys.argv[2])
    os.sched_setaffinity(0, {int(sys.argv[3])})
import jax, numpy as np
if len(sys.argv) > 1:
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
import jaxcp
rng, key, gaussian = np.random.default_rng(0), jax.random.key(0), jaxcp.noise.gaussian()
steps = lambda n, k: np.repeat(rng.normal(0, 3, k), n // k) + rng.normal(size=n)
geo, period = np.divmod(np.arange(700), 10)
wave = {"geo": geo, "period": period, "outcome": rng.normal(100, 1, 700), "cell": geo // 5}
layout = {name: name for name in wave}
nodes = np.cumsum(rng.random((4, 2000, 250)) < 0.2, 1, "uint16")
history = jaxcp.TopologyHistory(nodes * np.uint64(2**40 + 1), None, None, nodes, 0, 250)
trial = lambda key, size: {"fired": jaxcp.bic(gaussian(key, (size, 50))).detected}
sweep = lambda count: jaxcp.sweep(key, trial, {}, num_reps=count, batched=True, block_size=8192, progress=False)
"""
TIMER = """
times = []
for call in ({}, {}):
    start = time.perf_counter(); jax.block_until_ready(call()); times.append(time.perf_counter() - start)
# getrusage would count the parent's memory at the fork.
print(*times, int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1e6)
"""
CALLS = {
    "`segment`, 300 points": "jaxcp.segment(steps(300, 3), penalty=12.0)",
    "`segment`, a loop over 200 lengths from 50 to 800": (
        "[jaxcp.segment(steps(1000, 10)[:n], penalty=12.0) for n in np.linspace(50, 800, 200).astype(int)]"
    ),
    "`changepoint_posterior`, 300 points": "jaxcp.changepoint_posterior(steps(300, 3))",
    "`detect`, 1,000 points": "jaxcp.detect(steps(1000, 5))",
    "`detect`, 10⁶ points": "jaxcp.detect(steps(10**6, 100))",
    "`screen`, 365 × 10,000": "jaxcp.screen(rng.normal(size=(365, 10_000)))",
    "`screen`, 100 × 2,200": "jaxcp.screen(rng.normal(size=(100, 2200)))",
    "`monitor`, 90 points": "jaxcp.monitor(steps(90, 1))",
    "`wave_stationarity_check`, 70 geos × 10": "jaxcp.wave_stationarity_check(wave, **layout)",
    "`plan_wave`, the same": "jaxcp.plan_wave(wave, num_periods=10, **layout)",
    "`topology_report`, 4 × 2,000 × 250": "jaxcp.topology_report(history)",
    "`calibrate`, 20,000 series of 200": "jaxcp.calibrate(key, jaxcp.bic, gaussian, 200)",
    "`online.calibrate`, CUSUM, 500": "jaxcp.online.calibrate(key, jaxcp.online.cusum(), 500)",
    "`compare`, BIC and ROBIN, 10,000 series of 200": (
        'jaxcp.compare(key, {"bic": jaxcp.bic, "robin": jaxcp.robin}, {"gaussian": gaussian}, [200])'
    ),
    "`sweep`, 10⁷ series of 50": "sweep(10**7)",
    "`sweep`, 10⁸ series of 50": "sweep(10**8)",
}


def launch(call, *arguments):
    first = "sweep(2**18)" if call.startswith("sweep") else call
    program = PRELUDE + TIMER.format(f"lambda: {first}", f"lambda: {call}")
    return subprocess.Popen(
        [sys.executable, "-c", program, *map(str, arguments)], stdout=subprocess.PIPE, text=True
    )


def show(name, process):
    first, second, gigabytes = map(float, process.communicate()[0].splitlines()[-1].split())
    print(f"| {name} | {duration(first)} | {duration(second)} | {gigabytes:.2f} GB |", flush=True)


def command_time(*arguments, **options):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "jaxcp", *arguments], check=True, capture_output=True, **options)
    return duration(time.perf_counter() - start)


def print_table(cores):
    print("\n| call | first, which compiles | warm | peak memory |\n" + "| --- " * 4 + "|")
    for name, call in CALLS.items():
        show(name, launch(call))
    if len(cores) > 1:
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{free.getsockname()[1]}"
        pair = [launch("sweep(10**7)", address, rank, core) for rank, core in enumerate(cores[:2])]
        show("`sweep`, 10⁷ series, two processes with a core each", pair[0])
        pair[1].communicate()
    with tempfile.TemporaryDirectory() as folder:
        path, cache = Path(folder, "series.csv"), os.environ | {"JAX_COMPILATION_CACHE_DIR": folder}
        np.savetxt(
            path, np.repeat([0, 2], 50) + np.random.default_rng(0).normal(size=100), header="y", comments=""
        )
        for name, arguments in (
            ("`jaxcp --help`", ["--help"]),
            ("`jaxcp detect`, 100 rows", ["detect", path]),
        ):
            print(
                f"| {name} | {command_time(*arguments, env=cache)} | {command_time(*arguments, env=cache)} | |"
            )
