"""Callbacks, and sweeps of a model and clients that are Python objects."""

import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import otaflsim
from otaflsim import InputError

pytestmark = pytest.mark.usefixtures("seeded_torch")


def assert_same(first, second):
    pd.testing.assert_frame_equal(*(t.drop(columns="train_seconds") for t in (first, second)))


def test_callbacks_see_each_row_and_its_model_and_change_nothing(tiny):
    rows, weights = [], []

    def meddle(row, model):
        rows.append(dict(row))
        weights.append(model[-1].weight.detach().clone())
        row["accuracy"] = 7
        model.double().eval()
        return "a logger's handle"

    result = otaflsim.run(tiny(), callbacks=[meddle])
    assert_same(result.metrics, otaflsim.run(tiny()).metrics)
    assert [row["accuracy"] for row in rows] == result.metrics.accuracy.tolist()
    assert weights[2].equal(otaflsim.run(tiny(rounds=4)).model[-1].weight)


@pytest.mark.parametrize("true", [True, np.True_, torch.tensor(True)])
def test_a_run_that_a_callback_stopped_can_go_on(tiny, tmp_path, true):
    stopped = otaflsim.run(tiny(), tmp_path, callbacks=[lambda row, _: row["round"] == 2 and true])
    assert stopped.metrics["round"].tolist() == [0, 2] and "callback" in stopped.message
    otaflsim.run(tiny(), tmp_path)
    assert_same(otaflsim.load(tmp_path).metrics, otaflsim.run(tiny()).metrics)


def test_a_failing_callback_loses_no_rounds(tiny, tmp_path):
    config = tiny(rounds=90, eval_every=1)
    with pytest.raises(ZeroDivisionError):
        otaflsim.run(config, tmp_path, callbacks=[lambda row, _: 1 / (row["round"] - 77)])
    assert pd.read_csv(tmp_path / "metrics.csv")["round"].max() == 77
    with pytest.raises(InputError, match=r"callbacks: .*functions"):
        otaflsim.run(config, callbacks=["print"])


@pytest.mark.parametrize("workers", [1, 2])
def test_a_sweep_of_given_objects_equals_its_runs(make_clients, tmp_path, workers):
    given = {"model": nn.Linear(4, 3), "clients": make_clients(count=4)}
    base = {"rounds": 2, "threads": 1, "device": "cpu", "data.new_clients": 1}
    config = base | {"sweep.link.snr_db": [0, 10]}
    rows = otaflsim.sweep(config, tmp_path, workers=workers, **given)
    for snr_db, own in rows.groupby("link.snr_db"):
        alone = otaflsim.run(base | {"link.snr_db": snr_db}, **given).metrics
        assert_same(own[alone.columns].reset_index(drop=True), alone)
    assert_same(otaflsim.sweep(tmp_path / "config.toml", tmp_path, **given), rows)
    with pytest.raises(InputError, match="from_python"):
        otaflsim.sweep(tmp_path / "config.toml", tmp_path / "other")
    with pytest.raises(InputError, match="different experiment"):
        otaflsim.sweep(config, tmp_path, **given | {"model": nn.Linear(4, 3)})


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"sweep.data.concentration": [1, 2]}, "data: this table is replaced"),
        ({"updates": {}, "sweep.seed": [0]}, "trains nothing"),
    ],
)
def test_keys_that_the_objects_replace_are_refused(make_clients, tmp_path, keys, cause):
    with pytest.raises(InputError, match=cause):
        otaflsim.sweep(keys, tmp_path, model=nn.Linear(4, 3), clients=make_clients())


def test_a_model_that_cannot_travel_is_named(make_clients, tmp_path):
    class Inner(nn.Linear):
        pass

    with pytest.raises(InputError, match="use workers=1"):
        otaflsim.sweep(
            {"sweep.seed": [0, 1]}, tmp_path, model=Inner(4, 3), clients=make_clients(), workers=2
        )


TEMPERATURE = [1.0]


class Forgetful(nn.Linear):
    def train(self, mode=True):
        super().train(mode)


def without_model(config):
    return {key: value for key, value in config.items() if not key.startswith("model")}


def test_a_model_whose_train_returns_nothing_is_refused(tiny):
    with pytest.raises(InputError, match="return self"):
        otaflsim.run(without_model(tiny()), model=Forgetful(6, 4))


class Tempered(nn.Module):
    def __init__(self, hooked=False):
        super().__init__()
        torch.manual_seed(1)
        self.dense, self.heat = nn.Linear(4, 3).double(), 1.0
        if hooked:
            self.register_forward_hook(lambda *_: None)

    def forward(self, x):
        return self.dense(x) / (self.heat * TEMPERATURE[0])


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("where", ["attribute", "global"])
def test_training_follows_a_setting_that_a_callback_changes(
    make_clients, exact, monkeypatch, hooked, where
):
    monkeypatch.setitem(globals(), "TEMPERATURE", [1.0])
    net, plain, clients = Tempered(hooked), Tempered(), make_clients()
    for heat in (1.0, 2.0, 3.0):
        plain.zero_grad()
        sum(nn.functional.cross_entropy(plain(x) / heat, y) for x, y, *_ in clients).backward()
        torch.optim.SGD(plain.parameters(), lr=0.5 / 3).step()

    def anneal(row, _):
        if where == "global":
            TEMPERATURE[0] = 1.0 + min(row["round"], 2)
        else:
            net.heat = 1.0 + row["round"]

    config = exact(beta=0.5, rounds=3) | {"eval_every": 1}
    found = otaflsim.run(config, None, net, clients, callbacks=[anneal]).model
    torch.testing.assert_close(found.state_dict(), plain.state_dict())


