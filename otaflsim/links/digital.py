"""The conventional digital uplink, in which each client quantises its upload and sends it alone."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from otaflsim.channels.base import Grid
from otaflsim.core.errors import InputError, warn
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.settings import BadKey, Table
from otaflsim.core.transfer import to_device_of
from otaflsim.links import assumptions, clock, costs
from otaflsim.links.batch import ByClient, Rows, RunningSum, cache_sized_parts, take
from otaflsim.links.codes.base import Packets
from otaflsim.links.codes.capacity import AtCapacity
from otaflsim.links.codes.nr import NrPackets, mcs_table
from otaflsim.links.common_keys import unused_mu_h
from otaflsim.links.compressors.base import Sparsifier
from otaflsim.links.messages import Messages
from otaflsim.links.quantisers import QUANTISERS, Quantiser
from otaflsim.links.radio import best_beam
from otaflsim.links.radio.radio import Radio, on_bins
from otaflsim.links.radio_link import RadioLink
from otaflsim.links.schemes.inversion import above
from otaflsim.links.state import Memory
from otaflsim.links.transport import (
    MAIN_STREAM,
    BatchReception,
    Extras,
    Slot,
    Transmission,
    Transport,
)
from otaflsim.theory import digital as theory

_USUAL_BITS, _USUAL_TRIES, _USUAL_THRESHOLD = 8, 4, 0.1


class Digital(RadioLink):
    """Clients send quantised uploads on orthogonal resources, modelled by their rates and outage.

    A client has the same power budget as under the over-the-air schemes. The estimate is the mean
    of the uploads that arrive, or zero if none does.
    """

    separable: ClassVar[bool] = True

    bits: int = Field(_USUAL_BITS, ge=1, le=32)
    """The number of bits per value. With ``slot_uses`` it is the upper limit. The ``sign``
    quantiser always uses 1."""
    rate: float | None = Field(None, gt=0, le=100)
    """A fixed rate in bits per channel use. A client whose channel cannot support it is in outage.
    By default, each client sends as fast as its channel allows."""
    threshold: float | None = Field(None, ge=0, le=10)
    """A client whose |H|² is below this fraction of its own mean stays silent, and is in outage.
    The default is 0.1, which keeps the mean airtime finite. It is 0 if ``rate`` or ``slot_uses``
    already bounds the airtime."""
    ber: float | None = Field(None, gt=0, lt=0.04)
    """The target bit error rate of uncoded QAM. It lowers the rate through an SNR gap, and the bit
    errors themselves are not simulated. By default, the codes reach capacity."""
    access: Literal["tdma", "ofdma", "fdma"] = "tdma"
    """The multiple-access method. Under ``tdma`` the clients use the whole band in turn. Under
    ``ofdma`` and ``fdma`` the N clients get equal shares of the band, and the round waits for the
    slowest. A client sends on its share with 1/N of its power under ``ofdma``, and with all of it
    under ``fdma``."""
    coding: Literal["capacity", "nr"] = "capacity"
    """The channel code. ``capacity`` assumes ideal codes. ``nr`` models 5G NR's codes, with
    adaptive modulation and coding and with retransmissions."""
    max_tries: Annotated[int, Field(ge=1, le=64)] = _USUAL_TRIES
    """The number of times that a code block may be sent before its packet is given up. It needs
    ``coding = "nr"``."""
    antennas: Annotated[int, Field(ge=1, le=1024)] = 1
    """The number of antennas at the server. The server combines them to maximise the SNR of each
    client in turn."""
    quantiser: Annotated[Quantiser, BeforeValidator(QUANTISERS.build)] = Field(
        default_factory=lambda: QUANTISERS.build({})
    )
    """The quantiser, with which a client turns its values into bits. If ``slot_uses`` makes the
    clients choose their bits per value, the default is ``eden``."""
    slot_uses: int | None = Field(None, ge=1, le=10**12)
    """A fixed number of channel uses for a round's uploads, which the senders share equally. Under
    the compressors ``top-k`` and ``d-dsgd``, each client sends as many entries as its share can
    carry. Otherwise it sends as many bits per value as fit. By default the messages have a fixed
    size, and take as long as they need."""

    def physical_layer(self, slot: Slot) -> Transport:
        return partial(_Uploads, self)

    @property
    def server_antennas(self) -> int:
        return self.antennas

    @property
    def is_tdma(self) -> bool:
        return self.access == "tdma"

    @property
    def short_prefix_problem(self) -> str | None:
        problem = ", and a rate model has no interference between blocks; lengthen it"
        return None if self.bank.standard_numerology else problem

    @property
    def estimate_age(self) -> None:
        return None

    def check_clock(self, has_clock: bool) -> None:
        super().check_clock(has_clock)
        if self.channel.varies and not has_clock:
            raise InputError(
                "link.channel: a rate model has no Doppler within a round, so a speed acts only "
                f"between rounds; drop the speed, or {clock.REMEDY}"
            )

    def least_gain(self, stream: str = MAIN_STREAM) -> float:
        """Return the ``threshold`` that applies to ``stream``, with its default resolved."""
        usual = 0.0 if self.rate or self.has_slot(stream) else _USUAL_THRESHOLD
        return usual if self.threshold is None else self.threshold

    def has_slot(self, stream: str) -> bool:
        """Return whether the messages of ``stream`` are fitted to ``slot_uses``.

        Only the main stream is fitted. Other streams are sent whole.
        """
        return self.slot_uses is not None and stream == MAIN_STREAM

    def packets(self, snr: torch.Tensor, slot: Slot, sending: torch.Tensor, bits: int) -> Packets:
        """Simulate a packet of ``bits`` from each client in the mask ``sending`` [batch, N]."""
        usable = snr[sending] / self._snr_gap
        if not (self._is_coded and len(usable)):
            return AtCapacity(usable, bits, self.rate)
        key, places = slot.draws("blocks").key, sending.nonzero().tolist()
        keys = [key.child(slot.rounds[member], slot.senders[row]) for member, row in places]
        return NrPackets(usable, bits, self.max_tries, keys)

    def power_boost(self, senders: Any) -> Any:
        """Return a client's power per channel use, relative to that over the whole band."""
        return senders if self.access == "fdma" else 1

    def values_in_a_round(self, senders: int, d: int, population: int) -> int:
        return super().values_in_a_round(senders, d, population) + 2 * senders * d

    def payload_uses(self, size: int, senders: int, key: Key, grid: Grid) -> float:
        uses = self.quantiser.message_bits(size, self.bits) / self.usual_rate(senders, key, grid)
        uses = self.slot_uses / senders if self.slot_uses else uses
        return self.power_boost(senders) * uses / grid.occupied

    def usual_rate(self, senders: int, key: Key, grid: Grid) -> float:
        """Return a client's bits per channel use at the mean gain, if ``senders`` clients send."""
        snr = self._usable_snr(key, grid) * self.array_gain * self.power_boost(senders)
        if self._is_coded:
            [row], _ = mcs_table().choose(np.full((1, 1), snr))
            return float(mcs_table().efficiency[row])
        return self.rate or math.log1p(snr) / math.log(2)

    def uplink_assumptions(self, snr_db: float) -> str:
        departures: dict[str, list[str]] = {
            "codes": ["nr"] * self._is_coded + ["uncoded QAM"] * bool(self.ber),
            "channel knowledge": [f"{self.pilots.estimator} pilots"] if self.pilots else [],
            "synchronisation": [],
            "hardware": [],
        }
        return f"{self.describe_channel(snr_db)}; {assumptions.of_radio(departures)}"

    def cautions(self) -> Iterator[str]:
        yield from super().cautions()
        if self.channel.is_scaled:
            yield unused_mu_h(self.scheme)
        if self.pilots and self.pilots.every:
            yield (
                "link.pilots.every: digital sounds once in a round, because its channel is "
                "constant within a round, so this key has no effect; remove it"
            )

    @property
    def loses_packets(self) -> bool:
        """Whether a client can be in outage."""
        return bool(self.rate or self.slot_uses or self._is_coded or self.least_gain())

    @property
    def drops_values(self) -> bool:
        return self.loses_packets or (self._feeds_back and self.quantiser.remembered)

    @property
    def _feeds_back(self) -> bool:
        is_cut = self.slot_uses and isinstance(self.compressor, Sparsifier)
        is_biased = is_cut or (self.quantiser.is_biased and self.quantiser.remembered)
        return True if is_biased and self.error_feedback is None else super()._feeds_back

    def to_table(self) -> Table:
        table = super().to_table()
        if len(self.quantiser.widths) == 1:
            del table["bits"]  # so that another quantiser can be set on this table
        return table

    def expected_mse(self, updates: np.ndarray) -> float | None:
        outage = self._outage(len(updates)) if self.loses_packets else 0.0
        each = (self.quantiser.moments(row, self.bits) for row in updates)
        moments = [own for own in each if own is not None]
        if outage is None or len(moments) < len(updates):
            return None
        return theory.digital_mse(updates, moments, outage)

    def _outage(self, clients: int) -> float | None:
        """Return the probability that a packet is lost, or None if no closed form is known."""
        grid, channel = self.grid(population=clients), self.channel
        if self._is_coded or self.link_budget.is_set or not channel.flat or channel.path_loss:
            return None
        if self.pilots or self.ris or self.slot_uses:
            return None
        moments, threshold = channel.moments(Key(0), grid), self.least_gain()
        if self.rate is None and math.isclose(moments.mean**2, moments.power):
            return float(threshold > 1)
        if self.rate and min(grid.antennas, grid.client_antennas) > 1:
            return None
        if self.rate is None and grid.pairs == 1 and (law := channel.distribution()):
            return float(law.cdf(math.sqrt(threshold * moments.power)))
        if not moments.is_rayleigh or (self.rate and threshold and self.access == "fdma"):
            return None
        snr = self._usable_snr(Key(0), grid) * self.power_boost(clients)
        least = math.log2(1 + snr * grid.pairs * threshold)
        return theory.rayleigh_outage(max(self.rate or 0, least), snr, grid.pairs)

    @property
    def _snr_gap(self) -> float:
        return 1 if self.ber is None else theory.snr_gap(self.ber)

    @property
    def _is_coded(self) -> bool:
        return self.coding == "nr"

    def _usable_snr(self, key: Key, grid: Grid) -> float:
        snr_db = self.population_snr_db(key, grid)
        assert snr_db is not None
        return 10 ** (snr_db / 10) / self._snr_gap

    @model_validator(mode="after")
    def _refuse_what_is_not_modelled(self) -> Self:
        if self.csi_age_seconds:
            problem = (
                "a digital packet carries its own pilots, and no client precodes from a channel "
                "estimate"
            )
            raise BadKey("csi_age_seconds", f"{problem}; remove it, or use an over-the-air scheme")
        for key in ("rate", "ber"):
            if self._is_coded and getattr(self, key) is not None:
                raise BadKey(
                    key,
                    'coding = "nr" chooses its own modulation and rate; remove this key, or '
                    "link.coding",
                )
        if not self._is_coded and self.max_tries != _USUAL_TRIES:
            raise BadKey("max_tries", 'has no effect without coding = "nr"; set that too')
        if self._is_coded and self.slot_uses:
            problem = (
                'under coding = "nr" a block is sent until it arrives, so a packet cannot be '
                "fitted to a fixed slot"
            )
            raise BadKey("slot_uses", f"{problem}; remove this key, or link.coding")
        return self

    @model_validator(mode="after")
    def _resolve_bits_and_quantiser(self) -> Self:
        # A client with a weak channel falls to one bit, where `uniform` is worse than silence.
        chooses_bits = self.slot_uses and not isinstance(self.compressor, Sparsifier)
        if chooses_bits and "quantiser" not in self.model_fields_set:
            vars(self)["quantiser"] = QUANTISERS.build("eden")
        name, widths = self.quantiser.name, self.quantiser.widths
        if self.compressor and self.compressor.is_exact:
            changed = {"quantiser": name != "uniform", "bits": self.bits != _USUAL_BITS}
            for key in filter(changed.get, changed):
                problem = f"{self.compressor.name} sends its values in 32 bits, without a quantiser"
                raise BadKey(key, f"{problem}; remove it, or use top-k")
        if "bits" not in self.model_fields_set:
            vars(self)["bits"] = min(widths, key=lambda bits: abs(bits - self.bits))
        if self.bits not in widths:
            taken = f"from {widths[0]} to {widths[-1]}" if len(widths) > 1 else f"only {widths[0]}"
            remedy = "change or remove it, or choose another link.quantiser"
            raise BadKey("bits", f"{name} takes {taken}, and not {self.bits}; {remedy}")
        return self


