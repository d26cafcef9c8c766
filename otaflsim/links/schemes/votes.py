"""Majority votes on the signs of the entries."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

from pydantic import PositiveFloat

from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.transfer import to_device_of
from otaflsim.links.costs import Knowledge
from otaflsim.links.plan import Csi, Plan, pack, unpack
from otaflsim.links.scheme import Scheme
from otaflsim.links.schemes.inversion import Inversion


class _Vote(Scheme):
    """The estimate is the winning sign times the mean |x|. An entry of exactly zero abstains."""

    scaled_for_average_gain: ClassVar[bool] = False

    step: PositiveFloat | None = None
    """The size of every entry of the estimate, in place of the mean |x|. With 1, the server moves
    by its learning rate times the sign, as in the papers, and no rms is reported."""

    @property
    def needs_levels(self) -> bool:
        return not self.step

    def level(self, upload: torch.Tensor) -> torch.Tensor:
        return torch.stack([row.abs().mean() for row in upload])

    def scale(self, levels: torch.Tensor) -> torch.Tensor:
        return levels.new_ones(())

    def _size(self, levels: torch.Tensor) -> torch.Tensor:
        # An upload that is not finite must show in the estimate, although it has signs.
        step = self.step
        return step + 0 * levels.mean() if step else levels.mean()


class Obda(_Vote, Inversion):
    """Two signs to a 4-QAM symbol, sent by truncated inversion; the sign of the sum wins."""

    def encode(self, upload: torch.Tensor, keys: Sequence[Key]) -> torch.Tensor:
        return pack(upload.sign() / math.sqrt(2))

    def decode(self, symbols: torch.Tensor, levels: torch.Tensor, d: int) -> torch.Tensor:
        return unpack(symbols, d).sign() * self._size(levels)


class FskVote(_Vote):
    """Each sign picks one of two symbols, and the one with more energy wins, without any CSI."""

    knows: ClassVar[Knowledge] = "nothing"

    def plan(self, csi: Csi) -> Plan:
        return Plan(torch.ones(len(csi.response), 1), torch.ones(1, 1))

    def uses(self, d: int) -> int:
        return 2 * d

    def encode(self, upload: torch.Tensor, keys: Sequence[Key]) -> torch.Tensor:
        # Random phases keep the clients' votes from cancelling alike on every entry.
        bits = np.stack([key.numpy().integers(0, 2, 2 * upload.shape[-1], bool) for key in keys])
        qpsk, sign = pack(to_device_of(upload, bits) * 2 - 1), upload.sign()
        return torch.stack([qpsk * sign.relu(), qpsk * (-sign).relu()], -1).flatten(-2)

    def decode(self, symbols: torch.Tensor, levels: torch.Tensor, d: int) -> torch.Tensor:
        plus, minus = symbols.abs().unflatten(-1, (d, 2)).unbind(-1)
        return (plus - minus).sign() * self._size(levels)
