"""Compression with error feedback: what happens to an upload before and after the radio.

With feedback each client sends c = C(x + e), and keeps e ← x + e − (what it knows arrived).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev

from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.lazy import torch
from otaflsim.core.transfer import to_device_of
from otaflsim.links.compressors import Compressor
from otaflsim.links.state import ClientStates, InMemory
from otaflsim.links.transmission import Round

_ERROR = "error"
_TRIAL_ENTRIES, _TRIAL_ROUNDS = 4096, 32
_TRIAL_RMS = 1.0, 1e-3  # the size of a user's test values, and that of real gradients
_tried: dict[tuple[type, str], bool] = {}


@dataclass(frozen=True)
class Compressed:
    """A chunk of clients on its way to the radio."""

    round: Round
    inputs: list[torch.Tensor]
    """What entered each stage; the first is x + e."""
    values: torch.Tensor
    """[n, size]."""


class Compression:
    """The stages of one stream in one round, in the order in which the clients apply them."""

    def __init__(self, stages: Sequence[Compressor], round: Round, memory: ClientStates) -> None:
        self._stages, self._round = stages, round
        self.memory = memory
        """The clients' errors, as of the chunks that have been sent."""
        self._sizes = [round.d]
        for stage in stages:
            size = stage.size(self._sizes[-1])
            if not (isinstance(size, int) and size >= 1):
                raise InputError(f"link.compressor: size gave {size!r}; give an int of 1 or more")
            self._sizes.append(size)

    @property
    def size(self) -> int:
        """The real values that go on the air."""
        return self._sizes[-1]

    @property
    def has_own_indices(self) -> bool:
        """Whether uploads must be put back in their places one by one."""
        return any(stage.has_own_indices for stage in self._stages)

    @property
    def index_bits(self) -> int:
        return sum(stage.index_bits(d) for stage, d in zip(self._stages, self._sizes, strict=False))

    def with_errors(self, clients: Sequence[int], upload: torch.Tensor) -> torch.Tensor:
        """x + e, for ``upload`` [n, d]."""
        return upload + self._errors(clients, upload) if self._round.error_feedback else upload

    def compress(self, clients: Sequence[int], upload: torch.Tensor) -> Compressed:
        """Pass x + e [n, d] through the stages."""
        round, values, inputs = replace(self._round, clients=tuple(clients)), upload, []
        for stage, d, size in zip(self._stages, self._sizes, self._sizes[1:], strict=False):
            inputs.append(values)
            values = _checked(stage.compress(values, replace(round, d=d)), "compress", upload, size)
        return Compressed(round, inputs or [values], values)

    def remember(self, chunk: Compressed, carried: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Keep what the clients dropped. ``carried`` gives what the radio sent of its values."""
        with torch.no_grad():
            error = chunk.inputs[0] - self.delivered(chunk, carried(chunk.values))
        self.memory = self.memory.saved(chunk.round.clients, {_ERROR: error})

    def delivered(self, chunk: Compressed, values: torch.Tensor) -> torch.Tensor:
        """Each client's upload [n, d], if ``values`` [n, size] are what arrived of ``chunk``."""
        for stage, x in reversed(list(zip(self._stages, chunk.inputs, strict=False))):
            values = stage.delivered(values, x, replace(chunk.round, d=x.shape[1]))
            values = _checked(values, "recover", x, x.shape[1])
        return values

    def recover(self, mean: torch.Tensor, noise: float) -> torch.Tensor:
        """The server's estimate [d], from a mean [size] whose entries have this noise variance."""
        for stage, d in reversed(list(zip(self._stages, self._sizes, strict=False))):
            mean = _checked(
                stage.recover(mean, replace(self._round, d=d), noise), "recover", mean, d
            )
        return mean

    def _errors(self, clients: Sequence[int], upload: torch.Tensor) -> torch.Tensor:
        # An upload of another length holds other quantities, to which an old error does not belong.
        none = upload.new_zeros(upload.shape[1])
        kept = (own.get(_ERROR, none) for own in self.memory.load(clients))
        return torch.stack([to_device_of(none, e) if e.shape == none.shape else none for e in kept])


def _checked(found: object, method: str, like: torch.Tensor, length: int) -> torch.Tensor:
    wanted = [*like.shape[:-1], length]
    if not isinstance(found, torch.Tensor) or found.is_complex() or list(found.shape) != wanted:
        is_tensor = isinstance(found, torch.Tensor)
        given = f"{found.dtype} {list(found.shape)}" if is_tensor else f"a {type(found).__name__}"  # type: ignore[attr-defined]
        raise InputError(f"link.compressor: {method} gave {given}; give a real tensor {wanted}")
    return found.to(like)


def needs_feedback(stage: Compressor) -> bool:
    """Whether ``stage`` is biased, as it declares or as a trial shows."""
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
    """⟨what arrives of x, x⟩/⟨x, x⟩ for one Gaussian upload, without feedback or noise."""
    key = Key(0).child("bias", index)
    x = rms * torch.randn(1, _TRIAL_ENTRIES, generator=key.child("upload").torch(), device="cpu")
    round = Round(index, key, (0,), 1, 1, _TRIAL_ENTRIES, False, 0.0)
    compression = Compression([stage], round, InMemory())
    chunk = compression.compress([0], x.clone())
    return float((compression.delivered(chunk, chunk.values).detach() * x).sum() / x.square().sum())
