"""Defines how a chart's numbers are shown. These settings do not change the numbers in its CSV."""

import json
from dataclasses import asdict, dataclass

Limits = tuple[float | None, float | None]
"""The two ends of an axis, in the unit shown. An end that is None follows the data."""
Name = tuple[str, str]
"""A key, and one of its values."""


@dataclass(frozen=True)
class Display:
    """Holds the checked display options of `plot`. None means the default for the kind of chart."""

    row: str | None = None
    column: str | None = None
    band: str | None = None
    unit: str | None = None
    xunit: str | None = None
    xlabel: str | None = None
    ylabel: str | None = None
    clabel: str | None = None
    xlim: Limits | None = None
    ylim: Limits | None = None
    clim: Limits | None = None
    rename: tuple[tuple[str, str, str], ...] = ()
    """Each entry has a key, one of its values, and the text to show for them."""
    order: tuple[Name, ...] = ()

    @property
    def renamed(self) -> dict[Name, str]:
        """The entries of `rename`, as a dict from (key, value) to the text."""
        return {(key, value): text for key, value, text in self.rename}

    def to_cell(self) -> str:
        """Return the settings that were made as JSON, or an empty string if there are none."""
        made = {name: value for name, value in asdict(self).items() if value not in (None, ())}
        return json.dumps(made, ensure_ascii=False) if made else ""

    @classmethod
    def from_cell(cls, cell: str) -> "Display":
        """Parse the output of `to_cell`. A damaged cell raises ValueError or TypeError."""
        stored = dict(json.loads(cell or "{}"))
        for name, value in stored.items():
            if name.endswith("lim"):
                low, high = (None if end is None else float(end) for end in value)
                stored[name] = (low, high)
            elif name in ("rename", "order"):
                stored[name] = texts_of(value, 3 if name == "rename" else 2)
            elif not isinstance(value, str):
                raise TypeError(name)
        return cls(**stored)


def texts_of(entries: list[list[object]], length: int) -> tuple[tuple[str, ...], ...]:
    """Convert JSON lists to tuples of ``length`` strings. Another length raises ValueError."""
    if any(len(entry) != length for entry in entries):
        raise ValueError(entries)
    return tuple(tuple(map(str, entry)) for entry in entries)
