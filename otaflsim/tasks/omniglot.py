"""N-way tasks on the handwritten characters of Lake, Salakhutdinov and Tenenbaum (2015)."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath

import numpy as np

from otaflsim.core.errors import InputError, reading
from otaflsim.data.downloads import download, published_files
from otaflsim.data.readers.files import fingerprint, read_files
from otaflsim.data.readers.images import decode
from otaflsim.tasks.base import Client, Tasks

_SETS = "images_background", "images_evaluation"  # of the clients that train, and of new ones
_DRAWINGS, _SIDE = 20, 28
_WHOLE = "give the two official archives in one folder, or a folder with both unpacked"


@dataclass
class _Character:
    files: dict[PurePosixPath, bytes] = field(default_factory=dict)

    @cached_property
    def drawings(self) -> np.ndarray:
        """The character's drawings [20, 1, 28, 28].

        They are decoded on first use, because decoding is slow and most runs use only some
        characters.
        """
        return np.stack([decode(name, content, _SIDE)[:1] for name, content in self.files.items()])


@dataclass(frozen=True)
class Omniglot(Tasks):
    """Omniglot tasks, in which each client classifies a few randomly drawn characters.

    A client's samples run through its labels in turn. A drawing has the same role (training,
    validation or test) in all the clients that have its character.
    """

    @property
    def classes(self) -> int:
        assert self.config.ways
        return self.config.ways

    @property
    def sizes(self) -> tuple[int, int]:
        assert self.config.shots
        return self.classes * self.config.shots, self.classes * (_DRAWINGS - self.config.shots)

    @property
    def validation_size(self) -> int:
        return self.classes * self._held_out(self.sizes[0] // self.classes, "shots")

    @property
    def checksum(self) -> str:
        return self._files[1]

    def draw(self, client: Client) -> tuple[np.ndarray, np.ndarray]:
        pool, ways = self._files[0][client.is_new], self.classes
        if ways > len(pool):
            raise InputError(
                f"data.ways: {_SETS[client.is_new]} has only {len(pool)} characters; use fewer"
            )
        rng, shots = (
            self.stream(client, "characters"),
            (self.sizes[0] - self.validation_size) // ways,
        )
        columns = []
        for number in rng.choice(len(pool), ways, replace=False):
            order = (
                self.key.child("drawings", int(client.is_new), number)
                .numpy()
                .permutation(_DRAWINGS)
            )
            rng.shuffle(order[:shots])
            columns.append(pool[number].drawings[order])
        return np.stack(columns, 1).reshape(-1, 1, _SIDE, _SIDE), np.tile(range(ways), _DRAWINGS)

    @cached_property
    def _files(self) -> tuple[list[list[_Character]], str]:
        path = self.config.path.expanduser() if self.config.path else download("omniglot")
        if not path.exists():
            raise InputError(f"data.path: {path} does not exist; correct the path")
        with reading(path):
            return _read(path, fingerprint(path))


@lru_cache(1)
def _read(path: Path, state: str) -> tuple[list[list[_Character]], str]:
    """Read the characters of the two sets, and return them with a checksum.

    The result is cached until ``state``, the fingerprint of the files, changes.
    """
    if not (path.is_dir() or path.name.lower().endswith((".zip", ".tar", ".tar.gz", ".tgz"))):
        raise InputError(f"is no folder or archive; {_WHOLE}")
    archives = [path / file for file in published_files("omniglot")]
    files = {
        member.parts[-4:]: content
        for place in (archives if all(map(Path.is_file, archives)) else [path])
        for member, content in read_files(place, lambda name: name.endswith(".png")).items()
    }
    sets: dict[str, dict[PurePosixPath, _Character]] = {name: {} for name in _SETS}
    digest = hashlib.sha256()
    for parts in sorted(parts for parts in files if len(parts) == 4 and parts[0] in sets):
        member = PurePosixPath(*parts)
        sets[parts[0]].setdefault(member.parent, _Character()).files[member] = files[parts]
        digest.update(ascii(parts).encode() + files[parts])
    for name, characters in sets.items():
        if not characters:
            raise InputError(f"has no {name}/ALPHABET/CHARACTER/*.png; {_WHOLE}")
        for folder, character in characters.items():
            if (count := len(character.files)) != _DRAWINGS:
                raise InputError(f"{folder} has {count} drawings, and not {_DRAWINGS}; {_WHOLE}")
    return [list(characters.values()) for characters in sets.values()], digest.hexdigest()
