"""Tiled convolution, against its matrix written out unit by unit."""

import numpy as np
import pytest
from scipy import special

from tests.checks import assert_close

RNG = np.random.default_rng(0)


def matrix(filters, image, stride, tile):
    """The weight from each pixel to each unit, shaped (pixels, maps, height, width)."""
    size = filters.shape[-1]
    sides = [(n - size) // stride + 1 for n in image[1:]]
    weight = np.zeros((*image, len(filters) // tile**2, *sides))
    for k, i, j in np.ndindex(weight.shape[3:]):
        own = filters[(k * tile + i % tile) * tile + j % tile]
        weight[:, i * stride : i * stride + size, j * stride : j * stride + size, k, i, j] = own
    return weight.reshape(-1, *weight.shape[3:])


@pytest.mark.ci_host("pyro", both=["2-2"])
@pytest.mark.parametrize(("stride", "tile"), [(1, 2), (2, 2), (1, 3)])
def test_both_products_are_those_of_the_matrix(ppl, stride, tile):
    image = (2, 5 * stride + 2, 11 * stride + 2)
    filters = RNG.normal(size=(2 * tile**2, 2, 2, 2))
    W = matrix(filters, image, stride, tile)
    W = W.reshape(len(W), -1)
    convolution = ppl.ebm.Convolution(ppl.array(filters), image, stride, tile_size=tile)
    assert convolution.map_shape == (2, 6, 12)
    h, v = RNG.normal(size=(3, W.shape[1])), RNG.integers(2, size=(3, len(W)))
    assert_close(ppl.ebm.LinearNormal(ppl.array(h), convolution, 1.0).mean, h @ W.T)

    options = {"stride": stride, "tile_size": tile}
    params = {"W": filters, "b": np.zeros(2), "c": RNG.normal(size=len(filters))}
    model = ppl.ebm.with_params(ppl.ebm.models.ConvolutionalRBM(image, 2, 2, **options), params)
    biases = np.tile(params["c"].reshape(2, tile, tile), (6 // tile, 12 // tile))
    assert_close(
        ppl.ebm.encode(model, v)["h"], special.expit((v @ W).reshape(3, 2, 6, 12) + biases)
    )


def test_pools_hold_each_units_own_filter_and_bias(ppl):
    filters, c, v = RNG.normal(size=(4, 1, 2, 2)), RNG.normal(size=4), RNG.integers(2, size=(3, 25))
    model = ppl.ebm.models.ConvolutionalRBM((5, 5), 1, 2, pool_size=2, tile_size=2)
    model = ppl.ebm.with_params(model, {"W": filters, "b": np.zeros(1), "c": c})
    fields = np.tensordot(v, matrix(filters, (1, 5, 5), 1, 2), 1) + np.tile(c.reshape(2, 2), (2, 2))
    pools = np.exp(fields.reshape(3, 1, 2, 2, 2, 2).swapaxes(3, 4).reshape(3, 1, 2, 2, 4))
    assert_close(ppl.ebm.encode(model, v)["h"], pools / (1 + pools.sum(-1, keepdims=True)))


@pytest.mark.ci_host("pyro")
def test_psd_learns_a_tiled_dictionary(ppl):
    ebm, images = ppl.ebm, RNG.normal(size=(200, 25))
    model = ebm.models.ConvolutionalSparseCoding((5, 5), 1, 2, tile_size=2)
    result = ebm.fit(model, images, ebm.PSDGuide(model), seed=0, progress_bar=False)
    W = matrix(np.asarray(result.params["D"]).reshape(4, 1, 2, 2), (1, 5, 5), 1, 2).reshape(25, -1)
    h = np.asarray(
        ebm.encode(result.model, images, ebm.MAPGuide(model, tolerance=1e-5))["h"]
    ).reshape(200, -1)
    pull = (images - h @ W.T) @ W  # at the lasso's solution, this is a subgradient of |h|
    assert_close(np.where(h == 0, pull.clip(-1, 1), np.sign(h)), pull, 1e-3)
    assert result.history["log_joint"][-1] > result.history["log_joint"][0]


def test_tiles_that_do_not_fit_are_refused(ppl):
    with pytest.raises(ValueError, match="each map takes 4 filters, but there are 6"):
        ppl.ebm.Convolution(np.zeros((6, 1, 2, 2)), (5, 5), tile_size=2)
    with pytest.raises(ValueError, match="squares of side 3 don't tile"):
        ppl.ebm.models.ConvolutionalRBM((5, 5), 1, 2, tile_size=3)
