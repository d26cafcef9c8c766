"""Converts numbers to the unit that a reader expects: per cent, decibels or an SI multiple."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from otaflsim.core.errors import InputError

_PREFIXES = dict(zip(range(-12, 13, 3), [*"pnµm", "", *"kMGT"], strict=True))


@dataclass(frozen=True)
class Unit:
    """A conversion from a column's own unit."""

    symbol: str = ""
    """The symbol that an axis label shows in brackets."""
    power: int = 0
    """Numbers are multiplied by ten to this power."""
    decibels: int = 0
    """10 for a power, 20 for an amplitude, and 0 on a linear scale."""

    def __call__(self, values: Any) -> Any:
        """Convert numbers or a column. In decibels, a value that is not positive becomes −∞."""
        with np.errstate(divide="ignore", over="ignore"):
            if self.decibels:
                return self.decibels * np.log10(np.maximum(values, 0))
            return values * 10.0**self.power if self.power >= 0 else values / 10.0**-self.power

    def of_error(self, errors: Any, means: Any) -> Any:
        """Convert standard errors. For decibels, the conversion is a first-order approximation."""
        return self.decibels / math.log(10) * errors / means if self.decibels else self(errors)


def choose(name: str, option: str, values: np.ndarray, own: str, *, is_amplitude: bool) -> Unit:
    """Return the unit ``name`` for finite ``values``, whose ``own`` unit may be empty.

    An error names the command-line ``option``.
    """
    if name == "plain":
        return Unit(own)
    if own.startswith("dB") or (own and name == "percent"):
        raise InputError(f"{option} {name}: these numbers are in {own} already; leave it out")
    if name == "percent":
        return Unit("%", 2)
    if name == "db":
        if (values <= 0).any():
            raise InputError(
                f"{option} db: {values.min():g} has no level in decibels; "
                "leave it out, or choose other runs with --where"
            )
        return Unit(f"dB{own}", decibels=20 if is_amplitude else 10)
    return with_prefix(float(np.abs(values).max(initial=0)), own)


def with_prefix(largest: float, own: str) -> Unit:
    """Return the SI multiple of the unit ``own`` in which ``largest`` lies from 1 to 1,000."""
    exponent = int(np.clip(3 * math.floor(math.log10(largest or 1) / 3), -12, 12))
    if own or not exponent:
        return Unit(_PREFIXES[exponent] + own, -exponent)
    return Unit(f"$10^{{{exponent}}}$", -exponent)
