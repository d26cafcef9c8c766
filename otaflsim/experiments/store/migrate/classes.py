"""Hashes a scheme that a script or a notebook defines, in the way that format 2 did."""

from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from otaflsim.core.settings import Settings, Table
from otaflsim.experiments.store.code import CodeReader, is_scheme

# The base classes of that time wrote these into every subclass, in this order.
_MARK = "names_own_schedules", False
_DECLARED = ("sends_linearly", "codes_linearly", "defers_silent_bins", "closed_form_mse")
_OF_PYDANTIC = ("model_post_init", "__hash__")
_SWAPPED = {"waveform": "fidelity", "fidelity": "waveform"}
_NEW_TO_DIGITAL = ("waveform", "threshold")


class _OfFormat2(CodeReader):
    def of_class(self, kind: type) -> list[Any]:
        parts = super().of_class(kind)
        if hasattr(kind, "accepted_keys") and parts[-1] == {"_radio": None}:
            # The ideal link had no private attribute for pydantic to set up.
            del parts[-1]["_radio"], parts[-2]["model_post_init"]
        return parts

    def members(self, kind: type[Settings], members: Table) -> Table:
        found = list(super().members(kind, members).items())
        last = takewhile(lambda member: member[0] in (*_DECLARED, *_OF_PYDANTIC), found[::-1])
        found.insert(len(found) - len(list(last)), _MARK)
        return dict(found)

    def keys(self, kind: type[Settings]) -> Iterable[str]:
        if is_scheme(kind):
            return [_SWAPPED.get(key, key) for key in super().keys(kind)]
        return [key for key in super().keys(kind) if key not in _NEW_TO_DIGITAL]


def content(link: Settings) -> str:
    return f"code {_OfFormat2(weights=True).read(type(link.table_holders()[-1]))}"
