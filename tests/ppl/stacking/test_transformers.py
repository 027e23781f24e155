"""scikit-learn's transformers as layers of a stack."""

import numpy as np
import pandas
import pytest
from sklearn.decomposition import PCA, KernelPCA
from sklearn.kernel_approximation import RBFSampler
from sklearn.manifold import TSNE
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from tests.checks import assert_close, may_be_useless

QUIET = {"seed": 0, "progress_bar": False, "num_epochs": 2}
ROWS = np.random.default_rng(0).normal(size=(60, 5))


@may_be_useless
@pytest.mark.ci_host("pyro", both=[""])
def test_each_layer_gets_what_the_one_below_gives(ppl):
    ebm, kernel = ppl.ebm, KernelPCA(4, kernel="rbf")
    layers = [kernel, MinMaxScaler(clip=True), ebm.models.RBM(4, 3), PCA(2)]
    table = pandas.DataFrame(ROWS, columns=list("abcde"))
    stack = ebm.pretrain(layers, table, valid=table[:20], **QUIET)
    assert not hasattr(kernel, "eigenvalues_")

    scaled = MinMaxScaler().fit_transform(KernelPCA(4, kernel="rbf").fit_transform(ROWS))
    W, c = (np.asarray(stack.layers[2].params[name]) for name in "Wc")
    expected = PCA(2).fit_transform(1 / (1 + np.exp(-scaled @ W - c)))
    assert_close(stack.encode(table[list("edcba")]), expected)
    with pytest.raises(ValueError, match="Only layers that one pass computes"):
        ebm.unroll(stack)


def test_a_transformer_is_seeded_and_weighted(on_pyro):
    ebm, weights = on_pyro.ebm, np.arange(60.0)
    first, second = (ebm.pretrain([RBFSampler()], ROWS, seed=0).encode(ROWS) for _ in range(2))
    assert_close(first, second.numpy())
    stack = ebm.pretrain([StandardScaler()], ROWS, weights=weights)
    assert_close(stack.layers[0].mean_, np.average(ROWS, 0, weights))
    with pytest.raises(ValueError, match="PCA takes no sample_weight"):
        ebm.pretrain([PCA(2)], ROWS, weights=weights)


def test_a_width_that_does_not_fit_is_refused_before_the_next_layer_trains(on_pyro):
    with pytest.raises(ValueError, match=r"codes of layer 1 have rows of shape \(2,\)"):
        on_pyro.ebm.pretrain([PCA(2), on_pyro.ebm.models.GaussianRBM(3, 2)], ROWS)


def test_what_is_no_built_transformer_is_refused(on_pyro):
    for layer in (PCA, TSNE()):
        with pytest.raises(TypeError, match="has been built.*has a transform method"):
            on_pyro.ebm.pretrain([layer], ROWS)
