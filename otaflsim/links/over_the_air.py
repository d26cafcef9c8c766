"""One over-the-air transmission, from top to bottom.

The equations are those of Li, Chen and Yang, "First-order Personalized Federated Meta-Learning
via Over-the-Air Computations" (2025), for client n's values x_n and orthonormal waveforms u_i:

    s_n(t) = Σ_i x_n[i]·u_i(t)                  eq. 9, in `add`
    y(t)   = Σ_n h_n·s_n(t) + noise(t)          eq. 12, in `_at_antenna`
    g[i]   = (1/N) Σ_n h_n·x_n[i] + ξ[i]        eq. 13, in `close`

Here h_n is the channel times the scheme's precoder, and the scheme's combiner holds the 1/N.
Signals keep the units of the symbols, and the shared scale is applied to the noise. That equals
every client dividing by the scale first, and needs no second pass over them. Only an amplifier,
or a scheme that plans from the levels, must know them first. The uploads are then held back.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from otaflsim.core.factored import Factored
from otaflsim.core.lazy import torch
from otaflsim.links.awgn import through_noise
from otaflsim.links.batch import ByClient, Rows, take
from otaflsim.links.costs import Charge
from otaflsim.links.held import Held
from otaflsim.links.mixers import FlatMixer, SampleMixer
from otaflsim.links.planning import Planner, state_owner
from otaflsim.links.radio.hardware import root_energy
from otaflsim.links.radio.radio import Radio
from otaflsim.links.reception import ReceiverPlan, Signals
from otaflsim.links.senders import Senders
from otaflsim.links.stages.interleaving import Interleaver
from otaflsim.links.state import Memory
from otaflsim.links.transport import AirReport, BatchReception, Slot, Transmission


class OverTheAir(Transmission):
    """One over-the-air transmission, from the clients' pilots to the server's estimate.

    The channels are estimated and the scheme plans. The clients encode, modulate and precode. The
    channel adds their signals and the noise. The server combines its antennas, applies the matched
    filters and decodes.
    """

    def __init__(
        self,
        planner: Planner,
        radio: Radio,
        other_cell: Callable[[Slot], Radio],
        memory: Memory,
        *,
        on_samples: bool,
    ) -> None:
        """Prepare the transmission, and plan it unless the scheme must first see the levels.

        ``other_cell`` returns the radio of a neighbouring cell. If ``on_samples`` is false, the
        simulation stays on the bins and forms no time-domain samples.
        """
        self.slot, self._radio, self._memory = radio.slot, radio, memory
        self._coder, self._scheme, self._on_samples = (
            planner.coder,
            planner.coder.scheme,
            on_samples,
        )
        self._own = Senders(planner, radio, radio.fading)
        self._frame = self._own.frame
        # Each other cell sends our uploads under its own permutation and signs.
        self._others = [
            (
                Senders(replace(planner, uniform_gain=None), other_cell(slot), path),
                Interleaver(slot.shared_keys("scrambler"), slot.size),
            )
            for slot, path in radio.interferers
        ]
        self._levels, self._captured, self._interference = ByClient(), [], []  # type: ignore[var-annotated]

        has_amplifier = radio.hardware.needs_scale_first and self.slot.fixed_rms is None
        self._held = Held() if has_amplifier or self._scheme.reads_levels else None
        if not self._scheme.reads_levels:
            self._plan(None)
        # Each antenna's sum is a product of its own, so with several it is quicker to form uploads.
        is_alone = not (self._held or self._others) and self._scheme.server_antennas == 1
        self.takes_factored = is_alone and self._own.adds_plainly

    def add(self, rows: Rows, values: torch.Tensor) -> None:
        """Encode ``values``, put the symbols on the waveforms and add them to the sum (eq. 9)."""
        levels = self._coder.level(values)
        self._levels.add(rows, levels)
        if self._held:
            self._held.add(rows, values)
        elif self.slot.fixed_rms is None:
            self._radiate(rows, values, levels, torch.full([1], math.nan))  # nothing reads it
        else:
            self._radiate(rows, values, levels, self._coder.scale(self._scaling_levels(levels)))

    def add_factored(self, rows: Rows, uploads: Factored) -> torch.Tensor:
        mixer = self._own.mixer
        assert isinstance(mixer, FlatMixer)
        self._levels.add(rows, uploads.norms / math.sqrt(self.slot.size))
        self._own.radiated.add(rows, mixer.radiated(rows, uploads.norms.double()))
        return mixer.add_factored(rows, uploads)

    def close(self, side_values: int) -> BatchReception:
        """Turn the combined signal into the estimate with the matched filters (eq. 13)."""
        slot, radio, own, noise = self.slot, self._radio, self._own, self._radio.noise.level
        levels = self._levels.joined()
        known = self._scaling_levels(levels)
        scale = self._coder.scale(known)
        if self._scheme.reads_levels:
            self._plan(levels)
        for rows, values in self._held.release() if self._held else ():
            self._radiate(rows, values, take(levels, rows), scale)

        sigma = noise.rms(scale, slot.all_senders, radio.fading.rms)
        bins = (self._at_antenna(a, scale, sigma) for a in range(own.combiner.values.shape[1]))
        weights = own.combiner, own.counts
        estimate = self._coder.receive(bins, self._frame, *weights, known, slot.size)

        budget_rms, noise_rms = torch.stack([scale, sigma]).detach().to("cpu", torch.float64)
        precoder, combiner = own.precoder.values.detach(), own.combiner.values.detach()
        # A vote's noise is in the units of its symbols, and says nothing of the entries.
        variance = noise_rms.square() * combiner.abs().square().sum(1).mean((1, 2)) / 2
        variance = variance if self._scheme.codes_linearly else torch.zeros_like(variance)
        if self._scheme.remembers:  # so the batch is of one round
            owner = state_owner(slot)
            state = self._scheme.learn_from(
                self._memory.of(owner), estimate[0].detach().clone(), float(variance[0])
            )
            self._memory.replace(owner, state, "learn_from")
        extras = own.extras | radio.fading.extras
        if self._others:
            ratios = torch.stack(self._interference).cpu() / budget_rms.where(
                budget_rms != 0, math.inf
            )
            extras["interference"] = ratios.square().mean(0) / own.uses
        return BatchReception(
            estimate,
            noise.achieved_snr_db(budget_rms, noise_rms),
            self._charge(side_values, budget_rms),
            radio.fading.gain,
            sent=(precoder != 0).double().mean((2, 3)),
            noise=variance,
            extras=extras,
            signals=self._signals(known, scale, variance) if slot.capture else None,
            air=AirReport(self._frame, radio.fading.taps, precoder, levels.detach(), noise_rms),
        )

    def carried(self, rows: Rows, values: torch.Tensor) -> torch.Tensor:
        """Return ``values`` without the part that fell on bins where the client was silent."""
        if not self._scheme.defers_silent_bins:
            return values
        precoder = self._own.precoder.of(rows)
        active = (precoder.values != 0).double()
        if active.all() or active.shape[-2:].numel() == 1:
            return values * active.mean((2, 3))[..., None].to(values)
        draws = self.slot.draws("encode").for_clients(self.slot.ids(rows))
        bins = replace(precoder, values=active).apply(
            self._frame.spread(self._coder.encode(values, draws))
        )
        symbols = self._frame.despread(bins, self._own.uses).flatten(0, 1)
        return self._coder.decode(symbols, values[:1, :, 0], self.slot.size).view_as(values)

    def _plan(self, levels: torch.Tensor | None) -> None:
        for senders, _ in self._others:  # from our scheme's state, which they do not change
            senders.plan(Memory(self._memory.state(0)), levels)
        self._own.plan(self._memory, levels)

    def _scaling_levels(self, levels: torch.Tensor) -> torch.Tensor:
        """Return the levels that the server assumes, under any fixed or minimum scale."""
        if self.slot.fixed_rms is not None:
            return torch.full_like(levels, self.slot.fixed_rms)
        return levels.clamp_min(self.slot.least_rms) if self.slot.least_rms else levels

    def _radiate(
        self, rows: Rows, values: torch.Tensor, levels: torch.Tensor, scale: torch.Tensor
    ) -> None:
        self._own.send(rows, values, levels, scale)
        for senders, scrambler in self._others:
            senders.send(rows, scrambler.interleave(values), levels, scale)

    def _at_antenna(self, antenna: int, scale: torch.Tensor, sigma: torch.Tensor) -> torch.Tensor:
        """Add noise of rms ``sigma`` [batch] to one antenna's sum, and return its bins (eq. 12)."""
        radio, frame, mixer = self._radio, self._frame, self._own.mixer
        draws = self.slot.draws("noise", antenna)
        has_white_noise_alone = not (self._others or radio.noise.interference)
        is_plain = self._on_samples and has_white_noise_alone and not isinstance(mixer, SampleMixer)
        if is_plain and sigma.is_cpu and not sigma.requires_grad:
            bins = mixer.bins(antenna)
            if not bins.requires_grad:
                return through_noise(frame, bins, sigma, draws)

        def arriving(senders: Senders) -> torch.Tensor:
            return (senders.mixer.samples if self._on_samples else senders.mixer.bins)(antenna)

        def on_bins(signal: torch.Tensor) -> torch.Tensor:
            return frame.demodulate(signal) if self._on_samples else signal

        signal = arriving(self._own)
        noise = radio.noise.draw(draws, frame, signal) * sigma.view(-1, *[1] * (signal.ndim - 1))
        if self._others:
            foreign = torch.stack([arriving(senders) for senders, _ in self._others]).sum(0)
            self._interference.append(root_energy(on_bins(foreign).flatten(1)))
            noise = noise + foreign
        received = output = signal + noise
        if radio.hardware.receiver:
            payload = self._own.payload(scale)
            output = radio.sounding.devices.convert(received[:, None], [antenna], payload)[:, 0]
        if self.slot.capture:
            self._captured.append(torch.cat([received, noise, output]))
        return on_bins(output)

    def _charge(self, side_values: int, budget_rms: torch.Tensor) -> Charge:
        slot, radio, own, scheme = self.slot, self._radio, self._own, self._scheme
        duration, budget = self._frame.duration(own.blocks), budget_rms[:, None]
        energy = torch.where(budget != 0, own.radiated.joined().cpu() / budget, 0).square()
        payload = Charge(own.uses, duration, energy * (duration / (own.blocks * self._frame.bins)))

        has_amplifier = radio.hardware.needs_scale_first and scheme.sends_linearly
        sets_scale = scheme.decodes_by_levels or has_amplifier or slot.least_rms is not None
        reports_level = scheme.reads_levels or (slot.fixed_rms is None and sets_scale)
        exact = radio.control.side_values(radio.fading.taps.mean_power, side_values + reports_level)
        return payload + exact + radio.pilot_charge(len(own.instants))

    def _signals(
        self, levels: torch.Tensor, scale: torch.Tensor, variance: torch.Tensor
    ) -> Signals:
        """Gather the samples of a batch of one round."""
        own, fading = self._own, self._radio.fading
        assert isinstance(own.mixer, SampleMixer) and own.mixer.captured
        rx, noise, output = torch.stack(self._captured, 1) * fading.rms
        combiner = replace(own.combiner, values=own.combiner.values[0])
        known = levels[0].detach(), float(variance), self.slot.error_feedback
        gains, precoder = fading.taps.gains[0] * fading.rms, own.precoder.values[0, :, 0]
        if (beams := own.first_beams[0] if own.beams else None) is not None:
            gains = gains.unflatten(1, (-1, len(own.beams))).transpose(1, 2).flatten(0, 1)
            precoder = (beams * precoder[:, None]).flatten(0, 1)
        return Signals(
            tx=own.mixer.captured.joined()[0],
            rx=rx,
            noise=noise,
            gains=gains.to(rx),
            first_lag=fading.taps.first_lag,
            sample_rate=fading.grid.bandwidth_hz * self._frame.bank.oversampling,
            frame=self._frame,
            output=output,
            precoder=precoder.to(rx),
            beams=beams,
            scale=float(scale.detach()),
            receiver=ReceiverPlan(self._frame, combiner, fading.rms, *known, senders=own.counts),
        )
