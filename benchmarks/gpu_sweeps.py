"""Runs the two sweeps of `make gpu-check`, and holds each to a result that is found another way."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch

import otaflsim

# An accuracy is left out, because rounding can flip a near-tie.
_COMPARED = ["round", "loss", "grad_norm", "test_loss", "mse", "nmse", "energy", "airtime_seconds"]


def lockstep(device: str, rounds: int, out: Path) -> None:
    """Sweep a dense network over points that train together, and run the last point alone."""
    config = {"rounds": rounds, "device": device, "data.clients": 20}
    config |= {"model.name": "mlp", "model.hidden": [64]}
    axes = {"algorithm.beta": [0.01, 0.03], "link.sigma_g": [0.001, 0.003, 0.01, 0.03]}
    started = time.perf_counter()
    rows = otaflsim.sweep(config | {"sweep": axes}, out / "lockstep")
    swept = time.perf_counter()
    point = {key: values[-1] for key, values in axes.items()}
    alone = otaflsim.run(config | point, out / "alone").metrics
    print(f"8 points: {swept - started:.1f} s; one alone: {time.perf_counter() - swept:.1f} s")
    np.testing.assert_equal(set(rows["status"]), {"done"})
    together = rows[(rows[list(point)] == list(point.values())).all(axis=1)]
    for name in _COMPARED:
        np.testing.assert_allclose(together[name], alone[name], rtol=2e-3, err_msg=name)
    print("The point equals its separate run.")


def link_only(device: str, rounds: int, out: Path) -> None:
    """Sweep links, which happens on the CPU, and send the same updates from the device."""
    out.mkdir(parents=True, exist_ok=True)
    updates = np.random.default_rng(0).standard_normal((20, 512), np.float32)
    np.save(out / "updates.npy", updates)
    config = {"rounds": rounds, "updates.path": str(out / "updates.npy"), "link.snr_db": 0}
    schemes = ["analog", "inversion", "blind", "digital"]
    rows = otaflsim.sweep(config | {"sweep": {"link.scheme": schemes}}, out / "link-only")
    rows, on_device = rows.set_index("link.scheme"), torch.from_numpy(updates).to(device)
    for scheme in schemes:
        link, row = otaflsim.make_link({"scheme": scheme, "snr_db": 0}), rows.loc[scheme]
        errors = link.simulate(on_device, rounds=rounds)["mse"]
        print(f"{scheme}: MSE {row['mse']:.4g} in the sweep, and {errors.mean():.4g} on {device}")
        # A device's large draws equal the CPU's in law only.
        spread = np.hypot(row["mse_sem"], errors.sem())
        np.testing.assert_allclose(errors.mean(), row["mse"], 0, 4 * spread, equal_nan=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=20, help="the links get 50 times as many")
    options = parser.parse_args()
    lockstep(options.device, options.rounds, options.out)
    link_only(options.device, 50 * options.rounds, options.out)
