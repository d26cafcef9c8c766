"""A sounding frame in which the clients take turns, and the measurement of each from a recording.

Every client sends known QPSK symbols on OFDM in a turn of its own, and then all do so again. A
client's two turns act as the preamble and the postamble of a frame, so its offsets are measured
separately from the others'.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Self

from otaflsim.core.errors import InputError
from otaflsim.core.lazy import np, torch
from otaflsim.waveforms.acquisition import NoFrame, locate
from otaflsim.waveforms.frame import Frame
from otaflsim.waveforms.ofdm import Ofdm
from otaflsim.waveforms.synchronisation import Template, peak_delay_and_phase
from otaflsim.waveforms.timing import Timing

# Exports are stored with this layout.
_SIZE, _PREFIX = 1024, 256
_FEWEST_SYMBOLS = 4096
# The largest phase error between a client's turns, in cycles. At 0.5 a whole cycle is miscounted.
_LARGEST_TURN_ERROR = 0.1
_GAIN_STEP = 0.01  # the share by which the gains of a client's turns may differ, beyond noise
_STANDARD_ERRORS = 6


@dataclass(frozen=True)
class Sounded:
    """The measurements of one client, which refer to the middle of the sounding."""

    response: np.ndarray
    """The frequency response [antennas, K], from the lowest frequency up. Its strongest path has a
    delay of 0."""
    noise: float
    """The variance of an entry of `response`."""
    snr: float
    """The linear SNR on one bin of one block, averaged over the bins and the antennas."""
    timing: Timing
    """The timing of the whole sounding, as measured on this client's strongest path."""
    cycles_error: float
    """The standard error of the timing's carrier offset."""


