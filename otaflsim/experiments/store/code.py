"""Reads the content of a class that a script or a notebook defines, for a run's identity."""

from collections.abc import Iterable
from operator import itemgetter
from types import CellType, FunctionType
from typing import Any

from otaflsim.core.content import Reader
from otaflsim.core.settings import Settings, Table

# These lists are part of the format. Changing them would give stored runs another identity.
_AIR_KEYS = (
    *("scheme", "bandwidth_hz", "channel", "scheduling", "downlink", "compressor"),
    *("error_feedback", "power", "cell", "attack", "groups", "snr_db"),
    *("waveform", "fidelity", "impairments", "median_clip", "privacy", "scaling"),
    *("pilots", "interleave", "packing", "transmitter", "receiver", "ris", "neighbours"),
)
_UNCOUNTED = ("pilots", "ris", "neighbours", "csi_age_seconds", "client_antennas")
_UNCOUNTED_OF_DIGITAL = ("quantiser", "slot_uses")


def is_scheme(kind: type) -> bool:
    """Return whether ``kind`` is a scheme rather than a link.

    It imports neither class, because figures read folders through this module.
    """
    return hasattr(kind, "split_keys")


class CodeReader(Reader):
    """Reads a user's scheme or link so that a new key of otaflsim's does not change its content.

    pydantic gives each class a ``__hash__`` that holds the names of all its fields, in their order.
    """

    def of_class(self, kind: type) -> list[Any]:
        parts = super().of_class(kind)
        if hasattr(kind, "accepted_keys") and isinstance(parts[-2], dict):  # a user's class
            parts[-2] = self.members(kind, parts[-2])
        return parts

    def members(self, kind: type[Settings], members: Table) -> Table:
        made = members.get("__hash__")
        if not (made and made.__module__.startswith("pydantic")):
            return members
        names = CellType(itemgetter(*dict.fromkeys(self.keys(kind))))
        hashing = FunctionType(made.__code__, made.__globals__, closure=(names,))
        return members | {"__hash__": hashing}

    def keys(self, kind: type[Settings]) -> Iterable[str]:
        """List the names of the fields that count."""
        if is_scheme(kind):
            return [*_AIR_KEYS, *kind.model_fields]
        return [key for key in kind.model_fields if key not in _UNCOUNTED + _UNCOUNTED_OF_DIGITAL]
