"""What a radio's hardware does to its samples."""

from otaflsim.frontends.base import FrontEnd

__all__ = ["FrontEnd"]
