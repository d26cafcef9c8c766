"""A link with a surface: its phases in a round, and the moments of the channel that results.

Schemes see E|H|² = 1, and analog divides by E|H|. Under optimised phases neither has a closed form,
so both are measured once, on draws of their own. The noise is scaled by the same measured power, so
an error in it changes no client's SNR.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

from otaflsim.channels.base import Grid, Taps
from otaflsim.channels.noise import complex_normal
from otaflsim.channels.surface import Cascade, Surface
from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.links.budget import LinkBudget
from otaflsim.links.estimators import Estimator
from otaflsim.links.fading import Fading
from otaflsim.links.phase_search import max_min_phases
from otaflsim.links.radio import Radio
from otaflsim.links.transmission import Transmission

_CLIENT_DRAWS, _FEWEST_ROUNDS, _MOST_ROUNDS = 2**14, 16, 2048
_BATCH = 2**17  # complex numbers at once


@dataclass(frozen=True)
class Reflection:
    """A surface in one link. Two that are equal share their measured moments."""

    surface: Surface
    budget: LinkBudget
    estimator: Estimator
    """Gives the estimates of the paths, from which the phases are chosen."""
    chooser: tuple[type, str]
    """What tells one ``choose`` from another: the scheme's class and settings."""
    choose: Callable[[Cascade], torch.Tensor | None] = field(compare=False)

    def added_to(self, radio: Radio, transmission: Transmission) -> Radio:
        """``radio``, whose fading is the direct path, with the surface set for its senders."""
        direct, noise = radio.fading, radio.noise.level
        key, grid, power = direct.key, direct.grid, direct.taps.mean_power.numpy()
        through = self.element_power(key, grid, power, direct.clients)
        first, second = self.surface.hops(key, direct.clients, grid, direct.channel.correlation)
        first = first * torch.from_numpy(np.sqrt(through))[:, None]
        paths = Cascade(direct.taps.gains[None, ..., 0], first[None], second[None], noise.power)
        draws = key.child("phases", grid.round)
        [response] = self.responses(paths, power[None], through[None], draws, direct.clients)

        # Without path loss, the seed and the size of the population change nothing.
        place = Key(0), grid.of_any_client
        if direct.channel.path_loss:
            place = key, replace(grid, round=0)
        measured = _measure(self, *place, len(power), noise.power)
        expected = (power + self.surface.elements * through) / measured.untuned_power
        fading = _Reflected(direct, response, torch.from_numpy(expected), measured)

        level = noise.after_gain(measured.power, measured.mean * direct.rms)
        control = radio.control
        if control.snr_db is not None:
            control = replace(control, snr_db=control.snr_db + 10 * math.log10(measured.power))
        probes = self.surface.elements if self.surface.phases == "optimised" else 0
        noise_with = replace(radio.noise, level=level)
        return replace(radio, fading=fading, noise=noise_with, control=control, probes=probes)

    def element_power(self, key: Key, grid: Grid, direct: np.ndarray, ids: object) -> np.ndarray:
        """The mean power through one element, in the units of the clients' ``direct`` powers."""
        if not (self.surface.position_m and self.budget.cell):
            return direct * 10 ** (self.surface.gain_db / 10)
        gains = self.surface.placed_gains(self.budget.cell, key.child("geometry"), grid.population)
        return gains[np.asarray(ids)] / self.budget.propagation.mean_path_gain(key, grid)

    def responses(
        self, paths: Cascade, direct: np.ndarray, through: np.ndarray, key: Key, ids: Sequence[int]
    ) -> torch.Tensor:
        """H [rounds, N, antennas], for ``paths`` with a leading axis of rounds.

        ``direct`` and ``through`` [rounds, N] are the mean powers of a client's paths.
        """
        if self.surface.phases == "random":
            shape = len(paths.direct), self.surface.elements
            phases = torch.from_numpy(key.numpy().uniform(0, 2 * math.pi, shape))
        else:
            known = self._estimated(paths, direct, through, key, ids)
            chosen = list(self._chosen(known))
            phases = torch.stack(chosen) if chosen else max_min_phases(known)
        return paths.response(self.surface.rounded(phases))

    def _estimated(
        self, paths: Cascade, direct: np.ndarray, through: np.ndarray, key: Key, ids: Sequence[int]
    ) -> Cascade:
        """The paths as L + 1 pilots under orthogonal phases show them. The hop S is known."""
        if self.estimator == Estimator():
            return paths
        rounds, _, antennas = paths.direct.shape
        shape = rounds, antennas + self.surface.elements
        draws = [complex_normal(key.child("error", id).numpy(), shape) for id in ids]
        errors = torch.from_numpy(np.stack(draws, 1)).tensor_split([antennas], -1)
        powers = (torch.from_numpy(power)[..., None] for power in (direct, through))
        noise = torch.tensor(paths.noise / (self.surface.elements + 1), dtype=torch.float64)
        noises = noise, noise / paths.to_server.abs().square().sum(1, keepdim=True)
        gains = paths.direct, paths.to_surface
        first, second = map(self.estimator.of_paths, gains, powers, noises, errors)
        return replace(paths, direct=first, to_surface=second)

    def _chosen(self, paths: Cascade) -> Iterator[torch.Tensor]:
        """The scheme's own phases for each round; nothing, if it leaves them to the search."""
        rounds = zip(paths.direct, paths.to_surface, paths.to_server, strict=True)
        for index, (direct, first, second) in enumerate(rounds):
            found = self.choose(Cascade(direct.clone(), first.clone(), second.clone(), paths.noise))
            if found is None and not index:
                return
            phases = torch.as_tensor(found) if isinstance(found, np.ndarray) else found
            if (
                not isinstance(phases, torch.Tensor)
                or phases.is_complex()
                or phases.shape != (self.surface.elements,)
                or not phases.isfinite().all()
            ):
                raise InputError(
                    f"link.scheme: surface_phases must return {self.surface.elements} finite real "
                    "angles in radians, as a tensor; mend it"
                )
            yield phases.detach().to("cpu", torch.float64)


