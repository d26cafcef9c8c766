import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

import otaflsim
from otaflsim import InputError, SimulationWarning
from otaflsim.experiments.store.folder import Folder
from otaflsim.experiments.trainer import Trainer

METAVERS = {
    "algorithm": {"name": "metavers", "shots": 2, "warmup_rounds": 3, "margin_window": 4},
    "data__validation_fraction": 0.2,
}


def assert_same(first, second):
    tables = (result.metrics.drop(columns="train_seconds") for result in (first, second))
    pd.testing.assert_frame_equal(*tables, check_exact=True)
    assert torch.equal(*(parameters_to_vector(r.model.parameters()) for r in (first, second)))


def test_it_learns_and_its_folder_reruns_it(tiny, tmp_path):
    result = otaflsim.run(tiny(rounds=60, eval_every=25, algorithm__beta=0.3), tmp_path)
    metrics = result.metrics
    assert metrics["round"].tolist() == [0, 25, 50, 60]
    assert metrics["accuracy"].iloc[-1] > metrics["accuracy_majority"].iloc[-1] + 0.05
    assert metrics["channel_uses"].iloc[-1] == 60 * ((6 * 8 + 8 + 8 * 4 + 4) / 2 + 6 * 16)
    pd.testing.assert_frame_equal(Folder(tmp_path).metrics(), metrics, check_exact=True)
    assert json.loads((tmp_path / "manifest.json").read_text())["status"] == "done"
    assert (tmp_path / "learning-curve.png").stat().st_size > 0
    assert_same(otaflsim.run(tmp_path / "config.toml"), result)


@pytest.mark.filterwarnings("ignore:algorithm.margin_window")
@pytest.mark.parametrize("changes", [{"link__channel__correlation": 0.9}, METAVERS])
def test_extending_equals_an_unbroken_run(tiny, tmp_path, changes):
    for rounds in (3, 4, 9, 9):
        extended = otaflsim.run(tiny(rounds=rounds, **changes), tmp_path)
    assert_same(extended, otaflsim.run(tiny(rounds=9, **changes)))


@pytest.mark.parametrize("link", [{"snr_db": 5, "downlink": {"snr_db": 20}}, {"scheme": "digital"}])
def test_chunks_change_no_draw(tiny, link):
    model = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.3), nn.Linear(8, 4))
    config = {k: v for k, v in tiny(dtype="float64", link=link).items() if "model" not in k}
    weights = [
        parameters_to_vector(
            otaflsim.run(config | {"chunk_size": n}, model=model).model.parameters()
        )
        for n in (1, 4, 6)
    ]
    assert max((w - weights[0]).abs().max() for w in weights) < 1e-12


def test_threads_change_no_bit(tiny, monkeypatch):
    monkeypatch.setattr("otaflsim.experiments.hardware.cores", lambda: 3)
    assert_same(*(otaflsim.run(tiny(threads=threads, chunk_size=1)) for threads in (1, 3)))


def test_global_state_is_untouched(tiny):
    before = torch.get_rng_state(), np.random.get_state()[1], torch.get_num_threads()
    with torch.no_grad():
        otaflsim.run(tiny())
    after = torch.get_rng_state(), np.random.get_state()[1], torch.get_num_threads()
    assert all(map(np.array_equal, before, after))


def test_the_link_leaves_the_partition_weights_and_batches_alone(tiny):
    ideal, noisy = (
        otaflsim.run(tiny(rounds=1, clients_per_round=3, link=link)).metrics
        for link in ({"scheme": "ideal"}, {"scheme": "inversion"})
    )
    assert (ideal["accuracy"][0], ideal["loss"][1]) == (noisy["accuracy"][0], noisy["loss"][1])


def test_divergence_names_the_round_and_keeps_the_rows(tiny, tmp_path):
    with pytest.warns(SimulationWarning, match=r"diverged in round \d+"):
        result = otaflsim.run(tiny(rounds=50, eval_every=1, algorithm__beta=1e6), tmp_path)
    assert result.status == Folder(tmp_path).manifest()["status"] == "diverged"
    assert 2 <= len(Folder(tmp_path).metrics()) < 50
    assert parameters_to_vector(result.model.parameters()).isfinite().all()


def test_a_folder_is_never_overwritten(tiny, tmp_path):
    otaflsim.run(tiny(), tmp_path)
    before = (tmp_path / "metrics.csv").read_bytes()
    with pytest.raises(InputError, match=r"link\.snr_db \(20\.0 there, 5\.0 here\)"):
        otaflsim.run(tiny(link__snr_db=5), tmp_path)
    with pytest.raises(InputError, match="already holds 6 rounds"):
        otaflsim.run(tiny(rounds=4), tmp_path)
    (tmp_path / "manifest.json").unlink()
    with pytest.raises(InputError, match="will not overwrite it"):
        otaflsim.run(tiny(), tmp_path)
    assert (tmp_path / "metrics.csv").read_bytes() == before


