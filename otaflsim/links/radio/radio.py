"""The radio between the senders of one slot and the server, independent of what they send."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from otaflsim.channels.superposition import frequency_response
from otaflsim.core.errors import warn
from otaflsim.core.lazy import torch
from otaflsim.links.costs import Charge, Control, Knowledge
from otaflsim.links.radio.estimators import Estimator, Sounding
from otaflsim.links.radio.fading import Fading
from otaflsim.links.radio.framing import delay_spread, frame_for
from otaflsim.links.radio.hardware import Devices, Hardware
from otaflsim.links.radio.noise import Noise
from otaflsim.links.transport import MAIN_STREAM, Slot
from otaflsim.waveforms import Bank, Frame

# The drift allowed between soundings: a rotation of 45°, or a phase-noise decay πβt of 0.1.
_MOST_CYCLES, _MOST_DECAY = 1 / 8, 0.1


@dataclass(frozen=True)
class Radio:
    """The waveform, fading, noise, hardware and channel estimator of one slot.

    With ideal hardware and exact estimates, it is the textbook fading channel with noise.
    """

    slot: Slot
    bank: Bank
    fading: Fading
    noise: Noise
    hardware: Hardware
    estimator: Estimator
    knows: Knowledge
    """The channels that the server needs estimates of."""
    control: Control
    short_prefix_problem: str | None
    """The end of the error message for a prefix that is too short, or None if the interference
    between blocks can be simulated."""
    csi_age_seconds: float | None = None
    """The time in seconds from the last pilot to the blocks that it serves, or None if estimates do
    not age."""
    surface_pilots: int = 0
    """The number of further pilots that each client sends, so that a surface can be configured."""
    surface_gain: float = 1.0
    """The ratio of E|H|² with a surface to that without. `fading` is normalised by it."""
    interferers: Sequence[tuple[Slot, Fading]] = ()
    """The clients of each other cell, and their channels to our server."""

    @cached_property
    def frame(self) -> Frame:
        """The frame of full blocks."""
        return frame_for(self.bank, self.fading.taps, self._slack, self.short_prefix_problem)

    @property
    def prefix_covers_taps(self) -> bool:
        """Whether the prefix prevents interference between blocks, even with timing offsets."""
        return self.frame.prefix >= sum(delay_spread(self.fading.taps, self._slack))

    @property
    def _slack(self) -> int:
        return math.ceil(self.hardware.impairments.timing)

    @cached_property
    def sounding(self) -> Sounding:
        slot, frame = self.slot, self.frame
        devices = Devices(self.hardware, slot, self.fading.grid.bandwidth_hz, frame.size)
        needed = "each" if slot.sounds_everyone else self.knows
        return Sounding(self.fading, slot, devices, self.noise, frame, needed, self.csi_age_seconds)

    def pilot_charge(self, soundings: int = 1) -> Charge:
        """Return the cost of the pilots.

        Clients send them in turn, or all at once if only the sum of the channels is needed.
        """
        slot, length = self.slot, self.estimator.pilot_length(self.sounding)
        turns, is_main = self.sounding.turns(1), slot.stream == MAIN_STREAM
        # The round's first sounding, which may be the scheduler's, serves until it is stale.
        is_stale = self.sounding.is_after_choice and self.knows != "nothing"
        is_paid = (slot.sounds_everyone and not is_stale) if is_main else not self.sounding.ages
        own = soundings - is_paid + self.surface_pilots * is_main
        charge = Charge(0, own * length * turns, own * length if turns else 0)
        if is_main and slot.sounds_everyone:
            charge += Charge(energy=length)
            if not slot.group:
                others = slot.eligible - slot.all_senders
                charge += Charge(0, length * slot.eligible, 0, length * others)
        return charge

    def blocks_between_soundings(self, frame: Frame, blocks: int) -> int:
        """Return how many of a payload's ``blocks`` one sounding serves."""
        drift = sum(self._drift(frame).values())
        lasting = max(1, int(min(1 / drift, blocks))) if drift else blocks
        return self.estimator.blocks_between(blocks, lasting)

    def warn_of_drift(self, frame: Frame, blocks: int) -> None:
        """Warn if the clients' phases drift too far in the ``blocks`` between two soundings."""
        self._warn_of_stale_pilots()
        shares = self._drift(frame)
        every = 1 / (sum(shares.values()) or math.nan)
        if self.knows == "nothing" or not every < blocks:
            return
        key = max(shares, key=shares.__getitem__)
        remedy = f"set link.pilots = {{}}, which sounds every {int(every)} blocks"
        if every < 1:
            is_cfo = key == "impairments.cfo"
            remedy = "lower it (its unit is the bin spacing)" if is_cfo else "shorten the blocks"
            remedy += ", since even link.pilots.every = 1 is too rare"
        elif not self.noise.level.follows_scale:
            remedy += ", with link.snr_db in place of sigma_g"
        warn(
            f"link.{key}: turns a client's phase so far in {blocks} blocks that the later entries "
            f"fade or change sign; {remedy}"
        )

    def _warn_of_stale_pilots(self) -> None:
        if self.knows == "nothing" or not self.sounding.ages:
            return
        wait = (self.sounding.turns() - 1) * self.estimator.pilot_length(self.sounding)
        if wait / self.fading.grid.bandwidth_hz * self.fading.channel.doppler_hz > _MOST_CYCLES:
            warn(
                "link.channel.speed_mps: the pilots' turns last so long that the first estimates "
                "are stale before the payload begins; sound fewer clients, or lower pilots.uses"
            )

    def _drift(self, frame: Frame) -> dict[str, float]:
        """Compute the phase drift that each key causes in one block.

        It is given as a fraction of the drift that reduces the mean gain to 0.9.
        """
        seconds = frame.length / self.fading.grid.bandwidth_hz
        oscillators = self.hardware.oscillators.items()
        shares = {key: math.pi * width * seconds / _MOST_DECAY for key, width in oscillators}
        cycles = self.hardware.impairments.cfo * frame.length / self.frame.size
        shares["impairments.cfo"] = cycles / _MOST_CYCLES
        shares["channel.speed_mps"] = self.fading.channel.doppler_hz * seconds / _MOST_CYCLES
        return shares


def on_bins(taps: torch.Tensor, first_lag: int, frame: Frame) -> torch.Tensor:
    """Turn taps [..., L] into H on the bins in use, [..., K], or [..., 1] where it is flat."""
    return frame.in_use(frequency_response(taps, first_lag, frame.size))
