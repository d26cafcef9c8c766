"""The threshold at which a runaway is reported, which training and the figures share."""

from typing import Any

HARMFUL_DROP = 0.01
"""The fall of the personalised accuracy below its best so far that counts as harm. A smaller dip is
within the noise."""


def has_suffered(accuracy: Any, best: Any) -> Any:
    """Return whether ``accuracy`` (a number or column) is `HARMFUL_DROP` or more under ``best``."""
    return best - accuracy > HARMFUL_DROP - 1e-12  # 0.57 − 0.56 is just under 0.01
