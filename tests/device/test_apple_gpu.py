"""Apple's GPU is refused wherever it can come in. These tensors only claim to be on it."""

import pytest
import torch

import otaflsim
from otaflsim import InputError, make_link
from otaflsim.core.keys import Key


class OnApple(torch.Tensor):
    is_mps = True


ROWS = torch.ones(2, 6).as_subclass(OnApple)


def refused(name):
    return pytest.raises(InputError, match=f"^{name}: .*float64.*cpu")


@pytest.mark.parametrize("device", ["mps", "MPS:0"])
def test_as_a_runs_device(tiny, device):
    with refused("device"):
        otaflsim.run(tiny(device=device))


@pytest.mark.parametrize("updates", [ROWS, [{"weight": row} for row in ROWS]])
def test_as_updates(updates):
    with refused("updates"):
        make_link({"scheduling": "best-norm"}).aggregate(updates)


def test_as_a_chunk_of_an_uplink():
    uplink = make_link({}).open(Key(0), [0, 1], 6, round=0, population=2)
    with refused("updates"):
        uplink.add([0, 1], ROWS)


def test_as_a_model_or_as_clients():
    model, labels = torch.nn.Linear(6, 2), torch.arange(2)
    with refused("clients"):
        otaflsim.run({}, model=model, clients=[(ROWS, labels) * 2])
    model.weight = torch.nn.Parameter(ROWS)
    with refused("model"):
        otaflsim.run({}, model=model, clients=[(torch.ones(2, 6), labels) * 2])
