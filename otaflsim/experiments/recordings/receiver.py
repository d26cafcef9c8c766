"""Holds the receiver of an exported round, which decodes a recording with its stored plan."""

import math
import zipfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import torch

from otaflsim.core.errors import InputError
from otaflsim.core.files import replacing
from otaflsim.core.keys import Key
from otaflsim.core.settings import Table
from otaflsim.links import AirLink
from otaflsim.links.batch import Rows
from otaflsim.links.coder import Coder
from otaflsim.links.costs import Charge
from otaflsim.links.plan import BlockWeights
from otaflsim.links.reception import ReceiverPlan
from otaflsim.links.state import Memory
from otaflsim.links.transport import BatchReception, Slot, Transmission
from otaflsim.waveforms import Frame
from otaflsim.waveforms.synchronisation import Template

_LAYOUT = ("symbols", "prefix", "advance", "guard", "extra", "period")
_SCALARS = ("rms", "noise", "is_interleaved", "error_feedback")


@dataclass
class _Recorded(Transmission):
    """A transmission whose ``samples`` [antennas, T] were recorded, so no client sends."""

    coder: Coder
    plan: ReceiverPlan
    samples: torch.Tensor
    slot: Slot
    memory: Memory

    def add(self, rows: Rows, values: torch.Tensor) -> None:
        raise NotImplementedError("a recording holds all that was sent")

    def close(self, side_values: int) -> BatchReception:
        plan, size = self.plan, self.slot.size
        bins, weights = plan.frame.demodulate(self.samples)[:, None], (plan.combiner, plan.senders)
        estimate = self.coder.receive(bins, plan.frame, *weights, plan.levels[None], size)
        estimate = estimate * plan.span
        unknown = torch.full([1, len(self.slot.senders)], math.nan)
        noise = torch.tensor([plan.noise], dtype=torch.float64)
        return BatchReception(estimate, unknown[:, 0], Charge(), unknown, unknown, noise)


@dataclass(frozen=True)
class Receiver:
    """The server's receiver for round 0 of a seed, in which ``clients`` each send ``d`` entries."""

    link: AirLink
    seed: int
    clients: tuple[int, ...]
    population: int
    d: int
    template: Template
    plan: ReceiverPlan

    @property
    def sample_rate(self) -> float:
        return self.link.bandwidth_hz * self.plan.frame.bank.oversampling

    def decode(self, payload: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
        """Estimate the mean [d] from samples [antennas, T] in the units of the `template`."""
        plan, place = self.plan, (Key(self.seed), range(1), self.clients, self.population)
        # The plan says whether the round was interleaved, as the keys that decided it may be gone.
        link = self.link.model_copy(update={"interleave": plan.is_interleaved, "attack": None})
        slot = Slot(*place, self.d, error_feedback=plan.error_feedback)
        samples = torch.from_numpy(payload / plan.rms).to(dtype.to_complex())
        transport = link.transport(slot, link.coded(partial(_Recorded, link.coder, plan, samples)))
        [estimate] = transport(slot, Memory(link.start())).close(0).estimate
        return estimate.to(dtype)

    def save(self, path: Path) -> None:
        template, plan = self.template, self.plan
        arrays: Table = {
            "preamble": template.preamble,
            "payload": template.payload,
            "postamble": template.postamble,
            "amble_symbols": template.symbols,
            "layout": [getattr(plan.frame, name) for name in _LAYOUT],
            "combiner": plan.combiner.values.resolve_conj().numpy(),
            "every": plan.combiner.every,
            "levels": plan.levels.numpy(),
            "span": plan.span,
        } | {name: getattr(plan, name) for name in _SCALARS}
        if plan.senders:
            arrays["senders"] = plan.senders.values.numpy()
        with replacing(path) as scratch, scratch.open("wb") as file:
            np.savez(file, **arrays)

    @classmethod
    def load(
        cls, path: Path, link: AirLink, seed: int, clients: tuple[int, ...], population: int, d: int
    ) -> Self:
        try:
            # np.load leaves a file that it opened itself open if the archive is damaged.
            with path.open("rb") as file, np.load(file) as stored:
                template = Template(
                    stored["preamble"],
                    int(stored["payload"]),
                    stored["postamble"],
                    int(stored["amble_symbols"]),
                )
                every, senders = int(stored["every"]), None
                if "senders" in stored:
                    senders = BlockWeights(torch.from_numpy(stored["senders"]), every)
                plan = ReceiverPlan(
                    Frame(link.waveform, *stored["layout"].tolist()),
                    BlockWeights(torch.from_numpy(stored["combiner"]), every),
                    levels=torch.from_numpy(stored["levels"]),
                    senders=senders,
                    span=float(stored.get("span", 1)),
                    **{name: stored[name].item() for name in _SCALARS},
                )
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            raise InputError(f"{path} is damaged or missing; export the round again") from None
        return cls(link, seed, clients, population, d, template, plan)
