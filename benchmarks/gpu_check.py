"""Runs the CUDA tests, the default experiment, two sweeps and a benchmark, and writes one report.

It needs pytest and otaflsim's own requirements, but no network and no installed otaflsim.
`--device cpu` rehearses it without a GPU, at a tiny size.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from otaflsim.core.devices import gpus

ROOT = Path(__file__).parents[1]
_SECONDS = 460
_LINES_KEPT = 60


def steps(device: str, scratch: str) -> dict[str, tuple[float, list[str]]]:
    """Each step's module and arguments, and the share of the time by which it must have ended."""
    run = ["otaflsim", "run", "--set", f"device={device}", "--out", f"{scratch}/run"]
    sweeps = ["benchmarks.gpu_sweeps", "--device", device, "--out", f"{scratch}/sweeps"]
    benchmark = ["benchmarks", "--device", device, "--no-release", "--repeats", "1", "--rows"]
    if device == "cpu":
        run += ["--set", "rounds=1", "--set", "model.channels=[2,2]", "--set", "data.clients=4"]
        sweeps += ["--rounds", "2"]
        benchmark += ["dense", "--rounds", "1"]
    else:
        benchmark += ["dense", "cnn", "transformer", "conv4", "resnet18", "beamforming", "nr"]
    return {
        "CUDA tests": (0.3, ["pytest", "-q", "--tb=line", "-p", "no:cacheprovider", "-m", "cuda"]),
        "Default experiment": (0.5, run),
        "Lockstep sweep and link-only sweep": (0.7, sweeps),
        "Benchmark": (1, benchmark),
    }


def attempt(arguments: list[str], seconds: float) -> tuple[str, str]:
    """The verdict on ``python -m arguments``, and the end of what it printed."""
    with tempfile.TemporaryFile("w+") as log:
        try:
            status = subprocess.run(
                [sys.executable, "-m", *arguments],
                cwd=ROOT,
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
                stdout=log,
                stderr=log,
                timeout=seconds,
            ).returncode
            verdict = f"FAILED with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            verdict = "FAILED, out of time"
        log.seek(0)
        return verdict, "".join(log.readlines()[-_LINES_KEPT:]).strip()


def main() -> int:
    parser = argparse.ArgumentParser("make gpu-check", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check.md"))
    options = parser.parse_args()
    if options.device == "cuda" and not gpus():
        parser.error('torch finds no CUDA device; to rehearse, give ARGS="--device cpu"')
    name = torch.cuda.get_device_name() if options.device == "cuda" else "a CPU, as a rehearsal"
    report, failed = [f"# GPU check on {name}\n\ntorch {torch.__version__}"], False
    options.out.parent.mkdir(parents=True, exist_ok=True)
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        for title, (share, arguments) in steps(options.device, scratch).items():
            begun = time.monotonic()
            verdict, output = attempt(arguments, started + share * _SECONDS - begun)
            heading = f"{title}: {verdict}, {time.monotonic() - begun:.0f} s"
            print(heading, flush=True)
            report.append(f"## {heading}\n\n```\n{output}\n```")
            options.out.write_text("\n\n".join(report) + "\n", encoding="utf-8")
            failed |= verdict != "passed"
    print(f"wrote {options.out}")
    return failed


if __name__ == "__main__":
    sys.exit(main())
