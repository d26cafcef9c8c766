"""A link with a surface: its phases in a round, and the moments of the channel that results.

Schemes see E|H|² = 1, and analog divides by E|H|. Under optimised phases neither has a closed form,
so both are measured once, on draws of their own. The noise is scaled by the same measured power, so
an error in it changes no client's SNR.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache

from otaflsim.channels.base import Grid
from otaflsim.channels.calibration import band_power, magnitudes
from otaflsim.channels.noise import complex_normal
from otaflsim.channels.surface import Cascade, Surface
from otaflsim.core.draws import Draws
from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.links.radio.budget import LinkBudget
from otaflsim.links.radio.estimators import Estimator
from otaflsim.links.radio.fading import CompositeFading, Fading
from otaflsim.links.radio.noise import NoiseOfEach
from otaflsim.links.radio.phase_search import max_min_phases
from otaflsim.links.radio.radio import Radio

_CLIENT_DRAWS, _FEWEST_ROUNDS, _MOST_ROUNDS = 2**14, 16, 2048
_FEWER_UNDER_MULTIPATH = 4  # as such draws are slow, and each has many frequencies
_BATCH = 2**17  # complex numbers at once


@dataclass(frozen=True)
class Reflection:
    """A reconfigurable surface in one link. Equal instances share their measured moments."""

    surface: Surface
    budget: LinkBudget
    estimator: Estimator
    """The estimator of the paths, from whose estimates the phases are chosen."""
    chooser: tuple[type, str]
    """The scheme's class and the link's settings, which identify ``choose`` in the cache."""
    choose: Callable[[Cascade], torch.Tensor | None] = field(compare=False)
    is_tdma: bool = False
    """Whether the clients send in turn, so that the surface is set anew for each."""

    def added_to(self, radio: Radio) -> Radio:
        """Return ``radio``, which has the direct path alone, with the surface set for it."""
        direct, noise = radio.fading, radio.noise.level
        key, grid, power = direct.key, direct.grid, direct.taps.mean_power.numpy()
        through = self.own_element_power(key, grid, power, direct.clients)
        nearest = direct.taps.gains[..., -direct.taps.first_lag]
        paths = Cascade(nearest, *self.hops(direct, through, key), noise.power)
        reflected = self.reflected(paths, power[None], through[None], direct.draws("phases"))

        # Without path loss, the seed and the size of the population change nothing.
        place = Key(0), grid.of_any_client
        if direct.channel.path_loss:
            place = key, replace(grid, round=0, time=None)
        measured = _measure(self, *place, len(power), noise.power, direct.taps.first_lag)
        expected = torch.from_numpy(_terms(power, through) @ measured.coefficients)
        unit = torch.full_like(expected, measured.power**-0.5)
        # It stands for a channel with E|H| = 1, as one under a link budget does.
        fading = CompositeFading(direct, unit, expected, reflected * measured.power**-0.5)
        fading.rms, fading.law = math.sqrt(measured.power) / measured.mean, measured.law
        fading.reflected_share = max(1 - 1 / measured.power, 0)

        assert not isinstance(noise, NoiseOfEach)
        level = noise.after_gain(measured.power, measured.mean * direct.rms)
        control = radio.control
        if control.snr_db is not None:
            control = replace(control, snr_db=control.snr_db + 10 * math.log10(measured.power))
        return replace(
            radio,
            fading=fading,
            noise=replace(radio.noise, level=level),
            control=control,
            surface_pilots=self.surface.elements if self.surface.phases == "optimised" else 0,
            surface_gain=measured.power,
        )

    def hops(
        self, direct: Fading, through: np.ndarray, server: Key
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Draw r [batch, N, elements] of mean power ``through`` [N], and the ``server``'s S."""
        rounds = direct.grid, len(direct.rounds), direct.channel
        first = self.surface.hop(direct.key.child("to surface"), direct.clients, *rounds)
        second = self.surface.hop(server.child("to server"), range(direct.grid.antennas), *rounds)
        return first * torch.from_numpy(np.sqrt(through))[:, None], second

    def element_power(self, direct: np.ndarray, places: np.ndarray, unit: float) -> np.ndarray:
        """Compute the mean power through one element for clients at ``places``, in metres.

        Like their ``direct`` powers, it is divided by the true gain ``unit``.
        """
        if not (self.surface.position_m and self.budget.cell):
            return direct * 10 ** (self.surface.gain_db / 10)
        return self.surface.placed_gains(self.budget.cell, places) / unit

    def own_element_power(
        self, key: Key, grid: Grid, direct: np.ndarray, ids: object
    ) -> np.ndarray:
        """Compute `element_power` for clients of our own cell."""
        if not (self.surface.position_m and self.budget.cell):
            return self.element_power(direct, np.zeros(0), 1.0)
        places = self.budget.cell.places(key.child("geometry"), grid.population)[np.asarray(ids)]
        return self.element_power(direct, places, self.budget.propagation.mean_path_gain(key, grid))

    def reflected(
        self, paths: Cascade, direct: np.ndarray, through: np.ndarray, draws: Draws
    ) -> torch.Tensor:
        """Set the phases, and return S·diag(θ)·r [batch, N, antennas] for a batch of ``paths``.

        ``direct`` and ``through`` [batch, N] are the mean powers of a client's paths.
        """
        if self.surface.phases == "random":
            shared = replace(draws, clients=None)
            phases = math.pi * shared.symmetric(1, self.surface.elements)
        else:
            phases = self._optimised(self._estimated(paths, direct, through, draws))
        return (
            paths.to_surface * torch.exp(1j * self.surface.rounded(phases))
        ) @ paths.to_server.mT

    def _optimised(self, known: Cascade) -> torch.Tensor:
        """Choose the phases [batch, N or 1, elements]."""
        if self.is_tdma:
            own = known.direct[:, :, None], known.to_surface[:, :, None], known.to_server[:, None]
            return max_min_phases(Cascade(*own, known.noise))
        chosen = list(self._chosen(known))
        return (torch.stack(chosen) if chosen else max_min_phases(known))[:, None]

    def _estimated(
        self, paths: Cascade, direct: np.ndarray, through: np.ndarray, draws: Draws
    ) -> Cascade:
        """Estimate the paths from L + 1 pilots under orthogonal phases. The hop S is known."""
        if self.estimator == Estimator():
            return paths
        antennas = paths.direct.shape[-1]
        errors = draws.child("error").complex_normal(antennas + self.surface.elements)
        powers = (torch.from_numpy(power)[..., None] for power in (direct, through))
        noise = torch.tensor(paths.noise / (self.surface.elements + 1), dtype=torch.float64)
        noises = noise, noise / paths.to_server.abs().square().sum(1, keepdim=True)
        gains, parts = (paths.direct, paths.to_surface), errors.tensor_split([antennas], -1)
        first, second = map(self.estimator.estimate_paths, gains, powers, noises, parts)
        return replace(paths, direct=first, to_surface=second)

    def _chosen(self, paths: Cascade) -> Iterator[torch.Tensor]:
        """Yield the scheme's own phases for each round, or nothing if it chooses none."""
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
                    "angles in radians, as a tensor; correct what it returns"
                )
            yield phases.detach().to("cpu", torch.float64)


