"""The benchmark's rivals must compute what otaflsim does, or the ratios mean nothing."""

import copy
import importlib
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

import otaflsim
from otaflsim.core.keys import Key


@pytest.fixture
def part(monkeypatch):
    """Imports a module of the benchmarks, which are not installed."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    return lambda name: importlib.import_module(f"benchmarks.{name}")


@pytest.mark.parametrize(
    ("name", "norm", "objective"),
    [("fomaml", "batch", "classification"), ("maml", "group", "regression")],
)
def test_the_plain_loop_trains_and_evaluates_as_otaflsim_does(part, name, norm, objective):
    plain, generator = part("plain"), torch.Generator().manual_seed(0)

    def samples(size):
        x = torch.randn(size, 1, 16, 16, generator=generator).double()
        return x, x[:, 0, 0, :4] if objective == "regression" else torch.arange(size) % 4

    train, test = ([samples(size) for size in sizes] for sizes in ((5, 12, 30), (20, 9, 14)))
    config = {"rounds": 2, "algorithm": name, "link.scheme": "ideal", "dtype": "float64"}
    model = otaflsim.Config.parse({"model": {"norm": norm}}).model
    model = model.initialise((1, 16, 16), 4, Key(0)).double()
    clients = [(*a, *b) for a, b in zip(train, test, strict=True)]
    ours = otaflsim.run(config | {"objective": objective}, model=model, clients=clients)

    loop = plain.Loop(plain.channels_last(model), train, second_order=name == "maml", fading=False)
    final = loop.run(test, rounds=2)
    for key, value in loop.model.state_dict().items():
        if value.is_floating_point():
            torch.testing.assert_close(value, ours.model.state_dict()[key])
    score = "test_nmse" if objective == "regression" else "accuracy"
    scores = ours.metrics.iloc[-1][[f"{score}_unadapted", score]].tolist()
    assert [loop.evaluate(test)[0], final] == pytest.approx(scores)


@pytest.mark.parametrize("link", [{}, {"sigma_g": 0.1}])
def test_the_plain_loop_has_the_links_fading_and_noise(part, link):
    """With inputs of zero, most weights have no gradient, and their steps are the noise alone."""
    plain, rounds = part("plain"), 300
    clients = [(torch.zeros(2, 20), torch.full((2, 1), target)) for target in (3.0, -1.0)]
    model = nn.Linear(20, 1)

    def step(clients, **settings):
        loop = plain.Loop(copy.deepcopy(model), clients, beta=1, **settings)
        loop.step()
        return (parameters_to_vector(model.parameters()) - parameters_to_vector(loop.weights)).data

    with torch.random.fork_rng():
        torch.manual_seed(0)
        model.reset_parameters()
        updates = torch.stack([step([client], fading=False) for client in clients])
        theirs = (
            torch.stack([step(clients, **link) for _ in range(rounds)]) - updates.mean(0)
        ) ** 2
    radio = otaflsim.make_link(link)
    results = (radio.aggregate(updates, round=round).estimate for round in range(rounds))
    ours = (torch.stack(list(results)) - updates.mean(0)) ** 2
    for entries in (slice(0, 20), slice(20, 21)):
        a, b = (errors[:, entries].mean(1) for errors in (theirs, ours))
        error = float((a.var() + b.var()) / rounds) ** 0.5
        assert float(a.mean()) == pytest.approx(float(b.mean()), abs=4 * error)
        assert error < 0.15 * float(b.mean())


def test_a_studys_plain_loops_start_where_its_points_do(part, tmp_path):
    """With steps of zero, the score depends on the clients and the initial weights alone."""
    config = {"model": {"name": "mlp", "hidden": [4]}, "data": {"clients": 5}}
    config["sweep"] = {"seed": [1, 2], "algorithm.beta": [0.0]}
    ours, (loops,) = part("studies").Training("", 1, config).works()
    with torch.random.fork_rng():
        assert loops(1, "cpu", tmp_path) == pytest.approx(ours(1, "cpu", tmp_path), abs=1e-6)


def test_a_missing_release_is_named_with_the_remedy(part, tmp_path):
    with pytest.raises(SystemExit, match=r"no commit 0000000 .*--no-release"):
        part("studies").unpack("0000000", tmp_path)


@pytest.mark.parametrize("case", range(6))
def test_the_numpy_scripts_have_the_links_mean_error(case, part):
    link_sweeps = part("link_sweeps")
    script, link, size, _ = list(link_sweeps.CASES.values())[case]
    x = 1 + np.random.default_rng(0).normal(size=(link_sweeps.CLIENTS, size))
    theirs = script(x, 2000, np.random.default_rng(1))
    ours = otaflsim.make_link(link).simulate(x, rounds=2000)["mse"]
    error = np.hypot(theirs.std() / 2000**0.5, ours.sem())
    assert ours.mean() == pytest.approx(theirs.mean(), abs=4 * error)
    assert error < 0.05 * theirs.mean()
