"""The fit of a short impulse response to measured frequency responses."""

from __future__ import annotations

from otaflsim.core.lazy import np

MAX_TAPS = 128
_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 32, 48, 64, 96, MAX_TAPS)
# A tap must explain this fraction of the energy, since each tap lengthens the prefix.
_MIN_ENERGY_PER_TAP = 1e-5
_RIDGE = 1e-3  # keeps the taps small where guard bands leave them undetermined


def fit_taps(
    responses: np.ndarray, frequencies: np.ndarray, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit taps [N, antennas, L] to ``responses`` [N, antennas, K] of variance ``noise`` [N].

    ``frequencies`` [K] are in cycles per tap. All clients share one window of delays, which is
    chosen within ±`MAX_TAPS` by Akaike's criterion and then starts at 0. Also returns the share [N]
    of each client's energy that the taps miss, beyond the noise.
    """
    bins, size = len(frequencies), round(1 / (frequencies[1] - frequencies[0]))
    steering = np.exp(-2j * np.pi * np.outer(frequencies, np.arange(-MAX_TAPS, MAX_TAPS)))
    power = np.mean(abs(responses) ** 2, axis=(1, 2))
    # Weak clients count as much as strong ones.
    correlations = responses @ steering.conj() / np.sqrt(power)[:, None, None]
    price = _MIN_ENERGY_PER_TAP + 2 * np.mean(noise / power) / size

    def best(length: int) -> tuple[float, int, np.ndarray]:
        gram = steering[:, :length].conj().T @ steering[:, :length]
        inverse = np.linalg.inv(gram + _RIDGE * size * np.eye(length))
        windows = np.lib.stride_tricks.sliding_window_view(correlations, length, axis=-1)
        explained = sum(np.sum(w.conj() * (w @ inverse.T), axis=-1).real.mean(0) for w in windows)
        first = int(np.argmax(explained))
        gain = float(np.max(explained)) / (len(windows) * bins)
        return price * length - gain, first, windows[:, :, first] @ inverse.T

    _, first, taps = min(map(best, _LENGTHS), key=lambda fit: fit[0])
    taps = taps * np.sqrt(power)[:, None, None]
    errors = abs(responses - taps @ steering[:, first : first + taps.shape[-1]].T) ** 2
    return taps, np.maximum(errors.mean(axis=(1, 2)) - noise, 0) / power
