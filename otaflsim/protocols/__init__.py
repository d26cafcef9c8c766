"""Protocols decide which clients compute and send, and when.

A protocol is a function from one `RunState` to the next.
"""

from otaflsim.core.family import Family
from otaflsim.protocols.base import Protocol
from otaflsim.protocols.collector import Delivery
from otaflsim.protocols.devices import Devices
from otaflsim.protocols.round import ProtocolRound
from otaflsim.protocols.state import Job

__all__ = ["PROTOCOLS", "Delivery", "Devices", "Job", "Protocol", "ProtocolRound"]

PROTOCOLS: Family[Protocol] = Family(
    "protocol",
    Protocol,
    {
        "synchronous": "otaflsim.protocols.synchronous:Synchronous",
        "buffered": "otaflsim.protocols.buffered:Buffered",
        "hierarchical": "otaflsim.protocols.hierarchical:Hierarchical",
    },
)
