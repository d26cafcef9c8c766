"""Wraps an old run's settings, for the conditions in the migration's tables."""

from dataclasses import dataclass, field
from typing import Any

from otaflsim.core.formats import VARIES
from otaflsim.core.settings import Table

_USUAL_PARTS = {
    "link": "analog",
    "link.channel": "rayleigh",
    "link.waveform": "ofdm",
    "link.scheduling": "uniform",
    "algorithm": "fomaml",
}
_FLAT = ("rayleigh", "rician", "nakagami", "constant", "sionna-rayleigh")
_STATISTICAL = (*_FLAT, "multipath", "tdl", "cdl")
_USUAL_CLIENTS = 50
_RESOLVED = {"link.channel.mu_h", "link.channel.correlation", "link.channel.path_loss"}
_UNNAMED_PARTS = {"link.compressor": "rand-k", "link.attack": "sign-flip"}


@dataclass(frozen=True)
class Old:
    """The settings of an old run: a resolved config, an identity, or a point of a sweep.

    A point leaves its defaults out. The current code may refuse these settings, so nothing here
    parses them or imports a plug-in.
    """

    flat: Table
    format: int
    versions: Table = field(default_factory=dict)
    """The versions of the packages that ran it, as far as they are known."""

    def get(self, key: str, default: Any = None) -> Any:
        return self.flat.get(key, default)

    def has(self, key: str) -> bool:
        """Return whether a key is set, or a table is switched on."""
        entries = (value for name, value in self.flat.items() if f"{name}.".startswith(f"{key}."))
        return any(value is not None and value is not False for value in entries)

    def part(self, table: str) -> str:
        """Return the name that a table such as ``link.channel`` chooses, or "" if it is off."""
        name = self.get("link.scheme" if table == "link" else f"{table}.name") or self.get(table)
        unnamed = _UNNAMED_PARTS.get(table, "") if self.has(table) else ""
        return str(name or _USUAL_PARTS.get(table, unnamed)).lower()

    def is_plug_in(self, table: str) -> bool:
        return any(mark in self.part(table) for mark in (":", " of "))

    @property
    def scheme(self) -> str:
        return self.part("link")

    @property
    def algorithm(self) -> str:
        """The algorithm's name, which is empty in a link-only sweep."""
        return self.part("algorithm") if self.trains else ""

    @property
    def trains(self) -> bool:
        return not self.has("updates")

    @property
    def population(self) -> int | str | None:
        """The number of clients that train, or None if the data decides it."""
        is_open = self.has("updates.path") or self.get("data.partition") == "natural"
        usual = None if is_open or "clients" in self.get("from_python", ()) else _USUAL_CLIENTS
        clients = self.get("data.clients" if self.trains else "updates.clients", usual)
        if VARIES in (clients, new := self.get("data.new_clients") or 0):
            return VARIES
        return None if clients is None else int(clients - new)

    @property
    def is_digital(self) -> bool:
        return self.scheme == "digital" or (self.is_plug_in("link") and self.has("link.access"))

    @property
    def is_over_the_air(self) -> bool:
        if self.is_plug_in("link") and self.flat.keys() >= _RESOLVED:
            return self.has("link.fidelity")
        return self.scheme != "ideal" and not self.is_digital

    @property
    def is_flat(self) -> bool:
        """Whether the channel is known to have a single tap."""
        return self.part("link.channel") in _FLAT or self.get("link.channel.taps") == 1

    @property
    def lacks_path_loss(self) -> bool:
        """Whether transmit powers in dBm were used with a channel of unit gain."""
        is_bare = self.part("link.channel") in _STATISTICAL and not self.has("link.cell")
        return is_bare and self.has("link.power")
