"""Frequency responses, as the taps that give them."""

from __future__ import annotations

from otaflsim.core.lazy import np

_IDLE = 1e-12  # of a response's energy; rounding to single precision leaves less
_SHARPER = 3


def as_taps(responses: np.ndarray) -> tuple[np.ndarray, int]:
    """The taps [..., L] that have ``responses`` [..., K], and the lag of the first.

    The K subcarriers fill the band, in an FFT's order. They fix a delay only up to K samples, so
    the last quarter counts as early, as the pulse of a path between two taps is. Taps at either
    end that are idle in every response are dropped.
    """
    early = responses.shape[-1] // 4
    taps = np.roll(np.fft.ifft(responses), early, axis=-1)
    used = [early, *np.flatnonzero(_shares(taps).max(axis=0) > _IDLE).tolist()]
    return taps[..., min(used) : max(used) + 1], min(used) - early


def look_like_responses(taps: np.ndarray) -> bool:
    """Whether the transform of ``taps`` [..., L] looks more like a delay profile than they do.

    It does if it is far sharper, or sharper and causal. The spectrum of true taps has two sides.
    """
    stored, profile = (_shares(each).mean(axis=0) for each in (taps, np.fft.ifft(taps)))
    side = len(profile) // 4
    is_causal = side >= 4 and profile[-side:].sum() < profile[1 : side + 1].sum() / 10
    return bool(profile @ profile > (1 if is_causal else _SHARPER) * (stored @ stored))


def _shares(taps: np.ndarray) -> np.ndarray:
    """Each tap's share of its row's energy, [rows, L], so that weak clients count as much."""
    power = np.abs(taps.reshape(-1, taps.shape[-1])) ** 2
    total = power.sum(axis=1, keepdims=True)
    return power / np.where(total > 0, total, 1)
