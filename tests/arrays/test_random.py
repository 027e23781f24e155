"""The tuned generators: published algorithms, giving the right distribution."""

import numpy as np
import pytest
from scipy import stats

from ebmppl.arrays.threefry import threefry
from tests.checks import ALPHA, Z

pytestmark = pytest.mark.shipped_generator

# From Random123's kat_vectors: threefry2x32, 20 rounds.
KNOWN_ANSWERS = [
    ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
    ((0xFFFFFFFF, 0xFFFFFFFF), (0xFFFFFFFF, 0xFFFFFFFF), (0x1CB996FC, 0xBB002BE7)),
    ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
]


@pytest.mark.parametrize(("key", "counter", "answer"), KNOWN_ANSWERS)
def test_threefry_gives_the_published_answers(key, counter, answer):
    key, counter = (tuple(np.array(pair, np.uint32)[:, None]) for pair in (key, counter))
    assert tuple(np.concatenate(threefry(key, counter))) == answer


def test_the_unrolled_generator_is_jaxs_own(on_numpyro):
    import jax

    from ebmppl.arrays import jax_backend

    key = jax.random.key(7)
    assert jax_backend._is_fusable(key) or jax.default_backend() != "cpu"
    ours = jax_backend.uniform(key, (33, 5), on_numpyro.array(0))
    np.testing.assert_array_equal(ours, jax.random.uniform(key, (33, 5)) + 2.0**-24)
    for a, b in zip(
        jax.jit(jax_backend.split, static_argnums=1)(key, 3), jax.random.split(key, 3), strict=True
    ):
        np.testing.assert_array_equal(jax.random.key_data(a), jax.random.key_data(b))


def test_bulk_draws_on_torch_are_the_bits_of_numpys_sfc64(on_pyro):
    from ebmppl.arrays import torch_backend

    ours = torch_backend.uniform(torch_backend.key(7), (101, 101), on_pyro.array(0))
    source = torch_backend.numpy_generator(torch_backend.key(7)).bit_generator
    assert isinstance(source, np.random.SFC64)
    words = source.random_raw(5101).view(np.uint32)[:10201]
    np.testing.assert_array_equal(ours.numpy().ravel(), (words % 2**23 + 0.5) / 2**23)


@pytest.mark.quick
@pytest.mark.parametrize("width", [5, 999], ids=["small", "bulk"])
def test_draws_have_the_right_rate_and_no_correlation(ppl, width):
    levels = np.linspace(0.02, 0.98, width)
    draws = np.asarray(ppl.ebm.binarize(0, np.tile(levels, (1001, 1))), float)
    z = (draws - levels) / np.sqrt(levels * (1 - levels))
    assert stats.chi2.sf((z.sum(0) ** 2).sum() / len(z), width) > ALPHA
    for product in (z[1:] * z[:-1], z[:, 1:] * z[:, :-1]):
        assert abs(product.mean()) < Z / np.sqrt(product.size)


def test_a_probability_of_zero_or_one_is_never_missed(ppl):
    levels = np.tile(np.float32([0, 1]), (2**24, 1))  # enough rows to meet both ends of the grid
    np.testing.assert_array_equal(np.asarray(ppl.ebm.binarize(0, levels)), levels)


def test_other_jax_generators_are_honoured(on_numpyro):
    import jax

    levels = np.full((100, 100), 0.3)
    draws = on_numpyro.ebm.binarize(jax.random.key(0, impl="rbg"), levels)
    assert abs(draws.mean() - 0.3) < Z * np.sqrt(0.21 / levels.size)
    legacy = on_numpyro.ebm.binarize(jax.random.PRNGKey(3), levels)
    np.testing.assert_array_equal(legacy, on_numpyro.ebm.binarize(3, levels))
