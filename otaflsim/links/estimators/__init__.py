"""How the channels become known."""

from otaflsim.links.estimators.base import Estimator

__all__ = ["Estimator"]
