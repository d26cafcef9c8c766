"""The parts of an over-the-air link, assembled for one transmission."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Protocol

from otaflsim.channels.base import Channel, Grid, Taps
from otaflsim.core.errors import InputError, warn
from otaflsim.core.keys import Key
from otaflsim.core.lazy import torch
from otaflsim.core.needs import Needs
from otaflsim.links.costs import Knowledge
from otaflsim.links.impairments import Impairments
from otaflsim.links.noise import Noise
from otaflsim.links.plan import Csi, Plan
from otaflsim.links.scaling import PowerScale
from otaflsim.waveforms import Bank, Frame

# How many arrays of one size are alive at the peak of a round.
_WAVEFORM_COPIES, _ANTENNA_COPIES = 3, 2


class Transceiver(Protocol):
    """The steps of the chain that a `Scheme` defines."""

    knows: ClassVar[Knowledge]
    sends_linearly: ClassVar[bool]
    defers_silent_bins: ClassVar[bool]

    def plan(self, csi: Csi) -> Plan: ...
    def uses(self, d: int) -> int: ...
    def encode(self, upload: torch.Tensor, keys: Sequence[Key]) -> torch.Tensor: ...
    def decode(self, symbols: torch.Tensor, levels: torch.Tensor, d: int) -> torch.Tensor: ...
    def level(self, upload: torch.Tensor) -> torch.Tensor: ...
    def scale(self, levels: torch.Tensor) -> torch.Tensor: ...


@dataclass(frozen=True)
class Radio:
    """All that `Chain` runs. With no impairments, filters or accounts it is the textbook model."""

    transceiver: Transceiver
    bank: Bank
    channel: Channel
    grid: Grid
    fidelity: Literal["waveform", "symbol"]
    scale: PowerScale
    noise: Noise
    impairments: Impairments
    filters: Sequence[Callable[[torch.Tensor], torch.Tensor]]
    """What the server does to the decoded estimate, in order."""
    accounts: Sequence[Callable[[torch.Tensor, torch.Tensor, float, int], dict[str, float]]]
    """Further costs, from H, the precoder, the noise's rms and the number of side values."""
    short_prefix_problem: str | None
    """Why blocks must not interfere, with the remedy; None if that can be simulated."""

    @property
    def reports_levels(self) -> bool:
        """Whether each client must tell the server its rms."""
        is_needed = self.noise.level.follows_scale or self.scale.kept_as is not None
        return self.scale.rms is None and is_needed

    def frame(self, taps: Taps) -> tuple[Frame, bool]:
        """The block layout, and whether its prefix covers the taps and the timing offsets."""
        slack, last_lag = (
            math.ceil(self.impairments.timing),
            taps.first_lag + taps.gains.shape[-1] - 1,
        )
        early, late = max(0, -taps.first_lag) + slack, max(0, last_lag) + slack
        frame = self.bank.frame(early, late)
        if frame.prefix >= early + late:
            return frame, True
        problem = (
            f"link.waveform.prefix: {frame.prefix} is shorter than the channel's {early + late}"
        )
        if self.short_prefix_problem:
            raise InputError(problem + self.short_prefix_problem)
        warn(f"{problem}, so blocks interfere")
        return frame, False

    def memory_need(self, sending: int, size: int, dtype: torch.dtype) -> Needs:
        """The bytes of a round in which ``sending`` clients each send ``size`` values."""
        taps = self.channel.draw(Key(0), [self.grid.population - 1], self.grid)
        (frame, _), (_, antennas, length) = self.frame(taps), taps.gains.shape
        blocks, complex_bytes = frame.blocks(self.transceiver.uses(size)), 2 * dtype.itemsize
        # The sum at each antenna, and each client's response there, which is in double precision.
        each_antenna = blocks * frame.bins * complex_bytes
        each_antenna += sending * (frame.bins if length > 1 else 1) * torch.complex128.itemsize
        array = "link.antennas", "use fewer antennas"
        single = "link.waveform.block", "use shorter blocks, or fewer clients in a round"
        needs: Needs = {
            array if antennas > 1 else single: _ANTENNA_COPIES * antennas * each_antenna
        }
        if self.fidelity == "waveform":
            samples = blocks * frame.length * self.bank.oversampling
            remedy = 'lower its oversampling or prefix, or set link.fidelity = "symbol"'
            needs["link.waveform", remedy] = _WAVEFORM_COPIES * samples * complex_bytes
        return needs
