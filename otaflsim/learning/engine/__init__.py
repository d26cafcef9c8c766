"""The gradient engine runs one model for many clients at once, each with its own weights."""

from otaflsim.learning.engine.engine import Engine

__all__ = ["Engine"]
