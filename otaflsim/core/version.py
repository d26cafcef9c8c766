"""The release of otaflsim."""

__version__ = "0.3.0"