@dataclass(frozen=True)
class _Measured:
    """Of the whole channel, where the population's direct paths have E|H|² = 1."""

    power: float
    mean: float
    untuned_power: float
    """E|H|² under random phases."""
    law: torch.Tensor
    """Draws of |H|/√`power`."""


@lru_cache(maxsize=256)
def _measure(reflection: Reflection, key: Key, grid: Grid, senders: int, noise: float) -> _Measured:
    """Over rounds in which so many ``senders`` are drawn uniformly."""
    channel, elements = reflection.budget.propagation, reflection.surface.elements
    rng = Key(0).child("surface").numpy()
    rounds = min(max(_CLIENT_DRAWS // senders, _FEWEST_ROUNDS), _MOST_ROUNDS)
    power, ids = np.ones((rounds, senders)), None
    if channel.path_loss:
        ids = np.stack([rng.choice(grid.population, senders, replace=False) for _ in power])
        drawn, places = np.unique(ids, return_inverse=True)
        powers = Fading(channel, key, drawn.tolist(), grid).taps.mean_power.numpy()
        power = powers[places.reshape(ids.shape)]
    through = reflection.element_power(key, grid, power, ids)

    fading = np.asarray(channel.sample(rng, power.size, grid), complex).reshape(*power.shape, -1)
    direct = fading * np.sqrt(power / np.mean(abs(fading) ** 2))[..., None]
    step, sizes = max(1, _BATCH // ((senders + grid.antennas) * elements)), []
    for start in range(0, rounds, step):
        part, gains = direct[start : start + step], through[start : start + step, :, None]
        first = complex_normal(rng, (len(part), senders, elements)) * np.sqrt(gains)
        second = complex_normal(rng, (len(part), grid.antennas, elements))
        hops = torch.from_numpy(first), torch.from_numpy(second)
        paths = Cascade(torch.from_numpy(part), *hops, noise)
        means, draws = (power[start : start + step], gains[..., 0]), Key(0).child("surface", start)
        sizes.append(reflection.responses(paths, *means, draws, range(senders)).abs())
    size = torch.cat(sizes)
    mean_power, untuned = float(size.square().mean()), float(np.mean(power + elements * through))
    law = size[..., 0].flatten() / math.sqrt(mean_power)
    return _Measured(mean_power, float(size.mean()), untuned, law)


class _Reflected(Fading):
    """It stands for a channel with E|H| = 1, as one under a link budget does."""

    def __init__(
        self, direct: Fading, response: torch.Tensor, mean_power: torch.Tensor, measured: _Measured
    ) -> None:
        super().__init__(direct.channel, direct.key, direct.clients, direct.grid)
        gains = response[..., None] / math.sqrt(measured.power)
        self._taps = replace(direct.taps, gains=gains, mean_power=mean_power)
        self._rms, self.law = math.sqrt(measured.power) / measured.mean, measured.law

    @cached_property
    def taps(self) -> Taps:
        return self._taps

    @property
    def rms(self) -> float:
        return self._rms
