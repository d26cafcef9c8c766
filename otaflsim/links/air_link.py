"""The over-the-air link, which holds a scheme and adds the stages of over-the-air computation."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Self

from pydantic import ValidationError, model_validator

from otaflsim.channels.base import Grid
from otaflsim.channels.surface import Cascade
from otaflsim.core.declarations import still_holds
from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.settings import BadKey, Settings, explain
from otaflsim.links import aged_error, assumptions
from otaflsim.links.air_keys import AirKeys
from otaflsim.links.chosen_gain import GainTrial, measured_gain
from otaflsim.links.coder import Coder
from otaflsim.links.common_keys import not_a_key, unused_mu_h
from otaflsim.links.costs import Knowledge
from otaflsim.links.over_the_air import OverTheAir
from otaflsim.links.plan import Csi, Plan, checked
from otaflsim.links.planning import Planner
from otaflsim.links.radio.estimators import Estimator
from otaflsim.links.radio.noise import FixedNoise, NoiseLevel
from otaflsim.links.scheme import GIVEN_KEYS, HOLDER_KEYS, Scheme
from otaflsim.links.senders import Senders
from otaflsim.links.stages.interleaving import Interleaving
from otaflsim.links.stages.median_clip import MedianClip
from otaflsim.links.stages.privacy import Private
from otaflsim.links.stages.quantising import Quantising
from otaflsim.links.stages.scaling import FixedScale, first_round_scale
from otaflsim.links.state import LinkState, Memory
from otaflsim.links.transport import MAIN_STREAM, Slot, Transmission, Transport

_HELD = "transceiver"
_TRIAL_NOISE = 0.01


class AirLink(AirKeys):
    """A link whose clients send at the same time, so that their signals add up in the channel.

    The keys of its scheme can also be read as attributes of the link.
    """

    transceiver: Scheme
    """The `Scheme` object that the key ``scheme`` names."""

    @classmethod
    def holding(cls, scheme: Scheme | type[Scheme], table: Mapping[str, Any]) -> Self:
        """Build the link that holds ``scheme``.

        If that is a class, ``table`` gives its keys too.
        """
        if isinstance(scheme, type):
            own, table = scheme.split_keys(table)
            scheme = scheme.model_validate(own)
        scheme = scheme.model_copy()
        table = vars(scheme).pop(GIVEN_KEYS, {}) | dict(table)
        given = {str(key).lower() for key in table}
        if _HELD in given:
            raise BadKey(_HELD, "is not a key; name the scheme in link.scheme")
        # A field with the name of one of the link's keys gives that key another default.
        shared = (type(scheme).model_fields.keys() & cls.model_fields.keys()) - given
        shared -= {"snr_db"} if "power" in given else set()
        return cls.model_validate({k: getattr(scheme, k) for k in shared} | table | {_HELD: scheme})

    @classmethod
    def parse_with(cls, kind: type[Scheme], table: Any, prefix: str = "") -> Self:
        """Build the link as `holding` does, and report a bad key as an `InputError`.

        The message names the key with ``prefix`` in front.
        """
        try:
            return cls.holding(table, {}) if isinstance(table, kind) else cls.holding(kind, table)
        except ValidationError as error:
            raise explain(error, prefix) from None
        except BadKey as error:
            raise InputError(f"{prefix}.{error.key}: {error}".lstrip(".")) from None

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            scheme = vars(self).get(_HELD)
            if scheme is not None and name in type(scheme).model_fields:
                return getattr(scheme, name)
            return super().__getattr__(name)

    def table_holders(self) -> list[Settings]:
        return [self, self.transceiver]

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Copy the link. ``update`` may hold the scheme's keys too."""
        own, others = self.transceiver.split_keys(update or {})
        scheme = {_HELD: self.transceiver.model_copy(update=own)}
        return super().model_copy(update=scheme | others, deep=deep)._share_keys_with_scheme()

    def _share_keys_with_scheme(self) -> Self:
        """Give the scheme, which is this link's own copy, read access to the link's keys."""
        keys, scheme = {name: vars(self)[name] for name in AirKeys.model_fields}, self.transceiver
        vars(scheme).pop(GIVEN_KEYS, None)
        vars(scheme).update({k: keys[k] for k in keys.keys() & type(scheme).model_fields.keys()})
        vars(scheme)[HOLDER_KEYS] = keys
        return self

    def physical_layer(self, slot: Slot) -> Transport:
        return self.with_air_stages(slot, self._over_the_air)

    def with_air_stages(self, slot: Slot, air: Transport) -> Transport:
        """Wrap a transport in the stages that only an over-the-air link has."""
        grid = self.transceiver.shared_grid
        transport = self.coded(partial(Quantising, grid, air) if grid else air)
        if self.privacy:
            return partial(Private, self.privacy, transport)
        if self.scaling == "first-round":
            drops = self.transceiver.defers_silent_bins or bool(self.compressor)
            return partial(first_round_scale, slot.error_feedback and drops, transport)
        # A numeric scaling is in the units of the main stream, so other streams do not use it.
        if isinstance(self.scaling, int | float) and slot.stream == MAIN_STREAM:
            return partial(FixedScale, float(self.scaling), transport)
        return transport

    def coded(self, transport: Transport) -> Transport:
        """Wrap ``transport`` in interleaving and median clipping, where the link uses them."""
        if self.interleaves:
            transport = partial(Interleaving, transport)
        return partial(MedianClip, self.median_clip, transport) if self.median_clip else transport

    def planner(self, slot: Slot) -> Planner:
        defers = slot.error_feedback and self.transceiver.defers_silent_bins
        is_sounded = slot.chosen_by_channel
        rescales = not defers and self.changes_gain(slot.all_senders, slot.eligible, is_sounded)
        uniform_gain = partial(self._uniform_gain, slot) if rescales else None
        is_stale = slot.chosen_at is not None and self.channel.varies
        saw_all = is_sounded and not (self.ris and self.ris.phases == "optimised")
        chosen_by = cache(partial(self.sounded, slot)) if is_stale and saw_all else None
        return Planner(self.coder, bool(self.power), uniform_gain, chosen_by)

    def _over_the_air(self, slot: Slot, memory: Memory) -> Transmission:
        planner, radio, on_samples = self.planner(slot), self.radio(slot), self.makes_samples
        return OverTheAir(planner, radio, self.cell_radio, memory, on_samples=on_samples)

    @property
    def coder(self) -> Coder:
        return Coder(self.transceiver, is_real=self.packing == "real")

    @property
    def server_antennas(self) -> int:
        return self.transceiver.server_antennas

    @property
    def knows(self) -> Knowledge:
        return self.transceiver.knows

    @property
    def antenna_noise(self) -> NoiseLevel:
        sigma_g = self.transceiver.fixed_noise
        return super().antenna_noise if sigma_g is None else FixedNoise(sigma_g)

    @property
    def is_linear(self) -> bool:
        return self.transceiver.codes_linearly

    @property
    def carries_weights(self) -> bool:
        return self.is_linear or self.transceiver.codes_sizes

    @property
    def drops_values(self) -> bool:
        return bool(self.transceiver.defers_silent_bins or self.fixes_scale or self.privacy)

    @property
    def learns_drops_late(self) -> bool:
        return self.transceiver.reads_levels and self.transceiver.defers_silent_bins

    @property
    def uplink_has_state(self) -> bool:
        return super().uplink_has_state or self.transceiver.remembers

    def surface_phases(self, paths: Cascade) -> torch.Tensor | None:
        return self.transceiver.surface_phases(paths)

    def epsilon(self, privacy_cost: float) -> float:
        return self.privacy.epsilon(privacy_cost) if self.privacy else math.inf

    def payload_uses(self, size: int, senders: int, key: Key, grid: Grid) -> float:
        return self.coder.uses(size) / grid.occupied

    def uplink_assumptions(self, snr_db: float) -> str:
        sigma_g, departures = self.transceiver.fixed_noise, self.departures_from_ideal
        if self.knows == "nothing":
            del departures["channel knowledge"]
        channel = self.describe_channel(snr_db, "" if sigma_g is None else f"sigma_g = {sigma_g:g}")
        return f"{channel}; {assumptions.of_radio(departures)}"

    def expected_mse(self, updates: np.ndarray) -> float | None:
        impairments, channel, scheme = self.impairments, self.channel, self.transceiver
        if channel.varies:
            return aged_error.of(
                self,
                len(updates),
                self.coder.uses(updates.shape[1]),
                lambda still: still.expected_mse(updates),
            )
        effects = impairments.timing, impairments.interference, self.median_clip, self.privacy
        stages = self.sample_effect, self.fixes_scale, self.pilots, self.ris
        is_plain = not (any(effects) or any(stages) or self.link_budget.is_set or channel.path_loss)
        is_its_own = still_holds(type(scheme), "closed_form_mse", ["encode", "level", "scale"])
        if not ((scheme.sends_linearly or is_its_own) and is_plain and channel.flat):
            return None
        is_declared = still_holds(type(scheme), "predicts_beams", ["closed_form_mse"])
        if self.client_antennas > 1 and not (scheme.predicts_beams and is_declared):
            return None
        if self.packing == "complex":
            return scheme.closed_form_mse(self, updates)
        is_turned = impairments.csi_error or impairments.phase
        if (is_turned and not self._has_built_in_plan) or self.knows != "each":
            return None
        # A real symbol gives one entry the power of two, so that entry's SNR is 3 dB higher.
        snr_db = None if self.snr_db is None else self.snr_db + 10 * math.log10(2)
        return scheme.closed_form_mse(self.model_copy(update={"snr_db": snr_db}), updates)

    def values_in_a_round(self, senders: int, d: int, population: int) -> int:
        uses = self.coder.uses(self.compressed_size(d))
        frame = self.bank.fitted(self.bank.frame(), uses)
        samples = 2 * frame.duration(frame.blocks(uses))
        cells = 1 + (self.neighbours.cells if self.neighbours else 0)
        # Under white noise alone, waveforms are formed a piece at a time.
        is_whole = self.sample_effect or self.impairments.interference or cells > 1
        samples *= frame.bank.oversampling if is_whole and self.makes_samples else 1
        own = cells * self.server_antennas * samples + senders * d * self.coder.scheme.holds_uploads
        return super().values_in_a_round(senders, d, population) + own

    def cautions(self) -> Iterator[str]:
        yield from super().cautions()
        if self.channel.is_scaled:
            # mu_h reaches a scheme only as csi.rms, so see whether the plan follows that.
            one, other = (self._trial_plan(rms=rms) for rms in (1.0, 2.0))
            if one.precoder.equal(other.precoder) and one.combiner.equal(other.combiner):
                yield unused_mu_h(self.scheme)

    def changes_gain(self, senders: int, population: int, by_channel: bool) -> bool:
        """Return whether the scheduler's choice of clients changes the estimate's gain."""
        scheduler, scheme = self.chosen_scheduler, self.transceiver
        is_chosen = senders < population and not scheduler.treats_all_alike
        is_uneven = is_chosen and self.link_budget.propagation.path_loss
        if not (is_uneven or by_channel):
            return False
        if scheme.is_scaled_for_average_gain(self):
            return True
        if self._has_built_in_plan or scheme.remembers or not scheme.codes_linearly:
            return False
        weak, strong = (self._trial_plan(gain=gain) for gain in (1.0, 2.0))
        return self.knows != "nothing" and weak.combiner.equal(strong.combiner)

    @property
    def _has_built_in_plan(self) -> bool:
        return type(self.transceiver).plan.__module__.startswith("otaflsim.")

    def _uniform_gain(self, slot: Slot) -> float:
        """Return the estimate's mean gain under uniform scheduling, by formula or measured once."""
        if self._has_built_in_plan and self.estimator == Estimator():
            return self.transceiver.nominal_gain(self.channel)

        def gain_in(trial: Slot) -> float:
            radio, count = replace(self.cell_radio(trial), csi_age_seconds=None), len(trial.senders)
            senders = Senders(Planner(self.coder, bool(self.power)), radio, radio.fading)
            levels = torch.ones(1, count) if self.transceiver.reads_levels else None
            senders.plan(Memory(LinkState()), levels)
            return float(senders.gain())

        places = slot.key if self.link_budget.propagation.path_loss else None
        senders = len(slot.senders) if self.knows == "sum" or self.ris else None
        link = type(self.transceiver), repr(self)
        return measured_gain(GainTrial(link, places, slot.population, senders, gain_in))

    def _trial_plan(self, gain: float = 1.0, rms: float = 1.0) -> Plan:
        """Return the scheme's plan for one client whose H is ``gain`` at every antenna."""
        scheme, grid, one = self.transceiver, self.grid(), torch.ones(1, dtype=torch.float64)
        # Under ``power`` the SNR depends on where the clients fall, so a usual one stands in.
        noise = _TRIAL_NOISE if self.power else self.antenna_noise.power
        csi = Csi(
            torch.full((1, grid.antennas, 1), gain, dtype=torch.complex128),
            *(one, noise, self.bank.frame().bins, rms, torch.zeros(1).long()),
            weights=one,
            state=Memory(LinkState()).started("scheme", scheme.start, 1),
            channel=self.link_budget.propagation,
            grid=grid,
            power_is_maximum=bool(self.power),
            _levels=one if scheme.reads_levels else None,
        )
        trial = copy.deepcopy(scheme) if scheme.__pydantic_private__ else scheme
        return checked(trial.plan(csi), csi)

    @classmethod
    def _unknown_key(cls, key: str, table: Mapping[str, Any]) -> str:
        kind = type(table[_HELD])
        if key.lower() == "antennas":
            return (
                f"not a key of {table.get('scheme') or kind.__name__}, which is made for a server "
                "with one antenna; remove it, or use a scheme such as mmse, beamforming or reed"
            )
        return not_a_key(key, table.get("scheme") or kind.__name__, kind.accepted_keys())

    @model_validator(mode="after")
    def _refuse_what_the_scheme_cannot_use(self) -> Self:
        scheme = self.transceiver
        if scheme.fixed_noise is not None:
            self._replace_snr("sigma_g")
        scheme.check_link(self)
        if type(scheme).learn_from is not Scheme.learn_from and type(scheme).start is Scheme.start:
            raise BadKey(
                "scheme",
                "learn_from needs a state to write to; define start too, which returns the first "
                "one",
            )
        estimates = {"impairments.csi_error": self.impairments.csi_error, "pilots": self.pilots}
        estimates |= {"csi_age_seconds": self.csi_age_seconds}
        for key, estimate in estimates.items():
            if estimate and self.knows == "nothing":
                raise BadKey(key, "this scheme uses no channel estimate; remove the key")
        for key, is_on in {"privacy": self.privacy, "scaling": self.fixes_scale}.items():
            if is_on and not scheme.sends_linearly:
                raise BadKey(key, "needs a scheme that sends uploads linearly, such as inversion")
        if self.privacy and scheme.reads_levels:
            problem = "this scheme reads each upload's exact rms, which the privacy bound does not"
            raise BadKey("privacy", f"{problem} cover; choose another scheme")
        if self.ris and self.ris.phases == "optimised" and self.knows != "each":
            problem = "optimising needs each client's channel, which this scheme does not estimate"
            raise BadKey("ris.phases", f'{problem}; set it to "random"')
        if self.packing == "real" and not (scheme.sends_linearly and scheme.codes_linearly):
            raise BadKey(
                "packing",
                "this scheme makes its own symbols, so it cannot pack real entries; remove the key",
            )
        return self._share_keys_with_scheme()
