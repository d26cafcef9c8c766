"""otaflsim as users install it. Only the package is installed; its dependencies are this run's."""

import os
import shutil
import subprocess
import sys
import tarfile
from importlib import metadata
from pathlib import Path

import pandas as pd
import pytest
import yaml

import otaflsim

ROOT = Path(__file__).parents[1]
STUDIES = ("channels", "learning", "waveforms")
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir"]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation"]
# A git hook's variables would point git back at the checkout.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
ENVIRONMENT |= {"GIT_CONFIG_GLOBAL": os.devnull, "OMP_NUM_THREADS": "1"}


def call(*command, cwd, **variables):
    done = subprocess.run(
        command, cwd=cwd, env=ENVIRONMENT | variables, capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_of(folder):
    files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {file for file in files if "__pycache__" not in file.parts}


def copy_tree(source):
    """The working tree, committed or not, with the folders that must stay out of the package."""
    for folder in ("otaflsim", *STUDIES, "tests", "benchmarks"):
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", "runs")
        )
    for file in filter(Path.is_file, ROOT.iterdir()):
        if not file.name.startswith(".") or file.name == ".gitignore":
            shutil.copy(file, source)


def wheel(source):
    """Built from the source distribution, so that both are tested."""
    script = "from setuptools.build_meta import build_sdist; build_sdist('dist')"
    call(sys.executable, "-c", script, cwd=source)
    (archive,) = source.glob("dist/*.tar.gz")
    with tarfile.open(archive) as members:
        assert {"CITATION.cff", "LICENSE"} <= {Path(name).name for name in members.getnames()}
    call(*PIP, "wheel", *OFFLINE, "--wheel-dir", "dist", archive, cwd=source)
    (built,) = source.glob("dist/*.whl")
    return built


def git_url(source):
    if shutil.which("git") is None:
        pytest.skip("needs git")
    call("git", "init", cwd=source)
    call("git", "add", ".", cwd=source)
    call("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Test", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("requirement", [wheel, git_url])
def test_an_installed_copy_is_whole_and_runs(requirement, tmp_path):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "my études"
    copy_tree(source)
    expected = files_of(source / "otaflsim")
    expected |= {Path("studies", s, file) for s in STUDIES for file in files_of(source / s)}
    (source / "learning" / "runs").mkdir()
    (source / "learning" / "runs" / "results.csv").touch()
    call(
        *PIP,
        "install",
        *OFFLINE,
        "--no-compile",
        "--target",
        site,
        requirement(source),
        cwd=tmp_path,
    )
    shutil.rmtree(source)

    (installed,) = metadata.distributions(path=[str(site)])
    assert installed.version == otaflsim.__version__
    assert installed.read_text("top_level.txt").split() == ["otaflsim"]
    assert files_of(site / "otaflsim") == expected
    assert {".typed", ".c", ".toml"} <= {file.suffix for file in expected}

    work.mkdir()
    user = {"cwd": work, "PYTHONPATH": str(site)}
    origin = call(sys.executable, "-c", "import otaflsim; print(otaflsim.__file__)", **user)
    assert Path(origin.strip()).is_relative_to(site)

    command, small = site / "bin" / "otaflsim", ["--set=rounds=1", "--set=data.clients=5"]
    call(command, "example", "channels", **user)
    assert files_of(work / "channels") == files_of(site / "otaflsim" / "studies" / "channels")
    if requirement is git_url:  # its files are the wheel's, which are run below
        return
    call(command, "run", *small, "--out", "first", **user)
    assert pd.read_csv(work / "first" / "metrics.csv")["round"].tolist() == [0, 1]
    call(command, "reproduce", "metavers-table1", "--quick", "--row=MetaVers", *small, **user)
    cells = pd.read_csv(work / "runs" / "papers" / "metavers-table1-quick.csv")
    # The published figure comes from the TOML file in the package.
    assert cells.dropna(subset="value")["published"].tolist() == [90.8]


def test_the_citation_is_of_this_version():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text(encoding="utf-8"))
    assert citation["version"] == otaflsim.__version__
