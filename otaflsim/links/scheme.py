"""An over-the-air transceiver: the three steps of the chain that differ between schemes."""

from __future__ import annotations

import copy
import math
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from otaflsim.channels.base import Grid
from otaflsim.channels.surface import Cascade
from otaflsim.core.declarations import still_holds
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.needs import Needs
from otaflsim.core.norms import norms
from otaflsim.core.settings import BadKey
from otaflsim.links import assumptions
from otaflsim.links.chain import Chain
from otaflsim.links.coders import Coder, Interleaved, RealSymbols
from otaflsim.links.costs import Knowledge
from otaflsim.links.estimators import Estimator, Sounding
from otaflsim.links.fading import Fading
from otaflsim.links.link import unused_mu_h
from otaflsim.links.median_clip import MedianClip
from otaflsim.links.noise import FixedNoise, Noise, NoiseLevel, RelativeNoise
from otaflsim.links.plan import Csi, Plan, checked, pack, unpack
from otaflsim.links.radio import Radio
from otaflsim.links.radio_keys import RadioKeys
from otaflsim.links.reflection import Reflection
from otaflsim.links.scaling import PowerScale
from otaflsim.links.state import LinkState
from otaflsim.links.transmission import Transmission
from otaflsim.links.transport import Transport
from otaflsim.links.uniform_gain import GainTrial, measured_gain


