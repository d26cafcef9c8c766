"""The tasks of Park, Jang, Simeone and Kang, "Learning to Demodulate from Few Pilots" (2020)."""

import cmath
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from otaflsim.channels.base import Grid
from otaflsim.channels.flat import Rayleigh
from otaflsim.channels.noise import complex_normal
from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.data import DataConfig
from otaflsim.frontends.base import Burst
from otaflsim.frontends.iq import IqImbalance
from otaflsim.tasks.base import Client, Tasks

CONSTELLATIONS = {
    "4pam": np.array([-3, 3, -1, 1], complex),
    "16qam": np.array([-3, -3, 1, 1, -3, 3, 1, -1, 3, 3, -1, -1, 3, -3, -1, 1])
    + 1j * np.array([-3, 1, 1, -3, 3, 1, -1, -3, 3, -1, -1, 3, -3, -1, 1, 3]),
}
"""The symbol of each label. Pilots run through the labels in order, again and again."""

_MOST_EPSILON, _MOST_DELTA = 0.15, math.radians(15)
_FADING, _GRID = Rayleigh(), Grid()


@dataclass(frozen=True)
class Demodulation(Tasks):
    """Demodulation tasks, in which each client is a device with its own channel.

    A sample is the I and Q of y = h·distort(s) + z, and its label is the symbol s.
    """

    @property
    def symbols(self) -> np.ndarray:
        return CONSTELLATIONS[str(self.config.modulation)]

    @property
    def classes(self) -> int:
        return len(self.symbols)

    @property
    def noise_power(self) -> float:
        """The noise power E|z|².

        The fading has unit mean power, and the distortion keeps the symbols' power.
        """
        assert self.config.symbol_snr_db is not None
        return float(np.mean(abs(self.symbols) ** 2) / 10 ** (self.config.symbol_snr_db / 10))

    def points(self, client: Client) -> np.ndarray:
        """Return the noiseless received constellation of a device, complex [classes]."""
        if self.config.modulation == "4pam":
            return self.symbols * (-1) ** client.number
        sent = self.symbols
        if self.config.iq_imbalance:
            shares = self.stream(client, "mixer").beta(5, 2, 2)
            sent = distort(sent, _MOST_EPSILON * shares[0], _MOST_DELTA * shares[1])
        return sent * _FADING.sample(self.stream(client, "fading"), 1, _GRID).item()

    def draw(self, client: Client) -> tuple[np.ndarray, np.ndarray]:
        (pilots, tested), count = self.sizes, self.classes
        payload = self.stream(client, "payload").integers(count, size=tested)
        labels = np.r_[np.arange(pilots) % count, payload]
        parts = ("train", pilots), ("test", tested)
        noise = np.concatenate([complex_normal(self.stream(client, p), (m,)) for p, m in parts])
        if self.config.modulation == "4pam":
            noise = math.sqrt(2) * noise.real
        received = self.points(client)[labels] + math.sqrt(self.noise_power) * noise
        return np.c_[received.real, received.imag], labels


def distort(symbols: np.ndarray, epsilon: float, delta: float) -> np.ndarray:
    """Map a + jb to (1 + ε)(a cos δ − b sin δ) + j(1 − ε)(b cos δ − a sin δ), at the same power.

    That is the front end ``iq``, followed by the complex gain of the in-phase branch.
    """
    cos, sin = math.cos(delta), math.sin(delta)
    in_phase = complex((1 + epsilon) * cos, -(1 - epsilon) * sin)
    quadrature = complex((1 - epsilon) * cos, (1 + epsilon) * sin)
    gain, phase = cmath.polar(quadrature / in_phase)
    mixer = IqImbalance(gain_db=20 * math.log10(gain), phase_deg=math.degrees(phase))
    unread = Burst(1.0, torch.ones(1), "transmitter", Key(0), ())
    mixed = mixer(torch.from_numpy(symbols)[None], unread, ())[0].numpy()
    return mixed * in_phase / math.hypot(1, epsilon)


def classical_error_rate(
    data: Mapping[str, Any],
    seed: int,
    pilots: int,
    channel: Literal["mmse", "ls", "widely-linear", "known"] = "mmse",
) -> float:
    """Return the symbol error rate of minimum-distance decisions on the new clients of a run.

    ``data`` is the run's ``[data]`` table, and ``seed`` is its seed. The receiver estimates the
    channel from a device's first ``pilots`` symbols s, in the way that ``channel`` names. ``mmse``
    estimates h = Σs*y / (Σ|s|² + E|z|²), and ``ls`` leaves out the noise term. Both ignore the IQ
    distortion. ``widely-linear`` fits y = μs + νs* by least squares. With ``known``, the receiver
    is told h and the distortion, which is the optimum.
    """
    config = DataConfig.parse(dict(data), "data")
    if config.name != "demodulation" or not config.new_clients:
        raise InputError('data: needs name = "demodulation" and some new_clients; set both')
    if channel not in ("mmse", "ls", "widely-linear", "known"):
        raise InputError(f"channel: expected mmse, ls, widely-linear or known, got {channel!r}")
    tasks = Demodulation(config, Key(seed))
    train, errors = tasks.sizes[0], []
    held = min(train - tasks.validation_size, config.samples_per_client or train)
    if not isinstance(pilots, int | np.integer) or not 1 <= pilots <= held:
        raise InputError(
            f"pilots: a device holds {held} training symbols; give 1 to {held}, not {pilots!r}"
        )
    for client in (client for client in tasks.clients if client.is_new):
        x, labels = tasks.draw(client)
        y, s = x @ [1, 1j], tasks.symbols[labels[:pilots]]
        if channel == "known":
            points = tasks.points(client)
        elif channel == "widely-linear":
            mu, nu = np.linalg.lstsq(np.c_[s, s.conj()], y[:pilots], rcond=None)[0]
            points = mu * tasks.symbols + nu * tasks.symbols.conj()
        else:
            ridge = tasks.noise_power if channel == "mmse" else 0
            points = np.vdot(s, y[:pilots]) / (np.vdot(s, s) + ridge) * tasks.symbols
        errors.append(abs(y[train:, None] - points).argmin(1) != labels[train:])
    return float(np.mean(errors))
