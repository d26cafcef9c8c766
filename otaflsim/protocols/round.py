"""One round in progress, with the steps that a protocol puts together."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from numbers import Integral, Real

from otaflsim.core.errors import InputError
from otaflsim.core.lazy import np, torch
from otaflsim.learning.cohort import State
from otaflsim.links.clock import MAX_SECONDS
from otaflsim.links.open_round import OpenRound
from otaflsim.links.round import Setting
from otaflsim.protocols.collector import Delivery
from otaflsim.protocols.devices import Batteries
from otaflsim.protocols.ledger import Ledger, unspent_joules
from otaflsim.protocols.parties import Computed, Parties
from otaflsim.protocols.state import Broadcast, Job, RunState, link_part, with_link_part

_DOWNLINK = "downlink "


class ProtocolRound:
    """One round in progress, whose methods a protocol calls.

    The methods advance the simulated clock, and record the costs in time and energy. A job is one
    client's local computation. A job that is neither sent nor dropped stays in flight for later
    rounds.

    A protocol may call `choose`, `broadcast` and `send` at most once per round for each ``cell``.
    That argument numbers the servers if there are several.

    Attributes:
        index: the zero-based number of the round.
        population: the number of clients. Their ids run from 0 to ``population - 1``.
        places: the largest number of clients that compute at once, ``clients_per_round``.
        needs_everyone: whether the algorithm needs all clients in this round.
        server: the algorithm's tensors. `update` replaces them.
        memory: a dict of CPU tensors for the protocol's own use, which is kept for the next round.
    """

    def __init__(self, parties: Parties, state: RunState) -> None:
        self.index, self.population, self.places = state.round, parties.population, parties.places
        self.needs_everyone = parties.algorithm.needs_everyone(state.round)
        self.server = dict(state.server)
        self.memory = {name: tensor.clone() for name, tensor in state.protocol.items()}
        self._parties, self._before, self._time = parties, state, state.time
        # Within a round, the state's ``round`` counts steps. The step indexes the random draws and
        # the clients' files.
        self._state = replace(state, round=state.round * parties.steps_per_round)
        self._jobs, self._versions = {job.client: job for job in state.jobs}, dict(state.versions)
        self._batteries = Batteries(state.batteries, self.population)
        self._ledger = Ledger(compute_energy=unspent_joules(state.jobs, state.time))
        self._opened: dict[int, OpenRound] = {}
        self._taken: set[tuple[str, int]] = set()
        self._deliveries: list[Delivery] = []
        self._at_once, self._senders = False, set[int]()

    @property
    def time(self) -> float:
        """The simulated time, in seconds since the run began."""
        return self._time

    @property
    def jobs(self) -> list[Job]:
        """The jobs in flight, finished or not, in the order of their clients' ids."""
        return sorted(self._jobs.values())

    def by_finish(self, jobs: Sequence[Job]) -> list[Job]:
        """Sort ``jobs`` by finishing time. Ties are broken at random, afresh in each round."""
        order = self._parties.key.child("ties", self._state.round).numpy().permutation(len(jobs))
        return sorted((jobs[place] for place in order), key=lambda job: job.finish)

    def choose(
        self, among: Iterable[int] | None = None, count: int | None = None, *, cell: int = 0
    ) -> list[int]:
        """Let the link's scheduler pick up to ``count`` clients that are idle and have energy left.

        It picks from the ids ``among``, by default from all clients. The default ``count`` is
        `places` minus the number of jobs in flight.
        """
        self._claim_call("choose", cell)
        alive = self._batteries.alive.tolist()
        offered = range(self.population) if among is None else self._ids(among, "choose")
        idle = [client for client in offered if alive[client] and client not in self._jobs]
        count = min(self.places - len(self._jobs) if count is None else count, len(idle))
        if not idle or (count < 1 and not self.needs_everyone):
            return []
        self._opened[cell] = opened = self._open(idle, None if self.needs_everyone else count, cell)
        return list(opened.candidates if opened.needs_reports else opened.senders)

    def broadcast(
        self, clients: Iterable[int], server: State | None = None, *, cell: int = 0
    ) -> list[Job]:
        """Send the model to ``clients``, and return the jobs that they start.

        The model is that of the argument ``server``, by default the round's own `server`. A client
        starts no job if its downlink is in outage, or if its battery cannot cover the computation.
        """
        self._claim_call("broadcast", cell)
        parties, state, ids = self._parties, self._state, self._ids(clients, "broadcast")
        for client in self._jobs.keys() & ids:
            raise InputError(
                f"protocol: client {client} has a job already; send or drop that first"
            )
        if not ids:
            return []
        server, part = dict(self.server if server is None else server), f"{_DOWNLINK}{cell}"
        cast = parties.cast(server, state.round, ids, link_part(state.link, part), self._now, cell)
        self._state = replace(state, link=with_link_part(state.link, part, cast.state))
        if cast.seconds:
            self._ledger.downlink_seconds += cast.seconds
            self._occupy("downlink", ids, cast.seconds)
        self._versions[state.round, cell] = version = Broadcast(server, state.round, cast.record)

        seconds, joules = parties.effort(version, cast.heard, state)
        able = self._batteries.pay(cast.heard, joules)
        rows = zip(cast.heard, seconds.tolist(), joules.tolist(), able.tolist(), strict=True)
        now = self._time
        jobs = [Job(n, now, now + t, cost, 0, state.round, cell) for n, t, cost, ok in rows if ok]
        self._jobs |= {job.client: job for job in jobs}
        self._ledger.compute_energy += float(joules @ able)
        self._ledger.missed += len(ids) - len(jobs)
        parties.note("late", set(cast.heard) - self._jobs.keys(), now, now)
        return jobs

    def wait_until(self, time: float) -> None:
        """Advance the simulated clock to ``time``, in seconds."""
        if not (isinstance(time, Real) and self._time <= float(time) < math.inf):
            raise InputError(
                f"protocol: wait_until({time!r}) at {self._time:.9g} s, but time cannot run "
                "backwards or end; give a finite number, no less than round.time"
            )
        if time > self._time and not self._parties.has_clock:
            raise InputError("protocol: waits, but the run has no clock; add a [devices] table")
        self._time = float(time)

    def drop(self, jobs: Iterable[Job]) -> None:
        """End ``jobs`` and count them as late.

        Their clients spend the energy, discard the result and become idle.
        """
        dropped = self._removed(jobs, "drop")
        self._ledger.missed += len(dropped)
        self._parties.note_jobs("late", dropped)

    def send(
        self, jobs: Iterable[Job], weights: Sequence[float] | None = None, *, cell: int = 0
    ) -> Delivery:
        """Wait until all ``jobs`` have finished, and let their clients send together.

        The server gets the mean of the uploads, each multiplied by its entry of ``weights``.
        """
        self._claim_call("send", cell)
        own = self._removed(jobs, "send")
        damping = None if weights is None else _damping(own, weights)
        self._time = max([self._time, *(job.finish for job in own)])
        self._ledger.staleness += [job.staleness for job in own]
        self._parties.note_jobs("computing", own, until=self._time)
        delivery = self._uplink({job.client: job for job in own}, damping, cell)
        self._occupy("uplink", delivery.senders, delivery.metrics.get("airtime_seconds", 0.0))
        self._deliveries.append(delivery)
        self._senders.update(delivery.senders)
        return delivery

    def update(self, delivery: Delivery) -> None:
        """Update `server` with the algorithm's step. Nothing changes if no upload has arrived."""
        self.server = self.updated(self.server, delivery)
        if delivery.means is not None:
            self._jobs = {n: j._replace(staleness=j.staleness + 1) for n, j in self._jobs.items()}

    # Only the built-in protocols use the methods below.

    def updated(self, server: State, delivery: Delivery) -> State:
        """Return the tensors of any ``server`` after the algorithm's step."""
        return self._parties.update(server, delivery, self._state.round)

    def send_at_once(self, cells: Sequence[Sequence[Job]]) -> list[Delivery]:
        """Call `send` for each cell, with all the uplinks beginning at the same time."""
        start, ends, deliveries, self._at_once = self._time, [], [], True
        for cell, jobs in enumerate(cells):
            self._time = start
            deliveries.append(self.send(jobs, cell=cell))
            ends.append(self._time)
        self._time = max(ends)
        return deliveries

    def next_step(self) -> None:
        """Let every cell choose, broadcast and send again, with new random draws."""
        for cell in list(self._opened):  # its scheduler's pilots are still to be charged
            self._deliveries.append(self._uplink({}, None, cell))
            self._time += self._deliveries[-1].metrics.get("airtime_seconds", 0.0)
        self._ledger.add_step(self._deliveries, at_once=self._at_once)
        self._deliveries, self._taken = [], set()
        self._state = replace(self._state, round=self._state.round + 1)

    def finish(self, least_seconds: float) -> tuple[RunState, dict[str, float], float | None]:
        """End the round, and return the next state, the metrics and the uplink's SNR."""
        self.next_step()
        before, jobs, parties = self._before, self.jobs, self._parties
        if not (isinstance(self.memory, dict) and all(map(torch.is_tensor, self.memory.values()))):
            raise InputError(
                "protocol: round.memory must be a dict of tensors; store any other value as a "
                "tensor"
            )
        time = max(self._time, before.time + least_seconds) if parties.has_clock else 0.0
        if parties.has_clock and time == before.time and self._batteries.alive.any():
            time += self._idle_seconds()
        parties.note_jobs("computing", jobs, until=time)
        parties.note("round", [0], before.time, time)
        self._ledger.compute_energy -= unspent_joules(jobs, time)
        alive = self._batteries.alive
        alive[list(self._jobs)] = True
        after = replace(
            self._state,
            server=self.server,
            round=before.round + 1,
            rounds_sent=tuple(n + (c in self._senders) for c, n in enumerate(before.rounds_sent)),
            time=time,
            jobs=tuple(jobs),
            versions={job.version: self._versions[job.version] for job in jobs},
            batteries=self._batteries.state,
            protocol={str(name): own.detach().cpu() for name, own in self.memory.items()},
        )
        metrics = self._ledger.metrics(parties, time - before.time, float(alive.mean()))
        return after, metrics, self._ledger.snr_db

    def _idle_seconds(self) -> float:
        """Return how many seconds a server that found no client waits for the channel to change."""
        doppler_hz = self._parties.link.channel.doppler_hz
        return 1 / doppler_hz if doppler_hz and not (self._senders or self._jobs) else 0.0

    @property
    def _now(self) -> float | None:
        if self._time > MAX_SECONDS:
            raise InputError(
                f"the simulated clock has passed {MAX_SECONDS:,} s; lower "
                "devices.cycles_per_sample or protocol.round_seconds"
            )
        return self._time if self._parties.has_clock else None

    def _open(self, among: list[int], count: int | None, cell: int) -> OpenRound:
        parties, devices = self._parties, {}
        if parties.devices:
            devices = {"clock_hz": parties.clocks, "joules_left": self._batteries.left.clip(0)}
        tensors = {name: torch.from_numpy(values) for name, values in devices.items()}
        place = parties.key, self._state.round, self.population, count, parties.upload_size
        setting = Setting(self._now, cell, excludes_others=True, devices=tensors)
        return parties.link.open_round(
            *place, parties.link_state(self._state, cell), among, setting
        )

    def _uplink(
        self, jobs: dict[int, Job], damping: dict[int, float] | None, cell: int
    ) -> Delivery:
        """Compute the uploads of ``jobs`` and send them over the link.

        They are computed only now, so that no upload is stored between rounds. If the scheduler
        reads reports, all its candidates compute, and the senders then compute again.
        """
        parties, clients, opened = self._parties, sorted(jobs), self._opened.pop(cell, None)
        if opened is None and not clients:
            return Delivery()
        opened = opened or self._open(clients, None, cell)
        if opened.needs_reports and not set(clients) <= set(opened.candidates):
            raise InputError(
                "link.scheduling: picks by the reports of this round's candidates, and the "
                "protocol sends other jobs; choose a scheduler that reads no reports"
            )
        opened.start_uplink(clients, self._now)
        uplink = parties.collector(opened, self._state, cell, damping)
        for chunk, upload in self._computed(clients * opened.needs_reports, jobs, keep=False):
            uplink.report(chunk, upload)
        for chunk, upload in self._computed(uplink.senders, jobs, keep=True):
            uplink.send(chunk, upload)
        delivery = uplink.close()
        self._state = parties.remember(self._state, uplink, cell)
        if self._batteries.is_limited:
            self._batteries.left -= uplink.spent(self.population).numpy()
        return delivery

    def _computed(
        self, clients: list[int], jobs: dict[int, Job], *, keep: bool
    ) -> Iterator[Computed]:
        parties = self._parties
        by_version = sorted(clients, key=lambda client: jobs[client].version)
        for (step, cell), own in groupby(by_version, lambda client: jobs[client].version):
            if step != self._state.round and (reason := parties.algorithm.why_not_stale()):
                raise InputError(
                    f"protocol: {parties.algorithm.name} cannot use a stale upload, as {reason}; "
                    "drop the jobs that a round does not send"
                )
            yield from parties.compute(
                self._versions[step, cell], list(own), self._state, keep=keep
            )

    def _occupy(self, activity: str, clients: Collection[int], seconds: float) -> None:
        self._parties.note(activity, clients, self._time, self._time + seconds)
        self._time += seconds

    def _claim_call(self, method: str, cell: int) -> None:
        """Refuse a second call of ``method`` for a cell, which would reuse the fading and noise."""
        if not (isinstance(cell, int) and cell >= 0):
            raise InputError(f"protocol: {method} got cell={cell!r}; number the cells from 0")
        if (method, cell) in self._taken:
            raise InputError(f"protocol: calls {method} twice in a round; leave one for the next")
        self._taken.add((method, cell))

    def _ids(self, clients: Iterable[int], method: str) -> list[int]:
        ids = clients.tolist() if hasattr(clients, "tolist") else list(clients)
        if not all(isinstance(n, int | Integral) and 0 <= int(n) < self.population for n in ids):
            last = self.population - 1
            raise InputError(
                f"protocol: {method} takes clients' ids; give numbers from 0 to {last}"
            )
        return sorted(set(map(int, ids)))

    def _removed(self, jobs: Iterable[Job], method: str) -> list[Job]:
        own = list(jobs)
        if not all(isinstance(job, Job) and job.client in self._jobs for job in own) or len(
            {job.client for job in own}
        ) < len(own):
            raise InputError(
                f"protocol: {method} takes jobs in flight; give each of round.jobs once"
            )
        return [self._jobs.pop(job.client) for job in own]


def _damping(jobs: list[Job], weights: Sequence[float]) -> dict[int, float]:
    factors = np.asarray(weights, float)
    if factors.shape != (len(jobs),) or not ((factors > 0) & np.isfinite(factors)).all():
        raise InputError(f"protocol: send takes a weight above 0 for each of its {len(jobs)} jobs")
    return dict(zip((job.client for job in jobs), factors.tolist(), strict=True))
