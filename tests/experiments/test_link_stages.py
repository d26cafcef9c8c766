"""Schedulers, compression and a link's state, in training and in link-only sweeps."""

import json
import math
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

import otaflsim
from otaflsim import InputError, SimulationWarning
from otaflsim.core.keys import Key
from otaflsim.experiments import tables
from otaflsim.experiments.link_study import Updates
from otaflsim.experiments.trainer import Trainer
from otaflsim.figures.labels import series_text
from otaflsim.learning.algorithms import ALGORITHMS
from otaflsim.learning.algorithms.fomaml import Fomaml

SMALL = {"local_steps": 1, "shots": 2, "warmup_rounds": 0, "test_chains": 1}
SMALL |= {"pretraining_rounds": 1, "global_layers": 1}
PLUG_INS = """
from typing import ClassVar
import torch
from pydantic import PrivateAttr
from otaflsim.links import Plan, Scheduler, Scheme

class OddRounds(Scheduler):
    def candidates(self, round, csi, state):
        return csi.ids if round.index % 2 else []

class Aligned(Scheme):
    def plan(self, csi):
        return Plan(csi.response[:, 0].sgn().conj(), 1 / len(csi.response))

class Caching(Aligned):
    _cache: dict = PrivateAttr(default_factory=dict)
    def plan(self, csi):
        self._cache.setdefault(len(csi.response), torch.ones(3))
        return super().plan(csi)

class InPrivate(Aligned):
    _queue: list = PrivateAttr(default_factory=lambda: [0])
    def plan(self, csi):
        self._queue[0] += 1
        return super().plan(csi)

class InClass(Aligned):
    queue: ClassVar[torch.Tensor] = torch.zeros(1)
    def plan(self, csi):
        self.queue.add_(1)
        return super().plan(csi)

QUEUES = {}
class InModule(Aligned):
    def plan(self, csi):
        QUEUES[0] = QUEUES.get(0, 0) + 1
        return super().plan(csi)

class Unseeded(Scheduler):
    def candidates(self, round, csi, state):
        return torch.randperm(len(csi.ids))[:2]

class Nobody(Scheduler):
    def candidates(self, round, csi, state):
        return []

class Dividing(Aligned):
    def plan(self, csi):
        return Plan(1, 1e38 * (csi.round == 2) + 1)
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(PLUG_INS)
    return lambda name: f"{tmp_path / 'own.py'}:{name}"


def weights(result):
    return parameters_to_vector(result.server_model.parameters())


def link_only(tmp_path, **keys):
    config = {"rounds": 40, "updates": {"clients": 6, "size": 64}} | keys
    return otaflsim.sweep(config, tmp_path / "out")


@pytest.mark.filterwarnings("ignore:.*no effect")
@pytest.mark.parametrize(
    "name", [name for name in ALGORITHMS.builtin if ALGORITHMS.resolve(name).uploads_add_up]
)
def test_every_algorithm_trains_under_compression_feedback_and_reports(tiny, name):
    fields = ALGORITHMS.resolve(name).model_fields
    algorithm = {"name": name} | {key: v for key, v in SMALL.items() if key in fields}
    normed = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 4))

    def trained(**link):
        link = {"scheme": "ideal", "scheduling": "best-norm", **link}
        keys = {"rounds": 3, "eval_every": 3, "clients_per_round": 2, "dtype": "float64"}
        config = tiny(algorithm=algorithm, link=link, **keys)
        if name != "fedbn":
            return otaflsim.run(config)
        return otaflsim.run({k: v for k, v in config.items() if "model" not in k}, model=normed)

    plain = trained()
    whole = trained(compressor={"name": "top-k", "fraction": 1}, error_feedback=True)
    torch.testing.assert_close(weights(whole), weights(plain))
    assert whole.metrics["accuracy"].equals(plain.metrics["accuracy"])
    part = trained(compressor={"name": "rand-k", "fraction": 0.5}, error_feedback=True)
    if ALGORITHMS.resolve(name).sends_over_link:
        assert 0.05 < part.metrics["nmse"].iloc[-1] < 10
        assert part.metrics["channel_uses"].iloc[-1] < plain.metrics["channel_uses"].iloc[-1]


def test_an_upload_that_is_its_own_feedback_is_neither_scaled_up_nor_remembered(tiny, tmp_path):
    def trained(out=None, **link):
        algorithm = {"name": "fedproto", "local_steps": 2}
        config = tiny(
            rounds=40, eval_every=40, algorithm=algorithm, link={"scheme": "ideal", **link}
        )
        return otaflsim.run(config, out).metrics.iloc[-1]

    sparse = trained(compressor="rand-k")
    assert sparse["nmse"] == pytest.approx(0.9, abs=0.1)  # 9 if it were scaled up
    assert sparse["accuracy"] > trained()["accuracy"] - 0.05
    assert trained(tmp_path, compressor="rand-k", error_feedback=True)["nmse"] == sparse["nmse"]
    assert not list(tmp_path.glob("private/link-*"))


def test_an_algorithm_sees_only_its_own_state(tiny, monkeypatch):
    seen = set()

    def noting(original):
        return lambda self, server, *rest: seen.update(server) or original(self, server, *rest)

    for method in ("local", "update", "predict", "report", "model"):
        monkeypatch.setattr(Fomaml, method, noting(getattr(Fomaml, method)))
    otaflsim.run(tiny())
    own = set(seen)
    link = {"scheme": "cotaf", "scheduling": "energy-queue", "error_feedback": True}
    otaflsim.run(tiny(link=link, clients_per_round=3))
    assert seen == own


def test_a_scheduler_that_picks_nobody_is_warned_about(tiny, own):
    with pytest.warns(SimulationWarning, match=r"link\.scheduling: .*nobody in any round") as said:
        otaflsim.run(tiny(link__scheduling=own("Nobody")))
    assert len(said) == 1


def test_a_plug_in_may_not_draw_from_a_global_generator_but_a_callback_may(tiny, own):
    def run(name):
        config = tiny(link__scheduling=own(name), eval_every=1)
        return otaflsim.run(config, callbacks=[lambda *_: torch.rand(2)])

    assert run("OddRounds").status == "done"
    with pytest.raises(InputError, match=r"link\.scheduling: .*global generator"):
        run("Unseeded")


def test_names_and_tables_on_one_axis_share_a_column_and_a_short_label(tmp_path, own):
    sweep = {"link.scheduling": ["uniform", {"name": own("OddRounds")}]}
    rows = link_only(tmp_path, sweep=sweep)
    assert [name for name in rows if name.startswith("link.")] == ["link.scheduling"]
    labels = [series_text(["link.scheduling"], [name], str) for name in rows["link.scheduling"]]
    assert labels == ["uniform", "own.py:OddRounds"]


def test_a_stage_spelt_twice_is_one_point(tmp_path):
    sweep = {"link.compressor": ["rand-k", {"name": "rand-k", "fraction": 0.1}]}
    with pytest.raises(InputError, match="twice"):
        link_only(tmp_path, sweep=sweep)


def test_a_projection_that_keeps_everything_is_maml(tiny):
    keys = {"algorithm": "maml", "dtype": "float64"}
    compressor = {"name": "projection", "fraction": 1, "measurements": 1}
    link = {"sigma_g": 0, "channel": "constant", "compressor": compressor, "error_feedback": True}
    found, wanted = (otaflsim.run(tiny(link=each, **keys)) for each in (link, "ideal"))
    torch.testing.assert_close(weights(found), weights(wanted), rtol=0, atol=1e-12)


def test_training_with_best_norm_and_feedback_follows_a_plain_loop():
    rng, model = np.random.default_rng(0), nn.Linear(3, 2, bias=False).double()
    xs = [torch.from_numpy(rng.normal(size=(5, 3)) * (1 + n / 9)) for n in range(4)]
    ys = [torch.from_numpy(rng.integers(2, size=5)) for _ in xs]
    link = {"scheme": "ideal", "scheduling": "best-norm", "error_feedback": True}
    link["compressor"] = {"name": "top-k", "fraction": 1 / 3}
    algorithm = {"name": "fedsgd", "batch_size": "full", "beta": 0.5}
    config = {"rounds": 8, "clients_per_round": 2, "dtype": "float64", "algorithm": algorithm}
    clients = [(x, y, x, y) for x, y in zip(xs, ys, strict=True)]
    result = otaflsim.run(config | {"link": link}, model=model, clients=clients)

    w, kept = model.weight.detach().flatten().requires_grad_(), torch.zeros(4, 6).double()
    for _ in range(8):
        losses = (nn.functional.cross_entropy(x @ w.view(2, 3).T, y) for x, y, *_ in clients)
        gradients = torch.stack([torch.autograd.grad(loss, w)[0] for loss in losses])
        chosen = gradients.norm(dim=1).topk(2).indices
        wanted = (gradients + kept)[chosen]
        sent = wanted * (wanted.abs() >= wanted.abs().topk(2).values[:, 1:] * (1 - 1e-9))
        kept[chosen] = wanted - sent
        w = w - 0.5 * sent.mean(0)
    torch.testing.assert_close(weights(result), w)


def test_a_round_with_nobody_leaves_the_model_and_the_mean_error_alone(tiny, own):
    config = tiny(rounds=4, eval_every=1, link__scheduling=own("OddRounds"))
    metrics = otaflsim.run(config).metrics
    assert metrics["participation"].tolist()[1:] == [0, 1, 0, 1]
    assert metrics["mse"].isna().tolist() == [True, True, False, True, False]
    assert metrics["channel_uses"].tolist() == [0, 0, 142, 142, 284]  # 46, and 16 for each rms
    idle, start = (otaflsim.run(config | {"rounds": rounds}) for rounds in (3, 2))
    assert torch.equal(weights(idle), weights(start))
    coarse = otaflsim.run(config | {"eval_every": 4}).metrics
    assert coarse["mse"].iloc[-1] == pytest.approx(metrics["mse"].mean())


def test_participation_is_logged_when_some_sit_out(tiny, tmp_path):
    config = tiny(rounds=4, eval_every=1, clients_per_round=2, link__scheduling="round-robin")
    metrics = otaflsim.run(config, tmp_path).metrics
    assert metrics["fairness"].tolist()[1:] == pytest.approx([1 / 3, 2 / 3, 1, 64 / 72])
    table = pd.read_csv(tmp_path / "participation.csv")
    assert table.to_dict("list") == {"client": list(range(6)), "rounds": [2, 2, 1, 1, 1, 1]}
    assert "fairness" not in otaflsim.run(tiny(rounds=1)).metrics


def test_the_clients_errors_take_at_most_two_files_each(tiny, tmp_path, monkeypatch):
    counts, step = [], Trainer.step

    def counting(*arguments):
        counts.append(len(list(tmp_path.glob("private/*"))))
        return step(*arguments)

    monkeypatch.setattr(Trainer, "step", counting)
    link = {"compressor": "rand-k", "error_feedback": True}
    otaflsim.run(tiny(rounds=12, eval_every=6, link=link), tmp_path)
    assert max(counts) == 12 and len(list(tmp_path.glob("private/*"))) == 6


@pytest.mark.parametrize(
    ("name", "what"), [("InPrivate", "_queue"), ("InClass", "its class"), ("InModule", "its class")]
)
def test_a_plug_in_that_changes_itself_is_refused(tiny, tmp_path, own, name, what):
    with pytest.raises(InputError, match=f"link: {name} changes {what}"):
        otaflsim.run(tiny(link__scheme=own(name)))
    with pytest.warns(SimulationWarning, match=f"failed: .*link: {name} changes {what}"):
        assert link_only(tmp_path, link={"scheme": own(name)})["status"].tolist() == ["failed"]


def test_a_plug_in_that_only_caches_is_not(tiny, own):
    assert otaflsim.run(tiny(link__scheme=own("Caching"))).status == "done"


def test_a_link_that_breaks_is_blamed_and_never_done(tiny, tmp_path, own):
    link = {"scheme": own("Dividing"), "snr_db": -100}
    with warnings.catch_warnings(action="ignore"):
        result, rows = otaflsim.run(tiny(link=link)), link_only(tmp_path, link=link)
    assert result.message.startswith("diverged in round ") and "link" in result.message
    assert "step sizes" not in result.message
    assert rows["status"].tolist() == ["diverged"] and math.isnan(rows["mse"][0])


@pytest.mark.parametrize("scale", [1e-44, 1e38])
def test_updates_beyond_their_type_are_refused(tmp_path, scale):
    np.save(tmp_path / "u.npy", np.full((2, 4), -scale))
    for updates in ({"scale": scale}, {"path": tmp_path / "u.npy"}):
        with pytest.raises(InputError, match=f'updates.{next(iter(updates))}: .*dtype = "float64"'):
            link_only(tmp_path, updates=updates)


def test_a_link_only_sweep_schedules_and_carries_its_state(tmp_path, own):
    names = ["uniform", "round-robin", {"name": "best-norm", "shortlist": 6}, "energy-queue"]
    sweep = {"link.scheduling": names}
    rows = link_only(
        tmp_path, rounds=30, clients_per_round=2, link={"scheme": "cotaf"}, sweep=sweep
    )
    assert rows["link.scheduling"].tolist() == [
        "uniform",
        "round-robin",
        "best-norm",
        "energy-queue",
    ]
    assert rows["fairness"][1:3].tolist() == pytest.approx([1, 1 / 3])
    assert rows["participation"][:3].tolist() == pytest.approx([1 / 3] * 3)
    assert rows["mse_predicted"].isna().all()

    link, state, energy = (
        otaflsim.make_link({"scheme": "cotaf", "scheduling": "energy-queue"}),
        None,
        0,
    )
    values = Updates(clients=6, size=64).values(Key(0).child("updates")).astype(np.float32)
    for round in range(30):
        reception = link.aggregate(values, round=round, count=2, state=state)
        state, energy = reception.state, energy + reception.energy
    assert rows["energy"][3] == pytest.approx(energy / 30)


def test_a_link_only_mean_leaves_out_the_errors_of_empty_rounds(tmp_path, own):
    row = link_only(tmp_path, link={"scheme": "ideal", "scheduling": own("OddRounds")}).iloc[0]
    assert (row["mse"], row["channel_uses"], row["participation"]) == (0, 16, 0.5)


def test_a_name_and_its_keys_can_both_be_swept_and_the_folder_reruns(tmp_path):
    sweep = {"link.compressor": ["rand-k", "top-k"], "link.compressor.fraction": [0.25, 0.5]}
    rows = link_only(tmp_path, link={"scheme": "ideal"}, sweep=sweep)
    assert rows["link.compressor"].tolist() == ["rand-k", "rand-k", "top-k", "top-k"]
    assert rows["nmse"][:2].tolist() == pytest.approx([3, 1], rel=0.2)
    again = otaflsim.sweep(tmp_path / "out" / "config.toml", tmp_path / "out", dry_run=True)
    assert sorted(again["point"]) == sorted(rows["point"]) and set(again["status"]) == {"done"}


def test_a_schedulers_spellings_are_one_experiment(tiny, tmp_path):
    for spelling in ("best-channel", {"name": "Best-Channel"}):
        link = {"scheme": "cotaf", "scheduling": spelling}
        otaflsim.run(tiny(rounds=1, clients_per_round=2, link=link), tmp_path)
    identity = json.loads((tmp_path / "manifest.json").read_text())["identity"]
    assert identity["link.scheduling"] == "best-channel"
    assert not [key for key in tables.read(tmp_path / "config.toml") if "compressor" in key]


def test_a_scheduler_with_nothing_to_choose_is_refused(tiny, tmp_path):
    with pytest.raises(InputError, match=r"link\.scheduling: every client"):
        otaflsim.run(tiny(rounds=1, link__scheduling="best-norm"))
    with pytest.raises(InputError, match=r"link\.scheduling: every client"):
        link_only(tmp_path, link={"scheduling": "round-robin"})


@pytest.mark.parametrize("compiled", [True, False])
def test_the_manifest_records_the_convolutions_route(tmp_path, compiled):
    x, y = torch.rand(8, 1, 16, 16), torch.arange(8) % 2
    config, clients = {"rounds": 1, "device": "cpu", "compiled": compiled}, [(x, y, x, y)] * 2

    def route(**changes):
        otaflsim.run(config | changes, tmp_path, clients=clients)
        return json.loads((tmp_path / "manifest.json").read_text())["convolution"]

    assert route() == ("compiled" if compiled else "torch")
    assert route(rounds=2, compiled=not compiled) == "both"
