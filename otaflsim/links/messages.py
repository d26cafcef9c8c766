"""The messages of the digital uplink: their lengths, their fit to a slot, and their decoding."""

from __future__ import annotations

from bisect import bisect_right
from functools import cache
from numbers import Integral

from otaflsim.core.draws import Draws
from otaflsim.core.errors import InputError
from otaflsim.core.family import is_built_in
from otaflsim.core.lazy import torch
from otaflsim.core.norms import norms
from otaflsim.links.batch import ByClient, by_value, stacked, take
from otaflsim.links.compressors.base import Compressor, Sparsifier
from otaflsim.links.costs import SIDE_BITS
from otaflsim.links.quantisers.base import Quantiser, nonzero
from otaflsim.links.transport import Slot


class Messages:
    """The messages that the senders of a slot can form.

    The possible messages differ in one integer, which is called their detail. Under a `Sparsifier`
    it is k, the number of entries kept. Otherwise it is the number of bits per value. A detail of 0
    means that no message is sent.
    """

    def __init__(
        self, quantiser: Quantiser, bits: int, compressor: Compressor | None, slot: Slot
    ) -> None:
        compressor = compressor if slot.entries else None  # a further stream is not compressed
        self._quantiser, self._bits, self._slot = quantiser, bits, slot
        self._is_exact, self._d = bool(compressor and compressor.is_exact), slot.entries or 0
        self.sparsifier = compressor if isinstance(compressor, Sparsifier) else None
        self.are_remembered = slot.error_feedback and quantiser.remembered
        """Whether a sender keeps its quantisation error for error feedback."""
        self.details = (
            range(1, self.sparsifier.kept(self._d) + 1)
            if self.sparsifier
            else quantiser.widths[: quantiser.widths.index(bits) + 1]
        )
        """The possible details, in ascending order. The last is that of the configured message."""

    def length(self, detail: int) -> int:
        """Return a message's length in bits, with its indices and without side values."""
        size, bits, index_bits = self._layout(detail)
        if self._is_exact:
            return size * SIDE_BITS + index_bits
        found = self._quantiser.message_bits(size, bits)
        if not (isinstance(found, Integral) and found >= 1):
            problem = f"message_bits gave {found!r}"
            raise InputError(f"link.quantiser: {problem}; it must return an int of 1 or more")
        needs_scale = self.are_remembered and not self._quantiser.sends_scale
        return int(found) + index_bits + needs_scale * SIDE_BITS

    def fitted(self, budgets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the largest detail that fits each of ``budgets``, and its length in bits."""
        details, length = self.details, cache(self.length)

        def most(budget: float) -> int:
            # Positions cost less again as k nears d, so the longest message need not be the last.
            if length(details[-1]) <= budget:
                return details[-1]
            count = bisect_right(details, budget, key=length)
            return details[count - 1] if count else 0

        chosen = [most(budget) for budget in budgets.flatten().tolist()]
        found = torch.tensor([chosen, [detail and length(detail) for detail in chosen]])
        return found[0].view(budgets.shape), found[1].view(budgets.shape)

    def decoded(
        self, values: torch.Tensor, draws: Draws, details: torch.Tensor | None
    ) -> torch.Tensor:
        """Return ``values`` [batch, n, size] as decoded, if the senders chose these ``details``."""
        if self._is_exact:
            return values
        values = values.expand(len(draws.rounds), -1, -1)
        if details is None:
            return self._quantised(values, self._bits, draws)
        ids, rounds = draws.clients or (), []
        for member, own in enumerate(values.split(1)):
            parts = ByClient()
            for detail, places in by_value(details[member]):
                part = torch.zeros_like(given := take(own, places))
                if detail:
                    size, bits, _ = self._layout(detail)
                    theirs = draws.member(member).for_clients([ids[place] for place in places])
                    part[..., :size] = self._quantised(given[..., :size], bits, theirs)
                parts.add(places, part)
            rounds.append(parts.joined()[0])
        return stacked(rounds)

    def _layout(self, detail: int) -> tuple[int, int, int]:
        """Return a message's number of values, its bits per value, and the bits of its indices."""
        if not self.sparsifier:
            return self._slot.size, detail, self._slot.index_bits
        own = self.sparsifier.keeping(detail, self._d)
        return own.size(self._d), self._bits, own.index_bits(self._d)

    def _quantised(self, values: torch.Tensor, bits: int, draws: Draws) -> torch.Tensor:
        # A plug-in may work in place.
        given = values if is_built_in(self._quantiser) else values.clone()
        found = self._quantiser.quantise(given, bits, draws)
        if not torch.is_tensor(found) or found.is_complex() or found.shape != values.shape:
            gave = list(found.shape) if torch.is_tensor(found) else f"a {type(found).__name__}"
            raise InputError(
                f"link.quantiser: quantise gave {gave}; it must return a real tensor "
                f"{list(values.shape)}"
            )
        found = found.to(values)
        if not self.are_remembered:
            return found
        # A coarse unbiased quantiser's error can exceed its input, so that fed-back errors would
        # grow without bound. The error of the multiple of its output nearest to the input cannot.
        direction = found / nonzero(norms(found))[..., None]
        return direction * (direction * values).sum(-1, keepdim=True)
