"""The base of the digital and over-the-air links, with their waveform, fading, pilots and noise."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from otaflsim.channels import client_arrays
from otaflsim.channels.base import Grid
from otaflsim.channels.surface import Cascade, Surface
from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.lazy import torch
from otaflsim.core.settings import BadKey, Table
from otaflsim.links import assumptions
from otaflsim.links.costs import Charge, Control, Knowledge
from otaflsim.links.link import Link
from otaflsim.links.open_round import Signalling
from otaflsim.links.radio.estimators import Estimate, Estimator
from otaflsim.links.radio.estimators.pilots import PilotEstimator, Pilots
from otaflsim.links.radio.fading import Fading
from otaflsim.links.radio.hardware import Hardware
from otaflsim.links.radio.impairments import Impairments
from otaflsim.links.radio.neighbours import Neighbours
from otaflsim.links.radio.noise import Decibels, Noise, NoiseLevel, RelativeNoise
from otaflsim.links.radio.radio import Radio
from otaflsim.links.radio.reflection import Reflection
from otaflsim.links.transport import Slot
from otaflsim.waveforms import BANKS, Bank


class RadioLink(Link):
    """A link that sends over a simulated radio, and assembles a `Radio` for each slot.

    Its ``snr_db`` is None if another key sets the noise.
    """

    snr_db: Decibels = 20.0
    """The SNR in dB: the mean received power over the noise power per channel use, for a client
    that sends at its power budget."""
    waveform: Annotated[Bank, BeforeValidator(BANKS.build)] = Field(
        default_factory=lambda: BANKS.build({})
    )
    """The set of orthonormal waveforms that carries the symbols, such as OFDM. ``digital`` forms no
    samples, but its airtime includes the waveform's prefix, guard bands and roll-off."""
    pilots: Pilots | None = None
    """The pilots from which the channels are estimated. Without this table no pilots are simulated,
    and the channels are known exactly, apart from any ``impairments.csi_error``."""
    ris: Surface | None = None
    """A reconfigurable intelligent surface (RIS). With one, the key that sets the noise, such as
    ``snr_db``, refers to the direct path alone."""
    neighbours: Neighbours | None = None
    """Neighbouring cells whose clients send at the same time, and so interfere. They need a
    ``cell``."""
    csi_age_seconds: float | None = Field(None, ge=0, le=1e3)
    """The time in seconds from the last pilot to the start of the payload, during which the channel
    keeps changing. It needs a channel with a speed. The default is 0."""
    client_antennas: int = Field(1, ge=1, le=64)
    """The number of antennas at each client. They share the client's power budget, and form a beam
    from the channel estimate. Each antenna sends its own pilot."""

    def radio(self, slot: Slot) -> Radio:
        """Assemble the channel, noise, hardware and interferers of ``slot``."""
        radio = self.cell_radio(slot)
        if self.neighbours:
            return self.neighbours.added_to(radio, self.link_budget, self._reflection)
        return radio

    def cell_radio(self, slot: Slot) -> Radio:
        """Assemble the radio of one cell, without its neighbours."""
        radio, reflection = self._direct_radio(slot), self._reflection
        return reflection.added_to(radio) if reflection else radio

    # The digital and the over-the-air links override the members below.

    @property
    def server_antennas(self) -> int:
        return 1

    @property
    def array_gain(self) -> float:
        """The mean SNR of a client that uses all antennas, over that of one antenna pair."""
        if self.client_antennas == 1:
            return self.server_antennas
        return self.server_antennas * client_arrays.array_gain(self.channel, self.grid()).power

    @property
    def knows(self) -> Knowledge:
        return "each"

    @property
    def antenna_noise(self) -> NoiseLevel:
        return RelativeNoise(self.snr_db)

    @property
    def hardware(self) -> Hardware:
        return Hardware(Impairments(), {}, {})

    @property
    def estimator(self) -> Estimator:
        return PilotEstimator(self.pilots, 0.0, 1) if self.pilots else Estimator()

    @property
    def short_prefix_problem(self) -> str | None:
        """The end of the error message for a prefix that is too short, with the remedy.

        It is None if this link can simulate the interference between blocks.
        """
        return None

    @property
    def is_tdma(self) -> bool:
        """Whether one client sends at a time."""
        return False

    @property
    def estimate_age(self) -> float | None:
        """The age of the channel estimate when the payload starts, in seconds after the last pilot.

        It is None if the receiver tracks the channel.
        """
        return self.csi_age_seconds or 0.0

    def surface_phases(self, paths: Cascade) -> torch.Tensor | None:
        return None

    @property
    def bank(self) -> Bank:
        """``waveform``, with the defaults that depend on the rest of the link."""
        return self.waveform

    def grid(self, round: int = 0, population: int = 1) -> Grid:
        frame = self.bank.frame()
        occupied = frame.bins / frame.size
        place = self.bandwidth_hz, self.server_antennas, population, round
        return Grid(*place, occupied=occupied, client_antennas=self.client_antennas)

    def population_snr_db(self, key: Key, grid: Grid) -> float | None:
        """Return the SNR in dB at the population's mean gain, or None under ``sigma_g``."""
        return self.link_budget.mean_snr_db(self.snr_db, key, grid)

    def check_clock(self, has_clock: bool) -> None:
        super().check_clock(has_clock)
        if has_clock and self.ris and self.link_budget.propagation.metres_moved(Grid(time=1.0)):
            raise InputError(
                "link.ris: the surface's mean gain is measured for clients that stay in place, "
                "and these clients move through the cell; place them with link.cell.distances_m"
            )

    def signalling_costs(
        self, key: Key, round: int, population: int, time: float | None
    ) -> Signalling:
        slot = Slot(key, range(round, round + 1), (0,), population, 1, time=time)
        budget, grid, radio = self.link_budget, self.grid_of(slot), self._direct_radio(slot)

        def reports(clients: Sequence[int]) -> Charge:
            fading = Fading(budget.propagation, key, clients, grid)
            return radio.control.side_values(fading.taps.mean_power, 1)

        pilot = radio.estimator.pilot_length(radio.sounding)
        return Signalling(pilot, reports, self.bandwidth_hz, budget.watts)

    def sounded_gains(self, fading: Fading, reachable: int) -> torch.Tensor:
        place = fading.key, fading.rounds, tuple(fading.clients), fading.grid.population
        slot = Slot(*place, 1, reachable=reachable, time=fading.grid.time)
        return fading.gain_of(self.sounded(slot).gains)[0]

    def sounded(self, slot: Slot) -> Estimate:
        """Return the channel estimates from which the scheduler chose the senders of ``slot``."""
        time = slot.time if slot.chosen_at is None else slot.chosen_at
        slot = replace(slot, sounds_everyone=True, time=time, chosen_at=None)
        # Optimised phases are set for those who are chosen, so only the direct paths are known.
        is_reflected = self.ris and self.ris.phases == "random"
        radio = self.cell_radio(slot) if is_reflected else self._direct_radio(slot)
        [estimate] = radio.estimator.estimates(radio.sounding, [0])
        return estimate

    def describe_channel(self, snr_db: float, noise_key: str = "") -> str:
        """Describe the channel and its surroundings, for `stated_assumptions`."""
        text = assumptions.of_channel(self.link_budget, snr_db, noise_key)
        text += ", with interference" if self.hardware.impairments.interference else ""
        if self.client_antennas > 1:
            text += f", with {self.client_antennas} antennas at each client"
        if surface := self.ris:
            text += f", with a surface of {surface.elements} elements, {surface.phases} phases"
        if neighbours := self.neighbours:
            text += f", before the interference of {neighbours.cells} cells"
        return text

    def values_in_a_round(self, senders: int, d: int, population: int) -> int:
        is_flat = self.channel.flat and not self.hardware.impairments.timing
        bins = 1 if is_flat else self.bank.frame().bins
        pilot = self.pilots.uses * (1 if is_flat else 64) if self.pilots else 0
        pairs = self.server_antennas * self.client_antennas
        paths = pairs * (bins + pilot) + (self.ris.elements if self.ris else 0)
        # Each is a complex double, of which a few are alive at once.
        return super().values_in_a_round(senders, d, population) + 4 * senders * paths

    def cautions(self) -> Iterator[str]:
        yield from super().cautions()
        if self.ris and self.ris.phases == "optimised" and self.chosen_scheduler.reads_channels:
            yield (
                "link.scheduling: the scheduler sees only the direct paths, because the surface "
                "is set after it has chosen; if those paths are weak, choose a scheduler that "
                "reads no channels"
            )

    def to_table(self) -> Table:
        table = super().to_table()
        if self.snr_db is None:
            del table["snr_db"]
        if self.waveform.standard_numerology:
            del table["bandwidth_hz"]  # so that another channel width can be set on this table
        return table

    def _direct_radio(self, slot: Slot) -> Radio:
        budget, grid = self.link_budget, self.grid_of(slot)
        snr_db, hardware = self.population_snr_db(slot.key, grid), self.hardware
        level = self.antenna_noise if snr_db is None else RelativeNoise(snr_db)
        # With true powers or real pilots, exact values go no faster than a client's SNR allows.
        control = Control(snr_db if budget.power or self.pilots else None, grid.occupied)
        return Radio(
            slot,
            self.bank,
            Fading(budget.propagation, slot.key, slot.senders, grid, len(slot.rounds)),
            Noise(level, hardware.impairments.interference),
            hardware,
            self.estimator,
            self.knows,
            control,
            self.short_prefix_problem,
            self.estimate_age,
        )

    @property
    def _reflection(self) -> Reflection | None:
        if not self.ris:
            return None
        chooser = (type(self.table_holders()[-1]), repr(self)), self.surface_phases
        return Reflection(self.ris, self.link_budget, self.estimator, *chooser, self.is_tdma)

    def _replace_snr(self, key: str) -> None:
        """Let ``key`` set the noise in place of the default ``snr_db``."""
        if "snr_db" in self.model_fields_set and self.snr_db is not None:
            raise BadKey(key, f"{key} and snr_db both set the noise; keep one of them")
        vars(self)["snr_db"] = None

    @model_validator(mode="after")
    def _let_power_replace_snr(self) -> Self:
        if self.power:
            self._replace_snr("power")
        return self

    @model_validator(mode="after")
    def _check_surroundings(self) -> Self:
        if self.ris:
            self.ris.check(self.channel, self.link_budget.cell)
        if self.neighbours:
            self.neighbours.check(self.link_budget)
        if self.cell and self.server_antennas % self.cell.points:
            problem = f"{self.cell.points} cannot share {self.server_antennas} antennas equally"
            remedy = (
                "set link.antennas to a multiple of that, under a multi-antenna scheme such as mmse"
            )
            raise BadKey("cell.access_points", f"{problem}; {remedy}")
        return self

    @model_validator(mode="after")
    def _check_client_antennas(self) -> Self:
        if self.client_antennas == 1:
            return self
        if self.knows != "each":
            problem = "a beam needs the client's own channel, which this scheme does not estimate"
            raise BadKey(
                "client_antennas", f"{problem}; remove the key, or use a scheme such as inversion"
            )
        if self.ris:
            problem = "a surface's paths and phases are modelled for one antenna at each client"
            raise BadKey("client_antennas", f"{problem}; remove either this key or link.ris")
        client_arrays.check(self.channel)
        return self

    @model_validator(mode="after")
    def _check_age(self) -> Self:
        if self.csi_age_seconds and not self.channel.varies:
            problem = "an estimate ages only if the channel moves"
            raise BadKey("csi_age_seconds", f"{problem}; set link.channel.speed_mps, or remove it")
        if self.csi_age_seconds and self.ris:
            problem = "a surface's reflection stands still within a round, and would not age"
            raise BadKey("csi_age_seconds", f"{problem}; remove either this key or link.ris")
        return self

    @model_validator(mode="after")
    def _follow_the_numerology(self) -> Self:
        if standard := self.waveform.standard_numerology:
            hertz = standard.bandwidth_hz
            if "bandwidth_hz" in self.model_fields_set and self.bandwidth_hz != hertz:
                problem = f"{self.waveform.name} sets it to {hertz:.0f}, its FFT size × its spacing"
                raise BadKey("bandwidth_hz", f"{problem}; remove the key, or give that value")
            vars(self)["bandwidth_hz"] = hertz
        return self
