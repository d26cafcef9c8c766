"""The check that a recording's I and Q values are paired and ordered as they were received.

A file that starts in the middle of a sample pairs each Q with the next I. That mirrors most of the
spectrum, but leaves an unmirrored image in which a frame can still be found. So finding a frame
proves nothing, and the preamble is fitted to each way of reading the values.
"""

from __future__ import annotations

from otaflsim.core.errors import InputError
from otaflsim.core.lazy import np
from otaflsim.waveforms.acquisition import DETECTION, places
from otaflsim.waveforms.synchronisation import ECHOES, Template
from otaflsim.waveforms.timing import Timing

_CLEARLY = 0.01  # the share of the preamble that another reading must explain more, beyond noise
_RIDGE = 1e-4  # keeps the fit stable at frequencies that the preamble leaves empty
_MARGIN = 64  # samples that are kept on both sides of the preamble
_REALIGN = "remove its first I or Q value (4 bytes of a raw file)"
_FAULTS = (
    "its spectrum is mirrored; swap I and Q, or negate Q",
    f"it starts in the middle of a sample, which mirrors most of its spectrum; {_REALIGN}",
    "its I and Q are one sample apart, as when it starts in the middle of a sample and is also "
    f"mirrored; {_REALIGN}, and then swap I and Q",
)


def refuse_a_wrong_order(
    samples: np.ndarray, template: Template, step: float, antennas: int
) -> None:
    """Raise `InputError` if a recording [channels, T] fits clearly better mirrored or shifted.

    The first group of ``antennas`` channels that holds the preamble is judged. ``step`` is the
    recording's sample rate over the template's.
    """
    length = template.amble_length
    head = Timing(0, 1 / step).resample(template.preamble, 0, round(length * step))
    if not (found := _preamble(samples, head, DETECTION / template.symbols, antennas)):
        return
    rows, start, cycles = found
    first = max(start - _MARGIN, 0)
    part = samples[:, first : start + head.shape[1] + _MARGIN]
    values = np.ascontiguousarray(part.T, complex).view(float)
    shifted = np.roll(values, -1).view(complex).T
    # A shift by one value brings the signal half a sample forward.
    readings = (part, 0), (part.conj(), 0), (shifted, 0.5), (shifted.conj(), 0.5)
    (given, _), *others = (
        _fit(Timing(start - first - early, step, cycles).resample(x[rows], 0, length), template)
        for x, early in readings
    )
    (best, rest), fault = max(zip(others, _FAULTS, strict=True))
    if best - given > _CLEARLY * best + DETECTION * rest / template.symbols:
        raise InputError(fault)


def _preamble(
    samples: np.ndarray, head: np.ndarray, least: float, antennas: int
) -> tuple[slice, int, float] | None:
    """Find the channels, start and cycles per sample of ``head``, or else of its mirror image."""
    length = head.shape[1]
    for read in (np.asarray, np.conj):
        for row in range(0, len(samples), antennas):
            own = read(samples[rows := slice(row, row + antennas)])
            for start in places(own, head, least):
                heard = Timing(start, 1).resample(own, 0, length)
                tones = sum(abs(np.fft.fft(x, 8 * length)) ** 2 for x in heard * head.conj())
                return rows, start, float(np.fft.fftfreq(8 * length)[np.argmax(tones)])
    return None


def _fit(heard: np.ndarray, template: Template) -> tuple[float, float]:
    """Split the energy of ``heard`` [antennas, L] into the echoed preamble and the rest."""
    from scipy.linalg import solve_toeplitz

    length = template.amble_length
    reach, explained = round(ECHOES * length / template.symbols), 0.0
    for pair in zip(heard, np.broadcast_to(template.preamble, heard.shape), strict=True):
        own, known = np.fft.fft(pair, 2 * length)
        cross = np.fft.ifft(own * known.conj())[np.arange(-reach, reach + 1)]
        auto = np.fft.ifft(abs(known) ** 2)[: len(cross)]
        if auto[0]:
            auto[0] *= 1 + _RIDGE
            explained += float(np.vdot(cross, solve_toeplitz(auto, cross)).real)
    return explained, float(np.vdot(heard, heard).real) - explained
