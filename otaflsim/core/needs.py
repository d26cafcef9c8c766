"""How a part states the memory that it will need."""

Cause = tuple[str, str]
"""The config key that decides an amount of memory, and the remedy if it is too much."""

Needs = dict[Cause, float]
"""Bytes, by their cause."""
