"""Meta-learn channel prediction over the air, and test it on new clients beside Wiener predictors.

Each client moves at its own speed through TDL-A. A sample is a burst of pilots, 1 ms apart, with
z = h + noise: from `WINDOW` of them, predict the next h. Clients learn and adapt on the noisy next
z, and are tested against the true h. Each burst is an independent draw of the fading, so no two
windows overlap. It takes about 2 minutes of one core.

    python learning/channel_prediction.py --out runs/prediction [--seeds 0 1 2] [--quick]
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf, isnan
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import pandas as pd
import torch
from scipy.special import j0
from torch import Tensor, nn

import otaflsim
from otaflsim.channels.base import CHANNELS, Grid
from otaflsim.core.keys import Key

WINDOW, PERIOD_SECONDS = 8, 1e-3
NOISE = 0.01  # the power of a pilot's noise, where E|h|² = 1
SLOWEST_MPS, FASTEST_MPS = 1.0, 30.0
CHANNEL = CHANNELS.build({"name": "tdl", "carrier_hz": 3.5e9, "speed_mps": FASTEST_MPS})
SPEEDS = torch.linspace(SLOWEST_MPS, FASTEST_MPS, 291).tolist()  # stands for their uniform law

# Each method draws 32 samples of a client in a round, and sends as many entries as the others.
# Its step sizes are the best of four settings for seed 0's validation clients, with 16 samples and
# 150 rounds: α in (0.03, 0.1) and β in (0.03, 0.1), or for FedSGD β in (0.01, 0.03, 0.1, 0.3).
ADAPT_STEPS = 3
SHARED = {"adapt_steps": ADAPT_STEPS, "optimizer": "adam"}
META = SHARED | {"alpha": 0.1, "beta": 0.1, "inner_steps": ADAPT_STEPS, "batch_size": 8}
FEDSGD, BOUND = "OTA-FedSGD, then adapted", "Wiener, own correlation"
ALGORITHMS: dict[str, dict[str, Any]] = {
    "OTA-FOMAML": META | {"name": "fomaml"},
    "OTA-MAML": META | {"name": "maml"},
    FEDSGD: SHARED | {"name": "fedsgd", "beta": 0.03, "batch_size": 32},
}
LINK = {"scheme": "analog", "channel": "rayleigh", "snr_db": 10}
# For each method and number of samples, the validation clients choose among these.
ALPHAS = (0.0, 0.01, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2, 0.3, 0.5)
RIDGES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)


@dataclass(frozen=True)
class Size:
    rounds: int = 400
    training_clients: int = 40
    validation_clients: int = 30
    new_clients: int = 50
    bursts: int = 128
    """That a client has to learn from, and again to be tested on."""
    adapt_samples: Sequence[int] = (1, 2, 4, 8, 16, 32, 64)


QUICK = Size(3, 3, 1, 2, 32, (2, 16))


class Client(NamedTuple):
    """Windows are [bursts, I and Q, WINDOW], oldest first, and targets [bursts, I and Q, 1]."""

    x: Tensor
    y: Tensor
    x_test: Tensor
    y_test: Tensor
    speed_mps: float


Predictor = Callable[[Tensor], Tensor]
Learner = Callable[[Tensor, Tensor], Predictor]


def draw_client(key: Key, speed_mps: float, bursts: int) -> Client:
    # Fading depends on speed × time alone, so one channel, calibrated once, serves every speed.
    step = PERIOD_SECONDS * speed_mps / FASTEST_MPS
    instants = tuple(step * pilot for pilot in range(WINDOW + 1))
    # Over one subcarrier the channel is flat, and its gain is the sum of the taps.
    grid = Grid(bandwidth_hz=15e3, population=2 * bursts, instants=instants)
    taps = CHANNEL.draw(key, range(2 * bursts), grid)
    assert taps.gains_at is not None
    h = taps.gains_at[:, :, 0].sum(-1).T / taps.mean_power.sqrt()[:, None]
    # Jakes's spectrum is symmetric, so the best filter is real: every method filters I and Q alike.
    h = torch.stack([h.real, h.imag], 1).float()
    noise = torch.from_numpy(key.child("pilot noise").numpy().standard_normal(h.shape)).float()
    own, test = (h + (NOISE / 2) ** 0.5 * noise).split(bursts)
    return Client(own[..., :-1], own[..., -1:], test[..., :-1], h[bursts:, :, -1:], speed_mps)


def draw_clients(key: Key, count: int, bursts: int) -> list[Client]:
    speeds = key.child("speeds").numpy().uniform(SLOWEST_MPS, FASTEST_MPS, count)
    return [draw_client(key.child(n), float(speed), bursts) for n, speed in enumerate(speeds)]


def covariance(speed_mps: float) -> Tensor:
    """E[z·zᴴ] of a burst, [WINDOW + 1, WINDOW + 1]: J₀(2π·f_D·T·lag), and the noise at lag 0."""
    phase = 2 * torch.pi * CHANNEL.doppler_hz * speed_mps / FASTEST_MPS * PERIOD_SECONDS
    pilots = torch.arange(WINDOW + 1.0, dtype=torch.float64)
    lags = (pilots[:, None] - pilots).numpy()
    return torch.from_numpy(j0(phase * lags) + NOISE * (lags == 0))


COVARIANCES = torch.stack([covariance(speed) for speed in SPEEDS])


def linear(weights: Tensor) -> Predictor:
    return lambda x: x @ weights.to(x.dtype)


def wiener(covariance: Tensor) -> Predictor:
    """w = R⁻¹r, for the window's covariance R and its correlation r with the next gain.

    Where that is the client's own covariance, its NMSE is 1 − rᵀR⁻¹r.
    """
    return linear(torch.linalg.solve(covariance[:-1, :-1], covariance[:-1, -1:]))


def wiener_at_likeliest_speed(x: Tensor, y: Tensor) -> Predictor:
    """Knows Jakes's spectrum and the noise. It minimises log det C + mean zᴴC⁻¹z over `SPEEDS`."""
    z = torch.cat([x, y], -1).flatten(0, 1).double()
    measured = z.T @ z / len(x)
    cost = COVARIANCES.logdet() + (COVARIANCES.inverse() * measured).sum((1, 2))
    return wiener(COVARIANCES[cost.argmin()])


