"""Data in every form are read alike, or refused with the site, the finding and the fix."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from tests import zoo
from tests.checks import Z, assert_close

ROWS = np.array([[1, 0, 1], [0, 0, 1], [1, 1, 0], [0, 0, 0]])
EXPECTED = zoo.RBM.log_likelihood(v=ROWS)


def from_torch(dtype):
    torch = pytest.importorskip("torch")
    return torch.tensor(ROWS, dtype=getattr(torch, dtype), requires_grad="float" in dtype)


def from_jax(dtype):
    return pytest.importorskip("jax.numpy").asarray(ROWS, dtype)


FORMS = {
    **{
        name: lambda name=name: ROWS.astype(name)
        for name in (
            "bool",
            "int8",
            "uint8",
            "uint16",
            "uint64",
            "float16",
            "float64",
            "longdouble",
            ">f4",
        )
    },
    **{
        f"torch {name}": lambda name=name: from_torch(name)
        for name in ("bool", "int64", "bfloat16", "float64")
    },
    **{f"jax {name}": lambda name=name: from_jax(name) for name in ("bool", "int32", "bfloat16")},
    "list": ROWS.tolist,
    "reversed view": lambda: ROWS[::-1].copy()[::-1],
    "read-only": lambda: np.broadcast_to(ROWS, ROWS.shape),
    "sparse": lambda: scipy.sparse.coo_array(ROWS),
    "pandas": lambda: pd.DataFrame(ROWS, index=[9, 7, 5, 3]),
    "pandas, mixed": lambda: pd.DataFrame(ROWS).astype({0: bool, 1: float, 2: "Int64"}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_figures(ppl, form):
    model, data = zoo.ready_made(ppl, zoo.RBM), FORMS[form]()
    assert_close(ppl.ebm.log_likelihood(model, data).per_row, EXPECTED)
    options = {"num_chains": 2, "num_warmup": 0, "num_samples": 3, "seed": 0, "progress_bar": False}
    draws, plain = (
        ppl.ebm.run_chains(ppl.ebm.BlockGibbs(model), x, **options) for x in (data, ROWS)
    )
    np.testing.assert_array_equal(draws.posterior["h"], plain.posterior["h"])


@pytest.mark.parametrize("form", ["bool", "uint64", "float16", "torch bfloat16", "pandas, mixed"])
def test_every_form_trains_alike(ppl, form):
    options = {"num_epochs": 2, "seed": 0, "progress_bar": False}
    found, plain = (
        ppl.ebm.fit(zoo.ready_made(ppl, zoo.RBM), x, **options) for x in (FORMS[form](), ROWS)
    )
    assert_close(found.params["W"], np.asarray(plain.params["W"]))


@pytest.mark.quick
def test_rows_beyond_one_block_are_all_read_in_order(ppl):
    model, picks = zoo.ready_made(ppl, zoo.RBM), np.random.default_rng(0).integers(4, size=4001)
    assert_close(ppl.ebm.log_likelihood(model, ROWS[picks]).per_row, EXPECTED[picks])
    codes = ppl.ebm.encode(model, ROWS[picks])
    few = ppl.ebm.encode(model, ROWS)
    assert_close(codes["h"], np.asarray(few["h"])[picks])
    assert_close(
        ppl.ebm.decode(model, codes)["v"], np.asarray(ppl.ebm.decode(model, few)["v"])[picks]
    )


def with_last_entry(value):
    data = np.zeros((4500, 3))
    data[-1, -1] = value
    return data


BAD = {
    "too wide": (np.ones((4, 5)), r"Site 'v' needs rows of shape \(3,\).*\(4, 5\)"),
    "one column": (np.ones((4, 1)), r"Site 'v' needs rows of shape \(3,\).*\(4, 1\)"),
    "no row axis": (np.ones(3), r"Site 'v'.*no row axis.*values\[None\]"),
    "an extra axis": (np.ones((4, 4, 3)), r"Site 'v' has the shape \(4, 3\).*\(4, 4, 3\)"),
    "grey levels": (ROWS * 255, r"Site 'v' is Bernoulli.*from 0 to 255.*ebm\.binarize"),
    "fractions": (
        np.maximum(ROWS, [0, 0.5, 0]),
        "Site 'v' is Bernoulli.*from 0 to 1, and the value at",
    ),
    "spins": (2 * ROWS - 1, r"Site 'v' is Bernoulli.*from -1 to 1.*ebm\.Spin"),
    "wraps in int32": (ROWS + 2**32, "Site 'v' is Bernoulli"),
    "late NaN": (with_last_entry(np.nan), r"Site 'v' got 1 NaN.*\(4499, 2\).*ebm\.clamp"),
    "late value": (with_last_entry(2), "Site 'v' is Bernoulli.*from 0 to 2"),
    "infinity": (with_last_entry(np.inf), "Site 'v' got 1 NaN or infinite"),
    "masked entry": (np.ma.masked_equal(ROWS, 0), "Site 'v' got 7 NaN"),
    "pandas NA": (pd.DataFrame(ROWS).astype("Int64").replace(0, pd.NA), "Site 'v' got 7 NaN"),
    "no rows": (np.ones((0, 3)), "no rows"),
    "text": (ROWS.astype(str), "must hold real numbers or bools"),
    "complex": (ROWS * 1j, "must hold real numbers or bools"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_data_are_refused_by_every_entry_point(ppl, case):
    ebm, model, (data, message) = ppl.ebm, zoo.ready_made(ppl, zoo.RBM), BAD[case]
    for call in (
        lambda: ebm.fit(model, data),
        lambda: ebm.fit(model, ROWS, valid=data),
        lambda: ebm.log_likelihood(model, data),
        lambda: ebm.log_partition(model, data=data),
        lambda: ebm.free_energy(model, data),
        lambda: ebm.encode(model, data),
        lambda: ebm.run_chains(ebm.BlockGibbs(model), data),
        lambda: ppl.mcmc(ebm.BlockGibbs(model), data),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("spins, hidden first", ROWS, r"Site 'v' is Spin.*from 0 to 1.*2\.0 \* data - 1"),
        ("groups", np.ones((1, 2, 3)), r"Site 'v' is OneHot.*np\.eye"),
        ("groups", np.zeros((1, 2, 3)), r"Site 'v' is OneHot"),
        ("gaussian", [[1e300, 0]], "Site 'v' got 1 NaN or infinite"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_each_family_has_its_own_support(ppl, name, data, message):
    with pytest.raises(ValueError, match=message):
        ppl.ebm.free_energy(zoo.model(ppl, zoo.GRAPHS[name]), data)


def test_arrays_must_share_their_rows_and_reach_a_site(ppl):
    def unobserved(x):
        with ppl.ebm.data_plate(x):
            zoo.rbm_body(ppl)

    with pytest.raises(ValueError, match="same number of rows"):
        ppl.ebm.free_energy(zoo.model(ppl, zoo.LABELLED, "vy"), (ROWS, np.eye(3)))
    with pytest.raises(ValueError, match="unequal length"):
        ppl.ebm.free_energy(unobserved, [[1, 0, 1], [1]])
    with pytest.raises(ValueError, match="reach none of the model's sites.*obs=v"):
        ppl.ebm.free_energy(unobserved, ROWS)


def test_nan_in_a_covariate_is_refused(ppl):
    def model(v, x):
        with ppl.ebm.data_plate(v):
            zoo.rbm_body(ppl, v, b=x)

    with pytest.raises(ValueError, match=r"NaN|invalid"):
        ppl.ebm.free_energy(model, (np.zeros((4500, 3)), with_last_entry(np.nan)))


@pytest.mark.quick
@pytest.mark.parametrize(
    "levels", [np.uint8([0, 51, 255]), np.float32([0, 0.2, 1])], ids=["uint8", "float"]
)
def test_binarize_samples_each_grey_level(ppl, levels):
    draws = ppl.ebm.binarize(0, np.tile(levels, (10_000, 1)))
    assert isinstance(draws, ppl.array_type)
    assert set(np.unique(np.asarray(draws))) == {0, 1}
    assert_close(np.asarray(draws).mean(0), [0, 0.2, 1], tolerance=Z * 0.4 / 100)


@pytest.mark.parametrize("dtype", [np.uint8, bool, np.int64])
def test_binarize_keeps_data_that_are_already_binary(ppl, dtype):
    v, nothing = ppl.ebm.binarize(0, (ROWS.astype(dtype), None))
    np.testing.assert_array_equal(v, ROWS)
    assert nothing is None


@pytest.mark.parametrize("data", [ROWS * 255.0, ROWS * 16, ROWS - 0.5, np.where(ROWS, np.nan, 2.0)])
def test_binarize_refuses_any_other_range(ppl, data):
    with pytest.raises(ValueError, match="uint8 as 0 to 255.*range from"):
        ppl.ebm.binarize(0, data)
    with pytest.raises(ValueError, match="uint8 as 0 to 255.*range from"):
        ppl.ebm.fit(ppl.ebm.models.RBM(3, 2), data, preprocess=ppl.ebm.binarize)
