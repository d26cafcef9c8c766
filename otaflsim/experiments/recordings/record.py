"""Reads the description of an exported round from its folder."""

import json
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch

from otaflsim.core.errors import InputError
from otaflsim.core.family import reference_file
from otaflsim.core.files import sha256
from otaflsim.core.formats import EXPORT_FORMAT
from otaflsim.core.settings import Table
from otaflsim.experiments import tables
from otaflsim.experiments.recordings.receiver import Receiver
from otaflsim.links import AirLink, make_link
from otaflsim.links.arrays import as_rows
from otaflsim.waveforms.sounding import Sounding

ROUND, UPDATES, TAPS, RECEIVER = "round.json", "updates.npy", "taps.npy", "receiver.npz"
SOUNDING = "sounding.npy"

# The stored plan holds all that these link keys did to the round. So decoding does not need their
# files and plug-ins.
_BEFORE_THE_PLAN = (
    *("channel", "cell", "power", "ris", "neighbours", "scheduling", "pilots", "impairments"),
    *("transmitter", "receiver", "attack", "downlink", "privacy"),
)


@dataclass(frozen=True)
class Record:
    folder: Path
    format: int
    seed: int
    clients: tuple[int, ...]
    population: int
    first_lag: int
    oversampling: int
    has_sounding: bool
    nmse: float
    """The NMSE of the round as it was simulated."""
    link: Table
    """The link's settings, by dotted key."""
    updates: torch.Tensor
    """The updates that were sent, [senders, d]."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            stored = json.loads((folder / ROUND).read_bytes())
            if stored["format"] > EXPORT_FORMAT:
                raise InputError(
                    f"{folder}: this round was exported by a later otaflsim; upgrade otaflsim to "
                    "read it"
                )
            for name, checksum in dict(stored.get("sha256", {})).items():
                if sha256(folder / name) != checksum:
                    raise InputError(
                        f"{folder / name}: its contents have changed; restore them, or export again"
                    )
            return cls(
                folder,
                stored["format"],
                int(stored["seed"]),
                tuple(map(int, stored["clients"])),
                int(stored["population"]),
                int(stored["first_lag"]),
                int(stored["oversampling"]),
                SOUNDING in stored.get("sha256", {}),
                float(stored["nmse"]),
                tables.read(stored["link"]),
                as_rows(np.load(folder / UPDATES)),
            )
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, EOFError) as error:
            raise InputError(
                f"{folder}: the folder holds no whole export ({type(error).__name__}: {error}); "
                "give the folder that `otaflsim export` wrote"
            ) from None

    def receiver(self) -> Receiver:
        with warnings.catch_warnings(action="ignore"):  # they would be about the missing keys
            link = make_link(tables.nest(_of_receiver(self.link)))
        if not isinstance(link, AirLink):
            raise InputError(f"{self.folder / ROUND}: names no over-the-air link; restore it")
        senders = self.clients, self.population, self.updates.shape[1]
        return Receiver.load(self.folder / RECEIVER, link, self.seed, *senders)

    def sounding(self) -> Sounding:
        if not self.has_sounding:
            raise InputError(
                f"{self.folder}: this export holds no sounding; export it again with --sounding"
            )
        return Sounding(np.load(self.folder / SOUNDING), self.oversampling)


def refuse_to_replace(folder: Path, path: Path | None) -> None:
    """Raise if writing ``path`` would replace a file of the export in ``folder``."""
    own = (folder / name for name in (UPDATES, TAPS, RECEIVER, SOUNDING))
    if path and path.resolve() in map(Path.resolve, own):
        raise InputError(f"{path}: this file is a part of the export; choose another name")


def plug_in_checksums(link: Table) -> dict[str, str]:
    """Return the checksum of each plug-in file that takes part in decoding, keyed by its path."""
    paths = (reference_file(value) for value in _of_receiver(link).values() if type(value) is str)
    return {str(path): sha256(path) for path in paths if path}


def _of_receiver(link: Table) -> Table:
    return {k: v for k, v in link.items() if k.partition(".")[0] not in _BEFORE_THE_PLAN}
