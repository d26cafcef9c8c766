"""Every editable study runs at a tiny size, with the commands that its header gives."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest

from otaflsim.data.catalog import GENERATED
from otaflsim.experiments.hardware import cores

ROOT = Path(__file__).parents[2]
STUDIES = sorted([*ROOT.glob("channels/*.toml"), *ROOT.glob("learning/*.toml")])


@pytest.mark.parametrize("study", STUDIES, ids=lambda path: path.name)
def test_a_study_runs_and_plots(cli, study, blobs, tmp_path):
    text = study.read_text(encoding="utf-8")
    sweep, plot = (shlex.split(line)[2:] for line in text.splitlines() if line.startswith("#   "))
    small = ["rounds=2", "sweep.seed=[0,1]" if "--band" in plot else "sweep.seed=[0]"]
    if tomllib.loads(text).get("data", {}).get("name") in GENERATED:
        small += ["data.clients=30", "data.new_clients=2"]
    elif "[updates]" not in text:
        small += [f"data.path={blobs}", "data.clients=6"]
        small += [] if "model" in tomllib.loads(text) else ["model.name=mlp"]
        small += ["data.new_clients=1"] if "new_clients =" in text else []
    assert ROOT / sweep[1] == study
    if "[tune]" in text:  # one candidate, which two rounds cannot take to any cost
        study = tmp_path / study.name
        text = re.sub(r"\[([\d.]+)(, [\d.]+){2,}\]", r"[\1]", re.sub(r"stop_at.*", "", text))
        text = re.sub(r'data = { name = "emnist".*', "", text)  # the blobs stand in for it
        study.write_text(text, encoding="utf-8")
    if study.stem == "custom_algorithm":  # workers import nothing of this process
        sweep += ["--workers", min(2, cores())]
    status, _, error = cli("sweep", study, *sweep[2:], *(f"--set={entry}" for entry in small))
    assert status == 0, error
    status, _, error = cli(*plot)
    assert status == 0, error
    assert Path(plot[-1]).stat().st_size > 0
