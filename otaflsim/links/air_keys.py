"""The config keys that every over-the-air link has, whatever its scheme."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from otaflsim.core.defaults import changed_keys
from otaflsim.core.settings import BadKey, nothing_if_off
from otaflsim.links.radio.estimators import Estimator
from otaflsim.links.radio.estimators.gaussian_error import GaussianError
from otaflsim.links.radio.estimators.pilots import PilotEstimator
from otaflsim.links.radio.front_end_tables import Receiver, Transmitter
from otaflsim.links.radio.hardware import Hardware
from otaflsim.links.radio.impairments import Impairments
from otaflsim.links.radio_link import RadioLink
from otaflsim.links.stages.privacy import Privacy
from otaflsim.links.stages.scaling import Scaling
from otaflsim.waveforms import Bank

_LEAST_SAMPLES_PER_BIN = 3  # below it, an amplifier's fifth-order products fold into the band
_GUARD = 0.1  # the fraction of the band left empty, so that pilots can estimate a fractional delay
_MAX_OCCUPANCY = 0.92  # the fraction of the band that this guard leaves, allowing for rounding


class AirKeys(RadioLink):
    """The config keys of an over-the-air link, and the checks that they are consistent.

    The subclass `AirLink` adds the scheme.
    """

    fidelity: Literal["waveform", "symbol"] = "waveform"
    """The level of the simulation. ``waveform`` simulates oversampled time-domain signals.
    ``symbol`` simulates one complex value on each bin (subcarrier), and forms no samples."""
    impairments: Annotated[Impairments, BeforeValidator(nothing_if_off)] = Field(
        default_factory=Impairments
    )
    """The imperfections of the radios, such as errors of channel estimation and of
    synchronisation."""
    median_clip: float | None = Field(None, gt=0)
    """The server clips each entry of the estimate to within this distance of the median of all the
    entries."""
    privacy: Privacy | None = None
    """Differential privacy. The clients clip their uploads, and the link accounts for the privacy
    that the noise gives. An empty table switches it on, and ``false`` switches it off."""
    scaling: Scaling = "largest"
    """The rms per entry at which an upload uses the whole power budget. ``largest`` takes the
    largest rms among each round's uploads, ``first-round`` keeps the largest of the first round,
    and a number fixes it. A client whose upload is larger scales it down to its budget. Under error
    feedback, the ``first-round`` value rises with the accumulated errors, and never falls."""
    interleave: bool | None = None
    """Whether the clients permute the entries and flip their signs at random before they send. All
    clients use the same pattern, which is new in each round. By default it is on, unless the link
    is flat and linear."""
    packing: Literal["complex", "real"] = "complex"
    """How entries are mapped to symbols. ``complex`` puts two entries on each waveform, as its real
    and imaginary parts. ``real`` puts one, as in eq. 9 of Li, Chen and Yang (2025), and takes twice
    the time."""
    transmitter: Transmitter = None
    """The RF front ends in each client's transmitter, such as a power amplifier."""
    receiver: Receiver = None
    """The RF front ends in the server's receiver, such as an ADC."""

    @property
    def bank(self) -> Bank:
        if self.waveform.guard is None and self.pilots and self.impairments.timing:
            return self.waveform.model_copy(update={"guard": _GUARD})
        return self.waveform

    @property
    def interleaves(self) -> bool:
        """Whether the entries are interleaved, with the default of ``interleave`` resolved.

        Without interleaving, peaks add up in an amplifier, and the same entries always fall on the
        weak bins.
        """
        if self.interleave is not None:
            return self.interleave
        return bool(self.sample_effect or self.impairments.timing or not self.channel.flat)

    def cautions(self) -> Iterator[str]:
        yield from super().cautions()
        usual = type(self.waveform).model_fields["oversampling"].default
        if self.fidelity == "symbol" and self.waveform.oversampling != usual:
            yield (
                "link.waveform.oversampling: symbol fidelity makes no samples, so this key has "
                'no effect; remove it, or set link.fidelity = "waveform"'
            )
        if self.pilots and self.impairments.timing and self.grid().occupied > _MAX_OCCUPANCY:
            yield (
                "link.impairments.timing: pilots estimate taps, which cannot follow a fractional "
                "delay at the very edges of the band; set link.waveform.guard to 0.1 or more"
            )

    @property
    def makes_samples(self) -> bool:
        return self.fidelity == "waveform"

    @property
    def uplink_has_state(self) -> bool:
        return super().uplink_has_state or self.scaling == "first-round"

    @property
    def hardware(self) -> Hardware:
        return Hardware(self.impairments, self.transmitter or {}, self.receiver or {})

    @property
    def estimator(self) -> Estimator:
        impairments = self.impairments
        if pilots := self.pilots:
            factor = self.waveform.oversampling if self.hardware.keys_that_need_samples else 1
            return PilotEstimator(pilots, impairments.timing, factor)
        return GaussianError(impairments.csi_error) if impairments.csi_error else Estimator()

    @property
    def departures_from_ideal(self) -> dict[str, list[str]]:
        """The settings that make each part of the radio less than ideal, by the part's name."""
        impaired, hardware = changed_keys(self.impairments), self.hardware

        def among(*keys: str) -> list[str]:
            return [key for key in keys if key in impaired]

        drifting = ["phase noise"] * bool(hardware.oscillators)
        sent = [f"{pilots.estimator} pilots"] if (pilots := self.pilots) else []
        moving = ["Doppler"] * self.channel.varies + ["csi_age_seconds"] * bool(
            self.csi_age_seconds
        )
        return {
            "channel knowledge": sent + among("csi_error") + moving,
            "synchronisation": among("timing", "cfo", "phase") + drifting,
            "hardware": [*among("clip_db"), *hardware.transmitter, *hardware.receiver],
        }

    @property
    def sample_effect(self) -> str | None:
        """The key of an effect that needs each client's time-domain samples, or None.

        Such an effect cannot be written as one gain on each bin.
        """
        keys = self.hardware.keys_that_need_samples
        return keys[0] if keys else "channel" if self.channel.varies else None

    @property
    def fixes_scale(self) -> bool:
        return self.scaling != "largest"

    @property
    def short_prefix_problem(self) -> str | None:
        remedy = "lower spacing_khz" if self.waveform.standard_numerology else "lengthen it"
        if self.privacy:
            return f", and the privacy bound does not hold then; {remedy}"
        return None if self.makes_samples else f'; {remedy}, or set link.fidelity = "waveform"'

    @model_validator(mode="after")
    def _refuse_what_is_not_modelled(self) -> Self:
        effect = self.sample_effect
        what = "Doppler within a round" if effect == "channel" else "it"
        if self.fidelity == "symbol" and (effect or self.impairments.interference):
            raise BadKey(
                effect or "impairments.interference",
                f'symbol fidelity cannot model {what}; set link.fidelity = "waveform"',
            )
        is_coarse = self.waveform.oversampling < _LEAST_SAMPLES_PER_BIN * self.grid().occupied
        if is_coarse and not all(stage.linear for stage in (self.transmitter or {}).values()):
            problem = "is too low for an amplifier, whose distortion would fold back into the band"
            raise BadKey("waveform.oversampling", f"{problem}; raise it to 4")
        if self.impairments.csi_error and self.pilots:
            raise BadKey(
                "pilots",
                "this key and impairments.csi_error both set the channel estimate; keep one of "
                "them",
            )
        if self.privacy:
            scheduler = self.chosen_scheduler
            # Receiver front ends only post-process the noisy samples, so the bound still holds.
            effects = self.hardware.keys_that_need_samples + ["channel"] * self.channel.varies
            for key in (key for key in effects if not key.startswith("receiver.")):
                what = "Doppler within a round" if key == "channel" else "it"
                raise BadKey(key, f"the privacy bound does not hold with {what}; drop one of them")
            if self.fixes_scale:
                raise BadKey(
                    "scaling", "privacy.clip_norm sets the scale already; drop one of them"
                )
            if scheduler.reads_reports or not scheduler.stateless:
                problem = (
                    "this scheduler sees the uploads' norms or energies, which the privacy bound "
                    "does not"
                )
                raise BadKey(
                    "scheduling", f"{problem} cover; choose another scheduler, such as uniform"
                )
        return self
