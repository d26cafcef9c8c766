"""`make gpu-check` is rehearsed on the CPU, so that no time on a GPU goes to a broken step."""

import os
import re
import runpy
import subprocess
import sys
from configparser import ConfigParser
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

import otaflsim

ROOT = Path(__file__).parents[1]
# These are named by extras, but pytest runs the check, and the requirements bring the others.
PRESENT = {"pytest", "markdown-it-py", "setuptools", "sionna-no-rt", "sionna-rt"}


def modules_of_extras():
    setup = ConfigParser()
    setup.read(ROOT / "setup.cfg")
    extras = "\n".join(setup["options.extras_require"].values())
    absent = set(re.findall(r"^[\w-]+", extras, re.MULTILINE)) - PRESENT
    owners = packages_distributions().items()
    return {module for module, names in owners if absent & {name.lower() for name in names}}


def test_the_check_passes_without_optional_and_development_packages(tmp_path):
    missing = modules_of_extras()
    assert {"hypothesis", "sigmf", "yaml"} <= missing
    hiding = f"import sys; sys.modules.update(dict.fromkeys({sorted(missing)}))"
    (tmp_path / "sitecustomize.py").write_text(hiding)
    environment = {"PYTHONPATH": str(tmp_path), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    report = tmp_path / "report.md"
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu_check", "--device", "cpu", "--out", report],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    text = report.read_text(encoding="utf-8") if report.exists() else done.stderr
    assert done.returncode == 0, text
    assert text.count(": passed, ") == 4
    sources = {path: path.read_text(encoding="utf-8") for path in ROOT.glob("tests/**/test_*.py")}
    on_a_gpu = {p.name for p, s in sources.items() if re.search(r"def test\w+\([^)]*\bcuda\b", s)}
    assert set(re.findall(r"(test_\w+\.py)\S*: needs a CUDA device", text)) == on_a_gpu


def test_a_point_that_differs_from_its_separate_run_fails_the_check(monkeypatch, tmp_path, blobs):
    run, sweep, small = otaflsim.run, otaflsim.sweep, {"data.path": str(blobs), "data.clients": 3}
    slip = {"algorithm.beta": 0.04}
    monkeypatch.setattr(otaflsim, "sweep", lambda config, out: sweep(config | small, out))
    monkeypatch.setattr(otaflsim, "run", lambda config, out: run(config | small | slip))
    with pytest.raises(AssertionError, match="loss"):
        runpy.run_path(str(ROOT / "benchmarks" / "gpu_sweeps.py"))["lockstep"]("cpu", 2, tmp_path)
