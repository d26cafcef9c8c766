"""What an algorithm declares of the memory that it needs."""

from dataclasses import dataclass, field, replace

from otaflsim.core.needs import Cause, Needs

MODEL: Cause = "model", "choose a smaller model"
BATCH: Cause = "algorithm.batch_size", "use smaller batches"
CLIENT_DATA: Cause = "data.clients", "deal the data to more clients, or use fewer samples"


@dataclass(frozen=True)
class Footprint:
    """The sizes that a run's memory is estimated from. Let them err low."""

    itemsize: int
    """Bytes in one value."""
    weights: int
    """The values that a client trains."""
    upload: int
    """The values that a client sends."""
    batch: int
    """The most samples that a client back-propagates at once in a round."""
    weights_cause: Cause = MODEL
    batch_cause: Cause = ("algorithm", "use smaller batches")
    adaptation: int = 0
    """The most samples that a client back-propagates at once to be tested, if its data decide."""
    upload_copies: int = 0
    """The server's copies of each participant's upload."""
    held: Needs = field(default_factory=dict)
    """Further bytes that are held throughout."""
    phases: tuple[Needs, ...] = ()
    """Further bytes of steps that never overlap, so that only the largest counts."""

    def holding(self, cause: Cause, values: float) -> "Footprint":
        """This, with so many more values `held`."""
        amount = self.held.get(cause, 0) + values * self.itemsize
        return replace(self, held=self.held | {cause: amount})

    def with_phase(self, values: dict[Cause, float]) -> "Footprint":
        """This, with one more of the `phases`, counted in values."""
        phase = {cause: count * self.itemsize for cause, count in values.items()}
        return replace(self, phases=(*self.phases, phase))
