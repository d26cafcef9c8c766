"""One over-the-air transmission, from top to bottom.

The equations are those of Li, Chen and Yang, "First-order Personalized Federated Meta-Learning
via Over-the-Air Computations" (2025), for client n's values x_n and orthonormal waveforms u_i:

    s_n(t) = Σ_i x_n[i]·u_i(t)                  eq. 9, in `Chain.send`
    y(t)   = Σ_n h_n·s_n(t) + noise(t)          eq. 12, in `Chain._combine`
    g[i]   = (1/N) Σ_n h_n·x_n[i] + ξ[i]        eq. 13, in `Chain.receive`

Here h_n is the channel times the scheme's precoder, and the scheme's combiner holds the 1/N.
Signals keep the units of the symbols, and the shared scale is applied to the noise. That equals
every client dividing by the scale first, and needs no second pass over them. Only an amplifier
must know the scale, and for one the uploads are held until the largest has been seen.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from otaflsim.core.keys import Key
from otaflsim.core.lazy import torch
from otaflsim.links import costs
from otaflsim.links.coders import Interleaved
from otaflsim.links.hardware import root_energy
from otaflsim.links.held import Held
from otaflsim.links.mixers import SampleMixer
from otaflsim.links.pieces import through_noise
from otaflsim.links.privacy import refuse_side_values
from otaflsim.links.radio import Radio
from otaflsim.links.receiver_plan import ReceiverPlan
from otaflsim.links.reception import Signals
from otaflsim.links.senders import Senders
from otaflsim.links.state import LinkState
from otaflsim.links.transmission import Transmission
from otaflsim.links.transport import Arrival, RunningSum, Transport, in_row_order


class Chain(Transport):
    """Sound, plan, encode, bank, precode, channel, noise, combine, matched bank, decode."""

    def __init__(self, radio: Radio, transmission: Transmission) -> None:
        super().__init__(transmission)
        self._radio, self._coder, self._fading = radio, radio.coder, radio.fading
        self._own = Senders(radio, transmission, radio.fading)
        self._others = [Senders(*other) for other in radio.sharing_the_band]
        self._frame, self._plans = self._own.frame, self._own.plans
        self._levels: dict[int, torch.Tensor] = {}
        self._shares: list[torch.Tensor] = []
        self._foreign: list[torch.Tensor] = []

        must_wait = radio.hardware.needs_scale_first and radio.scale.rms is None
        self._held = Held() if must_wait else None
        self._scale = torch.tensor(math.nan)

    def send(self, rows: list[int], values: torch.Tensor) -> None:
        """Eq. 9: values become symbols, which the mixer puts on the bank's waveforms and adds."""
        values, shares = self._radio.scale.limit(rows, values)
        self._shares += shares
        levels = self._coder.level(values)
        self._levels.update(zip(rows, levels, strict=True))
        if self._radio.scale.rms is not None:
            self._scale = self._coder.scale(self._radio.scale.known(levels))
        if self._held:
            self._held.add(rows, values)
        else:
            self._radiate(rows, values, levels)

    def receive(self, side_values: int) -> Arrival:
        """Eq. 13: the matched filters turn the combined signal into the estimate."""
        radio, noise = self._radio, self._radio.noise.level
        own_levels = in_row_order(self._levels)
        levels = radio.scale.known(own_levels)
        self._scale = self._coder.scale(levels)
        sigma = noise.rms(self._scale, self.transmission.all_senders, self._fading.rms)
        for rows, values in self._held.release() if self._held else ():
            self._radiate(rows, values, own_levels[rows])

        bins, signals = self._combine(sigma / math.sqrt(2))
        symbols = self._frame.despread(bins, self._own.uses)
        estimate = self._coder.decode(symbols, levels, self.transmission.size)
        for stage in radio.filters:
            estimate = stage(estimate)

        budget_rms, noise_rms = torch.stack([self._scale, sigma]).detach().tolist()
        precoder, combiner = (
            w.values.detach() for w in (self._plans.precoder, self._plans.combiner)
        )
        extras = self._plans.extras | self._fading.extras | radio.scale.extras(self._shares)
        if radio.privacy:
            refuse_side_values(side_values)
            sent = self._fading.taps, self._frame, precoder.abs().amax(1), self.transmission.weights
            extras[costs.PRIVACY_COST] = radio.privacy.cost(*sent, noise_rms)
        if self._foreign:
            ratios = torch.stack(self._foreign) / (budget_rms or math.inf)
            extras["interference"] = float(ratios.square().mean()) / self._own.uses
        combined_rms = noise_rms * float(combiner.abs().square().sum(0).mean().sqrt())
        # A vote's noise is in the units of its symbols, and says nothing of the entries.
        variance = combined_rms * combined_rms / 2 if radio.planner.codes_linearly else 0.0
        if signals:
            plan = ReceiverPlan(
                self._frame,
                self._plans.combiner,
                self._fading.rms,
                levels.detach(),
                variance,
                isinstance(self._coder, Interleaved),
                self.transmission.error_feedback,
            )
            signals = replace(signals, receiver=plan)
        return Arrival(
            estimate,
            noise.achieved_snr_db(budget_rms, noise_rms),
            self._charge(side_values + radio.reports_levels, budget_rms),
            self._fading.gain,
            sent=(precoder != 0).double().mean((1, 2)),
            noise=variance,
            extras=extras,
            signals=signals,
        )

    def carried(self, rows: list[int], values: torch.Tensor) -> torch.Tensor:
        """As the scale limited them, and without what fell on bins where the client was silent."""
        values, _ = self._radio.scale.limit(rows, values)
        if not self._radio.planner.defers_silent_bins:
            return values
        precoder = self._plans.precoder.of(rows)
        active = (precoder.values != 0).double()
        if active.all() or active[0].numel() == 1:
            return values * active.mean((1, 2))[:, None].to(values)
        bins = self._frame.spread(self._coder.encode(values, []))
        symbols = self._frame.despread(replace(precoder, values=active).apply(bins), self._own.uses)
        return self._coder.decode(symbols, values[:, 0], self.transmission.size)

    def remember(self, state: LinkState) -> LinkState:
        return self._radio.scale.remember(self._levels, state)

    def _radiate(self, rows: list[int], values: torch.Tensor, levels: torch.Tensor) -> None:
        for senders in (self._own, *self._others):
            senders.send(rows, values, levels, self._scale)

    def _combine(self, deviation: torch.Tensor) -> tuple[torch.Tensor, Signals | None]:
        """Eq. 12 at each antenna, with this deviation on each real part; then the combined bins."""
        combined, captured, payload = RunningSum(), [], self._own.payload(self._scale)
        on_samples, combiner = self._radio.fidelity == "waveform", self._plans.combiner
        for antenna in range(len(combiner.values)):
            key_of = partial(_antenna_key, self.transmission, antenna)
            if (bins := self._in_pieces(antenna, deviation, key_of("noise"))) is not None:
                combined.add(combiner.of([antenna]).apply(bins[None])[0])
                continue
            signal = self._own.at(antenna)
            noise = deviation * self._radio.noise.draw(key_of, self._frame, signal)
            if self._others:
                foreign = torch.stack([other.at(antenna) for other in self._others]).sum(0)
                self._foreign.append(self._root_energy_on_bins(foreign))
                noise = noise + foreign
            received = signal + noise
            [output] = self._own.sounding.radios.convert(received[None], [antenna], payload)
            if self.transmission.capture:
                captured.append(torch.stack([received, noise, output]))
            bins = self._frame.demodulate(output) if on_samples else output
            combined.add(combiner.of([antenna]).apply(bins[None])[0])
        return combined.value, self._signals(*torch.stack(captured, 1)) if captured else None

    def _in_pieces(self, antenna: int, deviation: torch.Tensor, key: Key) -> torch.Tensor | None:
        """One antenna's bins by the quicker route, if only white noise joins the signal."""
        radio, mixer = self._radio, self._own.mixer
        is_added_to = self._others or radio.noise.interference
        if is_added_to or radio.fidelity != "waveform" or isinstance(mixer, SampleMixer):
            return None
        bins = mixer.bins(antenna) if deviation.is_cpu and not deviation.requires_grad else None
        if bins is None or bins.requires_grad or not bins.is_cpu:
            return None
        return through_noise(self._frame, bins, deviation, key)

    def _root_energy_on_bins(self, signal: torch.Tensor) -> torch.Tensor:
        on_samples = self._radio.fidelity == "waveform"
        return root_energy((self._frame.demodulate(signal) if on_samples else signal)[None])

    def _charge(self, side_values: int, budget_rms: float) -> costs.Charge:
        radio, own = self._radio, self._own
        duration, radiated = self._frame.duration(own.blocks), in_row_order(own.radiated).cpu()
        energy = (radiated / budget_rms).square() if budget_rms else torch.zeros_like(radiated)
        payload = costs.Charge(
            own.uses, duration, energy * duration / (own.blocks * self._frame.bins)
        )
        length, needed = radio.estimator.pilot_length(own.sounding), own.sounding.needed
        pilots = costs.pilots(self.transmission, length, needed, len(own.instants), radio.probes)
        return payload + radio.control.side_values(self._fading, side_values) + pilots

    def _signals(self, rx: torch.Tensor, noise: torch.Tensor, output: torch.Tensor) -> Signals:
        assert isinstance(self._own.mixer, SampleMixer)
        taps, rms = self._fading.taps, self._fading.rms
        return Signals(
            tx=in_row_order(self._own.mixer.captured),
            rx=rx * rms,
            noise=noise * rms,
            gains=(taps.gains * rms).to(rx),
            first_lag=taps.first_lag,
            sample_rate=self._fading.grid.bandwidth_hz * self._frame.bank.oversampling,
            frame=self._frame,
            output=output * rms,
            precoder=self._plans.precoder.values[:, 0].to(rx),
            scale=float(self._scale.detach()),
        )


def _antenna_key(transmission: Transmission, antenna: int, purpose: str) -> Key:
    return transmission.stream_key(purpose, antenna)
