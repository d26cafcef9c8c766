"""Formats a measured number with no more digits than its error supports."""

import math
from collections.abc import Sequence
from decimal import Decimal


def written(
    mean: float, error: float, beside: Sequence[float] = (), decimals: int | None = None
) -> tuple[list[str], int]:
    """Return ``mean`` and the numbers ``beside`` it as text, and the power of ten that they share.

    All are rounded to the same place. The mean gets ``decimals`` decimals, or else three
    significant digits, unless ``error`` supports fewer. It then ends at the error's first digit, or
    at the second if the first is 1. Up to two more digits are added, so that an error printed
    beside the mean does not read as zero.
    """
    if not math.isfinite(mean):
        return [str(number) for number in (mean, *beside)], 0
    has_error = 0 < error < math.inf
    size = _exponent(max(abs(mean), error if has_error else 0), 3)
    places = 2 - size if decimals is None else decimals
    if 0 <= size < 5:
        places = max(places, 0) if mean or has_error or decimals else 0  # a count stays whole
    if has_error:
        first = -_exponent(error, 2)
        supported = first + f"{error:.1e}".startswith("1")
        needed = -_exponent(error, 1)
        places = min(supported, needed if beside and places < needed <= places + 2 else places)
    power = size if decimals is None and not -3 <= size < 5 else 0
    return [_fixed(number, places, power) for number in (mean, *beside)], power


def _exponent(number: float, significant: int) -> int:
    """Return the power of ten of the first digit, after rounding to ``significant`` digits."""
    return int(f"{number:.{significant - 1}e}".partition("e")[2])


def _fixed(number: float, places: int, power: int) -> str:
    if not math.isfinite(number):
        return str(number)
    steps = round(Decimal(number).scaleb(places))
    return f"{Decimal(steps).scaleb(-places - power):f}" if steps or places + power > 0 else "0"
