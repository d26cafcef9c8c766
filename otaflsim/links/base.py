"""What every link offers: scheduling, a downlink and an uplink."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from otaflsim.channels.base import CHANNELS, Channel, Grid
from otaflsim.channels.superposition import norms
from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.settings import Settings, nothing_if_off, suggest
from otaflsim.core.transfer import to_device_of
from otaflsim.links.reception import Reception
from otaflsim.links.uplink import MAIN_STREAM, Slot, Uplink

Decibels = Annotated[float, Field(ge=-100, le=300)]


class Downlink(Settings):
    """The server's broadcast."""

    snr_db: Decibels | None = None
    """The mean square of the values over each client's noise per entry. By default, no noise."""


class Link(Settings):
    """Carries the clients' uploads to the server. It keeps nothing from round to round."""

    separable: ClassVar[bool] = False
    """Whether the server can tell the uploads apart."""

    scheme: str = ""
    """The name that selects this link."""
    bandwidth_hz: float = Field(15.36e6, gt=0)
    """Complex channel uses per second."""
    channel: Annotated[Channel, BeforeValidator(CHANNELS.build)] = Field(
        default_factory=lambda: CHANNELS.build({})
    )
    """The fading model."""
    scheduling: Literal["uniform", "best-channel"] = "uniform"
    """Who takes part when not all do: a random set, or those with the most received power."""
    downlink: Annotated[Downlink, BeforeValidator(nothing_if_off)] = Field(default_factory=Downlink)
    """The server's broadcast."""

    def aggregate(
        self,
        updates: Any,
        *,
        seed: int = 0,
        round: int = 0,
        clients: Sequence[int] | None = None,
        population: int | None = None,
        capture: bool = False,
    ) -> Reception:
        """Estimate the mean of the rows of ``updates`` [N, d], a tensor or an array.

        ``seed``, ``round`` and a row's id in ``clients`` (by default its position) fix its
        fading, so advance ``round`` with each call. Ids lie below ``population``.
        """
        rows = as_rows(updates)
        ids = range(len(rows)) if clients is None else [int(client) for client in clients]
        if len(ids) != len(rows):
            raise InputError(f"clients: {len(ids)} ids for {len(rows)} rows; give one for each")
        if population is None:
            population = max(ids) + 1
        uplink = self.open(
            Key(seed), ids, rows.shape[1], round=round, population=population, capture=capture
        )
        uplink.add(ids, rows)
        reception = uplink.close()
        return reception if isinstance(updates, torch.Tensor) else _as_arrays(reception)

    def open(
        self,
        key: Key,
        clients: Sequence[int],
        d: int,
        *,
        round: int,
        population: int,
        stream: str = MAIN_STREAM,
        separate: bool = False,
        capture: bool = False,
    ) -> Uplink:
        """Begin a round in which ``clients`` each send ``d`` values. ``key`` is ``Key(seed)``.

        Another ``stream`` of the round has the same fading, its own noise and scale, and needs
        no pilots of its own.
        """
        if separate and not self.separable:
            raise InputError(
                f"link.scheme: {self.scheme} delivers only the sum of the uploads; "
                "use ideal or digital to receive each one"
            )
        if capture and not self._has_samples:
            raise InputError(
                "capture: this link makes no samples; "
                'use an over-the-air scheme with link.fidelity = "waveform"'
            )
        ids = tuple(int(client) for client in clients)
        return self._uplink(Slot(key, ids, d, round, population, stream, separate, capture))

    def schedule(self, key: Key, *, round: int, population: int, count: int) -> list[int]:
        """The ``count`` clients that take part in a round, in ascending order."""
        if not 1 <= count <= population:
            raise InputError(f"clients_per_round: must be from 1 to {population}, got {count}")
        order = key.child("schedule", round).numpy().permutation(population)
        if self.scheduling == "best-channel" and count < population:
            taps = self.channel.draw(key, order.tolist(), self.grid(round, population))
            power = taps.gains.abs().square().sum((1, 2))
            # Gains that differ by rounding alone are ties, which the random order breaks.
            order = order[np.argsort(-power.float().numpy(), kind="stable")]
        return sorted(order[:count].tolist())

    def broadcast(
        self, key: Key, clients: Sequence[int], values: torch.Tensor, *, round: int
    ) -> torch.Tensor:
        """``values`` [d] or [n, d] as ``clients`` receive them: unchanged, or [n, d] with noise."""
        if self.downlink.snr_db is None:
            return values
        d = values.shape[-1]
        rngs = (key.child("downlink", round, client).numpy() for client in clients)
        noise = np.stack([rng.standard_normal(d, dtype=np.float32) for rng in rngs])
        rms = norms(values.reshape(-1, d))[:, None] / math.sqrt(d)
        return values + to_device_of(values, noise) * rms / 10 ** (self.downlink.snr_db / 20)

    def predicted_mse(self, updates: Any) -> float | None:
        """The MSE per entry for ``updates`` [N, d], averaged over fading and noise.

        None where no closed form is known. Clients are taken to be scheduled uniformly.
        """
        if self.scheduling != "uniform":
            return None
        return self._predicted_mse(as_rows(updates).detach().double().cpu().numpy())

    def epsilon(self, privacy_cost: float) -> float:
        """The ε of rounds whose ``extras["privacy_cost"]`` add up to this; infinite if none."""
        return math.inf

    def grid(self, round: int = 0, population: int = 1) -> Grid:
        """What this link asks its channel for."""
        return Grid(self.bandwidth_hz, population=population, round=round)

    @classmethod
    def accepted_keys(cls) -> set[str]:
        """The keys that this link's table may hold."""
        return set(cls.model_fields)

    @abstractmethod
    def _uplink(self, slot: Slot) -> Uplink: ...

    def _predicted_mse(self, updates: np.ndarray) -> float | None:
        return None

    @property
    def _has_samples(self) -> bool:
        return False

    def _sounded(self, slot: Slot, needed: int) -> int:
        """How many clients send a pilot, if the uplink itself needs ``needed`` of them."""
        if slot.stream != MAIN_STREAM:
            return 0
        return slot.population if self._picks_the_best(slot) else needed

    def _picks_the_best(self, slot: Slot) -> bool:
        return self.scheduling == "best-channel" and len(slot.clients) < slot.population

    @classmethod
    def _unknown_key(cls, key: str, table: Mapping[str, object]) -> str:
        owner = table.get("scheme") or cls.__name__
        if key.lower() == "sigma_g":
            return f"only analog takes it; give {owner} an snr_db"
        return f"not a key of {owner}; {suggest(key, cls.accepted_keys())}"


def as_rows(updates: Any) -> torch.Tensor:
    """``updates`` as a tensor [N, d]."""
    if not isinstance(updates, torch.Tensor):
        updates = torch.from_numpy(np.require(updates, requirements=["C", "W"]))
    if updates.ndim != 2 or 0 in updates.shape:
        raise InputError(
            f"updates: expected shape [clients, d], got {list(updates.shape)}; "
            "flatten each client's update into one row"
        )
    return updates


def _as_arrays(reception: Reception) -> Reception:
    signals = reception.signals
    if signals is not None:
        names = ("tx", "rx", "noise", "gains")
        signals = replace(signals, **{n: getattr(signals, n).numpy(force=True) for n in names})
    return replace(reception, estimate=reception.estimate.numpy(force=True), signals=signals)
