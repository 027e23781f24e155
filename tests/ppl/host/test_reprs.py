import numpy as np
import pytest


@pytest.mark.quick
def test_a_repr_is_the_call_that_made_the_object(ppl):
    ebm, rbm = ppl.ebm, ppl.ebm.models.RBM(4, 2)

    def own(v=None):
        rbm(v)

    tempered = ebm.ParallelTempering(ebm.BlockGibbs(own, num_leapfrog_steps=10), 8)
    found = [
        ebm.PersistentCD(tempered, num_steps=5, weight_decay=0.1),
        ebm.Herding(ebm.freeze(own), np.eye(4)),
        ebm.PSDGuide(ebm.with_params(rbm, {"b": np.zeros(4)}), alpha=2),
        ebm.models.Ising((3, 3), 0.5),
    ]
    assert [repr(x) for x in found] == [
        "PersistentCD(ParallelTempering(BlockGibbs(own), num_temperatures=8), num_steps=5, "
        "weight_decay=0.1)",
        "Herding(freeze(own), <array (4, 4)>)",
        "PSDGuide(with_params(RBM(num_visible=4, num_hidden=2), ['b']), alpha=2)",
        "Ising((3, 3), coupling=0.5)",
    ]
