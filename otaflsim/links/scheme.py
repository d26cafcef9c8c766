"""An over-the-air transceiver: the three steps of the chain that differ between schemes."""

from __future__ import annotations

import copy
import math
import warnings
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from otaflsim.channels.base import Grid
from otaflsim.core.declarations import still_holds
from otaflsim.core.errors import warn
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.needs import Needs
from otaflsim.core.norms import norms
from otaflsim.core.settings import ADDED, BadKey, added_key, nothing_if_off
from otaflsim.links.chain import Chain
from otaflsim.links.costs import Knowledge
from otaflsim.links.impairments import Impairments
from otaflsim.links.link import Link, unused_mu_h
from otaflsim.links.median_clip import MedianClip
from otaflsim.links.noise import Decibels, Noise, NoiseLevel, RelativeNoise
from otaflsim.links.plan import Csi, Plan, checked, pack, unpack
from otaflsim.links.privacy import Privacy
from otaflsim.links.radio import Radio
from otaflsim.links.scaling import PowerScale, Scaling
from otaflsim.links.state import LinkState
from otaflsim.links.transmission import Transmission
from otaflsim.links.transport import Transport
from otaflsim.waveforms import BANKS, Bank


class Scheme(Link):
    """A radio: encode, bank, precoder, prefix, channel, noise, combiner, matched bank, decode.

    Define `plan`. By default entries 2i and 2i + 1 form one complex symbol; to send something
    else, also define `encode`, `decode` and, as needed, `uses`, `level` and `scale`.
    """

    knows: ClassVar[Knowledge] = "each"
    """The channels that `plan` reads, and pays pilots for: ``each``, ``sum`` or ``nothing``."""
    sends_linearly: ClassVar[bool] = True
    """Whether uploads are packed as they are. Defining `encode`, `level` or `scale` ends that."""
    codes_linearly: ClassVar[bool] = True
    """Whether symbols are the entries as they are. Defining `encode` or `decode` ends that."""
    defers_silent_bins: ClassVar[bool] = False
    """Whether error feedback may remember the bins where a client's precoder is 0. `plan` must then
    not scale up for them if ``csi.error_feedback``. Defining `plan` or the coding ends that."""
    scaled_for_average_gain: ClassVar[bool] = False
    """Whether the estimate is unbiased only for clients of typical fading."""

    fidelity: Literal["waveform", "symbol"] = "waveform"
    """Simulate oversampled signals, or stay on the bins."""
    snr_db: Decibels = 20.0
    """Mean received power over noise power per channel use, for a client at its budget."""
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
    scaling: Annotated[Scaling, ADDED] = "loudest"
    """The rms per entry that uses the whole power budget: each round's largest, the first round's
    largest, or this number. A client above it is scaled down to its budget."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if not still_holds(cls, "sends_linearly", ["encode", "level", "scale"]):
            cls.sends_linearly = False
        if not still_holds(cls, "codes_linearly", ["encode", "decode"]):
            cls.codes_linearly = False
        if not still_holds(cls, "defers_silent_bins", ["plan", "encode", "decode"]):
            cls.defers_silent_bins = False
        if not still_holds(cls, "closed_form_mse", ["plan", "decode"]):
            cls.closed_form_mse = Scheme.closed_form_mse  # type: ignore[method-assign]

    @abstractmethod
    def plan(self, csi: Csi) -> Plan:
        """The round's precoder and combiner."""

    def uses(self, d: int) -> int:
        """How many complex symbols carry d entries."""
        return (d + 1) // 2

    def encode(self, upload: torch.Tensor, keys: Sequence[Key]) -> torch.Tensor:
        """Uploads [n, d] to complex symbols [n, uses]. ``keys`` holds a key for each row."""
        return pack(upload)

    def decode(self, symbols: torch.Tensor, levels: torch.Tensor, d: int) -> torch.Tensor:
        """The combined symbols [uses] and every client's `level` [N] to the estimate [d]."""
        return unpack(symbols, d)

    def level(self, upload: torch.Tensor) -> torch.Tensor:
        """The one number [n] that each client reports exactly: by default, its rms."""
        return norms(upload) / math.sqrt(upload.shape[-1])

    def scale(self, levels: torch.Tensor) -> torch.Tensor:
        """The rms of symbols that use the whole power budget: by default, the loudest client's."""
        return math.sqrt(2) * levels.max()

    @property
    def antenna_noise(self) -> NoiseLevel:
        return RelativeNoise(self.snr_db)

    def closed_form_mse(self, updates: np.ndarray) -> float | None:
        """The MSE per entry under flat fading and Gaussian noise, if a formula is known."""
        return None

    def epsilon(self, privacy_cost: float) -> float:
        return self.privacy.epsilon(privacy_cost) if self.privacy else math.inf

    def make_transport(self, transmission: Transmission, state: LinkState) -> Transport:
        is_picked = (
            transmission.sounds_everyone and len(transmission.clients) < transmission.population
        )
        if (
            is_picked
            and self.scaled_for_average_gain
            and self.chosen_scheduler.favours_strong_channels
        ):
            warn(
                "link.scheduling: this scheme is scaled for an average client's gain, so the "
                "best channels make its estimate too large; cotaf divides by what it receives"
            )
        return Chain(self._radio(transmission, state), transmission)

    def payload_uses(self, size: int) -> float:
        return self.uses(size)

    def expected_mse(self, updates: np.ndarray) -> float | None:
        impairments, channel = self.impairments, self.channel
        effects = impairments.timing, impairments.interference, self.median_clip, self.privacy
        is_plain = not (
            any(effects) or self._sample_effect or self._fixes_scale or channel.path_loss
        )
        return (
            self.closed_form_mse(updates)
            if self.sends_linearly and is_plain and channel.flat
            else None
        )

    def memory_need(self, population: int, sending: int, d: int, dtype: torch.dtype) -> Needs:
        size = self.compressed_size(d)
        one = Transmission(Key(0), (population - 1,), size, 0, population, "", False, False, False)
        with warnings.catch_warnings(action="ignore"):  # the real rounds will warn
            return self._radio(one, LinkState()).memory_need(sending, size, dtype)

    def unused_keys(self) -> Iterator[str]:
        yield from super().unused_keys()
        usual = type(self.waveform).model_fields["oversampling"].default
        if self.fidelity == "symbol" and self.waveform.oversampling != usual:
            yield (
                "link.waveform.oversampling: symbol fidelity makes no samples, so it has no "
                'effect; remove it, or set link.fidelity = "waveform"'
            )
        if self.channel.is_scaled and not self._plans_from_absolute_gain():
            yield unused_mu_h(self.scheme)

    @property
    def makes_samples(self) -> bool:
        return self.fidelity == "waveform"

    @property
    def drops_values(self) -> bool:
        return bool(self.defers_silent_bins or self._fixes_scale or self.privacy)

    @property
    def uplink_has_state(self) -> bool:
        return super().uplink_has_state or added_key(self, "scaling") == "first-round"

    def _radio(self, transmission: Transmission, state: LinkState) -> Radio:
        scale = PowerScale.of(added_key(self, "scaling"), transmission, state)
        problem = (
            '; lengthen it, or set link.fidelity = "waveform"'
            if self.fidelity == "symbol"
            else None
        )
        if self.privacy:
            scale = self.privacy.scale(transmission.size)
            problem = ", and the privacy bound does not hold then; lengthen it"
        return Radio(
            transceiver=self,
            bank=self.waveform,
            channel=self.channel,
            grid=self.grid(transmission.round, transmission.population),
            fidelity=self.fidelity,
            scale=scale,
            noise=Noise(self.antenna_noise, self.impairments.interference),
            impairments=self.impairments,
            filters=[MedianClip(self.median_clip)] if self.median_clip else [],
            accounts=[self.privacy.account] if self.privacy else [],
            short_prefix_problem=problem,
        )

    def _plans_from_absolute_gain(self) -> bool:
        """``mu_h`` reaches a scheme only as ``csi.rms``, so see whether the plan follows that."""
        response = torch.ones(1, self.grid().antennas, 1, dtype=torch.complex128)
        csi = Csi(
            response,
            response.real[:, 0, 0],
            self.antenna_noise.power,
            self.waveform.frame().bins,
            1.0,
            torch.zeros(1).long(),
        )
        trial = copy.deepcopy(self) if self.__pydantic_private__ else self
        one, other = (checked(trial.plan(replace(csi, rms=rms)), csi) for rms in (1.0, 2.0))
        return not (one.precoder.equal(other.precoder) and one.combiner.equal(other.combiner))

    @property
    def _fixes_scale(self) -> bool:
        return added_key(self, "scaling") not in (None, "loudest")

    @property
    def _sample_effect(self) -> str | None:
        """The key of an effect that is no gain per bin, and so needs each client's samples."""
        keys = [f"impairments.{key}" for key in self.impairments.needing_samples]
        return keys[0] if keys else "channel" if self.channel.varies else None

    @model_validator(mode="after")
    def _refuse_what_is_not_modelled(self) -> Self:
        effect = self._sample_effect
        what = "Doppler within a round" if effect == "channel" else "it"
        if self.fidelity == "symbol" and (effect or self.impairments.interference):
            raise BadKey(
                effect or "impairments.interference",
                f'symbol fidelity cannot model {what}; set link.fidelity = "waveform"',
            )
        if self.impairments.csi_error and self.knows == "nothing":
            raise BadKey("impairments.csi_error", "this scheme uses no channel estimate; drop it")
        for key, is_on in {"privacy": self.privacy, "scaling": self._fixes_scale}.items():
            if is_on and not self.sends_linearly:
                raise BadKey(key, "needs a scheme that sends uploads linearly, such as inversion")
        if self.privacy:
            scheduler = self.chosen_scheduler
            if effect:
                raise BadKey(
                    effect, f"the privacy bound does not hold with {what}; drop one of them"
                )
            if self._fixes_scale:
                raise BadKey(
                    "scaling", "privacy.clip_norm sets the scale already; drop one of them"
                )
            if scheduler.reads_reports or not scheduler.stateless:
                problem = "it sees the uploads' norms or energies, which the privacy bound does not"
                raise BadKey("scheduling", f"{problem} cover; choose another")
        return self


class ArrayScheme(Scheme):
    """A scheme whose server has several antennas."""

    antennas: int = Field(16, ge=1, le=1024)
    """Antennas at the server."""

    def grid(self, round: int = 0, population: int = 1) -> Grid:
        return replace(super().grid(round, population), antennas=self.antennas)
