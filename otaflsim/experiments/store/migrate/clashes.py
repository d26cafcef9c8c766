"""Finds plug-ins of formats 1 and 2 that have a field whose name is now a key of otaflsim."""

from otaflsim.experiments.store.migrate.old import Old

# A resolved config writes each of these keys as a table, so a plain value belongs to a plug-in.
_TABLES = (
    *("link.power", "link.cell", "link.compressor", "link.attack", "link.groups", "link.pilots"),
    *("link.transmitter", "link.receiver", "link.ris", "link.neighbours", "algorithm.schedule"),
)
_CHOICES = {"link.scaling": ("largest", "first-round"), "link.packing": ("complex", "real")}


def clashing_keys(old: Old) -> list[str]:
    """Return the keys of a run's identity whose values show that they were a plug-in's fields."""
    keys = [key for key in _TABLES if old.get(key) is not None]
    for key, choices in _CHOICES.items():
        keys += [key] if isinstance(value := old.get(key), str) and value not in choices else []
    return [key for key in keys if old.is_plug_in(key.partition(".")[0])]
