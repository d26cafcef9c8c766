"""The array gain of a client that beamforms along the strongest eigenmode of its channel."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from otaflsim.channels.base import Channel, Grid
from otaflsim.channels.multipath import Multipath
from otaflsim.channels.superposition import frequency_response
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.settings import BadKey

_GAINS = 2**16  # the number of samples of a flat channel, over all the server's antennas
_BATCH, _MOST_BATCHES, _BINS = 256, 8, 64


@dataclass(frozen=True)
class ArrayGain:
    """The gain from a client's beam w: H·w at one server antenna, against one antenna pair's H."""

    power: float
    """The ratio of E|H·w|² to E|H|². It is M if the server has one antenna."""
    mean: float
    """The ratio of E|H·w| to E|H|."""
    law: torch.Tensor
    """Samples of |H·w|, scaled to a mean square of 1."""


def check(channel: Channel) -> None:
    """Raise `BadKey`, for a key of the link, unless ``channel`` can have client antennas."""
    if channel._overrides_draw or not channel._takes_client_arrays:
        problem = f"{channel._label} has taps from only one antenna of each client"
        raise BadKey("client_antennas", f"{problem}; use a channel such as rayleigh, cdl or umi")


def by_client_antenna(response: torch.Tensor, client_antennas: int) -> torch.Tensor:
    """Split H [..., pairs, K] into [..., antennas, M, K]."""
    return response.unflatten(-2, (-1, client_antennas))


def steered(response: torch.Tensor, beams: torch.Tensor) -> torch.Tensor:
    """Compute H·w [..., antennas, K] for H [..., pairs, K or 1] and beams w [..., M, K or 1]."""
    return (by_client_antenna(response, beams.shape[-2]) * beams.unsqueeze(-3)).sum(-2)


def maximum_ratio(rows: torch.Tensor) -> torch.Tensor:
    """Compute gᴴ/‖g‖ for rows g [..., M, K]. A row of zeros gets equal weights."""
    size = (rows.real.square() + rows.imag.square()).sum(-2, keepdim=True).sqrt()
    return torch.where(size > 0, rows.conj() / size, rows.shape[-2] ** -0.5)


def strongest_mode(response: torch.Tensor, client_antennas: int) -> torch.Tensor:
    """Find the unit beams w [..., M, K] with the largest ‖H·w‖, for H [..., pairs, K]."""
    if response.shape[-2] == client_antennas:
        return maximum_ratio(response)
    matrices = by_client_antenna(response, client_antennas).movedim(-1, -3)
    return torch.linalg.eigh(matrices.mH @ matrices).eigenvectors[..., -1].mT


@lru_cache(maxsize=32)
def array_gain(channel: Channel, grid: Grid) -> ArrayGain:
    """Measure the array gain once, from draws that depend on no seed.

    Moments that have a closed form are exact.
    """
    several, sizes, single = grid.client_antennas, [], []
    each = _GAINS // grid.antennas if channel.flat else _BATCH
    for batch in range(1 if channel.flat else max(_MOST_BATCHES // grid.antennas, 1)):
        taps = torch.from_numpy(channel._checked_sample(Key(0).child("array", batch), each, grid))
        edge = int(_BINS * (1 - grid.occupied) / 2) * (taps.shape[-1] > 1)
        response = frequency_response(taps, 0, _BINS)[..., edge : _BINS - edge]
        sizes.append(steered(response, strongest_mode(response, several)).abs().flatten())
        single.append([response.abs().mean(), response.abs().square().mean()])
    law, (mean, power) = torch.cat(sizes), torch.tensor(single).mean(0).tolist()
    rms = float(law.square().mean().sqrt())
    gains = several if grid.antennas == 1 else rms**2 / power, float(law.mean()) / mean
    if grid.antennas == 1 and channel.is_gaussian(grid):
        gains = several, rayleigh_mean_gain(several)
    return ArrayGain(*gains, law / rms)


def rayleigh_mean_gain(client_antennas: int) -> float:
    """Return the mean amplitude gain of M independent Rayleigh antennas over one.

    It is E‖h‖ = Γ(M + ½)/Γ(M), divided by E|h| = Γ(3/2).
    """
    ratio = math.exp(math.lgamma(client_antennas + 0.5) - math.lgamma(client_antennas))
    return ratio / math.gamma(1.5)


def of_population(channel: Channel, key: Key, grid: Grid) -> ArrayGain:
    """Return the `array_gain` of one seed's clients, among whom the strongest count most."""
    band = Grid(grid.bandwidth_hz, grid.antennas, occupied=grid.occupied)
    gain = array_gain(channel, replace(band, client_antennas=grid.client_antennas))
    if channel.path_loss and grid.antennas == 1 and isinstance(channel, Multipath):
        everyone = replace(channel._long_term_grid(grid), client_antennas=grid.client_antennas)
        return (
            replace(gain, mean=_placed_mean(channel, key, everyone))
            if channel._has_fixed_positions
            else gain
        )
    return gain


@lru_cache(maxsize=16)
def _placed_mean(channel: Multipath, key: Key, grid: Grid) -> float:
    """Measure the mean amplitude gain of clients whose positions shape their fading.

    Clients in line of sight are strong, and gain less from their antennas than the others.
    """
    together = alone = 0.0
    for sizes, weights in channel._weighted_group_draws(key, grid, channel._scales(key, grid)):
        together += np.average(np.linalg.norm(sizes, axis=1).mean(1), weights=weights)
        alone += np.average(sizes.mean((1, 2)), weights=weights)
    return float(together / alone)
