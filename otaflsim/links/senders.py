"""The clients of one cell, from their pilots to the sum that reaches the server's antennas."""

from __future__ import annotations

import copy

from otaflsim.channels.client_arrays import steered
from otaflsim.core.lazy import torch
from otaflsim.links import beams
from otaflsim.links.batch import ByClient, Rows, cache_sized_parts
from otaflsim.links.chosen_gain import gain_of
from otaflsim.links.mixers import BinMixer, CombiningMixer, FlatMixer, SampleMixer
from otaflsim.links.plan import BlockWeights
from otaflsim.links.planning import Planner, mean_extras
from otaflsim.links.radio.fading import Fading
from otaflsim.links.radio.hardware import Emission, budget_amplitude
from otaflsim.links.radio.radio import Radio, on_bins
from otaflsim.links.state import Memory


class Senders:
    """The transmitting clients of one cell, which may be the simulated cell or a neighbour.

    They plan for ``radio.fading``, the channel to their own server. Their signals reach the
    simulated server through ``path``.
    """

    def __init__(self, planner: Planner, radio: Radio, path: Fading) -> None:
        self.radio, self._planner, self._path = radio, planner, path
        self.uses = planner.coder.uses(radio.slot.size)
        self.frame = radio.bank.fitted(radio.frame, self.uses)
        self.blocks = self.frame.blocks(self.uses)
        self._every = radio.blocks_between_soundings(self.frame, self.blocks)
        radio.warn_of_drift(self.frame, self._every)
        self.instants = [self.frame.duration(block) for block in range(0, self.blocks, self._every)]
        """The time at which each sounding's blocks start, in samples at a rate equal to the
        bandwidth."""
        self.radiated = ByClient()
        """The square root of each client's radiated energy."""
        # H is the DFT of the taps that the signals will really meet.
        self._response = self._pairs = on_bins(path.taps.gains, path.taps.first_lag, self.frame)

    def plan(self, memory: Memory, levels: torch.Tensor | None = None) -> None:
        """Estimate the channels, once or every few blocks, and plan from each estimate."""
        radio, frame, plans = self.radio, self.frame, []
        for estimate in radio.estimator.estimates(radio.sounding, self.instants):
            is_exact = estimate.gains is self._path.taps.gains
            known = self._pairs if is_exact else on_bins(estimate.gains, estimate.first_lag, frame)
            plans.append(self._planner.plan(radio, frame, estimate, known, memory, levels))
        self.precoder = self._over_soundings([plan.precoder for plan in plans])
        self.combiner = self._over_soundings([plan.combiner for plan in plans])
        self.counts = self.precoder.counted() if self._planner.coder.scheme.counts_senders else None
        self.extras = mean_extras(plans)
        self.beams = beams.weights_by_client_antenna(plans, self._every)
        if self.beams:
            self._response = steered(self._pairs, self.first_beams)
        self.mixer = self._quickest_mixer()

    def send(
        self, rows: Rows, values: torch.Tensor, levels: torch.Tensor, scale: torch.Tensor
    ) -> None:
        """Encode ``values`` [batch, n, size] of these ``levels``, and add them to the sum."""
        slot, coder = self.radio.slot, self._planner.coder
        if self.adds_plainly:
            assert isinstance(self.mixer, FlatMixer)
            self.radiated.add(rows, self.mixer.add_packed(rows, values, levels))
            return
        payload, each = self.payload(scale), 2 * self.mixer.working_size(self.uses)
        for part, own in cache_sized_parts(rows, values, len(slot.rounds) * each):
            symbols = coder.encode(own, slot.draws("encode").for_clients(slot.ids(part)))
            self.radiated.add(part, self.mixer.add(part, symbols, payload))

    def afresh(self) -> Senders:
        """Return these senders with the same plan, as they were before any of them sent."""
        fresh = copy.copy(self)
        fresh.mixer, fresh.radiated = self._quickest_mixer(), ByClient()
        return fresh

    @property
    def adds_plainly(self) -> bool:
        """Whether the antennas receive a weighted sum of the uploads as they are."""
        return self._planner.coder.packs_plainly and isinstance(self.mixer, FlatMixer)

    @property
    def first_beams(self) -> torch.Tensor:
        """The beams [batch, N, M, K or 1] of the first sounding, for multi-antenna clients."""
        return torch.stack([own.values[..., 0, :] for own in self.beams], 2)

    def payload(self, scale: torch.Tensor) -> Emission:
        draws, amplitude = self.radio.slot.draws("payload"), budget_amplitude(scale, self.frame)
        filled = self.uses / (self.blocks * self.frame.symbols)
        return Emission(self.frame, draws, amplitude, cuts=self.instants[1:], filled=filled)

    def gain(self) -> torch.Tensor:
        """Compute the true gain [batch] of equal uploads, as planned at the first sounding."""
        precoder, combiner = (each.values[..., 0, :] for each in (self.precoder, self.combiner))
        return gain_of(precoder, combiner, self._response).detach()

    def _over_soundings(self, weights: list[torch.Tensor]) -> BlockWeights:
        return BlockWeights(torch.stack(torch.broadcast_tensors(*weights), -2), self._every)

    def _quickest_mixer(self) -> BinMixer:
        """Choose the fastest mixer that is exact for this radio."""
        radio, frame, devices = self.radio, self.frame, self.radio.sounding.devices
        precoder, capture = self.precoder, radio.slot.capture
        if devices.rotation is not None:
            precoder = precoder.times(devices.rotation[..., None])
        motion = self._path.motion(frame.duration(self.blocks))
        if (
            capture
            or motion
            or radio.hardware.keys_that_need_samples
            or not radio.prefix_covers_taps
        ):
            return SampleMixer(
                frame, self._path, precoder, devices, motion, self.beams, capture=capture
            )
        if self.beams and len(self.instants) > 1:
            return BinMixer(frame, self._pairs, precoder, devices.delay, self.beams)
        is_flat = self._response.shape[-1] == precoder.values.shape[-2:].numel() == 1
        if is_flat and devices.delay is None:
            return FlatMixer(frame, self._response, precoder)
        is_apart = self._planner.coder.scheme.decodes_each_antenna
        combines = self._path is radio.fading and not is_apart
        if self._response.shape[-2] > 1 and self.blocks > 1 and combines:
            return CombiningMixer(frame, self._response, precoder, devices.delay, self.combiner)
        return BinMixer(frame, self._response, precoder, devices.delay)
