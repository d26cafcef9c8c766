"""Folders of format 1, as 0.1.0 left them when it was stopped. Never write them anew."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import otaflsim
from otaflsim import InputError
from otaflsim.core.formats import FORMAT
from otaflsim.experiments.store.configs import read_config
from otaflsim.experiments.store.migrate.keys import spelt_out

pytestmark = pytest.mark.filterwarnings("ignore:.*begun with other versions")


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "old")


def test_a_run_with_private_state_goes_on_from_its_stored_rows(old, steps):
    stored = pd.read_csv(old / "run" / "metrics.csv")
    resumed = otaflsim.run(old / "run" / "config.toml", old / "run").metrics
    assert steps == [2, 3, 4, 5] and resumed["round"].tolist() == [0, 2, 4, 6]
    # Ditto's accuracy was pooled, and the mean over clients was not recorded.
    assert resumed["accuracy_pooled"][:2].tolist() == pytest.approx(stored["accuracy"].tolist())
    assert resumed["accuracy"].isna().tolist() == [True, True, False, False]
    assert resumed["channel_uses"][1] == 100 and resumed["channel_uses"].is_monotonic_increasing
    assert otaflsim.load(old / "run").metrics["round"].tolist() == [0, 2, 4, 6]


def test_a_sweep_keeps_its_finished_point_and_resumes_the_next(old, steps):
    stored = pd.read_csv(old / "sweep" / "results.csv").dropna(subset="round")
    resumed = otaflsim.sweep(old / "sweep" / "config.toml", old / "sweep")
    assert sorted(steps) == sorted([2, 3, 4, 5, *range(6)]) and set(resumed["status"]) == {"done"}
    kept = resumed.iloc[: len(stored)]
    assert kept["point"].tolist() == stored["point"].tolist()
    assert kept["accuracy"].tolist() == pytest.approx(stored["accuracy"].tolist())


@pytest.mark.parametrize("kind", ["run", "sweep"])
def test_a_folder_plots_as_it_is(old, cli, recwarn, tmp_path, kind):
    assert cli("plot", old / kind, "--out", "f.svg")[0] == 0
    assert len(pd.read_csv(tmp_path / "f.csv")) >= 2


@pytest.mark.parametrize("pattern", ["run", "sweep", "sweep/points/*"])
def test_a_newer_format_is_refused_and_left_alone(old, cli, pattern):
    def files():
        return {path: path.read_bytes() for path in old.rglob("[!.]*") if path.is_file()}

    (min(old.glob(pattern)) / "manifest.json").write_text(json.dumps({"format": FORMAT + 1}))
    before, kind = files(), pattern.partition("/")[0]
    status, _, error = cli(kind, old / kind / "config.toml", "--out", old / kind)
    assert status == 2 and "the newer format" in error and "upgrade otaflsim" in error
    assert "the newer format" in cli("plot", min(old.glob(pattern)), "--out", "f.pdf")[2]
    assert files() == before


@pytest.fixture
def lab(old, monkeypatch):
    """Imports the user's code of the folders in ``own/`` as a new process would."""
    monkeypatch.chdir(old / "own")
    monkeypatch.syspath_prepend(old / "own")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in [name for name in sys.modules if name.startswith(("lab", "otaflsim_plugin"))]:
            del sys.modules[name]

    yield lambda: forget() or importlib.import_module("lab")
    forget()


BASE = {"rounds": 2, "eval_every": 2, "device": "cpu", "dtype": "float64"}
BASE |= {"data.path": "../blobs.npz", "data.clients": 3, "data.concentration": 1}
LINEAR = BASE | {"defaults_of_format": 1, "model.name": "mlp", "model.hidden": []}


def test_a_run_of_a_python_model_resumes_and_is_then_held_to_its_attributes(lab, steps):
    model, config = lab().Scaled(1.0), spelt_out(BASE, 1)
    otaflsim.run(config, "model", model=model)
    with pytest.raises(InputError, match="model content"):
        otaflsim.run(config, "model", model=type(model)(2.0))
    resumed = otaflsim.run(config | {"rounds": 4}, "model", model=model)
    assert steps == [2, 3]
    assert json.loads(Path("model/manifest.json").read_text())["format"] == FORMAT
    assert resumed.metrics["round"].tolist() == [0, 2, 4]


def test_a_run_of_an_imported_plug_in_resumes(lab, steps):
    lab()
    config = read_config("module/config.toml") | {"data.path": "../blobs.npz", "rounds": 4}
    assert otaflsim.run(config, "module").metrics["round"].tolist() == [0, 2, 4]
    assert steps == [2, 3]


def test_a_plug_in_point_is_kept_until_a_file_that_it_imports_changes(lab, steps):
    lab()
    config = LINEAR | {"sweep.link.scheme": ["lab.py:Aligned"]}
    assert set(otaflsim.sweep(config, "plug-in")["point"]) == {"da3a01dd3a1d"} and not steps
    Path("lab_gain.py").write_text("GAIN = 3.0\n")
    lab()
    assert "da3a01dd3a1d" not in set(otaflsim.sweep(config, "plug-in")["point"])
    assert steps == [0, 1]


def test_a_point_that_stood_for_several_objects_is_trained_again(lab, steps):
    lab()
    config = BASE | {"defaults_of_format": 1, "model.name": "lab.py:Activated"}
    both = config | {"sweep.model.activation": [torch.nn.ReLU, torch.nn.Tanh]}
    assert otaflsim.sweep(both, "objects")["loss"].nunique() == 2 and steps == [0, 1, 0, 1]


def test_the_points_of_a_rounds_axis_are_found_alone_too(lab, steps):
    config = {key: value for key, value in LINEAR.items() if key != "rounds"}
    for rounds in ([2, 4], [4]):
        assert set(otaflsim.sweep(config | {"sweep.rounds": rounds}, "rounds")["status"]) == {
            "done"
        }
    assert not steps


def test_a_run_that_took_another_layer_for_the_head_is_not_extended(make_clients, exact, tmp_path):
    class HeadFirst(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.body = torch.nn.Linear(5, 3), torch.nn.Linear(4, 5)

        def forward(self, x):
            return self.head(self.body(x).tanh())

    arguments = exact("fedper"), tmp_path, HeadFirst(), make_clients()
    otaflsim.run(*arguments)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"format": 1}))
    with pytest.raises(InputError, match="results were wrong: its head"):
        otaflsim.run(*arguments)