class Scheme(RadioKeys):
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
    """Whether the estimate is unbiased only for clients of typical fading. For senders who were
    chosen for their channels, the link then keeps the gain of a uniform choice. It does so too for
    a plug-in whose combiner ignores the channels."""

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

    def surface_phases(self, paths: Cascade) -> torch.Tensor | None:
        """The phases [elements] in radians of an ``optimised`` surface, before `plan` is called.

        None leaves them to the built-in search. It is also called on up to 2,048 other draws, once,
        to measure the mean gain that it brings.
        """
        return None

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
        """The rms of symbols that use the whole power budget: by default, the largest upload's."""
        return math.sqrt(2) * levels.max()

    @property
    def antenna_noise(self) -> NoiseLevel:
        return RelativeNoise(self.snr_db)

    @property
    def nominal_gain(self) -> float:
        """The estimate's mean gain for uniformly chosen clients whose channels are known."""
        return 1.0

    def closed_form_mse(self, updates: np.ndarray) -> float | None:
        """The MSE per entry under flat fading and Gaussian noise, if a formula is known."""
        return None

    def epsilon(self, privacy_cost: float) -> float:
        return self.privacy.epsilon(privacy_cost) if self.privacy else math.inf

    def make_transport(self, transmission: Transmission, state: LinkState) -> Transport:
        return Chain(self._radio(transmission, state), transmission)

    def payload_uses(self, size: int, senders: int, key: Key, grid: Grid) -> float:
        return self.symbol_coder.uses(size) / grid.occupied

    def sounding_length(self, fading: Fading) -> int:
        return self.estimator_in_force.pilot_length(
            self._first_sounding(fading, self._direct_radio)
        )

    def sounded_gains(self, fading: Fading) -> torch.Tensor:
        # Optimised phases are set for those who are chosen, so only the direct paths are known.
        is_reflected = self.ris and self.ris.phases == "random"
        assemble = self._reflected_radio if is_reflected else self._direct_radio
        [estimate] = self.estimator_in_force.estimates(self._first_sounding(fading, assemble), [0])
        return fading.gain_of(estimate.gains)

    def uplink_assumptions(self, snr_db: float) -> str:
        noise = self.antenna_noise
        fixed = f"sigma_g = {noise.sigma_g:g}" if isinstance(noise, FixedNoise) else ""
        departures = self.departures_from_ideal
        if self.knows == "nothing":
            del departures["channel knowledge"]
        channel = assumptions.of_channel(self.budget_in_force, snr_db, fixed)
        channel += ", with interference" if self.impairments.interference else ""
        if surface := self.ris:
            channel += f", with a surface of {surface.elements} elements, {surface.phases} phases"
        if neighbours := self.neighbours:
            channel += f", before the interference of {neighbours.cells} cells"
        return f"{channel}; {assumptions.of_radio(departures)}"

    def expected_mse(self, updates: np.ndarray) -> float | None:
        impairments, channel = self.impairments, self.channel
        effects = impairments.timing, impairments.interference, self.median_clip, self.privacy
        stages = self.sample_effect, self.fixes_scale, self.pilots, self.ris
        is_plain = not (
            any(effects) or any(stages) or self.budget_in_force.is_set or channel.path_loss
        )
        if not (self.sends_linearly and is_plain and channel.flat):
            return None
        if self.symbol_coder is self:
            return self.closed_form_mse(updates)
        if impairments.csi_error or impairments.phase or self.knows != "each":
            return None
        # A real symbol has the power of two entries, and meets the noise of one.
        snr_db = None if self.snr_db is None else self.snr_db + 10 * math.log10(2)
        return self.model_copy(update={"snr_db": snr_db}).closed_form_mse(updates)

    def memory_need(self, population: int, sending: int, d: int, dtype: torch.dtype) -> Needs:
        one = Transmission(Key(0), (population - 1,), 1, 0, population)
        with warnings.catch_warnings(action="ignore"):  # the real rounds will warn
            radio = self._radio(one, LinkState())
            slots = self.groups.count if self.groups else 1
            return radio.memory_need(sending, self.compressed_size(d), dtype, slots)

    def cautions(self) -> Iterator[str]:
        yield from super().cautions()
        if self.channel.is_scaled and not self._plans_from_absolute_gain():
            yield unused_mu_h(self.scheme)

    @property
    def drops_values(self) -> bool:
        return bool(self.defers_silent_bins or self.fixes_scale or self.privacy)

    @property
    def symbol_coder(self) -> Coder:
        """From entries to symbols and back, interleaving aside."""
        return RealSymbols(self) if self.packing == "real" else self

    @property
    def needs_levels(self) -> bool:
        """Whether the noise or the estimate depends on the clients' levels."""
        return self.antenna_noise.follows_scale

    def _radio(self, transmission: Transmission, state: LinkState) -> Radio:
        radio = self._reflected_radio(transmission, state)
        if neighbours := self.neighbours:
            like_ours = partial(self._direct_radio, state=state)
            radio = neighbours.beside(radio, transmission, self.budget_in_force, like_ours)
        return radio

    def _reflected_radio(self, transmission: Transmission, state: LinkState) -> Radio:
        radio = self._direct_radio(transmission, state)
        if not self.ris:
            return radio
        chooser = (type(self), repr(self)), self.surface_phases
        reflection = Reflection(self.ris, self.budget_in_force, radio.estimator, *chooser)
        return reflection.added_to(radio, transmission)

    def _direct_radio(self, transmission: Transmission, state: LinkState) -> Radio:
        key, grid = transmission.key, self.grid(transmission.round, transmission.population)
        defers = transmission.error_feedback and self.defers_silent_bins
        has_backlog = defers or (transmission.error_feedback and bool(self.compressor))
        scale = PowerScale.of(self.scaling, transmission, state, has_backlog=has_backlog)
        remedy = "lower spacing_khz" if self.waveform.standard_numerology else "lengthen it"
        problem = None if self.makes_samples else f'; {remedy}, or set link.fidelity = "waveform"'
        if self.privacy:
            scale = self.privacy.scale(transmission.size, transmission.weights)
            problem = f", and the privacy bound does not hold then; {remedy}"
        coder, hardware = self.symbol_coder, self.radio_hardware
        if self.interleaves:
            coder = Interleaved(coder, transmission.stream_key("interleave"), transmission.size)
        level = self.antenna_noise
        if (
            self.budget_in_force.is_set
            and (snr_db := self.population_snr_db(key, grid)) is not None
        ):
            level = RelativeNoise(snr_db)
        sets_scale = bool(scale.kept_as) or (hardware.needs_scale_first and self.sends_linearly)
        rescales = not defers and self.changes_gain(transmission.all_senders, grid.population)
        return Radio(
            planner=self,
            coder=coder,
            packs_plainly=self.sends_linearly and coder is self,
            bank=self.bank,
            fading=Fading(self.budget_in_force.propagation, key, transmission.clients, grid),
            fidelity=self.fidelity,
            scale=scale,
            reports_levels=scale.rms is None and (self.needs_levels or sets_scale),
            noise=Noise(level, self.impairments.interference),
            hardware=hardware,
            estimator=self.estimator_in_force,
            control=self.control_channel(key, grid),
            filters=[MedianClip(self.median_clip)] if self.median_clip else [],
            privacy=self.privacy,
            short_prefix_problem=problem,
            power_is_maximum=bool(self.power),
            uniform_gain=partial(self._uniform_gain, transmission) if rescales else None,
        )

    def changes_gain(self, senders: int, population: int) -> bool:
        """Whether the scheduler's choice of so many clients would change the estimate's gain."""
        scheduler, has_path_loss = self.chosen_scheduler, self.budget_in_force.propagation.path_loss
        is_uneven = has_path_loss and senders < population and not scheduler.treats_all_alike
        if not (is_uneven or scheduler.sounds_everyone(senders, population)):
            return False
        if self.scaled_for_average_gain or self._has_built_in_plan or not self.codes_linearly:
            return self.scaled_for_average_gain
        weak, strong = (self._trial_plan(gain=gain) for gain in (1.0, 2.0))
        return self.knows != "nothing" and weak.combiner.equal(strong.combiner)

    @property
    def _has_built_in_plan(self) -> bool:
        return type(self).plan.__module__.startswith("otaflsim.")

    def _uniform_gain(self, transmission: Transmission) -> float:
        """The estimate's mean gain under a uniform choice: exact, or measured once."""
        if self._has_built_in_plan and self.estimator_in_force == Estimator():
            return self.nominal_gain
        uniform = self.model_copy(update={"scheduling": "uniform"})
        trial = GainTrial(
            (type(self), repr(self)),
            transmission.key if self.budget_in_force.propagation.path_loss else None,
            transmission.population,
            len(transmission.clients) if self.knows == "sum" or self.ris else None,
            partial(uniform._reflected_radio, state=LinkState()),
        )
        return measured_gain(trial)

    def _first_sounding(
        self, fading: Fading, assemble: Callable[[Transmission, LinkState], Radio]
    ) -> Sounding:
        """The one in which everybody takes part, for the scheduler."""
        place = tuple(fading.clients), 1, fading.grid.round, fading.grid.population
        everyone = Transmission(fading.key, *place, sounds_everyone=True)
        radio = assemble(everyone, LinkState())
        return radio.sounding(everyone, radio.frame()[0])

    def _plans_from_absolute_gain(self) -> bool:
        """``mu_h`` reaches a scheme only as ``csi.rms``, so see whether the plan follows that."""
        one, other = (self._trial_plan(rms=rms) for rms in (1.0, 2.0))
        return not (one.precoder.equal(other.precoder) and one.combiner.equal(other.combiner))

    def _trial_plan(self, gain: float = 1.0, rms: float = 1.0) -> Plan:
        """The plan for one client whose H is ``gain`` at every antenna."""
        ones = torch.ones(1, self.grid().antennas, 1, dtype=torch.complex128)
        noise, bins = self.antenna_noise.power, self.bank.frame().bins
        csi = Csi(gain * ones, ones.real[:, 0, 0], noise, bins, rms, torch.zeros(1).long())
        trial = copy.deepcopy(self) if self.__pydantic_private__ else self
        return checked(trial.plan(csi), csi)

    @model_validator(mode="after")
    def _refuse_what_the_scheme_cannot_use(self) -> Self:
        estimates = {"impairments.csi_error": self.impairments.csi_error, "pilots": self.pilots}
        for key, estimate in estimates.items():
            if estimate and self.knows == "nothing":
                raise BadKey(key, "this scheme uses no channel estimate; drop it")
        for key, is_on in {"privacy": self.privacy, "scaling": self.fixes_scale}.items():
            if is_on and not self.sends_linearly:
                raise BadKey(key, "needs a scheme that sends uploads linearly, such as inversion")
        surface = self.ris
        if surface and surface.phases == "optimised" and self.knows != "each":
            problem = "optimising needs each client's channel, which this scheme does without"
            raise BadKey("ris.phases", f'{problem}; set it to "random"')
        if self.symbol_coder is not self and not (self.sends_linearly and self.codes_linearly):
            raise BadKey("packing", "this scheme makes its own symbols; remove the key")
        return self


class ArrayScheme(Scheme):
    """A scheme whose server has several antennas."""

    antennas: int = Field(16, ge=1, le=1024)
    """Antennas at the server."""

    def grid(self, round: int = 0, population: int = 1) -> Grid:
        return replace(super().grid(round, population), antennas=self.antennas)
