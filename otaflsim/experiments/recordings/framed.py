"""Frames a round's signals between a preamble and a postamble."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from otaflsim.channels.noise import complex_normal
from otaflsim.channels.superposition import superpose
from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.experiments import memory
from otaflsim.experiments.recordings.receiver import Receiver
from otaflsim.links import AirLink, Link, Reception, Signals
from otaflsim.waveforms.sigmf_files import MAX_RECORDING_SAMPLES
from otaflsim.waveforms.synchronisation import Template

_FEWEST_SYMBOLS = 4096
_PAYLOAD_PER_PREAMBLE = 16  # a longer frame needs a finer first guess of the carrier offset
_COPIES = 4  # the copies of the clients' waveforms that are held in memory


@dataclass(frozen=True)
class FramedRound:
    """The framed round 0 of a seed, in which ``clients`` send ``updates`` [N, d]."""

    link: Link
    seed: int
    updates: torch.Tensor
    clients: list[int]
    population: int

    @cached_property
    def simulated(self) -> Reception:
        self._check_size()
        place = Key(self.seed), self.clients, self.updates.shape[1]
        uplink = self.link.open(*place, round=0, population=self.population, capture=True)
        uplink.add(self.clients, self.updates)
        return uplink.close()

    @cached_property
    def signals(self) -> Signals:
        signals = self.simulated.signals
        assert signals is not None
        if not (signals.scale and signals.precoder.any() and math.isfinite(self.simulated.mse)):
            raise InputError("no client sends a finite signal in this round; try another seed")
        return signals

    @cached_property
    def ambles(self) -> list[torch.Tensor]:
        """The preamble and the postamble, each [N, T].

        They carry known QPSK symbols on every bin, precoded and scaled to the power budget.
        """
        signals, frame = self.signals, self.signals.frame
        rng = Key(self.seed).child("ambles").numpy()
        bins = torch.from_numpy(
            np.exp(0.5j * np.pi * rng.integers(4, size=(2, self._blocks, frame.bins)))
        )
        weights = signals.scale * signals.precoder[:, None]
        return [frame.modulate(own.to(weights) * weights) for own in bins]

    @cached_property
    def template(self) -> Template:
        signals = self.signals
        lags = signals.first_lag, signals.frame.bank.oversampling
        first, last = (superpose(sent, signals.gains, *lags).numpy() for sent in self.ambles)
        symbols = self._blocks * signals.frame.bins
        return Template(first.astype(complex), signals.rx.shape[1], last.astype(complex), symbols)

    @property
    def receiver(self) -> Receiver:
        assert isinstance(self.link, AirLink) and self.signals.receiver
        senders = tuple(self.clients), self.population, self.updates.shape[1]
        return Receiver(self.link, self.seed, *senders, self.template, self.signals.receiver)

    def sent(self, row: int) -> np.ndarray:
        """Return the frame [client antennas, T] that the client in ``row`` transmits."""
        first, last = self.ambles
        parts = (each.chunk(len(self.clients))[row] for each in (first, self.signals.tx, last))
        return torch.cat(list(parts), 1).numpy()

    def received(self) -> np.ndarray:
        """Return the frame [antennas, T] that the server receives."""
        first, last = self.noisy(self.template.ambles, "ambles")
        return np.concatenate([first, self.signals.output.numpy(), last], axis=1)

    def noisy(self, samples: np.ndarray, purpose: str) -> np.ndarray:
        """Add white noise with the same power as the payload's noise."""
        # The median is not affected by impulsive interference.
        rms = float(self.signals.noise.abs().double().median()) / math.sqrt(math.log(2))
        rng = Key(self.seed).child(purpose, "noise").numpy()
        return np.asarray(samples + rms * complex_normal(rng, samples.shape))

    @property
    def _blocks(self) -> int:
        frame = self.signals.frame
        payload = frame.blocks_in(self.signals.rx.shape[1])
        return math.ceil(max(_FEWEST_SYMBOLS / frame.bins, payload / _PAYLOAD_PER_PREAMBLE))

    def _check_size(self) -> None:
        if not isinstance(self.link, AirLink) or not self.link.makes_samples:
            raise InputError(
                "link: this link makes no samples to record; use an over-the-air scheme with "
                'link.fidelity = "waveform"'
            )
        frame, antennas = self.link.waveform.frame(), self.link.grid().antennas
        uses = self.link.coder.uses(self.link.compressed_size(self.updates.shape[1]))
        samples = frame.duration(frame.blocks(uses)) * frame.bank.oversampling
        if 2 * samples * antennas > MAX_RECORDING_SAMPLES:
            raise InputError(
                f"link: a payload of {samples * antennas:,} samples is over the limit of "
                f"{MAX_RECORDING_SAMPLES // 2:,}; use a smaller model, or a link.compressor"
            )
        waveforms = len(self.clients) * self.link.client_antennas + antennas
        held = _COPIES * waveforms * samples * 2 * self.updates.itemsize
        memory.require({("clients_per_round", "export fewer clients"): held})
