"""`aggregate(weights=)`, against numpy's weighted mean."""

import math

import numpy as np
import pytest
import torch

from otaflsim import InputError, make_link

SIZES = np.array([10, 200, 30, 5, 80, 40])


@pytest.fixture
def rows(updates):
    return updates(6).numpy()


@pytest.mark.parametrize(
    "table",
    [
        {"scheme": "ideal"},
        {"scheme": "analog", "sigma_g": 0, "channel": {"name": "nakagami", "sigma_h": 0}},
        {"scheme": "digital", "bits": 32, "threshold": 0},
    ],
)
@pytest.mark.parametrize("count", [None, 3])
def test_a_clean_link_gives_the_weighted_mean_of_those_chosen(table, count, rows):
    found = make_link(table).aggregate(rows, weights=SIZES, count=count)
    chosen = found.per_client["chosen"]
    assert chosen.sum() == (count or 6)
    np.testing.assert_allclose(found.estimate, np.average(rows, 0, SIZES * chosen), atol=1e-7)
    assert found.mse < 1e-14


def test_clients_apply_the_weights_and_pay_for_them(rows):
    link = make_link({"snr_db": 10})
    found = link.aggregate(rows, weights=SIZES)
    exact = np.average(rows, 0, SIZES)
    assert found.mse == pytest.approx(np.mean((found.estimate - exact) ** 2))
    assert found.nmse == pytest.approx(found.mse / np.mean(exact**2))
    by_hand = link.aggregate(rows * (SIZES / SIZES.mean())[:, None])
    np.testing.assert_allclose(found.estimate, by_hand.estimate)
    np.testing.assert_allclose(found.per_client["energy"], by_hand.per_client["energy"])


@pytest.mark.parametrize("compressor", [False, {"name": "top-k", "fraction": 1.0}])
def test_after_an_outage_the_mean_is_over_the_weight_that_arrived(rows, compressor):
    table = {"scheme": "digital", "bits": 32, "rate": 3, "snr_db": 10, "compressor": compressor}
    states = [{"w": row, "n": np.int64(100 * at)} for at, row in enumerate(rows)]
    found = make_link(table).aggregate(states, weights=SIZES)
    arrived = SIZES * found.per_client["sent"]
    assert 1 < np.count_nonzero(arrived) < 6
    np.testing.assert_allclose(found.estimate["w"], np.average(rows, 0, arrived), atol=1e-7)
    assert found.estimate["n"] == round(np.average(100 * np.arange(6), weights=arrived))
    error = found.estimate["w"] - np.average(rows, 0, SIZES)
    assert found.mse == pytest.approx(np.mean(error**2))


@pytest.mark.parametrize(
    "table",
    [
        {"scheme": "ideal", "compressor": "rand-k"},
        {"scheme": "digital", "bits": 32, "rate": 3, "snr_db": 10},
    ],
)
def test_error_feedback_owes_exactly_the_rest_of_the_weighted_means(table, rows):
    link = make_link(table | {"error_feedback": True})
    state, received, exact = link.start(), 0, 0
    for round in range(5):
        weights = np.roll(SIZES, round)
        found = link.aggregate(rows, round=round, state=state, weights=weights)
        state, received = found.state, received + found.estimate
        exact = exact + np.average(rows, 0, weights)
    owed = np.mean([own["error"].numpy() for own in state.clients.load(range(6))], 0)
    assert np.abs(owed).max() > 0.01
    np.testing.assert_allclose(received + owed, exact, atol=1e-6)


@pytest.mark.parametrize("scheme", ["cotaf", "inversion"])
def test_truncation_leaves_the_weighted_mean_unbiased(scheme, assert_mean):
    link, values = make_link({"scheme": scheme, "snr_db": 40}), np.arange(6.0)[:, None] ** 2
    found = [link.aggregate(values, round=round, weights=SIZES).estimate for round in range(300)]
    assert_mean(found, np.average(values[:, 0], weights=SIZES))


def test_a_scheduler_hears_the_weighted_norms():
    link = make_link({"scheme": "ideal", "scheduling": "best-norm"})
    found = link.aggregate([[3.0], [2.0], [1.0]], weights=[1, 1, 10], count=2)
    assert found.per_client["chosen"].tolist() == [True, False, True]
    assert found.estimate.item() == pytest.approx(13 / 11)


@pytest.mark.parametrize("scheme", ["cotaf", "digital", "obda"])
@pytest.mark.parametrize("count", [None, 2, 6])
def test_a_client_of_weight_zero_is_absent_and_equal_weights_change_nothing(scheme, count, rows):
    link, present = make_link({"scheme": scheme}), [0, 2, 3, 5]
    rows[1] = math.nan
    found = link.aggregate(rows, weights=[0.1, 0, 0.1, 0.1, 0, 0.1], count=count)
    without = link.aggregate(rows[present], clients=present, count=count and min(count, 4))
    assert np.array_equal(found.estimate, without.estimate)
    assert (found.mse, found.energy) == (without.mse, without.energy)
    assert not found.per_client["chosen"][[1, 4]].any()
    assert not found.per_client["energy"][[1, 4]].any()


def test_weighted_halves_do_not_overflow():
    rows = torch.tensor([[6e4, 1], [2e4, 2]], dtype=torch.float16)
    found = make_link({"scheme": "ideal"}).aggregate(rows, weights=torch.tensor([2, 1]))
    exact = np.average(rows.double(), 0, [2, 1])
    assert found.estimate.dtype == torch.float16
    assert found.estimate.tolist() == exact.astype("f2").tolist()
    assert found.mse == pytest.approx(np.mean((found.estimate.numpy() - exact) ** 2), rel=1e-2)


def test_gradients_reach_the_weights_even_where_they_are_equal():
    weights = torch.ones(2, requires_grad=True)
    rows = torch.tensor([[1.0], [5.0]])
    make_link({"scheme": "ideal"}).aggregate(rows, weights=weights).estimate.sum().backward()
    assert weights.grad.tolist() == [-1, 1]


@pytest.mark.parametrize(
    ("table", "weights", "message"),
    [
        ({}, [1, -1], r"weights\[1\]: is -1"),
        ({}, [math.nan, 1], r"weights\[0\]: is nan"),
        ({}, [1, math.inf], "finite"),
        ({}, [0, 0], "all are zero"),
        *(({}, bad, "2 real numbers") for bad in ([1], 3, ["1", "2"], [1j, 1], {0: 1, 1: 2})),
        ({"scheme": "obda"}, [1, 2], "weights: obda .*values"),
        ({"scheme": "fsk-vote"}, [1, 2], "a vote sends signs"),
    ],
)
def test_weights_that_cannot_be_honoured_are_refused(table, weights, message):
    with pytest.raises(InputError, match=message):
        make_link(table).aggregate(np.ones((2, 4)), weights=weights)
