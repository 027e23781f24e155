"""Keys and kernel states have types of their own, so mypy catches a mix-up."""

import re
from pathlib import Path

import pytest

MIX_UPS = """
from ebmppl.arrays import Key
from ebmppl.density.target import Target
from ebmppl.kernels.base import ChainState, advance
from ebmppl.kernels.parallel_tempering import LadderState, ParallelTempering
from ebmppl.kernels.sweeps import BlockGibbs

def f(key: Key, target: Target, chains: ChainState, ladder: LadderState) -> None:
    gibbs, tempered = BlockGibbs(), ParallelTempering(BlockGibbs(), 4)
    gibbs.step(key, target, chains, True)
    advance(key, target, tempered, ladder, 1, False)
    gibbs.step(0, target, chains, True)  # wrong
    gibbs.step(chains, target, chains, True)  # wrong
    gibbs.step(key, target, ladder, True)  # wrong
    gibbs.step(key, target, chains, key)  # wrong
    advance(key, target, tempered, chains, 1, False)  # wrong
    target.ops.split(target.ops.split(key))  # wrong
"""


@pytest.mark.slow
def test_mypy_marks_each_mix_up_and_nothing_else(monkeypatch):
    api = pytest.importorskip("mypy.api")
    monkeypatch.chdir(Path(__file__).parents[1])
    report = api.run(
        ["--config-file=", "--follow-imports=silent", "--no-site-packages", "-c", MIX_UPS]
    )[0]
    wrong = {i for i, line in enumerate(MIX_UPS.splitlines(), start=1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"<string>:(\d+): error", report))) == wrong
