"""One over-the-air transmission, from top to bottom.

The equations are those of Li, Chen and Yang, "First-order Personalized Federated Meta-Learning
via Over-the-Air Computations" (2025), for client n's values x_n and orthonormal waveforms u_i:

    s_n(t) = Σ_i x_n[i]·u_i(t)                  eq. 9, in `Chain.send`
    y(t)   = Σ_n h_n·s_n(t) + noise(t)          eq. 12, in `Chain._combine`
    g[i]   = (1/N) Σ_n h_n·x_n[i] + ξ[i]        eq. 13, in `Chain.receive`

Here h_n is the channel times the scheme's precoder, and the scheme's combiner holds the 1/N.
Signals keep the units of the symbols, and the shared scale is applied to the noise. That equals
every client dividing by the scale first, and needs no second pass over them. Only an amplifier
must know the scale, and for one the uploads are held until the loudest has been seen.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from otaflsim.channels.superposition import frequency_response
from otaflsim.core.keys import Key
from otaflsim.core.lazy import torch
from otaflsim.links import costs
from otaflsim.links.estimators import Estimate
from otaflsim.links.hardware import Emission, budget_amplitude
from otaflsim.links.held import Held
from otaflsim.links.mixers import BinMixer, FlatMixer, SampleMixer
from otaflsim.links.plan import Csi, Plan, Plans, checked
from otaflsim.links.radio import Radio
from otaflsim.links.reception import Signals
from otaflsim.links.state import LinkState
from otaflsim.links.transmission import Transmission, id_tensor
from otaflsim.links.transport import Arrival, RunningSum, Transport, in_row_order

# Complex numbers worked on at once: what fits a CPU's cache, and what keeps a GPU busy.
_BATCH_CPU, _BATCH_GPU = 2**18, 2**24


class Chain(Transport):
    """Sound, plan, encode, bank, precode, channel, noise, combine, matched bank, decode."""

    def __init__(self, radio: Radio, transmission: Transmission) -> None:
        super().__init__(transmission)
        self._radio, self._coder, self._fading = radio, radio.coder, radio.fading
        self._uses = self._coder.uses(transmission.size)
        self._levels: dict[int, torch.Tensor] = {}
        self._radiated: dict[int, torch.Tensor] = {}
        self._shares: list[torch.Tensor] = []
        self._recorded: torch.Tensor | None = None

        # H is the DFT of the taps that the signals will really meet.
        self._frame, is_covered = radio.frame()
        self._response = self._on_bins(self._fading.taps.gains, self._fading.taps.first_lag)

        # Sound the channels, once or every few blocks, and plan from what is then known.
        self._sounding = radio.sounding(transmission, self._frame)
        self._blocks = self._frame.blocks(self._uses)
        every = radio.estimator.blocks_between(self._blocks)
        radio.warn_of_turning(self._frame, every)
        self._instants = [self._frame.duration(block) for block in range(0, self._blocks, every)]
        estimates = radio.estimator.estimates(self._sounding, self._instants)
        self._plans = Plans.of([self._plan(estimate) for estimate in estimates], every)

        self._mixer = self._route(is_covered)
        must_wait = radio.hardware.needs_scale_first and radio.scale.rms is None
        self._held = Held() if must_wait else None
        self._scale = torch.tensor(math.nan)

    def send(self, rows: list[int], values: torch.Tensor) -> None:
        """Eq. 9: values become symbols, which the mixer puts on the bank's waveforms and adds."""
        values, shares = self._radio.scale.limit(values)
        self._shares += shares
        levels = self._coder.level(values)
        self._levels.update(zip(rows, levels, strict=True))
        if self._radio.scale.rms is not None:
            self._scale = self._coder.scale(self._radio.scale.known(levels))
        if self._held:
            self._held.add(rows, values)
        elif self._radio.packs_plainly and isinstance(self._mixer, FlatMixer):
            radiated = self._mixer.add_packed(rows, values, levels)
            self._radiated.update(zip(rows, radiated, strict=True))
        else:
            self._send_encoded(rows, values)

    def hear(self, samples: torch.Tensor) -> None:
        self._recorded = samples

    def receive(self, side_values: int) -> Arrival:
        """Eq. 13: the matched filters turn the combined signal into the estimate."""
        radio, noise = self._radio, self._radio.noise.level
        levels = radio.scale.known(in_row_order(self._levels))
        self._scale = self._coder.scale(levels)
        sigma = noise.rms(self._scale, len(levels), self._fading.rms)
        for rows, values in self._held.release() if self._held else ():
            self._send_encoded(rows, values)

        bins, signals = self._combine(sigma / math.sqrt(2))
        symbols = self._frame.despread(bins, self._uses)
        estimate = self._coder.decode(symbols, levels, self.transmission.size)
        for stage in radio.filters:
            estimate = stage(estimate)

        budget_rms, noise_rms = torch.stack([self._scale, sigma]).detach().tolist()
        precoder, combiner = (
            w.values.detach() for w in (self._plans.precoder, self._plans.combiner)
        )
        extras = self._plans.extras | self._fading.extras | radio.scale.extras(self._shares)
        for account in radio.accounts:
            extras |= account(self._response, precoder.abs().amax(1), noise_rms, side_values)
        combined_rms = noise_rms * float(combiner.abs().square().sum(0).mean().sqrt())
        return Arrival(
            estimate,
            noise.achieved_snr_db(budget_rms, noise_rms),
            self._charge(side_values + radio.reports_levels, budget_rms),
            self._fading.gain,
            sent=(precoder != 0).double().mean((1, 2)),
            noise=combined_rms * combined_rms / 2,
            extras=extras,
            signals=signals,
        )

    def carried(self, rows: list[int], values: torch.Tensor) -> torch.Tensor:
        """As the scale limited them, and without what fell on bins where the client was silent."""
        values, _ = self._radio.scale.limit(values)
        if not self._radio.planner.defers_silent_bins:
            return values
        precoder = self._plans.precoder.of(rows)
        active = (precoder.values != 0).double()
        if active.all() or active[0].numel() == 1:
            return values * active.mean((1, 2))[:, None].to(values)
        bins = self._frame.spread(self._coder.encode(values, []))
        symbols = self._frame.despread(replace(precoder, values=active).apply(bins), self._uses)
        return self._coder.decode(symbols, values[:, 0], self.transmission.size)

    def remember(self, state: LinkState) -> LinkState:
        return self._radio.scale.remember(self._levels, state)

    def _plan(self, estimate: Estimate) -> Plan:
        planner, transmission = self._radio.planner, self.transmission
        is_exact = estimate.gains is self._fading.taps.gains
        csi = Csi(
            self._response if is_exact else self._on_bins(estimate.gains, estimate.first_lag),
            estimate.mean_power,
            self._radio.noise.level.power,
            self._frame.bins,
            self._fading.rms,
            id_tensor(transmission.clients),
            transmission.round,
            transmission.error_feedback and planner.defers_silent_bins,
            estimate.error,
        )
        return checked(planner.plan(csi), csi)

    def _on_bins(self, taps: torch.Tensor, first_lag: int) -> torch.Tensor:
        return self._frame.in_use(frequency_response(taps, first_lag, self._frame.size))

    def _route(self, is_covered: bool) -> BinMixer:
        """The quickest mixer that is exact here."""
        frame, capture, radios = self._frame, self.transmission.capture, self._sounding.radios
        precoder = self._plans.precoder.times(radios.rotation[:, None])
        motion = self._fading.motion(frame.duration(self._blocks))
        if capture or motion or self._radio.hardware.needing_samples or not is_covered:
            return SampleMixer(frame, self._fading.taps, precoder, radios, motion, capture=capture)
        if self._response.shape[-1] == precoder.values[0].numel() == 1 and radios.delay is None:
            return FlatMixer(frame, self._response, precoder)
        return BinMixer(frame, self._response, precoder, radios.delay)

    @property
    def _payload(self) -> Emission:
        key, amplitude = self.transmission.stream_key(), budget_amplitude(self._scale, self._frame)
        return Emission(self._frame, key, amplitude, cuts=self._instants[1:])

    def _send_encoded(self, rows: list[int], values: torch.Tensor) -> None:
        room, payload = _BATCH_CPU if values.is_cpu else _BATCH_GPU, self._payload
        step = max(1, room // self._mixer.working_size(self._uses))
        for start in range(0, len(rows), step):
            part, clients = rows[start : start + step], self.transmission.clients
            keys = [self.transmission.stream_key("encode", clients[row]) for row in part]
            symbols = self._coder.encode(values[start : start + step], keys)
            self._radiated.update(zip(part, self._mixer.add(part, symbols, payload), strict=True))

    def _combine(self, deviation: torch.Tensor) -> tuple[torch.Tensor, Signals | None]:
        """Eq. 12 at each antenna, with this deviation on each real part; then the combined bins."""
        combined, captured, payload = RunningSum(), [], self._payload
        on_samples, combiner = self._radio.fidelity == "waveform", self._plans.combiner
        for antenna in range(len(combiner.values)):
            signal = self._mixer.samples(antenna) if on_samples else self._mixer.bins(antenna)
            key_of = partial(_antenna_key, self.transmission, antenna)
            noise = deviation * self._radio.noise.draw(key_of, self._frame, signal)
            received = signal + noise
            [output] = self._sounding.radios.convert(received[None], [antenna], payload)
            if self._recorded is not None:
                output = self._recorded[antenna].to(output) / self._fading.rms
            if self.transmission.capture:
                captured.append(torch.stack([received, noise, output]))
            bins = self._frame.demodulate(output) if on_samples else output
            combined.add(combiner.of([antenna]).apply(bins[None])[0])
        return combined.value, self._signals(*torch.stack(captured, 1)) if captured else None

    def _charge(self, side_values: int, budget_rms: float) -> costs.Charge:
        radio, duration = self._radio, self._frame.duration(self._blocks)
        radiated = in_row_order(self._radiated).cpu()
        energy = (radiated / budget_rms).square() if budget_rms else torch.zeros_like(radiated)
        payload = costs.Charge(
            self._uses, duration, energy * duration / (self._blocks * self._frame.bins)
        )
        length, soundings = radio.estimator.pilot_length(self._sounding), len(self._instants)
        pilots = costs.pilots(self.transmission, length, self._sounding.needed, soundings)
        return payload + radio.control.side_values(self._fading, side_values) + pilots

    def _signals(self, rx: torch.Tensor, noise: torch.Tensor, output: torch.Tensor) -> Signals:
        assert isinstance(self._mixer, SampleMixer)
        taps, rms = self._fading.taps, self._fading.rms
        return Signals(
            tx=in_row_order(self._mixer.captured),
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
