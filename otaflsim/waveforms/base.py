"""The base class of waveform banks, which map blocks of symbols to frequency bins isometrically."""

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
    """The frequencies that a standard fixes for a waveform, besides its block and its prefix."""

    bandwidth_hz: float
    """The bandwidth in Hz, which is the FFT size times the subcarrier spacing."""
    channel_hz: float
    """The width of the licensed channel in Hz."""
    measured_hz: float
    """The width in Hz of the band in which the powers of this channel and its neighbours are
    compared."""


class Bank(Component):
    """A set of M orthonormal waveforms, described by their spectra on K ≥ M frequency bins.

    The bins fill the bandwidth, less any guard band. They run from the lowest frequency to the
    highest, with DC at index K // 2.
    """

    block: int | None = Field(None, ge=1, le=2**20)
    """The number of symbols in a block. The default is 1024. That is doubled until the block is at
    least four times the prefix, or halved for as long as a short upload still fits in one block."""
    prefix: int | None = Field(None, ge=0, le=2**20)
    """The length of the cyclic prefix, in samples at a rate equal to the bandwidth. By default it
    just covers the channel's delays."""
    oversampling: int = Field(4, ge=1, le=64)
    """The oversampling factor, which is the waveform's sample rate divided by the bandwidth."""
    guard: Annotated[float, Field(ge=0, le=0.99)] | None = None
    """The fraction of the band's bins that is left empty, half at each edge. Blocks get longer to
    make room for it. By default there is no guard band, or 0.1 if pilots must estimate a timing
    offset."""

    @property
    def standard_numerology(self) -> Numerology | None:
        return None

    def bins(self, symbols: int) -> int:
        """Return the number of bins K that a block of M ``symbols`` occupies."""
        return symbols

    @abstractmethod
    def spread(self, symbols: torch.Tensor) -> torch.Tensor:
        """Map complex symbols [..., M] to bins [..., K], preserving their energy."""

    @abstractmethod
    def despread(self, bins: torch.Tensor, symbols: int) -> torch.Tensor:
        """Apply the matched filters, the adjoint of `spread`: bins [..., K] to [..., symbols]."""

    def frame(self, early: int = 0, late: int = 0) -> Frame:
        """Return the block layout for echoes up to ``early`` samples ahead and ``late`` behind."""
        prefix = early + late if self.prefix is None else self.prefix
        symbols = self.block or _DEFAULT_BLOCK
        while self.block is None and symbols < _BLOCK_PER_PREFIX * prefix:
            symbols *= 2
        share = self.guard or 0
        guard = round(self.bins(symbols) * share / (1 - share))
        return Frame(self, symbols, prefix, advance(prefix, early, late), guard)

    def fitted(self, frame: Frame, uses: int) -> Frame:
        """Return ``frame`` with the shortest block that holds ``uses`` symbols and its prefix.

        A ``block`` that the user has set is kept.
        """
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
        """Return whether the bank works on blocks this short, as a user's bank may not."""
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
    """Compute `Frame.advance` for a channel with ``early`` precursors and ``late`` echoes.

    A prefix that is too short for both is spent mostly on the echoes, which are stronger.
    """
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
