"""Other cells, whose clients send to their own servers on the same band at the same time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from pydantic import Field

from otaflsim.channels.base import Channel, Taps
from otaflsim.channels.cell import Metres
from otaflsim.core.lazy import torch
from otaflsim.core.settings import BadKey, Settings
from otaflsim.links.budget import LinkBudget
from otaflsim.links.coders import Interleaved
from otaflsim.links.fading import Fading
from otaflsim.links.radio import Radio
from otaflsim.links.transmission import Transmission


class Neighbours(Settings):
    """Each is a copy of our cell and radio, with its own places and fading.

    Its clients send our uploads under its own permutation and signs. So they are correlated with
    each other as ours are, and not with ours.
    """

    cells: int = Field(6, ge=1, le=12)
    """How many there are."""
    distance_m: Metres = 200.0
    """From our server to each of theirs."""

    def check(self, budget: LinkBudget) -> None:
        """Raise `BadKey`, for a key of the link."""
        if not budget.cell:
            raise BadKey("neighbours", "need metres for their cross channels; add link.cell")
        if not budget.channel.is_one_law:
            problem = f"{budget.channel.name} has no channel from another cell"
            raise BadKey("neighbours", f"{problem}; use a statistical one, as rayleigh or tdl")
        if self.distance_m <= budget.cell.edge_m:
            problem = f"puts our server inside their cells, of radius {budget.cell.edge_m:g}"
            raise BadKey("neighbours.distance_m", f"{problem}; raise it")

    def beside(
        self,
        ours: Radio,
        transmission: Transmission,
        budget: LinkBudget,
        radio_for: Callable[[Transmission], Radio],
    ) -> Radio:
        """``ours``, with these cells on its band. ``radio_for`` assembles one like it."""
        assert budget.cell
        grid, population, others = ours.fading.grid, transmission.population, []
        our_gain = budget.propagation.mean_path_gain(transmission.key, grid)
        for cell in range(self.cells):
            key = transmission.key.child("neighbour", cell)
            theirs = replace(transmission, key=key, capture=False, sounds_everyone=False)
            radio = radio_for(theirs)
            coder = Interleaved(radio.coder, theirs.stream_key("disguise"), theirs.size)
            # Their clients' angles are uniform, so the direction of their server does not matter.
            metres = abs(self.distance_m + budget.cell.places(key.child("geometry"), population))
            gains = budget.cell.gains_over(metres, key.child("cross"))[list(theirs.clients)]
            path = _Cross(budget.channel, radio.fading, torch.from_numpy(gains / our_gain))
            others.append(
                (replace(radio, coder=coder, packs_plainly=False, uniform_gain=None), theirs, path)
            )
        return replace(ours, sharing_the_band=others)


class _Cross(Fading):
    """From the clients of ``own`` to our server: new fading, with ``power`` [N] as E|H|²."""

    def __init__(self, channel: Channel, own: Fading, power: torch.Tensor) -> None:
        super().__init__(channel, own.key.child("cross"), own.clients, own.grid)
        self._unit, self._gains = Fading(channel, self.key, self.clients, self.grid), power
        self._amplitudes = power.sqrt()[:, None, None]

    @cached_property
    def taps(self) -> Taps:
        taps = self._unit.taps
        return replace(taps, gains=taps.gains * self._amplitudes, mean_power=self._gains)

    def taps_at(self, instants: Sequence[int], rows: Sequence[int]) -> torch.Tensor:
        return self._unit.taps_at(instants, rows) * self._amplitudes[list(rows)]
