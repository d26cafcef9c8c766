"""Records a copy of everything that goes through a round's uplink, for inspection."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch

from otaflsim.learning.algorithms import Upload
from otaflsim.links import LinkState, Reception
from otaflsim.links.open_round import OpenRound
from otaflsim.links.resending import SentRound
from otaflsim.links.state import InMemory
from otaflsim.links.transport import MAIN_STREAM
from otaflsim.protocols.collector import Collector, DenseUpload
from otaflsim.protocols.parties import Parties
from otaflsim.protocols.state import Job, RunState


class Tap(Collector):
    """A collector that keeps a copy of each update. The copies survive a round that diverges."""

    def __init__(
        self,
        parties: Parties,
        opened: OpenRound,
        state: RunState,
        cell: int,
        damping: dict[int, float] | None,
    ) -> None:
        separate = parties.algorithm.needs_each_upload
        super().__init__(opened, parties.task, state.server["weights"], separate, damping)
        self._parties, self._before = parties, parties.link_state(state, cell)
        self.cell = cell
        self.chunks: list[tuple[Sequence[int], torch.Tensor]] = []

    def send(self, chunk: Sequence[int], upload: Upload | DenseUpload) -> None:
        super().send(chunk, upload)
        if isinstance(upload, DenseUpload):
            formed = ((chunk[place], rows) for place, rows in upload.update.formed())
            self.chunks += [(ids, rows.detach().to("cpu", copy=True)) for ids, rows in formed]
        else:
            self.chunks.append((chunk, upload.update.detach().to("cpu", copy=True)))

    @property
    def has_uploads(self) -> bool:
        """Whether at least one client was chosen, and all chosen clients have sent."""
        return bool(self.chunks) and sum(len(ids) for ids, _ in self.chunks) == len(self.senders)

    def reception(self) -> Reception | None:
        """Return the update's reception, with ``per_client`` by id; None if there was no update."""
        if MAIN_STREAM not in self.receptions:
            return None
        per_client = self._opened.per_client(range(self._parties.population), self.receptions)
        return replace(self.receptions[MAIN_STREAM], per_client=per_client, state=LinkState())

    def sent(self) -> SentRound:
        """Return the updates that were sent.

        It needs `has_uploads`, and must be called before the clients' files from before this round
        are deleted.
        """
        parties, before, senders = self._parties, self._before, self.senders
        remembered = InMemory(dict(zip(senders, before.clients.load(senders), strict=True)))
        uplink, state = self._opened.main_uplink, replace(before, clients=remembered)
        assert uplink
        return SentRound(parties.link, uplink.slot, self.chunks, state, self._like.device)


@dataclass(frozen=True)
class TappedParties(Parties):
    """Parties that record their uplinks and their clients' activities, for inspection."""

    taps: list[Tap] = field(default_factory=list)
    """The latest uplink that had senders, or else the latest of all, once one has begun."""
    spans: list[tuple[int, str, float, float]] = field(default_factory=list)
    """A client, its activity, and the seconds at which that starts and ends."""

    def collector(
        self, opened: OpenRound, state: RunState, cell: int, damping: dict[int, float] | None
    ) -> Collector:
        tap = Tap(self, opened, state, cell, damping)
        if not self.taps or (opened.candidates if opened.needs_reports else opened.senders):
            self.taps[:] = [tap]
        return tap

    def note(self, activity: str, clients: Collection[int], start: float, end: float) -> None:
        self.spans.extend((client, activity, start, end) for client in clients)

    def note_jobs(self, activity: str, jobs: Iterable[Job], until: float = 0.0) -> None:
        for job in jobs:
            self.note(activity, [job.client], job.start, job.finish)
            self.note("waiting", [job.client] * (until > job.finish), job.finish, until)
