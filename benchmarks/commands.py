"""Whole commands, from the start of the process to its end."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.race import Row, race


def python(*arguments: str, status: int = 0) -> None:
    """Run the interpreter, which must end with ``status``."""
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if done.returncode != status:
        raise RuntimeError(f"{done.args} ended with {done.returncode}: {done.stderr}")


def start_up(repeats: int) -> Iterator[Row]:
    otaflsim = partial(python, "-m", "otaflsim")
    contenders = {
        "torch": partial(python, "-c", "import torch"),
        "`otaflsim --help`": partial(otaflsim, "--help"),
        "Refusing a misspelt key": partial(otaflsim, "run", "--set", "link.snr_bd=10", status=2),
    }
    times = race(contenders, repeats, warm_up=1)
    theirs = times.pop("torch")
    for name, seconds in times.items():
        yield Row(name, "`import torch`", theirs, seconds, is_share=True)
