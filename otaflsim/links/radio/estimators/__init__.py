"""Channel estimators."""

from otaflsim.links.radio.estimators.base import Estimate, Estimator, Sounding

__all__ = ["Estimate", "Estimator", "Sounding"]
