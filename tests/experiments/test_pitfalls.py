"""Mistakes that are common in simulators of this field, each held off by a test.

These have theirs elsewhere:

- a value that is not finite: ``test_run.py``, ``test_divergence_names_the_round...``
- an episode larger than its client: ``test_metavers.py``, ``test_episodes_follow_the_rule...``
- a short prefix: ``test_impairments.py``, ``test_a_short_prefix_interferes_and_says_so``
- path loss: ``test_flat.py``, ``test_path_loss_follows_distance...``, and ``test_trace.py``,
  ``test_compensation_levels_clients_but_not_rounds``
"""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector

import otaflsim
from otaflsim import InputError, SimulationWarning
from otaflsim.core.keys import Key
from otaflsim.data import DataConfig, load
from otaflsim.experiments import hardware
from otaflsim.experiments.trainer import Trainer

EXACT = {"rounds": 1, "dtype": "float64", "device": "cpu", "link": {"scheme": "ideal"}}


def clients(sizes=(2, 5, 9)):
    generator = torch.Generator().manual_seed(0)

    def samples(count):
        x = torch.randn(count, 4, generator=generator, dtype=torch.float64)
        return x, torch.randint(3, (count,), generator=generator)

    return [(*samples(size), *samples(6)) for size in sizes]


def weights(model):
    return parameters_to_vector(model.parameters())


@pytest.mark.parametrize("concentration", [1e-6, 0.1])
def test_a_dirichlet_split_serves_thousands_of_clients_or_says_why_not(tmp_path, concentration):
    ids = np.arange(30_000)
    arrays = {"x_train": ids[:20_000, None], "x_test": ids[20_000:, None]}
    np.savez(tmp_path / "d.npz", y_train=ids[:20_000] % 10, y_test=ids[20_000:] % 10, **arrays)
    table = {"path": tmp_path / "d.npz", "concentration": concentration, "scaling": "none"}
    dealt = load(DataConfig.parse(table | {"clients": 5000}), Key(0))
    for part, expected in ((dealt.train, ids[:20_000]), (dealt.test, ids[20_000:])):
        assert len(part) == 5000 and min(map(len, part)) >= 1
        assert sorted(torch.cat([own.x for own in part]).flatten().tolist()) == expected.tolist()
    with pytest.raises(InputError, match=r"data\.clients: .*10,?001"):
        load(DataConfig.parse(table | {"clients": 10_001}), Key(0))


def test_clients_smaller_than_a_batch_train_on_what_they_have():
    model, data = nn.Linear(4, 3).double(), clients((1, 5, 9))
    config = EXACT | {"algorithm": {"name": "fedsgd", "beta": 1.0, "batch_size": 32}}
    result = otaflsim.run(config | {"chunk_size": 3}, model=model, clients=data)
    loss = sum(cross_entropy(model(x), y) for x, y, _, _ in data) / 3
    gradient = parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))
    torch.testing.assert_close(weights(result.model), weights(model) - gradient)
    assert result.metrics["loss"][1] == pytest.approx(loss.item())


@pytest.mark.parametrize("bias", [True, False], ids=["dense route", "general route"])
def test_one_clients_nan_stops_the_run_even_under_a_vote_that_would_hide_it(monkeypatch, bias):
    model, data, step = nn.Linear(4, 3, bias).double(), clients(), Trainer.step
    config = EXACT | {"link": {"scheme": "obda"}, "eval_every": 1}
    before = otaflsim.run(config | {"rounds": 2}, model=model, clients=data)

    def poisoned(trainer, state):
        if state.round == 2:
            trainer.task.train[0].x[0, 0] = torch.nan
            if trainer.dense:
                trainer.dense._work._train.x[0, 0] = torch.nan
        return step(trainer, state)

    monkeypatch.setattr(Trainer, "step", poisoned)
    with pytest.warns(SimulationWarning, match=r"diverged.* round 3.*client's update"):
        result = otaflsim.run(config | {"rounds": 5}, model=model, clients=data)
    assert result.status == "diverged" and result.metrics["loss"].equals(before.metrics["loss"])
    assert torch.equal(weights(result.model), weights(before.model))


@pytest.mark.parametrize(
    "algorithm", [{"name": "fedsgd", "optimizer": "adam"}, {"name": "fedopt", "local_steps": 1}]
)
def test_running_statistics_bypass_the_noise_and_the_servers_optimiser(algorithm):
    model, data = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)).double(), clients((7, 7, 7))
    config = EXACT | {"algorithm": algorithm, "link": {"sigma_g": 5.0}}
    norm = otaflsim.run(config, model=model, clients=data).model[0]
    alone = [copy.deepcopy(model[0]) for _ in data]
    for own, (x, *_) in zip(alone, data, strict=True):
        own(x)
    for name in ("running_mean", "running_var"):
        expected = torch.stack([own.get_buffer(name) for own in alone]).mean(0)
        torch.testing.assert_close(norm.get_buffer(name), expected)


@pytest.mark.parametrize("algorithm", ["fomaml", "metavers", "ditto"])
def test_test_data_decides_neither_the_adaptation_nor_the_chosen_round(
    tiny, blobs, tmp_path, algorithm
):
    arrays = dict(np.load(blobs))
    np.savez(tmp_path / "other.npz", **arrays | {"x_test": -arrays["x_test"]})
    config = tiny(algorithm__name=algorithm, data__validation_fraction=0.3, link__sigma_g=0.3)
    true, other = (otaflsim.run(config | {"data.path": p}) for p in (blobs, tmp_path / "other.npz"))
    assert not true.metrics["accuracy"].equals(other.metrics["accuracy"])
    assert true.metrics["accuracy_validation"].equals(other.metrics["accuracy_validation"])
    assert torch.equal(weights(true.model), weights(other.model))


def test_perfect_knowledge_is_of_the_taps_that_were_applied():
    table = {"sigma_g": 0, "channel": "tdl", "waveform": {"block": 128}, "interleave": False}
    reception = otaflsim.make_link(table).aggregate(np.ones((1, 256)), capture=True)
    signals = reception.signals
    # What the samples really went through, with no use of the taps that the link reports.
    sent, heard = (
        signals.frame.demodulate(torch.from_numpy(s[0])) for s in (signals.tx, signals.rx)
    )
    response = (heard / sent)[0].numpy()
    assert np.angle(response).std() > 0.1
    np.testing.assert_allclose(reception.estimate, np.abs(response).repeat(2), atol=1e-9)


def test_threads_never_outnumber_the_cores(tiny, monkeypatch):
    monkeypatch.setattr(hardware, "cores", lambda: 1)
    with pytest.raises(InputError, match=r"threads: .*1 cores"):
        otaflsim.run(tiny(threads=2))

    class Counting(nn.Linear):
        def forward(self, x):
            if self.training:
                seen.add(torch.get_num_threads())
            return super().forward(x)

    seen, before = set(), torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        # The model's checks come before the run sets its threads.
        start = [lambda row, _: seen.clear() if row["round"] == 0 else None]
        otaflsim.run(EXACT, model=Counting(4, 3), clients=clients(), callbacks=start)
    finally:
        torch.set_num_threads(before)
    assert seen == {1}
