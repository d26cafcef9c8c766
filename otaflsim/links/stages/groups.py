"""Robust aggregation, in which clients send in groups so that the server can reject outliers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Annotated

from pydantic import BeforeValidator, Field

from otaflsim.core.errors import InputError
from otaflsim.core.lazy import torch
from otaflsim.core.settings import Settings
from otaflsim.core.transfer import to_device_of
from otaflsim.links.batch import ByClient, Rows, compact, take
from otaflsim.links.costs import PRIVACY_COST, Charge
from otaflsim.links.rules import RULES, Rule
from otaflsim.links.state import Memory
from otaflsim.links.transport import BatchReception, Extras, Slot, Transmission, Transport


class Groups(Settings):
    """The senders are split at random into groups, and each group has a time slot of its own.

    The split is new in each round.
    """

    count: int = Field(8, ge=2, le=1024)
    """The number of groups G. Over the air, the payload takes G times as long."""
    rule: Annotated[Rule, BeforeValidator(RULES.build)] = Field(
        default_factory=lambda: RULES.build({})
    )
    """How the server combines the groups' means."""

    def split(self, slot: Slot) -> list[list[int]]:
        """Deal the senders' rows into groups. Sizes differ by one at most, and none is empty."""
        [round], ids = slot.rounds, sorted(slot.senders)
        order = slot.key.child("groups", round).numpy().permutation(len(ids))
        group_of = dict(zip(ids, order % self.count, strict=True))
        groups: list[list[int]] = [[] for _ in range(min(self.count, len(ids)))]
        for row, client in enumerate(slot.senders):
            groups[group_of[client]].append(row)
        return groups

    def combine(self, means: list[torch.Tensor], sizes: list[int]) -> torch.Tensor:
        """Apply the rule to the groups' means, each [d], and return its checked estimate [d]."""
        like = means[0]
        found = self.rule.combine(torch.stack(means), to_device_of(like, sizes))
        if not (torch.is_tensor(found) and found.shape == like.shape and not found.is_complex()):
            given = list(found.shape) if torch.is_tensor(found) else f"a {type(found).__name__}"
            raise InputError(
                f"link.groups.rule: combine gave {given}; it must return a real tensor "
                f"{list(like.shape)}"
            )
        return found

    def check_count(self, senders: int) -> None:
        if self.count > senders:
            raise InputError(
                f"link.groups.count: {self.count} groups need as many clients in a round, and "
                f"there are {senders}; lower it"
            )


class Grouped(Transmission):
    """A transmission that holds one inner transmission for each group.

    Its batch must hold one round, since the groups change from round to round.
    """

    def __init__(self, groups: Groups, inner: Transport, slot: Slot, memory: Memory) -> None:
        self.slot, self._groups, self._rows = slot, groups, groups.split(slot)
        self._each = [inner(self._slot_of(index), memory) for index in range(len(self._rows))]
        self._places = {
            row: (group, place)
            for group, rows in enumerate(self._rows)
            for place, row in enumerate(rows)
        }
        if self._each[0].delivered is not None:
            self.delivered = self._by_client(own.delivered for own in self._each).bool()

    def add(self, rows: Rows, values: torch.Tensor) -> None:
        for transmission, inner_rows, places in self._split_by_group(rows):
            transmission.add(inner_rows, take(values, places))

    def carried(self, rows: Rows, values: torch.Tensor) -> torch.Tensor:
        carried = ByClient()
        for transmission, inner_rows, places in self._split_by_group(rows):
            carried.add(places, transmission.carried(inner_rows, take(values, places)))
        return carried.joined()

    def close(self, side_values: int) -> BatchReception:
        each = [transmission.close(side_values) for transmission in self._each]
        # A group that was all in outage has no mean, unless its uploads come later.
        pairs = list(zip(self._each, each, strict=True))
        arrived = [(t, r) for t, r in pairs if t.delivered is None or t.delivered.any()]
        pairs = pairs if self.slot.error_feedback or not arrived else arrived
        means, sizes = [r.estimate[0] for _, r in pairs], [int(t.divisor) for t, _ in pairs]
        estimate = self._groups.combine(means, sizes)[None]

        snr_db, gain = each[0].snr_db, self._by_client(own.gain for own in each)
        if any(own.snr_db != snr_db for own in each):
            snr = 10 ** (self._by_client(own.snr_db for own in each) / 10)
            snr_db, gain = 10 * snr.mean(1).log10(), gain * snr / snr.mean()
        times = sum((replace(own.charge, energy=0.0) for own in each), Charge())
        charge = replace(times, energy=self._by_client(own.charge.energy for own in each))
        sent = self._by_client(own.sent for own in each)
        return BatchReception(estimate, snr_db, charge, gain, sent, extras=self._extras(each))

    def _slot_of(self, group: int) -> Slot:
        slot, rows = self.slot, self._rows[group]
        return replace(
            slot,
            senders=tuple(slot.ids(rows)),
            weights=None if slot.factors is None else slot.factors[rows] / len(rows),
            group=group,
            in_other_groups=len(slot.senders) - len(rows),
        )

    def _split_by_group(self, rows: Rows) -> Iterator[tuple[Transmission, Rows, Rows]]:
        """Yield each group that has some of ``rows``, their rows in it, and their places here."""
        places = defaultdict(list)
        for place, row in enumerate(rows):
            places[self._places[row][0]].append(place)
        for group, own in places.items():
            yield self._each[group], compact([self._places[rows[p]][1] for p in own]), compact(own)

    def _by_client(self, values: Iterable[torch.Tensor | float | None]) -> torch.Tensor:
        whole = torch.zeros(1, len(self.slot.senders), dtype=torch.float64)
        for rows, own in zip(self._rows, values, strict=True):
            whole[:, rows] = torch.as_tensor(own, dtype=torch.float64)
        return whole

    def _extras(self, each: list[BatchReception]) -> Extras:
        """Average the groups' diagnostics over the clients, except for the privacy cost.

        A client sends in one group, so that cost is the worst group's. If attackers pass on what
        they overheard, it is the sum over the groups.
        """
        extras: Extras = {}
        for name in dict.fromkeys(name for own in each for name in own.extras):
            values = [own.extras.get(name, torch.nan) for own in each]
            extras[name] = self._by_client(values).nanmean(1)
            if name == PRIVACY_COST:
                extras[name] = (sum if self.slot.eavesdroppers else max)(map(float, values))
        return extras
