"""The encoding of uploads as symbols, and their decoding, for a batch of rounds."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from otaflsim.core.draws import Draws
from otaflsim.core.lazy import torch
from otaflsim.links.batch import RunningSum, stacked, unbatch
from otaflsim.links.plan import BlockWeights
from otaflsim.links.scheme import Scheme
from otaflsim.waveforms import Frame


@dataclass(frozen=True)
class Coder:
    """Calls a scheme's coding methods on tensors that have a leading batch axis.

    `Scheme` describes each method.
    """

    scheme: Scheme
    is_real: bool = False
    """Whether each waveform carries one real entry in place of two, as under ``packing =
    "real"``."""

    @property
    def packs_plainly(self) -> bool:
        """Whether encoding only pairs the entries up as complex symbols."""
        return self.scheme.sends_linearly and not self.is_real

    def uses(self, d: int) -> int:
        return d if self.is_real else self.scheme.uses(d)

    def encode(self, uploads: torch.Tensor, draws: Draws) -> torch.Tensor:
        if self.is_real:
            return torch.complex(uploads, torch.zeros_like(uploads))
        if type(self.scheme).encode is not Scheme.encode:  # it may draw anew in each round
            uploads = uploads.expand(len(draws.rounds), -1, -1)
        if self.scheme.is_batched("encode"):
            return self.scheme.encode(uploads, draws)
        copies = map(torch.clone, uploads)  # a plug-in may work in place
        return stacked([self.scheme.encode(x, draws.member(i)) for i, x in enumerate(copies)])

    def decode(self, symbols: torch.Tensor, levels: torch.Tensor, d: int) -> torch.Tensor:
        if self.is_real:
            return symbols.real.contiguous()
        return self._call("decode", [symbols, levels], d)

    def receive(
        self,
        antennas: Iterable[torch.Tensor],
        frame: Frame,
        combiner: BlockWeights,
        senders: BlockWeights | None,
        levels: torch.Tensor,
        d: int,
    ) -> torch.Tensor:
        """Combine and decode the bins [batch, blocks, K] of each antenna, to give [batch, d].

        ``senders`` counts the clients on each bin, if the scheme `counts_senders`.
        """
        uses, total = self.uses(d), RunningSum()

        def decoded(bins: torch.Tensor) -> torch.Tensor:
            symbols = frame.despread(bins, uses)
            if senders is not None:
                counts = senders.apply(frame.spread(symbols.new_ones(1, 1, uses)))[:, 0]
                counts = frame.despread(counts, uses).real.round()
                symbols = self._call("nearest_sum", [symbols, counts])
            return self.decode(symbols, levels, d)

        is_apart = self.scheme.decodes_each_antenna
        for antenna, bins in enumerate(antennas):
            weighted = combiner.of(range(antenna, antenna + 1)).apply(bins[:, None])[:, 0]
            total.add(decoded(weighted) if is_apart else weighted)
        return total.value / combiner.values.shape[-3] if is_apart else decoded(total.value)

    def level(self, uploads: torch.Tensor) -> torch.Tensor:
        return self._call("level", [uploads])

    def scale(self, levels: torch.Tensor) -> torch.Tensor:
        return levels.amax(-1) if self.is_real else self._call("scale", [levels]).reshape(-1)

    def _call(self, name: str, batches: list[torch.Tensor], *others: Any) -> torch.Tensor:
        method, size = getattr(self.scheme, name), len(batches[0])
        if self.scheme.is_batched(name):
            return method(*batches, *others)
        each = zip(*(unbatch(batch, size) for batch in batches), strict=True)
        return stacked([method(*map(torch.clone, own), *others) for own in each])