def test_python_arguments_are_part_of_the_experiment(tiny, tmp_path):
    config = {key: value for key, value in tiny().items() if "model" not in key}
    otaflsim.run(config, tmp_path, model=nn.Linear(6, 4))
    with pytest.raises(InputError, match="model checksum"):
        otaflsim.run(config, tmp_path, model=nn.Linear(6, 4))
    with pytest.raises(InputError, match="model="):
        otaflsim.run(tmp_path / "config.toml")
    with pytest.raises(InputError, match="replaced by the argument"):
        otaflsim.run(tiny(), model=nn.Linear(6, 4))
    with pytest.raises(InputError, match=r"must give \[samples, 4"):
        otaflsim.run(config, model=nn.Linear(6, 3))


def test_selection_and_patience_use_validation_data(tiny):
    changes = {"eval_every": 1, "data__validation_fraction": 0.3, "link__sigma_g": 1.0}
    result = otaflsim.run(tiny(rounds=200, patience=6, **changes))
    best = result.metrics.loc[result.metrics["accuracy_validation"].idxmax()]
    assert result.metrics["round"].iloc[-1] == best["round"] + 6
    assert result.metrics["accuracy_selected"].iloc[-1] == best["accuracy"]
    at_best = otaflsim.run(tiny(rounds=int(best["round"]), **changes))
    assert torch.equal(*(parameters_to_vector(r.model.parameters()) for r in (result, at_best)))


def test_privacy_accumulates_over_rounds(tiny):
    link = {"scheme": "cotaf", "snr_db": -10, "privacy": {"clip_norm": 1.0}, "channel": "constant"}
    metrics = otaflsim.run(tiny(link=link)).metrics
    cost = metrics["privacy_cost"]
    assert cost[3] == pytest.approx(3 * cost[1])
    assert metrics["privacy_epsilon"][3] == otaflsim.make_link(link).epsilon(cost[3])


def test_a_runaway_is_flagged_across_a_resume_and_warns_once_it_harms(tiny, tmp_path, monkeypatch):
    unadapted, step = [0.25, 0.8, 0.9, 0.26, 0.8, 0.8], Trainer.step
    personalised = [0.5, 0.8, 0.9, 0.9, 0.85, 0.8]

    def evaluate(self, state):
        round = state.round
        return {"accuracy": personalised[round], "accuracy_unadapted": unadapted[round]}

    def growing(self, state):
        return step(self, state)._replace(metrics={"grad_norm": 3.0**state.round})

    monkeypatch.setattr(Trainer, "evaluate", evaluate)
    monkeypatch.setattr(Trainer, "step", growing)
    otaflsim.run(tiny(rounds=2, eval_every=1), tmp_path)
    with pytest.warns(SimulationWarning, match="runaway by round 4.*algorithm.alpha") as warned:
        metrics = otaflsim.run(tiny(rounds=5, eval_every=1), tmp_path).metrics
    assert metrics["runaway"].tolist() == [0, 0, 0, 1, 1, 1] and len(warned) == 1


def test_a_run_resumes_on_cuda(cuda, tiny, tmp_path):
    otaflsim.run(tiny(rounds=3, device="cuda"), tmp_path)
    assert_same(otaflsim.run(tiny(device="cuda"), tmp_path), otaflsim.run(tiny(device="cuda")))


def test_an_edited_forward_is_another_experiment(tiny, tmp_path):
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x.relu())

    config, model = {k: v for k, v in tiny(rounds=1).items() if "model" not in k}, Net(6, 4)
    otaflsim.run(config, tmp_path, model=model)
    Net.forward = lambda self, x: nn.Linear.forward(self, x.tanh())
    with pytest.raises(InputError, match="model checksum"):
        otaflsim.run(config, tmp_path, model=model)


def test_a_finished_run_keeps_its_provenance(tiny, tmp_path):
    otaflsim.run(tiny(), tmp_path)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(manifest.read_text().replace(otaflsim.__version__, "0.0.1"))
    otaflsim.run(tiny(), tmp_path)
    assert "0.0.1" in manifest.read_text()
    with pytest.warns(SimulationWarning, match="other versions"):
        otaflsim.run(tiny(rounds=8), tmp_path)


def test_batchnorm_traps_are_named(tiny):
    config = {key: value for key, value in tiny(rounds=1).items() if "model" not in key}
    with pytest.raises(InputError, match="too few for BatchNorm"):
        otaflsim.run(config | {"algorithm.batch_size": 1}, model=nn.BatchNorm1d(6))
    with pytest.warns(SimulationWarning, match="transductive"):
        otaflsim.run(config, model=nn.BatchNorm1d(6, track_running_stats=False))
    with pytest.raises(InputError, match="sway the validation"):
        otaflsim.run(
            config | {"data.validation_fraction": 0.2},
            model=nn.BatchNorm1d(6, track_running_stats=False),
        )