def least_squares(x: Tensor, y: Tensor, ridge: float, prior: Tensor) -> Predictor:
    """The w [WINDOW, 1] that minimises ‖Xw − y‖² + ridge·‖w − prior‖²."""
    x, y = x.flatten(0, 1), y.flatten(0, 1)
    gram = x.T @ x + ridge * torch.eye(WINDOW)
    return linear(torch.linalg.solve(gram, x.T @ y + ridge * prior))


def network(seed: int) -> nn.Module:
    """Linear, as the Wiener predictor is. Its two layers let training shape how it adapts."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        layer = partial(nn.Linear, bias=False)
        return nn.Sequential(layer(WINDOW, WINDOW), layer(WINDOW, 1))


def descend(x: Tensor, y: Tensor, model: nn.Module, alpha: float) -> Predictor:
    """What ``run.personalise(x, y, alpha=alpha)`` gives, but quick enough for a search over α."""
    first, second = (weights.detach().requires_grad_() for weights in model.parameters())
    for _ in range(ADAPT_STEPS):
        loss = (x @ first.T @ second.T - y).square().mean()
        slopes = torch.autograd.grad(loss, (first, second))
        first, second = first - alpha * slopes[0], second - alpha * slopes[1]
    return linear((second @ first).T.detach())


@torch.no_grad()
def nmse(predict: Predictor, client: Client) -> float:
    """Σ|ĥ − h|²/Σ|h|² over the client's test bursts."""
    error = float((predict(client.x_test) - client.y_test).norm() / client.y_test.norm()) ** 2
    return inf if isnan(error) else error  # a step size that diverged must never be chosen


def after_adapting(learn: Learner, clients: Sequence[Client], samples: int) -> float:
    """The mean NMSE of ``clients`` that each learn from their first bursts."""
    return fmean(nmse(learn(c.x[:samples], c.y[:samples]), c) for c in clients)


