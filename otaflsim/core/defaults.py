"""Finds the keys of a table that are not at their defaults."""

from otaflsim.core.settings import Settings, entries_of


def changed_keys(settings: Settings, usual: object = None) -> list[str]:
    """Return the dotted keys of ``settings`` that differ from their defaults.

    If ``usual`` is a table of the same class, its values are the defaults. Values are compared,
    because a resolved config, such as a run folder's, states every key.
    """
    keys = []
    usual_values = {}
    if isinstance(usual, Settings) and type(usual) is type(settings):
        usual_values = {entry.name: entry.value for entry in entries_of(usual)}
    for entry in entries_of(settings):
        name, value = entry.name, entry.value
        if value is None and entry.field.default is None:  # not given, or yielding to another key
            continue
        default = usual_values.get(name, entry.default)
        if isinstance(value, Settings) and (inner := changed_keys(value, default)):
            keys += [f"{name}.{key}" for key in inner]
        elif value != default:
            keys.append(name)
    return keys
