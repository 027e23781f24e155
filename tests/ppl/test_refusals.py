"""Models that block Gibbs would sample wrongly are refused, with the site and the cause."""

import numpy as np
import pytest

from tests import zoo
from tests.zoo import bernoulli, rbm_body

W = zoo.RBM.weights["v", "h"]
CASES = {}


def refused(message):
    def register(model):
        CASES[model.__name__] = model, message

    return register


@refused("Site 'h'.*the site 'x' depends on it")
def directed_edge(ppl):
    bernoulli(ppl, "x", rbm_body(ppl)[1] * 2.0)


@refused("Site 'h'.*the site 'x' depends on it")
def observed_child_behind_a_threshold(ppl):
    rate = ppl.xp.where(rbm_body(ppl)[1] > 0, 2.0, 1.0)
    ppl.sample("x", ppl.dist.Poisson(rate).to_event(1), obs=ppl.array([1, 2]))


@refused("Site 'h'.*the site 'x' depends on it")
def scale_of_a_normal(ppl):
    ppl.sample("x", ppl.dist.Normal(0.0, 1.0 + rbm_body(ppl)[1]).to_event(1))


@refused("Site 'h'.*the site 'x' depends on it")
def write_into_a_buffer(ppl):
    h, logits = rbm_body(ppl)[1], ppl.array(np.zeros(4))
    if ppl.name == "pyro":
        logits[:2] = h
    else:
        logits = logits.at[:2].set(h)
    bernoulli(ppl, "x", logits)


@refused("Site 'h'.*the site 'x' depends on it|can't be traced")
def index_into_a_table(ppl):
    index = ppl.xp.astype(rbm_body(ppl)[1][0], ppl.xp.int32)
    bernoulli(ppl, "x", ppl.array(W)[index])


@refused("can't be traced")
def python_branch(ppl):
    bernoulli(ppl, "x", [1.0] if rbm_body(ppl)[1].sum() > 1 else [-1.0])


@refused("Site 'v'.*the factor 'extra' depends on it")
def plain_factor(ppl):
    ppl.factor("extra", rbm_body(ppl)[0].sum() * 1.0)


@refused("Site 'v'.*takes a function of it")
def function_of_a_layer(ppl):
    v, h = bernoulli(ppl, "v", np.zeros(3)), bernoulli(ppl, "h", np.zeros(2))
    ppl.ebm.couple("vh", 2.0 * v - 1, ppl.array(W), h)


@refused("Site 'W'.*the weight of the coupling 'vh' depends on it")
def prior_over_a_weight(ppl):
    rbm_body(ppl, W=ppl.sample("W", ppl.dist.Normal(0.0, 1.0).expand([3, 2]).to_event(2)))


@refused("Site 'v'.*'vv' couples it to itself")
def self_coupling(ppl):
    v = rbm_body(ppl)[0]
    ppl.ebm.couple("vv", v, ppl.array(np.ones((3, 3))), v)


@refused("Site 'x'.*it is Laplace, and a layer must be")
def unknown_family(ppl):
    x = ppl.sample("x", ppl.dist.Laplace(ppl.array(np.zeros(3)), 1.0).to_event(1))
    ppl.ebm.couple("xh", x, ppl.array(W), rbm_body(ppl)[1])


@refused("site 'y', which is Categorical.*Use ebm.OneHot")
def integer_label(ppl):
    y = ppl.sample("y", ppl.dist.Categorical(logits=ppl.array(np.zeros((3, 4)))).to_event(1))
    ppl.ebm.couple("yh", y, ppl.array(W), rbm_body(ppl)[1])


@refused(r"'vh' joins 'v'.*must have the shape \(3, 2\), but it has \(2, 3\)")
def transposed_weight(ppl):
    rbm_body(ppl, W=ppl.array(W.T))


@refused("each needs an axis of units")
def scalar_sites(ppl):
    a, b = (ppl.sample(name, ppl.ebm.Spin(0.0)) for name in "ab")
    ppl.ebm.couple("ab", a, 1.0, b)


@refused("Site 'h'.*Put every layer inside the same plate")
def layer_outside_the_plate(ppl):
    h = bernoulli(ppl, "h", np.zeros(2))
    with ppl.plate("rows", 4):
        ppl.ebm.couple("vh", bernoulli(ppl, "v", np.zeros(3)), ppl.array(W), h)


@refused("'vh' has the batch shape.*count it more than once")
def coupling_in_another_plate(ppl):
    v, h = bernoulli(ppl, "v", np.zeros(3)), bernoulli(ppl, "h", np.zeros(2))
    with ppl.plate("copies", 4):
        ppl.ebm.couple("vh", v, ppl.array(W), h)


@refused("Flatten its units.*ebm.reshape")
def groups_not_flattened(ppl):
    v = ppl.sample("v", ppl.ebm.OneHot(np.zeros((4, 3))).to_event(1))
    ppl.ebm.couple("vh", v, ppl.array(W), bernoulli(ppl, "h", np.zeros(2)))


@refused(r"Site 'v' has the shape \(3,\), but its values have shape \(4, 3\).*data_plate")
def rows_without_a_plate(ppl):
    rbm_body(ppl, ppl.array(np.ones((4, 3))))


@refused("One array is observed at the sites 'a', 'b'")
def ambiguous_operand(ppl):
    x = ppl.array(np.ones(3))
    for name in "ab":
        bernoulli(ppl, name, np.zeros(3), obs=x)
    ppl.ebm.couple("xh", x, ppl.array(W), bernoulli(ppl, "h", np.zeros(2)))


@refused("Site 'x'.*with a mask on its units")
def mask_within_a_layer(ppl):
    units = ppl.dist.Bernoulli(logits=ppl.array(np.zeros(2))).mask(ppl.array([1, 0]) > 0)
    ppl.sample("x", units.to_event(1))


@refused("improper.*Normal site 'x' is masked out")
def masked_normal(ppl):
    ppl.sample("x", ppl.dist.Normal(0.0, 1.0).mask(False))


@refused("subsamples its plate")
def subsampled_plate(ppl):
    with ppl.plate("rows", 10, subsample_size=4):
        rbm_body(ppl)


@refused("weight between 'v' and 'h' holds NaN")
def weight_of_nan(ppl):
    rbm_body(ppl, W=ppl.array(W * np.nan))


@refused("Every site of the model is clamped")
def nothing_free(ppl):
    bernoulli(ppl, "v", np.zeros(3), obs=ppl.array(np.ones(3)))


@pytest.mark.parametrize("case", CASES)
def test_the_model_is_refused(ppl, case):
    model, message = CASES[case]
    with pytest.raises(ValueError, match=message):
        ppl.ebm.run_chains(ppl.ebm.BlockGibbs(lambda: model(ppl)), progress_bar=False)


@pytest.mark.parametrize("through", ["site", "argument"])
def test_a_bias_computed_from_the_visible_layer_is_no_covariate(ppl, through):
    def model(x):
        with ppl.ebm.data_plate(x):
            v = bernoulli(ppl, "v", np.zeros(3), obs=x)
            bernoulli(ppl, "h", (v if through == "site" else x) @ ppl.array(W))

    with pytest.raises(ValueError, match="Site 'v'.*the site 'h' depends on it"):
        ppl.ebm.log_likelihood(model, np.ones((2, 3)))
