"""Measures a link without training, on synthetic or recorded updates."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from otaflsim.core.errors import Diverged, InputError
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.settings import BadKey, Settings
from otaflsim.experiments import memory, participation, standard_error
from otaflsim.experiments.config import MAX_ROUNDS, AnyLink, Seed
from otaflsim.experiments.mutation import MutationWatch
from otaflsim.links import build_link, costs, simulation
from otaflsim.links.compressors.base import Sparsifier

MAX_VALUES = 10**9
# Outside these ranges, rounding loses the small entries, or sums and squares overflow.
_MAGNITUDES = {"float32": (1e-30, 1e30), "float64": (1e-140, 1e140)}
_SYNTHETIC = {"clients": 50, "size": 4096, "scale": 1.0, "similarity": 0.5}


class Updates(Settings):
    """The updates that the clients send in a link-only sweep.

    They are read from a file, or else they are synthetic. Client n's synthetic update is
    scale·(√ρ·c + √(1−ρ)·z_n), where c is common to all clients and c, z_n ~ N(0, I).
    """

    path: Path | None = None
    """A .npy file of recorded updates, as a real array [clients, size].

    ``otaflsim validate --gradients`` writes such a file.
    """
    clients: PositiveInt | None = None
    """The number of clients N with synthetic updates. The default is 50."""
    size: PositiveInt | None = None
    """The number of entries d in one synthetic update. The default is 4096."""
    scale: PositiveFloat | None = None
    """The root mean square of an entry of a synthetic update. The default is 1."""
    similarity: Annotated[float, Field(ge=0, le=1)] | None = None
    """The correlation ρ between two clients' synthetic updates. The default is 0.5."""

    @model_validator(mode="after")
    def _fill_synthetic(self) -> Self:
        for key, default in _SYNTHETIC.items():
            if self.path and getattr(self, key) is not None:
                raise BadKey(
                    key,
                    "this setting describes synthetic updates, but path gives recorded ones; "
                    "remove one of the two",
                )
            if not self.path and getattr(self, key) is None:
                vars(self)[key] = default
        if (self.clients or 0) * (self.size or 0) > MAX_VALUES:
            raise BadKey("size", f"clients × size may be at most {MAX_VALUES:,}; ask for fewer")
        return self

    def values(self, key: Key) -> np.ndarray:
        """Return the updates [clients, size], which are loaded or else drawn from ``key``."""
        if self.path:
            return np.array(_mapped(self.path), float)
        assert self.clients and self.size and self.scale and self.similarity is not None
        common = math.sqrt(self.similarity) * key.child("common").numpy().standard_normal(self.size)
        own = key.child("own").numpy().standard_normal((self.clients, self.size))
        own *= math.sqrt(1 - self.similarity)  # in place, since they may fill the memory
        own += common
        own *= self.scale
        return own

    def shape(self) -> tuple[int, int]:
        """Return (clients, size), without drawing or loading the updates."""
        if self.path:
            clients, size = _mapped(self.path).shape
            return clients, size
        assert self.clients and self.size
        return self.clients, self.size

    def check_range(self, dtype: str) -> None:
        """Refuse values that are not finite, or that ``dtype`` cannot compute with."""
        key, magnitude = "updates.scale", self.scale or 0.0
        if self.path:
            values = _mapped(self.path)
            key, ends = "updates.path", [abs(float(values.min())), abs(float(values.max()))]
            if not math.isfinite(sum(ends)):
                raise _not_updates(self.path)
            magnitude = max(ends)
        least, most = _MAGNITUDES[dtype]
        if magnitude and not least <= magnitude <= most:
            wider = ', or set dtype = "float64"' if dtype == "float32" else ""
            raise InputError(
                f"{key}: {dtype} can compute with magnitudes from {least:g} to {most:g}, and "
                f"these updates reach {magnitude:g}; rescale them{wider}"
            )


