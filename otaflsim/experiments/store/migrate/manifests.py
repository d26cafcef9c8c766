"""Reads the manifests of formats 1 and 2, and the identities in them."""

from typing import Any

from otaflsim.core.formats import CONTENT, FORMAT, VARIES
from otaflsim.core.settings import Table
from otaflsim.experiments.store.migrate import classes
from otaflsim.experiments.store.migrate.keys import KEYS, spelt_out
from otaflsim.experiments.store.migrate.old import Old

# Format 2 added these marks to the runs that it trained correctly and format 1 did not.
_MARKS = ("complex weights", "head")
_SCHEME = f"link.scheme{CONTENT}"
_UNRECORDED = ("file ", "code ", "module ")


def manifest(stored: Table) -> Table:
    """Convert a manifest to the current form. Its ``format`` still says how to read the files."""
    format, identity = stored.get("format", FORMAT), stored.get("identity")
    if format not in range(1, FORMAT) or not isinstance(identity, dict):
        return stored
    identity = {key: value for key, value in identity.items() if key not in _MARKS}
    if draws := identity.pop("channel content", None):
        doppler = identity.get("channel checksum", "").rpartition(", ")[2]
        identity["channel checksum"] = draws if draws == VARIES else f"{draws}, {doppler}"
    if stored.get("kind") == "run":
        identity = spelt_out(identity, format, stored.get("versions"))
    return stored | {"identity": identity}


def comparable_identity(manifest: Table, wanted: Table, experiment: Any = None) -> Table:
    """Return the identity in ``manifest``, with the entries of ``wanted`` that its format omitted.

    Format 1 did not record the files that a plug-in imports, or what its code and a model hold
    besides their source and weights. Those are taken to be unchanged. Of any other object it kept
    only the type, which identifies nothing.

    ``experiment`` is the experiment whose identity is ``wanted``. A sweep and a link-only point
    have none.
    """
    identity, format = manifest["identity"], manifest["format"]
    if format == FORMAT:
        return dict(identity)
    old = Old(identity, format, manifest.get("versions", {}))
    added = {row.key: row.value_in(old) for row in KEYS if row.key in wanted}
    if format == 1:
        contents = {key: value for key, value in wanted.items() if key.endswith(CONTENT)}
        added |= {key: value for key, value in contents.items() if value.startswith(_UNRECORDED)}
    identity = added | identity
    for row in KEYS:
        differs = identity.get(row.key) != wanted.get(row.key)
        if row.unless and differs and identity.get(row.key) == row.value_in(old):
            # A sweep leaves the question to its points.
            is_moot = row.unless(experiment) if experiment else manifest["kind"] == "sweep"
            identity |= {row.key: wanted.get(row.key)} if is_moot else {}
    is_class = all(str(each.get(_SCHEME)).startswith("code ") for each in (identity, wanted))
    if is_class and (
        identity[_SCHEME] == classes.content(experiment.config.link)
        if experiment
        else manifest["kind"] == "sweep"
    ):
        identity[_SCHEME] = wanted[_SCHEME]
    return dict(identity)


def recorded_by_all(identity: Table) -> Table:
    """Return the entries that every format records alike, by which old folders are looked up."""
    varying = {row.key for row in KEYS}
    return {k: v for k, v in identity.items() if k not in varying and not k.endswith(CONTENT)}
