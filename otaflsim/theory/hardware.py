"""What amplifiers, oscillators, mixers and converters do to a Gaussian signal."""

from __future__ import annotations

import cmath
import math

from otaflsim.core.lazy import np

_ORDERS = 40  # of the amplifier's expansion
_ENVELOPES = 20_001


def rapp(envelope: np.ndarray, backoff_db: float, smoothness: float) -> np.ndarray:
    """Return the output envelope of Rapp's amplifier model for the input ``envelope``.

    Both are in units of the rms amplitude of the power budget.
    """
    with np.errstate(divide="ignore"):
        drive = 2 * smoothness * np.log(envelope / 10 ** (backoff_db / 20))
    return envelope * np.exp(-np.logaddexp(0, drive) / (2 * smoothness))


def rapp_orders(backoff_db: float, smoothness: float) -> np.ndarray:
    """Return the amplifier's output power c_k in the products of each order 2k + 1.

    The input is Gaussian and at the power budget. c_0 is the square of the Bussgang gain, and the
    sum of all c_k is the output power. An input with autocorrelation r gives the output
    autocorrelation Σ c_k·r·|r|^2k.
    """
    from scipy.special import eval_genlaguerre

    envelope, step = np.linspace(0, 12, _ENVELOPES, retstep=True)
    weights = envelope * rapp(envelope, backoff_db, smoothness)
    weights *= 2 * envelope * np.exp(-(envelope**2)) * step
    orders = np.arange(_ORDERS)
    return (eval_genlaguerre(orders[:, None], 1, envelope**2) @ weights) ** 2 / (orders + 1)


def amplified(correlation: np.ndarray, orders: np.ndarray) -> np.ndarray:
    """Return the autocorrelation of the amplifier's output.

    ``correlation`` is that of its input, which is 1 at lag 0, and ``orders`` is from `rapp_orders`.
    """
    return correlation * np.polynomial.polynomial.polyval(np.abs(correlation) ** 2, orders)


def coherence(linewidth_hz: float, seconds: np.ndarray) -> np.ndarray:
    """Return E exp(jΔθ) of Wiener phase noise between two instants ``seconds`` apart."""
    return np.exp(-np.pi * linewidth_hz * np.abs(seconds))


def iq_gains(gain_db: float, phase_deg: float) -> tuple[complex, complex]:
    """Return the gains μ and ν of the IQ imbalance y = μx + νx*."""
    quadrature = cmath.rect(10 ** (gain_db / 20), math.radians(phase_deg))
    return (1 + quadrature) / 2, (1 - quadrature) / 2


def quantiser_error(bits: int, step: float) -> float:
    """Return the MSE ρ of a uniform quantiser on a unit Gaussian.

    At the best step, the quantiser's gain is 1 − ρ.
    """
    from scipy.stats import norm

    lower = step * np.arange(2 ** (bits - 1))
    chance, mean = (-np.diff(f(lower), append=0) for f in (norm.sf, norm.pdf))
    levels = lower + step / 2
    return float(1 - 2 * levels @ (2 * mean - levels * chance))
