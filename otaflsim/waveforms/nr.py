"""The uplink waveform of 5G NR in frequency range 1 (3GPP TS 38.101-1 and TS 38.211)."""

from __future__ import annotations

import math
from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from otaflsim.core.lazy import torch
from otaflsim.core.settings import BadKey
from otaflsim.waveforms.base import Bank, Numerology, advance
from otaflsim.waveforms.frame import Frame

_CHANNELS_MHZ = (5, 10, 15, 20, 25, 30, 35, 40, 45, 50, 60, 70, 80, 90, 100)
_TABLE = {  # Table 5.3.2-1 of TS 38.101-1, by spacing, with 0 where it has no such channel
    15: (25, 52, 79, 106, 133, 160, 188, 216, 242, 270, 0, 0, 0, 0, 0),
    30: (11, 24, 38, 51, 65, 78, 92, 106, 119, 133, 162, 189, 217, 245, 273),
    60: (0, 11, 18, 24, 31, 38, 44, 51, 58, 65, 79, 93, 107, 121, 135),
}
_RESOURCE_BLOCKS = {
    khz: {mhz: count for mhz, count in zip(_CHANNELS_MHZ, row, strict=True) if count}
    for khz, row in _TABLE.items()
}
_SUBCARRIERS = 12  # in a resource block
# The largest fraction of the FFT in use. Nearer its edges, taps cannot follow the channel's paths.
_MAX_OCCUPANCY = 0.85


class NewRadio(Bank):
    """The 5G NR uplink waveform, with the standard's resource blocks, guard bands and prefixes.

    A resource block has 12 subcarriers. This waveform sets ``link.bandwidth_hz`` to its FFT size
    times the subcarrier spacing.
    """

    channel_mhz: Literal[5, 10, 15, 20, 25, 30, 35, 40, 45, 50, 60, 70, 80, 90, 100] = 20
    """The channel bandwidth in MHz."""
    spacing_khz: Literal[15, 30, 60] = 30
    """The subcarrier spacing in kHz."""
    resource_blocks: PositiveInt | None = None
    """The number of resource blocks that are used, in the middle of the channel. By default it is
    the largest number allowed."""
    transform_precoding: bool = False
    """Whether to use DFT-spread OFDM. The number of resource blocks must then be of the form
    2^a·3^b·5^c."""
    extended_prefix: bool = False
    """Whether to use the extended cyclic prefix, which is a quarter of a block. NR has it only at a
    spacing of 60 kHz."""

    def spread(self, symbols: torch.Tensor) -> torch.Tensor:
        # TS 38.211, 6.3.1.4: line 0 of the DFT goes on the lowest subcarrier, and not on DC.
        return torch.fft.fft(symbols, norm="ortho") if self.transform_precoding else symbols

    def despread(self, bins: torch.Tensor, symbols: int) -> torch.Tensor:
        return torch.fft.ifft(bins, norm="ortho") if self.transform_precoding else bins

    def frame(self, early: int = 0, late: int = 0) -> Frame:
        size, used = self._fft_size, _SUBCARRIERS * (self.resource_blocks or self._allowed[-1])
        prefix = size // 4 if self.extended_prefix else 144 * size // 2048
        # One longer prefix makes 7·2^μ blocks last exactly half a millisecond.
        period = 7 * self.spacing_khz // 15
        extra = 0 if self.extended_prefix else size * self.spacing_khz // 1920
        return Frame(self, used, prefix, advance(prefix, early, late), size - used, extra, period)

    @property
    def standard_numerology(self) -> Numerology:
        # Leakage is measured over the fullest grid that the channel has, at whichever spacing.
        mhz, tables = self.channel_mhz, _RESOURCE_BLOCKS.items()
        widest = max((_SUBCARRIERS * blocks.get(mhz, 0) + 1) * khz for khz, blocks in tables)
        return Numerology(self._fft_size * self.spacing_khz * 1e3, mhz * 1e6, widest * 1e3)

    @property
    def _most_blocks(self) -> int:
        return _RESOURCE_BLOCKS[self.spacing_khz][self.channel_mhz]

    @property
    def _allowed(self) -> list[int]:
        counts = range(1, self._most_blocks + 1)
        return [n for n in counts if not self.transform_precoding or 30**8 % n == 0]

    @property
    def _fft_size(self) -> int:
        return 2 ** math.ceil(math.log2(_SUBCARRIERS * self._most_blocks / _MAX_OCCUPANCY))

    @model_validator(mode="after")
    def _follow_the_standard(self) -> Self:
        for key, value in {"block": self.block, "prefix": self.prefix, "guard": self.guard}.items():
            if value is not None and (key, value) != ("guard", 0):
                raise BadKey(key, "nr sets it from channel_mhz and spacing_khz; remove it")
        if self.channel_mhz not in (widths := _RESOURCE_BLOCKS[self.spacing_khz]):
            choices = ", ".join(map(str, widths))
            raise BadKey("channel_mhz", f"at {self.spacing_khz} kHz, choose from {choices}")
        if self.extended_prefix and self.spacing_khz != 60:
            raise BadKey(
                "extended_prefix", "NR has the extended prefix at 60 kHz only; set spacing_khz = 60"
            )
        if (wanted := self.resource_blocks) and wanted not in self._allowed:
            nearest = max(count for count in self._allowed if count < wanted)
            rule = ", numbering 2^a·3^b·5^c" if self.transform_precoding else ""
            problem = f"this channel takes up to {self._most_blocks}{rule}"
            raise BadKey("resource_blocks", f"{problem}; try {nearest}")
        return self
