"""The calls to a scheduler in one round, and the checks of what it returns."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from otaflsim.channels.base import MAX_POPULATION
from otaflsim.core.errors import InputError
from otaflsim.core.lazy import torch
from otaflsim.links.radio.fading import Fading
from otaflsim.links.round import Round, Setting
from otaflsim.links.schedulers import Scheduler, SchedulerCsi
from otaflsim.links.state import Memory, Tensors

_OWNER = "scheduler"


class Schedule:
    """One round's choice among ``round.clients``, as made by a scheduler.

    ``draw`` returns the clients' channels, and ``sound`` returns the estimates of their |H|².
    """

    def __init__(
        self,
        scheduler: Scheduler,
        round: Round,
        draw: Callable[[Sequence[int]], Fading],
        sound: Callable[[Fading, int], torch.Tensor],
        memory: Memory,
        setting: Setting,
        *,
        takes_everyone: bool = False,
    ) -> None:
        self.scheduler, self._draw, self._memory = scheduler, draw, memory
        self._sound, self.setting = sound, setting
        if not 1 <= round.count <= len(round.clients):
            limits = f"from 1 to {len(round.clients)}, got {round.count}"
            raise InputError(f"clients_per_round: must be {limits}")
        self.reachable = len(round.clients) if setting.excludes_others else round.population
        self.round = replace(round, reachable=self.reachable)
        self.sounds_everyone = scheduler.sounds_everyone(round.count, self.reachable)
        if round.population > MAX_POPULATION and (self.sounds_everyone or not scheduler.stateless):
            raise InputError(
                f"link.scheduling: {scheduler.name} keeps a value for every id below "
                f"{round.population:,}; number the clients from 0"
            )
        is_full = scheduler.fills_count and round.count == len(round.clients)
        self._has_choice = not (takes_everyone or is_full)
        if self._has_choice:
            scheduler.check_count(round.count)
        self.needs_reports = scheduler.reads_reports and (
            self._has_choice or not scheduler.stateless
        )

    @cached_property
    def candidates(self) -> list[int]:
        """The clients that compute an update, in the order of ``round.clients``."""
        if not self._has_choice:
            return list(self.round.clients)
        round, csi = self._among(self.round.clients)
        choice = self.scheduler.candidates(round, csi, self._own_state)
        return self._chosen(choice, "candidates", round, csi)

    def senders(self, norms: Mapping[int, float] | None = None) -> list[int]:
        """Return the clients that send, in the order of ``round.clients``.

        ``norms`` holds the candidates' reported norms, if the schedule `needs_reports`.
        """
        if not (self._has_choice and self.candidates):
            return self.candidates
        round, csi = self._among(self.candidates)
        reports = _Reports()
        if norms is not None:
            reports["norm"] = torch.tensor([norms[c] for c in round.clients], dtype=torch.float64)
        choice = self.scheduler.select(round, csi, reports, self._own_state)
        chosen = self._chosen(choice, "select", round, csi)
        if len(chosen) > round.count:
            raise InputError(
                f"link.scheduling: chose {len(chosen)} clients, and round.count is {round.count}; "
                "choose at most round.count, or raise clients_per_round"
            )
        return chosen

    def update(
        self, senders: Sequence[int], spent: torch.Tensor, norms: Mapping[int, float]
    ) -> None:
        """Update the scheduler's state.

        ``spent`` [population] is each client's energy in joules.
        """
        reports = _Reports()
        if self.scheduler.reads_reports:
            reports["norm"] = torch.full_like(spent, math.nan)
            reports["norm"][list(norms)] = spent.new_tensor(list(norms.values()))
        round = replace(self.round, clients=tuple(sorted(senders)), reports=reports)
        self._memory.replace(_OWNER, self.scheduler.update(round, spent, self._own_state), "update")

    @cached_property
    def _own_state(self) -> Tensors:
        """The scheduler's state. One copy serves the whole round, so that writes to it are kept."""
        if self.scheduler.stateless:
            return {}
        return self._memory.started(_OWNER, self.scheduler.start, self.round.population)

    def _among(self, clients: Sequence[int]) -> tuple[Round, SchedulerCsi]:
        """Build the scheduler's arguments, sorted by id so that the order of rows has no effect."""
        ids = tuple(sorted(clients))
        sound = (lambda own: self._sound(own, self.reachable)) if self.sounds_everyone else None
        csi = SchedulerCsi(self._draw(ids), sound, self.setting.devices)
        return replace(self.round, clients=ids), csi

    def _chosen(self, choice: Any, method: str, round: Round, csi: SchedulerCsi) -> list[int]:
        if self.scheduler.stateless and self._own_state:
            raise InputError(
                f"link.scheduling: {method} writes to its state, but the class keeps none; "
                "define start, and return the first state from it"
            )
        chosen = set(_ids(choice, method, round.clients, csi))
        return [client for client in self.round.clients if client in chosen]


class _Reports(dict[str, Any]):
    def __missing__(self, name: str) -> None:
        remedy = 'there is only "norm"' if self else "put reads_reports = True in its class"
        raise InputError(
            f"link.scheduling: reads the report {name!r}, which no client sent; {remedy}"
        )


def _ids(choice: Any, method: str, clients: Sequence[int], csi: SchedulerCsi) -> list[int]:
    # `csi.ids` wraps the largest ids around, so an id may be spelt in two ways.
    row_of = {id: row for ids in (csi.ids.tolist(), clients) for row, id in enumerate(ids)}
    try:
        items = choice.tolist() if hasattr(choice, "tolist") else list(choice)
        items = [item.item() if hasattr(item, "item") else item for item in items]
        if items and all(isinstance(item, bool) for item in items):
            items = [client for client, taken in zip(clients, items, strict=True) if taken]
        chosen = [clients[row] for row in sorted(row_of[item] for item in items)]
    except (TypeError, KeyError, ValueError, RuntimeError):
        chosen = None
    if chosen is None or len(set(chosen)) < len(chosen):
        raise InputError(
            f"link.scheduling: {method} gave {str(choice)[:60]!r}; it must return distinct ids "
            f"out of csi.ids, {reprlib.repr(list(clients))}, or a mask over them"
        )
    return chosen
