"""A penalty on codes."""

import numpy as np
import pytest
from scipy import special

from tests import oracle, zoo
from tests.checks import assert_close, may_be_useless

QUIET = {"seed": 0, "progress_bar": False}
ROWS = np.array([[1.0, 0, 1], [0, 1, 1], [0, 0, 1], [1, 1, 0]])


def slowness(h, v):
    return 3 * ((h[1:] - h[:-1]) ** 2).sum(-1).mean()


def by_row(h, v):
    return (h[:, 0] - v[:, 1]) ** 2


@may_be_useless
@pytest.mark.ci_host("pyro", both=["slowness-fit"])
@pytest.mark.parametrize("loop", ["fit", "svi"])
@pytest.mark.parametrize("penalty", [slowness, by_row])
def test_a_step_follows_the_gradient_through_the_posterior_means(ppl, penalty, loop):
    model, objective = zoo.model(ppl, zoo.RBM), ppl.ebm.ExactLikelihood(penalty={"h": penalty})
    if loop == "fit":
        options = {"num_epochs": 1, "center": False, "order": np.arange(4), **QUIET}
        end = ppl.ebm.fit(model, ROWS, None, objective, ppl.sgd(0.01), **options).params
    else:
        svi = ppl.svi(model, objective, 0.01 / len(ROWS))
        svi.step(ppl.array(ROWS))
        end = svi.params

    def criterion(p):
        h = special.expit(ROWS @ p["W_vh"] + p["b_h"])
        return (zoo.RBM.with_params(p).log_likelihood(v=ROWS) - penalty(h, ROWS)).mean()

    for name, slope in oracle.gradient(criterion, zoo.RBM.params).items():
        assert_close((np.asarray(end[name]) - zoo.RBM.params[name]) / 0.01, slope, 1e-3)


@may_be_useless
@pytest.mark.ci_host("pyro", both=["PSDGuide"])
@pytest.mark.parametrize("kind", ["RBM", "AutoencoderGuide", "PSDGuide", "LISTAGuide", "default"])
def test_every_one_pass_guide_is_moved_by_it(ppl, kind):
    ebm, rng = ppl.ebm, np.random.default_rng(0)
    rows = rng.normal(size=(200, 30)) if kind != "RBM" else rng.integers(2, size=(200, 30))
    model = ebm.models.RBM(30, 30) if kind == "RBM" else ebm.models.SparseCoding(30, 4)
    guide = getattr(ebm, kind)(model) if kind.endswith("Guide") else None
    penalty = {"h": lambda h, v: 100 * (h[:, 0] - 0.8) ** 2}
    result = ebm.fit(model, rows, guide, penalty=penalty, num_epochs=60, batch_size=50, **QUIET)
    codes = np.asarray(ebm.encode(result.model, rows, result.guide)["h"])[:, 0]
    # LISTA has no bias, so all that it can do is to keep the code from straying.
    assert ((codes - 0.8) ** 2).mean() < (0.7 if kind == "LISTAGuide" else 0.02)


def test_a_penalty_that_cannot_work_is_refused(ppl):
    ebm, model = ppl.ebm, ppl.ebm.models.SparseCoding(3, 4)
    with pytest.raises(ValueError, match="function for 'D', but the hidden sites are 'h'"):
        ebm.fit(model, ROWS, penalty={"D": slowness})
    with pytest.raises(ValueError, match="finds them by iterating"):
        ebm.fit(model, ROWS, ebm.MAPGuide(model), penalty={"h": slowness})
    with pytest.raises(ValueError, match=r"has the shape \(4, 4\). Sum over the units"):
        ebm.fit(model, ROWS, penalty={"h": lambda h, v: h * h}, progress_bar=False)
    if ppl.name == "pyro":
        with pytest.raises(ValueError, match="has no gradient"):
            ebm.fit(model, ROWS, penalty={"h": lambda h, v: h.detach().sum()}, progress_bar=False)
