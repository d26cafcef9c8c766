"""The downlink from the server to the clients: its keys, and its analog and digital schemes."""

from otaflsim.links.downlink.cast import Cast
from otaflsim.links.downlink.keys import Downlink

__all__ = ["Cast", "Downlink"]