class _Uploads(Transmission):
    """A digital transmission, in which each client's packet arrives whole or not at all."""

    delivered: torch.Tensor

    def __init__(self, link: Digital, slot: Slot, memory: Memory) -> None:
        self.slot, self._link, self._radio = slot, link, link.radio(slot)
        self._sum, self._individual = RunningSum(), ByClient()
        self._messages = messages = Messages(link.quantiser, link.bits, link.compressor, slot)
        self._sending, snr, self._extras = _channel_quality(link, self._radio)
        self._length, self._fit = messages.length(messages.details[-1]), None
        has_slot = link.has_slot(slot.stream)
        self._packets = link.packets(snr, slot, self._sending, 0 if has_slot else self._length)
        self.delivered = self._sending.masked_scatter(self._sending, self._packets.arrives)
        self._latest: tuple[torch.Tensor, torch.Tensor] | None = None
        if has_slot:
            assert isinstance(self._packets, AtCapacity)
            self._fit = _fit(link, slot, messages, self._sending, self._packets.rates)
            self.delivered &= self._fit.details > 0
            self.room_for = self._fit.details if messages.sparsifier else None

    def carried(self, rows: Rows, values: torch.Tensor) -> torch.Tensor:
        latest, self._latest = self._latest, None
        if not self._messages.are_remembered:
            return self._arrived(rows, values)
        return latest[1] if latest and latest[0] is values else self._decoded(rows, values)

    def add(self, rows: Rows, values: torch.Tensor) -> torch.Tensor:
        decoded = self._decoded(rows, values)
        # Error feedback asks next what was carried of the same values.
        self._latest = (values, decoded) if self._messages.are_remembered else None
        self._sum.add_rows(decoded)
        if self.slot.separate:
            self._individual.add(rows, decoded)
        return decoded

    def close(self, side_values: int) -> BatchReception:
        link, radio, sending, fit = self._link, self._radio, self._sending, self._fit
        each, senders = torch.zeros(sending.shape, dtype=torch.float64), sending.sum(1)
        # Side values are sent after a fixed slot, as they are after an over-the-air sum.
        bits = side_values * costs.SIDE_BITS + (0 if fit else self._length)
        each[sending] = self._packets.uses(bits).double()
        each = each * (fit.details > 0) if fit else each
        uses = each.sum(1) if link.is_tdma else senders * each.amax(1)
        if fit:
            uses, each = uses + fit.slot_uses, each + fit.uses
        frame = radio.frame
        block = frame.duration(frame.period) / frame.period
        energy = each * link.power_boost(senders[:, None]) * (block / frame.bins)

        if radio.fading.channel.varies and sending.any():
            lasting = each[sending].median() * (1 if link.is_tdma else senders.max())
            _warn_of_long_packets(link, float(lasting) * block / frame.symbols)

        extras: Extras = {"outage": 1 - self.delivered.double().mean(1)}
        extras |= fit.extras if fit else {}
        rounds = sending.nonzero()[:, 0].numpy()
        for name, terms in self._packets.tallies.items():
            total, count = (torch.from_numpy(np.bincount(rounds, own, len(each))) for own in terms)
            extras[name] = total / count
        return BatchReception(
            self._sum.value / to_device_of(self._sum.value, self.divisor)[:, None],
            radio.noise.level.achieved_snr_db(uses, uses),
            costs.Charge(uses, uses * (block / frame.symbols), energy) + radio.pilot_charge(),
            radio.fading.gain,
            sent=self.delivered.double(),
            extras=extras | self._extras | radio.fading.extras,
            individual=self._individual.joined() if self.slot.separate else None,
        )

    def _decoded(self, rows: Rows, values: torch.Tensor) -> torch.Tensor:
        slot, parts = self.slot, []
        for part, own in cache_sized_parts(rows, values.detach(), len(slot.rounds) * slot.size):
            draws = slot.draws("rounding").for_clients(slot.ids(part))
            details = take(self._fit.details, part) if self._fit else None
            parts.append(self._arrived(part, self._messages.decoded(own, draws, details)))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def _arrived(self, rows: Rows, values: torch.Tensor) -> torch.Tensor:
        return values * to_device_of(values, take(self.delivered, rows))[..., None]