def test_a_run_whose_callback_changes_the_model_resumes_or_says_why_not(
    make_clients, exact, tmp_path
):
    def run(rounds, out, start=0):
        net, config = Tempered(), exact(rounds=rounds) | {"eval_every": 1}

        def anneal(row, _):
            net.heat = 1.0 + start + row["round"]

        return otaflsim.run(config, out, net, make_clients(), callbacks=[anneal]).metrics

    run(2, tmp_path)
    with pytest.raises(InputError, match=r"callbacks: .*do not repeat"):
        run(4, tmp_path, start=5)
    assert_same(run(4, tmp_path), run(4, None))


def test_a_callback_may_use_its_copy_and_keep_the_trained_weights(make_clients, exact):
    net, clients = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), make_clients()
    wanted = otaflsim.run(exact(rounds=2), None, net, clients).metrics

    def use(_, model):
        net.load_state_dict(model.state_dict())
        model.float().train()(clients[0][0].float()).sum().backward()

    assert_same(otaflsim.run(exact(rounds=2), None, net, clients, callbacks=[use]).metrics, wanted)


@pytest.mark.parametrize("validation", [0, 0.3])
def test_the_model_has_the_settings_with_which_it_was_scored(exact, tmp_path, validation):
    x = np.random.default_rng(0).normal(size=(200, 4))
    y = x[:, :3].argmax(1)
    np.savez(tmp_path / "a.npz", x_train=x[:150], y_train=y[:150], x_test=x[150:], y_test=y[150:])
    data = {"path": tmp_path / "a.npz", "clients": 1, "partition": "iid", "scaling": "none"}
    top = {"data": data | {"validation_fraction": validation}, "eval_every": 1}
    config, out, net = (
        exact("fedsgd", rounds=5, top=top, adapt_steps=0),
        tmp_path / "run",
        Tempered(),
    )

    def turn(row, _):
        net.heat = 2.0 if row["round"] < 4 else -1.0 * row["round"]

    result = otaflsim.run(config, out, net, callbacks=[turn])
    rows = result.metrics
    row = rows.loc[rows.accuracy_validation.idxmax()] if validation else rows.iloc[-1]
    assert row["round"] < 5 or not validation
    for model in result.model, otaflsim.load(out, model=result.model).model:
        loss = nn.functional.cross_entropy(model(torch.tensor(x[150:])), torch.tensor(y[150:]))
        assert loss.item() == pytest.approx(row.test_loss)
    with pytest.raises(InputError, match="model: callbacks changed"):
        otaflsim.load(out, model=net)


def test_a_model_whose_global_changed_after_its_row_is_withheld(make_clients, exact):
    scale, net = [1.0], nn.Linear(4, 3)
    net.register_forward_hook(lambda _layer, _x, y: y * scale[0])
    with pytest.warns(otaflsim.SimulationWarning, match="result.model is None"):
        double = [lambda *_: scale.insert(0, 2 * scale[0])]
        assert otaflsim.run(exact(), None, net, make_clients(), callbacks=double).model is None


def test_sigterm_saves_the_finished_rounds(tmp_path):
    script = """
import signal, sys, torch, otaflsim
x, y = torch.randn(8, 4), torch.arange(8) % 2
end = lambda row, _: row["round"] == 3 and signal.raise_signal(signal.SIGTERM)
config = {"rounds": 9, "eval_every": 3, "algorithm": {"name": "fedsgd"}}
otaflsim.run(config, sys.argv[1], torch.nn.Linear(4, 2), [(x, y, x, y)] * 2, callbacks=[end])
"""
    ended = subprocess.run([sys.executable, "-c", script, tmp_path], check=False)
    assert ended.returncode == -signal.SIGTERM
    assert pd.read_csv(tmp_path / "metrics.csv")["round"].tolist() == [0, 3]


def test_a_change_that_training_cannot_follow_is_refused(make_clients, exact):
    net = Tempered()
    for change, cause in (
        (lambda _, copy: setattr(copy, "heat", 2.0), "heat in its copy"),
        (lambda _, copy: copy.dense.bias.data.add_(1e-4), "bias in its copy"),
        (lambda _, copy: copy.requires_grad_(False), "requires_grad in its copy"),
        (lambda _, copy: prune.l1_unstructured(copy.dense, "weight", 0.5), "weight in its copy"),
        (lambda *_: net.dense.bias.data.add_(1), "weights of the module given"),
        (lambda *_: net.dense.bias.requires_grad_(False), "which weights train"),
    ):
        with pytest.raises(InputError, match=f"callbacks: .*{cause}"):
            otaflsim.run(exact(), None, net, make_clients(), callbacks=[change])
