"""The content of a scheme that a script or a notebook defines, as format 2 recorded it."""

from itertools import takewhile
from typing import Any

from otaflsim.core.content import Reader

# The base classes of that time wrote these into every subclass, in this order.
_MARK = "names_own_schedules", False
_DECLARED = ("sends_linearly", "codes_linearly", "defers_silent_bins", "closed_form_mse")


class _OfFormat2(Reader):
    def of_class(self, kind: type) -> list[Any]:
        parts = super().of_class(kind)
        if hasattr(kind, "accepted_keys") and isinstance(parts[-2], dict):  # a user's link
            members = list(parts[-2].items())
            last = list(takewhile(lambda member: member[0] in _DECLARED, reversed(members)))
            members.insert(len(members) - len(last), _MARK)
            parts[-2] = dict(members)
        return parts


def content(link: object) -> str:
    return f"code {_OfFormat2(weights=True).read(type(link))}"
