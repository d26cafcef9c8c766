"""The search for the beam that is best for the weakest client, by a C kernel or by torch."""

from __future__ import annotations

from ctypes import CDLL, c_float, c_long, c_void_p
from pathlib import Path

from otaflsim.core import native
from otaflsim.core.lazy import torch

BLOCKED = 1e-30
"""The power gain, 300 dB below the mean, under which a channel counts as blocked. Inverting a
weaker one would overflow single precision."""
_MOMENTUM = 0.8
_FIRST_SHARPNESS = 0.5
_ANNEALING = 40  # over the search, steps shrink and the minimum sharpens by this factor


def max_min_beam(response: torch.Tensor, iterations: int) -> torch.Tensor:
    """Search for the unit beam f [..., antennas, K] that maximises min |H f| on each bin.

    H is [..., N, antennas, K], and the minimum is over the clients that are not blocked. The search
    starts from the beam that is best for orthogonal channels, and ascends a soft minimum on the
    unit sphere. It returns the best beam that it visited.
    """
    channels = response.reshape(-1, *response.shape[-3:])
    library = native.load(Path(__file__).with_suffix(".c"))
    if isinstance(library, native.Unavailable):
        library.report("beam search")
    if isinstance(library, CDLL) and channels.is_cpu and not channels.requires_grad:
        beams = _in_c(library, channels, iterations)
    else:
        beams = _in_torch(channels, iterations)
    return beams.reshape(*response.shape[:-3], *response.shape[-2:])


def _in_c(library: CDLL, response: torch.Tensor, iterations: int) -> torch.Tensor:
    response = response.to(torch.complex128).resolve_conj().contiguous()
    batch, clients, antennas, bins = response.shape
    beams = response.new_empty(batch, antennas, bins)
    vectors = 2 * clients * antennas + 4 * clients + 8 * antennas
    scratch = response.new_empty(vectors, c_long.in_dll(library, "vector_bytes").value // 16)
    library.search(
        *map(c_long, (*response.shape, iterations)),
        *map(c_float, (BLOCKED, _MOMENTUM, _FIRST_SHARPNESS, _ANNEALING)),
        *(c_void_p(each.data_ptr()) for each in (response, beams, scratch)),
    )
    return beams


def _in_torch(response: torch.Tensor, iterations: int) -> torch.Tensor:
    channels = response.movedim(-1, 1).flatten(0, 1).contiguous()
    strength = power(channels).sum(-1, keepdim=True)
    # A blocked client is treated as very strong, so that it is never the weakest.
    floor = torch.where(strength > BLOCKED, strength.new_tensor(BLOCKED**2), BLOCKED**-2)
    beam = best = _unit(channels.mH @ ((strength > BLOCKED) / (strength + floor)).to(channels))
    record, velocity = strength.new_zeros(len(channels), 1, 1), torch.zeros_like(beam)
    for step in range(iterations):
        gain = channels @ beam
        received = power(gain) + floor
        weakest = received.amin(1, keepdim=True)
        best, record = torch.where(weakest > record, beam, best), weakest.fmax(record)
        cooled = _ANNEALING ** (step / iterations)
        pull = gain * ((weakest / received) ** (_FIRST_SHARPNESS * cooled) / received)
        uphill = (pull.mH @ channels).mH
        along_sphere = uphill - beam * (beam.conj() * uphill).sum(1, keepdim=True)
        velocity = _MOMENTUM * velocity + (1 - _MOMENTUM) * _unit(along_sphere)
        beam = _unit(beam + velocity / cooled)
    return best[..., 0].unflatten(0, (len(response), -1)).mT


def power(values: torch.Tensor) -> torch.Tensor:
    return values.real.square() + values.imag.square()


def _unit(vectors: torch.Tensor) -> torch.Tensor:
    return vectors * power(vectors).sum(1, keepdim=True).clamp_min(1e-300).rsqrt()
