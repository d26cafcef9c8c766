"""The conversion of frequency responses to taps."""

from __future__ import annotations

from otaflsim.core.lazy import np

# A tap below this fraction of a response's energy is empty. Single-precision rounding leaves less.
_IDLE = 1e-12
_SHARPER = 3


def as_taps(responses: np.ndarray) -> tuple[np.ndarray, int]:
    """Convert ``responses`` [..., K] to taps [..., L], and return them with the first one's lag.

    The K subcarriers fill the band, in FFT order. They determine a delay only modulo K samples. So
    the last quarter of the delays counts as negative, because the pulse of a path between two taps
    starts early. Taps at either end that are empty in every response are dropped.
    """
    early = responses.shape[-1] // 4
    taps = np.roll(np.fft.ifft(responses), early, axis=-1)
    used = [early, *np.flatnonzero(_shares(taps).max(axis=0) > _IDLE).tolist()]
    return taps[..., min(used) : max(used) + 1], min(used) - early


def look_like_responses(taps: np.ndarray) -> bool:
    """Return whether ``taps`` [..., L] look like frequency responses.

    They do if their inverse DFT is far more concentrated than they are, or more concentrated and
    causal. The transform of true taps is two-sided.
    """
    stored, profile = (_shares(each).mean(axis=0) for each in (taps, np.fft.ifft(taps)))
    side = len(profile) // 4
    is_causal = side >= 4 and profile[-side:].sum() < profile[1 : side + 1].sum() / 10
    return bool(profile @ profile > (1 if is_causal else _SHARPER) * (stored @ stored))


def _shares(taps: np.ndarray) -> np.ndarray:
    """Return each tap's fraction [rows, L] of its row's energy, so that all clients count alike."""
    power = np.abs(taps.reshape(-1, taps.shape[-1])) ** 2
    total = power.sum(axis=1, keepdims=True)
    return power / np.where(total > 0, total, 1)
