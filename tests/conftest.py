import gc
import importlib.metadata
import importlib.util
import os
import sys
from pathlib import Path

import pytest

# JAX reads these when it starts. Parallel chains need two devices, and the tests' tiny programs
# take far longer to optimize than to run.
FLAGS = " --xla_force_host_platform_device_count=2 --xla_backend_optimization_level=0"
if importlib.util.find_spec("jaxlib") and importlib.metadata.version("jaxlib").startswith("0.10."):
    FLAGS += " --xla_cpu_use_fusion_emitters=false"  # which halves that; an unknown flag is fatal
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + FLAGS
os.environ.setdefault("MPLBACKEND", "Agg")

MAPS, MAX_MAPS = Path("/proc/self/maps"), 25_000


@pytest.fixture(autouse=True)
def _room_for_compiled_code():
    """JAX keeps every program that it has compiled, each in memory maps of its own, and Linux kills
    a process that needs over 65,530 of those."""
    if "jax" in sys.modules and MAPS.exists() and MAPS.read_bytes().count(b"\n") > MAX_MAPS:
        sys.modules["jax"].clear_caches()
        gc.collect()


def _driver(name):
    if importlib.util.find_spec(name) is None:
        pytest.skip(f"{name} is not installed")
    return importlib.import_module(f"tests.{name}_driver").Driver()


@pytest.fixture(params=["numpyro", "pyro"])
def ppl(request):
    """Each host in turn, behind one small interface."""
    return _driver(request.param)


@pytest.fixture
def on_numpyro():
    return _driver("numpyro")


@pytest.fixture
def on_pyro():
    return _driver("pyro")
