"""The result of a transmission on the downlink."""

from typing import NamedTuple

from otaflsim.links.state import Tensors


class Cast(NamedTuple):
    """The result of one transmission on the downlink."""

    heard: list[int]
    """The clients who were not in outage, in the order given."""
    seconds: float | None
    """The duration in seconds, or None if the downlink has no ``scheme``."""
    record: Tensors
    """All that `Link.received` needs, in this round or a later one. A checkpoint may hold it."""
    state: Tensors
    """What the downlink remembers for its next transmission."""
