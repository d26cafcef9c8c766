"""torch's process-wide switches and its count of GPUs, as a user or a machine may leave them."""

from operator import attrgetter

import pytest
import torch
from torch import nn

import otaflsim
from otaflsim.channels import backend
from otaflsim.core.devices import full_precision
from otaflsim.core.keys import Key
from otaflsim.experiments.hardware import Workers, choose_device, place
from otaflsim.learning.engine import Engine
from otaflsim.links import Uplink

OPERATIONS = ["cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv"]


def cuda_with(monkeypatch, *, devices, usable):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: devices)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: usable)


def test_gpus_behind_too_old_a_driver_are_left_alone(monkeypatch):
    def fail(*arguments):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    cuda_with(monkeypatch, devices=2, usable=False)
    monkeypatch.setattr(torch.cuda, "get_rng_state", fail)
    assert place(1, 3) == {"threads": 3} and choose_device("auto").type == "cpu"
    state = torch.get_rng_state()
    with backend.global_generators_kept():
        torch.rand(1)
    assert torch.equal(torch.get_rng_state(), state)


def test_gpus_are_dealt_in_turn(monkeypatch):
    cuda_with(monkeypatch, devices=2, usable=True)
    assert [place(rank, 1)["device"] for rank in range(3)] == ["cuda:0", "cuda:1", "cuda:0"]


def precisions():
    return [attrgetter(f"{name}.fp32_precision")(torch.backends) for name in OPERATIONS]


def switches():
    cudnn, found = torch.backends.cudnn, []
    for read in (torch.get_float32_matmul_precision, lambda: cudnn.allow_tf32):
        try:
            found.append(read())
        except RuntimeError:
            found.append("unreadable")
    return [*found, *precisions(), cudnn.enabled, cudnn.benchmark, cudnn.deterministic]


@pytest.fixture(
    params=[
        lambda: None,
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: torch.set_float32_matmul_precision("medium"),
    ],
    ids=["default", "all", "conv", "matmul", "allow_tf32", "medium"],
)
def users_choice(request):
    before = switches()
    with full_precision():  # to undo the choice
        torch.backends.fp32_precision = "none"
        torch.backends.cudnn.allow_tf32 = True
        torch.backends.cuda.matmul.fp32_precision = "none"
        torch.backends.mkldnn.matmul.fp32_precision = "none"
        assert switches() == before
        request.param()
        yield
    assert switches() == before


class Recurrent(nn.GRU):
    def forward(self, x):
        assert precisions() == ["ieee"] * len(OPERATIONS) and not torch.backends.cudnn.enabled
        return super().forward(x)[0]


def test_a_run_is_in_full_precision_and_the_users_choice_comes_back(users_choice):
    chosen, engine = switches(), Engine(Recurrent(2, 3))
    weights, buffers = engine.weights()[None], engine.buffers()[None]
    with Workers(1, side_by_side=False).torch_configured():
        engine.forward(
            weights, torch.ones(4, 2), [4], buffers=buffers, training=True, keys=[Key(0)]
        )
        assert switches()[2:] == [*["ieee"] * len(OPERATIONS), True, False, True]
        assert "unreadable" in chosen or switches()[:2] == ["highest", False]
    assert switches() == chosen


@pytest.mark.parametrize("kind", ["run", "link-only sweep"])
def test_a_links_sum_is_in_full_precision(kind, users_choice, tiny, tmp_path, monkeypatch):
    chosen, seen, add = switches(), set(), Uplink._take_turn

    def watched(uplink, clients, *arguments, **options):
        if len(clients) > 1:  # the check before a run sends from one client, and keeps nothing
            seen.update(precisions())
        return add(uplink, clients, *arguments, **options)

    monkeypatch.setattr(Uplink, "_take_turn", watched)
    if kind == "run":
        otaflsim.run(tiny(rounds=1))
    else:
        study = {"rounds": 2, "updates": {"clients": 3, "size": 8}, "sweep": {"seed": [0]}}
        otaflsim.sweep(study, tmp_path)
    assert seen == {"ieee"} and switches() == chosen
