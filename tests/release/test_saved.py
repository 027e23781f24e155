"""What a release saved opens whole, and gives what it gave then."""

import importlib.metadata
import pickle
import re
import shutil

import numpy as np
import pytest

from tests.checks import last_draws, may_be_useless
from tests.ppl.sampling.test_priors import AGREEING, assert_independent_means
from tests.release import files, pickles
from tests.release.common import HOSTS, QUIET, SAVED, VERSIONS, differences, read_record

pytestmark = [pytest.mark.filterwarnings("ignore:Trying to unpickle estimator"), may_be_useless]

QUICK_ON_NUMPYRO = {
    "checkpoints": {"default_chains", "PSDGuide"},
    "pickles": {"FitResult", "Estimate", "Report", "BlockGibbs.used", "normalized.used"}
    | {"unroll.model", "OneHot", "unit_norm", "sklearn.PSD.Pipeline"},
}
"""JAX compiles for each case, so the others are slow."""
TRACKED = "/log_partition", "/log_partition_stderr", "/log_likelihood", "/valid_log_likelihood"
LIBRARIES = {"numpyro": ["numpy", "jax", "numpyro"], "pyro": ["numpy", "torch", "pyro-ppl"]}


def samples(kind):
    for version in VERSIONS:
        for host in HOSTS:
            first = read_record(SAVED / VERSIONS[0] / host / f"{kind}.json")
            for name, recorded in read_record(SAVED / version / host / f"{kind}.json").items():
                is_quick = host == "pyro" or name in QUICK_ON_NUMPYRO[kind]
                marks = [] if is_quick else [pytest.mark.slow]
                if version != VERSIONS[0] and name in first:  # an older sample has further to come
                    marks = [pytest.mark.slow, pytest.mark.exhaustive]
                yield pytest.param(
                    host, version, name, recorded, id=f"{version}-{host}-{name}", marks=marks
                )


@pytest.fixture(autouse=True)
def _on_the_cpu(request):
    if request.config.option.device not in (None, "cpu"):
        pytest.skip("the samples hold the CPU's arrays and generators")


def need_no_older(version, libraries):
    """No library promises to open what a later version of it pickled."""

    def numbers(text):
        return [int(x) for x in re.findall(r"\d+", text)[:2]]

    written = read_record(SAVED / version / "libraries.json")
    for name in libraries:
        if numbers(importlib.metadata.version(name)) < numbers(written[name]):
            pytest.skip(f"pickled with {name} {written[name]}, which is newer than this one")


def need_extras(name):
    if "columns" in name:
        pytest.importorskip("pandas")
    if name.startswith("sklearn"):
        pytest.importorskip("sklearn")


def before_tracking(run):
    """A resumed run, up to its first new estimate of log Z.

    That is a Monte Carlo estimate, which 0.1.0 made in another way, and on Pyro with random numbers
    from the stream that training draws from.
    """
    first = int(run["/first epoch"])
    return {
        path: x[: first - path.endswith(TRACKED)] if path.startswith("/history") else x
        for path, x in run.items()
    }


def unpickled(version, host, name):
    return pickle.loads((SAVED / version / host / "pickles" / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", files.PARAMS)
@pytest.mark.parametrize("writer", HOSTS)
@pytest.mark.parametrize("version", VERSIONS)
def test_either_host_uses_the_params_that_a_release_saved(ppl, version, writer, name):
    need_extras(name)
    folder, (_, use) = SAVED / version / writer, files.PARAMS[name]
    found = use(ppl.ebm, ppl.ebm.load(folder / "params" / f"{name}.safetensors"))
    assert not differences(found, read_record(folder / "params.json")[name])


@pytest.mark.parametrize(
    ("ppl", "version", "name", "recorded"), list(samples("checkpoints")), indirect=["ppl"]
)
def test_a_checkpoint_goes_on_as_under_its_release(ppl, version, name, recorded, tmp_path):
    need_extras(name)
    file = SAVED / version / ppl.name / "checkpoints" / f"{name}.safetensors"
    shutil.copyfile(file, tmp_path / "checkpoint.safetensors")
    assert recorded["/first epoch"] > 2
    found = files.resume(ppl.ebm, name, tmp_path)
    if "/history/log_partition" in recorded:
        assert found.keys() == recorded.keys()
        found, recorded = before_tracking(found), before_tracking(recorded)
    assert not differences(found, recorded)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.quick
def test_every_pickle_opens(ppl, version):
    """Quickly, so that a class that has moved is noticed on both hosts without the slow tests."""
    pytest.importorskip("sklearn")
    need_no_older(version, [*LIBRARIES[ppl.name], "scikit-learn"])
    names, failures = read_record(SAVED / version / ppl.name / "pickles.json"), {}
    for name in names:
        try:
            unpickled(version, ppl.name, name)
        except Exception as error:
            failures.setdefault(repr(error), []).append(name)
    assert names
    assert not failures, "\n".join(f"{error}: {cases}" for error, cases in failures.items())


@pytest.mark.parametrize(
    ("ppl", "version", "name", "recorded"), list(samples("pickles")), indirect=["ppl"]
)
def test_a_pickle_gives_what_it_gave_under_its_release(ppl, version, name, recorded, monkeypatch):
    # The records hold ADMM's codes, which are only within its tolerance of the active set's.
    monkeypatch.setattr("ebmppl.posteriors.active_set._MAX_UNITS", 0)
    need_extras(name)
    need_no_older(version, LIBRARIES[ppl.name] + ["scikit-learn"] * name.startswith("sklearn"))
    case, thing = pickles.CASES[name], unpickled(version, ppl.name, name)
    assert recorded["use"] or recorded["draw"]
    assert not differences(pickles.outcome(case.use, ppl, thing), recorded["use"])
    drawn = pickles.outcome(case.draw, ppl, thing)
    if "Exchange" in name:  # which keeps its release's algorithm, and has a test of its own below
        assert drawn.keys() == recorded["draw"].keys()
    elif differences(drawn, recorded["draw"]):
        # Seeded draws may change between releases, but then for one made today too.
        twin = case.make(type(ppl)())
        assert not differences(drawn, pickles.outcome(case.draw, ppl, twin))


@pytest.mark.slow
def test_the_random_walk_of_a_pickled_exchange_still_finds_the_posterior(ppl):
    need_no_older("0.1.0", LIBRARIES[ppl.name])
    kernel, options = unpickled("0.1.0", ppl.name, "Exchange.used"), {"num_chains": 256, **QUIET}
    start = {"J": np.random.default_rng(0).normal(0.5, 0.1, 256)}
    draws = ppl.ebm.run_chains(
        kernel, AGREEING, num_warmup=60, num_samples=1, init_values=start, **options
    )
    J = last_draws(draws)["J"]
    assert_independent_means(np.c_[J, (J - 0.203) ** 2], [0.203, 0.102**2])
