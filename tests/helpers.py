import contextlib
import csv
import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

from jaxcp.backend import compiling

KEY = jax.random.key(0)
REFERENCE = Path(__file__).parent / "reference"


def reference(name):
    text = (REFERENCE / name).read_text()
    return json.loads(text) if name.endswith(".json") else list(csv.DictReader(text.splitlines()))


def mesh_of(count):
    return jax.sharding.Mesh(np.array(jax.devices("cpu")[:count]), ("x",))


def steps(seed, lengths, levels):
    """Unit Gaussian noise around piecewise constant levels."""
    return np.repeat(levels, lengths) + np.random.default_rng(seed).standard_normal(np.sum(lengths))


def brute_gains(y, min_size=3):
    """The definition, in float64."""
    y = np.asarray(y, np.float64)
    gains = np.full(len(y), -np.inf)
    for t in range(min_size, len(y) - min_size + 1):
        gains[t] = t * (len(y) - t) / len(y) * (y[:t].mean() - y[t:].mean()) ** 2
    return gains


@contextlib.contextmanager
def no_compiling():
    compiled = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not compiled


def run_command(*arguments, **options):
    command = [sys.executable, "-m", "jaxcp", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


@contextlib.contextmanager
def gpu_schedule():
    """Run on the CPU what a GPU would run."""
    jax.clear_caches()
    with (
        mock.patch.object(jax.lax, "platform_dependent", lambda *args, default, cpu: default(*args)),
        mock.patch("jaxcp.backend.compiling._has_only_cpus", return_value=False),
        mock.patch("jaxcp.backend.devices._is_cpu", return_value=False),
    ):
        yield
    jax.clear_caches()


def older_emitters():
    """While the optimiser is off, compile short series in JAX 0.10's quickest way, which rounds otherwise."""
    if jax.__version__ != "0.10.2":
        return contextlib.nullcontext()
    from jax._src import compiler

    usual = compiler.get_compile_options

    def options(*args, **kwargs):
        chosen = usual(*args, **kwargs)
        if jax.config.read("jax_disable_most_optimizations"):
            chosen.env_option_overrides = [
                *chosen.env_option_overrides,
                *compiling.quick_compiling(longest_sum=0),
            ]
        return chosen

    return mock.patch.object(compiler, "get_compile_options", options)


@contextlib.contextmanager
def compiler_optimising(is_on):
    """Without XLA's optimiser, programs compile about twice as fast and run many times slower."""
    was_off = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", not is_on)
    jax.clear_caches()  # which do not know of this setting
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", was_off)
        jax.clear_caches()


def quick_and_slow(names, *quick):
    """Parameters of which only some are in the quick tier."""
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]
