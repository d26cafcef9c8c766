"""The base class of non-coherent schemes, which add energies and need no phase and no pilots."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field

from otaflsim.core.draws import Draws
from otaflsim.core.keys import Key
from otaflsim.core.lazy import torch
from otaflsim.core.settings import BadKey
from otaflsim.links.air_keys import AirKeys
from otaflsim.links.costs import Knowledge
from otaflsim.links.plan import Csi, Plan
from otaflsim.links.scheme import ArrayScheme


class EnergySum(ArrayScheme):
    """Client n gives a symbol the energy η·e_n/Λ_n and a random phase, for its mean gain Λ_n.

    Then E|y|² = η·Σ e_n + σ². The gain η is the largest that keeps every client within its budget.
    A subclass defines `level` as the rms of a client's symbols.
    """

    knows: ClassVar[Knowledge] = "nothing"
    reads_levels: ClassVar[bool] = True
    takes_batches: ClassVar[bool] = True
    decodes_each_antenna: ClassVar[bool] = True
    codes_sizes: ClassVar[bool] = True

    antennas: int = Field(1, ge=1, le=1024)
    """The number of antennas at the server, which averages the energies that they receive."""

    @abstractmethod
    def energies(self, upload: torch.Tensor) -> torch.Tensor:
        """Map the uploads [..., n, d] to the energies e [..., n, uses] of their symbols."""

    def plan(self, csi: Csi) -> Plan:
        loudness = (csi.levels / csi.levels.amax(-1, keepdim=True)).square().nan_to_num(1)
        gain = 1 / (loudness / csi.mean_power).amax(-1, keepdim=True)[..., None]
        combiner = (gain * len(csi.mean_power)).rsqrt()
        precoder = (gain / csi.mean_power[:, None]).sqrt()
        return Plan(precoder, combiner.expand(*gain.shape[:-2], self.antennas, 1))

    def encode(self, upload: torch.Tensor, keys: Sequence[Key]) -> torch.Tensor:
        sizes = self.energies(upload).sqrt()
        sources = [keys] if isinstance(keys, Draws) else [Draws(key, range(1)) for key in keys]
        turns = torch.cat([own.uniform(sizes.shape[-1], upload) for own in sources])
        angles = turns.view_as(sizes) * (2 * math.pi)
        return torch.complex(sizes * angles.cos(), sizes * angles.sin())

    def scale(self, levels: torch.Tensor) -> torch.Tensor:
        return levels.amax(-1)

    def check_link(self, link: AirKeys) -> None:
        if link.chosen_scheduler.reads_channels:
            raise BadKey(
                "scheduling",
                "clients who are chosen for their fading are stronger than their long-term gains, "
                "which are all that this scheme knows, so it would inflate the estimate; choose a "
                "scheduler that reads no channels",
            )


def energy_of(symbols: torch.Tensor) -> torch.Tensor:
    """Compute |y|², without the square root that ``abs`` takes."""
    return symbols.real.square() + symbols.imag.square()
