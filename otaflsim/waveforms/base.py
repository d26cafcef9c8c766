"""What a bank is: an isometry from a block of symbols to frequency bins."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Annotated, Self

from pydantic import Field, model_validator

from otaflsim.core.family import Component, Family, is_built_in
from otaflsim.core.lazy import torch
from otaflsim.core.settings import BadKey
from otaflsim.waveforms.frame import Frame

_DEFAULT_BLOCK, _SHORTEST_BLOCK = 1024, 16
_BLOCK_PER_PREFIX = 4


@dataclass(frozen=True)
class Numerology:
    """What a standard fixes, besides the block and its prefix."""

    bandwidth_hz: float
    """The FFT size times the subcarrier spacing."""
    channel_hz: float
    """The width of the licensed channel."""
    measured_hz: float
    """The band in which the powers of this channel and its neighbours are compared."""


class Bank(Component):
    """M orthonormal waveforms, described by their spectra on K ≥ M bins.

    The bins fill the bandwidth, less any guard, and run upward with DC at index K // 2.
    """

    block: int | None = Field(None, ge=1, le=2**20)
    """Symbols per block. By default 1024, doubled until it is four times the prefix, or halved
    for as long as a short upload still fits in one block."""
    prefix: int | None = Field(None, ge=0, le=2**20)
    """Cyclic prefix, in samples at the bandwidth. By default it just covers the channel."""
    oversampling: int = Field(4, ge=1, le=64)
    """Samples of the waveform per sample at the bandwidth."""
    guard: Annotated[float, Field(ge=0, le=0.99)] | None = None
    """The share of the band's bins left empty, half at each edge. Blocks grow to make room. By
    default there is none, or 0.1 where pilots must learn a timing offset."""

    @property
    def standard_numerology(self) -> Numerology | None:
        return None

    def bins(self, symbols: int) -> int:
        """K, for a block of M symbols."""
        return symbols

    @abstractmethod
    def spread(self, symbols: torch.Tensor) -> torch.Tensor:
        """Complex symbols [..., M] to bins [..., K], keeping their energy."""

    @abstractmethod
    def despread(self, bins: torch.Tensor, symbols: int) -> torch.Tensor:
        """The adjoint of `spread`, which is the matched filters: [..., K] to [..., symbols]."""

    def frame(self, early: int = 0, late: int = 0) -> Frame:
        """The block layout for echoes up to ``early`` samples ahead and ``late`` samples behind."""
        prefix = early + late if self.prefix is None else self.prefix
        symbols = self.block or _DEFAULT_BLOCK
        while self.block is None and symbols < _BLOCK_PER_PREFIX * prefix:
            symbols *= 2
        share = self.guard or 0
        guard = round(self.bins(symbols) * share / (1 - share))
        return Frame(self, symbols, prefix, advance(prefix, early, late), guard)

    def fitted(self, frame: Frame, uses: int) -> Frame:
        """``frame`` with the shortest default block that holds ``uses`` symbols and its prefix."""
        if self.block is not None or type(self).frame is not Bank.frame:
            return frame
        symbols = _SHORTEST_BLOCK
        while symbols < frame.symbols:
            if symbols >= max(uses, frame.prefix) and self._takes_blocks_of(symbols):
                guard = round(frame.guard * self.bins(symbols) / frame.bins)
                return replace(frame, symbols=symbols, guard=guard)
            symbols *= 2
        return frame

    def _takes_blocks_of(self, symbols: int) -> bool:
        """Whether such a block passes through the bank. A user's bank may need longer ones."""
        if is_built_in(self):
            return True
        block = torch.arange(symbols).to(torch.complex128)[None]
        try:
            return torch.allclose(self.despread(self.spread(block), symbols), block, atol=1e-3)
        except (RuntimeError, ValueError, IndexError, AssertionError):
            return False

    @model_validator(mode="after")
    def _refuse_an_unused_guard(self) -> Self:
        if self.guard and not self.frame().guard:
            problem = "leaves no bin empty, as the block is too short or the bank has its own frame"
            raise BadKey("guard", f"{problem}; raise it, or remove it")
        return self


def advance(prefix: int, early: int, late: int) -> int:
    """`Frame.advance`. A short prefix is kept mostly for the echoes, which outweigh precursors."""
    return early if prefix >= early + late else min(early, prefix // 2)


BANKS = Family(
    "waveform",
    Bank,
    {
        "ofdm": "otaflsim.waveforms.ofdm:Ofdm",
        "cosine": "otaflsim.waveforms.cosine:Cosine",
        "walsh": "otaflsim.waveforms.walsh:Walsh",
        "rrc": "otaflsim.waveforms.rrc:RootRaisedCosine",
        "chirp": "otaflsim.waveforms.chirp:Chirp",
        "dft-s-ofdm": "otaflsim.waveforms.dft_spread:DftSpread",
        "nr": "otaflsim.waveforms.nr:NewRadio",
    },
)
