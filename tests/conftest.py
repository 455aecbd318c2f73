import os
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import settings

jax.config.update("jax_num_cpu_devices", 8)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--costly", action="store_true", help="hold every case to the whole contract")


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("JAXCP_DATA"):
        pytest.skip("JAXCP_DATA is not set")
    return Path(os.environ["JAXCP_DATA"]).resolve()


@pytest.fixture(scope="session")
def nile(data):
    return np.loadtxt(data / "tcpd/nile.csv", delimiter=",", skiprows=1)[:, 1]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Commands that tests start must not fill the user's compilation cache."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def shared_programs(tmp_path_factory):
    """Many files need the same few large programs, so all workers of a run keep them in one folder."""
    own = tmp_path_factory.getbasetemp()
    run = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    jax.config.update("jax_compilation_cache_dir", str(run / "programs"))
    jax.config.update("jax_compilation_cache_max_size", 2**34)  # a limit makes JAX lock the folder


@pytest.fixture(scope="module", autouse=True)
def free_programs():
    """Each compiled program holds memory maps, of which a process may have only 65,530."""
    yield
    jax.clear_caches()
