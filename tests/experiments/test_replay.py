"""`Run.replay`, against the metrics that the run recorded."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import otaflsim
from otaflsim import InputError
from otaflsim.experiments.inspection import inspect_round

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def no_learning_curve(monkeypatch):
    monkeypatch.setattr("otaflsim.experiments.record.Record.draw_curve", lambda _: None)


def contents(folder):
    paths = [folder, *folder.rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


def edit(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert old in text
    path.write_text(text.replace(old, new), encoding="utf-8")


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"link": {"compressor": "rand-k", "error_feedback": True}, "clients_per_round": 4},
        {"algorithm": "ditto", "link": {"scheduling": "best-norm"}, "clients_per_round": 3},
    ],
    ids=["plain", "error feedback", "private state and reports"],
)
def test_a_replay_has_the_recorded_round_and_changes_nothing(tiny, tmp_path, keys):
    metrics = otaflsim.run(tiny(rounds=3, eval_every=1, **keys), tmp_path).metrics
    before, run = contents(tmp_path), otaflsim.load(tmp_path)
    for round in (1, 3):
        reception = run.replay(round=round)
        assert reception.mse == metrics["mse"][round]
        assert reception.energy == pytest.approx(metrics["energy"].diff()[round], rel=1e-12)
        assert len(reception.signals.tx) == reception.per_client["chosen"].sum()
    assert contents(tmp_path) == before


def test_the_signals_are_those_of_the_estimate(tiny, tmp_path):
    otaflsim.run(tiny(link__snr_db=0), tmp_path)
    reception = otaflsim.load(tmp_path).replay(round=5)
    signals, d = reception.signals, len(reception.estimate)
    symbols = signals.frame.matched_filter(signals.rx[0], d // 2) / 6
    torch.testing.assert_close(torch.view_as_real(symbols).flatten(), reception.estimate)


def test_a_replay_goes_on_to_the_first_row_however_far_that_is(tiny, tmp_path, steps):
    otaflsim.run(tiny(rounds=22, eval_every=22), tmp_path)
    steps.clear()
    assert "row of round 22 exactly." in otaflsim.load(tmp_path).inspect(1).checked
    assert len(steps) == 22


def test_a_sweeps_points_replay_and_the_sweep_names_them(tiny, tmp_path):
    results = otaflsim.sweep(tiny(eval_every=1, sweep={"link.snr_db": [0, 10]}), tmp_path / "s")
    for _, row in results[results["round"] == 5].iterrows():
        [folder] = (tmp_path / "s" / "points").glob(f"{row['point']}*")
        assert otaflsim.load(folder).replay(5).mse == pytest.approx(row["mse"], rel=1e-4)
    with pytest.raises(InputError, match=r"sweep.*points/"):
        inspect_round(tmp_path / "s", 1, tmp_path / "page.pdf")


def test_other_rounding_is_allowed_and_stated(tiny, tmp_path):
    otaflsim.run(tiny(chunk_size=1), tmp_path)
    edit(tmp_path / "config.toml", "chunk_size = 1", "chunk_size = 4")
    assert "to a relative" in otaflsim.load(tmp_path).inspect(6).checked


def test_a_run_that_ends_early_ends_at_its_manifests_round(tiny, tmp_path):
    otaflsim.run(tiny(), tmp_path, callbacks=[lambda row, _: row["round"] == 4])
    run = otaflsim.load(tmp_path)
    assert run.replay(4).mse > 0
    for round in (0, 5, -1, 1.5, True):
        with pytest.raises(InputError, match=r"round: .* 1 to 4"):
            run.replay(round)


@pytest.mark.parametrize(
    ("key", "old", "new"), [("seed", "0", "1"), ("snr_db", "20.0", "-10.0"), ("beta", "0.3", "0.6")]
)
def test_another_run_is_refused_by_its_settings_and_by_its_metrics(tiny, tmp_path, key, old, new):
    keys = {"data__partition": "iid", "algorithm__beta": 0.3}
    otaflsim.run(tiny(**keys), run := tmp_path / "run")
    edit(run / "config.toml", f"{key} = {old}", f"{key} = {new}")
    with pytest.raises(InputError, match=f"{key}.* changed"):
        inspect_round(run, 3, tmp_path / "page.pdf")

    otaflsim.run(run / "config.toml", tmp_path / "other")
    manifest, other = (
        json.loads((own / "manifest.json").read_bytes()) for own in (run, tmp_path / "other")
    )
    (run / "manifest.json").write_text(json.dumps(manifest | {"identity": other["identity"]}))
    with pytest.raises(InputError, match=r"not the recorded.* round 2"):
        inspect_round(run, 3, tmp_path / "page.pdf")
    assert not (tmp_path / "page.pdf").exists()


def test_data_may_move_but_not_change(tiny, blobs, tmp_path):
    path = shutil.copy(blobs, tmp_path / "data.npz")
    otaflsim.run(tiny(data__path=str(path)), run := tmp_path / "run")
    arrays = dict(np.load(blobs))
    np.savez(path, **arrays | {"x_train": arrays["x_train"][::-1]})
    with pytest.raises(InputError, match=r"data: .*not the samples"):
        otaflsim.load(run).replay(1)
    assert otaflsim.load(run, data=blobs).replay(1).mse > 0


def test_python_arguments_must_be_the_runs_own(make_clients, tmp_path, seeded_torch):
    model, clients = nn.Linear(4, 3), make_clients(dtype=torch.float32)
    result = otaflsim.run({"rounds": 1, "device": "cpu"}, tmp_path, model, clients)
    replayed = otaflsim.load(tmp_path, model=model, clients=clients).replay(1)
    assert replayed.mse == result.metrics["mse"][1]
    with pytest.raises(InputError, match=r"clients: .* otaflsim.load\(..., clients=...\)"):
        otaflsim.load(tmp_path, model=model).replay(1)
    with pytest.raises(InputError, match=r"model: .* with its initial weights"):
        otaflsim.load(tmp_path, model=result.model, clients=clients).replay(1)
    with pytest.raises(InputError, match=r"model: .* otaflsim.load\(..., model=...\)"):
        inspect_round(tmp_path, 1, tmp_path / "page.pdf")


def test_a_plug_in_is_imported_only_on_request(tiny, tmp_path):
    path = shutil.copy(HERE.parents[1] / "learning" / "adaptive_threshold.py", tmp_path / "mine.py")
    otaflsim.run(
        tiny(link__scheme=f"{path}:AdaptiveThreshold", eval_every=1), run := tmp_path / "r"
    )
    with pytest.raises(InputError, match="--plug-ins"):
        inspect_round(run, 1, tmp_path / "page.pdf")
    with pytest.raises(InputError, match="plug_ins=True"):
        otaflsim.load(run).replay(1)
    loaded = otaflsim.load(run, plug_ins=True)
    assert loaded.inspect(4).errors["mse"].sum() == pytest.approx(loaded.metrics["mse"][4], 1e-4)
    path.write_text(path.read_text(encoding="utf-8") + "\n# edited\n", encoding="utf-8")
    with pytest.raises(InputError, match=r"link\.scheme: .* changed"):
        otaflsim.load(run, plug_ins=True).replay(1)
    assert otaflsim.load(run, plug_ins=True, strict=False).replay(1).mse > 0


@pytest.mark.filterwarnings("ignore::otaflsim.SimulationWarning")
def test_a_divergence_before_sending_leads_to_the_round_before(tiny, tmp_path):
    result = otaflsim.run(tiny(link__sigma_g=1e30, algorithm__beta=1, eval_every=5), tmp_path)
    assert result.message.startswith("diverged in round 2: a client's update")
    run = otaflsim.load(tmp_path)
    with pytest.raises(InputError, match=r"before the uploads.* round 1"):
        run.replay(2)
    found = run.inspect(2)
    assert found.round == 1 and "diverged in round 2" in str(found)
    assert found.errors["noise"].sum() == pytest.approx(1e60, rel=0.6)
    with pytest.raises(InputError, match="diverged in round 2, and"):
        run.replay(3)


@pytest.mark.parametrize(
    ("folder", "problem"),
    [
        ("format1/run", "format 1.*other noise.*new folder"),
        ("format2/digital", "has format 2"),
        ("nothing", "holds no training run"),
    ],
)
def test_a_folder_that_cannot_be_replayed_is_refused(folder, problem, tmp_path):
    with pytest.raises(InputError, match=problem):
        inspect_round(HERE / folder, 1, tmp_path / "page.pdf")


def test_a_link_only_point_is_refused(tmp_path):
    [point, *_] = (HERE / "format2" / "link-only" / "points").iterdir()
    with pytest.raises(InputError, match="link-only sweep"):
        inspect_round(point, 1, tmp_path / "page.pdf")


def test_what_would_fail_later_is_refused_before_any_round(tiny, tmp_path, steps, monkeypatch):
    otaflsim.run(tiny(rounds=1, algorithm="local"), tmp_path / "local")
    otaflsim.run(tiny(rounds=1, model__hidden=[2000]), run := tmp_path / "run")
    steps.clear()
    with pytest.raises(InputError, match="algorithm: local sends nothing"):
        otaflsim.load(tmp_path / "local").replay(1)
    with pytest.raises(InputError, match=r"page\.txt: .* \.pdf"):
        inspect_round(run, 1, tmp_path / "page.txt")
    with monkeypatch.context() as patch:
        patch.setenv("OTAFLSIM_MEMORY_GIB", "0.003")
        with pytest.raises(InputError, match=r"replay .*uploads.* 6"):
            otaflsim.load(run).replay(1)
    edit(run / "manifest.json", '"device": "cpu"', '"device": "cuda:0"')
    monkeypatch.setattr("otaflsim.experiments.original.gpus", lambda: 0)
    with pytest.raises(InputError, match="trained on a GPU"):
        otaflsim.load(run).replay(1)
    assert not steps
