"""The link under test, the updates that it carries, and what the checks share."""

import math
import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch

from otaflsim.channels.base import Channel, Grid, Taps
from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.settings import Settings
from otaflsim.links import AirLink, Csi, Link, Plan, Reception, Signals, make_link
from otaflsim.links.plan import checked
from otaflsim.links.radio.framing import frame_for
from otaflsim.links.radio.impairments import Impairments
from otaflsim.links.radio_link import RadioLink
from otaflsim.links.schemes.inversion import Inversion
from otaflsim.links.transport import Slot
from otaflsim.waveforms import Bank, Frame

MAX_BLOCK_SAMPLES = 2**17
# Above this SNR a tied vote would be settled by rounding, which differs between equal routes.
_HIGHEST_SNR_DB = 60.0
_SHOWN_POINTS = 2000
_NOISE_SYMBOLS = 8192
_SEEDS_TRIED = 64

S = TypeVar("S", bound=Settings)


def changed(settings: S, **keys: Any) -> S:
    """Return a copy of ``settings`` with other values.

    It has the same class, so a plug-in's code is kept.
    """
    return settings.model_copy(update=keys)


def settled(link: Link, clients: int) -> Link:
    """Return the link with its automatic keys set explicitly, so that its variants keep them."""
    if not isinstance(link, AirLink):
        return link
    bank = link.bank
    if not bank.standard_numerology:
        taps = link.channel.draw(Key(0), [0], link.grid(population=clients))
        with warnings.catch_warnings(action="ignore"):  # the link itself will warn
            frame = frame_for(bank, taps, math.ceil(link.impairments.timing))
        bank = changed(bank, block=frame.symbols)
    peak = {"budget": "peak"} if isinstance(link.transceiver, Inversion) and link.power else {}
    return changed(link, waveform=bank, interleave=link.interleaves, **peak)


def normalised(link: Link, seed: int, clients: int) -> Link:
    """Return the link with its link budget replaced by the equivalent mean SNR and path loss."""
    budget = link.link_budget
    if not (budget.is_set and isinstance(link, RadioLink)):
        return link
    snr_db = link.population_snr_db(Key(seed), link.grid(population=clients))
    return changed(link, power=None, cell=None, channel=budget.propagation, snr_db=snr_db)


class _Covering(Bank):
    """A standard's bank, with a prefix that just covers the channel."""

    standard: Bank

    def spread(self, symbols: torch.Tensor) -> torch.Tensor:
        return self.standard.spread(symbols)

    def despread(self, bins: torch.Tensor, symbols: int) -> torch.Tensor:
        return self.standard.despread(bins, symbols)

    def frame(self, early: int = 0, late: int = 0) -> Frame:
        return replace(self.standard.frame(), prefix=early + late, advance=early, extra=0)


