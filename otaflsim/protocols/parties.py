"""The clients and the server, as a protocol directs them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from otaflsim.core.keys import Key
from otaflsim.learning.algorithms import Algorithm, Received, Upload
from otaflsim.learning.algorithms.scheduled import in_round
from otaflsim.learning.cohort import Cohort, State, Task
from otaflsim.links import Link, LinkState
from otaflsim.links.open_round import OpenRound
from otaflsim.links.transport import MAIN_STREAM
from otaflsim.protocols.collector import Collector, Delivery, DenseUpload, require_finite
from otaflsim.protocols.state import ClientStore, RunState, StoredClients, visited

Computed = tuple[Sequence[int], Upload | DenseUpload]
"""A chunk of clients, and their upload."""


@dataclass(frozen=True)
class Broadcast:
    """One version of the server's model. A client receives it when it starts to compute."""

    server: State
    round: int
    """The zero-based round of this version. It fixes the downlink's noise, the clients' batches
    and their step size."""


@dataclass(frozen=True)
class Parties:
    """What stays fixed through a run. Its methods take a state, and never change one."""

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
    in_chunks: Callable[[Callable[[Sequence[int]], Computed], Sequence[int]], Iterable[Computed]]
    """Applies a function to chunks of the clients, and gives the results in order."""
    dense: Callable[[torch.Tensor, int, Sequence[int]], Iterable[Computed]] | None = None
    """Does the clients' work for some weights and a round, if the dense route covers this run."""

    @property
    def key(self) -> Key:
        return self.task.key

    @property
    def population(self) -> int:
        return len(self.task.train)

    def places_in(self, round: int) -> int | None:
        """Return the most clients in this zero-based round, or None if all must take part."""
        return None if self.algorithm.needs_everyone(round) else self.places

    def compute(
        self, broadcast: Broadcast, clients: Sequence[int], state: RunState, *, keep: bool = True
    ) -> Iterable[Computed]:
        """Let ``clients`` receive ``broadcast`` and do their local work, a chunk at a time.

        They start from their private tensors of ``state``, and store the new ones if they ``keep``.
        """
        server, round = dict(broadcast.server), broadcast.round
        if self.dense:
            return self.dense(server["weights"], round, clients)
        algorithm, key = in_round(self.algorithm, round), self.key.child("training")

        def work(chunk: Sequence[int]) -> Computed:
            sent = self.algorithm.broadcast(server, self.task, chunk)
            weights = self.link.broadcast(self.key, chunk, sent, round=round)
            private = self.private.load(state.visits, chunk)
            cohort = Cohort(self.local_task, chunk, weights, server["buffers"], private, key, round)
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

    def link_state(self, state: RunState) -> LinkState:
        """Return the link's part of ``state``, in the form that `Link.open_round` takes."""
        forgets = self.algorithm.uploads_residuals
        clients = StoredClients(self.link_private, state.link_visits, state.round, forgets)
        return LinkState(state.link, clients, state.round)

    def collector(self, opened: OpenRound, state: RunState) -> Collector:
        """Return what carries the clients' uploads through a round that the link has opened."""
        separate = self.algorithm.needs_each_upload
        return Collector(opened, self.task, state.server["weights"], separate)

    def update(self, server: State, delivery: Delivery, round: int) -> State:
        """Return the server's next tensors. The server stands still if no upload has arrived."""
        if delivery.means is not None:
            # The algorithm gets a dict of its own, which it may fill and return.
            server, means = dict(server), dict(delivery.means)
            update = means.pop(MAIN_STREAM, server["weights"][:0])
            if "buffers" in means:
                server["buffers"] = means.pop("buffers")
            received = Received(self.task, round, delivery.senders, update, means, delivery.each)
            server = server | in_round(self.algorithm, round).update(server, received)
        require_finite("the server's state", server.values())
        return server

    def remember(self, state: RunState, delivery: Delivery) -> RunState:
        """Return ``state`` with all that the clients and the link keep of this ``delivery``."""
        stored, sent = delivery.link.clients, set(delivery.senders)
        assert isinstance(stored, StoredClients)
        return replace(
            state,
            visits=visited(state.visits, delivery.with_private, state.round, self.population),
            link={name: tensor.cpu() for name, tensor in delivery.link.server.items()},
            link_visits=visited(state.link_visits, stored.written, state.round, self.population),
            rounds_sent=tuple(n + (client in sent) for client, n in enumerate(state.rounds_sent)),
        )
