"""The ``stop_at`` table: the costs at which a run ends."""

from collections.abc import Mapping
from typing import Self

from pydantic import PositiveFloat, model_validator

from otaflsim.core.settings import Settings, suggest

_ROUNDING = 1e-10  # a sum of equal rounds may fall just short of their exact total


class StopAt(Settings):
    """The run ends after the first round in which one of these cumulative costs is reached."""

    channel_uses: PositiveFloat | None = None
    """Complex channel uses on the uplink."""
    airtime_seconds: PositiveFloat | None = None
    """The uplink's time on the air."""
    energy: PositiveFloat | None = None
    """The clients' transmit energy, as in ``metrics.csv``. It is in joules under ``link.power``."""
    train_seconds: PositiveFloat | None = None
    """Wall time on this machine, so the last round differs from one run to the next."""

    @classmethod
    def _unknown_key(cls, key: str, table: Mapping[str, object]) -> str:
        if key.lower() in ("round", "rounds"):
            return "the top-level key rounds limits the rounds; set that"
        return f"is not a cost that a run logs; {suggest(key, cls.model_fields)}"

    @model_validator(mode="after")
    def _has_cost(self) -> Self:
        if not self.to_table():
            raise ValueError("names no cost; give one, as in stop_at = { airtime_seconds = 1.0 }")
        return self

    def reached(self, totals: Mapping[str, float]) -> dict[str, float]:
        """Return the limits that the cumulative costs ``totals`` have reached."""
        limits = self.to_table().items()
        return {cost: limit for cost, limit in limits if totals[cost] >= limit * (1 - _ROUNDING)}
