"""Migrates the points of a sweep of format 1 or 2, whose config omits the defaults of its time."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from otaflsim.core.errors import InputError
from otaflsim.core.formats import FORMAT
from otaflsim.core.settings import Table
from otaflsim.experiments.overrides import chosen_part, override
from otaflsim.experiments.store.migrate.errata import Prepared, refuse_wrong
from otaflsim.experiments.store.migrate.keys import DEFAULTS_OF, KEYS, spelt_out
from otaflsim.experiments.store.migrate.old import Old
from otaflsim.links.digital import Digital

# These parts took the key only from a base that had chosen one of them too.
_NOT_INHERITED: dict[Callable[[Old], bool], tuple[str, ...]] = {
    lambda old: old.is_digital: (
        *("link.antennas", "link.threshold", "link.waveform"),
        *("link.pilots", "link.ris", "link.neighbours"),
    ),
    lambda old: old.part("algorithm") in ("fomaml", "maml"): ("algorithm.local_steps",),
}
_REUSE = "choose another output folder, and copy points/ into it to keep the sound points"


class Runs(Protocol):
    """The folders below a sweep's ``points/``."""

    manifests: dict[Path, Table]

    def alike(self, identity: Table, experiment: Prepared | None) -> dict[Path, list[str]]: ...


def point(base: Table, changes: Table) -> Table:
    """Apply ``changes`` to a sweep's ``base``, with the defaults of any format that it names."""
    flat = override(base, changes)
    format = flat.pop(DEFAULTS_OF, FORMAT)
    if type(format) is not int or format not in range(1, FORMAT + 1):
        raise InputError(f"{DEFAULTS_OF}: should be from 1 to {FORMAT}, got {format!r}")
    if format == FORMAT:
        return flat
    dropped = _dropped(base, changes, flat, format)
    return spelt_out({k: v for k, v in _marked(flat).items() if k not in dropped}, format)


def _dropped(base: Table, changes: Table, flat: Table, format: int) -> set[str]:
    """Return the keys of a point's ``flat`` settings that it did not then inherit from ``base``."""
    before, after = (Old(_marked(each), format) for each in (base, flat))
    new = (keys for chose, keys in _NOT_INHERITED.items() if chose(after) and not chose(before))
    tables = tuple(f"{key}." for keys in new for key in keys)
    return {key for key in flat.keys() - changes.keys() if f"{key}.".startswith(tables)}


def _marked(flat: Table) -> Table:
    """Spell out the key by which `Old` knows that a plug-in derives from ``digital``."""
    kind = chosen_part("link", flat)
    is_digital = kind is not None and issubclass(kind, Digital)
    return (
        {"link.access": kind.model_fields["access"].default} | flat if kind and is_digital else flat
    )


class OldSweep:
    """Guards the table of an old sweep against being replaced by one of other points."""

    def __init__(self, manifest: Table, runs: Runs, flat: Table) -> None:
        self._format, self._runs, self._flat = manifest.get("format", FORMAT), runs, flat

    def refuse_wrong_settings(self) -> None:
        """Refuse a sweep whose stored runs gave wrong results.

        Call it before the points are parsed, because the current code may refuse their settings.
        """
        for path, manifest in self._runs.manifests.items() if self._format != FORMAT else ():
            refuse_wrong(path, manifest, remedy=_REUSE)

    def check(self, changes: Table, identity: Table, experiment: Prepared | None) -> None:
        """Refuse a point that would take the place of an old one, as a default has changed."""
        if self._format == FORMAT:
            return
        alike = self._runs.alike(identity, experiment)
        if same := [path for path, keys in alike.items() if not keys]:
            return refuse_wrong(same[0], self._runs.manifests[same[0]], experiment, _REUSE)
        given = self._flat | changes
        unsaid = {"link.snr_db", *(row.key for row in KEYS)} - given.keys()
        without_snr = {key: value for key, value in identity.items() if key != "link.snr_db"}
        if "link.snr_db" in unsaid:
            alike |= self._runs.alike(without_snr, experiment)
        point = override(self._flat, changes)
        if gained := _dropped(self._flat, changes, point, self._format):
            tables = tuple({".".join(key.split(".")[:2]) + "." for key in gained})
            without = {k: v for k, v in identity.items() if not f"{k}.".startswith(tables)}
            unsaid |= gained | (identity.keys() - without.keys())
            found = self._runs.alike(without, experiment).items()
            alike = {path: sorted({*keys, *gained}) for path, keys in found} | alike
        for path, keys in alike.items() if DEFAULTS_OF not in given else ():
            if keys and unsaid.issuperset(keys):
                raise InputError(
                    f"{path} holds a different experiment, as the default of {', '.join(keys)} "
                    f"has changed; to continue the sweep, add --set {DEFAULTS_OF}={self._format}; "
                    "or choose another output folder"
                )
