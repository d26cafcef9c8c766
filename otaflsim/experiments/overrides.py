"""Applies changes from ``--set``, a case or an axis to a flat config, and drops displaced keys."""

from otaflsim.core.errors import InputError, warn
from otaflsim.core.settings import Settings, Table
from otaflsim.data import data_keys
from otaflsim.experiments.tables import FAMILIES, flatten, other_spelling
from otaflsim.links import SCHEMES, ArrayScheme, Link, Scheme, build_link

_POWER, _BANDWIDTH = "link.power", "link.bandwidth_hz"
_USUAL_HZ = Link.model_fields["bandwidth_hz"].default
_RING, _LISTED = {"link.cell.radius_m", "link.cell.min_distance_m"}, "link.cell.distances_m"
_PLACES = {_LISTED: _RING} | {key: {_LISTED} for key in _RING}
_NOISE_KEYS = ("link.sigma_g", "link.snr_db")
# Maps each key that chooses a part to its table, whose valid keys depend on that choice.
_PART_SELECTORS = {"link.scheme": "link"} | {
    key: table for table in FAMILIES for key in (f"{table}.name", other_spelling(f"{table}.name"))
}
_DATA_SELECTORS = (
    "data.name",
    "data.path",
    "data.loader",
    "data.partition",
    "data.novel_classes",
    "data.modulation",
)
_SELECTORS = _PART_SELECTORS | dict.fromkeys(_DATA_SELECTORS, "data")


def override(flat: Table, changes: Table) -> Table:
    """Return ``flat`` with ``changes`` applied, and without the keys that no longer apply."""
    chosen = noise_keys(changes)
    stale = noise_keys(flat) - chosen if chosen else set()
    stale |= {key for key, value in changes.items() if _replaces_table(value)}
    stale |= {key for key in flat if _is_off(flat[key]) and any(_lies_in(c, key) for c in changes)}
    if "algorithm.name" in changes and _has_default_optimizer(flat):
        stale.add("algorithm.optimizer")
    if _choice("link.waveform", changes).lower() == "nr" and flat.get(_BANDWIDTH) == _USUAL_HZ:
        stale.add(_BANDWIDTH)  # a resolved config only spells the default out
    for given, others in _PLACES.items():
        stale |= others if given in changes else set()
    respelt = {other_spelling(key) for key in changes} - changes.keys()
    inherited = {key: value for key, value in flat.items() if key not in respelt}
    for table in {_SELECTORS[key] for key in changes.keys() & _SELECTORS}:
        if table == "data":
            stale |= _replaced_source(flat, changes)
        kept = {key: value for key, value in inherited.items() if key not in stale}
        dropped = _keys_of(table, flat) - _keys_of(table, kept | changes)
        stale |= {f"{table}.{key}" for key in dropped}
    kept = {k: v for k, v in inherited.items() if not any(_lies_in(k, old) for old in stale)}
    if str(changes.get("link.scheme")).lower() == "ideal":
        kept = _antennas(flat) | kept  # so that a scheduler still picks the radio's clients
    return kept | changes


def _antennas(flat: Table) -> Table:
    """Return the default ``link.antennas`` of the scheme in ``flat``, if it uses an array."""
    kind = chosen_part("link", flat)
    is_array = kind is not None and issubclass(kind, ArrayScheme)
    return {"link.antennas": kind.model_fields["antennas"].default} if kind and is_array else {}


def assign(flat: Table, changes: Table) -> Table:
    """Do as `override`, and warn of each setting that a newly chosen part does not take."""
    result = override(flat, changes)
    refuse_lost_noise(flat, result)
    for selector in sorted(changes.keys() & _PART_SELECTORS):
        table, choice = _PART_SELECTORS[selector], changes[selector]
        gone = _keys_of(table, flat) - _keys_of(table, result)
        lost = [key for key in flat if any(_lies_in(key, f"{table}.{name}") for name in gone)]
        if _replaces_table(choice) or not _keys_of(table, result):
            continue
        usual = _defaults(table, flat) if lost else {}
        lost = [k for k in lost if k not in _NOISE_KEYS and flat[k] != usual.get(k, False)]
        if lost:
            warn(f"{', '.join(lost)}: dropped, as {choice} does not take it; remove it")
    return result


