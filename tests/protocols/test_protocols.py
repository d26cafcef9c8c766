"""What holds under every protocol: its limits, resuming, every algorithm, and bad input."""

import shutil
from pathlib import Path

import pytest
import torch
from pandas.testing import assert_frame_equal
from torch.testing import assert_close

import otaflsim
from otaflsim import InputError
from otaflsim.experiments.store.checkpoint import Checkpoint
from otaflsim.learning.algorithms import ALGORITHMS
from otaflsim.protocols import Protocol

PERIODIC = f"{Path(__file__).parents[2] / 'learning' / 'custom_protocol.py'}:Periodic"
UNEQUAL = {"clock_hz": [3e8, 3e9], "jitter": 0.5}
PROTOCOLS = {
    "deadline": {"deadline_seconds": 0.4, "first": 4},
    "buffered": {"name": "buffered", "size": 2},
    "hierarchical": {"name": "hierarchical", "cells": 2, "edge_rounds": 2, "first": 2},
    "plug-in": {"name": PERIODIC, "period_seconds": 0.15, "patience": 2},
}
DITTO = {"name": "ditto", "local_steps": 2, "batch_size": 8}


def scores(result):
    return result.metrics.drop(columns="train_seconds")


@pytest.mark.parametrize("algorithm", [{"name": "fomaml"}, DITTO])
@pytest.mark.parametrize("count", [6, 3])
def test_each_limit_is_the_plain_run(tiny, algorithm, count):
    config = tiny(algorithm=algorithm, clients_per_round=count, link__snr_db=5)
    plain = scores(otaflsim.run(config))
    for protocol in (
        {"deadline_seconds": 1e6},
        {"first": count},
        {"name": "buffered", "size": count},
        {"name": "hierarchical", "cells": 1},
    ):
        timed = otaflsim.run(config | {"devices": UNEQUAL, "protocol": protocol})
        assert_frame_equal(scores(timed)[plain.columns], plain, check_exact=True)


@pytest.mark.parametrize("name", PROTOCOLS)
def test_a_run_killed_after_any_round_resumes_exactly_and_at_any_chunk_size(tiny, tmp_path, name):
    link = {"snr_db": 10, "compressor": "rand-k", "error_feedback": True, "scheme": "cotaf"}
    config = tiny(algorithm=DITTO, link=link, clients_per_round=6, dtype="float64", rounds=8)
    config |= {"devices": UNEQUAL | {"battery_joules": 1.0}, "protocol": PROTOCOLS[name]}
    whole, copies = tmp_path / "whole", []

    def kill(row, model):  # the folder now has the last checkpoint, and later rounds' files
        if row["round"] >= 4:
            copies.append(shutil.copytree(whole, tmp_path / str(row["round"])))

    unbroken = scores(otaflsim.run(config, out=whole, callbacks=[kill]))
    states = [
        Checkpoint.load(c / "checkpoint.safetensors", torch.device("cpu")).state for c in copies
    ]
    assert all(0 < state.round < 8 for state in states)
    assert any(state.jobs for state in states) == (name in ("buffered", "plug-in"))
    for copy in copies[:-1]:
        assert_frame_equal(scores(otaflsim.run(config, out=copy)), unbroken, check_exact=True)
    chunked = otaflsim.run(config | {"chunk_size": 1}, out=copies[-1])
    assert_frame_equal(scores(chunked), unbroken, rtol=1e-9)


@pytest.mark.parametrize("protocol", ["deadline", "buffered", "hierarchical"])
@pytest.mark.parametrize("name", ALGORITHMS.builtin)
def test_every_algorithm_trains_under_each_protocol_or_is_refused(tiny, name, protocol):
    fields = ALGORITHMS.resolve(name).model_fields
    short = {"local_steps": 2, "pretraining_rounds": 1, "global_layers": 1, "head_steps": 2}
    short |= {"chains": 2, "test_chains": 2, "shots": 3, "queries": 3, "width": 4}
    algorithm = {"name": name} | {key: value for key, value in short.items() if key in fields}
    config = tiny(algorithm=algorithm, rounds=3, eval_every=3, clients_per_round=6, devices=UNEQUAL)
    config |= {
        "protocol": PROTOCOLS[protocol] | {"deadline_seconds": 1e3}
        if protocol == "deadline"
        else PROTOCOLS[protocol]
    }
    config |= {"link.scheme": "digital"} if name == "pfedhn" else {}
    if name == "fedbn":
        config = {k: v for k, v in config.items() if not k.startswith("model.")}
        config["from_python"] = ["model"]
    layers = torch.nn.Linear(6, 5), torch.nn.BatchNorm1d(5), torch.nn.Linear(5, 4)
    model = torch.nn.Sequential(*layers) if name == "fedbn" else None
    if protocol == "buffered" and name in ("fedproto", "lg-fedavg", "fed-distill"):
        with pytest.raises(InputError, match=rf"^protocol\.name: {name} .*stale upload"):
            otaflsim.run(config)
        return
    if (protocol, name) == ("hierarchical", "fedproto"):
        with pytest.raises(InputError, match=r"^protocol\.edge_rounds: .* shrink the prototypes"):
            otaflsim.run(config)
        config["protocol"] = config["protocol"] | {"edge_rounds": 1}
    result = otaflsim.run(config, model=model)
    first, last = result.metrics.iloc[0], result.metrics.iloc[-1]
    assert result.status == "done" and last["elapsed_seconds"] > 0 < last["compute_energy"]
    assert last["test_loss"] != first["test_loss"] and 0 < last["participation"] <= 1


