"""The phases of a surface that favour the weakest client, jointly with the server's beam."""

from __future__ import annotations

from otaflsim.channels.surface import Cascade
from otaflsim.core.lazy import torch

_STEPS = 100
_MOMENTUM = 0.8
_FIRST_SHARPNESS = 0.5
_ANNEALING = 40  # over the search, steps shrink and the minimum sharpens by this factor
_TINY = 1e-150


def max_min_phases(paths: Cascade) -> torch.Tensor:
    """Search for phases [..., L] that maximise min_n |h_nᵀf|, jointly with a unit beam f.

    The problem is not convex. The search ascends a soft minimum, and returns the best point that it
    visited. For one client and one antenna it starts at the optimum. Leading axes of ``paths`` are
    solved independently.
    """
    direct, first, second = paths.direct, paths.to_surface, paths.to_server
    mean_power = _power(direct).sum(-1, True) + _power(first).sum(-1, True) * second.shape[-2]
    beam = _unit(direct.mH @ (1 / mean_power.clamp_min(_TINY)).to(direct))
    turn = torch.exp(1j * (direct @ beam).angle()) / mean_power.clamp_min(_TINY)
    phases = best = ((second.mT @ beam).conj() * (first.mH @ turn)).angle()

    record = torch.zeros_like(phases[..., :1, :])
    spin, swing = torch.zeros_like(phases), torch.zeros_like(beam)
    for step in range(_STEPS):
        theta = torch.polar(torch.ones_like(phases), phases)
        through = theta * (second.mT @ beam)
        gain = direct @ beam + first @ through
        power = _power(gain).clamp_min(_TINY)
        weakest = power.amin(-2, keepdim=True)
        best, record = torch.where(weakest > record, phases, best), weakest.fmax(record)

        # The gradient of Σ w_n·log|gain_n|², where the weights w_n favour the weak.
        cooled = _ANNEALING ** (step / _STEPS)
        pull = gain.conj() * ((weakest / power) ** (_FIRST_SHARPNESS * cooled) / power)
        on_elements = first.mT @ pull
        slope = -(through * on_elements).imag
        spin = _MOMENTUM * spin + (1 - _MOMENTUM) * _unit(slope) * slope.shape[-2] ** 0.5
        phases = phases + spin / cooled
        if beam.shape[-2] > 1:
            uphill = (direct.mT @ pull + second @ (theta * on_elements)).conj()
            along_sphere = uphill - beam * (beam.conj() * uphill).sum(-2, keepdim=True)
            swing = _MOMENTUM * swing + (1 - _MOMENTUM) * _unit(along_sphere)
            beam = _unit(beam + swing / cooled)
    return best[..., 0]


def _power(values: torch.Tensor) -> torch.Tensor:
    return (values * values.conj()).real


def _unit(columns: torch.Tensor) -> torch.Tensor:
    return columns * _power(columns).sum(-2, keepdim=True).clamp_min(_TINY**2).rsqrt()
