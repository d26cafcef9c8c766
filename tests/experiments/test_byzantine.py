"""Attackers and groups in a run."""

import pytest
import torch

import otaflsim
from otaflsim.core.errors import InputError
from otaflsim.experiments.experiment import Experiment
from otaflsim.links import DataAttack

FEDSGD = {"name": "fedsgd", "batch_size": "full", "beta": 0.5}


def blobs(count=12, flipped=0):
    generator, clients = torch.Generator().manual_seed(0), []
    for client in range(count):
        y = torch.arange(60) % 3
        x = 3 * torch.eye(3)[y] + torch.randn(60, 3, generator=generator)
        clients.append((x[:30], 2 - y[:30] if client < flipped else y[:30], x[30:], y[30:]))
    return clients


def config(link, **keys):
    base = {"rounds": 15, "eval_every": 15, "threads": 1, "algorithm": FEDSGD, "link": link}
    return base | {"model": {"name": "mlp", "hidden": [4]}} | keys


def test_flipping_labels_equals_training_on_flipped_data(tmp_path):
    attack = {"scheme": "ideal", "attack": {"name": "label-flip", "clients": 5}}
    cases = {"attack": (attack, 0), "by hand": ("ideal", 5), "clean": ("ideal", 0)}
    weights = {}
    for name, (link, flipped) in cases.items():
        otaflsim.run(config(link, rounds=3), tmp_path / name, clients=blobs(flipped=flipped))
        weights[name] = torch.cat(
            [p.flatten() for p in otaflsim.load(tmp_path / name).model.parameters()]
        )
    torch.testing.assert_close(weights["attack"], weights["by hand"])
    assert not torch.allclose(weights["attack"], weights["clean"], atol=1e-2)


def test_groups_save_a_run_that_one_loud_attacker_ruins(tmp_path):
    link = {"scheme": "cotaf", "attack": {"name": "inner-product", "factor": 12}}
    link["waveform"] = {"block": 1024}
    ruined, saved = (
        otaflsim.run(config(link | keys), tmp_path / str(n), clients=blobs()).metrics.iloc[-1]
        for n, keys in enumerate([{}, {"groups": {"count": 4}}])
    )
    assert ruined["accuracy_unadapted"] < 0.6 < 0.9 < saved["accuracy_unadapted"]
    assert saved["airtime_seconds"] > 3 * ruined["airtime_seconds"]


class Mislabelling(DataAttack):
    def poison(self, x, y, classes):
        return x, y + 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (config({"attack": "label-flip"}, objective="regression"), "label-flip needs classes"),
        (config({"attack": Mislabelling()}), "poison .*labels.* 0 to 2"),
        (config({"attack": {"clients": 12}}), "leave nobody honest"),
        (config({"groups": {}}, clients_per_round=5), "groups.count: 8 .*clients"),
        (config({"scheme": "ideal", "groups": {}}, algorithm="pfedhn"), "remove the groups"),
    ],
)
def test_refusals_come_before_any_training(keys, message):
    with pytest.raises(InputError, match=message):
        Experiment.prepare(otaflsim.Config.parse(keys), clients=blobs())
