"""One over-the-air transmission, from top to bottom.

The equations are those of Li, Chen and Yang, "First-order Personalized Federated Meta-Learning
via Over-the-Air Computations" (2025), for client n's values x_n and orthonormal waveforms u_i:

    s_n(t) = Σ_i x_n[i]·u_i(t)                  eq. 9, in `Chain.send`
    y(t)   = Σ_n h_n·s_n(t) + noise(t)          eq. 12, in `Chain._combine`
    g[i]   = (1/N) Σ_n h_n·x_n[i] + ξ[i]        eq. 13, in `Chain.receive`

Here h_n is the channel times the scheme's precoder, and the scheme's combiner holds the 1/N.
Signals keep the units of the symbols, and the shared scale is applied to the noise. That equals
every client dividing by the scale first, and needs no second pass over them.
"""

from __future__ import annotations

import math

from otaflsim.channels.superposition import frequency_response
from otaflsim.core.lazy import torch
from otaflsim.links import costs
from otaflsim.links.fading import Fading
from otaflsim.links.mixers import BinMixer, FlatMixer, SampleMixer
from otaflsim.links.plan import Csi, checked, pack, unpack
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
        self._radio, self._scheme = radio, radio.transceiver
        self._uses = self._scheme.uses(transmission.size)
        self._levels: dict[int, torch.Tensor] = {}
        self._radiated: dict[int, torch.Tensor] = {}
        self._shares: list[torch.Tensor] = []

        # Sound the channels. H is the DFT of the taps that the signals will really meet.
        self._fading = Fading(radio.channel, transmission.key, transmission.clients, radio.grid)
        taps = self._fading.taps
        self._frame, is_covered = radio.frame(taps)
        self._response = known = frequency_response(taps.gains, taps.first_lag, self._frame.bins)
        if estimator := radio.impairments.estimator:
            estimate = estimator(taps, transmission)
            known = frequency_response(estimate, taps.first_lag, self._frame.bins)

        # Plan the precoder and the combiner from what is known.
        csi = Csi(
            known,
            taps.mean_power,
            radio.noise.level.power,
            self._frame.bins,
            self._fading.rms,
            id_tensor(transmission.clients),
            transmission.round,
            transmission.error_feedback and self._scheme.defers_silent_bins,
        )
        self._plan = checked(self._scheme.plan(csi), csi)
        self._mixer = self._route(is_covered)

    def send(self, rows: list[int], values: torch.Tensor) -> None:
        """Eq. 9: values become symbols, which the mixer puts on the bank's waveforms and adds."""
        values, shares = self._radio.scale.limit(values)
        self._shares += shares
        levels = self._scheme.level(values)
        self._levels.update(zip(rows, levels, strict=True))
        if self._scheme.sends_linearly and isinstance(self._mixer, FlatMixer):
            radiated = self._mixer.add_packed(rows, values, levels)
        else:
            room = _BATCH_CPU if values.is_cpu else _BATCH_GPU
            step = max(1, room // self._mixer.working_size(self._uses))
            parts = (slice(start, start + step) for start in range(0, len(rows), step))
            radiated = torch.cat([self._send_encoded(rows[part], values[part]) for part in parts])
        self._radiated.update(zip(rows, radiated, strict=True))

    def receive(self, side_values: int) -> Arrival:
        """Eq. 13: the matched filters turn the combined signal into the estimate."""
        radio, noise = self._radio, self._radio.noise.level
        levels = radio.scale.known(in_row_order(self._levels))
        scale = self._scheme.scale(levels)
        sigma = noise.rms(scale, len(levels), self._fading.rms)

        bins, signals = self._combine(sigma / math.sqrt(2))
        symbols = self._frame.despread(bins, self._uses)
        estimate = self._scheme.decode(symbols, levels, self.transmission.size)
        for stage in radio.filters:
            estimate = stage(estimate)

        budget_rms, noise_rms = torch.stack([scale, sigma]).detach().tolist()
        extras = self._plan.extras | self._fading.extras | radio.scale.extras(self._shares)
        for account in radio.accounts:
            extras |= account(self._response, self._plan.precoder, noise_rms, side_values)
        combined_rms = noise_rms * float(
            self._plan.combiner.detach().abs().square().sum(0).mean().sqrt()
        )
        return Arrival(
            estimate,
            noise.achieved_snr_db(budget_rms, noise_rms),
            self._charge(side_values + radio.reports_levels, budget_rms),
            self._fading.gain,
            sent=(self._plan.precoder != 0).double().mean(1),
            noise=combined_rms * combined_rms / 2,
            extras=extras,
            signals=signals,
        )

    def carried(self, rows: list[int], values: torch.Tensor) -> torch.Tensor:
        """As the scale limited them, and without what fell on bins where the client was silent."""
        values, _ = self._radio.scale.limit(values)
        if not self._scheme.defers_silent_bins:
            return values
        active = (self._plan.precoder[rows] != 0).double()
        if active.all() or active.shape[1] == 1:
            return values * active.mean(1, keepdim=True).to(values)
        bins = self._frame.spread(pack(values)) * active[:, None].to(values)
        return unpack(self._frame.despread(bins, self._uses), self.transmission.size)

    def remember(self, state: LinkState) -> LinkState:
        return self._radio.scale.remember(self._levels, state)

    def _route(self, is_covered: bool) -> BinMixer:
        """The quickest mixer that is exact here."""
        frame, capture = self._frame, self.transmission.capture
        errors = self._radio.impairments.transmitters(self.transmission, frame)
        precoder = self._plan.precoder * torch.exp(1j * errors.phase[:, None])
        motion = self._fading.motion(frame.blocks(self._uses) * frame.length)
        if capture or motion or self._radio.impairments.needing_samples or not is_covered:
            stages = errors.fractional_delay, errors.front_ends, motion
            return SampleMixer(frame, self._fading.taps, precoder, *stages, capture=capture)
        if self._response.shape[-1] == precoder.shape[-1] == 1 and errors.delay is None:
            return FlatMixer(frame, self._response, precoder)
        return BinMixer(frame, self._response, precoder, errors.delay)

    def _send_encoded(self, rows: list[int], values: torch.Tensor) -> torch.Tensor:
        clients = self.transmission.clients
        keys = [self.transmission.stream_key("encode", clients[row]) for row in rows]
        return self._mixer.add(rows, self._scheme.encode(values, keys))

    def _combine(self, deviation: torch.Tensor) -> tuple[torch.Tensor, Signals | None]:
        """Eq. 12 at each antenna, with this deviation on each real part; then the combined bins."""
        combined, captured = RunningSum(), []
        on_samples = self._radio.fidelity == "waveform"
        for antenna, weights in enumerate(self._plan.combiner):
            signal = self._mixer.samples(antenna) if on_samples else self._mixer.bins(antenna)
            noise = deviation * self._radio.noise.draw(
                self.transmission, self._frame, antenna, signal
            )
            received = signal + noise
            if self.transmission.capture:
                captured.append(torch.stack([received, noise]))
            bins = self._frame.demodulate(received) if on_samples else received
            combined.add(bins * weights.to(bins))
        return combined.value, self._signals(*torch.stack(captured, 1)) if captured else None

    def _charge(self, side_values: int, budget_rms: float) -> costs.Charge:
        frame = self._frame
        radiated = in_row_order(self._radiated).cpu()
        energy = (radiated / budget_rms).square() if budget_rms else torch.zeros_like(radiated)
        duration = frame.blocks(self._uses) * frame.length
        payload = costs.Charge(self._uses, duration, energy * frame.length / frame.bins)
        pilots = costs.pilots(self.transmission, self._fading.length, self._scheme.knows)
        return payload + costs.side_values(self.transmission, side_values) + pilots

    def _signals(self, rx: torch.Tensor, noise: torch.Tensor) -> Signals:
        assert isinstance(self._mixer, SampleMixer)
        taps, rms = self._fading.taps, self._fading.rms
        return Signals(
            tx=in_row_order(self._mixer.captured),
            rx=rx * rms,
            noise=noise * rms,
            gains=(taps.gains * rms).to(rx),
            first_lag=taps.first_lag,
            sample_rate=self._radio.grid.bandwidth_hz * self._frame.bank.oversampling,
            frame=self._frame,
        )
