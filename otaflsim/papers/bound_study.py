"""Theorem 1 against measurement, on a non-convex problem whose constants are known.

Half of the clients are of each of two kinds, with f_n(w) = a_n Σ_i (1 − cos(w_i − c_n)). At
heterogeneity h, (a, c) is (1, h) or (1 − 0.8h, −h). So L = ρ = 1 and G = √d, for every w.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.settings import suggest
from otaflsim.core.version import __version__
from otaflsim.figures.cells import write_cells
from otaflsim.figures.plotting import publish
from otaflsim.figures.request import make_chart
from otaflsim.figures.results import gather
from otaflsim.theory.convergence import Theorem1

DIMENSION = 2
START = 1.5
"""Every entry of w⁰."""
_METRIC = "mean_squared_gradient"


@dataclass(frozen=True)
class Point:
    """One setting of the study."""

    mu_h: float = 1.0
    sigma_h: float = 0.5
    sigma_g: float = 1e-3
    clients: int = 10
    alpha: float = 0.3
    beta: float = 0.1
    heterogeneity: float = 1.0
    rounds: int = 20_000

    def __post_init__(self) -> None:
        if self.clients % 2:
            raise InputError(f"clients: give an even number, not {self.clients}")
        if not 0 <= self.heterogeneity <= 1:
            raise InputError(f"heterogeneity: give a number from 0 to 1, not {self.heterogeneity}")
        if not self.mu_h > 0:
            raise InputError(f"mu_h: give a number above 0, not {self.mu_h}")

    def kinds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the amplitude a and the centre c of the two kinds of client, each [2, 1]."""
        h = self.heterogeneity
        return np.array([[1], [1 - 0.8 * h]]), np.array([[h], [-h]])

    def theorem(self) -> Theorem1:
        """Return Theorem 1 with the constants of this setting."""
        a, c = self.kinds()
        # F is a sum of equal, periodic functions of one entry each.
        offset = np.append(START, np.linspace(-np.pi, np.pi, 20_001)) - c
        entry = (a * (1 - np.cos(offset - self.alpha * a * np.sin(offset)))).mean(axis=0)
        # Assumption 3 bounds values, but the proof uses it for gradients. This σ meets both.
        wave = abs(np.diff(a * np.exp(1j * c), axis=0).item()) / 2
        values = (DIMENSION * (np.ptp(a) / 2 + wave)) ** 2
        return Theorem1(
            gap=DIMENSION * (entry[0] - entry.min()),
            L=1,
            G=DIMENSION**0.5,
            rho=1,
            sigma=max(values, DIMENSION**0.5 * wave),
            d=DIMENSION,
            **{name: value for name, value in vars(self).items() if name != "heterogeneity"},
        )


AXES: Mapping[str, Sequence[float]] = {
    "mu_h": (0.25, 0.5, 0.75, 1, 1.5, 2),
    "sigma_h": (0, 0.5, 1, 2, 3, 4),
    "sigma_g": (0.001, 0.01, 0.1, 0.3, 1),
    "clients": (2, 10, 100, 1000, 10_000, 100_000, 1_000_000),
    "alpha": (0, 0.1, 0.2, 0.3, 0.4, 0.5),
    "beta": (0.01, 0.03, 0.1, 0.3, 1),
    "heterogeneity": (0, 0.25, 0.5, 0.75, 1),
    "rounds": (10, 100, 1000, 10_000, 100_000),
}


def _channel(point: Point, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw the channel of the paper's equation 13: mean gains [T, 2, 1] and noise [T, d].

    Gains are gamma distributed, since the mean of any number of those is one draw. The theorem
    knows only their mean and variance.
    """
    key, size = Key(seed).child("bound study"), (point.rounds, 2, 1)
    variance = point.sigma_h**2 / (point.clients / 2)
    gains = np.full(size, float(point.mu_h))
    if variance:
        scale = variance / point.mu_h
        gains = key.child("fading").numpy().gamma(point.mu_h / scale, scale, size)
    return gains, key.child("noise").numpy().normal(0, point.sigma_g, (point.rounds, DIMENSION))


def measure(point: Point, seeds: int) -> np.ndarray:
    """Return (1/T) Σ ‖∇F(wᵗ)‖² along OTA-FOMAML's path, for each seed below ``seeds``."""
    a, c = point.kinds()
    draws = [_channel(point, seed) for seed in range(seeds)]
    gains, noise = (np.stack(parts, axis=1) for parts in zip(*draws, strict=True))
    weights, inner = gains * a / 2, point.alpha * a
    path = np.full((point.rounds, seeds, 1, DIMENSION), START)
    for t in range(point.rounds - 1):
        offset = path[t] - c
        received = (weights[t] * np.sin(offset - inner * np.sin(offset))).sum(axis=1) + noise[t]
        path[t + 1, :, 0] = path[t, :, 0] - point.beta * received
    offset = path - c
    gradients = (1 - inner * np.cos(offset)) * a * np.sin(offset - inner * np.sin(offset))
    return (gradients.mean(axis=2) ** 2).sum(axis=2).mean(axis=0)


def run_study(
    out: Path,
    *,
    quick: bool = False,
    base: Point | None = None,
    axes: Mapping[str, Sequence[float]] = AXES,
) -> pd.DataFrame:
    """Vary each of ``axes`` alone about ``base``; write theorem1.pdf, .png and .csv into ``out``.

    There are five seeds; ``quick`` takes two, and a hundredth of the rounds. Returns a row to a
    point: ``key``, ``value``, and the ``measured`` mean beside the ``printed`` and ``corrected``
    bounds. theorem1-runs.csv has those rows, with the version of otaflsim.
    """
    base, seeds = base or Point(), 2 if quick else 5
    for name in set(axes) - set(vars(base)):
        raise InputError(f"{name} is not a setting of the study; {suggest(name, vars(base))}")
    charts, summary = [], []
    for name, values in axes.items():
        key = f"algorithm.{name}" if name in ("alpha", "beta") else name
        points = [replace(base, **{name: value}) for value in values]  # type: ignore[arg-type]
        if quick:
            points = [replace(point, rounds=max(point.rounds // 100, 1)) for point in points]
        rows = []
        for point in dict.fromkeys(points):
            theorem, value = point.theorem(), getattr(point, name)
            measured, printed = measure(point, seeds), theorem.printed()
            corrected = theorem.corrected()
            summary.append((name, value, measured.mean(), printed, corrected))
            lines = {
                "Measured": measured,
                "Theorem 1, as printed": np.full(seeds, printed),
                "Corrected": np.full(seeds, corrected),
            }
            for label, line in lines.items():
                rows += [(label, seed, value, "done", level) for seed, level in enumerate(line)]
        table = pd.DataFrame(rows, columns=["label", "seed", key, "status", _METRIC])
        chart = make_chart(gather([table]), x=key, value=_METRIC)
        is_geometric = name in ("sigma_g", "clients", "beta", "rounds")
        charts.append(replace(chart, log="xy" if is_geometric else "y"))
    for suffix in (".pdf", ".png"):
        publish(charts, "page" if len(charts) > 1 else "column", Path(out) / f"theorem1{suffix}")
    table = pd.DataFrame(summary, columns=["key", "value", "measured", "printed", "corrected"])
    write_cells(table.assign(version=__version__), Path(out) / "theorem1-runs.csv")
    return table
