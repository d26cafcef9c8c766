"""The clients of one cell, from their pilots to the sum that reaches the server's antennas."""

from __future__ import annotations

from otaflsim.channels.superposition import frequency_response
from otaflsim.core.lazy import torch
from otaflsim.links.chosen_gain import expected_taps, gain_of, with_gain
from otaflsim.links.estimators import Estimate
from otaflsim.links.fading import Fading
from otaflsim.links.hardware import Emission, budget_amplitude
from otaflsim.links.mixers import BinMixer, FlatMixer, SampleMixer
from otaflsim.links.plan import Csi, Plan, Plans, check_power, checked
from otaflsim.links.radio import Radio
from otaflsim.links.transmission import Transmission, id_tensor

# Complex numbers worked on at once: what fits a CPU's cache, and what keeps a GPU busy.
_BATCH_CPU, _BATCH_GPU = 2**18, 2**24


class Senders:
    """They plan for ``radio.fading``, to their own server, and reach ours through ``path``."""

    def __init__(self, radio: Radio, transmission: Transmission, path: Fading) -> None:
        self._radio, self._transmission, self._path = radio, transmission, path
        self.uses = radio.coder.uses(transmission.size)
        self.radiated: dict[int, torch.Tensor] = {}
        """The root of the energy of each row that has sent."""

        # H is the DFT of the taps that the signals will really meet.
        usual, is_covered = radio.frame()
        self.frame = radio.bank.fitted(usual, self.uses)
        self.response = self._on_bins(path.taps.gains, path.taps.first_lag)

        # Sound the channels, once or every few blocks, and plan from what is then known.
        self.sounding = radio.sounding(transmission, usual)
        self.blocks = self.frame.blocks(self.uses)
        every = radio.blocks_between_soundings(self.frame, self.blocks)
        radio.warn_of_turning(self.frame, every)
        self.instants = [self.frame.duration(block) for block in range(0, self.blocks, every)]
        estimates = radio.estimator.estimates(self.sounding, self.instants)
        self.plans = Plans.of([self._plan(estimate) for estimate in estimates], every)
        self.mixer = self._route(is_covered)

    def send(
        self, rows: list[int], values: torch.Tensor, levels: torch.Tensor, scale: torch.Tensor
    ) -> None:
        """Encode ``values`` [n, size] of these ``levels`` [n], and add them to the mixer's sum."""
        if self._radio.packs_plainly and isinstance(self.mixer, FlatMixer):
            radiated = self.mixer.add_packed(rows, values, levels)
            self.radiated.update(zip(rows, radiated, strict=True))
            return
        room, payload = _BATCH_CPU if values.is_cpu else _BATCH_GPU, self.payload(scale)
        step = max(1, room // self.mixer.working_size(self.uses))
        for start in range(0, len(rows), step):
            part, clients = rows[start : start + step], self._transmission.clients
            keys = [self._transmission.stream_key("encode", clients[row]) for row in part]
            symbols = self._radio.coder.encode(values[start : start + step], keys)
            self.radiated.update(zip(part, self.mixer.add(part, symbols, payload), strict=True))

    def at(self, antenna: int) -> torch.Tensor:
        """What one antenna receives of them: samples [T], or at symbol fidelity [blocks, K]."""
        on_samples = self._radio.fidelity == "waveform"
        return self.mixer.samples(antenna) if on_samples else self.mixer.bins(antenna)

    def gain(self) -> float:
        """The true mean gain of equal uploads, as planned at the first sounding."""
        precoder, combiner = (w.values[:, 0] for w in (self.plans.precoder, self.plans.combiner))
        return float(gain_of(precoder, combiner, self.response).detach())

    def payload(self, scale: torch.Tensor) -> Emission:
        key, amplitude = self._transmission.stream_key(), budget_amplitude(scale, self.frame)
        filled = self.uses / (self.blocks * self.frame.symbols)
        return Emission(self.frame, key, amplitude, cuts=self.instants[1:], filled=filled)

    def _plan(self, estimate: Estimate) -> Plan:
        radio, transmission = self._radio, self._transmission
        is_exact = estimate.gains is self._path.taps.gains
        csi = Csi(
            self.response if is_exact else self._on_bins(estimate.gains, estimate.first_lag),
            estimate.mean_power,
            radio.noise.level.power,
            self.frame.bins,
            radio.fading.rms,
            id_tensor(transmission.clients),
            transmission.round,
            transmission.error_feedback and radio.planner.defers_silent_bins,
            estimate.error,
            radio.fading.law,
        )
        plan = checked(radio.planner.plan(csi), csi)
        if radio.power_is_maximum:
            check_power(plan)
        if radio.uniform_gain is None:
            return plan
        expected = self._on_bins(expected_taps(estimate, radio.fading), estimate.first_lag)
        return with_gain(plan, expected, radio.uniform_gain())

    def _on_bins(self, taps: torch.Tensor, first_lag: int) -> torch.Tensor:
        return self.frame.in_use(frequency_response(taps, first_lag, self.frame.size))

    def _route(self, is_covered: bool) -> BinMixer:
        """The quickest mixer that is exact here."""
        frame, capture, radios = self.frame, self._transmission.capture, self.sounding.radios
        precoder = self.plans.precoder.times(radios.rotation[:, None])
        motion = self._path.motion(frame.duration(self.blocks))
        if capture or motion or self._radio.hardware.needing_samples or not is_covered:
            return SampleMixer(frame, self._path.taps, precoder, radios, motion, capture=capture)
        if self.response.shape[-1] == precoder.values[0].numel() == 1 and radios.delay is None:
            return FlatMixer(frame, self.response, precoder)
        return BinMixer(frame, self.response, precoder, radios.delay)
