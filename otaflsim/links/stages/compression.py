"""Compression: the clients send fewer values, and the server recovers the mean from them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from statistics import fmean, stdev

from otaflsim.core.errors import InputError
from otaflsim.core.family import is_built_in
from otaflsim.core.keys import Key
from otaflsim.core.lazy import torch
from otaflsim.links.batch import ByClient, Rows, RunningSum, by_value, stacked, take, unbatch
from otaflsim.links.compressors import Compressor
from otaflsim.links.compressors.base import Sparsifier
from otaflsim.links.round import Round
from otaflsim.links.state import Memory
from otaflsim.links.transport import BatchReception, Slot, Stage, Transport

_TRIAL_ENTRIES, _TRIAL_ROUNDS = 4096, 32
_TRIAL_RMS = 1.0, 1e-3  # the size of a user's test values, and that of real gradients
_tried: dict[tuple[type, str], bool] = {}


class Compression(Stage):
    """The stage that compresses the uploads, and recovers the estimate from their mean.

    The compressor is called once for each round of the batch, with that round's key.
    """

    def __init__(
        self, compressor: Compressor, round: Round, inner: Transport, slot: Slot, memory: Memory
    ) -> None:
        size = compressed_size(compressor, slot.size)
        indices = compressor.index_bits(slot.size)
        within = replace(slot, size=size, entries=slot.size, index_bits=indices, separate=False)
        super().__init__(slot, inner(within, memory))
        keys = replace(slot, group=None).shared_keys("compressor")
        self._rounds = [
            replace(round, index=t, key=k) for t, k in zip(slot.rounds, keys, strict=True)
        ]
        self._compressor, self._delivered_sum, self._individual = (
            compressor,
            RunningSum(),
            ByClient(),
        )
        self._latest: tuple[torch.Tensor, torch.Tensor] | None = None

    def add(self, rows: Rows, values: torch.Tensor) -> None:
        compressed = self._compress(rows, values)
        # Error feedback asks next what was carried of the same values.
        self._latest = (values, compressed) if self.slot.error_feedback else None
        decoded = self.inner.add(rows, compressed)
        if decoded is not None and self._compressor.has_own_indices:
            decoded = self._delivered(rows, decoded, values)
            self._delivered_sum.add(decoded.sum(1))
        elif decoded is not None and self.slot.separate:
            decoded = torch.stack([self._recover(own, None) for own in decoded.unbind(1)], 1)
        if decoded is not None and self.slot.separate:
            self._individual.add(rows, decoded)

    def carried(self, rows: Rows, values: torch.Tensor) -> torch.Tensor:
        latest, self._latest = self._latest, None
        compressed = latest[1] if latest and latest[0] is values else self._compress(rows, values)
        return self._delivered(rows, self.inner.carried(rows, compressed), values)

    def close(self, side_values: int) -> BatchReception:
        received = self.inner.close(side_values)
        if self._compressor.has_own_indices:
            estimate = (
                self._delivered_sum.value / self.divisor.to(self._delivered_sum.value)[:, None]
            )
        else:
            estimate = self._recover(received.estimate, received.noise)
        individual = self._individual.joined() if self.slot.separate else None
        return replace(received, estimate=estimate, individual=individual)

    def _compress(self, rows: Rows, values: torch.Tensor) -> torch.Tensor:
        size = self.inner.slot.size

        def compress(own: Compressor, round: Round, x: torch.Tensor) -> torch.Tensor:
            # A plug-in may work in place.
            found = own.compress(x if is_built_in(own) else x.clone(), round)
            found = _checked(found, "compress", x, own.size(round.d))
            spare = size - found.shape[1]
            return torch.nn.functional.pad(found, (0, spare)) if spare else found

        return self._for_each(rows, compress, values)

    def _delivered(self, rows: Rows, arrived: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Return the uploads [batch, n, d], if ``arrived`` is what got through of ``values``."""

        def place(own: Compressor, round: Round, y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
            return _checked(
                own.delivered(y[:, : own.size(round.d)], x, round), "recover", x, round.d
            )

        return self._for_each(rows, place, arrived, values)

    def _for_each(
        self, rows: Rows, call: Callable[..., torch.Tensor], *tensors: torch.Tensor
    ) -> torch.Tensor:
        """Apply ``call`` to each round of ``tensors`` [batch, n, ...], and to each k within it."""
        ids, compressor, found = tuple(self.slot.ids(rows)), self._compressor, []
        members = zip(*(unbatch(own, len(self._rounds)) for own in tensors), strict=True)
        for member, (round, given) in enumerate(zip(self._rounds, members, strict=True)):
            if self.room_for is None:
                found.append(call(compressor, replace(round, clients=ids), *given))
                continue
            assert isinstance(compressor, Sparsifier)
            parts = ByClient()
            for k, places in by_value(take(self.room_for, rows)[member]):
                # Nothing arrives from a client that has no room, whichever entry it picks.
                own = compressor.keeping(max(k, 1), round.d)
                among = replace(round, clients=tuple(ids[place] for place in places))
                parts.add(places, call(own, among, *(take(t, places, 0) for t in given))[None])
            found.append(parts.joined()[0])
        return stacked(found)

    def _recover(self, mean: torch.Tensor, noise: torch.Tensor | None) -> torch.Tensor:
        """Estimate [batch, d] from a mean [batch, size] whose entries have this noise variance."""
        count, recover, d = len(self._rounds), self._compressor.recover, self.slot.size
        variances = [0.0] * count if noise is None else noise.expand(count).tolist()
        triples = zip(unbatch(mean, count), self._rounds, variances, strict=True)
        return stacked([_checked(recover(y, r, v), "recover", y, d) for y, r, v in triples])


def compressed_size(compressor: Compressor | None, d: int) -> int:
    """Return how many real values go on the air for an upload of d entries."""
    size = compressor.size(d) if compressor else d
    if compressor and not (isinstance(size, int) and size >= 1):
        raise InputError(f"link.compressor: size gave {size!r}; it must return an int of 1 or more")
    return size


def _checked(found: object, method: str, like: torch.Tensor, length: int) -> torch.Tensor:
    wanted = [*like.shape[:-1], length]
    if not isinstance(found, torch.Tensor) or found.is_complex() or list(found.shape) != wanted:
        is_tensor = isinstance(found, torch.Tensor)
        given = f"{found.dtype} {list(found.shape)}" if is_tensor else f"a {type(found).__name__}"  # type: ignore[attr-defined]
        raise InputError(
            f"link.compressor: {method} gave {given}; it must return a real tensor {wanted}"
        )
    return found.to(like)


def needs_feedback(stage: Compressor) -> bool:
    """Return whether the compressor ``stage`` is biased, as it declares or as a trial shows."""
    if stage.is_biased is not None:
        return stage.is_biased
    if (settings := (type(stage), repr(stage))) not in _tried:
        try:
            trials = [
                [_trial_gain(stage, rms, t) for t in range(_TRIAL_ROUNDS)] for rms in _TRIAL_RMS
            ]
        except Exception as error:  # a user's compressor can raise anything
            problem = str(error).removeprefix("link.compressor: ")
            raise InputError(
                f"link.compressor: {problem} (in a trial on {_TRIAL_ENTRIES} entries to see "
                "whether it is biased; set link.error_feedback to skip the trial)"
            ) from error
        _tried[settings] = any(
            fmean(gains) + 5 * stdev(gains) / _TRIAL_ROUNDS**0.5 < 0.99 for gains in trials
        )
    return _tried[settings]


def _trial_gain(stage: Compressor, rms: float, index: int) -> float:
    """Return ⟨x̂, x⟩/⟨x, x⟩, where x̂ is a Gaussian upload x after noiseless compression."""
    key = Key(0).child("bias", index)
    x = rms * torch.randn(1, _TRIAL_ENTRIES, generator=key.child("upload").torch(), device="cpu")
    round = Round(index, key, (0,), 1, 1, _TRIAL_ENTRIES, False, 0.0)
    size = compressed_size(stage, _TRIAL_ENTRIES)
    values = _checked(stage.compress(x.clone(), round), "compress", x, size)
    arrived = _checked(stage.delivered(values, x.clone(), round), "recover", x, _TRIAL_ENTRIES)
    return float((arrived.detach() * x).sum() / x.square().sum())
