"""Majority votes on the signs of the entries."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

from pydantic import PositiveFloat

from otaflsim.core.draws import Draws
from otaflsim.core.keys import Key
from otaflsim.core.lazy import torch
from otaflsim.links.air_keys import AirKeys
from otaflsim.links.costs import Knowledge
from otaflsim.links.plan import Csi, Plan, pack, unpack
from otaflsim.links.scheme import Scheme
from otaflsim.links.schemes.inversion import Inversion


class _Vote(Scheme):
    """The base class of majority votes, whose estimate is the winning sign times the mean |x|.

    An entry of exactly zero abstains.
    """

    takes_batches: ClassVar[bool] = True

    step: PositiveFloat | None = None
    """The magnitude of every entry of the estimate, in place of the uploads' mean |x|. With 1, the
    server moves by its learning rate times the sign, as in the papers. If it is set, the clients
    report no levels."""

    @property
    def decodes_by_levels(self) -> bool:
        return not self.step

    def is_scaled_for_average_gain(self, link: AirKeys) -> bool:
        return False

    def level(self, upload: torch.Tensor) -> torch.Tensor:
        return torch.stack([row.abs().mean(-1) for row in upload.unbind(-2)], -1)

    def scale(self, levels: torch.Tensor) -> torch.Tensor:
        return levels.new_ones(levels.shape[:-1])

    def _size(self, levels: torch.Tensor) -> torch.Tensor:
        # An upload that is not finite must show in the estimate, although it has signs.
        step, mean = self.step, levels.mean(-1, keepdim=True)
        return step + 0 * mean if step else mean


class Obda(_Vote, Inversion):
    """One-bit majority vote, in which clients send signs as 4-QAM symbols by truncated inversion.

    Each symbol carries two signs. The server takes the sign of the sum.
    """

    takes_batches: ClassVar[bool] = True

    def encode(self, upload: torch.Tensor, keys: Sequence[Key]) -> torch.Tensor:
        return pack(upload.sign() / math.sqrt(2))

    def decode(self, symbols: torch.Tensor, levels: torch.Tensor, d: int) -> torch.Tensor:
        return unpack(symbols, d).sign() * self._size(levels)


class FskVote(_Vote):
    """Majority vote without CSI, in which each sign picks one of two symbols to transmit on.

    The server decides for the symbol that has more energy.
    """

    knows: ClassVar[Knowledge] = "nothing"
    takes_batches: ClassVar[bool] = True

    def plan(self, csi: Csi) -> Plan:
        return Plan(torch.ones(csi.response.shape[-3], 1), torch.ones(1, 1))

    def uses(self, d: int) -> int:
        return 2 * d

    def encode(self, upload: torch.Tensor, keys: Sequence[Key]) -> torch.Tensor:
        # Random phases keep the clients' votes from cancelling alike on every entry.
        sources = [keys] if isinstance(keys, Draws) else [Draws(key, range(1)) for key in keys]
        chances = torch.cat([own.uniform(2 * upload.shape[-1], upload) for own in sources])
        chances = chances.view(*upload.shape[:-1], -1)
        qpsk, sign = pack(torch.ones_like(chances).copysign(chances - 0.5)), upload.sign()
        return torch.stack([qpsk * sign.relu(), qpsk * (-sign).relu()], -1).flatten(-2)

    def decode(self, symbols: torch.Tensor, levels: torch.Tensor, d: int) -> torch.Tensor:
        plus, minus = symbols.abs().unflatten(-1, (d, 2)).unbind(-1)
        return (plus - minus).sign() * self._size(levels)
