import inspect
import os
import pickle
import subprocess
import sys

import pytest

WHOLE_JOB = """
import sys
import numpy as np
import ebmppl

assert not {{"jax", "torch"}} & set(sys.modules)
import ebmppl.{host} as ebm

data = np.eye(4)
model = ebm.fit(ebm.models.RBM(4, 2), data, preprocess=ebm.binarize, num_epochs=1).model
ebm.log_likelihood(model, data, method="ais", num_temperatures=10)
ebm.decode(model, ebm.encode(model, data))
ebmppl.diagnose(ebm.run_chains(ebm.BlockGibbs(model), num_chains=2, num_samples=20))
print(*{{"jax", "numpyro", "pyro", "torch"}} & set(sys.modules))
"""


@pytest.mark.slow
def test_a_whole_job_on_one_host_never_imports_the_other(ppl):
    command = [sys.executable, "-c", WHOLE_JOB.format(host=ppl.name)]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert set(imported) == ({"pyro", "torch"} if ppl.name == "pyro" else {"numpyro", "jax"})


@pytest.mark.quick
@pytest.mark.parametrize(("host", "library"), [("pyro", "torch"), ("numpyro", "jax")])
def test_a_missing_host_names_its_extra(host, library):
    code = (
        f"import sys; sys.modules['{host}'] = sys.modules['{library}'] = None; import ebmppl.{host}"
    )
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert f'pip install ".[{host}]"' in error


def test_both_hosts_export_the_same_documented_names_and_signatures(on_numpyro, on_pyro):
    for first, second in (
        (on_numpyro.ebm, on_pyro.ebm),
        (on_numpyro.ebm.models, on_pyro.ebm.models),
    ):
        assert first.__all__ == second.__all__
        assert dir(first) == dir(second) == sorted(first.__all__)
        for name in set(first.__all__) - {"models", "unit_norm"}:
            a, b = getattr(first, name), getattr(second, name)
            signatures = [
                inspect.signature(x.__init__ if inspect.isclass(x) else x) for x in (a, b)
            ]
            assert signatures[0] == signatures[1]
            assert "host" not in signatures[0].parameters
            assert a.__doc__ == b.__doc__ is not None
            assert pickle.loads(pickle.dumps(a)) is a


@pytest.mark.slow
@pytest.mark.parametrize("has_started", [False, True])
def test_the_jaxlib_that_miscompiles_sums_is_disarmed_or_reported(on_numpyro, has_started):
    code = f"""
import os, jax, jaxlib.version, numpyro
if {has_started}:
    jax.devices()
jaxlib.version.__version__ = "0.10.2"
import ebmppl.numpyro
print(os.environ.get("XLA_FLAGS"))
"""
    environment = {name: x for name, x in os.environ.items() if name != "XLA_FLAGS"}
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, env=environment)
    assert (b"-reduce" in run.stdout) != has_started
    assert (b"computes some sums wrongly" in run.stderr) == has_started


@pytest.mark.slow
def test_a_small_glass_compiles_with_the_optimizer_that_the_other_tests_turn_off(on_numpyro):
    code = """
import numpy as np, ebmppl.numpyro as ebm
rng = np.random.default_rng(0)
glass = ebm.models.Ising((6, 6), rng.choice([-1, 1], 72), field=rng.normal(0, 0.1, (6, 6)))
print(ebm.log_partition(glass, num_temperatures=200).method)
"""
    environment = {name: x for name, x in os.environ.items() if name != "XLA_FLAGS"}
    command = [sys.executable, "-c", code]
    run = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)
    assert run.stdout == "ais\n", run.stderr
