"""Reads the exports of formats 1 and 2. Those of format 1 lack the receiver's plan."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from otaflsim.channels.base import Channel, Grid, Taps
from otaflsim.channels.flat import FlatChannel, Rayleigh
from otaflsim.channels.rayleigh_taps import RayleighTaps
from otaflsim.core.draws import Draws
from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.settings import Table
from otaflsim.experiments import tables
from otaflsim.experiments.store.migrate.keys import default_block, spelt_out
from otaflsim.experiments.store.migrate.old import Old
from otaflsim.links import AirLink, Cascade, Link, make_link
from otaflsim.links.over_the_air import OverTheAir
from otaflsim.links.planning import Planner
from otaflsim.links.radio.estimators import Estimator
from otaflsim.links.radio.fading import Fading
from otaflsim.links.radio.radio import Radio
from otaflsim.links.radio.reflection import Reflection
from otaflsim.links.reception import ReceiverPlan
from otaflsim.links.state import Memory
from otaflsim.links.transport import Slot, Transmission
from otaflsim.waveforms.dft_spread import DftSpread
from otaflsim.waveforms.nr import NewRadio

FIRST_WITH_A_PLAN, FIRST_WITH_NR_ORDER = 2, 3  # formats of exports
_FOLDER_FORMAT = 2  # of the release that wrote format 1
_GROUP = 64


def as_it_was_sent(plan: ReceiverPlan) -> ReceiverPlan:
    """Give ``plan`` the NR transform precoding of these formats, with line 0 of the DFT on DC."""
    bank = plan.frame.bank
    if not (isinstance(bank, NewRadio) and bank.transform_precoding):
        return plan
    return replace(plan, frame=replace(plan.frame, bank=DftSpread(oversampling=bank.oversampling)))


def replanned(table: Table, taps: Path, first_lag: int) -> tuple[Link, list[str]]:
    """Build the link of an old export, which plans from its ``taps`` as if it knew them exactly.

    A list is returned with the link. Once the link has sent the round, the list holds the reasons
    why its plan may differ from the export's. The interleaver and the compressors still draw from
    the seed as they did then.
    """
    old, stored = Old(tables.flatten({"link": table}), _FOLDER_FORMAT), _read(taps)[None]
    flat = spelt_out(_block(old, first_lag, stored.shape[-1]) | old.flat, _FOLDER_FORMAT)
    if flat.get("link.budget") == "average" and old.has("link.power"):
        del flat["link.budget"]  # refused today, and the default where the power is no maximum
    # It is too late for advice on a round that was already sent.
    with warnings.catch_warnings(action="ignore"):
        link = make_link(tables.nest(flat)["link"])
    doubts = []
    if old.has("link.pilots") or old.get("link.impairments.csi_error"):
        doubts.append("this export lacks its channel estimate, so the true channel stands in")

    class Replanned(AirLink):
        def check_clock(self, has_clock: bool) -> None:
            """Accept any clock, because a single round is the same under any ``correlation``."""

        def radio(self, slot: Slot) -> Radio:
            radio = self._direct_radio(slot)
            radio.fading.taps = _first_taps(radio.fading)
            if surface := self._reflection:
                radio = replace(_OldReflection(**vars(surface)), estimator=Estimator()).added_to(
                    radio
                )
            drawn = radio.fading.taps
            if stored.shape[:3] != drawn.gains.shape[:3]:
                raise InputError(f"{taps}: is not of this round's clients and antennas; restore it")
            # The file has the recordings' gain in it. The channel of the same seed gives the scale.
            # Where the two agree the draw is kept, as the file may be in single precision.
            gains = stored * (drawn.gains.norm() / stored.norm())
            if (
                gains.shape != drawn.gains.shape
                or (gains - drawn.gains).norm() > 1e-4 * gains.norm()
            ):
                doubts.append("this export lacks its channel's mean gain, which is estimated")
                radio.fading.taps = replace(drawn, gains=gains, first_lag=first_lag)
            return replace(radio, estimator=Estimator(), csi_age_seconds=None)

        def _over_the_air(self, slot: Slot, memory: Memory) -> Transmission:
            # That release neither held a plan to the power nor corrected for a scheduler's choice.
            planner = Planner(self.coder, power_is_maximum=False)
            return OverTheAir(planner, self.radio(slot), self.cell_radio, memory, on_samples=True)

    return Replanned.model_construct(link.model_fields_set, **vars(link)), doubts


def _first_taps(fading: Fading) -> Taps:
    """Draw the taps of round 0 as 0.2.0 did. Only flat and ``multipath`` fading have changed."""
    channel, grid, taps = fading.channel, fading.grid, fading.taps
    if not isinstance(channel, FlatChannel | RayleighTaps):
        return taps
    gains = _sampled(channel, fading.key, fading.clients, grid)
    scales = (taps.mean_power / channel._nominal_power(grid)).sqrt()
    return replace(taps, gains=gains * scales[:, None, None])


def _sampled(channel: Channel, key: Key, clients: Sequence[int], grid: Grid) -> torch.Tensor:
    """Draw [1, N, antennas, L]. Each group of consecutive clients had a generator of its own."""
    rows = []
    for group, row in (divmod(client, _GROUP) for client in clients):
        address = (group, 0) if isinstance(channel, FlatChannel) else (0, group)
        rows.append(channel.sample(key.child("fading", *address).numpy(), _GROUP, grid)[row].copy())
    return torch.from_numpy(np.stack(rows))[None]


class _OldReflection(Reflection):
    """A surface with the draws of 0.2.0."""

    def hops(
        self, direct: Fading, through: np.ndarray, server: Key
    ) -> tuple[torch.Tensor, torch.Tensor]:
        wide, antennas = replace(direct.grid, antennas=self.surface.elements), direct.grid.antennas
        first = _sampled(Rayleigh(), server.child("to surface"), direct.clients, wide)
        second = _sampled(Rayleigh(), server.child("to server"), range(antennas), wide)
        return first[..., 0] * torch.from_numpy(np.sqrt(through))[:, None], second[..., 0]

    def reflected(
        self, paths: Cascade, direct: np.ndarray, through: np.ndarray, draws: Draws
    ) -> torch.Tensor:
        if self.surface.phases != "random":
            return super().reflected(paths, direct, through, draws)
        shape = len(draws.rounds), self.surface.elements
        phases = torch.from_numpy(draws.round_key.numpy().uniform(0, 2 * np.pi, shape))
        return paths.response(self.surface.rounded(phases)) - paths.direct


def _block(old: Old, first_lag: int, taps: int) -> Table:
    """Return the default block length of that release, for the export's own taps."""
    block = default_block(old, max(0, -first_lag) + max(0, first_lag + taps - 1))
    return {} if old.part("link.waveform") == "nr" else {"link.waveform.block": block}


def _read(path: Path) -> torch.Tensor:
    try:
        return torch.from_numpy(np.load(path).astype(complex))
    except (OSError, ValueError, EOFError, AttributeError):
        raise InputError(f"{path} is damaged or missing; restore it") from None
