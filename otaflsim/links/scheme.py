"""An over-the-air transceiver: the three steps of the chain that differ between schemes."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from otaflsim.channels.base import Grid
from otaflsim.channels.impairments import Impairments
from otaflsim.channels.superposition import norms
from otaflsim.core.errors import warn
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.settings import BadKey, nothing_if_off
from otaflsim.links.base import Decibels, Link
from otaflsim.links.plan import Csi, Plan, pack, unpack
from otaflsim.links.privacy import Privacy
from otaflsim.links.radio import RadioUplink
from otaflsim.links.uplink import Slot, Uplink
from otaflsim.theory.privacy import gaussian_epsilon
from otaflsim.waveforms import BANKS, Bank


class Scheme(Link):
    """A radio: encode, bank, precoder, prefix, channel, noise, combiner, matched bank, decode.

    Define `plan`. By default entries 2i and 2i + 1 form one complex symbol; to send something
    else, also define `encode`, `decode` and, as needed, `uses`, `level` and `scale`.
    """

    knows: ClassVar[Literal["each", "sum", "nothing"]] = "each"
    """The channels that `plan` reads, which decides the pilots to be charged."""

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
    """Clip the uploads, and account for the privacy that the noise gives."""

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

    def epsilon(self, privacy_cost: float) -> float:
        if self.privacy is None:
            return math.inf
        return gaussian_epsilon(privacy_cost, self.privacy.delta)

    def _uplink(self, slot: Slot) -> Uplink:
        if self._divides_by_average and self._picks_the_best(slot):
            warn(
                "link.scheduling: this scheme is scaled for an average client's gain, so the "
                "best channels make its estimate too large; cotaf divides by what it hears"
            )
        return RadioUplink(self, slot)

    @property
    def _has_samples(self) -> bool:
        return self.fidelity == "waveform"

    @property
    def _linear(self) -> bool:
        """Whether uploads are packed as they are, so that mixing them first changes nothing."""
        kind = type(self)
        return all(getattr(kind, f) is getattr(Scheme, f) for f in ("encode", "level", "scale"))

    @property
    def _noise_power(self) -> float:
        return 10 ** (-self.snr_db / 10)

    @property
    def _divides_by_average(self) -> bool:
        """Whether the estimate is unbiased only for clients of typical fading."""
        return False

    def _fixed_noise(self, clients: int, rms: float) -> float | None:
        """The rms of the noise on a bin, where it does not follow the uploads' scale."""
        return None

    @property
    def _sample_effect(self) -> str | None:
        """The key of an effect that is no gain per bin, and so needs each client's samples."""
        effects = {
            "impairments.cfo": self.impairments.cfo > 0,
            "impairments.clip_db": self.impairments.clip_db is not None,
            "channel": self.channel.varies,
        }
        return next((key for key, present in effects.items() if present), None)

    def _predicted_mse(self, updates: np.ndarray) -> float | None:
        if not (self._linear and self._is_plain):
            return None
        # A subclass that plans or decodes otherwise does not inherit its parent's formula.
        kind = type(self)
        owner = next(base for base in kind.__mro__ if "_closed_form" in vars(base))
        if any(getattr(kind, f) is not getattr(owner, f) for f in ("plan", "decode")):
            return None
        return self._closed_form(updates)

    def _closed_form(self, updates: np.ndarray) -> float | None:
        return None

    @property
    def _is_plain(self) -> bool:
        """Whether all symbols meet gains of one law and Gaussian noise, as closed forms assume."""
        impairments, channel = self.impairments, self.channel
        effects = (impairments.timing, impairments.interference, self.median_clip, self.privacy)
        return not (any(effects) or self._sample_effect or channel.path_loss) and channel.flat

    @model_validator(mode="after")
    def _refuse_what_is_not_modelled(self) -> Self:
        effect = self._sample_effect
        what = "Doppler within a round" if effect == "channel" else "it"
        if self.fidelity == "symbol" and (effect or self.impairments.interference):
            raise BadKey(
                effect or "impairments.interference",
                f'symbol fidelity cannot model {what}; set link.fidelity = "waveform"',
            )
        if self.privacy and effect:
            raise BadKey(effect, f"the privacy bound does not hold with {what}; drop one of them")
        if self.privacy and not self._linear:
            raise BadKey("privacy", "needs a scheme that sends uploads linearly, such as inversion")
        if self.impairments.csi_error and self.knows == "nothing":
            raise BadKey("impairments.csi_error", "this scheme uses no channel estimate; drop it")
        return self


class ArrayScheme(Scheme):
    """A scheme whose server has several antennas."""

    antennas: int = Field(16, ge=1, le=1024)
    """Antennas at the server."""

    def grid(self, round: int = 0, population: int = 1) -> Grid:
        return replace(super().grid(round, population), antennas=self.antennas)
