"""An order of rows that the caller sets."""

import numpy as np
import pytest

from tests.checks import assert_close

ROWS = np.random.default_rng(0).normal(size=(7, 1))


def fitted(ppl, data=ROWS, **options):
    def model(v):
        loc = ppl.param("loc", ppl.array([0.5]))
        with ppl.ebm.data_plate(v):
            ppl.sample("v", ppl.dist.Normal(loc, 1.0).to_event(1), obs=v)

    options = {"num_epochs": 2, "batch_size": 2, "seed": 0, "progress_bar": False} | options
    return ppl.ebm.fit(model, data, optimizer=ppl.sgd(0.3), **options).params["loc"]


def by_hand(*orders):
    loc = 0.5
    for order in orders:
        for first in range(0, 7, 2):
            loc += 0.3 * (ROWS[order[first : first + 2]] - loc).sum() / 2
    return [loc]


@pytest.mark.quick
def test_rows_come_in_the_given_order_and_fewer_are_repeated(ppl):
    order = [3, 1, 6, 0, 2, 5, 4]
    assert_close(fitted(ppl, order=order), by_hand(order, order))
    growing = fitted(ppl, order=lambda epoch: np.array(order[: 2 * epoch + 1]))
    assert_close(growing, by_hand([3, 1, 6, 3, 1, 6, 3], [3, 1, 6, 0, 2, 3, 1]))


@pytest.mark.ci_host("pyro")
def test_a_checkpoint_goes_on_in_its_order_and_refuses_another(ppl, tmp_path):
    def stop(epoch, result):
        if epoch == 2:
            raise InterruptedError

    def order(epoch):
        return np.roll(np.arange(7), epoch)

    with pytest.raises(InterruptedError):
        fitted(ppl, order=order, checkpoint=tmp_path, callback=stop)
    with pytest.raises(ValueError, match="order of rows"):
        fitted(ppl, checkpoint=tmp_path)
    assert_close(fitted(ppl, order=order, checkpoint=tmp_path), by_hand(order(1), order(2)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"order": ROWS[:, 0] > 0}, "np.flatnonzero"),
        ({"order": [0, 7]}, "numbered from 0 to 6"),
        ({"order": lambda epoch: []}, r"order\(1\) must be"),
        ({"order": [0], "weights": np.ones(7)}, "can't go with weights"),
    ],
)
def test_a_bad_order_is_refused(on_pyro, options, message):
    with pytest.raises(ValueError, match=message):
        fitted(on_pyro, **options)
