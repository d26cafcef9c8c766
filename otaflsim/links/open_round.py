"""A round in progress: its scheduling, its uplink streams, and the link's next state."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from otaflsim.core.factored import Factored
from otaflsim.core.lazy import torch
from otaflsim.links.clock import checked_time
from otaflsim.links.costs import Charge
from otaflsim.links.reception import Reception
from otaflsim.links.schedule import Schedule
from otaflsim.links.state import LinkState, Memory
from otaflsim.links.transport import MAIN_STREAM
from otaflsim.links.uplink import Uplink


@dataclass(frozen=True)
class Signalling:
    """The cost to the clients of the pilots and the reports that a scheduler needs."""

    pilot: int
    """The length of one client's pilot, in channel uses."""
    reports: Callable[[Sequence[int]], Charge]
    """A function that returns the cost of one reported number from each of the given clients."""
    bandwidth_hz: float
    watts: float

    def joules(self, uses: Any) -> Any:
        return uses * self.watts / self.bandwidth_hz


class OpenRound:
    """A round in progress, from scheduling to reception.

    If it `needs_reports`, first `report` the norms of all `candidates`. Then `add` the uploads of
    all `senders`, and `close` it. Without reports, only the senders compute an update, in one pass.
    """

    def __init__(
        self,
        schedule: Schedule,
        open_uplink: Callable[..., Uplink],
        signalling: Callable[[float | None], Signalling],
        memory: Memory,
    ) -> None:
        self._schedule, self._open, self._signalling = schedule, open_uplink, signalling
        self._memory = memory
        self.needs_reports = schedule.needs_reports
        self._norms: dict[int, torch.Tensor] = {}
        self._uplinks: dict[str, Uplink] = {}
        self._adopted: dict[str, Reception] = {}
        setting = schedule.setting
        self._place: dict[str, Any] = {"time": setting.time, "receiver": setting.receiver}
        self._place |= {"sounds_everyone": schedule.sounds_everyone}
        self._place |= {"reachable": schedule.reachable}

    @property
    def state(self) -> LinkState:
        """The link's next state, once the round is closed."""
        return self._memory.state(self._schedule.round.index + 1)

    @property
    def candidates(self) -> list[int]:
        return self._schedule.candidates

    def start_uplink(self, clients: list[int], time: float | None) -> None:
        """Continue with the ``clients`` that have computed, and start the uplink at ``time``."""
        self._memory.time = checked_time(time, self._place["time"])
        if self.needs_reports:
            self._schedule.candidates = clients
        else:
            self.senders = clients
        if time != self._place["time"]:
            self._place |= {"time": time, "chosen_at": self._place["time"]}

    def report(self, clients: Sequence[int], norms: torch.Tensor) -> None:
        """Tell the scheduler the ``norms`` [n] of the candidates' uploads."""
        self._norms.update(zip(clients, norms, strict=True))

    @cached_property
    def senders(self) -> list[int]:
        return self._schedule.senders(self._reported if self.needs_reports else None)

    def add(
        self,
        clients: Sequence[int],
        upload: torch.Tensor | Factored,
        stream: str = MAIN_STREAM,
        **options: Any,
    ) -> None:
        """Send ``upload`` [n, d] on a stream. ``options`` are those of `Link.open`."""
        if stream not in self._uplinks:
            arguments = self.senders, upload.shape[-1]
            self._uplinks[stream] = self._open(*arguments, stream=stream, **options, **self._place)
        uplink = self._uplinks[stream]
        if isinstance(upload, Factored):
            uplink.add_factored(clients, upload)
        else:
            uplink.add(clients, upload)

    @property
    def main_uplink(self) -> Uplink | None:
        """The uplink of the main stream, or None until something has been added to it."""
        return self._uplinks.get(MAIN_STREAM)

    def adopt(self, reception: Reception) -> None:
        """Use ``reception`` as the main stream's, which was sent in one batch with other runs."""
        self._adopted[MAIN_STREAM] = reception

    def weights(self, clients: Sequence[int]) -> list[float]:
        """Return each client's weight in a mean of side values that travel with the main stream."""
        if MAIN_STREAM in self._uplinks:
            return self._uplinks[MAIN_STREAM].weights(clients)
        return [1 / len(self.senders)] * len(clients)

    def close(self, side_values: int = 0) -> dict[str, Reception]:
        """Close the round, and return each stream's reception.

        The costs of the main stream include those of scheduling.
        """
        carrier = MAIN_STREAM if MAIN_STREAM in self._uplinks else next(iter(self._uplinks), None)
        receptions = self._adopted | {
            stream: uplink.close(side_values if stream == carrier else 0)
            for stream, uplink in self._uplinks.items()
        }
        if not self.senders:
            receptions[MAIN_STREAM] = self._empty_reception()
        if MAIN_STREAM in receptions and self._norms:
            receptions[MAIN_STREAM] = self._with_reports(receptions[MAIN_STREAM])
        if not self._schedule.scheduler.stateless:
            spent = self.per_client(range(self._schedule.round.population), receptions)["energy"]
            self._schedule.update(self.senders, spent, self._reported)
        return receptions

    def per_client(
        self, clients: Sequence[int], receptions: dict[str, Reception]
    ) -> dict[str, torch.Tensor]:
        """Compute `Reception.per_client` for any ``clients``, counting all streams and reports."""
        is_plain = receptions.keys() == {MAIN_STREAM} and not self._norms
        if is_plain and not self._schedule.sounds_everyone and clients == self.senders:
            return receptions[MAIN_STREAM].per_client
        blank = torch.zeros(len(clients), dtype=torch.float64)
        values = {"energy": blank.clone(), "snr_db": blank + math.nan, "sent": blank.clone()}
        row_of = {client: row for row, client in enumerate(clients)}
        rows = [row_of[client] for client in self.senders]
        values["chosen"] = blank.bool()
        values["chosen"][rows] = True
        if MAIN_STREAM not in receptions:
            return values
        if self._schedule.sounds_everyone:
            schedule = self._schedule
            sounded = set(schedule.round.clients if schedule.setting.excludes_others else clients)
            pilots = blank.new_tensor([client in sounded for client in clients])
            values["energy"] += self._costs.joules(self._costs.pilot) * pilots
        for name, own in receptions[MAIN_STREAM].per_client.items():
            values[name][rows] = own
        for stream in receptions.keys() - {MAIN_STREAM}:
            values["energy"][rows] += receptions[stream].per_client["energy"]
        if self._norms:
            reporters = [row_of[client] for client in self._norms]
            values["energy"][reporters] += self._costs.joules(self._reports.energy)
        return values

    @cached_property
    def _reported(self) -> dict[int, float]:
        norms = torch.stack(list(self._norms.values())).tolist() if self._norms else []
        return dict(zip(self._norms, norms, strict=True))

    @cached_property
    def _costs(self) -> Signalling:
        return self._signalling(self._place["time"])

    @cached_property
    def _reports(self) -> Charge:
        return self._costs.reports(list(self._norms))

    def _empty_reception(self) -> Reception:
        """Return the reception of a round in which no client sends.

        It has no estimate and no error, but any pilots are still charged.
        """
        sounded = self._schedule.reachable if self._schedule.sounds_everyone else 0
        uses = sounded * self._costs.pilot
        seconds, joules = uses / self._costs.bandwidth_hz, self._costs.joules(uses)
        return Reception(None, math.nan, math.nan, math.nan, 0, seconds, joules)

    def _with_reports(self, reception: Reception) -> Reception:
        seconds = float(self._reports.duration) / self._costs.bandwidth_hz
        return replace(
            reception,
            channel_uses=reception.channel_uses + int(self._reports.channel_uses),
            airtime_seconds=reception.airtime_seconds + seconds,
            energy=reception.energy + self._costs.joules(self._reports.duration),
        )