@dataclass
class Bench:
    """Holds the link under test for the checks, and collects the tables of their figures."""

    link: Link
    """The link under test, with any link budget replaced as by `normalised`."""
    updates: np.ndarray
    """The real updates [N, d] that the link carries, in double precision."""
    seed: int
    budgeted: Link | None = None
    """The link as configured, if that has a link budget."""
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)

    @property
    def clients(self) -> int:
        return len(self.updates)

    def rng(self, purpose: str) -> np.random.Generator:
        """Return a generator for a check's own probe signals."""
        return Key(self.seed).child("validation", purpose).numpy()

    def trial_seed(self, purpose: str, trial: int) -> int:
        return Key(self.seed).child("validation", purpose, trial).integer()

    def send(self, link: Link, *, capture: bool = False) -> Reception:
        """Send the updates through ``link``, in round 0 of the seed."""
        return link.aggregate(self.updates, seed=self.seed, capture=capture)

    def capture(self, link: AirLink, updates: np.ndarray | None = None) -> Signals:
        """Return the signals of round 0 through ``link``, by default for the bench's updates."""
        updates = self.updates if updates is None else updates
        signals = link.aggregate(updates, seed=self.seed, capture=True).signals
        assert signals is not None
        return signals

    @cached_property
    def radio(self) -> AirLink:
        """The link at waveform fidelity, with its impairments."""
        assert isinstance(self.link, AirLink)
        radio = changed(self.link, fidelity="waveform")
        if radio.snr_db is None:
            return radio
        return changed(radio, snr_db=min(radio.snr_db, _HIGHEST_SNR_DB))

    @cached_property
    def plain(self) -> AirLink:
        """The link `radio` without impairments or further stages.

        It has ideal hardware, perfect channel knowledge and a prefix that covers the channel.
        """
        bank = changed(self.radio.waveform, prefix=None, block=self.frame.symbols)
        if bank.standard_numerology:
            bank = _Covering(standard=self.radio.waveform, oversampling=bank.oversampling)
        ideal = changed(self.radio, transmitter=None, receiver=None, pilots=None, interleave=False)
        ideal = changed(ideal, csi_age_seconds=None)
        return changed(
            ideal, waveform=bank, impairments=Impairments(), median_clip=None, privacy=None
        )

    @cached_property
    def probe_link(self) -> AirLink:
        """A link with the waveform of `plain` over a constant channel, which drops no value."""
        keys = {"channel": "constant", "sigma_g": 1e-3, "interleave": False}
        link = make_link(keys | {"bandwidth_hz": self.link.bandwidth_hz})
        assert isinstance(link, AirLink)
        return changed(link, waveform=self.plain.waveform)

    def gaussian_probe(self, purpose: str, clients: int) -> np.ndarray:
        """Draw updates that fill whole blocks, and put every client at its power budget."""
        draws = self.rng(purpose).normal(size=(clients, self.long_updates.shape[1]))
        return draws / np.sqrt(np.mean(draws**2, axis=1, keepdims=True))

    @cached_property
    def frame(self) -> Frame:
        """The block layout of `radio`."""
        frame = self.capture(self.radio, np.ones((1, 1))).frame
        if frame.length * frame.bank.oversampling > MAX_BLOCK_SAMPLES:
            raise InputError(
                f"link.waveform.block: validate takes blocks of up to {MAX_BLOCK_SAMPLES} samples; "
                "shorten it or lower the oversampling"
            )
        return frame

    @cached_property
    def signals(self) -> Signals:
        """The signals of round 0 through `radio`."""
        return self.capture(self.radio)

    @property
    def long_updates(self) -> np.ndarray:
        """The updates repeated to whole blocks, enough to measure a power to a few percent."""
        d = 2 * self.frame.symbols * math.ceil(_NOISE_SYMBOLS / self.frame.symbols)
        return self.updates.take(np.arange(d), axis=1, mode="wrap")

    @property
    def brief_updates(self) -> np.ndarray:
        """The shortest updates for which the scheme plans as it does for the whole ones."""
        return self.updates if self.radio.transceiver.reads_levels else np.ones((self.clients, 1))

    def sends(self, link: AirLink, seed: int) -> bool:
        """Return whether any client transmits in round 0 of ``seed``."""
        return bool(link.aggregate(self.brief_updates, seed=seed).per_client["sent"].any())

    def audible(self) -> "Bench":
        """Return this bench, with another seed if no client transmits in its round 0."""
        if not isinstance(self.link, AirLink):
            return self
        seeds = [self.seed, *(self.trial_seed("audible", t) for t in range(_SEEDS_TRIED))]
        heard = (s for s in seeds if self.sends(self.radio, s) and self.sends(self.plain, s))
        seed = next(heard, self.seed)
        return self if seed == self.seed else replace(self, seed=seed)

    @property
    def grid(self) -> Grid:
        return self.link.grid(population=self.clients)

    @cached_property
    def taps(self) -> Taps:
        """The channel's taps in round 0."""
        return self.link.channel.draw(Key(self.seed), range(self.clients), self.grid)

    @cached_property
    def power(self) -> float:
        """The channel's mean power gain E|H|²."""
        return self.link.channel.moments(Key(self.seed), self.grid).power

    @cached_property
    def channel_without_path_loss(self) -> Channel:
        """The channel without path loss, so that all clients have the same fading distribution."""
        return changed(self.link.channel, path_loss=False, path_loss_exponent=None)

    @cached_property
    def level(self) -> AirLink:
        """The link `plain` over `channel_without_path_loss`.

        It has symbol fidelity, unless Doppler needs samples.
        """
        fidelity = "waveform" if self.link.channel.varies else "symbol"
        return changed(self.plain, channel=self.channel_without_path_loss, fidelity=fidelity)

    def on_the_air(self, updates: np.ndarray) -> tuple[torch.Tensor, float]:
        """Return the values [1, N, d] that the scheme encodes in round 0, and their unit."""
        values, ids = torch.from_numpy(updates)[None], tuple(range(len(updates)))
        if not (grid := self.radio.transceiver.shared_grid):
            return values, 1.0
        slot = Slot(Key(self.seed), range(1), ids, *updates.shape)
        span = grid.spans(values).amax(1)
        return grid.rounded(values, span, slot.draws("rounding").for_clients(ids)), float(span)

    def noise_deviation(self, link: AirLink, updates: np.ndarray) -> float:
        """Return the noise's standard deviation on each real part of a sample.

        It follows from the definitions of ``sigma_g`` and ``snr_db``.
        """
        if (sigma_g := sigma_g_of(link)) is not None:
            return len(updates) * sigma_g
        scale = float(link.coder.scale(link.coder.level(self.on_the_air(updates)[0])))
        return scale * math.sqrt(self.power / 2) * 10 ** (-link.snr_db / 20)


