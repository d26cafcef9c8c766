"""A user's code, whose fields have the names of keys. The folders beside it hold its checksum."""

from otaflsim.learning.algorithms.fomaml import Fomaml
from otaflsim.links import Plan, Scheme


class Boosted(Scheme):
    power: float = 2.0
    scaling: str = "mine"

    def plan(self, csi):
        response = csi.response[:, 0]
        return Plan(self.power * response.sgn().conj(), 1 / self.power / len(response))


class Timed(Fomaml):
    schedule: str = "early"
