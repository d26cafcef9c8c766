"""How much power does a carrier offset leak between subcarriers? Simulation and closed form.

An offset of ε bin spacings leaves a subcarrier the gain |c| = sin(πε) / (M·sin(πε/M)), and
spreads the rest of its power, 1 − |c|², over the others. Copy this file and edit OFFSETS.

    python waveforms/cfo_leakage.py --out runs/cfo [--quick]
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import otaflsim
from otaflsim.figures import style

OFFSETS = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5]  # each round's offset is uniform within ± this
BLOCK = 256


def simulated(limit: float, rounds: int, seed: int) -> np.ndarray:
    """In each round, the share of a block's received power that is not the block sent."""
    table = {"channel": "constant", "sigma_g": 0, "waveform": {"name": "ofdm", "block": BLOCK}}
    link = otaflsim.make_link({**table, "impairments": {"cfo": limit}, "interleave": False})
    updates = np.random.default_rng(0).normal(size=(rounds, 1, 2 * BLOCK))
    leaked = []
    for round, update in enumerate(updates):
        sent = update[0].view(complex)
        heard = link.aggregate(update, seed=seed, round=round).estimate.view(complex)
        kept = abs(np.vdot(sent, heard)) / (np.linalg.norm(sent) * np.linalg.norm(heard))
        leaked.append(1 - kept**2)
    return np.array(leaked)


def predicted(limit: float) -> float:
    """1 − |c|², averaged over the offsets."""
    offsets = limit * (np.arange(1000) + 0.5) / 1000
    return float(np.mean(1 - (np.sinc(offsets) / np.sinc(offsets / BLOCK)) ** 2))


def main(out: Path, rounds: int) -> pd.DataFrame:
    with warnings.catch_warnings():
        # The largest offsets would ruin training, as the link warns, but they are the subject here.
        warnings.filterwarnings("ignore", "link.impairments.cfo", otaflsim.SimulationWarning)
        samples = pd.DataFrame([simulated(x, rounds, seed) for seed, x in enumerate(OFFSETS)])
    table = pd.DataFrame({"cfo": OFFSETS, "predicted": map(predicted, OFFSETS)})
    table = table.assign(simulated=samples.mean(axis=1), standard_error=samples.sem(axis=1))
    with style.canvas() as (figure, ax):
        ax.loglog(table["cfo"], table["predicted"], "k--", label="Closed form")
        points = table["cfo"], table["simulated"], table["standard_error"]
        markers = style.line(0) | {"linestyle": ""}
        ax.errorbar(*points, label="Simulated, ± standard error", **markers)
        ax.set_xlabel("Largest carrier offset (subcarrier spacings)")
        ax.set_ylabel("Leaked share of power")
        ax.legend()
        style.save(figure, out / "cfo_leakage.pdf", table)
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/cfo"), help="output folder")
    parser.add_argument("--quick", action="store_true", help="50 rounds instead of 500")
    options = parser.parse_args()
    print(main(options.out, 50 if options.quick else 500).to_string(index=False))
