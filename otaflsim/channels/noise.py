"""Draws of Gaussian and impulsive noise."""

from __future__ import annotations

import math

from otaflsim.core.draws import Draws
from otaflsim.core.lazy import np, torch


def complex_normal(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Draw independent CN(0, 1) values."""
    return rng.normal(scale=math.sqrt(0.5), size=(*shape, 2)).view(complex)[..., 0]


def stable(draws: Draws, shape: tuple[int, ...], alpha: float) -> torch.Tensor:
    """Draw complex noise with independent, symmetric α-stable parts. At α = 2 it is CN(0, 1).

    Each part has the characteristic function exp(−|ω/2|^α) (Chambers-Mallows-Stuck sampler).
    """
    first, second = draws.symmetric(*shape, 2, 2).unbind(-1)
    angle, weight = first * (math.pi / 2), -((1 - second) / 2).clamp_max(1 - 2**-53).log()
    parts = torch.sin(alpha * angle) / torch.cos(angle) ** (1 / alpha)
    parts *= (torch.cos((1 - alpha) * angle) / weight) ** (1 / alpha - 1)
    return torch.view_as_complex(parts / 2)
