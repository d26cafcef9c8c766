"""`aggregate` on state dicts and lists of layers."""

import math
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

from otaflsim import InputError, SimulationWarning, make_link

IDEAL = {"scheme": "ideal"}
NOISY = {"scheme": "cotaf", "snr_db": 10}


@pytest.fixture
def models():
    """Three networks, whose batch norms have seen 1, 2 and 7 batches."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        made = [nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)) for _ in range(3)]
        for model, batches in zip(made, (1, 2, 7), strict=True):
            for _ in range(batches):
                model(torch.randn(5, 3))
    return made


def flat(entries):
    return torch.cat([entry.flatten() for entry in entries if entry.is_floating_point()])


def test_state_dicts_are_sent_as_their_rows_and_can_be_loaded(models):
    link, states = make_link(NOISY), [model.state_dict() for model in models]
    rows = torch.stack([flat(state.values()) for state in states])
    found, plain = link.aggregate(states, seed=3), link.aggregate(rows, seed=3)
    assert torch.equal(flat(found.estimate.values()), plain.estimate)
    assert (found.mse, found.nmse) == (plain.mse, plain.nmse)
    assert link.predicted_mse(states) == link.predicted_mse(rows)
    assert isinstance(found.estimate, OrderedDict)
    layout = [[(k, v.shape, v.dtype) for k, v in s.items()] for s in (found.estimate, states[0])]
    assert layout[0] == layout[1]
    models[0].load_state_dict(found.estimate)


@pytest.mark.parametrize(("weights", "mean"), [(None, 3), ([1, 1, 8], 6), ([1, 1, 0], 2)])
def test_counters_arrive_exactly_and_are_rounded(models, weights, mean):
    states = [model.state_dict() for model in models]
    found = make_link(NOISY | {"snr_db": -20}).aggregate(states, weights=weights)
    assert found.estimate["1.num_batches_tracked"].item() == mean


def test_integers_are_charged_keep_all_their_bits_and_are_in_no_error():
    link = make_link({"scheme": "digital", "rate": 2, "snr_db": 60})
    bare = [{"w": np.arange(4.0) * client} for client in (1, 2, 3)]
    more = [
        own | {"n": np.int64(2**60 + 1), "on": np.array([True, row > 0, row > 1])}
        for row, own in enumerate(bare)
    ]
    plain, found = link.aggregate(bare), link.aggregate(more)
    assert found.estimate["n"].item() == 2**60 + 1
    assert found.estimate["on"].tolist() == [True, True, False]
    assert found.channel_uses - plain.channel_uses == 3 * 4 * 32 / 2
    assert found.mse == plain.mse


@pytest.mark.parametrize("kind", [list, tuple])
def test_numpy_layers_of_mixed_types_come_back_as_they_were(kind):
    rng = np.random.default_rng(0)

    def layers():
        pair = rng.normal(size=(2, 3))
        return kind(
            [
                rng.normal(size=3).astype("f2"),
                (pair[0] + 1j * pair[1]).astype("c8"),
                rng.normal(size=(2, 3)).T[::-1],
                np.zeros((0, 2), "f4"),
                np.float32(rng.normal()),
            ]
        )

    updates, weights = [layers() for _ in range(4)], [1, 2, 3, 4]
    found = make_link(IDEAL).aggregate(updates, weights=weights)
    assert type(found.estimate) is kind
    assert isinstance(found.per_client["energy"], np.ndarray)
    squares = 0.0
    for entry, given in zip(found.estimate, zip(*updates, strict=True), strict=True):
        exact = np.tensordot(np.array(weights) / 10, np.array(given, complex), 1)
        assert (entry.shape, entry.dtype) == (given[0].shape, given[0].dtype)
        np.testing.assert_allclose(entry, exact, rtol=np.finfo(entry.dtype).eps * 4)
        squares += np.sum(np.abs(entry - exact) ** 2)
    assert found.mse == pytest.approx(squares / (3 + 6 + 6 + 1), rel=1e-6)


def test_entries_are_matched_by_name_and_pass_gradients():
    one = {"a": torch.ones(2, requires_grad=True), "b": torch.tensor([2j]).conj()}
    other = {"b": torch.tensor([4j]), "a": torch.zeros(2)}
    estimate = make_link(IDEAL).aggregate([one, other], weights=[3, 1]).estimate
    assert estimate["a"].tolist() == [0.75, 0.75]
    assert estimate["b"].tolist() == [-0.5j]
    estimate["a"].sum().backward()
    assert one["a"].grad.tolist() == [0.75, 0.75]
    with pytest.raises(InputError, match="another order"):
        make_link({"compressor": "rand-k", "error_feedback": True}).aggregate([one, other])


def test_entries_return_to_their_devices(cuda):
    own = {"a": torch.ones(2, device=cuda), "b": torch.ones(2), "n": torch.tensor(1, device=cuda)}
    estimate = make_link(IDEAL).aggregate([own, own], weights=[1, 2]).estimate
    assert [entry.device for entry in estimate.values()] == [e.device for e in own.values()]


def test_an_entry_that_overflows_its_own_type_warns():
    updates = [[np.full(40, 6e4, "f2"), np.ones(1)]] * 2
    with pytest.warns(SimulationWarning, match="not finite"):
        found = make_link(NOISY | {"snr_db": -10}).aggregate(updates)
    assert not math.isfinite(found.mse)


def test_a_round_in_which_nothing_arrives_gives_zeros(models):
    link = make_link({"scheme": "digital", "rate": 50, "snr_db": 0})
    found = link.aggregate([model.state_dict() for model in models], weights=[1, 2, 3])
    assert not any(entry.any() for entry in found.estimate.values())
    assert found.nmse == pytest.approx(1)


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        list,
        lambda rows: list(torch.from_numpy(rows)),
        lambda rows: [list(row) for row in rows],
        lambda rows: [list(row) for row in torch.from_numpy(rows)],
    ],
)
def test_lists_of_numbers_and_of_vectors_are_still_rows(form, updates):
    link, rows = make_link(NOISY), updates().numpy()
    estimate = link.aggregate(form(rows)).estimate
    assert isinstance(estimate, np.ndarray)
    assert np.array_equal(estimate, link.aggregate(rows).estimate)


ONES = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([{"a": ONES}, {"b": ONES}], r"updates\[1\]: lacks the entry 'a'"),
        ([[ONES], [ONES, ONES]], r"updates\[0\]: lacks the entry 1"),
        ([{"a": ONES}, {"a": ONES.T}], r"\['a'\]: is torch.float32 \[3, 2\]"),
        ([[ONES], [ONES.double()]], "float64"),
        ([[ONES], [ONES.numpy()]], "same shapes, types and devices"),
        ([[ONES], [ONES.to("meta")]], "on meta"),
        ([{"a": ONES}, [ONES]], "is a list"),
        ([ONES, [ONES]], "is a Tensor"),
        ([{"a": ONES, "extra": {}}], r"\['extra'\]: is a dict"),
        ([[ONES, np.array(["x"])]], "an array of <U1"),
        ([[ONES.to_sparse()]], "sparse"),
        ([{"n": ONES.long()}], "no floating-point entry"),
        ([{}, {}], "no floating-point entry"),
        ({"a": ONES}, "updates: .*dict.*array"),
        ([ONES, ONES[0]], "updates: .*list .*array"),
    ],
)
def test_updates_that_do_not_match_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        make_link(IDEAL).aggregate(given)
