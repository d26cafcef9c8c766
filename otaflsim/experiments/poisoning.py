"""Applies a data poisoning attack to the attackers' training data."""

from collections.abc import Sequence

import torch

from otaflsim.core.errors import InputError
from otaflsim.data import Samples
from otaflsim.links import DataAttack, Link


def poisoned(link: Link, train: Sequence[Samples], classes: int) -> Sequence[Samples]:
    """Return every client's training data, with the attackers' data poisoned.

    Evaluations go on using the clean ``train``.
    """
    attack = link.attack
    if not isinstance(attack, DataAttack):
        return train
    attackers = train[: attack.clients]
    return [*(_of_one(attack, own, classes) for own in attackers), *train[attack.clients :]]


def _of_one(attack: DataAttack, own: Samples, classes: int) -> Samples:
    found = attack.poison(own.x.clone(), own.y.clone(), classes)
    shapes = [own.x.shape, own.y.shape]
    if not isinstance(found, tuple) or [torch.is_tensor(t) and t.shape for t in found] != shapes:
        wanted = " and ".join(str(list(shape)) for shape in shapes)
        raise InputError(
            f"link.attack: poison must return two tensors, {wanted}; return the inputs and the "
            "targets in the shapes that it was given"
        )
    x, y = found[0].to(own.x), found[1].to(own.y)
    if classes and not 0 <= y.min() <= y.max() < classes:
        raise InputError(
            f"link.attack: poison must give labels from 0 to {classes - 1}; keep the poisoned "
            "labels in that range"
        )
    return Samples(x, y)