def train(
    algorithm: dict[str, Any], clients: list[Client], seed: int, rounds: int, out: Path
) -> Any:
    config = {"seed": seed, "rounds": rounds, "eval_every": 200, "threads": 1, "link": LINK}
    schedule = {"name": "cosine", "rounds": rounds}
    config |= {"objective": "regression", "algorithm": algorithm | {"schedule": schedule}}
    result = otaflsim.run(config, out, network(seed), [client[:4] for client in clients])
    if result.status != "done":
        raise RuntimeError(f"{out}: {result.message}")
    return otaflsim.load(out, model=network(seed))


def study(seed: int, size: Size, out: Path) -> list[dict[str, Any]]:
    """A row for each method and number of samples, with the step size or ridge that it took."""
    training, validation, new = (
        draw_clients(Key(seed).child(group), getattr(size, f"{group}_clients"), size.bursts)
        for group in ("training", "validation", "new")
    )
    choices: dict[str, dict[float | None, Learner]] = {}
    runs = {
        label: train(algorithm, training, seed, size.rounds, out / f"{algorithm['name']}-{seed}")
        for label, algorithm in ALGORITHMS.items()
    }
    for label, run in runs.items():
        choices[label] = {a: partial(descend, model=run.model, alpha=a) for a in ALPHAS}
    # Three steps may hold FedSGD back, so its filter is also the prior of an exact fit.
    first, second = (weights.detach() for weights in runs[FEDSGD].model.parameters())
    priors = {"from FedSGD": (second @ first).T, "alone": torch.zeros(WINDOW, 1)}
    for name, prior in priors.items():
        fit = partial(least_squares, prior=prior)
        choices[f"Least squares, {name}"] = {r: partial(fit, ridge=r) for r in RIDGES}
    choices["Wiener, estimated speed"] = {None: wiener_at_likeliest_speed}

    rows: list[dict[str, Any]] = []
    for label, learners in choices.items():
        for samples in size.adapt_samples:
            errors = {c: after_adapting(own, validation, samples) for c, own in learners.items()}
            chosen = min(errors, key=errors.__getitem__)
            error = after_adapting(learners[chosen], new, samples)
            rows.append({"label": label, "samples": samples, "chosen": chosen, "nmse": error})
    fixed: dict[str, Callable[[Client], Predictor]] = {
        BOUND: lambda client: wiener(covariance(client.speed_mps)),
        "Wiener, mean correlation": lambda _: wiener(COVARIANCES.mean(0)),
        "Hold the last value": lambda _: lambda x: x[..., -1:],
    }
    for label, predictor in fixed.items():
        rows.append({"label": label, "nmse": fmean(nmse(predictor(c), c) for c in new)})
    return [{"seed": seed} | row for row in rows]


def main(arguments: Sequence[str] | None = None) -> pd.DataFrame:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/prediction"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--quick", action="store_true", help="a tiny size, to see that it runs")
    options = parser.parse_args(arguments)
    size = QUICK if options.quick else Size()
    results = pd.DataFrame(row for seed in options.seeds for row in study(seed, size, options.out))
    results["version"] = otaflsim.__version__
    results.to_csv(options.out / "channel-prediction-runs.csv", index=False)
    draw(results, options.out)
    return results


def draw(results: pd.DataFrame, out: Path) -> None:
    """Seeds differ most in their clients' speeds, so each is divided by its own bound."""
    x, y = "Adaptation samples", "NMSE / the Wiener bound"
    bound = results[results.label == BOUND].set_index("seed").nmse
    columns = {x: results.samples, "status": "done", y: results.nmse / results.seed.map(bound)}
    table = results[["seed", "label"]].assign(**columns)
    for suffix in ("pdf", "png"):
        file = out / f"channel-prediction.{suffix}"
        # Three fixed steps can diverge on a client's few samples, far above the other points.
        otaflsim.plot(table, x=x, y=y, log="xy", ylim=(0.9, 12), width="page", out=file)


if __name__ == "__main__":
    means = main().groupby(["label", "samples"], sort=False, dropna=False).nmse.mean()
    print(means.unstack().round(3).to_string())
