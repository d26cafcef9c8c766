"""Several steps, schedules and held-out clients, against plain autograd."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.func import functional_call

import otaflsim
from otaflsim import InputError, SimulationWarning
from otaflsim.learning.algorithms import ALGORITHMS
from otaflsim.learning.algorithms.fedsgd import FedSgd

pytestmark = pytest.mark.usefixtures("seeded_torch")


@pytest.fixture
def net(seeded_torch):
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double()


def loss(net, weights, x, y):
    return nn.functional.cross_entropy(functional_call(net, weights, x), y)


def step(weights, value, size, wrt=None):
    slopes = torch.autograd.grad(value, list((wrt or weights).values()), create_graph=True)
    return {k: w - size * g for (k, w), g in zip(weights.items(), slopes, strict=True)}


def adapted(net, weights, x, y, alpha, steps):
    for _ in range(steps):
        weights = step(weights, loss(net, weights, x, y), alpha)
    return weights


@pytest.mark.parametrize("name", ["maml", "fomaml"])
@pytest.mark.parametrize(("inner", "local"), [(3, 1), (1, 3), (2, 2)])
def test_several_steps_equal_naive_autograd(make_clients, exact, net, name, inner, local):
    clients, ends = make_clients(), []
    for x, y, *_ in clients:
        weights = dict(net.named_parameters())
        for _ in range(local):
            after = adapted(net, weights, x, y, 0.3, inner)
            weights = step(weights, loss(net, after, x, y), 0.2, None if name == "maml" else after)
        ends.append(weights)
    config = exact(name, alpha=0.3, beta=0.2, inner_steps=inner, local_steps=local)
    found = otaflsim.run(config, model=net, clients=clients).model.state_dict()
    expected = {k: sum(end[k] for end in ends) / 3 for k in found}
    torch.testing.assert_close(dict(found), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ({"name": "inverse-time", "rounds": 2}, [1, 2 / 3, 1 / 2]),
        ({"name": "step", "rounds": 2, "gamma": 0.1}, [1, 1, 0.1]),
        ({"name": "cosine", "rounds": 2, "floor": 0.2}, [1, 0.6, 0.2]),
    ],
)
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("fedsgd", {"beta": 0.5}),
        ("fedavg", {"learning_rate": 0.5, "local_steps": 1, "momentum": 0}),
    ],
)
def test_a_schedule_scales_each_step(make_clients, exact, net, schedule, factors, name, keys):
    clients, weights = make_clients(count=1), dict(net.named_parameters())
    for factor in factors:
        weights = adapted(net, weights, *clients[0][:2], 0.5 * factor, 1)
    config = exact(name, rounds=3, schedule=schedule, **keys)
    found = otaflsim.run(config, model=net, clients=clients).model.state_dict()
    torch.testing.assert_close(dict(found), weights, rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", ["fomaml", "fedsgd", "per-fedavg"])
def test_scores_of_old_and_new_clients_equal_a_plain_loop(make_clients, exact, net, name):
    clients = make_clients(count=14)
    config = exact(name, alpha=0.4, adapt_steps=3, top={"data.new_clients": 2})
    result = otaflsim.run(config, model=net, clients=clients)
    shared, hits, losses = dict(result.model.named_parameters()), [], []
    for x, y, x_test, y_test in clients:
        own = adapted(net, shared, x, y, 0.4, 3)
        hits.append((functional_call(net, own, x_test).argmax(1) == y_test).double().numpy())
        losses.append(loss(net, own, x_test, y_test).item())
    each, last = [own.mean() for own in hits], result.metrics.iloc[-1]
    expected = {
        "accuracy_mean": np.mean(each[:12]),
        "accuracy_pooled": np.concatenate(hits[:12]).mean(),
        "accuracy_worst_decile": np.mean(sorted(each[:12])[:2]),
        "accuracy_new": np.mean(each[12:]),
        "test_loss": np.mean(losses[:12]),
        "test_loss_new": np.mean(losses[12:]),
    }
    assert last[list(expected)].to_dict() == pytest.approx(expected)
    assert last.accuracy == last["accuracy_mean"]


def test_adaptation_sees_only_so_many_samples_and_more_only_add(make_clients, exact, net):
    def used(count):
        config = exact(alpha=0.5, adapt_samples=count, top={"data.new_clients": 1})

        def score(clients):
            return otaflsim.run(config, model=net, clients=clients).metrics.test_loss_new[0]

        old, (x, y, *test) = make_clients(count=2)
        usual = score([old, (x, y, *test)])
        moved = (x.index_fill(0, torch.tensor(row), 9.0) for row in range(len(x)))
        return {row for row, x in enumerate(moved) if score([old, (x, y, *test)]) != usual}

    few, more = used(2), used(5)
    assert (len(few), len(more)) == (2, 5) and few < more


@pytest.mark.parametrize("name", ALGORITHMS.builtin)
def test_held_out_data_reaches_no_training_scaling_or_selection(tmp_path, suited, name):
    rng = np.random.default_rng(0)
    y, client = np.arange(180) % 3, np.arange(180) // 36
    x = rng.normal(size=(180, 4)) + np.eye(3, 4)[y]

    base, model = suited(name)

    def run(x, y, out):
        np.savez(tmp_path / f"{out}.npz", x=x, y=y, client=client)
        data = {"path": tmp_path / f"{out}.npz", "partition": "natural", "new_clients": 2}
        config = {"data": data | {"validation_fraction": 0.2}, "rounds": 2, "eval_every": 1}
        return otaflsim.run(base | config, tmp_path / out if out == "a" else None, model)

    if name == "pfedhn":
        with pytest.raises(InputError, match=r"data\.new_clients: pfedhn"):
            run(x, y, "a")
        return
    first = run(x, y, "a")
    new = pd.read_json(tmp_path / "a" / "model.json", typ="series")["encoding"]["new_clients"]
    held = np.isin(client, list(map(int, new)))
    second = run(np.where(held[:, None], 5 - 3 * x, x), np.where(held, rng.permutation(y), y), "b")
    assert held.sum() == 72
    torch.testing.assert_close(
        *(r.server_model.state_dict() for r in (first, second)), rtol=0, atol=0
    )
    old = [c for c in first.metrics if not c.endswith("_new") and c != "train_seconds"]
    pd.testing.assert_frame_equal(first.metrics[old], second.metrics[old], check_exact=True)
    assert (first.metrics.test_loss_new != second.metrics.test_loss_new)[1:].all()


def test_a_plug_in_that_knows_only_its_own_clients_is_refused(make_clients):
    class Tabled(FedSgd):
        def start(self, task):
            return super().start(task) | {"gains": torch.ones(len(task.train), 1)}

        def broadcast(self, server, task, clients):
            return server["weights"] * server["gains"][list(clients)]

    config = otaflsim.Config(algorithm=Tabled(), data={"new_clients": 1})
    with pytest.raises(InputError, match=r"data\.new_clients: .*IndexError"):
        otaflsim.run(config, model=nn.Linear(4, 3), clients=make_clients())


def test_a_schedule_that_never_acts_is_named(make_clients, exact, net):
    with pytest.warns(SimulationWarning, match=r"algorithm\.schedule.*no effect"):
        otaflsim.run(exact("fomaml", rounds=2, schedule="step"), model=net, clients=make_clients())