@dataclass(frozen=True)
class Sounding:
    pilots: np.ndarray
    """The phases [clients, 2, blocks, K] of the symbols in each client's two turns, as multiples of
    90°."""
    oversampling: int

    @classmethod
    def draw(cls, rng: np.random.Generator, clients: int, payload: Frame) -> Self:
        """Draw a sounding that covers the bins of ``payload``, and leaves its guards empty."""
        bins = 2 * math.ceil(_SIZE * payload.bins / payload.size / 2)
        shape = clients, 2, math.ceil(_FEWEST_SYMBOLS / bins), bins
        return cls(rng.integers(4, size=shape, dtype=np.uint8), payload.bank.oversampling)

    @property
    def frame(self) -> Frame:
        bins, bank = self.pilots.shape[-1], Ofdm(oversampling=self.oversampling)
        return Frame(bank, bins, _PREFIX, _PREFIX // 2, _SIZE - bins)

    @property
    def length(self) -> int:
        """The length of the sounding in samples."""
        return 2 * len(self.pilots) * self._turn

    def sent(self, client: int) -> np.ndarray:
        """Make one client's samples [`length`], with unit power on each bin in its turns."""
        turns = np.zeros((2, len(self.pilots), self._turn), complex)
        turns[:, client, _PREFIX * self.oversampling :] = self.template(client).ambles[:, 0]
        return turns.ravel()

    def template(self, client: int) -> Template:
        """Describe a client's two turns as the preamble and the postamble of a frame."""
        symbols = self._symbols(client)
        first, last = self.frame.modulate(torch.from_numpy(symbols)).numpy()[:, None]
        return Template(first, self.length // 2 - first.shape[1], last, symbols[0].size)

    def measure(self, samples: np.ndarray, step: float) -> list[Sounded]:
        """Measure every client in a recording [antennas, T], whose rate is ``step`` times ours."""
        timings = [self._timing(0, samples, 0, step)]
        for client in range(1, len(self.pilots)):
            # Each client is looked for within a turn of where the first one's timing puts it.
            places = (client - 1) * self._turn, self.length // 2 + (client + 2) * self._turn
            first, last = (max(round(timings[0].at(place)), 0) for place in places)
            timings.append(self._timing(client, samples[:, first:last], first, step))
        middle = timings[0].at(self.length / 2)
        return [self._sounded(n, samples, timing, middle) for n, timing in enumerate(timings)]

    @property
    def _turn(self) -> int:
        """The samples in a turn, which begins with silence for the previous turn's echoes."""
        return (_PREFIX + self.frame.duration(self.pilots.shape[2])) * self.oversampling

    def _begins(self, client: int) -> int:
        return client * self._turn + _PREFIX * self.oversampling

    def _symbols(self, client: int) -> np.ndarray:
        return np.exp(0.5j * np.pi * self.pilots[client].astype(float))

    def _timing(self, client: int, samples: np.ndarray, skipped: int, step: float) -> Timing:
        """Locate a client in a recording that lacks its first ``skipped`` samples."""
        if client == 0:  # the others' turns must follow, and a fast clock may bring them early
            rest = (len(self.pilots) - 1) * self._turn - _PREFIX * self.oversampling
            samples = samples[:, : max(samples.shape[1] - max(round(rest * step), 0), 0)]
        try:
            timing = locate(samples, self.template(client), step)
        except NoFrame:
            raise NoFrame(
                f"client {client} is not heard in its turn of the sounding; record the whole of "
                "this export with a stronger signal, start all clients together, and check the "
                "sample rate"
            ) from None
        except InputError as error:
            raise InputError(f"in the sounding of client {client}, {error}") from None
        return replace(timing, start=skipped + timing.at(-self._begins(client)))

    def _responses(self, client: int, samples: np.ndarray, timing: Timing) -> np.ndarray:
        """Demodulate a client's turns, which gives H in each block, [2, antennas, blocks, K]."""
        template, pilots = self.template(client), self._symbols(client)[:, None]
        own = replace(timing, start=timing.at(self._begins(client)))
        each, tone = (
            self.frame.demodulate(torch.from_numpy(x)).numpy() / pilots
            for x in (template.heard(samples, own), own.dc(template.indices))
        )
        # Unlike the channel, DC does not follow the pilots from block to block.
        varying = tone - tone.mean(axis=2, keepdims=True)
        dc = np.sum(each * varying.conj(), axis=(0, 2, 3), keepdims=True)
        return np.asarray(each - tone * dc / max(np.vdot(varying, varying).real, 1e-9))

    def _refine_timing(self, client: int, samples: np.ndarray, timing: Timing) -> Timing:
        """Refine the offsets from the demodulated blocks, where echoes add no error."""
        first, last = self._responses(client, samples, timing).mean(axis=2)
        cross = np.pad(np.sum(last * first.conj(), axis=0), self.frame.guard // 2)
        slip, turn = peak_delay_and_phase(np.fft.ifftshift(cross)[None])
        gap, pivot = self.length / 2, (client + 0.5) * self._turn + self.length / 4
        step = timing.step * (1 + slip * self.oversampling / gap)
        cycles = timing.cycles_per_sample + turn / (2 * np.pi * gap * step)
        return Timing(timing.at(pivot) - pivot * step, step, cycles)

    def _sounded(self, client: int, samples: np.ndarray, timing: Timing, middle: float) -> Sounded:
        """Measure a client, and refer its phase to the recording's sample ``middle``."""
        timing = self._refine_timing(client, samples, timing)
        each = self._responses(client, samples, timing)
        _refuse_a_change_of_gain(client, each)
        response = each.mean(axis=(0, 2)) * np.exp(2j * np.pi * timing.cycles_per_sample * middle)
        noise, blocks = float(each.var(axis=(0, 2), ddof=1).mean()), each.shape[2]
        powers = np.mean(abs(response) ** 2, axis=0)
        power = float(powers.mean()) - noise / (2 * blocks)
        snr = max(power, 1e-9 * noise) / max(noise, 1e-15 * power)
        # The error in cycles from turn to turn. The halves of a turn, which count the whole cycles,
        # have the same error over a time that is 2N times shorter.
        error = 1 / (2 * np.pi * math.sqrt(snr * each[0].size))
        if 2 * len(self.pilots) * error > _LARGEST_TURN_ERROR:
            raise InputError(
                f"client {client} has an SNR of {10 * math.log10(snr):.1f} dB, too low to follow "
                "its carrier from turn to turn; raise its gain, or sound fewer clients"
            )
        # It grows by the product of the two turns' noise, and where the power lies to one side.
        mean, square = (
            powers @ self.frame.frequencies().numpy() ** n / powers.sum() for n in (1, 2)
        )
        error *= math.sqrt((1 + 1 / (2 * snr * blocks)) * square / (square - mean**2))
        return Sounded(
            response, noise / (2 * blocks), snr, timing, 2 * error / self.length / timing.step
        )


def _refuse_a_change_of_gain(client: int, responses: np.ndarray) -> None:
    """Raise `InputError` if a client's turns [2, antennas, blocks, K] differ in gain."""
    # The noise is measured within each turn, or the change itself would count as noise.
    noise = responses.var(axis=2, ddof=1) / responses.shape[2]
    powers = abs(responses.mean(axis=2)) ** 2
    errors = np.sqrt(np.sum(2 * powers * noise, axis=(0, 2)))
    for first, last, error in zip(
        *np.sum(powers - noise, axis=2).clip(1e-300), errors, strict=True
    ):
        if abs(last - first) > _GAIN_STEP * (first + last) + _STANDARD_ERRORS * error:
            raise InputError(
                f"in the sounding of client {client}, the second turn has "
                f"{math.sqrt(last) / math.sqrt(first):.3g} times the gain of the first, as when a "
                "radio's gain or the channel changes; turn automatic gain control off, keep the "
                "antennas still, and record it again"
            )
