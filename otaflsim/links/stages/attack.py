"""The stage of an attack, in which the attackers observe the honest uploads and send last."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NoReturn

from otaflsim.core.errors import InputError
from otaflsim.core.lazy import torch
from otaflsim.core.norms import norms
from otaflsim.links.attacks import Attack, DataAttack, Honest
from otaflsim.links.batch import Rows, compact, stacked, take, unbatch
from otaflsim.links.held import Held
from otaflsim.links.round import Round
from otaflsim.links.state import Memory
from otaflsim.links.transport import BatchReception, Slot, Stage, Transport


class Attacking(Stage):
    """Honest clients send at once. Attackers send what they forge when the slot closes."""

    def __init__(
        self, attack: Attack, round: Round, inner: Transport, slot: Slot, memory: Memory
    ) -> None:
        if attack.clients >= slot.population:
            raise InputError(
                f"link.attack.clients: {attack.clients} of {slot.population} clients leave "
                "nobody honest; lower it"
            )
        overheard = replace(slot, eavesdroppers=attack.clients * attack.overhears)
        super().__init__(slot, inner(overheard, memory))
        self._attack, self._round, self._held = attack, round, Held()
        self._has_honest = max(slot.senders) >= attack.clients
        self._overheard = _RunningMoments()

    def add(self, rows: Rows, values: torch.Tensor) -> None:
        attacks = [client < self._attack.clients for client in self.slot.ids(rows)]
        for is_attack in set(attacks):
            places = compact([place for place, own in enumerate(attacks) if own == is_attack])
            chunk = compact([rows[place] for place in places]), take(values, places)
            (self._held if is_attack else self.inner).add(*chunk)
            if self._attack.overhears and is_attack != self._has_honest:
                self._overheard.add(chunk[1])

    def close(self, side_values: int) -> BatchReception:
        slot, attack = self.slot, self._attack
        for rows, values in self._held.release():
            forged, ids, count = [], tuple(slot.ids(rows)), len(slot.rounds)
            rounds = slot.rounds, slot.shared_keys("attack"), unbatch(values, count)
            for index, key, own in zip(*rounds, strict=True):
                round = replace(self._round, index=index, key=key, clients=ids)
                known = self._honest(index - slot.rounds[0])
                forged.append(_checked(attack.forge(own.clone(), known, round), own))
            self.inner.add(rows, stacked(forged) * 10 ** (attack.boost_db / 20))
        return self.inner.close(side_values)

    def _honest(self, member: int) -> Any:
        if not self._attack.overhears:
            return _UnreadableHonest()
        honest = self._overheard.summary(member)
        return honest if self._has_honest else replace(honest, count=0)


class _UnreadableHonest:
    """Replaces the honest uploads for an attack that declares not to read them.

    Any access raises an error, because the privacy cost relies on that declaration.
    """

    def __getattr__(self, name: str) -> NoReturn:
        raise InputError(
            f"link.attack: forge reads honest.{name}, but its class has reads_honest = False; "
            "remove that declaration"
        )


def refuse_without_data(attack: Attack | None) -> None:
    """Raise `InputError` for an attack on training data, as these updates were not trained here."""
    if isinstance(attack, DataAttack):
        raise InputError(
            f"link.attack: {attack.name} changes training data, but these updates were passed in "
            "ready-made; use it in a training run, or choose an attack on the uploads, such as "
            "sign-flip"
        )


class _RunningMoments:
    """A running mean and variance of uploads, by Chan's numerically stable update."""

    def __init__(self) -> None:
        self._count = 0
        self._mean = self._squares = self._largest_rms = torch.zeros(())

    def add(self, rows: torch.Tensor) -> None:
        """Add the uploads [batch, n, d] to the statistics."""
        mean, count = rows.mean(1), self._count + rows.shape[1]
        step, share = mean - self._mean, rows.shape[1] / count
        between = step.square() * (self._count * share)
        self._squares = self._squares + (rows - mean[:, None]).square().sum(1) + between
        self._mean, self._count = self._mean + step * share, count
        largest = norms(rows).amax(1) / math.sqrt(rows.shape[-1])
        self._largest_rms = largest.maximum(self._largest_rms)

    def summary(self, member: int) -> Honest:
        """Describe one round of the batch, in copies that a plug-in may change."""
        parts = self._mean, self._squares, self._largest_rms
        mean, squares, largest = (each[member % len(each)].clone() for each in parts)
        return Honest(mean, (squares / max(self._count - 1, 1)).sqrt(), largest, self._count)


def _checked(forged: object, upload: torch.Tensor) -> torch.Tensor:
    if not isinstance(forged, torch.Tensor):
        given = f"a {type(forged).__name__}"
    elif forged.is_complex() or forged.shape not in (upload.shape, upload.shape[1:]):
        given = f"{forged.dtype} {list(forged.shape)}"
    else:
        return forged.to(upload).expand_as(upload)
    wanted = f"{list(upload.shape)} or {list(upload.shape[1:])}"
    raise InputError(f"link.attack: forge gave {given}; it must return a real tensor {wanted}")
