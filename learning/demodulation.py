"""Meta-learn a 16-QAM demodulator over the air, and test it on new devices that send few pilots.

Each method trains once for each seed and uplink SNR, with step sizes that [tune] chooses at 16
pilots. Then, for each number of pilots, the size and the number of the adaptation steps are chosen
on held-out symbols of the training devices. The classical receivers see the same pilots and symbols
as the networks. No network is meta-trained for fewer than 16 pilots, which omit some symbols.

    python learning/demodulation.py --out runs/demod [--seeds 0 1 2] [--snr-db -10 10] [--quick]
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn

import otaflsim
from otaflsim import tasks
from otaflsim.core.keys import Key
from otaflsim.data import DataConfig, Samples
from otaflsim.tasks.demodulation import classical_error_rate

ALONE = "Training alone"
PILOTS = 16  # for which the networks are meta-trained
CHOOSERS = 100  # the training devices on which the adaptation is chosen
CLASSICAL = {
    "MMSE estimate": "mmse",
    "Widely linear estimate": "widely-linear",
    "Known channel and distortion": "known",
}


@dataclass(frozen=True)
class Size:
    rounds: int = 600
    devices: int = 1000
    new_devices: int = 200
    pilots: tuple[int, ...] = (2, 4, 8, 16, 32)
    inner_alphas: tuple[float, ...] = (0.03, 0.1, 0.3)
    betas: tuple[float, ...] = (0.005, 0.015, 0.05)
    alphas: tuple[float, ...] = (0.01, 0.03, 0.1, 0.3, 1.0)
    steps: tuple[int, ...] = (1, 3, 10, 30, 100, 300, 1000, 3000, 10_000)
    """With `alphas`, the adaptations among which each number of pilots chooses."""
    patience: int = 1000
    """The search goes beyond so many steps only while its longest adaptation is its best."""


QUICK = Size(2, 25, 10, (4, 16), (0.1,), (0.01,), (0.1,), (1,))


class Trained(NamedTuple):
    label: str
    snr_db: float | None
    """The SNR of the uplink over which the model was trained, if it was trained."""
    model: nn.Module


def data_table(size: Size) -> dict[str, Any]:
    clients = {"clients": size.devices + size.new_devices, "new_clients": size.new_devices}
    return {"name": "demodulation", "validation_fraction": 0.2, "scaling": "none"} | clients


def config(size: Size, seeds: Sequence[int], snrs_db: Sequence[float]) -> dict[str, Any]:
    schedule = {"name": "cosine", "rounds": size.rounds}
    shared = {"batch_size": PILOTS, "adapt_samples": PILOTS, "optimizer": "adam"}
    # Each method draws 32 symbols of a device in a round, and sends as many entries as the others.
    joint = {"name": "fedsgd", "batch_size": 32, "alpha": 0.1, "adapt_steps": 10}
    cases = [
        {"label": "OTA-FOMAML", "algorithm": {"name": "fomaml"}},
        {"label": "OTA-MAML", "algorithm": {"name": "maml"}},
        {"label": "FedSGD, then adapted", "algorithm": joint},
    ]
    return {
        "rounds": size.rounds,
        "eval_every": size.rounds,
        "clients_per_round": 20,
        "threads": 1,
        "data": data_table(size),
        "model": {"name": "mlp", "hidden": [10, 30, 30]},
        "algorithm": shared | {"schedule": schedule},
        "tune": {"algorithm.alpha": list(size.inner_alphas), "algorithm.beta": list(size.betas)},
        "sweep": {"seed": list(seeds), "link.snr_db": list(snrs_db), "cases": cases},
    }


def logits(weights: list[Tensor], x: Tensor) -> Tensor:
    """Each device's own dense network, on its ``x`` [devices, m, 2]."""
    for layer, (matrix, bias) in enumerate(zip(weights[::2], weights[1::2], strict=True)):
        x = torch.baddbmm(bias[:, None], x.relu() if layer else x, matrix.mT)
    return x


def stacked(devices: Sequence[Samples], count: int | None = None) -> tuple[Tensor, Tensor]:
    x, y = zip(*((own.x[:count], own.y[:count]) for own in devices), strict=True)
    return torch.stack(x), torch.stack(y)


