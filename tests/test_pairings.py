"""The manual's tables of pairings are true.

JAX compiles each pairing anew, so by default NumPyro takes one for each partner, by turns among the
models. `make pairings` gives it every one.
"""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
from tqdm.auto import tqdm

from tests import pairings

CLAIMS = pairings.documented(Path(__file__).parents[1] / "docs" / "pairings.md")
PARTNERS = [name for names in pairings.TABLES.values() for name in names]
SOME = set(zip(itertools.cycle(pairings.MODELS), PARTNERS))


def test_the_tables_cover_every_model_kernel_guide_and_objective(on_pyro):
    ebm = on_pyro.ebm
    kinds = {name: getattr(ebm, name) for name in ebm.__all__}
    families = ebm.BlockGibbs, ebm.MAPGuide, ebm.ExactLikelihood
    bases = tuple(
        k for x in families for k in x.__mro__ if k.__name__ in ("Sampler", "Guide", "Loss")
    )
    assert set(PARTNERS) == {
        n for n, x in kinds.items() if isinstance(x, type) and issubclass(x, bases)
    }
    assert set(CLAIMS) == set(itertools.product(ebm.models.__all__, PARTNERS))


def assert_is_refused_at_once(ebm, model, partner, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tqdm, "update", lambda *args: pytest.fail(f"{partner} took steps"))
        with pytest.raises(ValueError, match=r"\. [A-Z]") as refusal:
            pairings.run(ebm, model, partner)
    advice = str(refusal.value).rsplit(". ", 1)[1]
    named = [name for name in re.findall(r"\w+", advice) if name in PARTNERS]
    assert any(CLAIMS[model, name] for name in named) or "eave the guide out" in advice


@pytest.mark.filterwarnings("ignore:The dictionary 'D' has no constraint")
@pytest.mark.parametrize("model", pairings.MODELS)
def test_a_pairing_works_or_is_refused_with_an_alternative_that_works(
    ppl, model, request, monkeypatch
):
    is_whole = ppl.name == "pyro" or request.config.option.every_pairing
    for partner in [name for name in PARTNERS if is_whole or (model, name) in SOME]:
        if CLAIMS[model, partner]:
            arrays = pairings.run(ppl.ebm, model, partner)
            assert all(np.isfinite(np.asarray(x)).all() for x in arrays), partner
        else:
            assert_is_refused_at_once(ppl.ebm, model, partner, monkeypatch)
