import numpy as np
import pytest

from tests import zoo
from tests.checks import assert_distributed_as, last_draws
from tests.kernels.test_conformance import Redraw


class Unvouched(Redraw):
    is_reversible = False


class Forgetful(Redraw):
    def move(self, key, target, values):
        return {"v": values["v"]}


@pytest.mark.parametrize("name", ["ParallelTempering", "TemperedTransitions"])
def test_a_custom_kernel_can_be_tempered(ppl, name):
    kernel = getattr(ppl.ebm, name)(ppl.ebm.CustomKernel(zoo.model(ppl, zoo.RBM), Redraw()), 4)
    options = {"num_chains": 5000, "num_warmup": 100, "num_samples": 1, "progress_bar": False}
    assert_distributed_as(
        last_draws(ppl.ebm.run_chains(kernel, **options)), zoo.RBM, zoo.RBM.table()
    )


def test_detailed_balance_is_never_assumed(ppl):
    model = zoo.model(ppl, zoo.RBM)
    with pytest.raises(ValueError, match="backwards.*is_reversible = True"):
        ppl.ebm.TemperedTransitions(ppl.ebm.CustomKernel(model, Unvouched()))
    clamped = ppl.ebm.clamp(model, {"v": [1, np.nan, 0]})
    with pytest.raises(ValueError, match="breaks a clamp.*is_reversible = True"):
        ppl.ebm.run_chains(ppl.ebm.CustomKernel(clamped, Unvouched()), progress_bar=False)


@pytest.mark.quick
def test_a_faulty_transition_is_named(ppl):
    with pytest.raises(ValueError, match="Forgetful.move must return a dict"):
        ppl.ebm.run_chains(
            ppl.ebm.CustomKernel(zoo.model(ppl, zoo.RBM), Forgetful()), progress_bar=False
        )
    with pytest.raises(TypeError, match="instance of a subclass of ebmppl.Transition"):
        ppl.ebm.CustomKernel(zoo.model(ppl, zoo.RBM), Redraw)
