"""Measures each client's offsets and channel taps from a recording of an export's sounding."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from otaflsim.core.errors import InputError, warn
from otaflsim.core.files import replacing
from otaflsim.experiments.recordings.baseband import Baseband
from otaflsim.experiments.recordings.record import Record
from otaflsim.waveforms.sounding import Sounded
from otaflsim.waveforms.tap_fit import MAX_TAPS, fit_taps

TRACE_KEYS = 'name = "trace", variable = "taps", domain = "time", path_loss = true'
_STANDARD_ERRORS = 5
_LEAST_DRIFT = 1e-3  # cycles within the sounding
_MOST_MISSED = 0.01


@dataclass(frozen=True)
class Survey:
    """The measurements of a channel sounding.

    The arrays have the shape [clients]. An offset is the client's value minus the receiver's.
    """

    carrier_hz: np.ndarray
    carrier_error_hz: np.ndarray
    """The standard error of each carrier offset, in Hz."""
    clock_ppm: np.ndarray
    delay_seconds: np.ndarray
    """The delay of each client's strongest path, relative to the client with the best SNR."""
    snr_db: np.ndarray
    clients: list[Sounded]
    frequencies: np.ndarray
    """The frequencies [K] of the clients' responses, as fractions of the bandwidth."""
    bandwidth_hz: float

    @classmethod
    def of(cls, folder: Path, path: Path, rate: float | None = None) -> Self:
        """Measure the sounding of the export in ``folder``, in the recording at ``path``."""
        record = Record.read(folder)
        sounding, receiver = record.sounding(), record.receiver()
        baseband = Baseband.read(path, rate, receiver)
        clients = baseband.search(
            sounding.template(0), lambda samples: sounding.measure(samples, baseband.step)
        )
        carrier_hz, clock_ppm = np.array([baseband.offsets(each.timing) for each in clients]).T
        errors = np.array([each.cycles_error for each in clients]) * baseband.rate
        arrivals = (
            np.array([each.timing.at(sounding.length / 2) for each in clients]) / baseband.rate
        )
        snr_db = 10 * np.log10([each.snr for each in clients])
        _warn_of_drift(carrier_hz, errors, sounding.length / receiver.sample_rate)
        band = sounding.frame.frequencies().numpy(), receiver.link.bandwidth_hz
        delays = arrivals - arrivals[snr_db.argmax()]
        return cls(carrier_hz, errors, clock_ppm, delays, snr_db, clients, *band)

    def __str__(self) -> str:
        return "\n".join(
            f"client {n}: carrier offset {self.carrier_hz[n]:z.3f} +/- "
            f"{self.carrier_error_hz[n]:.2g} Hz, clock offset {self.clock_ppm[n]:z.1f} ppm, delay "
            f"{self.delay_seconds[n] * 1e9:z.0f} ns, SNR {self.snr_db[n]:.1f} dB"
            for n in range(len(self.clients))
        )

    def write_trace(self, path: Path) -> tuple[int, float]:
        """Write the clients' taps as a ``trace`` file.

        Return the number of taps, and the largest fraction of a client's channel that they miss.
        """
        delays = self.delay_seconds * self.bandwidth_hz
        if np.ptp(delays) >= MAX_TAPS:
            raise InputError(
                f"--trace: the clients arrive {np.ptp(delays):.0f} taps apart, and a trace holds "
                f"{MAX_TAPS}; start their radios from one trigger"
            )
        ramps = np.exp(-2j * np.pi * np.outer(delays, self.frequencies))[:, None]
        responses = np.stack([each.response for each in self.clients]) * ramps
        noise = np.array([each.noise for each in self.clients])
        taps, missed = fit_taps(responses, self.frequencies, noise)
        # Missing a path that is no stronger than the noise deserves no warning.
        excess = missed - noise / np.mean(abs(responses) ** 2, axis=(1, 2))
        if excess[worst := excess.argmax()] > _MOST_MISSED:
            warn(
                f"{path} misses {missed[worst]:.1%} of the channel of client {worst}, which needs "
                f"over {MAX_TAPS} taps; lower link.bandwidth_hz or set a guard, and sound again"
            )
        with replacing(path) as scratch:
            # With the delays beside the taps, `trace` refuses a link of another bandwidth.
            np.savez(scratch, taps=taps[None], delays=np.arange(taps.shape[-1]) / self.bandwidth_hz)
        return taps.shape[-1], float(missed.max())


def _warn_of_drift(carrier_hz: np.ndarray, errors: np.ndarray, seconds: float) -> None:
    apart = abs(np.subtract.outer(carrier_hz, carrier_hz))
    is_real = apart > _STANDARD_ERRORS * np.hypot.outer(errors, errors) + _LEAST_DRIFT / seconds
    if is_real.any():
        hertz = apart[is_real].max()
        warn(
            f"the clients' carriers are up to {hertz:.1f} Hz apart, so their phases drift apart "
            f"by a tenth of a cycle in {100 / hertz:.3g} ms, and no precoder stays valid for "
            "longer; give their radios a common frequency reference"
        )
