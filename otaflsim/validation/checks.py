"""One row of the report, and the tolerances that make a false alarm negligible."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

FALSE_ALARM = 1e-6
"""The chance that one statistical check fails on a correct link."""
ROUNDING = 1e-6
"""The relative error allowed in an identity. It admits a plug-in with float32 constants."""
UNDECIDED = "undecided"
UNHEARD = "no client was heard; give more clients, or a link that silences fewer"


@dataclass(frozen=True)
class Check:
    """A measured value against its prediction. ``passed`` is None if it does not apply."""

    check: str
    measured: float = math.nan
    predicted: float = math.nan
    tolerance: float = math.nan
    passed: bool | None = None
    note: str = ""

    @property
    def is_undecided(self) -> bool:
        return self.note.startswith(UNDECIDED)


def skipped(reason: str, *names: str) -> list[Check]:
    """Return the rows of checks that do not apply to this link."""
    return [Check(name, note=f"does not apply: {reason}") for name in names]


def undecided(name: str, reason: str) -> Check:
    """Return the row of a check whose samples show neither that it holds nor that it fails."""
    return Check(name, passed=False, note=f"{UNDECIDED}: {reason}")


def undecided_if_too_wide(check: Check, size: float) -> Check:
    """Return ``check``, but as undecided if it passed with a tolerance of ``size`` or more."""
    if not check.passed or check.tolerance < size:
        return check
    note = f"{UNDECIDED}: the samples leave too wide a tolerance; {check.note}"
    return replace(check, passed=False, note=note)


def near(name: str, measured: float, predicted: float, tolerance: float, note: str) -> Check:
    """Check that two values differ by no more than the tolerance."""
    passed = bool(abs(measured - predicted) <= tolerance)
    return Check(name, float(measured), float(predicted), float(tolerance), passed, note)


def same(
    name: str, found: np.ndarray, wanted: np.ndarray, note: str, tolerance: float = ROUNDING
) -> Check:
    """Check that two arrays are equal, by the norm of their difference over that of ``wanted``."""
    error, size = float(np.linalg.norm(found - wanted)), float(np.linalg.norm(wanted))
    if not error and not size:
        return undecided(name, "both sides are zero, as when no client is heard")
    return near(name, error / size if size else math.inf, 0.0, tolerance, f"relative error {note}")


def mean_of(
    name: str, samples: np.ndarray, predicted: float, note: str, allowance: float = 0.0
) -> Check:
    """Check a mean as `mean_near` does.

    A pass must also rule out both zero and twice the prediction.
    """
    return undecided_if_too_wide(
        mean_near(name, samples, predicted, note, allowance), abs(predicted)
    )


def mean_near(
    name: str, samples: np.ndarray, predicted: float, note: str, allowance: float = 0.0
) -> Check:
    """Check the mean of independent samples, within Student's interval widened for their skew."""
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
    """Check the rms of real Gaussian ``values`` that have ``freedom`` degrees of freedom."""
    tails = stats.chi2.ppf([FALSE_ALARM / 2, 1 - FALSE_ALARM / 2], freedom)
    tolerance = predicted * np.abs(np.sqrt(tails / freedom) - 1).max()
    check = near(name, math.sqrt(np.mean(values**2)), predicted, tolerance, note)
    return undecided_if_too_wide(check, predicted)


def law_of(name: str, probabilities: np.ndarray, note: str) -> Check:
    """Check that independent samples follow a distribution, given its CDF at each sample."""
    distance = stats.kstest(probabilities, "uniform").statistic
    # The Dvoretzky-Kiefer-Wolfowitz bound.
    tolerance = math.sqrt(math.log(2 / FALSE_ALARM) / (2 * len(probabilities)))
    # Samples that all lie at the median have a distance of only 1/2, which the tolerance must
    # resolve.
    return undecided_if_too_wide(
        near(name, distance, 0.0, tolerance, f"Kolmogorov distance {note}"), 0.5
    )


def sigmas() -> float:
    """Return the number of standard errors by which a Gaussian estimate may be off."""
    return float(stats.norm.isf(FALSE_ALARM / 2))
