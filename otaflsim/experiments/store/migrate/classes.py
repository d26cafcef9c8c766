"""The content of a scheme that a script or a notebook defines, as format 2 recorded it."""

from itertools import takewhile
from operator import itemgetter
from types import CellType, FunctionType
from typing import Any

from otaflsim.core.content import Reader

# The base classes of that time wrote these into every subclass, in this order.
_MARK = "names_own_schedules", False
_DECLARED = ("sends_linearly", "codes_linearly", "defers_silent_bins", "closed_form_mse")
_FIELDS = (
    *("scheme", "bandwidth_hz", "channel", "scheduling", "downlink", "compressor"),
    *("error_feedback", "power", "cell", "attack", "groups", "snr_db"),
    *("fidelity", "waveform", "impairments", "median_clip", "privacy", "scaling"),
    *("pilots", "interleave", "packing", "transmitter", "receiver", "ris"),
    "neighbours",
)


class _OfFormat2(Reader):
    def of_class(self, kind: type) -> list[Any]:
        parts = super().of_class(kind)
        if hasattr(kind, "accepted_keys") and isinstance(parts[-2], dict):  # a user's link
            members = list(parts[-2].items())
            last = takewhile(lambda member: member[0] in (*_DECLARED, "__hash__"), members[::-1])
            members.insert(len(members) - len(list(last)), _MARK)
            parts[-2] = dict(members) | {"__hash__": _hash_function(kind)}
        return parts


def _hash_function(kind: Any) -> FunctionType:
    """pydantic makes one for each class, which holds the names of its fields in their order."""
    made, names = kind.__hash__, dict.fromkeys([*_FIELDS, *kind.model_fields])
    cells = tuple(CellType(itemgetter(*names)) for _ in made.__closure__ or ())
    return FunctionType(made.__code__, made.__globals__, closure=cells)


def content(link: object) -> str:
    return f"code {_OfFormat2(weights=True).read(type(link))}"
