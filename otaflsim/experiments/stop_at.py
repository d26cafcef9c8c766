"""Defines the ``stop_at`` table, which ends a run at a given cost."""

from collections.abc import Mapping
from typing import Self

from pydantic import PositiveFloat, model_validator

from otaflsim.core.settings import BadKey, Settings, suggest

_ROUNDING = 1e-10  # a sum of equal rounds may fall just short of their exact total


class StopAt(Settings):
    """Limits on the cumulative costs of a run.

    The run ends after the first round in which it reaches one of them.
    """

    channel_uses: PositiveFloat | None = None
    """The limit on the number of complex channel uses on the uplink."""
    airtime_seconds: PositiveFloat | None = None
    """The limit on the uplink's airtime, in seconds."""
    energy: PositiveFloat | None = None
    """The limit on the clients' transmit energy, as ``metrics.csv`` reports it.

    It is in joules if ``link.power`` is set.
    """
    elapsed_seconds: PositiveFloat | None = None
    """The limit on the simulated time, in seconds.

    This time includes the downlinks, the computing and the uplinks.
    """
    compute_energy: PositiveFloat | None = None
    """The limit on the energy that the clients' processors spend, in joules."""
    total_energy: PositiveFloat | None = None
    """The limit on the sum of ``compute_energy`` and ``energy``."""
    train_seconds: PositiveFloat | None = None
    """The limit on the wall-clock time of training on this machine, in seconds.

    The last round can therefore differ from one run to the next.
    """

    @classmethod
    def _unknown_key(cls, key: str, table: Mapping[str, object]) -> str:
        if key.lower() in ("round", "rounds"):
            return "the top-level key rounds limits the rounds; set that"
        return f"this is not a cost that a run logs; {suggest(key, cls.model_fields)}"

    @model_validator(mode="after")
    def _has_cost(self) -> Self:
        if not self.to_table():
            raise ValueError(
                "the table names no cost; give one, as in stop_at = { airtime_seconds = 1.0 }"
            )
        return self

    def check(self, *, has_clock: bool, has_devices: bool) -> None:
        """Raise `BadKey` for a cost that the run does not measure.

        Its key starts with ``stop_at``.
        """
        has = {"elapsed_seconds": has_clock}
        has |= {"compute_energy": has_devices, "total_energy": has_devices}
        for cost in (cost for cost in self.to_table() if not has.get(cost, True)):
            raise BadKey(f"stop_at.{cost}", "this run does not measure it; add a [devices] table")

    def reached(self, totals: Mapping[str, float]) -> dict[str, float]:
        """Return the limits that the cumulative costs ``totals`` have reached."""
        limits = self.to_table().items()
        return {cost: limit for cost, limit in limits if totals[cost] >= limit * (1 - _ROUNDING)}
