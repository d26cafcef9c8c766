"""Hierarchical federated learning, after Aygün, Kazemi, Gündüz and Duman (arXiv 2112.11167)."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from otaflsim.channels.cell import Metres
from otaflsim.core.errors import InputError
from otaflsim.core.settings import BadKey
from otaflsim.learning.algorithms import Algorithm
from otaflsim.learning.cohort import State
from otaflsim.links import Link
from otaflsim.links.radio.neighbours import Neighbours
from otaflsim.links.radio_link import RadioLink
from otaflsim.protocols.collector import Delivery
from otaflsim.protocols.devices import Devices
from otaflsim.protocols.pooling import mean_state, pooled
from otaflsim.protocols.round import ProtocolRound
from otaflsim.protocols.synchronous import Synchronous

_MOST_SHARING = 13  # a cell and the most neighbours that a link takes


class Hierarchical(Synchronous):
    """Edge servers train with their own clients, and a cloud averages them over an exact backhaul.

    Client n is in cell n mod C. The cloud averages the edge servers' models as they are before the
    last edge round. It then takes the last step itself, with the mean of the edge servers' last
    estimates.
    """

    cells: PositiveInt = 4
    """The number C of cells. Each cell has one edge server."""
    edge_rounds: int = Field(1, ge=1, le=10_000)
    """The number of times that each cell's clients compute and send in one round."""
    band: Literal["turns", "shared"] = "turns"
    """How the cells use the band. With ``turns``, their uplinks take turns. With ``shared``, they
    send at once and interfere, as the cells of ``link.neighbours`` do."""
    distance_m: Metres | None = None
    """The distance, in metres, between edge servers that share the band. Default: twice the radius
    of ``link.cell``."""

    def direct(self, round: ProtocolRound) -> None:
        servers, shares = [round.server] * self.cells, [0.0] * self.cells
        for _ in range(self.edge_rounds - 1):
            for cell, delivery in enumerate(self._edge_round(round, servers)):
                servers[cell] = round.updated(servers[cell], delivery)
                shares[cell] += delivery.arrived
            round.next_step()
        deliveries = self._edge_round(round, servers)
        round.server = mean_state(servers, shares)
        round.update(pooled(deliveries))

    def _edge_round(self, round: ProtocolRound, servers: list[State]) -> list[Delivery]:
        waits = []
        for cell, server in enumerate(servers):
            members = range(cell, round.population, self.cells)
            chosen = round.choose(members, len(range(cell, round.places, self.cells)), cell=cell)
            waits.append(self.cut_off(round, round.broadcast(chosen, server, cell=cell)))
        if self.band == "shared":
            round.wait_until(max(round.time, *(ready for _, ready in waits)))
            return round.send_at_once([jobs for jobs, _ in waits])
        deliveries = {}
        for cell, (jobs, ready) in sorted(enumerate(waits), key=lambda each: each[1][1]):
            round.wait_until(max(round.time, ready))
            deliveries[cell] = round.send(jobs, cell=cell)
        return [deliveries[cell] for cell in range(self.cells)]

    @property
    def steps_per_round(self) -> int:
        return self.edge_rounds

    def check(self, algorithm: Algorithm, link: Link, devices: Devices | None) -> None:
        super().check(algorithm, link, devices)
        if algorithm.uploads_residuals and self.cells > 1 and self.edge_rounds > 1:
            raise BadKey(
                "protocol.edge_rounds",
                f"an edge server of {algorithm.name} knows only its own clients' classes, so the "
                "cloud's average would shrink the prototypes; set it to 1",
            )
        self.link_for(link)

    def senders(self, places: int, population: int) -> int:
        if self.cells > places:
            remedy = "lower it" + ", or raise clients_per_round" * (self.cells <= population)
            raise InputError(
                f"protocol.cells: {self.cells} cells need a client each, and a round has {places}; "
                f"{remedy}"
            )
        return super().senders(places // self.cells, population)

    def link_for(self, link: Link) -> Link:
        if self.band == "turns" or self.cells == 1 or not isinstance(link, RadioLink):
            return link
        cell = link.link_budget.cell
        if link.neighbours:
            raise BadKey("link.neighbours", 'protocol.band = "shared" sets them; remove them')
        if not cell:
            raise BadKey("protocol.band", "interference needs distances in metres; add link.cell")
        if cell.points > 1:
            raise BadKey(
                "protocol.band",
                "cells that share the band have one access point each; "
                'set band = "turns", or remove link.cell.access_points',
            )
        others = Neighbours(cells=self.cells - 1, distance_m=self.distance_m or 2 * cell.edge_m)
        try:
            others.check(link.link_budget)
        except BadKey as error:
            key = "distance_m" if error.key.endswith("distance_m") else "band"
            raise BadKey(f"protocol.{key}", str(error)) from None
        return link.model_copy(update={"neighbours": others})

    @model_validator(mode="after")
    def _check_band(self) -> Self:
        if self.band == "turns" and self.distance_m:
            raise BadKey(
                "distance_m", 'cells that take turns do not interfere; set band = "shared"'
            )
        if self.band == "shared" and self.cells > _MOST_SHARING:
            raise BadKey("cells", f"at most {_MOST_SHARING} can share the band; lower it")
        return self
