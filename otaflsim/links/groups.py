"""Clients that send in groups, so that the server can outvote some of them."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated

from pydantic import BeforeValidator, Field

from otaflsim.core.errors import InputError
from otaflsim.core.lazy import torch
from otaflsim.core.settings import Settings
from otaflsim.core.transfer import to_device_of
from otaflsim.links.rules import RULES, Rule
from otaflsim.links.transmission import Transmission


class Groups(Settings):
    """Each round the senders are split at random, and each group has a time slot of its own."""

    count: int = Field(8, ge=2, le=1024)
    """G. Over the air, the payload takes G times as long."""
    rule: Annotated[Rule, BeforeValidator(RULES.build)] = Field(
        default_factory=lambda: RULES.build({})
    )
    """How the server combines the groups' means."""

    def split(self, whole: Transmission) -> list[Transmission]:
        """One for each group. Sizes differ by one at most, and no group is empty."""
        ids, rng = sorted(whole.clients), whole.key.child("groups", whole.round).numpy()
        slot_of = dict(zip(ids, rng.permutation(len(ids)) % self.count, strict=True))
        members: list[list[int]] = [[] for _ in range(min(self.count, len(ids)))]
        for row, client in enumerate(whole.clients):
            members[slot_of[client]].append(row)
        return [
            replace(
                whole,
                clients=tuple(whole.clients[row] for row in rows),
                weights=whole.weights and tuple(whole.weights[row] for row in rows),
                slot=slot,
                in_other_slots=len(ids) - len(rows),
            )
            for slot, rows in enumerate(members)
        ]

    def combine(self, means: list[torch.Tensor], sizes: list[int]) -> torch.Tensor:
        """The rule's estimate [d], from each group's [d]."""
        like = means[0]
        found = self.rule.combine(torch.stack(means), to_device_of(like, sizes))
        if not (torch.is_tensor(found) and found.shape == like.shape and not found.is_complex()):
            given = list(found.shape) if torch.is_tensor(found) else f"a {type(found).__name__}"
            raise InputError(
                f"link.groups.rule: combine gave {given}; give a real tensor {list(like.shape)}"
            )
        return found

    def check_count(self, senders: int) -> None:
        if self.count > senders:
            raise InputError(
                f"link.groups.count: {self.count} groups need as many clients in a round, and "
                f"there are {senders}; lower it"
            )
