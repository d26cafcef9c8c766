"""Makes a virtual environment with torch in it, so that no other package chooses torch's build."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

CPU_INDEX = "https://download.pytorch.org/whl/cpu"
PROBE = """
import pathlib, sys, torch
assert torch.__version__ >= sys.argv[1] and torch.ones(2).sum() == 2
print(pathlib.Path(torch.__file__).parents[1])
"""


def output_of(*command: str | Path) -> str | None:
    """What a command prints, or None if it fails."""
    done = subprocess.run(command, capture_output=True)
    return None if done.returncode else os.fsdecode(done.stdout).strip()


def would_waste_cuda() -> bool:
    """Whether PyPI's torch would bring gigabytes of CUDA, as on Linux, for no GPU."""
    return sys.platform == "linux" and not (
        shutil.which("nvidia-smi") and output_of("nvidia-smi", "-L")
    )


def provide_torch(python: Path, version: str, oldest: str, *, borrow: bool) -> int:
    """Leave ``python`` with a working torch, and return the exit status."""
    if output_of(python, "-c", PROBE, oldest):
        return 0
    if borrow and (theirs := output_of(sys.executable, "-c", PROBE, oldest)):
        print(f"using the torch in {theirs}")
        [packages] = python.parents[1].glob("lib/python*/site-packages")
        (packages / "torch-of-the-host.pth").write_bytes(os.fsencode(theirs))
        return 0
    install = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
    if not would_waste_cuda():
        return subprocess.call([*install, f"torch=={version}"])
    # pip's own sources come first, since a cluster may reach only its mirror.
    install.append(f"torch=={version}+cpu")
    if output_of(*install) is None and subprocess.call([*install, "--index-url", CPU_INDEX]):
        sys.exit(f"no CPU build of torch was installed; run {python} -m pip install torch")
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("version", help="the torch to install")
    parser.add_argument("oldest", help="the oldest torch to keep")
    parser.add_argument("--borrow", action="store_true", help="keep this Python's torch too")
    options = parser.parse_args()
    if status := subprocess.call([sys.executable, "-m", "venv", options.folder]):
        sys.exit(status)
    python = options.folder / "bin" / "python"
    sys.exit(provide_torch(python, options.version, options.oldest, borrow=options.borrow))