class LinkStudy(Settings):
    """One point of a link-only sweep, which sends the same updates in many rounds."""

    seed: Seed = 0
    """The random seed. It fixes the synthetic updates and the channel."""
    rounds: int = Field(200, ge=2, le=MAX_ROUNDS)
    """The number of transmissions over which the results are averaged."""
    dtype: Literal["float32", "float64"] = "float32"
    """The floating-point precision of the updates and the radio signals."""
    clients_per_round: PositiveInt | None = None
    """The largest number of clients that the scheduler picks. The default is all clients."""
    updates: Updates = Field(default_factory=Updates)
    """The updates that the clients send."""
    link: AnyLink = Field(default_factory=lambda: build_link({}))
    """The radio link that is measured."""

    @model_validator(mode="after")
    def _refuse_unused(self) -> Self:
        if not self.link.downlink.is_perfect:
            raise BadKey(
                "link.downlink",
                "a link-only sweep broadcasts no model, so it has no downlink; remove this table",
            )
        return self

    def memory_need(self) -> memory.Needs:
        (clients, size), dtype = self.updates.shape(), getattr(torch, self.dtype)
        sending = participation.places(self.clients_per_round, clients)
        # The updates are held once as sent, and twice in double precision for the closed form.
        held = clients * size * (dtype.itemsize + 2 * torch.float64.itemsize)
        needs: memory.Needs = {("updates", "send fewer or shorter updates"): held}
        return needs | memory.of_link(self.link, clients, sending, size, dtype)

    def measure(self) -> dict[str, float]:
        """Simulate all rounds, and return the means per round of the link's metrics.

        The result also has the closed-form MSE and the standard error of ``mse``. The errors and
        the SNR are averaged only over the rounds in which some client sent.
        """
        key, dtype = Key(self.seed).child("updates"), getattr(torch, self.dtype)
        updates = torch.from_numpy(self.updates.values(key)).to(dtype)
        count = participation.places(self.clients_per_round, len(updates))
        rounds_sent, plug_ins = torch.zeros(len(updates), dtype=torch.int64), MutationWatch(self)

        def watched() -> Iterator[simulation.Simulated]:
            for result in self.link.simulate_batches(updates, self.rounds, self.seed, count=count):
                rounds_sent.add_(result.chosen, alpha=len(result.rounds))
                failed = ~torch.as_tensor(result.columns["mse"], dtype=torch.float64).isfinite()
                if result.chosen.any() and failed.any():
                    round = result.rounds[int(failed.int().argmax())] + 1
                    raise Diverged(f"diverged in round {round}: the link's error is not finite")
                plug_ins.after_round(is_last=result.rounds.stop == self.rounds)
                yield result

        columns = simulation.columns_of(watched(), self.rounds)
        has_senders = columns.pop("chosen") > 0
        if len(errors := columns["mse"][has_senders]) < 2:
            raise InputError(
                f"link.scheduling: the scheduler let somebody send in {len(errors)} rounds, and a "
                "mean with its error needs at least 2; make the scheduler less strict"
            )
        predicted = self.link.predicted_mse(updates) if count == len(updates) else None
        size, kept = updates.shape[1], columns.get("kept_entries", np.zeros(0))
        if (kept := kept[kept > 0]).size:  # each client chose how many entries fit its slot
            carried = float(kept.mean())
        elif isinstance(compressor := self.link.compressor, Sparsifier):
            carried = compressor.kept(size)
        else:
            carried = self.link.compressed_size(size)
        row = {
            "mse": math.nan,
            "mse_sem": self._standard_error(errors, carried / size * count / len(updates)),
            "mse_predicted": math.nan if predicted is None else predicted,
        }
        for name, values in columns.items():
            counted = values if name in costs.CUMULATIVE else values[has_senders]
            row[name] = float(counted[~np.isnan(counted)].mean())
        if not participation.takes_everyone(self.link, count, len(updates)):
            row["participation"] = float(rounds_sent.double().mean()) / self.rounds
            row["fairness"] = participation.fairness(rounds_sent)
        return row

    def _standard_error(self, errors: np.ndarray, share: float) -> float:
        """Estimate the standard error of the mean of the rounds' ``errors``.

        ``share`` is the fraction of all clients' entries that one round sends.
        """
        link = self.link
        if not (link.has_state or link.channel.correlation or link.channel.replays_rounds):
            return standard_error.of_independent(errors)
        # An entry waits about this many rounds to be sent, and its error is remembered as long.
        waiting = 1 / share if link.has_state else 1
        fading = standard_error.correlation_time(link.channel.correlation)
        return standard_error.by_batch_means(errors, max(waiting, fading))


def _mapped(path: Path) -> np.ndarray:
    try:
        values = np.load(path, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        problem = getattr(error, "strerror", None) or "not an intact .npy file"
        raise InputError(f"updates.path: {path}: {problem}; give a file from numpy.save") from None
    is_matrix = isinstance(values, np.ndarray) and values.ndim == 2 and values.size
    if not (is_matrix and values.dtype.kind in "fiu"):
        raise _not_updates(path)
    return values


def _not_updates(path: Path) -> InputError:
    return InputError(f"updates.path: {path} must hold one finite real array [clients, size]")
