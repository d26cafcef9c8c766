"""A link measured alone, on synthetic or recorded updates."""

from __future__ import annotations

import math
import zipfile
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.settings import BadKey, Settings
from otaflsim.experiments.config import MAX_ROUNDS, AnyLink, Seed
from otaflsim.links import build_link

MAX_VALUES = 10**9
_SYNTHETIC = {"clients": 50, "size": 4096, "scale": 1.0, "similarity": 0.5}


class Updates(Settings):
    """Recorded updates, or synthetic ones: scale·(√ρ·c + √(1−ρ)·z_n) with c, z_n ~ N(0, I)."""

    path: Path | None = None
    """A .npy file of real values [clients, size], as ``otaflsim validate --gradients`` writes."""
    clients: PositiveInt | None = None
    """N. Default: 50."""
    size: PositiveInt | None = None
    """d, the entries of one update. Default: 4096."""
    scale: PositiveFloat | None = None
    """The root mean square of an entry. Default: 1."""
    similarity: Annotated[float, Field(ge=0, le=1)] | None = None
    """ρ, the correlation between two clients' updates. Default: 0.5."""

    @model_validator(mode="after")
    def _fill_synthetic(self) -> Self:
        for key, default in _SYNTHETIC.items():
            if self.path and getattr(self, key) is not None:
                raise BadKey(key, "describes synthetic updates, but path gives recorded ones")
            if not self.path and getattr(self, key) is None:
                vars(self)[key] = default
        if (self.clients or 0) * (self.size or 0) > MAX_VALUES:
            raise BadKey("size", f"clients × size may be at most {MAX_VALUES:,}; ask for fewer")
        return self

    def values(self, key: Key) -> np.ndarray:
        """The updates [clients, size]."""
        if self.path:
            return _recorded(self.path)
        assert self.clients and self.size and self.scale and self.similarity is not None
        common = math.sqrt(self.similarity) * key.child("common").numpy().standard_normal(self.size)
        own = key.child("own").numpy().standard_normal((self.clients, self.size))
        own *= math.sqrt(1 - self.similarity)  # in place, since they may fill the memory
        own += common
        own *= self.scale
        return own

    def shape(self) -> tuple[int, int]:
        """That of `values`, without drawing or loading them."""
        if self.path:
            clients, size = _mapped(self.path).shape
            return clients, size
        assert self.clients and self.size
        return self.clients, self.size


class LinkStudy(Settings):
    """One point of a link-only sweep: the same updates, sent in many rounds."""

    seed: Seed = 0
    """Fixes the updates and the channel."""
    rounds: int = Field(200, ge=2, le=MAX_ROUNDS)
    """Transmissions to average over."""
    dtype: Literal["float32", "float64"] = "float32"
    """Precision of the updates and the radio."""
    updates: Updates = Field(default_factory=Updates)
    """What the clients send."""
    link: AnyLink = Field(default_factory=lambda: build_link({}))
    """The radio."""

    @model_validator(mode="after")
    def _refuse_unused(self) -> Self:
        if self.link.scheduling != "uniform":
            raise BadKey("link.scheduling", "every client sends in a link-only sweep; remove it")
        if self.link.downlink.snr_db is not None:
            raise BadKey("link.downlink", "a link-only sweep broadcasts nothing; remove it")
        return self

    def measure(self) -> dict[str, float]:
        """Means per round, the closed form, and the standard error for independent rounds."""
        values = self.updates.values(Key(self.seed).child("updates"))
        updates = torch.from_numpy(values).to(getattr(torch, self.dtype))
        names = ("mse", "nmse", "snr_db", "channel_uses", "airtime_seconds", "energy")
        rounds = []
        for round in range(self.rounds):
            reception = self.link.aggregate(updates, seed=self.seed, round=round)
            rounds.append({name: getattr(reception, name) for name in names} | reception.extras)
        series = {name: np.array([row[name] for row in rounds], float) for name in rounds[0]}
        predicted = self.link.predicted_mse(updates)
        return {
            "mse": float(series["mse"].mean()),
            "mse_sem": float(series["mse"].std(ddof=1)) / math.sqrt(self.rounds),
            "mse_predicted": math.nan if predicted is None else predicted,
        } | {name: float(values.mean()) for name, values in series.items()}


def _recorded(path: Path) -> np.ndarray:
    values = np.array(_mapped(path), float)
    if not np.isfinite(values).all():
        raise _not_updates(path)
    return values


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
