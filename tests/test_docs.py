"""Every Python block in the manual runs, a page at a time, and so does every example."""

import os
import re
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas
import pytest

import ebmppl

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page, host="numpyro"):
    """Where the hosts stand side by side, NumPyro is on the left."""
    row = r"<tr><td.*?>(.*?)</td><td.*?>(.*?)</td></tr>"
    text = re.sub(row, r"\1" if host == "numpyro" else r"\2", page.read_text(), flags=re.DOTALL)
    return "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))


SCRIPTS = {
    f"{page.stem}{'-pyro' * (host == 'pyro')}": code
    for page in PAGES[1:]
    for host in ("numpyro", "pyro")
    if page.stem != "gallery"  # test_gallery.py runs that
    and (code := code_of(page, host))
    and (host == "numpyro" or code != code_of(page))
}
LONG_RUNS = {"tutorial-network", "tutorial-segmentation"}
"""The pages whose chains are cut short, and whose file of data is made up."""


def run_example(monkeypatch, name, *args):
    monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


@pytest.mark.slow
@pytest.mark.parametrize("page", SCRIPTS)
def test_the_code_on_a_page_runs_without_a_warning(
    on_numpyro, on_pyro, page, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    if page in LONG_RUNS:
        answers = np.random.default_rng(0).integers(2, size=(50, 4))
        pandas.DataFrame(answers, columns=["group", *"abc"]).to_csv("adhd.csv", index=False)
        run, brief = on_numpyro.ebm.run_chains, {"num_warmup": 20, "num_samples": 40}
        monkeypatch.setattr(on_numpyro.ebm, "run_chains", lambda *x, **y: run(*x, **y | brief))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        exec(compile(SCRIPTS[page], page, "exec"), {"__name__": "page"})
    assert not [w for w in caught if w.category is ebmppl.EbmpplWarning]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.slow
def test_the_readme_shows_the_quickstart_and_it_runs(on_numpyro, tmp_path):
    """It runs for long enough to repay XLA's optimizer, which takes a process of its own."""
    script = ROOT / "examples" / "quickstart.py"
    assert code_of(PAGES[0]) in script.read_text()
    environment = {name: x for name, x in os.environ.items() if name != "XLA_FLAGS"}
    options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
    run = subprocess.run([sys.executable, script], **options)
    assert run.returncode == 0, run.stderr
    assert "EbmpplWarning" not in run.stderr
    gibbs, tempered = run.stdout.split("16 chains")[1:]
    assert "no problems found" in tempered
    assert "no problems found" not in gibbs
    assert {path.name for path in tmp_path.iterdir()} == {"chains.png"}


def test_the_demo_prints_its_figures_and_saves_its_pictures(ppl, monkeypatch, capsys, tmp_path):
    options = "--host", ppl.name, "--epochs", 5, "--sweeps", 400, "--output", tmp_path
    run_example(monkeypatch, "digits.py", *options)
    assert re.search(
        "Held-out log-likelihood.*16 chains x 20 draws", capsys.readouterr().out, re.DOTALL
    )
    assert {"filters", "samples", "traces"} <= {path.stem for path in tmp_path.glob("*.png")}


@pytest.mark.slow
def test_the_parzen_example_scores_nine_sets_of_samples(on_pyro, monkeypatch, capsys):
    run_example(monkeypatch, "parzen.py", "--host", "pyro", "--epochs", 2, "--sweeps", 100)
    assert len(re.findall(r"\| -\d+\.\d\d", capsys.readouterr().out)) == 3 + 9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("oriented_filters", "Saved"),
        ("topographic_map", "Saved"),
        ("five_inferences", r"(\n\| \w.*\d \|){5}"),
        ("denoise", "denoised, PSNR"),
        ("natural_patches", "Saved"),
    ],
)
def test_the_examples_on_patches_save_their_pictures(
    on_pyro, monkeypatch, capsys, tmp_path, name, printed
):
    options = "--host", "pyro", "--epochs", 1, "--patches", 600, "--output", tmp_path
    run_example(monkeypatch, f"{name}.py", *options)
    assert re.search(printed, capsys.readouterr().out)
    assert (tmp_path / f"{name}.png").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "printed"), [("dbm_completions", "a lower bound"), ("pretraining", "random: ")]
)
@pytest.mark.filterwarnings("ignore:A few AIS weights")
def test_the_deep_examples_save_their_pictures(
    on_pyro, monkeypatch, capsys, tmp_path, name, printed
):
    run_example(monkeypatch, f"{name}.py", "--host", "pyro", "--epochs", 2, "--output", tmp_path)
    assert printed in capsys.readouterr().out
    assert (tmp_path / f"{name}.png").exists()


@pytest.mark.slow
def test_the_tabular_example_fills_gaps_better_than_the_means_do(on_pyro, monkeypatch, capsys):
    run_example(monkeypatch, "tabular.py", "--host", "pyro", "--epochs", 15, "--factors", 5)
    errors = dict(re.findall(r"\| ([\w.]+) \| (\d\.\d+) \|", capsys.readouterr().out))
    assert float(errors["ebm.impute"]) < float(errors["SimpleImputer"])
