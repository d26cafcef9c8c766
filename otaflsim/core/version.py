"""The release of otaflsim."""

__version__ = "0.1.0"
