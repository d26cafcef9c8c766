"""The timing of a transmitter's samples in a recording, and the resampling that recovers them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from otaflsim.core.lazy import np

_CHUNK = 2**18  # bounds the memory, and the rounding of the chirps' phases
_TAILS = 1024  # samples on both sides of a chunk, for the tails of the interpolating sinc
_FASTER = 1.001  # two clocks with the same nominal rate differ by less than this ratio


@dataclass(frozen=True)
class Timing:
    """The transmitter's sample k arrives at the recording's sample ``start + k · step``."""

    start: float
    step: float
    cycles_per_sample: float = 0.0
    """The carrier offset, in cycles per sample of the recording. Its phase is 0 at sample 0."""

    def at(self, index: float) -> float:
        return self.start + index * self.step

    def resample(self, samples: np.ndarray, first: int, count: int) -> np.ndarray:
        """Take ``count`` samples from the transmitter's ``first`` on, out of a recording [..., T].

        The carrier offset is removed, and the recording counts as zero beyond its ends.
        """
        chunks = (
            self._chunk(samples, first + done, min(_CHUNK, count - done))
            for done in range(0, count, _CHUNK)
        )
        return np.concatenate(list(chunks), axis=-1)

    def dc(self, indices: np.ndarray) -> np.ndarray:
        """Compute the tone that `resample` makes of a constant 1, at the transmitter's samples."""
        return np.exp(-2j * np.pi * self.cycles_per_sample * (self.start + indices * self.step))

    def _chunk(self, samples: np.ndarray, first: int, count: int) -> np.ndarray:
        """Interpolate by an inverse DFT at any instants, which is exact up to the band's edges."""
        from scipy.fft import next_fast_len
        from scipy.signal import zoom_fft

        points = next_fast_len(math.ceil(count * self.step) + 2 * _TAILS)
        time = math.floor(self.at(first)) - _TAILS + np.arange(points)
        inside = (time >= 0) & (time < samples.shape[-1])
        carrier = inside * np.exp(-2j * np.pi * self.cycles_per_sample * time)
        spectrum = np.fft.fft(samples.take(time, axis=-1, mode="clip") * carrier, norm="forward")
        if self.step > _FASTER:  # what lies outside the transmitter's band would fold into it
            spectrum *= abs(np.fft.fftfreq(points)) * self.step <= 0.5
        instants = self.at(first) - time[0] + self.step * np.arange(count + 1)
        values = zoom_fft(np.fft.fftshift(spectrum, -1), -instants[[0, -1]], count, fs=points)
        return np.asarray(values * np.exp(-2j * np.pi * (points // 2) / points * instants[:-1]))
