"""Attackers that send noise."""

from __future__ import annotations

from otaflsim.core import draws
from otaflsim.core.lazy import torch
from otaflsim.links.attacks.base import Attack, Honest
from otaflsim.links.round import Round


class Noise(Attack):
    """Each attacker sends its own Gaussian noise, with the rms of the largest honest upload."""

    def forge(self, upload: torch.Tensor, honest: Honest, round: Round) -> torch.Tensor:
        noise = draws.normal(round.keys, round.d, upload)
        return noise * (honest.largest_rms / noise.square().mean(1, keepdim=True).sqrt())
