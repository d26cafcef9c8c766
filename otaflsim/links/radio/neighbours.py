"""Other cells, whose clients send to their own servers on the same band at the same time."""

from __future__ import annotations

from dataclasses import replace

from pydantic import Field

from otaflsim.channels.cell import Metres
from otaflsim.core.lazy import np, torch
from otaflsim.core.settings import BadKey, Settings
from otaflsim.links.radio.budget import LinkBudget
from otaflsim.links.radio.fading import CompositeFading, Fading
from otaflsim.links.radio.radio import Radio
from otaflsim.links.radio.reflection import Reflection


class Neighbours(Settings):
    """Interfering cells, each a copy of the simulated cell with its own positions and fading.

    Over the air, a neighbour's clients send the simulated cell's uploads, under the neighbour's own
    permutation and signs. So their signals are as correlated with each other as real uploads are,
    but are uncorrelated with the simulated cell's. Under ``digital`` they count as noise.
    """

    cells: int = Field(6, ge=1, le=12)
    """The number of neighbouring cells."""
    distance_m: Metres = 200.0
    """The distance in metres from the server to each neighbouring cell's server."""

    def check(self, budget: LinkBudget) -> None:
        """Raise `BadKey`, naming a key of the link, if its channel or its cell does not fit."""
        if not budget.cell:
            raise BadKey(
                "neighbours",
                "need the clients' positions in metres for the channels between cells; add "
                "link.cell",
            )
        if not budget.channel.has_common_distribution:
            problem = f"{budget.channel.name} has no channel from another cell"
            raise BadKey(
                "neighbours", f"{problem}; use a statistical channel, such as rayleigh or tdl"
            )
        if budget.cell.points > 1:
            problem = (
                "each neighbouring cell has one server, but this cell has several access points"
            )
            raise BadKey(
                "neighbours", f"{problem}; remove either link.neighbours or link.cell.access_points"
            )
        if self.distance_m <= budget.cell.edge_m:
            problem = (
                "puts the server inside the neighbouring cells, whose radius is "
                f"{budget.cell.edge_m:g} m"
            )
            raise BadKey("neighbours.distance_m", f"{problem}; raise it")

    def added_to(self, ours: Radio, budget: LinkBudget, reflection: Reflection | None) -> Radio:
        """Return ``ours`` with these cells on its band. Our surface reflects their signals too."""
        assert budget.cell
        slot, grid, interferers = ours.slot, ours.fading.grid, []
        unit = budget.propagation.mean_path_gain(slot.key, grid) * ours.surface_gain
        moved = budget.propagation.metres_moved(grid)
        for cell in range(self.cells):
            key, ids = slot.key.child("neighbour", cell), list(slot.senders)
            places = budget.cell.places(key.child("geometry"), slot.population, moved)
            places = self.distance_m + places
            gains = budget.cell.gains_over(abs(places)[:, None], key.child("cross"), moved)
            gains = gains[ids, 0] / unit
            direct = Fading(budget.channel, key.child("cross"), ids, grid, len(slot.rounds))
            power, reflected = gains, None
            if reflection:
                # Their servers stand evenly around ours.
                places = places[ids] * np.exp(2j * np.pi * cell / self.cells)
                through = reflection.element_power(gains, places, unit)
                # The phases are not set for these clients, and so leave the distribution unchanged.
                first, second = reflection.hops(direct, through, slot.key)
                power, reflected = gains + reflection.surface.elements * through, first @ second.mT
            path = CompositeFading(
                direct, torch.from_numpy(gains).sqrt(), torch.from_numpy(power), reflected
            )
            interferers.append((replace(slot, key=key, capture=False, sounds_everyone=False), path))
        return replace(ours, interferers=interferers)
