"""SumComp on square QAM, after Razavikia, da Silva and Fischione (2023)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from otaflsim.core.keys import Key
from otaflsim.core.lazy import torch
from otaflsim.core.norms import norms
from otaflsim.core.settings import BadKey
from otaflsim.links.air_keys import AirKeys
from otaflsim.links.plan import Csi, Plan
from otaflsim.links.schemes.integers import IntegerSum
from otaflsim.links.schemes.inversion import Inversion
from otaflsim.links.stages.quantising import SharedGrid
from otaflsim.waveforms.nr import NewRadio
from otaflsim.waveforms.ofdm import Ofdm


class SumComp(IntegerSum, Inversion):
    """Clients send each entry as a QAM symbol by inversion, and the server rounds their sum.

    The integer v < q² is sent as (v mod q) + j⌊v/q⌋, centred. The server averages over those who
    were not silent. A client's level is the rms of its symbols, which sets their spacing.
    """

    takes_batches: ClassVar[bool] = True

    side: int = Field(8, ge=2, le=1024)
    """The number q of constellation points on each axis, so 8 gives 64-QAM. Each entry is rounded
    to one of q² values."""

    @property
    def shared_grid(self) -> SharedGrid:
        return self.grid_of(self.side**2)

    def plan(self, csi: Csi) -> Plan:
        plan = super().plan(csi)
        arriving = (plan.precoder * csi.response[..., 0, :]).real.sum(-2, keepdim=True)
        return replace(plan, combiner=torch.where(arriving > 0, 1 / arriving, 0))

    def is_scaled_for_average_gain(self, link: AirKeys) -> bool:
        return False

    def uses(self, d: int) -> int:
        return d

    def encode(self, upload: torch.Tensor, keys: Sequence[Key] = ()) -> torch.Tensor:
        whole, centre = ((upload + 1) * self._half).round(), (self.side - 1) / 2
        high = whole.div(self.side, rounding_mode="floor")
        return torch.complex(whole - self.side * high - centre, high - centre)

    def level(self, upload: torch.Tensor) -> torch.Tensor:
        parts = torch.view_as_real(self.encode(upload)).flatten(-2)
        return norms(parts) / math.sqrt(upload.shape[-1])

    def scale(self, levels: torch.Tensor) -> torch.Tensor:
        return levels.amax(-1)

    def nearest_sum(self, symbols: torch.Tensor, senders: torch.Tensor) -> torch.Tensor:
        count = senders[..., None]
        edge = count * (self.side - 1) / 2
        sums = (torch.view_as_real(symbols.resolve_conj()) * count + edge).round() - edge
        return torch.complex(*(sums.clamp(-edge, edge) / count.clamp_min(1)).unbind(-1))

    def decode(self, symbols: torch.Tensor, levels: torch.Tensor, d: int) -> torch.Tensor:
        return (symbols.real + self.side * symbols.imag) / self._half

    @property
    def _half(self) -> float:
        return (self.side**2 - 1) / 2

    def check_link(self, link: AirKeys) -> None:
        super().check_link(link)
        bank = link.waveform
        is_ofdm = isinstance(bank, Ofdm) or (
            isinstance(bank, NewRadio) and not bank.transform_precoding
        )
        if not (link.channel.flat or is_ofdm):
            raise BadKey(
                "waveform",
                "this waveform spreads a symbol over bins on which different clients are silent, "
                "so under multipath the sum leaves the constellation's lattice; use ofdm",
            )
