"""The names of runs' folders, which follow from their identities."""

import tomllib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from otaflsim.core.settings import Settings, Table
from otaflsim.experiments.store.folder import CONFIG, Folder
from otaflsim.experiments.store.identity import INCIDENTAL, as_in_format_1, differences, digest


def name_folders(store: Path, runs: Sequence[tuple[Table, Settings]]) -> list[Path]:
    """A folder below ``store`` for each identity and config, which reuses what work is there.

    Runs of one experiment need a folder each if they differ in length or in how they compute.
    """
    identities = {digest(identity): identity for identity, _ in runs}
    variants: dict[str, dict[str, Table]] = defaultdict(dict)
    for identity, config in runs:
        variants[digest(identity)][_variant(config)] = _incidentals(config)
    old_names = Counter(digest(as_in_format_1(identity)) for identity in identities.values())
    folders = {}
    for name, identity in identities.items():
        # Where format 1 took several experiments for one, its folder is not known to be any's.
        old = as_in_format_1(identity)
        spellings = [identity, old] if old_names[digest(old)] == 1 else [identity]
        folders[name] = _of_variants(store, spellings, variants[name])
    return [folders[digest(identity)][_variant(config)] for identity, config in runs]


def _of_variants(
    store: Path, spellings: list[Table], variants: Mapping[str, Table]
) -> dict[str, Path]:
    def existing(suffix: Table) -> Path | None:
        for path in dict.fromkeys(store / digest(each | suffix) for each in spellings):
            manifest = Folder(path).manifest()
            if manifest and not differences(manifest["identity"], spellings[0]):
                return path
        return None

    folders = {variant: existing({"variant": variant}) for variant in variants}
    alone = existing({})
    if len(variants) == 1:
        return {v: path or alone or store / digest(spellings[0]) for v, path in folders.items()}
    if alone and (heir := _heir(Folder(alone), variants)):
        folders[heir] = folders[heir] or alone
    return {v: path or store / digest(spellings[0] | {"variant": v}) for v, path in folders.items()}


def _heir(folder: Folder, variants: Mapping[str, Table]) -> str | None:
    """Which variant goes on in the folder that the experiment had while it stood alone."""
    try:
        recorded = tomllib.loads((folder.path / CONFIG).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return None
    manifest = folder.manifest()
    varied = [key for key in INCIDENTAL if len({each[key] for each in variants.values()}) > 1]
    fitting = {
        variant: (own["rounds"] != manifest["rounds"], own["rounds"])
        for variant, own in variants.items()
        if own["rounds"] >= manifest["round"]
        and all(own[key] == recorded.get(key) for key in varied if key != "rounds")
    }
    return min(fitting, key=fitting.__getitem__, default=None)


def _incidentals(config: Settings) -> Table:
    return {key: vars(config).get(key) for key in sorted(INCIDENTAL)}


def _variant(config: Settings) -> str:
    return repr(list(_incidentals(config).values()))
