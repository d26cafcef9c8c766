"""The release of otaflsim."""

__version__ = "0.2.0"
