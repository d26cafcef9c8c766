"""The ``impairments`` table, and the stages that it stands for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import Field

from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.settings import Settings
from otaflsim.frontends import FrontEnd
from otaflsim.frontends.clock import Delay
from otaflsim.frontends.limiter import Limiter
from otaflsim.frontends.oscillator import CarrierOffset
from otaflsim.links.estimators import Estimator
from otaflsim.links.estimators.gaussian_error import GaussianError
from otaflsim.links.noise import Interference
from otaflsim.links.transmission import Transmission
from otaflsim.waveforms import Frame


class Offsets(NamedTuple):
    """Each client's [N]: in samples at the bandwidth, in bin spacings, and in radians."""

    delay: torch.Tensor
    frequency: torch.Tensor
    phase: torch.Tensor


@dataclass(frozen=True)
class Transmitters:
    """How the N clients' radios depart from the ideal in one round."""

    phase: torch.Tensor
    """[N], in radians."""
    delay: torch.Tensor | None
    """[N], in samples at the bandwidth; None without timing offsets."""
    fractional_delay: torch.Tensor | None
    """What `front_ends` leave of it, as they shift by whole samples of the waveform."""
    front_ends: list[FrontEnd]
    """The stages that each client's waveform passes, in order."""


class Impairments(Settings):
    """Any of these may be combined. None is known to the scheme or corrected by it."""

    csi_error: float = Field(default=0.0, ge=0, le=1)
    """The share of a channel estimate's power that is error: Ĥ = √(1 − ε)·H + √ε·E."""
    timing: float = Field(default=0.0, ge=0, le=2**16)
    """Each client's delay is uniform within ± this many samples at the bandwidth."""
    cfo: float = Field(default=0.0, ge=0)
    """Each client's carrier offset is uniform within ± this many bin spacings."""
    phase: float = Field(default=0.0, ge=0)
    """The standard deviation of each client's Gaussian phase error, in radians."""
    clip_db: float | None = Field(default=None, ge=-100, le=100)
    """Each client's envelope is limited this far above its own rms."""
    interference: Interference | None = None
    """α-stable interference at the server. An empty table switches it on, and ``false`` off."""

    @property
    def estimator(self) -> Estimator | None:
        return GaussianError(self.csi_error) if self.csi_error else None

    @property
    def needing_samples(self) -> list[str]:
        """The keys of the effects that are no gain per bin."""
        effects = {"cfo": self.cfo > 0, "clip_db": self.clip_db is not None}
        return [key for key, is_present in effects.items() if is_present]

    def offsets(self, key: Key, clients: Sequence[int]) -> Offsets:
        """Drawn afresh for each client. ``key`` is the round's."""
        draws = np.zeros((len(clients), 3))
        if self.timing or self.cfo or self.phase:
            for row, client in enumerate(clients):
                rng = key.child("offsets", client).numpy()
                draws[row] = *rng.uniform(-1, 1, 2), rng.standard_normal()
        return Offsets(*torch.from_numpy(draws * [self.timing, self.cfo, self.phase]).T)

    def transmitters(self, transmission: Transmission, frame: Frame) -> Transmitters:
        key = transmission.key.child("impairments", transmission.round)
        delay, offset, phase = self.offsets(key, transmission.clients)
        spacing = frame.bank.oversampling
        shifts = (delay * spacing).ceil()
        front_ends: list[FrontEnd] = [] if self.clip_db is None else [Limiter(self.clip_db)]
        if self.timing:
            front_ends.append(Delay(shifts.long().tolist()))
        if self.cfo:
            front_ends.append(CarrierOffset(offset / (frame.bins * spacing)))
        if not self.timing:
            return Transmitters(phase, None, None, front_ends)
        return Transmitters(phase, delay, delay - shifts / spacing, front_ends)
