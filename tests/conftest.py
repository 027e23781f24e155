import gc
import importlib.metadata
import importlib.util
import os
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

# JAX reads these when it starts. Parallel chains need two devices, and the tests' tiny programs
# take far longer to optimize than to run.
FLAGS = " --xla_force_host_platform_device_count=2 --xla_backend_optimization_level=0"
if importlib.util.find_spec("jaxlib") and importlib.metadata.version("jaxlib").startswith("0.10."):
    # These more than halve that. An unknown flag is fatal.
    FLAGS += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + FLAGS
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
os.environ.setdefault("MPLBACKEND", "Agg")
gc.set_threshold(50_000, 20, 100)  # tracing makes millions of short-lived objects

MAPS, MAX_MAPS = Path("/proc/self/maps"), 25_000


def pytest_addoption(parser):
    parser.addoption("--device", help='the default device of both hosts, such as "cuda"')
    parser.addoption("--every-pairing", action="store_true", help="on NumPyro too, which is slow")


@pytest.fixture(autouse=True)
def _room_for_compiled_code():
    """JAX keeps every program that it has compiled, each in memory maps of its own, and Linux kills
    a process that needs over 65,530 of those."""
    if "jax" in sys.modules and MAPS.exists() and MAPS.read_bytes().count(b"\n") > MAX_MAPS:
        sys.modules["jax"].clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def _jaxs_own_threefry(request, monkeypatch):
    """It compiles faster than our unrolled one, which `test_random` shows to give the same bits."""
    if importlib.util.find_spec("jax") and not request.module.__name__.endswith("test_random"):
        monkeypatch.setattr("ebmppl.arrays.jax_backend._is_fusable", lambda key: False)


def _driver(name, request):
    if importlib.util.find_spec(name) is None:
        pytest.skip(f"{name} is not installed")
    driver, device = (
        importlib.import_module(f"tests.{name}_driver").Driver(),
        request.config.option.device,
    )
    with nullcontext() if device is None else driver.default_device(device):
        yield driver


@pytest.fixture(params=["numpyro", "pyro"])
def ppl(request):
    """Each host in turn, behind one small interface."""
    yield from _driver(request.param, request)


@pytest.fixture
def on_numpyro(request):
    yield from _driver("numpyro", request)


@pytest.fixture
def on_pyro(request):
    yield from _driver("pyro", request)
