"""The mean gain of a scheme's estimate under a uniform choice of clients, by measurement."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from statistics import fmean

from otaflsim.core.keys import Key
from otaflsim.links.radio import Radio
from otaflsim.links.senders import Senders
from otaflsim.links.transmission import Transmission

_CLIENT_DRAWS, _MOST_SENDERS, _MOST_ROUNDS = 4096, 256, 256
_APART = 1009  # rounds, so that the fading of one trial says little of the next


@dataclass(frozen=True)
class GainTrial:
    """Two that are equal share their result."""

    link: tuple[type, str]
    """What tells one ``assemble`` from another: the scheme's class and settings."""
    places: Key | None
    """The seed's key, if it gives the clients their path losses."""
    population: int
    senders: int | None
    """None if a client's gain does not depend on who else sends."""
    assemble: Callable[[Transmission], Radio] = field(compare=False)


@lru_cache(maxsize=256)
def measured_gain(trial: GainTrial) -> float:
    senders, gains = trial.senders or min(trial.population, _MOST_SENDERS), []
    with warnings.catch_warnings(action="ignore"):  # the real rounds will warn
        for index in range(min(-(-_CLIENT_DRAWS // senders), _MOST_ROUNDS)):
            key = Key(0).child("uniform", index)
            ids = tuple(key.numpy().choice(trial.population, senders, replace=False).tolist())
            sent = Transmission(trial.places or key, ids, 1, index * _APART, trial.population)
            radio = trial.assemble(sent)
            gains.append(Senders(radio, sent, radio.fading).gain())
    return fmean(gains)