def refuse_lost_noise(before: Table, after: Table) -> None:
    """Refuse a change of scheme that would put a default in place of the noise that was given."""
    if before.get("link.sigma_g") is not None and not noise_keys(after):
        raise InputError(
            f"link.sigma_g: only analog takes this key, so {after.get('link.scheme')} would be "
            "compared at another noise level; set link.snr_db instead"
        )


def noise_keys(flat: Table) -> set[str]:
    """Return which of ``link.sigma_g``, ``link.snr_db`` and ``link.power`` are in ``flat``."""
    keys = {key for key in _NOISE_KEYS if key in flat}
    has_power = any(_lies_in(key, _POWER) and not _is_off(value) for key, value in flat.items())
    return keys | {_POWER} if has_power else keys


def chosen_part(table: str, flat: Table) -> type[Settings] | None:
    """Return the class that ``flat`` chooses for ``table``, or None if the name is unknown.

    Validation reports an unknown name later.
    """
    try:
        if table == "link":
            return SCHEMES.resolve(str(flat.get("link.scheme", "analog")))
        return FAMILIES[table].resolve(_choice(table, flat))
    except ValueError:
        return None


def _lies_in(key: str, table: str) -> bool:
    return f"{key}.".startswith(f"{table}.")


def _is_off(value: object) -> bool:
    return value is None or value is False


def _replaces_table(value: object) -> bool:
    """Return whether a value switches a table off, or on with all its defaults."""
    return _is_off(value) or (isinstance(value, dict) and not value)


def _replaced_source(flat: Table, changes: Table) -> set[str]:
    """Return the keys of the old data source that ``changes`` replace.

    A path beside a data set's name is a local copy of that data set, so the name stays.
    """
    if changes.keys() & {"data.name", "data.loader"}:
        same = str(changes.get("data.name")).lower() == str(flat.get("data.name")).lower()
        is_same_set = same and "data.loader" not in changes
        return set() if is_same_set else {"data.name", "data.path", "data.loader"}
    if "data.path" in changes:
        offline = str(flat.get("data.name")).lower() == "mnist5k"
        return {"data.loader", "data.name"} if offline else {"data.loader"}
    return set()


def _has_default_optimizer(flat: Table) -> bool:
    """Return whether the optimiser keys in ``flat`` only repeat the algorithm's defaults."""
    given = {key: value for key, value in flat.items() if key.startswith("algorithm.optimizer.")}
    if not given:
        return False
    usual = _defaults("algorithm", flat)
    return given == {key: v for key, v in usual.items() if key.startswith("algorithm.optimizer.")}


def _keys_of(table: str, flat: Table) -> set[str]:
    """Return the keys that ``table`` takes, given the part that ``flat`` chooses for it."""
    if table == "data":
        entries = {k.removeprefix("data."): v for k, v in flat.items() if k.startswith("data.")}
        try:
            return data_keys(entries)
        except ValueError:
            return set()  # validation names the unknown choice
    if (kind := chosen_part(table, flat)) is None:
        return set()
    keys = kind.accepted_keys() if issubclass(kind, Link | Scheme) else kind.model_fields
    return {name.lower() for name in keys}


def _choice(table: str, flat: Table) -> str:
    """Return the name of the part that ``flat`` chooses for one of the `FAMILIES`."""
    name = flat.get(f"{table}.name") or flat.get(table)
    return str(name or next(iter(FAMILIES[table].builtin)))


def _defaults(table: str, flat: Table) -> Table:
    """Return the defaults of the part that ``flat`` chooses for ``table``.

    A run folder's config spells these out, although the user never set them.
    """
    try:
        if table == "link":
            return flatten({table: build_link(flat.get("link.scheme", {}))})
        return flatten({table: FAMILIES[table].build(_choice(table, flat))})
    except ValueError:  # it has a key without a default
        return {}
