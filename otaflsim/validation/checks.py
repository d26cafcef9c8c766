"""One row of the report, and the tolerances that make a false alarm negligible."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import stats

FALSE_ALARM = 1e-6
"""The chance that one statistical check fails on a correct link."""
ROUNDING = 1e-6
"""The relative error allowed in an identity. It admits a plug-in with float32 constants."""


@dataclass(frozen=True)
class Check:
    """A measured value against its prediction. ``passed`` is None if there is no verdict."""

    check: str
    measured: float = math.nan
    predicted: float = math.nan
    tolerance: float = math.nan
    passed: bool | None = None
    note: str = ""


def skipped(reason: str, *names: str) -> list[Check]:
    """Checks that do not apply to this link."""
    return [Check(name, note=f"does not apply: {reason}") for name in names]


def undecided(name: str, reason: str) -> Check:
    """A check whose samples show neither that it holds nor that it fails."""
    return Check(name, note=f"undecided: {reason}")


def near(name: str, measured: float, predicted: float, tolerance: float, note: str) -> Check:
    """Passes if the two values differ by no more than the tolerance."""
    passed = bool(abs(measured - predicted) <= tolerance)
    return Check(name, float(measured), float(predicted), float(tolerance), passed, note)


def same(
    name: str, found: np.ndarray, wanted: np.ndarray, note: str, tolerance: float = ROUNDING
) -> Check:
    """An identity between arrays, measured as the norm of the difference over that of one."""
    error = np.linalg.norm(found - wanted) / (np.linalg.norm(wanted) or 1.0)
    return near(name, float(error), 0.0, tolerance, f"relative error {note}")


def mean_of(
    name: str, samples: np.ndarray, predicted: float, note: str, allowance: float = 0.0
) -> Check:
    """The mean of independent samples, within Student's interval widened for their skew."""
    count, deviation = len(samples), samples.std(ddof=1)
    t = stats.t.isf(FALSE_ALARM / 2, count - 1)
    skew = np.mean(((samples - samples.mean()) / deviation) ** 3) if deviation else 0.0
    # The first Edgeworth term of the studentised mean.
    width = t + abs(skew) * (2 * t**2 + 1) / (6 * math.sqrt(count))
    tolerance = width * deviation / math.sqrt(count) + allowance + ROUNDING * abs(predicted)
    return near(name, samples.mean(), predicted, tolerance, note)


def deviation_of(
    name: str, values: np.ndarray, predicted: float, freedom: float, note: str
) -> Check:
    """The rms of real Gaussian values that have this many degrees of freedom."""
    tails = stats.chi2.ppf([FALSE_ALARM / 2, 1 - FALSE_ALARM / 2], freedom)
    tolerance = predicted * np.abs(np.sqrt(tails / freedom) - 1).max()
    return near(name, math.sqrt(np.mean(values**2)), predicted, tolerance, note)


def law_of(name: str, probabilities: np.ndarray, note: str) -> Check:
    """Whether independent samples follow a law, given its CDF at each of them."""
    distance = stats.kstest(probabilities, "uniform").statistic
    # The Dvoretzky-Kiefer-Wolfowitz bound.
    tolerance = math.sqrt(math.log(2 / FALSE_ALARM) / (2 * len(probabilities)))
    return near(name, distance, 0.0, tolerance, f"Kolmogorov distance {note}")


def sigmas() -> float:
    """How many standard errors a Gaussian estimate may be off."""
    return float(stats.norm.isf(FALSE_ALARM / 2))
