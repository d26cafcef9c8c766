"""Chooses a run's folder: one that already holds its experiment, or else a new one."""

import itertools
import tomllib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from otaflsim.core.errors import InputError
from otaflsim.core.formats import CONFIG, FORMAT, MANIFEST
from otaflsim.core.settings import Settings, Table
from otaflsim.experiments.store.folder import Folder
from otaflsim.experiments.store.identity import INCIDENTAL, differences, digest
from otaflsim.experiments.store.migrate import errata, manifests

_OUR_NAMES = "[0-9a-f]" * 12


@dataclass(frozen=True)
class Claim:
    """A run that needs a folder."""

    identity: Table
    config: Settings
    found: Sequence[Path]
    """The folders that already hold valid work on the same experiment."""


class Store:
    """A folder of runs, which are found by their settings, whatever their names."""

    def __init__(self, path: Path, *, is_ours: bool = True) -> None:
        """Index the runs below ``path``.

        If ``is_ours`` is false, folders that a user named or that cannot be read are ignored.
        """
        self._path = path
        self.manifests: dict[Path, Table] = {}
        self._index: dict[str, list[Path]] = defaultdict(list)
        for file in sorted(path.glob(f"{'*' if is_ours else _OUR_NAMES}/{MANIFEST}")):
            with suppress(*() if is_ours else (InputError,)):
                self.manifests[file.parent] = manifest = Folder(file.parent).manifest()
                identity, is_current = manifest["identity"], manifest["format"] == FORMAT
                entries = identity if is_current else manifests.recorded_by_all(identity)
                self._index[digest(entries)].append(file.parent)

    def alike(self, identity: Table, experiment: errata.Prepared | None) -> dict[Path, list[str]]:
        """Return the folders that may hold this experiment, with the keys at which each differs."""
        names = digest(identity), digest(manifests.recorded_by_all(identity))
        paths = (path for name in names for path in self._index.get(name, ()))
        stored = {
            p: manifests.comparable_identity(self.manifests[p], identity, experiment) for p in paths
        }
        return {path: differences(each, identity) for path, each in stored.items()}

    def claim(self, identity: Table, config: Settings, experiment: errata.Prepared | None) -> Claim:
        same = [path for path, keys in self.alike(identity, experiment).items() if not keys]
        wrong = {path: errata.why_wrong(self.manifests[path], experiment) for path in same}
        return Claim(identity, config, [path for path in same if not wrong[path]])

    def folders(self, claims: Sequence[Claim]) -> list[Path]:
        """Return a folder for each claim.

        Runs of one experiment need a folder each if they differ in length or in how they compute.
        """
        experiments: dict[str, dict[str, Claim]] = defaultdict(dict)
        for claim in claims:
            experiments[digest(claim.identity)][variant_of(claim.config)] = claim
        firsts = {name: next(iter(variants.values())) for name, variants in experiments.items()}
        # A folder that matches several experiments is given to none of them.
        claimants = Counter(path for claim in firsts.values() for path in claim.found)
        folders = {}
        for name, variants in experiments.items():
            found = [path for path in firsts[name].found if claimants[path] == 1]
            folders[name] = self._assign_folders(variants, found)
        return [folders[digest(claim.identity)][variant_of(claim.config)] for claim in claims]

    def _assign_folders(self, variants: dict[str, Claim], found: list[Path]) -> dict[str, Path]:
        if len(variants) == len(found) == 1:
            return dict.fromkeys(variants, found[0])
        dealt: dict[str, Path] = {}
        for *_, variant, path in sorted(self._ranked_matches(variants, found)):
            if variant not in dealt and path not in dealt.values():
                dealt[variant] = path
        for variant, claim in variants.items():
            entries = claim.identity | ({"variant": variant} if len(variants) > 1 else {})
            again = (entries | {"attempt": count} for count in itertools.count())
            paths = (self._path / digest(each) for each in itertools.chain([entries], again))
            while variant not in dealt:
                path = next(paths)
                # Another shard may have begun there, and not yet written its config.
                is_begun = path in found and not self.manifests[path]["round"]
                if path not in dealt.values() and (is_begun or path not in self.manifests):
                    dealt[variant] = path
        return dealt

    def _ranked_matches(
        self, variants: dict[str, Claim], found: list[Path]
    ) -> Iterator[tuple[tuple[int, ...], str, Path]]:
        """Yield (rank, variant, folder) for each folder in which a variant could continue."""
        wanted = {variant: _incidentals(claim.config) for variant, claim in variants.items()}
        varied = {key for key in INCIDENTAL if len({repr(own[key]) for own in wanted.values()}) > 1}
        for path in found:
            manifest, recorded = self.manifests[path], _recorded(path)
            for variant, own in wanted.items():
                unlike = {key for key in own if own[key] != recorded.get(key)} - {"rounds"}
                if own["rounds"] >= manifest["round"] and not unlike & varied:
                    is_other = own["rounds"] != manifest["rounds"]
                    yield (is_other, len(unlike), own["rounds"], -manifest["round"]), variant, path


def _recorded(folder: Path) -> Table:
    try:
        return tomllib.loads((folder / CONFIG).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return {}


def _incidentals(config: Settings) -> Table:
    values = {key: vars(config).get(key) for key in sorted(INCIDENTAL)}
    return {key: v.to_table() if isinstance(v, Settings) else v for key, v in values.items()}


def variant_of(config: Settings) -> str:
    """Return a string that is equal for configs of one length that compute in the same way."""
    return repr(list(_incidentals(config).values()))
