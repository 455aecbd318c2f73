"""On a machine with a GPU, the facade runs small jobs on the CPU."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcp
from jaxcp.backend.devices import device_for

HOST = jax.devices()[-1]


@pytest.fixture
def gpu_machine(monkeypatch):
    """The first device stands for a GPU, and the last for the CPU."""
    local_devices = jax.local_devices
    monkeypatch.setattr("jaxcp.backend.devices.backends", lambda: {"cpu": None, "cuda": None})
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: [HOST] if backend else local_devices())


def device_used(num_values):
    with device_for(num_values):
        (device,) = jnp.asarray(np.zeros(1)).devices()
    return device


def test_only_a_small_job_moves(gpu_machine):
    assert device_used(1000) == HOST
    assert device_used(10**8) == jax.devices()[0]
    assert jax.default_device.value is None


def test_the_users_choice_stands(gpu_machine):
    with jax.default_device(jax.devices()[2]):
        assert device_used(1000) == jax.devices()[2]


def test_nothing_moves_without_a_cpu_backend(gpu_machine):
    with mock.patch("jaxcp.backend.devices.backends", return_value={"cuda": None}):
        assert device_used(1000) == jax.devices()[0]


def test_a_machine_without_a_gpu_keeps_its_settings():
    """A default device is part of `jit`'s cache key, so setting one would compile programs twice."""
    with device_for(1000):
        assert jax.default_device.value is None


class ReachedError(Exception):
    pass


def report_device(*args, **kwargs):
    raise ReachedError(jax.default_device.value)


@pytest.mark.parametrize(
    ("function", "options", "callee"),
    [
        ("wave_stationarity_check", {}, "randomization.wave_test"),
        ("wave_stationarity_check", {"method": "bocd"}, "published.bocd"),
        ("plan_wave", {"num_periods": 8}, "planning.wave_test"),
    ],
)
def test_waves_are_judged_on_the_cpu(function, options, callee, gpu_machine):
    geo, period = np.indices((12, 10)).reshape(2, -1)
    table = {"geo": geo, "period": period, "y": np.random.default_rng(0).random(120), "cell": geo % 2}
    with mock.patch(f"jaxcp.facade.wave.{callee}", report_device), pytest.raises(ReachedError) as reached:
        getattr(jaxcp, function)(table, geo="geo", period="period", outcome="y", cell="cell", **options)
    assert reached.value.args == (HOST,)


def test_a_small_fit_is_hashed_on_the_cpu(gpu_machine):
    heaps = np.zeros((20, 3, 8), np.uint8)
    model = mock.Mock(spec=["_main_trace"], _main_trace=mock.Mock(var_tree=heaps, split_tree=heaps))
    hashing = mock.patch("jaxcp.facade.trees.fitted.topology_hash_lanes", report_device)
    with hashing, pytest.raises(ReachedError) as reached:
        jaxcp.topology_report(model)
    assert reached.value.args == (HOST,)
