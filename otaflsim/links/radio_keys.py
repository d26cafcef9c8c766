"""The keys that describe an over-the-air radio, whatever its scheme."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from otaflsim.channels.base import Grid
from otaflsim.channels.surface import Surface
from otaflsim.core.defaults import changed_keys
from otaflsim.core.settings import BadKey, Table, nothing_if_off
from otaflsim.links.estimators import Estimator
from otaflsim.links.estimators.gaussian_error import GaussianError
from otaflsim.links.estimators.pilots import PilotEstimator, Pilots
from otaflsim.links.front_end_tables import Receiver, Transmitter
from otaflsim.links.hardware import Hardware
from otaflsim.links.impairments import Impairments
from otaflsim.links.neighbours import Neighbours
from otaflsim.links.noisy import NoisyLink
from otaflsim.links.privacy import Privacy
from otaflsim.links.scaling import Scaling
from otaflsim.waveforms import BANKS, Bank

_LEAST_SAMPLES_PER_BIN = 3  # below it, an amplifier's fifth-order products fold into the band
_FULLEST = 0.92  # of the band, for pilots to learn a delay: a guard of 0.1, once it is rounded


class RadioKeys(NoisyLink):
    """The settings of a `Scheme`, and the parts that they stand for."""

    fidelity: Literal["waveform", "symbol"] = "waveform"
    """Simulate oversampled signals, or stay on the bins."""
    waveform: Annotated[Bank, BeforeValidator(BANKS.build)] = Field(
        default_factory=lambda: BANKS.build({})
    )
    """The bank of orthonormal waveforms."""
    impairments: Annotated[Impairments, BeforeValidator(nothing_if_off)] = Field(
        default_factory=Impairments
    )
    """What the radios get wrong."""
    median_clip: float | None = Field(None, gt=0)
    """The server limits each entry of the estimate to within this of the entries' median."""
    privacy: Privacy | None = None
    """Clip the uploads, and account for the privacy that the noise gives. An empty table
    switches it on, and ``false`` off."""
    scaling: Scaling = "largest"
    """The rms per entry that uses the whole power budget: each round's largest, the first round's
    largest, or this number. A client above it is scaled down to its budget."""
    pilots: Pilots | None = None
    """Estimate the channels from pilots, instead of knowing them."""
    interleave: bool = False
    """Shuffle the entries and their signs, alike in all clients and anew in each round."""
    packing: Literal["complex", "real"] = "complex"
    """Two entries on each waveform; or one, as eq. 9 is printed, in twice the time."""
    transmitter: Transmitter = None
    """Each client's front ends."""
    receiver: Receiver = None
    """The server's front ends."""
    ris: Surface | None = None
    """A reconfigurable surface. The key that sets the noise then describes the direct path."""
    neighbours: Neighbours | None = None
    """Other cells that send at the same time. They need a ``cell``."""

    def grid(self, round: int = 0, population: int = 1) -> Grid:
        frame = self.waveform.frame()
        return replace(super().grid(round, population), occupied=frame.bins / frame.size)

    def cautions(self) -> Iterator[str]:
        yield from super().cautions()
        usual = type(self.waveform).model_fields["oversampling"].default
        if self.fidelity == "symbol" and self.waveform.oversampling != usual:
            yield (
                "link.waveform.oversampling: symbol fidelity makes no samples, so it has no "
                'effect; remove it, or set link.fidelity = "waveform"'
            )
        hardware = self.radio_hardware
        if hardware.nonlinear and self.interleave is False:
            yield (
                f"link.{hardware.nonlinear[0]}: is not linear, and uploads that are sent in order "
                "have far higher peaks than noise has; set link.interleave = true"
            )
        if self.pilots and self.impairments.timing and self.grid().occupied > _FULLEST:
            yield (
                "link.impairments.timing: pilots estimate taps, which cannot follow a fractional "
                "delay at the very edges of the band; set link.waveform.guard to 0.1 or more"
            )
        if self.ris and self.chosen_scheduler.reads_channels:
            yield (
                "link.scheduling: sees only the direct paths, as the surface is set for those "
                "whom it picks; where those paths are weak, choose a scheduler that reads none"
            )
        is_coarse = self.waveform.oversampling < _LEAST_SAMPLES_PER_BIN * self.grid().occupied
        if is_coarse and not all(stage.linear for stage in hardware.transmitter.values()):
            yield (
                "link.waveform.oversampling: is too low for an amplifier, whose distortion folds "
                "back into the band; raise it to 4"
            )

    def to_table(self) -> Table:
        table = super().to_table()
        if self.waveform.standard_numerology:
            del table["bandwidth_hz"]  # so that another channel width can be set on this table
        return table

    @property
    def makes_samples(self) -> bool:
        return self.fidelity == "waveform"

    @property
    def uplink_has_state(self) -> bool:
        return super().uplink_has_state or self.scaling == "first-round"

    @property
    def radio_hardware(self) -> Hardware:
        tables = (getattr(self, side) or {} for side in ("transmitter", "receiver"))
        return Hardware(self.impairments, *tables)

    @property
    def estimator_in_force(self) -> Estimator:
        impairments = self.impairments
        if pilots := self.pilots:
            factor = self.waveform.oversampling if self.radio_hardware.needing_samples else 1
            return PilotEstimator(pilots, impairments.timing, factor)
        return GaussianError(impairments.csi_error) if impairments.csi_error else Estimator()

    @property
    def departures_from_ideal(self) -> dict[str, list[str]]:
        """For each part of the radio, the settings that make it less than ideal."""
        impaired, hardware = changed_keys(self.impairments), self.radio_hardware

        def among(*keys: str) -> list[str]:
            return [key for key in keys if key in impaired]

        drifting = ["phase noise"] * bool(hardware.oscillators)
        sent = [f"{pilots.estimator} pilots"] if (pilots := self.pilots) else []
        return {
            "channel knowledge": sent + among("csi_error") + ["Doppler"] * self.channel.varies,
            "synchronisation": among("timing", "cfo", "phase") + drifting,
            "hardware": [*among("clip_db"), *hardware.transmitter, *hardware.receiver],
        }

    @property
    def sample_effect(self) -> str | None:
        """The key of an effect that is no gain per bin, and so needs each client's samples."""
        keys = self.radio_hardware.needing_samples
        return keys[0] if keys else "channel" if self.channel.varies else None

    @property
    def fixes_scale(self) -> bool:
        return self.scaling not in (None, "largest")

    @property
    def _limits_control(self) -> bool:
        return super()._limits_control or bool(self.pilots)

    @model_validator(mode="after")
    def _follow_the_numerology(self) -> Self:
        if standard := self.waveform.standard_numerology:
            hertz = standard.bandwidth_hz
            if "bandwidth_hz" in self.model_fields_set and self.bandwidth_hz != hertz:
                problem = f"{self.waveform.name} sets it to {hertz:.0f}, its FFT size × its spacing"
                raise BadKey("bandwidth_hz", f"{problem}; remove it, or give that")
            vars(self)["bandwidth_hz"] = hertz
        return self

    @model_validator(mode="after")
    def _check_surroundings(self) -> Self:
        surface, neighbours = self.ris, self.neighbours
        if surface:
            surface.check(self.channel, self.budget_in_force.cell)
        if neighbours:
            neighbours.check(self.budget_in_force)
        if surface and neighbours:
            problem = "their paths through a surface are not modelled"
            raise BadKey("neighbours", f"{problem}; remove them, or link.ris")
        return self

    @model_validator(mode="after")
    def _refuse_what_is_not_modelled(self) -> Self:
        effect = self.sample_effect
        what = "Doppler within a round" if effect == "channel" else "it"
        if self.fidelity == "symbol" and (effect or self.impairments.interference):
            raise BadKey(
                effect or "impairments.interference",
                f'symbol fidelity cannot model {what}; set link.fidelity = "waveform"',
            )
        if self.impairments.csi_error and self.pilots:
            raise BadKey("pilots", "it and impairments.csi_error both set the estimate; keep one")
        if self.privacy:
            scheduler = self.chosen_scheduler
            if effect:
                raise BadKey(
                    effect, f"the privacy bound does not hold with {what}; drop one of them"
                )
            if self.chosen_attack:
                problem = "attackers overhear the honest uploads, which the privacy bound does not"
                raise BadKey("attack", f"{problem} cover; drop one of them")
            if self.fixes_scale:
                raise BadKey(
                    "scaling", "privacy.clip_norm sets the scale already; drop one of them"
                )
            if scheduler.reads_reports or not scheduler.stateless:
                problem = "it sees the uploads' norms or energies, which the privacy bound does not"
                raise BadKey("scheduling", f"{problem} cover; choose another")
        return self
