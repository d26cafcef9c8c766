"""The public class `Link`, which opens rounds and wraps its physical layer in processing stages."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

from otaflsim.channels.base import Grid
from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.links import clock, simulation
from otaflsim.links.aggregation import Aggregation
from otaflsim.links.common_keys import CommonKeys
from otaflsim.links.downlink import Cast, analog, digital
from otaflsim.links.downlink.audience import audience_of
from otaflsim.links.open_round import OpenRound, Signalling
from otaflsim.links.radio.fading import Fading
from otaflsim.links.reception import Reception
from otaflsim.links.round import PLAIN, Round, Setting, check_round
from otaflsim.links.schedule import Schedule
from otaflsim.links.stages.attack import Attacking, refuse_without_data
from otaflsim.links.stages.compression import Compression
from otaflsim.links.stages.feedback import ErrorFeedback
from otaflsim.links.stages.groups import Grouped
from otaflsim.links.stages.weighting import Weighting
from otaflsim.links.state import LinkState, Memory, Tensors
from otaflsim.links.transport import MAIN_STREAM, Slot, Transport
from otaflsim.links.uplink import Uplink
from otaflsim.links.weights import check_weighable, mean_weights
from otaflsim.waveforms import BANKS, Bank

if TYPE_CHECKING:
    import pandas as pd

MAX_ROUNDS = 10_000_000
_DOWNLINKS = {"analog": analog, "digital": digital}


class Link(CommonKeys):
    """A link carries the clients' uploads to the server, which estimates their mean.

    The link itself never changes. What it remembers between rounds is kept in a `LinkState`.
    """

    def aggregate(
        self,
        updates: Any,
        *,
        seed: int = 0,
        round: int = 0,
        clients: Sequence[int] | None = None,
        population: int | None = None,
        capture: bool = False,
        state: LinkState | None = None,
        count: int | None = None,
        weights: Any = None,
        time: float | None = None,
    ) -> Reception:
        """Send ``updates`` over the link, and return the server's estimate of their mean.

        ``updates`` is an array [N, d], a list of N state dicts, or a list of N lists of layers.
        ``weights`` [N], such as data sizes, make the estimate a weighted mean. The clients apply
        them before they send.

        A client's fading is determined by ``seed``, ``round`` and the client's id, so advance
        ``round`` with each call. ``clients`` gives each row's id, which is its position by default.
        Every id must be less than ``population``. The scheduler picks up to ``count`` rows, by
        default all.

        ``state`` is the last round's `Reception.state`. A link that remembers anything needs it
        after round 0. ``time`` is the simulated clock in seconds. A channel with a speed is sampled
        at that instant. ``capture`` keeps the baseband samples in `Reception.signals`.

        ```python
        import torch

        reception = link.aggregate(torch.randn(20, 5000), seed=7, round=0)
        reception.estimate, reception.nmse, reception.airtime_seconds
        ```
        """
        given = Aggregation(updates, clients, weights, feeds_back=self._feeds_back)
        state = self._state_for(round, state, is_needed=self.has_state)
        population, count = self._checked_call(given, round, population, count, state)
        d, among = given.rows.shape[1], given.taking_part
        setting = Setting(self._time_after(state, time))
        current = self.open_round(Key(seed), round, population, count, d, state, among, setting)
        return given.through(current, capture=capture)

    def simulate(
        self,
        updates: Any,
        *,
        rounds: int,
        seed: int = 0,
        clients: Sequence[int] | None = None,
        population: int | None = None,
        count: int | None = None,
        weights: Any = None,
        round_seconds: float | None = None,
    ) -> pd.DataFrame:
        """Send the same ``updates`` in each of many ``rounds``, and return a row for each round.

        Row t holds what ``aggregate(updates, round=t)`` measures with the same arguments and the
        state of the earlier rounds. The columns are ``mse``, ``nmse``, ``snr_db``,
        ``channel_uses``, ``airtime_seconds``, ``energy``, the number of clients ``chosen``, and the
        extras. With ``round_seconds``, round t is sent at the time t × ``round_seconds``.

        Many rounds are computed at once if the updates are rows, the link has no state, groups or
        speed, and its scheduler has no choice to make.

        ```python
        import torch

        table = link.simulate(torch.randn(20, 64), rounds=10_000)
        table["mse"].mean(), table["mse"].quantile(0.99)
        ```
        """
        import pandas as pd

        arguments = seed, clients, population, count, weights, round_seconds
        columns = simulation.columns_of(self.simulate_batches(updates, rounds, *arguments), rounds)
        table = pd.DataFrame(columns).rename_axis("round")
        return table.astype({"channel_uses": "int64", "chosen": "int64"})

    def start(self) -> LinkState:
        """Return the state of a link that has not sent yet."""
        return LinkState()

    def open(
        self,
        key: Key,
        clients: Sequence[int],
        d: int,
        *,
        round: int,
        population: int,
        stream: str = MAIN_STREAM,
        separate: bool = False,
        capture: bool = False,
        state: LinkState | None = None,
        weights: Any = None,
        time: float | None = None,
    ) -> Uplink:
        """Begin a round in which ``clients`` each send ``d`` values, and return its `Uplink`.

        ``key`` is ``Key(seed)``. ``weights``, one positive number for each client, make the
        estimate a weighted mean. ``time`` is the simulated clock in seconds, as in `aggregate`.

        A ``stream`` other than the main one carries further values in the same round. It has the
        same fading and needs no pilots, but has its own noise and scale. It is not compressed, and
        has no error feedback.
        """
        state = self._state_for(round, state, is_needed=self.uplink_has_state)
        _check_population(state, population, max(clients, default=0))
        options: dict[str, Any] = {"separate": separate, "capture": capture, "weights": weights}
        time = self._time_after(state, time)
        place = key, range(round, round + 1), population, Memory(state, time)
        return self._open(*place, clients, d, stream=stream, time=time, **options)

    def schedule(self, key: Key, *, round: int, population: int, count: int) -> list[int]:
        """Return the ids, in ascending order, of up to ``count`` clients that take part."""
        scheduler = self.chosen_scheduler
        if scheduler.reads_reports or not scheduler.stateless:
            raise InputError(
                f"link.scheduling: {scheduler.name} needs the uploads or a state; "
                "give all the rows to aggregate(..., count=, state=), which schedules them"
            )
        everyone, memory = range(population), Memory(LinkState())
        return self._schedule(key, round, everyone, population, count, 0, memory).senders()

    def broadcast(
        self,
        key: Key,
        clients: Sequence[int],
        values: torch.Tensor,
        *,
        round: int,
        population: int | None = None,
    ) -> torch.Tensor:
        """Send ``values`` [d] or [n, d] on the downlink, and return what ``clients`` receive.

        An ideal downlink returns the values unchanged. Any other returns [n, d], with errors. Under
        a ``downlink.scheme``, the row of a client in outage is NaN, so leave that client out of the
        round. Every id must be less than ``population``.
        """
        population = population or max(clients, default=0) + 1
        if not self.downlink.scheme:
            return self.received(key, round, population, clients, values, {})
        if self.downlink.sends_differences:
            raise InputError(
                'link.downlink.send: broadcast remembers no earlier round; set it to "model"'
            )
        sample = values[:1] if values.ndim == 2 else values
        heard, _, record, _ = self.cast(key, round, population, clients, lambda _: sample, {})
        arrived = values.new_full((len(clients), values.shape[-1]), math.nan)
        if rows := np.flatnonzero(np.isin(clients, heard)).tolist():
            sent = values[rows] if values.ndim == 2 else values
            arrived[rows] = self.received(key, round, population, heard, sent, record)
        return arrived

    def cast(
        self,
        key: Key,
        round: int,
        population: int,
        clients: Sequence[int],
        values: Callable[[Sequence[int]], torch.Tensor],
        state: Tensors,
        *,
        side_values: int = 0,
        time: float | None = None,
        receiver: int = 0,
    ) -> Cast:
        """Send on the downlink to ``clients``, and return a `Cast` that says who received it.

        ``values`` is a function that returns [d] or [n, d] for any n of the clients. ``state`` is
        the state of the last `Cast` of the edge server ``receiver``, and is empty at first.
        ``side_values`` is the number of further real values that are sent exactly.
        """
        keys = self.downlink
        if not (keys.scheme and len(clients)):
            return Cast(list(clients), 0.0 if keys.scheme else None, {}, state)
        scheme, sample = _DOWNLINKS[keys.scheme], values(clients[:1])
        if sample.ndim == 2 and keys.sends_differences:
            raise InputError(
                "link.downlink.send: each client gets values of its own, so there is no common "
                'difference to send; set it to "model"'
            )
        grid = replace(self.grid(round, population), time=time)
        place = self.link_budget, self.bank, key, clients, grid
        audience = audience_of(keys, *place, scheme.flat_snr)
        cast: Cast = scheme.cast(keys, audience, key, sample, state, side_values, receiver)
        return cast

    def received(
        self,
        key: Key,
        round: int,
        population: int,
        clients: Sequence[int],
        values: torch.Tensor,
        record: Tensors,
    ) -> torch.Tensor:
        """Return ``values`` [d] or [n, d] as they arrived in the `Cast` that gave ``record``.

        None of the ``clients`` may have been in outage. The result is [n, d], or [d] if all of them
        received the same.
        """
        keys = self.downlink
        if keys.scheme:
            assert set(clients) <= set(record["clients"].tolist()), "a client was in outage"
            return _DOWNLINKS[keys.scheme].received(keys, key, round, clients, values, record)
        if keys.snr_db is None:
            return values
        return analog.unfaded(keys.snr_db, key, round, clients, values)

    def predicted_mse(self, updates: Any) -> float | None:
        """Return the closed-form MSE per entry for ``updates`` [N, d], or None if none is known.

        The MSE is averaged over fading and noise. It assumes uniform scheduling.
        """
        stages = self.compressor or self.attack or self.groups
        if self.scheduling != "uniform" or stages or self.has_state:
            return None
        return self.expected_mse(Aggregation(updates).rows.detach().double().cpu().numpy())

    def epsilon(self, privacy_cost: float) -> float:
        """Return the privacy ε of rounds whose ``extras["privacy_cost"]`` sum to ``privacy_cost``.

        It is infinite for a link without ``privacy``.
        """
        return math.inf

    # The methods below are called by the rest of otaflsim.

    def check_clock(self, has_clock: bool) -> None:
        """Raise `InputError` for a key that cannot be honoured with a clock, or without one."""
        clock.check_channel(self.link_budget.propagation, has_clock)

    def grid_of(self, slot: Slot) -> Grid:
        """Return the `Grid` on which this link samples its channel in ``slot``."""
        return replace(self.grid(slot.rounds[0], slot.population), time=slot.time)

    def open_round(
        self,
        key: Key,
        round: int,
        population: int,
        count: int | None,
        d: int,
        state: LinkState,
        among: Sequence[int] | None = None,
        setting: Setting = PLAIN,
    ) -> OpenRound:
        """Open a round for up to ``count`` clients, chosen from ``among`` or from the population.

        If ``count`` is None, all of them take part, whatever the scheduler would choose.
        """
        clients = range(population) if among is None else among
        memory = Memory(state, setting.time)
        schedule = self._schedule(key, round, clients, population, count, d, memory, setting)
        if self.groups and not setting.excludes_others:  # whose number changes as a run goes on
            self.groups.check_count(schedule.round.count)
        open_uplink = partial(self._open, key, range(round, round + 1), population, memory)
        signalling = partial(self.signalling_costs, key, round, population)
        return OpenRound(schedule, open_uplink, signalling, memory)

    def simulate_batches(
        self,
        updates: Any,
        rounds: int,
        seed: int = 0,
        clients: Sequence[int] | None = None,
        population: int | None = None,
        count: int | None = None,
        weights: Any = None,
        round_seconds: float | None = None,
    ) -> Iterator[simulation.Simulated]:
        """Check the arguments of `simulate`, and return its results a batch at a time."""
        if (
            isinstance(rounds, bool)
            or not isinstance(rounds, Integral)
            or not 0 < rounds <= MAX_ROUNDS
        ):
            raise InputError(
                f"rounds: give a whole number from 1 to {MAX_ROUNDS:,}, got {rounds!r}"
            )
        given = Aggregation(updates, clients, weights, feeds_back=self._feeds_back)
        population, count = self._checked_call(given, 0, population, count, LinkState())
        key, d, among = Key(seed), given.rows.shape[1], given.taking_part
        step = clock.checked_time(round_seconds, None, "round_seconds")
        self.check_clock(step is not None)

        @torch.no_grad()
        def one_by_one() -> Iterator[simulation.Simulated]:
            state = LinkState()
            for round in range(rounds):
                setting = Setting(None if step is None else clock.checked_time(round * step, None))
                current = self.open_round(key, round, population, count, d, state, among, setting)
                reception = given.through(current, capture=False)
                state = reception.state
                yield simulation.Simulated.of_round(round, reception)

        @torch.no_grad()
        def in_batches() -> Iterator[simulation.Simulated]:
            sending = set(among)
            chosen = torch.tensor([client in sending for client in given.ids])
            for batch in simulation.batches(rounds, self.values_in_a_round(count, d, population)):
                open_uplink = partial(self._open, key, batch, population, Memory(LinkState()))
                yield simulation.Simulated.of_batch(batch, given.in_batch(open_uplink), chosen)

        has_choice = count < len(among) or not self.chosen_scheduler.fills_count
        rounds_differ = self.has_state or self.groups or not self.channel.is_stationary
        is_timed = self.channel.varies or step is not None
        is_sequential = rounds_differ or is_timed or has_choice or not given.is_plain
        return one_by_one() if is_sequential else in_batches()

    def transport(self, slot: Slot, physical: Transport | None = None) -> Transport:
        """Wrap the physical layer in this link's stages.

        An upload passes the outermost one first.
        """
        transport = physical or self.physical_layer(slot)
        if self.compressor and slot.stream == MAIN_STREAM:
            transport = partial(Compression, self.compressor, self._round_of(slot), transport)
        if self.groups:
            transport = partial(Grouped, self.groups, transport)
        if self.attack:
            transport = partial(Attacking, self.attack, self._round_of(slot), transport)
        if slot.error_feedback:
            transport = partial(ErrorFeedback, self.learns_drops_late, transport)
        return transport if slot.weights is None else partial(Weighting, transport)

    def stated_assumptions(self, snr_db: float) -> str:
        """Describe in one line what is simulated and what is ideal.

        ``snr_db`` is the mean SNR of a first round.
        """
        return f"{self.uplink_assumptions(snr_db)}; {self.downlink.describe(self.power)}"

    # Each kind of link defines the methods below.

    @abstractmethod
    def physical_layer(self, slot: Slot) -> Transport:
        """Return the transport that carries the values, with any stages special to this link."""

    @abstractmethod
    def payload_uses(self, size: int, senders: int, key: Key, grid: Grid) -> float:
        """Return the energy that one sender needs for ``size`` values at the mean channel gain.

        The unit is one channel use at the power budget.
        """

    @abstractmethod
    def signalling_costs(
        self, key: Key, round: int, population: int, time: float | None
    ) -> Signalling:
        """Return the costs of the pilots and the reports that a scheduler asks for."""

    @abstractmethod
    def uplink_assumptions(self, snr_db: float) -> str:
        """Return the uplink's part of `stated_assumptions`."""

    @property
    def bank(self) -> Bank:
        """The waveform. Its overhead also applies to a downlink that has a ``scheme``."""
        return BANKS.build({})

    def expected_mse(self, updates: np.ndarray) -> float | None:
        """Compute `predicted_mse` for the case in which all clients send all their entries."""
        return None

    def sounded_gains(self, fading: Fading, reachable: int) -> torch.Tensor:
        """Return the scheduler's estimates [n] of |H|², if ``reachable`` clients send pilots."""
        return fading.gain[0]

    def _open(
        self,
        key: Key,
        rounds: range,
        population: int,
        memory: Memory,
        clients: Sequence[int],
        d: int,
        *,
        stream: str = MAIN_STREAM,
        separate: bool = False,
        capture: bool = False,
        weights: Any = None,
        damping: Sequence[float] | None = None,
        sounds_everyone: bool | None = None,
        **place: Any,
    ) -> Uplink:
        """Open an uplink as `open` does, but for a batch of ``rounds``.

        ``place`` holds further fields of the `Slot`. Each client's ``damping`` multiplies its share
        of the mean, and is not normalised.
        """
        ids, is_main = tuple(int(client) for client in clients), stream == MAIN_STREAM
        check_round(ids, d, rounds[0], population)
        if sounds_everyone is None:
            sounds_everyone = self.chosen_scheduler.sounds_everyone(len(ids), population)
        slot = Slot(
            *(key, rounds, ids, population, d, stream, mean_weights(weights, len(ids), damping)),
            capture=capture,
            separate=separate,
            error_feedback=is_main and self._feeds_back,
            sounds_everyone=is_main and sounds_everyone,
            chosen_by_channel=sounds_everyone,
            **place,
        )
        self._refuse_what_it_cannot_give(slot)
        transmission = self.transport(slot)(slot, memory)
        return Uplink(transmission, memory, self.bandwidth_hz, self.link_budget.watts)

    def _schedule(
        self,
        key: Key,
        round: int,
        clients: Sequence[int],
        population: int,
        count: int | None,
        d: int,
        memory: Memory,
        setting: Setting = PLAIN,
    ) -> Schedule:
        shared, places = key.child("schedule", round), len(clients) if count is None else count
        shared = shared.child(setting.receiver) if setting.receiver else shared
        grid = replace(self.grid(round, population), time=setting.time)
        feedback, joules = self._feeds_back, self._joules(d, places, key, grid)
        this = Round(round, shared, tuple(clients), population, places, d, feedback, joules)
        channels = (
            partial(Fading, self.link_budget.propagation, key, grid=grid),
            self.sounded_gains,
        )
        return Schedule(
            self.chosen_scheduler, this, *channels, memory, setting, takes_everyone=count is None
        )

    def _round_of(self, slot: Slot) -> Round:
        """Build the `Round` that describes ``slot`` to a plug-in.

        The plug-in's stage fills in each round's index and key.
        """
        first, count, population = slot.rounds[0], len(slot.senders), slot.population
        joules = self._joules(slot.size, count, slot.key, self.grid_of(slot))
        place = first, slot.key, slot.senders, population, count
        return Round(*place, slot.size, slot.error_feedback, joules)

    def _joules(self, d: int, senders: int, key: Key, grid: Grid) -> float:
        uses = self.payload_uses(self.compressed_size(d), senders, key, grid) if d else 0.0
        return uses * self.link_budget.watts / self.bandwidth_hz

    def _checked_call(
        self,
        given: Aggregation,
        round: int,
        population: int | None,
        count: int | None,
        state: LinkState,
    ) -> tuple[int, int]:
        """Check a call of `aggregate`, and return its population and count, defaults filled in."""
        refuse_without_data(self.attack)
        ids, available = given.ids, len(given.taking_part)
        population = (state.population or max(ids) + 1) if population is None else population
        _check_population(state, population, max(ids))
        check_round(ids, given.rows.shape[1], round, population)
        if count is not None and not 1 <= count <= len(ids):
            raise InputError(f"count: must be from 1 to the {len(ids)} rows, got {count}")
        if self.has_state and state.round > round:
            raise InputError(
                f"round: this state follows round {state.round - 1}; advance round past it"
            )
        given.refuse_what_is_not_finite()
        return population, min(count or available, available)

    def _time_after(self, state: LinkState, time: float | None) -> float | None:
        if time is None and state.time is not None and self.channel.varies:
            raise InputError(f"time: this state follows {state.time:g} s; give every round a time")
        self.check_clock(time is not None)
        return clock.checked_time(time, state.time)

    def _state_for(self, round: int, state: LinkState | None, *, is_needed: bool) -> LinkState:
        if state is None and round > 0 and is_needed:
            without = "; or set link.error_feedback = false" if self._feeds_back else ""
            raise InputError(
                "state: this link remembers earlier rounds; pass state=reception.state from the "
                f"last round, or link.start() to begin afresh{without}"
            )
        if not isinstance(state, LinkState | None):
            raise InputError(f"state: expected a reception.state, got a {type(state).__name__}")
        return state or LinkState()

    def _refuse_what_it_cannot_give(self, slot: Slot) -> None:
        if slot.separate and not self.separable:
            raise InputError(
                f"link.scheme: {self.scheme} delivers only the sum of the uploads; "
                "use ideal or digital to receive each one"
            )
        if slot.capture and not self.makes_samples:
            raise InputError(
                "capture: this link makes no samples; "
                'use an over-the-air scheme with link.fidelity = "waveform"'
            )
        if self.groups and (slot.capture or slot.separate):
            problem = (
                "each group has its own waveform, so there is no single one to capture or export"
            )
            problem = (
                problem
                if slot.capture
                else "the groups combine the uploads, but each upload is needed separately"
            )
            raise InputError(f"link.groups: {problem}; remove the groups")
        if slot.weights is not None:
            check_weighable(self)


def _check_population(state: LinkState, population: int, largest_id: int) -> None:
    if state.population not in (None, population) or largest_id >= (state.population or math.inf):
        raise InputError(
            f"population: this state is of {state.population} clients, and this call has others; "
            "pass the total number of clients as population= from the first round on"
        )
