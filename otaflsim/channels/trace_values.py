"""The interpretation of a trace file's numbers: their unit, and any delays beside them."""

from __future__ import annotations

import re
from typing import Literal

from otaflsim.core.errors import InputError
from otaflsim.core.lazy import np

Unit = Literal["amplitude", "power", "db", "loss-db"]

_NO_AMPLITUDE = re.compile(r"dbm?(?![a-z])|rs[sr][ip]|pow|gain|pdp|loss|si?nr", re.IGNORECASE)
_IN_DB = re.compile(r"(?<!\d)(?<!\d_)dbm?$", re.IGNORECASE)  # but not h_20dB
_DELAYS = re.compile(
    r"((?<![a-z])|path|tap)(tau|toa|lag)s?(?![a-z])|(path|tap|arrival).?time|delay(?!.?spread)",
    re.IGNORECASE,
)
# Path losses and SNRs in dB lie above this, and the amplitudes of a passive channel far below.
_LARGEST_USUAL_AMPLITUDE = 5
_MOST_DB = 1000


def as_amplitudes(stored: np.ndarray, name: str, unit: Unit | None) -> np.ndarray:
    """Convert the variable ``name`` [..., L] to complex amplitudes.

    Its error messages leave out the file's name, which the caller puts in front.
    """
    if stored.imag.any():
        if unit not in (None, "amplitude"):
            raise InputError(f"holds complex values, which are not in {unit}; remove channel.unit")
        if unit is None and _IN_DB.search(name):
            raise InputError(
                f"holds complex values in {name!r}, whose name says dB; store 10^(dB/20) times "
                "the phase factor or, if the values are already amplitudes, set channel.unit = "
                '"amplitude"'
            )
        return stored.astype(complex)
    values = stored.real.astype(float)
    if unit is None and (_NO_AMPLITUDE.search(name) or _are_unlike_amplitudes(values)):
        raise InputError(
            f"holds real values from {values.min():.3g} to {values.max():.3g} in {name!r}, which "
            'may be dB or powers; set channel.unit to "db", "loss-db", "power" or "amplitude" or, '
            "if they are I and Q, store them as complex numbers"
        )
    if unit == "power":
        if values.min() < 0:
            raise InputError(
                'holds negative values, which cannot be powers; set channel.unit = "db"'
            )
        values = np.sqrt(values)
    elif unit in ("db", "loss-db"):
        if abs(values).max() > _MOST_DB:
            raise InputError(
                f"holds values beyond ±{_MOST_DB} dB; correct the values or channel.unit"
            )
        values = 10 ** ((values if unit == "db" else -values) / 20)
    return values.astype(complex)


def _are_unlike_amplitudes(values: np.ndarray) -> bool:
    size = np.median(abs(values))
    if values.min() >= 0:
        return bool(size > _LARGEST_USUAL_AMPLITUDE)
    # A real filter has small taps of both signs. Two of them could be I and Q.
    return bool(values.shape[-1] <= 2 or values.max() <= 0 or size > 1)


def is_delays(name: str) -> bool:
    """Return whether a variable of this name seems to hold path delays."""
    return bool(_DELAYS.search(re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name)))


def match_tap_spacing(delays: np.ndarray, length: int, bandwidth_hz: float) -> bool:
    """Return whether ``delays``, in seconds, ns or samples, are ``length`` consecutive taps'."""
    distinct = np.unique(delays)
    if len(distinct) != length or distinct.dtype.kind not in "iuf":
        return False
    scales = (bandwidth_hz, 1e-9 * bandwidth_hz, 1)
    return any(np.allclose(np.diff(distinct) * scale, 1, atol=0.01) for scale in scales)
