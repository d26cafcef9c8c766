"""The error of over-the-air aggregation, per entry, averaged over fading and noise.

``updates`` is real [N, d], and entries 2i and 2i + 1 travel as one complex symbol. Noise is given
as a variance on each real part.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from otaflsim.core.lazy import np


@dataclass(frozen=True)
class Gain:
    """The moments of the end-to-end complex gain a of a symbol, independent across clients."""

    mean: float
    """The mean E a, which is real."""
    power: float
    """The mean power E|a|²."""
    in_phase: float
    """The mean power E (Re a)² of the in-phase part."""

    def scaled(self, factor: float) -> Gain:
        """Return the moments of ``factor``·a."""
        return Gain(self.mean * factor, self.power * factor**2, self.in_phase * factor**2)

    def with_phase_error(self, deviation: float) -> Gain:
        """Return the moments of a·exp(jθ), for Gaussian θ with this deviation in radians."""
        excess = (self.in_phase - self.power / 2) * math.exp(-2 * deviation**2)
        return Gain(self.mean * math.exp(-(deviation**2) / 2), self.power, self.power / 2 + excess)


def aligned_gain(mean: float, power: float, csi_error: float = 0.0, antennas: int = 1) -> Gain:
    """Return the moments of the phase-aligned gain a = hᵀĥ*/‖ĥ‖ over a client's ``antennas``.

    ``mean`` is E‖h‖, and ``power`` is one antenna's E|H|². With one antenna, a = H·exp(−j∠Ĥ). With
    a ``csi_error``, H must be Rayleigh.
    """
    total = antennas - (antennas - 1) * csi_error
    return Gain(mean * math.sqrt(1 - csi_error), power * total, power * (total - csi_error / 2))


def rayleigh_truncation(threshold: float, antennas: int = 1) -> tuple[float, float]:
    """Return P(g ≥ t) and E[1/g; g ≥ t] at the ``threshold`` t, under Rayleigh fading.

    Here g is the mean of |H|² over the ``antennas``, each with mean 1.
    """
    from scipy.special import exp1, gammaincc

    if antennas == 1:
        return math.exp(-threshold), float(exp1(threshold))
    share, fewer = gammaincc([antennas, antennas - 1], antennas * threshold).tolist()
    return share, fewer * antennas / (antennas - 1)


def inverted_gain(threshold: float, csi_error: float = 0.0, antennas: int = 1) -> Gain:
    """Return the moments of the gain of truncated channel inversion under Rayleigh fading.

    The gain is a = hᵀĥ*/‖ĥ‖² where the mean |Ĥ|² is at least ``threshold``, and 0 elsewhere.
    """
    share, cost = rayleigh_truncation(threshold, antennas)
    wanted, stray = (1 - csi_error) * share, csi_error * cost / antennas
    return Gain(math.sqrt(1 - csi_error) * share, wanted + stray, wanted + stray / 2)


def noise_variance(updates: np.ndarray, noise_power: float) -> float:
    """Return the noise variance s²/snr of one real part.

    Here 1/snr is ``noise_power``, and s² = max ‖x_n‖²/d.
    """
    return float((updates**2).mean(axis=1).max()) * noise_power


def fading_mse(updates: np.ndarray, gain: Gain, noise: float, *, is_real: bool = False) -> float:
    """Return the MSE per entry of the estimate (1/N) Σ a_n x_n + ξ of the mean update.

    This is eq. 13 of the OTA-FOMAML paper, and ξ has the variance ``noise``. With ``is_real``, each
    entry has a symbol of its own and is multiplied by Re a only.
    """
    clients, d = updates.shape
    spread = np.full(d, (gain.in_phase if is_real else gain.power) - gain.mean**2)
    if d % 2:  # the last entry has no partner to leak into
        spread[-1] = gain.in_phase - gain.mean**2
    bias = (gain.mean - 1) * updates.mean(axis=0)
    return float((bias**2 + spread * (updates**2).sum(axis=0) / clients**2).mean()) + noise


def subset_mse(
    updates: np.ndarray, share: float, shared_noise: float = 0.0, own_noise: float = 0.0
) -> float:
    """Return the MSE per entry of the mean over the K clients whose uploads arrive.

    Each upload arrives with probability ``share``, and the estimate is zero if K = 0. The sum
    carries noise of variance ``shared_noise`` once, and ``own_noise`` from each client.
    """
    from scipy.stats import binom

    clients = len(updates)
    heard = np.arange(1, clients + 1)
    sampling = updates.var(axis=0).mean() * (clients - heard) / (heard * max(clients - 1, 1))
    errors = sampling + shared_noise / heard**2 + own_noise / heard
    silence = (1 - share) ** clients * (updates.mean(axis=0) ** 2).mean()
    return float(binom.pmf(heard, clients, share) @ errors + silence)


def power_control(gains: np.ndarray, noise_power: float) -> tuple[float, float]:
    """Return the optimal received power η, and the MSE of the complex sum at that power.

    ``gains`` [N] holds each client's power budget times |H|². The symbols are independent and have
    unit power.
    """
    ordered = np.sort(gains)
    level = (((noise_power + ordered.cumsum()) / np.sqrt(ordered).cumsum()) ** 2).min()
    shortfall = 1 - np.sqrt(np.minimum(ordered / level, 1))
    return float(level), float((shortfall**2).sum() + noise_power / level)


def blind_mse(updates: np.ndarray, antennas: int, noise: float, csi_error: float = 0.0) -> float:
    """Return the MSE per entry of the blind estimate ĥᴴy/(antennas·N).

    Here ĥ is the sum of the estimates of independent Rayleigh channels.
    """
    clients, d = updates.shape
    mean_square, kept = updates.mean(axis=0) ** 2, 1 - csi_error
    energy = (updates**2).sum(axis=0)
    variance = (energy + noise) / clients
    if d % 2:
        variance[-1] = (energy[-1] / 2 + noise) / clients + kept * mean_square[-1] / 2
    return float((variance / antennas + (math.sqrt(kept) - 1) ** 2 * mean_square).mean())


def beamforming_bound(channels: np.ndarray, noise_power: float) -> float:
    """Return a lower bound on the complex sum's MSE under any receive beam.

    ``channels`` is [N, antennas].
    """
    return float(noise_power / (np.abs(channels) ** 2).sum(axis=1).min())