class _FittedMessages(NamedTuple):
    """The messages that the senders have fitted to a slot."""

    slot_uses: int
    """The slot's length in channel uses, which is charged whether it is filled or not."""
    details: torch.Tensor
    """Each sender's level of detail [batch, N], as `Messages` defines it."""
    uses: torch.Tensor
    """The channel uses [batch, N] of its share in which each sender transmits."""
    extras: Extras


def _fit(
    link: Digital, slot: Slot, messages: Messages, sending: torch.Tensor, own_rates: torch.Tensor
) -> _FittedMessages:
    """Share the slot among the clients ``sending`` [batch, N], and fit their messages to it.

    ``own_rates`` holds the rates of those clients, in bits per channel use.
    """
    count = len(slot.senders)
    slot_uses = (link.slot_uses or 0) * count // slot.all_senders  # a group has its part of it
    rates = torch.zeros(sending.shape, dtype=torch.float64)
    rates[sending] = own_rates.double()
    budgets = rates * slot_uses / sending.sum(1, keepdim=True).clamp_min(1)
    details, lengths = messages.fitted(budgets)
    if not details.any():
        usual = link.usual_rate(count, slot.key, link.grid_of(slot)) * slot_uses / count
        if usual < (least := messages.length(messages.details[0])):
            warn(
                f"link.slot_uses: a client's share carries {usual:.1f} bits at the mean gain, and "
                f"the shortest message has {least} bits; lengthen the slot, or compress with top-k"
            )
    name = "kept_entries" if messages.sparsifier else "value_bits"
    chosen = details.sum(1).double() / (details > 0).sum(1)
    extras: Extras = {"budget_bits": budgets.mean(1), name: chosen}
    return _FittedMessages(slot_uses, details, torch.where(details > 0, lengths / rates, 0), extras)


