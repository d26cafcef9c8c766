"""Does Theorem 1 hold? Both of its forms against the measured mean ‖∇F‖², as the channel varies.

Copy this file and edit BASE and AXES. Each axis is varied alone, and becomes one panel.

    python channels/convergence_bound.py --out runs/bound [--quick]
"""

import argparse
from pathlib import Path

from otaflsim.papers.bound_study import Point, run_study

BASE = Point(mu_h=1.0, sigma_h=0.5, sigma_g=1e-3, clients=10, alpha=0.3, beta=0.1, rounds=20_000)
AXES = {
    "mu_h": [0.25, 0.5, 1, 1.5, 2],
    "sigma_h": [0, 1, 2, 4],
    "sigma_g": [0.001, 0.01, 0.1, 1],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/bound"), help="output folder")
    parser.add_argument("--quick", action="store_true", help="two seeds and few rounds")
    options = parser.parse_args()
    table = run_study(options.out, quick=options.quick, base=BASE, axes=AXES)
    print(table.to_string(index=False))