CLOCK = {"devices": {}}
BUFFERED = CLOCK | {"protocol.name": "buffered", "protocol.size": 2}
TIERS = {"protocol.name": "hierarchical"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"protocol.deadline_seconds": 1},
            r"protocol.deadline_seconds: needs a clock.*\[devices\]",
        ),
        ({"protocol.first": 2, "protocol.round_seconds": 1}, "protocol.first: needs a clock"),
        ({"protocol.name": "buffered"}, "protocol.name: needs a clock"),
        ({"stop_at.elapsed_seconds": 1}, r"stop_at.elapsed_seconds: .*\[devices\]"),
        ({"stop_at.total_energy": 1, "protocol.round_seconds": 1}, "stop_at.total_energy: "),
        ({"deadline_seconds": 1}, "deadline_seconds: .* 'protocol.deadline_seconds'"),
        ({"protocol.round_seconds": -1}, "protocol.round_seconds: .*greater than 0"),
        ({"devices.clock_hz": [2e9, 1e9]}, "devices.clock_hz: .* lower frequency first"),
        ({"devices.clock_hz": 2}, "devices.clock_hz: .*greater.* 1000"),
        (CLOCK | {"protocol.first": 7}, "protocol.first: .*7 clients.* 6"),
        (BUFFERED | {"protocol.size": 7}, "protocol.size: .*7 never fills.*lower it$"),
        (BUFFERED | {"clients_per_round": 1}, "protocol.size: .* raise clients_per_round"),
        (BUFFERED | {"link.scheme": "obda"}, "protocol.staleness_exponent: .* set it to 0"),
        (BUFFERED | {"link.scheduling": "best-channel"}, "link.scheduling: picks by this round's"),
        (BUFFERED | {"link.groups": {"count": 3, "rule": "mean"}}, "link.groups.count: 3 groups"),
        (BUFFERED | {"link.scheduling": "round-robin"}, "link.scheduling: .* still be at work"),
        (TIERS | {"protocol.cells": 7}, "protocol.cells: 7 .*client"),
        (TIERS | {"protocol.band": "shared"}, "protocol.band: .* add link.cell"),
        (TIERS | {"protocol.distance_m": 300}, "protocol.distance_m: .*take turns"),
        (
            TIERS | {"protocol.band": "shared", "protocol.distance_m": 50, "link.cell": {}},
            "protocol.distance_m: puts the server inside",
        ),
    ],
)
def test_bad_input_names_the_key_and_the_remedy(tiny, keys, message):
    with pytest.raises(InputError, match=f"^{message}"):
        otaflsim.run(tiny() | keys)


SLIPS = {
    "time cannot run backwards": lambda r, jobs: (r.send(jobs), r.wait_until(0.0)),
    "give a finite number": lambda r, jobs: r.wait_until(float("nan")),
    "calls send twice": lambda r, jobs: (r.send(jobs[:1]), r.send(jobs[1:])),
    "takes jobs in flight": lambda r, jobs: (r.drop(jobs), r.send(jobs)),
    "send takes jobs": lambda r, jobs: r.send([0, 1]),
    "has a job already": lambda r, jobs: r.broadcast([0], cell=1),
    "give numbers from 0 to 5": lambda r, jobs: r.broadcast([6], cell=1),
    "a weight above 0 for each": lambda r, jobs: r.send(jobs, [1.0]),
    "dict of tensors": lambda r, jobs: r.memory.update(count=1),
}


class Slipping(Protocol):
    slip: str

    def direct(self, round):
        SLIPS[self.slip](round, round.broadcast(round.choose()))


@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_in_a_plug_in_is_named(softmax, slip):
    with pytest.raises(InputError, match=f"^protocol: .*{slip}"):
        softmax().steps(1, devices={}, protocol=Slipping(slip=slip))


class InTurn(Protocol):
    def direct(self, round):
        turn = round.memory.setdefault("turn", torch.tensor(0))
        round.update(round.send(round.broadcast([int(turn)])))
        turn += 2


def test_a_plug_ins_memory_is_kept_in_the_state_and_in_a_checkpoint(softmax, tmp_path):
    own = softmax()
    trainer = own.trainer(protocol=InTurn())
    first = trainer.step(trainer.start).state
    Checkpoint(first, trainer.new_history()).save(tmp_path / "file")
    loaded = Checkpoint.load(tmp_path / "file", torch.device("cpu")).state
    weights = first.server["weights"]
    for state in (first, first, loaded):
        after = trainer.step(state).state
        assert_close(after.server["weights"], weights - own.STEP * own.gradient(weights, 2))


@pytest.mark.parametrize("name", PROTOCOLS)
def test_inspect_replays_a_round_and_gives_its_timeline(tiny, tmp_path, name):
    config = tiny(devices=UNEQUAL, protocol=PROTOCOLS[name], eval_every=1, link__snr_db=10)
    rows = otaflsim.run(config | {"algorithm.batch_size": 16}, out=tmp_path / "run").metrics
    seen = otaflsim.load(tmp_path / "run", plug_ins=True).inspect(round=5)
    spans, status = seen.timeline, seen.clients["status"]
    assert "exactly" in seen.checked
    bounds = [spans.attrs["start"], spans.attrs["end"]]
    assert bounds == pytest.approx(rows["elapsed_seconds"][4:6].tolist())
    uplinks = spans[spans["activity"] == "uplink"]
    airtime = (uplinks["end"] - uplinks["start"])[~uplinks["start"].duplicated()].sum()
    assert airtime == pytest.approx(rows["airtime_seconds"].diff()[5], rel=1e-6)
    assert set(status.index[status == "sent"]) <= set(uplinks["client"])
    assert {"deadline": "late", "hierarchical": "other cell"}.get(name, "computing") in set(status)
    if name != "hierarchical":
        assert seen.errors["mse"].sum() == pytest.approx(rows["mse"][5], rel=1e-3)
