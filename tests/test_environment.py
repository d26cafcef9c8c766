"""How `make` chooses torch. Shell scripts stand in for pip, the Pythons and nvidia-smi."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
provide_torch = runpy.run_path(str(ROOT / ".ci" / "environment.py"))["provide_torch"]
pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def installs(tmp_path, monkeypatch):
    """Provides torch for a Python whose own is as given, and returns what pip was asked for."""
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "lib/python3/site-packages").mkdir(parents=True)
    (log := tmp_path / "log").touch()

    def provide(own=None, host=None, platform="linux", smi=None, pip="true"):
        def probe(name, torch):
            package = tmp_path / f"of-{name}" / "torch"
            package.mkdir(parents=True)
            (package / "__init__.py").write_text(torch or "raise ImportError")
            return f'PYTHONPATH={package.parent} exec {sys.executable} -S "$@"'

        as_pip = f'[ "$2" = pip ] && {{ shift 5; echo "$*" >> {log}; {pip}; exit; }}'
        python = program(tmp_path / "bin/python", f"{as_pip}\n{probe('own', own)}")
        outer = program(tmp_path / "host", probe("host", host))
        if smi:
            program(tmp_path / "nvidia-smi", smi)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "executable", str(outer))
            patch.setattr(sys, "platform", platform)
            assert provide_torch(python, "2.5", "2.2", borrow=True) == 0
        return log.read_text().splitlines()

    return provide


def torch_of(version):
    return f"__version__ = {version!r}\nclass ones(int): sum = int.__int__"


def test_a_torch_that_works_is_kept(installs):
    assert installs(own=torch_of("2.3")) == []


def test_the_hosts_torch_is_borrowed(installs, tmp_path):
    assert installs(host=torch_of("2.3")) == []
    [link] = tmp_path.rglob("*.pth")
    assert link.read_text() == str(tmp_path / "of-host")


@pytest.mark.parametrize(
    ("machine", "wanted"),
    [
        ({}, "torch==2.5+cpu"),
        ({"smi": "echo no driver; exit 9"}, "torch==2.5+cpu"),
        ({"own": torch_of("2.1"), "host": torch_of("2.1")}, "torch==2.5+cpu"),
        ({"smi": "echo GPU 0"}, "torch==2.5"),
        ({"platform": "darwin"}, "torch==2.5"),
    ],
)
def test_cuda_is_installed_only_for_a_gpu(installs, machine, wanted):
    assert installs(**machine) == [wanted]


def test_pytorchs_index_is_asked_if_pips_own_has_no_cpu_build(installs):
    assert installs(pip='[ "$2" = --index-url ]')[-1].endswith("/whl/cpu")


def test_make_stops_on_an_old_python_before_it_installs(tmp_path):
    shutil.copy(ROOT / "setup.cfg", tmp_path)
    (tmp_path / "constraints.txt").touch()
    as_old = 'import sys; sys.version_info = (3, 10); $2"'
    old = program(tmp_path / "old", f'[ "$1" = -c ] && exec {sys.executable} -c "{as_old}')
    command = ["make", "-f", ROOT / "Makefile", f"PYTHON={old}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "3.11" in done.stderr and "PYTHON=" in done.stderr
    assert "environment.py" not in done.stdout