def _warn_of_long_packets(link: Digital, samples: float) -> None:
    if samples / link.bandwidth_hz * link.channel.doppler_hz > 1:
        warn(
            "link.channel.speed_mps: most packets last over a Doppler cycle, but digital holds the "
            "channel still for each, which overstates outage and airtime; send fewer bits"
        )


def _channel_quality(link: Digital, radio: Radio) -> tuple[torch.Tensor, torch.Tensor, Extras]:
    """Return who is not in a deep fade [batch, N], their SINR on each bin, and any diagnostics.

    The server combines its antennas by the channel estimate. The estimate's error and the other
    cells count as Gaussian noise, as in Hassibi and Hochwald's bound (2003):
    SINR = Σ_a |E[H_a | Ĥ_a]|² / (σ² + Var[H_a | Ĥ_a] + interference).
    """
    fading, frame, true_power = radio.fading, radio.frame, radio.fading.taps.powers

    def power_on_bins(taps: torch.Tensor, first_lag: int) -> torch.Tensor:
        each = (on_bins(own, first_lag, frame).abs().square() for own in taps.unbind(2))
        return sum(each, torch.zeros(()))

    [estimate] = radio.estimator.estimates(radio.sounding, [0])
    least_gain = link.least_gain(radio.slot.stream)
    sending = above(fading.gain_of(estimate.gains), least_gain * estimate.mean_power)
    shrinkage, errors = torch.ones_like(true_power), torch.zeros_like(true_power)
    if estimate.slope is not None:
        shrinkage = estimate.regression(true_power).square()
        errors = (true_power - shrinkage * estimate.powers).clamp_min(0)
    interference = torch.zeros(())
    extras: Extras = {}
    if radio.interferers:
        # Each other cell fills the band with one client at a time, so its mean over them counts.
        cells = (power_on_bins(p.taps.gains, p.taps.first_lag) for _, p in radio.interferers)
        interference = sum(cells, torch.zeros(())).mean(1, keepdim=True) / fading.grid.pairs
        extras["interference"] = interference.mean((1, 2))
    boost = link.power_boost(sending.sum(1)[:, None, None])
    if link.client_antennas > 1:
        return sending, best_beam.sinr(radio, estimate, interference, boost), extras
    # Antennas that have one mean gain share their denominator.
    arrays, sinr = estimate.gains.tensor_split(true_power.shape[1], 2), torch.zeros(())
    for taps, kept, error in zip(arrays, shrinkage.T, errors.T, strict=True):
        signal = power_on_bins(taps, estimate.first_lag) * kept[:, None]
        disturbance = error[:, None] + interference
        sinr = sinr + boost * signal / (radio.noise.level.power + boost * disturbance)
    return sending, sinr, extras