def error_rates(
    model: nn.Module,
    pilots: tuple[Tensor, Tensor],
    tested: tuple[Tensor, Tensor],
    alpha: float,
    steps: Sequence[int],
) -> Iterator[float]:
    """The symbol error rate after each of so many ``steps``, which all devices take at once."""
    weights = [w.detach().expand(len(pilots[0]), *w.shape).clone() for w in model.parameters()]
    for step in range(1, max(steps) + 1):
        live = [w.detach().requires_grad_() for w in weights]
        outputs = logits(live, pilots[0]).mT
        loss = nn.functional.cross_entropy(outputs, pilots[1], reduction="none").mean(1).sum()
        for w, slope in zip(weights, torch.autograd.grad(loss, live), strict=True):
            w.sub_(slope, alpha=alpha)
        if step in steps:
            yield float((logits(weights, tested[0]).argmax(2) != tested[1]).double().mean())


def best_adaptation(rates: dict[float, Iterator[float]], size: Size) -> tuple[float, int]:
    """The best α and number of steps, given each α's error rates after ``size.steps``."""
    tried: list[tuple[float, int, float]] = []
    for steps in size.steps:
        tried += [(next(own), steps, alpha) for alpha, own in rates.items()]
        _, best_steps, best_alpha = min(tried)
        if steps >= size.patience and best_steps < steps:
            break
    return best_alpha, best_steps


def study(models: Sequence[Trained], seed: int, size: Size) -> Iterator[dict[str, Any]]:
    """Yield a row for each method and number of pilots, with the adaptation that it took."""
    table, count = data_table(size), CHOOSERS
    data = tasks.load(DataConfig.parse(table), Key(seed))
    assert data.validation
    held_out, tested = stacked(data.validation[:count]), stacked(data.new_test)
    best_snr_db = max(own.snr_db for own in models if own.snr_db is not None)
    for pilots in size.pilots:
        seen, new = stacked(data.train[:count], pilots), stacked(data.new_train, pilots)
        for label, snr_db, model in models:
            if pilots != PILOTS and snr_db not in (None, best_snr_db):
                continue  # neither figure shows this point
            rates = {a: error_rates(model, seen, held_out, a, size.steps) for a in size.alphas}
            alpha, steps = best_adaptation(rates, size)
            [rate] = error_rates(model, new, tested, alpha, [steps])
            chosen = {"snr_db": snr_db, "alpha": alpha, "steps": steps}
            yield {"label": label, "pilots": pilots, "ser": rate} | chosen
        for label, channel in CLASSICAL.items():
            rate = classical_error_rate(table, seed, pilots, channel)
            yield {"label": label, "pilots": pilots, "ser": rate}


def draw(results: pd.DataFrame, out: Path) -> None:
    """Draw the error rate against the pilots at the best uplink SNR, and against that SNR."""
    pilots, snr, y = "Pilots", "Uplink SNR (dB)", "Symbol error rate"
    at_best_snr = results.snr_db.isna() | (results.snr_db == results.snr_db.max())
    figures = [
        ("demodulation", pilots, results.pilots, at_best_snr, "xy"),
        ("demodulation-snr", snr, results.snr_db, results.pilots == PILOTS, "y"),
    ]
    for name, x, values, shown, log in figures:
        rows = results[["seed", "label"]].assign(**{x: values, "status": "done", y: results.ser})
        for suffix in ("pdf", "png"):
            otaflsim.plot(rows[shown], x=x, y=y, log=log, band="se", out=out / f"{name}.{suffix}")


def main(arguments: Sequence[str] | None = None) -> pd.DataFrame:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/demodulation"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument(
        "--snr-db", type=float, nargs="+", default=[-30, -20, -10, 10], help="the uplink's SNRs"
    )
    parser.add_argument("--quick", action="store_true", help="a tiny size, to see that it runs")
    options = parser.parse_args(arguments)
    size, out = QUICK if options.quick else Size(), options.out
    torch.set_num_threads(1)
    table = config(size, options.seeds, options.snr_db)
    runs = otaflsim.sweep(table, out / "training").drop_duplicates("point")
    if (runs.status != "done").any():
        raise RuntimeError(f"{out / 'training'}: some runs did not finish")
    rows = []
    for seed, own in runs.groupby("seed"):
        loaded = [otaflsim.load(out / "training" / "points" / point) for point in own.point]
        models = list(map(Trained, own.label, own["link.snr_db"], (run.model for run in loaded)))
        # These are the weights from which the others start.
        initial = loaded[0].config.model.initialise((2,), 16, Key(seed).child("weights"))
        models.append(Trained(ALONE, None, initial))
        rows += [{"seed": seed} | row for row in study(models, seed, size)]
    results = pd.DataFrame(rows).assign(version=otaflsim.__version__)
    results.to_csv(out / "demodulation-runs.csv", index=False)
    draw(results, out)
    return results


if __name__ == "__main__":
    means = main().groupby(["label", "snr_db", "pilots"], sort=False, dropna=False).ser.mean()
    print(means.unstack().round(3).to_string())
