"""The parts of an over-the-air link, assembled for one transmission."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal, Protocol

from otaflsim.core.errors import warn
from otaflsim.core.lazy import torch
from otaflsim.core.needs import Needs
from otaflsim.links.coders import Coder
from otaflsim.links.costs import Control, Knowledge
from otaflsim.links.estimators import Estimator, Sounding
from otaflsim.links.fading import Fading
from otaflsim.links.framing import frame_for
from otaflsim.links.hardware import Hardware, Radios
from otaflsim.links.held import HELD_BYTES
from otaflsim.links.noise import Noise
from otaflsim.links.pieces import blocks_in_a_piece
from otaflsim.links.plan import Csi, Plan
from otaflsim.links.privacy import Privacy
from otaflsim.links.scaling import PowerScale
from otaflsim.links.transmission import Transmission
from otaflsim.waveforms import Bank, Frame

# How many arrays of one size are alive at the peak of a round.
_WAVEFORM_COPIES, _FRONT_END_COPIES, _ANTENNA_COPIES, _PLAN_COPIES = 3, 5, 2, 3
_MOST_CYCLES, _MOST_DECAY = 1 / 8, 0.1  # between soundings: a turn of 45°, and πβt


class Planner(Protocol):
    """What a `Scheme` decides before anyone sends."""

    knows: ClassVar[Knowledge]
    codes_linearly: ClassVar[bool]
    defers_silent_bins: ClassVar[bool]

    def plan(self, csi: Csi) -> Plan: ...


@dataclass(frozen=True)
class Radio:
    """All that `Chain` runs. With ideal hardware and knowledge it is the textbook model."""

    planner: Planner
    coder: Coder
    packs_plainly: bool
    """Whether the coder only pairs the entries up."""
    bank: Bank
    fading: Fading
    fidelity: Literal["waveform", "symbol"]
    scale: PowerScale
    reports_levels: bool
    """Whether each client must tell the server its rms."""
    noise: Noise
    hardware: Hardware
    estimator: Estimator
    control: Control
    filters: Sequence[Callable[[torch.Tensor], torch.Tensor]]
    """What the server does to the decoded estimate, in order."""
    privacy: Privacy | None
    short_prefix_problem: str | None
    """Why blocks must not interfere, with the remedy; None if that can be simulated."""
    power_is_maximum: bool
    """Whether the budget is a power class, which no client may pass in any round."""
    uniform_gain: Callable[[], float] | None = None
    """Gives the gain that the estimate must keep, if the senders were chosen for their channels."""
    probes: int = 0
    """Further pilots from each client, by which `fading` was set up."""
    sharing_the_band: Sequence[tuple[Radio, Transmission, Fading]] = ()
    """Others who send the same values at the same time, and their channels to our server."""

    def frame(self) -> tuple[Frame, bool]:
        """The block layout, and whether its prefix covers the taps and the timing offsets."""
        return self._layout

    @cached_property
    def _layout(self) -> tuple[Frame, bool]:
        slack = math.ceil(self.hardware.impairments.timing)
        return frame_for(self.bank, self.fading.taps, slack, self.short_prefix_problem)

    def sounding(self, transmission: Transmission, frame: Frame) -> Sounding:
        radios = Radios(self.hardware, transmission, self.fading.grid.bandwidth_hz, frame.size)
        needed = "each" if transmission.sounds_everyone else self.planner.knows
        return Sounding(self.fading, radios, self.noise, frame, needed)

    def blocks_between_soundings(self, frame: Frame, blocks: int) -> int:
        """How many of a payload's ``blocks`` one sounding serves."""
        turning = sum(self._turning(frame).values())
        lasting = max(1, int(min(1 / turning, blocks))) if turning else blocks
        return self.estimator.blocks_between(blocks, lasting)

    def _turning(self, frame: Frame) -> dict[str, float]:
        """Each key's share, in one block, of the drift that leaves a mean gain of 0.9."""
        seconds = frame.length / self.fading.grid.bandwidth_hz
        oscillators = self.hardware.oscillators.items()
        shares = {key: math.pi * width * seconds / _MOST_DECAY for key, width in oscillators}
        cycles = self.hardware.impairments.cfo * frame.length / self.frame()[0].size
        shares["impairments.cfo"] = cycles / _MOST_CYCLES
        shares["channel.speed_mps"] = self.fading.channel.doppler_hz * seconds / _MOST_CYCLES
        return shares

    def warn_of_turning(self, frame: Frame, blocks: int) -> None:
        """Warn if the clients' phases drift too far in the ``blocks`` between two soundings."""
        shares = self._turning(frame)
        every = 1 / (sum(shares.values()) or math.nan)
        if self.planner.knows == "nothing" or not every < blocks:
            return
        key = max(shares, key=shares.__getitem__)
        remedy = f"set link.pilots = {{}}, which sounds every {int(every)} blocks"
        if every < 1:
            is_cfo = key == "impairments.cfo"
            remedy = "lower it: it is in bin spacings" if is_cfo else "shorten the blocks"
            remedy += ", since even link.pilots.every = 1 is too rare"
        elif not self.noise.level.follows_scale:
            remedy += ", with link.snr_db in place of sigma_g"
        warn(
            f"link.{key}: turns a client's phase so far in {blocks} blocks that the later entries "
            f"fade or change sign; {remedy}"
        )

    def memory_need(self, sending: int, size: int, dtype: torch.dtype, slots: int) -> Needs:
        """The bytes of a round in which ``sending`` clients each send ``size`` values."""
        (frame, is_covered), (_, antennas, length) = self.frame(), self.fading.taps.gains.shape
        frame = self.bank.fitted(frame, self.coder.uses(size))
        blocks, complex_bytes = frame.blocks(self.coder.uses(size)), 2 * dtype.itemsize
        # The sum at each antenna, and each client's response there, which is in double precision.
        response = sending * (frame.bins if length > 1 else 1) * torch.complex128.itemsize
        each_antenna = blocks * frame.bins * complex_bytes + response
        array = "link.antennas", "use fewer antennas"
        single = "link.waveform.block", "use shorter blocks, or fewer clients in a round"
        needs: Needs = {
            array if antennas > 1 else single: _ANTENNA_COPIES * antennas * each_antenna
        }
        if more := slots * (1 + len(self.sharing_the_band)) - 1:
            key = "link.neighbours.cells" if self.sharing_the_band else "link.groups.count"
            needs[key, "lower it"] = more * _ANTENNA_COPIES * antennas * each_antenna
        if (soundings := math.ceil(blocks / self.blocks_between_soundings(frame, blocks))) > 1:
            needs["link.pilots.every", "raise it"] = _PLAN_COPIES * soundings * response
        if self.hardware.needs_scale_first and self.scale.rms is None:
            held = min(HELD_BYTES, sending * size * dtype.itemsize)
            needs["link.transmitter", "give link.scaling a number"] = held
        if self.fidelity == "waveform":
            is_own = self.hardware.needing_samples or self.fading.channel.doppler_hz
            is_whole = is_own or not is_covered or self.noise.interference or self.sharing_the_band
            at_once = blocks if is_whole else min(blocks, blocks_in_a_piece(frame))
            samples = frame.duration(at_once) * self.bank.oversampling
            has_front_ends = bool(self.hardware.transmitter or self.hardware.receiver)
            copies = _WAVEFORM_COPIES + _FRONT_END_COPIES * has_front_ends
            remedy = 'lower its oversampling or prefix, or set link.fidelity = "symbol"'
            needs["link.waveform", remedy] = copies * samples * complex_bytes
        return needs