@dataclass(frozen=True)
class _SurfaceMoments:
    """The moments of the total channel, when the population's direct paths have E|H|² = 1."""

    power: float
    mean: float
    coefficients: np.ndarray
    """The coefficients of the `_terms` that give a client's own E|H|², relative to `power`."""
    law: torch.Tensor
    """Samples of |H|/√`power`."""


def _terms(direct: np.ndarray, through: np.ndarray) -> np.ndarray:
    """List the terms [..., 3] of E|H|²: each path's power, and their cross term if aligned."""
    return np.stack([direct, through, np.sqrt(direct * through)], -1)


@lru_cache(maxsize=256)
def _measure(
    reflection: Reflection, key: Key, grid: Grid, senders: int, noise: float, first_lag: int
) -> _SurfaceMoments:
    """Measure the moments over rounds in which so many ``senders`` are drawn uniformly."""
    from scipy.optimize import nnls

    channel, elements = reflection.budget.propagation, reflection.surface.elements
    rng = Key(0).child("surface").numpy()
    draws = _CLIENT_DRAWS // (1 if channel.flat else _FEWER_UNDER_MULTIPATH)
    rounds = min(max(draws // senders, _FEWEST_ROUNDS), _MOST_ROUNDS)
    power, ids = np.ones((rounds, senders)), None
    if channel.path_loss:
        ids = np.stack([rng.choice(grid.population, senders, replace=False) for _ in power])
        drawn, places = np.unique(ids, return_inverse=True)
        theirs = Fading(channel, key, drawn.tolist(), grid).taps.mean_power.numpy()
        power = theirs[places.reshape(ids.shape)]
    through = reflection.own_element_power(key, grid, power, ids)

    taps = np.asarray(channel.sample(rng, power.size, grid), complex)
    taps = taps.reshape(*power.shape, *taps.shape[1:])
    taps = taps * np.sqrt(power / band_power(taps, grid.occupied).mean())[..., None, None]
    step = max(1, _BATCH // ((senders + grid.antennas) * max(elements, taps.shape[-1])))
    mean, powers, law = 0.0, [], []
    for start in range(0, rounds, step):
        part, gains = taps[start : start + step], through[start : start + step]
        first = complex_normal(rng, (len(part), senders, elements)) * np.sqrt(gains)[..., None]
        second = complex_normal(rng, (len(part), grid.antennas, elements))
        direct, *hops = map(torch.from_numpy, (part[..., -first_lag], first, second))
        own = Draws(Key(0).child("surface"), range(start, start + len(part)), range(senders))
        paths = Cascade(direct, hops[0], hops[1], noise)
        direct += reflection.reflected(paths, power[start : start + step], gains, own)
        sizes = magnitudes(part, grid.occupied)
        mean += sizes.mean() * len(part) / rounds
        powers.append(np.square(sizes).mean((2, 3)).ravel())
        law.append(sizes[:, :, 0, :: sizes.shape[-1] // (1 if channel.flat else 4)].ravel())
    each, untuned = np.concatenate(powers), (power + elements * through).ravel()
    # Shared phases serve all clients alike. Set for one client, they gain more the nearer it is.
    coefficients = np.array([1, elements, 0]) / untuned.mean()
    if reflection.is_tdma and reflection.surface.phases == "optimised":
        terms = _terms(power, through).reshape(-1, 3) / untuned[:, None]
        lengths = np.linalg.norm(terms, axis=0)
        coefficients = nnls(terms / lengths, each / untuned)[0] / lengths / each.mean()
    normalised = torch.from_numpy(np.concatenate(law) / math.sqrt(each.mean()))
    return _SurfaceMoments(float(each.mean()), float(mean), coefficients, normalised)
