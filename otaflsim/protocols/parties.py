"""The clients and the server, whose actions a protocol directs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.learning.algorithms import Algorithm, Received, Upload
from otaflsim.learning.algorithms.scheduled import in_round
from otaflsim.learning.cohort import Cohort, State, Task
from otaflsim.learning.effort import CountingCohort, declared_samples
from otaflsim.links import Link, LinkState
from otaflsim.links.downlink import Cast
from otaflsim.links.open_round import OpenRound
from otaflsim.links.transport import MAIN_STREAM
from otaflsim.protocols.collector import Collector, Delivery, DenseUpload, require_finite
from otaflsim.protocols.devices import Devices
from otaflsim.protocols.state import (
    Broadcast,
    ClientStore,
    Job,
    RunState,
    StoredClients,
    link_part,
    visited,
    with_link_part,
)

Computed = tuple[Sequence[int], Upload | DenseUpload]
"""A chunk of clients, and their upload."""


C = TypeVar("C", bound=Cohort)


@dataclass(frozen=True)
class Parties:
    """The parts of a run that stay fixed. Its methods take a state, and never change one."""

    algorithm: Algorithm
    link: Link
    task: Task
    local_task: Task
    """The task as the clients train on it, which has the attackers' data poisoned."""
    places: int
    """The largest number of clients in an ordinary round."""
    upload_size: int
    """The number of real values in a client's update."""
    private: ClientStore
    link_private: ClientStore
    in_chunks: Callable[[Callable[[Sequence[int]], Any], Sequence[int]], Iterable[Any]]
    """Applies a function to chunks of the clients, and gives the results in order."""
    dense: Callable[[torch.Tensor, int, Sequence[int]], Iterable[Computed]] | None = None
    """Computes the clients' updates for given weights and a round, if the dense route (the fast
    path for dense networks) covers this run."""
    devices: Devices | None = None
    has_clock: bool = False
    steps_per_round: int = 1
    """The steps in one round. The methods below take a state whose ``round`` counts steps."""

    @property
    def key(self) -> Key:
        return self.task.key

    @property
    def population(self) -> int:
        return len(self.task.train)

    @property
    def has_real_downlink(self) -> bool:
        return self.algorithm.sends_over_link and bool(self.link.downlink.scheme)

    @property
    def clocks(self) -> np.ndarray:
        """Each client's frequency [population], in hertz."""
        assert self.devices
        return self.devices.clocks(self.key, self.population)

    def places_in(self, round: int) -> int | None:
        """Return the most clients in this zero-based round, or None if all must take part."""
        return None if self.algorithm.needs_everyone(round) else self.places

    def cast(
        self,
        server: State,
        step: int,
        clients: list[int],
        state: State,
        time: float | None,
        cell: int,
    ) -> Cast:
        """Send the algorithm's broadcast to ``clients``.

        ``state`` is that of this cell's downlink.
        """
        if not self.has_real_downlink:
            return Cast(clients, None, {}, state)
        values = partial(self.algorithm.broadcast, server, self.task)
        exact = server["buffers"].numel() * self.algorithm.shares_buffers
        place = self.key, step, self.population, clients
        return self.link.cast(*place, values, state, side_values=exact, time=time, receiver=cell)

    def effort(
        self, broadcast: Broadcast, clients: list[int], state: RunState
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the seconds [n] and joules [n] of the work that ``clients`` are about to do.

        An algorithm that does not declare its samples does that work once more, to count them.
        """
        if not (self.devices and clients):
            return np.zeros(len(clients)), np.zeros(len(clients))
        algorithm = in_round(self.algorithm, broadcast.step // self.steps_per_round)

        def count(chunk: Sequence[int]) -> np.ndarray:
            cohort = self._cohort(CountingCohort, broadcast, chunk, state)
            algorithm.local(dict(broadcast.server), cohort)
            return cohort.samples(algorithm)

        samples = declared_samples(algorithm, self.local_task, clients)
        samples = np.concatenate([*self.in_chunks(count, clients)]) if samples is None else samples
        return self.devices.work(self.key, broadcast.step, clients, samples, self.clocks[clients])

    def compute(
        self, broadcast: Broadcast, clients: Sequence[int], state: RunState, *, keep: bool = True
    ) -> Iterable[Computed]:
        """Let ``clients`` receive ``broadcast`` and do their local work, a chunk at a time.

        They start from their private tensors of ``state``, and store the new ones if they ``keep``.
        """
        server = dict(broadcast.server)
        if self.dense:
            return self.dense(server["weights"], broadcast.step, clients)
        algorithm = in_round(self.algorithm, broadcast.step // self.steps_per_round)

        def work(chunk: Sequence[int]) -> Computed:
            cohort = self._cohort(Cohort, broadcast, chunk, state)
            upload = algorithm.local(server, cohort)
            if algorithm.shares_buffers:
                upload = replace(upload, side={"buffers": cohort.buffers} | upload.side)
            else:
                upload = replace(upload, private={"buffers": cohort.buffers} | upload.private)
            results = upload.update, *upload.streams.values(), *upload.private.values()
            require_finite("a client's update", results)
            if upload.private and keep:
                self.private.save(chunk, upload.private, state.round)
            return chunk, upload

        return self.in_chunks(work, clients)

    def link_state(self, state: RunState, cell: int = 0) -> LinkState:
        """Return one cell's part of ``state``, in the form that `Link.open_round` takes."""
        forgets = self.algorithm.uploads_residuals
        clients = StoredClients(self.link_private, state.link_visits, state.round, forgets)
        return LinkState(link_part(state.link, _uplink_of(cell)), clients, state.round)

    def collector(
        self, opened: OpenRound, state: RunState, cell: int, damping: dict[int, float] | None
    ) -> Collector:
        """Return the collector that carries the uploads through the link's round ``opened``."""
        separate = self.algorithm.needs_each_upload
        return Collector(opened, self.task, state.server["weights"], separate, damping)

    def update(self, server: State, delivery: Delivery, step: int) -> State:
        """Return the server's next tensors. They are unchanged if no upload has arrived."""
        if delivery.means is not None:
            # The algorithm gets a dict of its own, which it may fill and return.
            server, means = dict(server), dict(delivery.means)
            update = means.pop(MAIN_STREAM, server["weights"][:0])
            if "buffers" in means:
                server["buffers"] = means.pop("buffers")
            round, arrived = step // self.steps_per_round, (update, means, delivery.each)
            received = Received(
                self.task, round, delivery.senders, *arrived, step - round, delivery.heard
            )
            server = server | in_round(self.algorithm, round).update(server, received)
        require_finite("the server's state", server.values())
        return server

    def remember(self, state: RunState, uplink: Collector, cell: int) -> RunState:
        """Return ``state`` with the clients' and the link's new state after a closed ``uplink``."""
        link = uplink.link_state
        assert isinstance(link.clients, StoredClients)
        written = link.clients.written
        return replace(
            state,
            visits=visited(state.visits, uplink.with_private, state.round, self.population),
            link=with_link_part(state.link, _uplink_of(cell), dict(link.server)),
            link_visits=visited(state.link_visits, written, state.round, self.population),
        )

    def note(self, activity: str, clients: Collection[int], start: float, end: float) -> None:
        """Record what ``clients`` do between two times.

        Only an inspected round keeps the record.
        """

    def note_jobs(self, activity: str, jobs: Iterable[Job], until: float = 0.0) -> None:
        """Record ``jobs``, and their clients' wait from the job's end to the time ``until``."""

    def _cohort(
        self, kind: type[C], broadcast: Broadcast, chunk: Sequence[int], state: RunState
    ) -> C:
        server, step, record = broadcast
        weights = self.algorithm.broadcast(dict(server), self.task, chunk)
        if self.algorithm.sends_over_link:
            weights = self.link.received(self.key, step, self.population, chunk, weights, record)
        private, key = self.private.load(state.visits, chunk), self.key.child("training")
        round = step // self.steps_per_round
        return kind(self.local_task, chunk, weights, server["buffers"], private, key, round, step)


def _uplink_of(cell: int) -> str:
    return f"uplink {cell}" if cell else ""
