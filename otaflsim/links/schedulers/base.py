"""The base class of schedulers, which choose the clients that compute and that send."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, TypeAlias

from otaflsim.core.declarations import still_holds
from otaflsim.core.errors import InputError
from otaflsim.core.family import Component
from otaflsim.core.lazy import np, torch
from otaflsim.links.radio.fading import Fading
from otaflsim.links.round import Round, id_tensor
from otaflsim.links.state import Tensors

Choice: TypeAlias = "Sequence[int] | torch.Tensor | np.ndarray"
NO_DISTANCES = "reads the clients' distances, and they have none; give a link.cell to place them"


class SchedulerCsi:
    """What the server knows about n clients when it schedules them.

    Tensors are [n], on the CPU. The channel is normalised to E|H|² = 1.

    Attributes:
        ids: the clients' ids, in ascending order.
        round: the zero-based round.
        time: seconds on the simulated clock, or None without one.
    """

    def __init__(
        self,
        fading: Fading,
        sound: Callable[[Fading], torch.Tensor] | None,
        devices: Mapping[str, torch.Tensor],
    ) -> None:
        self.ids, self.round = id_tensor(fading.clients), fading.grid.round
        self.time = fading.grid.time
        self._fading, self._sound, self._devices = fading, sound, devices

    @property
    def clock_hz(self) -> torch.Tensor:
        """Each client's processor speed in Hz. It needs a ``[devices]`` table."""
        return self._of_devices("clock_hz")

    @property
    def joules_left(self) -> torch.Tensor:
        """The joules left in each client's battery, or infinity. It needs a ``[devices]`` table."""
        return self._of_devices("joules_left")

    @property
    def distances(self) -> torch.Tensor:
        """Each client's distance in metres from the nearest access point.

        It needs a ``link.cell`` or a system-level channel.
        """
        if not self._fading.channel.has_distances:
            raise InputError(f"link.scheduling: {NO_DISTANCES}")
        return self._fading.distances

    @property
    def mean_power(self) -> torch.Tensor:
        """Each client's long-term E|H|², which is 1 without path loss."""
        return self._fading.taps.mean_power

    @cached_property
    def gain(self) -> torch.Tensor:
        """Each client's estimated |H|² in this round, averaged over the band and the antennas."""
        if self._sound is None:
            raise InputError(
                "link.scheduling: reads csi.gain, but no pilots were sent; put reads_channels = "
                "True in its class, which also charges for the pilots"
            )
        return self._sound(self._fading)

    def _of_devices(self, name: str) -> torch.Tensor:
        if name not in self._devices:
            raise InputError(
                f"link.scheduling: reads csi.{name}, which only a training run with a [devices] "
                "table has; add that table"
            )
        return self._devices[name][self.ids]


class Scheduler(Component):
    """The base class of schedulers, which choose up to ``round.count`` clients in each round.

    A scheduler may also choose nobody. It returns its choice as client ids, or as a mask over
    `csi.ids`.

    Keep everything that it must remember in ``state``, a dict of CPU tensors. A run can then be
    resumed with no further code. What `candidates` or `select` writes to ``state`` reaches
    `update`.
    """

    reads_channels: ClassVar[bool] = False
    """Whether it reads ``csi.gain``. Every client then sends a pilot in each round."""
    reads_reports: ClassVar[bool] = False
    """Whether `select` reads ``reports``. Every candidate then computes, and sends its norm."""
    reads_distances: ClassVar[bool] = False
    """Whether it reads ``csi.distances``, so that a link without them is refused at once."""
    reads_energy: ClassVar[bool] = False
    """Whether its choices depend on the energy ``spent``. The ideal link spends none, and so
    refuses such a scheduler."""
    fills_count: ClassVar[bool] = False
    """Whether it always picks ``round.count`` clients. It is then not called when that is all of
    them."""
    treats_all_alike: ClassVar[bool] = False
    """Whether every client sends equally often, so that the senders' channels are typical."""
    stateless: ClassVar[bool] = True
    """Whether it keeps no state. It is False for a class that defines `start` or `update`."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if not still_holds(cls, "stateless", ["start", "update"]):
            cls.stateless = False
        if not still_holds(cls, "fills_count", ["candidates", "select", "update"]):
            cls.fills_count = False
        if not still_holds(cls, "treats_all_alike", ["candidates", "select"]):
            cls.treats_all_alike = False

    def start(self, population: int) -> Tensors:
        """Return the scheduler's state before the first round."""
        return {}

    @abstractmethod
    def candidates(self, round: Round, csi: SchedulerCsi, state: Tensors) -> Choice:
        """Choose the clients that compute an update in this round."""

    def select(
        self, round: Round, csi: SchedulerCsi, reports: Mapping[str, torch.Tensor], state: Tensors
    ) -> Choice:
        """Choose which of the candidates send. By default all of them do.

        ``csi`` now describes only the candidates. If the class `reads_reports`, ``reports["norm"]``
        [n] holds the Euclidean norms of their uploads.
        """
        return csi.ids

    def update(self, round: Round, spent: torch.Tensor, state: Tensors) -> Tensors:
        """Return the scheduler's next state, at the end of a round.

        ``round.clients`` are the clients that sent, and ``spent[id]`` is the energy in joules that
        a client radiated. If the class `reads_reports`, the reports are in ``round.reports``.
        """
        return state

    def check_count(self, count: int) -> None:
        """Raise `InputError` if a key does not suit rounds of ``count`` clients."""

    def sounds_everyone(self, count: int, population: int) -> bool:
        """Return whether all clients send pilots in a round for which ``count`` are chosen."""
        return self.reads_channels and not (self.fills_count and count >= population)


def best(scores: torch.Tensor, count: int, round: Round, csi: SchedulerCsi) -> torch.Tensor:
    """Return the ids with the ``count`` highest ``scores`` [n], from the highest down.

    Ties are broken at random.
    """
    order = round.key.numpy().permutation(len(scores))
    # Scores that differ by rounding alone are ties, as the gains of a constant channel are.
    ranks = np.argsort(-scores.float().numpy()[order], kind="stable")
    return csi.ids[torch.from_numpy(order[ranks[:count]])]