def sigma_g_of(link: Link) -> float | None:
    """Return the σ_g that sets the link's noise, or None if the noise is set otherwise."""
    return link.transceiver.fixed_noise if isinstance(link, AirLink) else None


def response(taps: Taps, frequencies: np.ndarray) -> np.ndarray:
    """Compute H [..., antennas, frequencies] by its defining sum, at fractions of the bandwidth."""
    lags = taps.first_lag + np.arange(taps.gains.shape[-1])
    return taps.gains.numpy() @ np.exp(-2j * np.pi * np.outer(lags, frequencies))


def recording_plans(link: AirLink) -> tuple[AirLink, list[tuple[Csi, Plan]]]:
    """Return a copy of the link, and a list in which it records its scheme's CSI and plans.

    Each entry has a leading batch axis. The plans are recorded and not computed again, because an
    iterative search can magnify a difference in rounding.
    """
    scheme, seen = link.transceiver.model_copy(), []

    def plan(csi: Csi) -> Plan:
        told = replace(csi, response=csi.response.reshape(-1, *csi.response.shape[-3:]).clone())
        decided = type(scheme).plan(scheme, csi)
        seen.append((told, checked(decided, told)))
        return decided

    vars(scheme)["plan"] = plan
    return changed(link, transceiver=scheme), seen


def planning(link: AirLink, seed: int, clients: int) -> tuple[Csi, Plan]:
    """Return the CSI that the scheme gets for equal uploads in round 0, and its plan."""
    link, seen = recording_plans(link)
    link.aggregate(np.ones((clients, 1)), seed=seed)
    csi, plan = seen[0]
    return replace(csi, response=csi.response[0]), Plan(plan.precoder[0], plan.combiner[0])


def without_noise(link: AirLink) -> AirLink:
    """Return the link with negligible noise, through whichever key sets the noise."""
    return changed(link, sigma_g=0.0) if link.snr_db is None else changed(link, snr_db=300.0)


def thinned(points: pd.DataFrame) -> pd.DataFrame:
    """Return evenly spaced rows of ``points``, few enough for a scatter plot."""
    return points.iloc[:: math.ceil(len(points) / _SHOWN_POINTS) | 1]


def parts(values: np.ndarray) -> np.ndarray:
    """Return the real and imaginary parts of complex ``values`` as one flat array."""
    return np.ascontiguousarray(values, dtype=complex).view(float).ravel()
